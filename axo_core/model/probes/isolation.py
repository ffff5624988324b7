"""Puts segment attention on a model, once the probe has shown that it isolates samples there."""

from typing import Any, TypeVar

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from axo_core.batch.collator import PackedCollator
from axo_core.model.patches.attention_function import PackingError
from axo_core.model.patches.attention_hooks import AttentionHooks
from axo_core.model.patches.direct_calls import watch_calls
from axo_core.model.probes.tools import random_tokens, relative_error, tolerance, untouched
from axo_core.model.structure import device_of, model_name

Model = TypeVar("Model", bound=nn.Module)
_MODEL_KEYS = ("input_ids", "position_ids", "use_cache", "segments")
_STATEFUL = ("linear_attention", "mamba", "conv", "recurrent", "hybrid", "ssm")


def enable_packing(model: Model) -> Model:
    """Let `model` take packed batches, and return it. Calls without segments behave as before.

    Raises:
        ValueError: the model would let packed samples affect each other. It is left as it was.
    """
    if reason := install_segment_attention(model)[0]:
        raise refusal(model, reason)
    return model


def refusal(model: nn.Module, reason: str) -> PackingError:
    error = PackingError(
        f"{model_name(model)} cannot take packed batches: {reason}. Train it on padded batches: set "
        "sample_packing=False and sequence_parallel_degree=1 (train_sampling_strategy='group_by_length' saves "
        "most of the padding)."
    )
    error.__cause__ = PackingError(reason)
    return error


def install_segment_attention(model: nn.Module) -> tuple[str | None, str | None]:
    """Returns why the model does not isolate samples, and why a token cannot sit apart from the rest of its sample."""
    hooks: Any = next((vars(each)["_axo_hooks"] for each in model.modules() if "_axo_hooks" in vars(each)), None)
    fresh = hooks is None
    try:
        _check_architecture(model)
        hooks = hooks or AttentionHooks(model)
        misplaced = _probe(model, hooks)
    except BaseException as error:
        if fresh and hooks is not None:
            hooks.remove()
        if not isinstance(error, PackingError):
            raise
        return str(error), None
    watch_calls(model)
    vars(hooks.models[0])["_axo_hooks"] = hooks
    return None, misplaced


def _probe(model: nn.Module, hooks: AttentionHooks) -> str | None:
    hooks.last_call = None
    with untouched(model):
        sample_error, branch_error = _isolation_errors(model)
    call = hooks.last_call
    if call is None or not call.layers:
        raise PackingError("it has no attention that goes through transformers' registry")
    if sample_error > 1:
        raise PackingError(
            "a packed sample's logits differ from its logits alone, so something other than "
            "attention, such as a convolution or a recurrent layer, carries information along the row"
        )
    if stray := [layer for layer in call.layers if not hasattr(layer, "config")]:
        raise PackingError(f"its {type(stray[0]).__name__} has no config that names its attention")
    hooks.adopt(list(call.layers))
    return "it takes a token's position from its place in the row, not from position_ids" if branch_error > 1 else None


def _isolation_errors(model: nn.Module) -> tuple[float, float]:
    """How far a packed sample is from itself alone, and how far a prompt's second child is, in tolerances."""
    first, prompt, chosen, rejected = (random_tokens(model, count) for count in (9, 3, 4, 5))
    pairs = [
        {"input_ids": first, "rejected_input_ids": first, "prompt_attention_mask": [1] * 8},
        {"input_ids": prompt + chosen, "rejected_input_ids": prompt + rejected, "prompt_attention_mask": [1] * 3},
    ]
    batch = PackedCollator()([pairs])
    device = device_of(model)
    alone = (torch.tensor([prompt + response], device=device) for response in (chosen, rejected))
    expected = [_per_token(model(input_ids=x, attention_mask=torch.ones_like(x), use_cache=False)) for x in alone]
    try:
        packed = _per_token(model(**send_to_device({key: batch[key] for key in _MODEL_KEYS}, device)))
    except (TypeError, AttributeError) as error:
        raise PackingError(f"its attention does not go through transformers' registry alone ({error})") from error
    allowed = tolerance(model, packed)
    return relative_error(packed[-13:-6], expected[0]) / allowed, relative_error(packed[-6:], expected[1][2:]) / allowed


def _per_token(output: Any) -> Tensor:
    values: Tensor = output["logits"] if hasattr(output, "keys") and "logits" in output else output[0]
    if values.ndim != 3:
        raise PackingError("it gives one output a row, not one a token")
    return values[0]


def _check_architecture(model: nn.Module) -> None:
    """Refuse layers that carry state along the row: with fresh weights their leak can be too small to measure."""
    for module in model.modules():
        config = getattr(module, "config", None)
        kinds = [kind for key in ("layer_types", "layers_block_type") for kind in getattr(config, key, None) or ()]
        if stateful := sorted({kind for kind in kinds if any(word in str(kind) for word in _STATEFUL)}):
            raise PackingError(f"its {', '.join(stateful)} layers carry state from one sample into the next")
        if getattr(module, "_is_stateful", False):
            raise PackingError("its recurrent or convolution layers carry state from one sample into the next")
        if getattr(config, "is_encoder_decoder", False):
            raise PackingError("it is an encoder-decoder model")
        if any(method.is_prompt_learning for method in getattr(module, "peft_config", {}).values()):
            raise PackingError("prompt learning puts its virtual tokens before the first sample of a row only")
        if any(getattr(each, "alora_invocation_tokens", None) for each in getattr(module, "peft_config", {}).values()):
            raise PackingError("activated LoRA looks for its invocation tokens once a row, and not once a sample")
