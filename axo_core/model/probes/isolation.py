"""Puts segment attention and mixers on a model, and keeps them if the probes show that samples are then isolated."""

import inspect
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from axo_core.batch.batch import current_micro_batch
from axo_core.batch.collator import PackedCollator
from axo_core.model.hooks import Args, Keywords
from axo_core.model.patches.attention_function import MaskSpec, NeedsOwnAttention, PackingError
from axo_core.model.patches.attention_hooks import AttentionHooks, segments_from_positions
from axo_core.model.patches.direct_calls import watch_calls
from axo_core.model.patches.mixers import Mixer, set_slack
from axo_core.model.probes.leaks import LeakSearch
from axo_core.model.probes.tools import random_tokens, relative_error, tolerance, untouched
from axo_core.model.structure import ancestors, device_of, is_sharded, model_name
from axo_core.model.watch import ProbedState, settings_of

Model = TypeVar("Model", bound=nn.Module)
_MODEL_KEYS = ("input_ids", "position_ids", "use_cache", "segments")
_STATEFUL = ("linear_attention", "mamba", "conv", "recurrent", "hybrid", "ssm")
_LAYER_LISTS = ("layer_types", "layers_block_type")
_OUTSIDE_REGISTRY = "its attention does not go through transformers' registry"
_BY_PLACE = "it takes a token's position from its place in the row, not from position_ids"


def enable_packing(model: Model) -> Model:
    """Let `model` take packed batches, and return it. Calls without segments behave as before.

    If its modules, hooks or settings change, it is probed again before it next trains on a packed batch.

    Raises:
        ValueError: the model would let packed samples affect each other. It is left as it was.
    """
    installed = [hook for hook in model._forward_pre_hooks.values() if isinstance(hook, _Watcher)]
    watcher = installed[0] if installed else _Watcher()
    watcher.probe(model)
    if not installed:
        model.register_forward_pre_hook(watcher, with_kwargs=True, prepend=True)
    return model


class _Watcher:
    """A pre-hook for a model outside our trainer, which does this for itself. A sharded model cannot be probed here."""

    probed: ProbedState | None = None

    def probe(self, model: nn.Module) -> None:
        before = settings_of(list(model.modules()))
        leak = install_segment_attention(model).leak
        if leak:
            raise refusal(model, leak)
        self.probed = ProbedState(model, before)

    def __call__(self, model: nn.Module, args: Args, kwargs: Keywords) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or current_micro_batch() is not None:
            return
        may_be_packed = "segments" in kwargs or kwargs.get("position_ids") is not None
        if not may_be_packed or (self.probed is not None and not self.probed.change()) or is_sharded(model):
            return
        if "segments" in kwargs or segments_from_positions(args, kwargs) is not None:
            self.probe(model)

    def __getstate__(self) -> dict[str, None]:
        return {"probed": None}  # a copy has other modules


def refusal(model: nn.Module, reason: str, split: bool = False) -> PackingError:
    """With `split`, sequence parallelism is all that the model cannot do."""
    error = PackingError(
        f"{model_name(model)} cannot be split by sequence parallelism: {reason}. Set sequence_parallel_degree=1."
        if split
        else f"{model_name(model)} cannot take packed batches: {reason}. Train it on padded batches: set "
        "sample_packing=False and sequence_parallel_degree=1 (train_sampling_strategy='group_by_length' saves "
        "most of the padding)."
    )
    error.__cause__ = PackingError(reason)
    return error


class Isolation(NamedTuple):
    """Why samples are not isolated, why a prefix cannot lie apart, and why a row cannot be split. None: they can."""

    leak: str | None = None
    misplaced: str | None = None
    whole_rows: str | None = None


def install_segment_attention(model: nn.Module) -> Isolation:
    """Patch and probe the model. If samples leak, patches that this call has put on are taken off again."""
    hooks = earlier_hooks = AttentionHooks.on(model)
    try:
        _check_architecture(model)
        hooks = hooks or AttentionHooks(model)
        hooks.mark(model)
        with untouched(model):
            _isolate(model, hooks)
            misplaced = _compare_with_alone(model)
    except BaseException as error:
        if hooks is not None and hooks is not earlier_hooks:
            hooks.remove(model)
        if not isinstance(error, PackingError):
            raise
        return Isolation(str(error))
    watch_calls(model)
    mixers = " and ".join(sorted({type(module).__name__ for module in hooks.mixers}))
    return Isolation(None, misplaced, f"its {mixers} layers need each sample whole on one rank" if mixers else None)


def _isolate(model: nn.Module, hooks: AttentionHooks) -> None:
    """Give the model's mixers one sequence a row, until no sample affects another."""
    while True:
        search, failure = LeakSearch(model), None
        try:
            search.run(partial(_packed_outputs, model))
        except (NeedsOwnAttention, TypeError, AttributeError, KeyError, IndexError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            failure, found = error, _mask_readers(model, search, hooks)
        else:
            found = _around_convolutions(model, search.per_token) - hooks.mixers.keys()
            found = found or set(search.leaks if _is_stateful(model, hooks, search.leaks) else ())
        new = [module for module in found - hooks.mixers.keys() if not _is_layer_stack(module)]
        if not new:
            break
        hooks.mixers.update({module: Mixer(module, hooks) for module in new})
    if isinstance(failure, PackingError):
        raise failure
    if failure is not None:
        reads_mask = hooks.mixers or MaskSpec.__name__ in str(failure)
        cause = "and takes a mask or a position bias that spans the row" if reads_mask else f"alone ({failure})"
        raise PackingError(f"{_OUTSIDE_REGISTRY} {cause}") from failure
    if hooks.last_call is None or not (hooks.last_call.layers or hooks.mixers):
        raise PackingError(_OUTSIDE_REGISTRY)
    if search.leaks:
        raise PackingError(
            f"its {type(search.leaks[0]).__name__} carries information from one sample to another, so a packed "
            "sample's logits differ from its logits alone"
        )
    for layer in hooks.last_call.layers:
        if not hasattr(layer, "config"):
            raise PackingError(f"its {type(layer).__name__} has no config that names its attention")
    hooks.adopt(hooks.last_call.layers)


def _is_layer_stack(module: nn.Module) -> bool:
    inner = list(module.modules())[1:]
    return isinstance(module, PreTrainedModel) or any(isinstance(each, GradientCheckpointingLayer) for each in inner)


def _mask_readers(model: nn.Module, search: LeakSearch, hooks: AttentionHooks) -> set[nn.Module]:
    """The attention module in which a pass has failed, and all of its class."""
    given_mask = (frame.module for frame in reversed(search.stack) if frame.has_mask and frame.inputs)
    candidates = (module for module in given_mask if module not in hooks.mixers)
    kind = next((type(module) for module in candidates if not isinstance(module, GradientCheckpointingLayer)), None)
    return {module for module in model.modules() if type(module) is kind}


def _around_convolutions(model: nn.Module, per_token: set[nn.Module]) -> set[nn.Module]:
    """The innermost per-token module around each convolution. One that starts at zero would hide from the search."""
    found: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1:
            outwards = [module, *reversed(ancestors(model, name)[1:])]
            found.update([each for each in outwards if each in per_token or _is_layer_stack(each)][:1])
    return found


def _compare_with_alone(model: nn.Module) -> str | None:
    """Raise if a packed sample is not as it is alone. Returns why a prompt's second response is not."""
    first, prompt, chosen, rejected = (random_tokens(model, count) for count in (9, 3, 4, 5))
    pairs = [
        {"input_ids": first, "rejected_input_ids": first, "prompt_attention_mask": [1] * 8},
        {"input_ids": prompt + chosen, "rejected_input_ids": prompt + rejected, "prompt_attention_mask": [1] * 3},
    ]
    packed = _packed_outputs(model, pairs, slack=0)  # a mixer's call for each length, as a large batch has

    def alone(response: list[int], **more: Tensor) -> Tensor:
        ids = torch.tensor([prompt + response], device=device_of(model))
        return _per_token(model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **more))

    # The second pair ends the row. The rejected response repeats the prompt's last token, which predicts its first.
    packed_chosen, packed_rejected = packed[-13:-6], packed[-6:]
    allowed, expected = tolerance(model, packed), alone(chosen)
    if relative_error(packed_chosen, expected) > allowed:
        from_zero = alone(chosen, position_ids=torch.arange(7, device=device_of(model))[None])
        counts_from_zero = relative_error(from_zero, expected) <= allowed
        raise PackingError(_BY_PLACE if counts_from_zero else "it does not count a sample's positions from 0")
    return _BY_PLACE if relative_error(packed_rejected, alone(rejected)[2:]) > allowed else None


def _packed_outputs(model: nn.Module, rows: list[dict[str, list[int]]], slack: int | None = None) -> Tensor:
    batch = PackedCollator()([rows])
    set_slack(batch["segments"], slack)
    return _per_token(model(**send_to_device({key: batch[key] for key in _MODEL_KEYS}, device_of(model))))


def _per_token(output: Any) -> Tensor:
    values: Tensor = output["logits"] if hasattr(output, "keys") and "logits" in output else output[0]
    if values.ndim != 3:
        raise PackingError("it gives one output a row, not one a token")
    return values[0]


def _is_stateful(model: nn.Module, hooks: AttentionHooks, leaks: list[nn.Module]) -> bool:
    """Whether the model has recurrent layers by design. In any other, a leak is a fault and is not to be hidden."""
    masked = any("mask" in name for each in leaks for name in inspect.signature(each.forward).parameters)
    if hooks.last_call and not hooks.last_call.layers and not masked:  # it has no attention of any kind
        return True
    return has_recurrent_layers(model)


def has_recurrent_layers(model: nn.Module) -> bool:
    """Whether its classes or configs say so."""
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    kinds = [kind for each in configs for key in _LAYER_LISTS for kind in getattr(each, key, None) or ()]
    flagged = any(getattr(module, "_is_stateful", False) for module in model.modules())
    return flagged or any(word in str(kind) for kind in kinds for word in _STATEFUL)


def _check_architecture(model: nn.Module) -> None:
    for module in model.modules():
        adapters = getattr(module, "peft_config", {}).values()
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            raise PackingError("it is an encoder-decoder model")
        if any(adapter.is_prompt_learning for adapter in adapters):
            raise PackingError("prompt learning puts its virtual tokens before the first sample of a row only")
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            raise PackingError("activated LoRA looks for its invocation tokens once a row, and not once a sample")
