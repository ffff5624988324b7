"""Puts a new LoRA adapter, or a saved one, on a model. peft is an extra, so each function imports it."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel

from axo_core.checkpoint.adapters import is_second_name, keeping_own_keys, saved_adapters
from axo_core.checkpoint.folders import checkpoints_in
from axo_core.checkpoint.weights import read_tensors
from axo_core.heads import output_module, score_layer
from axo_core.loading.init_kwargs import saved_init_kwargs
from axo_core.loading.lora_targets import unsuited_modules, without_dropout_on_experts
from axo_core.loading.options import LORA_KEYS, ModelOptions
from axo_core.loading.stored import StoredRun
from axo_core.loading.towers import tower_modules, vision_modules
from axo_core.options import OptionValues

if TYPE_CHECKING:
    from peft import PeftModel

logger = logging.getLogger(__name__)
_HEADS = {"score", "classifier", "pre_classifier"}  # peft adds these to a classifier's modules_to_save
_PEFT_NAMES = {
    "lora_r": "r",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
}


def read_adapter_config(adapter: str) -> Any:
    """The peft config in the folder `adapter`, which must also hold weights."""
    from peft import PeftConfig

    folder = Path(adapter)
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no adapter folder {adapter}. Name the output_dir of a run with use_peft.")
    if not (folder / "adapter_config.json").exists():
        if (folder / "config.json").exists():
            raise ValueError(f"{adapter} holds a whole model, not an adapter. It can be used as it is.")
        saved = [path for _, path in sorted(checkpoints_in(folder).items()) if (path / "adapter_config.json").exists()]
        way_out = f"Its run has not finished; the last checkpoint is {saved[-1]}." if saved else ""
        raise FileNotFoundError(f"{adapter} holds no adapter: adapter_config.json is missing. {way_out}".strip())
    if not any((folder / f"adapter_model.{kind}").exists() for kind in ("safetensors", "bin")):
        raise FileNotFoundError(f"{adapter} lacks adapter_model.safetensors, the adapter's weights.")
    try:
        config = PeftConfig.from_pretrained(adapter)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{folder / 'adapter_config.json'} is not an adapter's config: {error}") from None
    if config.peft_type is None or config.is_prompt_learning:
        raise ValueError(f"{folder / 'adapter_config.json'} is not an adapter's config of a kind that changes weights.")
    return config


def adopt_adapter(options: ModelOptions, given: OptionValues) -> None:
    """Take the base model from `adapter_path` unless one is named, and refuse LoRA settings that it would override."""
    config = read_adapter_config(str(options.adapter_path))
    if not options.model_name_or_path:
        options.model_name_or_path = config.base_model_name_or_path
        options.model_revision = options.model_revision or config.revision
    if not options.model_name_or_path:
        raise ValueError(f"{options.adapter_path} does not name its base model. Set model_name_or_path.")
    if options.model_init_kwargs is None:
        options.model_init_kwargs = saved_init_kwargs(Path(str(options.adapter_path)))
    for key in LORA_KEYS:
        ours, theirs = getattr(options, key), getattr(config, _PEFT_NAMES.get(key, key), None)
        if not given.get(key) or ours == "all-linear":
            continue
        if isinstance(ours, list) and isinstance(theirs, list | set):
            ours, theirs = (sorted(last_names(names) - _HEADS) for names in (ours, theirs))
            if key == "lora_modules_to_save" and getattr(config, "ensure_weight_tying", False):
                continue  # peft rewrites the list for tied embeddings
        if ours != theirs:
            raise ValueError(
                f"{key} is {ours}, but the adapter in {options.adapter_path} has {theirs}. Remove {key}, or merge "
                "the adapter with `axo merge` and start a new one on the result."
            )


def add_adapter(
    model: PreTrainedModel,
    options: ModelOptions,
    token_ids: list[int],
    *,
    sharded: bool,
    stored: StoredRun | None = None,
    train_vision: str | None = None,
) -> "PeftModel":
    """Wrap `model` in a new LoRA adapter that also trains the embedding rows of `token_ids`. A resume has `stored`.

    Under `train_vision` the projector is trained whole, and with "all" the image encoder gets LoRA.
    """
    from peft import LoraConfig, get_peft_model

    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), output_module(model)
    tied = embedding.weight is head.weight
    is_classifier = score_layer(model) is not None  # peft then trains and saves the whole head
    ends = [names[embedding]] if is_classifier else [names[embedding], names[head]]
    targets = options.lora_target_modules or ([] if options.lora_target_parameters else "all-linear")
    trained_whole = list(options.lora_modules_to_save or ())
    listed = [*trained_whole, *(targets if isinstance(targets, list) else ())]
    # peft ignores a misspelt name as long as another one matches.
    for wanted in listed:
        if not any(_matches(name, [wanted]) for name in names.values()):
            leaves = sorted(last_names(name for module, name in names.items() if list(module.parameters(False))))
            raise ValueError(f"The model has no module {wanted} for LoRA. Its modules are: {', '.join(leaves)}.")

    # Single rows cost next to nothing, where whole embeddings can outweigh the adapter a hundred times.
    rows = {name: token_ids for name in ends if token_ids and not _matches(name, listed)}
    if tied and len(rows) == 1 and not any(_matches(name, trained_whole) for name in ends):
        # LoRA is on one end of a shared matrix, whose single rows cannot be trained for the other end alone.
        targets = [*targets, *rows]
    if tied:
        rows = {ends[0]: token_ids} if len(rows) == 2 else {}
    if rows and sharded:  # peft's single rows do not support sharded weights
        trained_whole, rows = [*trained_whole, *rows], {}
    targeting: dict[str, Any] = {"target_modules": targets, "target_parameters": options.lora_target_parameters}
    if targets == "all-linear" and stored:
        targeting |= stored.lora_targets()
    if isinstance(targets, list) or targets == "all-linear":
        left_out = _in_towers(model, targets) if isinstance(targets, list) else unsuited_modules(model)
        adapted = tuple(f"{name}." for name in vision_modules(model, "all")) if train_vision == "all" else ()
        left_out = [name for name in left_out if not name.startswith(adapted)]
        targeting["exclude_modules"] = [name for name in left_out if not (stored and stored.trains([name]))] or None
    if train_vision in ("projector", "all"):
        trained_whole += vision_modules(model, "projector")
    config = LoraConfig(
        task_type="SEQ_CLS" if is_classifier else "CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        **targeting,
        modules_to_save=trained_whole or None,
        use_rslora=options.use_rslora,
        use_dora=options.use_dora,
        trainable_token_indices=rows or None,
        ensure_weight_tying=tied and any(_matches(name, trained_whole) for name in ends),
    )
    if not model.supports_gradient_checkpointing:  # reversible layers have no backward pass from a frozen input
        model.get_input_embeddings().register_forward_hook(_with_gradient)
    without_dropout_on_experts(config, model, options.sets_dropout)
    return get_peft_model(model, config, revision=options.model_revision)


def _with_gradient(layer: torch.nn.Module, args: object, output: torch.Tensor) -> torch.Tensor:
    return output.requires_grad_().clone()  # not a leaf, since a model may scale it in place


def load_adapter(model: PreTrainedModel, adapter: str, *, trainable: bool) -> "PeftModel":
    """Wrap `model` in the saved adapter. Unlike peft's own loader, this refuses one that fits only in part."""
    from peft import get_peft_model

    config = read_adapter_config(adapter)
    trained_on, config.base_model_name_or_path = config.base_model_name_or_path, None
    config.inference_mode = not trainable
    try:
        wrapped: PeftModel = get_peft_model(model, config)
        with keeping_own_keys(wrapped, "default", read_tensors(saved_adapters(Path(adapter))["default"])):
            result = wrapped.load_adapter(
                adapter, "default", is_trainable=trainable, torch_device="cpu", strict_adapter_check="ignore"
            )
    except SafetensorError as error:
        raise ValueError(f"The weights in {adapter} are damaged: {error}") from None
    except (RuntimeError, ValueError, IndexError) as error:
        cause = next((line.strip() for line in str(error).splitlines() if "mismatch" in line), str(error)[:300])
    else:
        unexpected = [key for key in result.unexpected_keys if not is_second_name(key)]
        unknown = [*unexpected, *result.missing_keys]
        unmatched = [key for key in unknown if ".lora_" in key]
        if not unmatched:
            if unknown:
                logger.warning("Only one of the model and %s has each of these: %s", adapter, ", ".join(unknown))
            return wrapped
        cause = f"only one of them has {unmatched[0]}"
    raise ValueError(
        f"{model.name_or_path} is the wrong base model for {adapter}, which was trained on {trained_on}: {cause}"
    )


def merge_adapter(model: PreTrainedModel, adapter: str) -> PreTrainedModel:
    """`model` with the saved adapter added to its weights."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    head = output_module(model)
    tied = head.weight is model.get_input_embeddings().weight
    wrapped: Any = load_adapter(model, adapter, trainable=False)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if tied and any(isinstance(end, BaseTunerLayer) for end in ends):
        # Each end was trained with a change of its own. Added to the shared matrix, it would reach the other end too.
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return cast(PreTrainedModel, wrapped.merge_and_unload(safe_merge=True))


def check_trained_tokens(model: Any, adapter: str, token_ids: list[int]) -> None:
    """Refuse tokens whose embeddings a continued adapter would leave as they are."""
    trained = trained_rows(getattr(model.active_peft_config, "trainable_token_indices", None))
    trains_all = model.get_input_embeddings().weight.requires_grad and not trained
    if not trains_all and not trained.issuperset(token_ids):
        raise ValueError(
            f"eos_token, pad_token or added_tokens name tokens that the adapter in {adapter} does not train. "
            "Merge it with `axo merge`, and start a new adapter on the result."
        )


def trained_rows(indices: dict[str, list[int]] | list[int] | None) -> set[int]:
    """The tokens in a peft config's `trainable_token_indices`, which may list them by module."""
    return set().union(*indices.values()) if isinstance(indices, dict) else set(indices or ())


def last_names(modules: Iterable[str] | None) -> set[str]:
    """`q_proj` for `layers.0.q_proj`. A lone text is a regex, and names no module."""
    return set() if isinstance(modules, str) else {name.rpartition(".")[2] for name in modules or ()}


def _in_towers(model: PreTrainedModel, wanted: list[str]) -> list[str]:
    """A short name such as `q_proj` also matches a tower's layers, which text never reaches."""
    towers = tuple(f"{name}." for name in tower_modules(model))
    return [name for name, _ in model.named_modules() if name.startswith(towers) and _matches(name, wanted)]


def _matches(name: str, wanted: list[str]) -> bool:
    return any(name == part or name.endswith(f".{part}") for part in wanted)
