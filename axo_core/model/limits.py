"""Parts of a model that would let samples affect each other in ways that a short probe cannot see."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from axo_core.attention.segments import Segments
from axo_core.model.registry import PackingError

_STATEFUL = ("linear_attention", "mamba", "conv", "recurrent", "hybrid", "ssm")


def check_architecture(model: nn.Module) -> None:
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


def check_limits(config: Any, segments: Segments) -> None:
    """Refuse a batch so long that the model would treat a sample differently than it does alone."""
    floor = getattr(config, "floor_scale", None) if getattr(config, "attn_temperature_tuning", False) else None
    if floor and segments.bounds[-1] >= floor:
        raise PackingError(
            f"This model scales attention by a token's place in the row from {floor:,} tokens on, and the packed batch "
            f"has {segments.bounds[-1]:,}. Keep batch size × max_seq_length below {floor:,}, or train without packing."
        )
    limit = _rope_limit(config)
    if limit is not None and (segments.samples > 1 or segments.exchange is not None):
        lengths = [block.key_count for block in Segments(segments.lengths, segments.parents).blocks]
        if max(lengths) > limit:
            raise PackingError(
                f"This model changes its rotary frequencies for a whole batch once a sample passes {limit:,} tokens, "
                f"and one has {max(lengths):,}. Set max_seq_length to at most {limit:,}, or train without packing "
                "and sequence parallelism."
            )


def _rope_limit(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, Mapping))]:
        if settings.get("rope_type") == "longrope":
            return int(settings.get("original_max_position_embeddings") or config.max_position_embeddings)
        if "dynamic" in str(settings.get("rope_type")):
            return int(config.max_position_embeddings)
    return None
