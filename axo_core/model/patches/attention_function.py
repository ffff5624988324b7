"""Segment attention as an entry in transformers' registries of attention and mask functions."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers import masking_utils as masks
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from axo_core.attention.blocks import Rule
from axo_core.attention.dispatch import segment_attention
from axo_core.attention.flash_attention import FlashAttention
from axo_core.attention.segments import VARLEN_KEYS, Segments
from axo_core.overrides import shadowed

NAME = "axo_segments"
# Marks a layer in which an image's tokens see each other, and names the segments that have the blocks for that.
TWO_WAY = "_axo_two_way"
# Arguments that models hand to their attention function and that do not change its result.
_INERT = {
    *("position_ids", "cache_position", "use_cache", "return_dict", "num_items_in_batch", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "deterministic", *VARLEN_KEYS),
}


class PackingError(ValueError):
    """This model, or this call of it, cannot keep packed samples apart."""


class NeedsOwnAttention(PackingError):
    """The layer computes with its mask, or chooses keys itself as sparse attention does."""


class PackedCall:
    """One forward pass over a packed batch. It reaches attention as the `segments` argument, or through the hooks.

    Attributes:
        shape: the batch's rows and tokens.
        flash: the flash-attention that the model was loaded with, if any.
        given: the caller's own keywords, such as extra columns, which models pass down to attention unread.
        layers: the modules whose attention has run, and whether the argument reached each.
    """

    def __init__(
        self, segments: Segments, shape: torch.Size, flash: FlashAttention | None, given: frozenset[str]
    ) -> None:
        self.segments, self.shape, self.flash, self.given = segments, shape, flash, given
        self.layers: dict[nn.Module, bool] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule, sinks: Tensor | None) -> Tensor:
        """One layer's attention, on tensors [tokens, heads, size]. Decoding overrides it to use a cache."""
        return segment_attention(query, key, value, self.segments, rule, sinks, self.flash)


class MaskSpec:
    """Stands in for a mask. The model hands each layer the mask for its type, so it also tells us the layer's rule.

    It is no dataclass, since FSDP looks through those for tensors, and would rebuild the config inside it.
    """

    def __init__(self, config: PreTrainedConfig, window: int | None = None, chunk: int | None = None) -> None:
        self.config, self.window, self.chunk = config, window, chunk

    def __getitem__(self, index: object) -> "MaskSpec":
        """A slice that keeps the whole mask, as layers that share keys and values take for `logits_to_keep=0`."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            raise TypeError(
                f"A packed batch has a {MaskSpec.__name__} in place of its attention mask, and the model takes a part "
                "of it. If the call passes logits_to_keep, leave that out."
            )
        return self

    def mask(self, rows: int, tokens: int, like: Tensor) -> object:
        """The real mask for right-padded rows, in the form of the attention that the config names now."""
        rule = masks.sliding_window_causal_mask_function(self.window) if self.window else masks.causal_mask_function
        if self.chunk:
            rule = masks.chunked_causal_mask_function(self.chunk, like.new_zeros(rows, dtype=torch.long))
        build = masks.ALL_MASK_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        options = {"dtype": like.dtype, "device": like.device, "config": self.config, "allow_is_causal_skip": False}
        return build(batch_size=rows, q_length=tokens, kv_length=tokens, mask_function=rule, **options)


class _OtherRule:
    """Stands in for a mask that is not causal. A model may make one that no layer uses, such as for cross-attention."""


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask_spec)


def _mask_spec(
    *, config: PreTrainedConfig, local_size: int | None = None, use_vmap: bool = False, **mask: Any
) -> MaskSpec | _OtherRule:
    if use_vmap or _looks_ahead(**mask):
        return _OtherRule()
    if local_size is None:
        return MaskSpec(config)
    is_window, is_chunk = (
        local_size == getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size")
    )
    if is_window == is_chunk:
        raise PackingError(f"its mask reaches {local_size} tokens, and its config does not say by which rule")
    return MaskSpec(config, window=local_size) if is_window else MaskSpec(config, chunk=local_size)


def _is_within_causal(rule: Any) -> bool:
    """Whether it is transformers' causal rule, or that under the wrappers that only narrow it."""
    if not str(getattr(rule, "__qualname__", "")).startswith(("and_masks.", "remap_positions_for_packed_sequence.")):
        return rule is masks.causal_mask_function
    inner = (cell.cell_contents for cell in rule.__closure__)
    return any(_is_within_causal(each) for x in inner for each in (x if isinstance(x, tuple) else [x]))


def _looks_ahead(
    mask_function: Callable[..., Tensor],
    batch_size: int,
    q_length: int,
    device: torch.device | None = None,
    **_: object,
) -> bool:
    """Whether any token may see the next one, as in a prefix that `token_type_ids` make bidirectional."""
    if _is_within_causal(mask_function):  # which needs no host sync
        return False
    rows, queries = torch.arange(batch_size, device=device)[:, None], torch.arange(q_length - 1, device=device)
    return bool(torch.as_tensor(mask_function(rows, rows.new_zeros(()), queries, queries + 1)).any())


@torch.compiler.disable  # type: ignore[untyped-decorator]  # each batch has its own segments, and would be compiled anew
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    segments: PackedCall | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """transformers' contract: [rows, heads, tokens, size] in, and [rows, tokens, heads, size] out."""
    layer = type(module).__name__
    call = segments if isinstance(segments, PackedCall) else getattr(vars(module).get("_axo_hooks"), "call", None)
    if call is None:
        raise PackingError(f"keyword arguments do not reach its {layer}")
    if isinstance(attention_mask, _OtherRule):
        raise PackingError("it adds a rule of its own to the attention mask, which segment attention does not have")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        if query.shape[:2] == call.shape and attention_mask is None:  # within each token, as over its layers
            return sdpa_attention_forward(module, query, key, value, None, dropout, scaling, is_causal=False)
        raise PackingError(f"its {layer} is not causal")
    unknown = sorted(name for name in others.keys() - _INERT - call.given if others[name] is not None)
    if unknown:
        error = NeedsOwnAttention if all(getattr(others[name], "ndim", 0) > 2 for name in unknown) else PackingError
        raise error(f"its {layer} passes {', '.join(unknown)}, which segment attention does not implement")

    # Flash-attention takes its window from this argument, and the others from the mask.
    if attention_mask is None or (sliding_window and call.flash is not None):
        rule = Rule(scaling, sliding_window, None, softcap, dropout)
    elif isinstance(attention_mask, MaskSpec):
        rule = Rule(scaling, attention_mask.window, attention_mask.chunk, softcap, dropout)
    else:
        raise NeedsOwnAttention(f"its {layer} is given a mask of the model's own making")
    rows, _, tokens, _ = query.shape
    if key.shape[2] != tokens or rows * tokens != call.segments.tokens:
        raise PackingError(
            f"the batch has {call.segments.tokens} tokens, but {layer} got {rows * tokens} queries and "
            f"{rows * key.shape[2]} keys; a filled cache or virtual prompt tokens cannot go with a packed batch"
        )

    call.layers[module] = call is segments
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    sinks = s_aux if sinks is None else sinks
    two_way: Segments | None = call.segments.once(TWO_WAY, lambda: None) if TWO_WAY in vars(module) else None
    with nullcontext() if two_way is None else shadowed(call, segments=two_way):
        output = call.attend(query, key, value, rule, sinks)
    return output.contiguous().unflatten(0, (rows, tokens)), None
