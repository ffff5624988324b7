"""Loads the model of a run. The training arguments must exist first: ZeRO-3 and FSDP change how it loads."""

import logging
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import Accelerator, init_empty_weights
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainingArguments,
    set_seed,
)

from axo_core.heads import names_classifier
from axo_core.loading import adapters
from axo_core.loading.base_record import check_record
from axo_core.loading.heads import follow_adapter, set_up_head
from axo_core.loading.init_kwargs import changed_config
from axo_core.loading.options import ModelOptions
from axo_core.loading.precision import COMPUTE_DTYPES, has_bfloat16
from axo_core.loading.stored import StoredRun
from axo_core.loading.tokenizer import fit_embeddings
from axo_core.loading.towers import choose_trained_towers, model_class, tower_modules
from axo_core.quantised import keep_trainable

logger = logging.getLogger(__name__)
_ONE_LOADER = "cpu_ram_efficient_loading"


def locate(name: str) -> str:
    """A Hub name as it is, or a folder's absolute path, so that an adapter finds its base from anywhere."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if (folder / "adapter_config.json").exists():
            raise ValueError(f"{name} is an adapter. Continue it with adapter_path, or merge it with `axo merge`.")
        if not (folder / "config.json").exists():
            raise FileNotFoundError(f"{name} holds no model: config.json is missing.")
        return str(folder.resolve())
    if folder.exists():
        raise ValueError(f"{name} is a file. model_name_or_path takes the model's folder, or a Hub name.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name:
        raise FileNotFoundError(f"The model folder {name} does not exist. Check model_name_or_path.")
    return name


def load_model_config(options: ModelOptions) -> PreTrainedConfig:
    """The model's config. It is small, so a wrong name shows before anything large is read."""
    name = options.model_name_or_path = locate(str(options.model_name_or_path))
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            name, revision=options.model_revision, trust_remote_code=options.trust_remote_code
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"Cannot load the model {name} as a folder or from the Hub: {cause}") from error
    if model_class(config) is None:
        raise ValueError(f"{name} is a {config.model_type} model, and not a causal language model.")
    if options.model_init_kwargs:
        config = changed_config(config, options.model_init_kwargs)
    if options.adapter_path:
        follow_adapter(options, config)
    return config


def load_base(
    options: ModelOptions, config: PreTrainedConfig, stored: StoredRun | None, **loading: object
) -> PreTrainedModel:
    """`from_pretrained`, refusing files that would leave some weights random."""
    name = options.model_name_or_path
    if options.model_init_kwargs or names_classifier(config):
        loading |= {"config": config, "ignore_mismatched_sizes": True}  # which are refused below
    try:
        model, report = model_class(config, stored).from_pretrained(
            str(name),
            revision=options.model_revision,
            trust_remote_code=options.trust_remote_code,
            attn_implementation=_attention(options, config),
            output_loading_info=True,
            **loading,
        )
    except (OSError, ImportError, SafetensorError) as error:
        raise ValueError(f"Cannot load the model {name}: {error}") from error
    if report["mismatched_keys"]:
        raise ValueError(f"The weights of {name} do not fit model_init_kwargs: {min(report['mismatched_keys'])[0]}.")
    missing = sorted(key for key in report["missing_keys"] if not (options.adds_head and key.startswith("score.")))
    if missing:
        raise ValueError(f"{name} lacks {len(missing)} of a causal language model's weights, such as {missing[0]}.")
    return cast(PreTrainedModel, model)


def without_weights(
    options: ModelOptions, config: PreTrainedConfig, stored: StoredRun | None, dtype: torch.dtype
) -> PreTrainedModel:
    """The model with its parameters on the meta device. Buffers that no file holds are real."""
    with init_empty_weights(include_buffers=False):
        model: PreTrainedModel = model_class(config, stored).from_config(
            config,
            dtype=dtype,
            trust_remote_code=options.trust_remote_code,
            attn_implementation=_attention(options, config),
        )
    model.tie_weights()
    return model


def _attention(options: ModelOptions, config: PreTrainedConfig) -> str | None:
    if options.attn_implementation is None and getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return "eager"  # sdpa cannot soft-cap
    return options.attn_implementation


def load_model(
    options: ModelOptions,
    config: PreTrainedConfig,
    args: TrainingArguments,
    tokenizer: PreTrainedTokenizerBase,
    tokens: list[int],
    checkpoint: str | None = None,
    reads_weights: bool = True,
) -> PreTrainedModel:
    """The model, ready to train or to resume `checkpoint`. `tokens` are the ids whose embeddings must be trained."""
    stored = StoredRun.read(options.adapter_path or checkpoint)
    train_vision = getattr(args, "train_vision", None)
    trains_modules = train_vision not in (None, "none") and args.mixed_precision == "no"  # as lora_modules_to_save do
    saved_as = None if trains_modules else config.dtype
    dtype = weight_dtype(options, saved_as, args.device.type, mixed=args.mixed_precision != "no")
    loading: dict[str, object] = {"dtype": dtype}
    if options.quantised:
        loading["quantization_config"] = _quantisation(options, dtype, args)
        if not _sharded(args):
            loading["device_map"] = {"": "cpu" if args.device.type == "cpu" else args.device}
    model: Any = (  # peft's wrapper passes on the attributes of the model
        load_base(options, config, stored, **loading)
        if reads_weights and _loads_weights(args, options)
        else without_weights(options, config, stored, dtype)
    )
    keep_trainable(model)
    set_seed(args.seed)  # for new embeddings and a new adapter; loading draws differently under each engine
    tokens = sorted({*tokens, *fit_embeddings(model, tokenizer)})
    set_up_head(model, options, tokenizer)
    if options.adapter_path:
        check_record(Path(options.adapter_path), str(options.model_name_or_path), options.model_revision)
        model = adapters.load_adapter(model, options.adapter_path, trainable=True)
        adapters.check_trained_tokens(model, options.adapter_path, tokens)
    elif options.use_peft:
        model = adapters.add_adapter(
            model, options, tokens, sharded=_sharded(args), stored=stored, train_vision=train_vision
        )
    elif train_vision or stored is None or not stored.trains(tower_modules(model)):
        choose_trained_towers(model, train_vision)
    _protect_updates(model, options, args)
    return cast(PreTrainedModel, model)


def weight_dtype(options: ModelOptions, stored: object, device: str, *, mixed: bool) -> torch.dtype:
    """The type to load in. With `auto`, half precision is kept only where no update is rounded and it is fast."""
    if options.dtype not in (None, "auto"):
        return cast(torch.dtype, getattr(torch, str(options.dtype)))
    # Without autocast, a module trained in float32 cannot sit among half-precision ones.
    frozen = options.use_peft and (mixed or not options.lora_modules_to_save)
    if stored is torch.bfloat16 and device == "cuda" and not has_bfloat16():
        stored = torch.float16
    safe = COMPUTE_DTYPES.values() if mixed else (torch.bfloat16,)  # float16 gradients underflow without a loss scale
    return (
        stored if frozen and device != "cpu" and isinstance(stored, torch.dtype) and stored in safe else torch.float32
    )


def prefer_one_loader(
    args: TrainingArguments, options: ModelOptions, config: PreTrainedConfig, tokens: list[int]
) -> None:
    """Under FSDP2, have only the first rank read the weights, unless `fsdp_config` decides.

    accelerate then sends each other rank its shard.
    """
    fsdp_config = cast(dict[str, object], args.fsdp_config)  # the arguments have read a file's name into its content
    if args.fsdp_plugin_args is None or _ONE_LOADER in fsdp_config or not _can_broadcast(args, options):
        return
    # accelerate unties all weights on the way, and restores only the ties that transformers knows of.
    adapts_embeddings = options.adapter_path or options.lora_modules_to_save or options.lora_target_modules or tokens
    if not (options.use_peft and adapts_embeddings and getattr(config.get_text_config(), "tie_word_embeddings", True)):
        fsdp_config[_ONE_LOADER] = args.fsdp_plugin_args[_ONE_LOADER] = True


def _loads_weights(args: TrainingArguments, options: ModelOptions) -> bool:
    """Whether this rank reads the weights."""
    broadcast = args.fsdp_plugin_args and args.fsdp_plugin_args.get(_ONE_LOADER) and _can_broadcast(args, options)
    return args.process_index == 0 or not broadcast


def _can_broadcast(args: TrainingArguments, options: ModelOptions) -> bool:
    if args.fsdp_plugin_args["fsdp_version"] != 2 or options.quantised:
        return False
    # accelerate runs DDP in FSDP's place on some devices, and only its state says which.
    plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
    sharded = Accelerator(fsdp_plugin=plugin).distributed_type == DistributedType.FSDP
    AcceleratorState._reset_state()
    return bool(sharded)


def _has_engine(args: TrainingArguments) -> bool:
    return bool(args.fsdp or getattr(args, "deepspeed_plugin", None))


def _sharded(args: TrainingArguments) -> bool:
    plugin = getattr(args, "deepspeed_plugin", None)
    return bool(args.fsdp) or (plugin is not None and plugin.zero_stage == 3)


def _quantisation(options: ModelOptions, dtype: torch.dtype, args: TrainingArguments) -> BitsAndBytesConfig:
    if options.load_in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    compute = COMPUTE_DTYPES.get(args.mixed_precision, dtype)
    # FSDP and ZeRO-3 shard floating-point tensors only, and the engines cast every such tensor to the compute type.
    quantisation = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=compute,
        bnb_4bit_quant_type=options.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=options.use_bnb_nested_quant,
        bnb_4bit_quant_storage=options.bnb_4bit_quant_storage or (compute if _sharded(args) else None),
    )
    storage = quantisation.bnb_4bit_quant_storage
    if _has_engine(args) and storage.is_floating_point and storage != compute:
        raise ValueError(
            f"bnb_4bit_quant_storage is {storage}, but FSDP or DeepSpeed would cast those packed bytes to {compute} as "
            "if they were numbers, which destroys the weights. Leave bnb_4bit_quant_storage out."
        )
    return quantisation


def _protect_updates(model: torch.nn.Module, options: ModelOptions, args: TrainingArguments) -> None:
    """An update smaller than the spacing of its weight's type is rounded away: in bfloat16, below about 0.3%."""
    half = [p for p in model.parameters() if p.requires_grad and p.dtype in COMPUTE_DTYPES.values()]
    mixed = args.mixed_precision != "no"
    way_out = "Leave dtype at auto, and set bf16: true to compute in half precision on float32 weights."
    if options.dtype == "float16" and not mixed:
        raise ValueError(f"dtype is float16, in which gradients underflow unless fp16: true scales the loss. {way_out}")
    # The engines keep float32 master weights, except that accelerate makes none for FSDP on a 4-bit model.
    if not half or (mixed and _has_engine(args) and not (args.fsdp and options.load_in_4bit)):
        return
    if mixed and options.use_peft:
        for parameter in half:
            parameter.data = parameter.data.float()
        return
    if half[0].dtype == torch.float16:
        raise ValueError(f"dtype is float16, in which the optimizer's state underflows and training fails. {way_out}")
    logger.warning(
        "%s trained weights are in bfloat16, so any update below about 0.3%% of a weight is rounded away, and at usual "
        "learning rates most are. %s",
        f"{sum(p.numel() for p in half):,}",
        way_out,
    )
