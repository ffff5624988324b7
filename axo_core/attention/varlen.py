"""Attention as one call of a variable-length kernel: torch's, or the flash-attention that the model already uses."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from axo_core.attention.segments import Block, Rule, Segments, cut_at_chunks
from axo_core.devices import to_device


@dataclass(frozen=True)
class Offsets:
    """Where each block's queries and keys start (int32, on the device), and the longest of each."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


@dataclass(frozen=True)
class Kernel:
    """A variable-length kernel.

    Attributes:
        call: takes [tokens, heads, size] tensors. It is causal, with each block's last query on its last key.
        handles: whether it can follow this rule, given the query and the value.
    """

    name: str
    call: Callable[[Tensor, Tensor, Tensor, Offsets, Rule], Tensor]
    handles: Callable[[Tensor, Tensor, Rule], bool]


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: Rule, kernel: Kernel
) -> Tensor:
    """Attend over `segments` with `kernel`. Tensors are [tokens, heads, size]."""
    offsets, index = segments.once(
        ("offsets", rule.chunk, key.device), lambda: _offsets(cut_at_chunks(segments.blocks, rule.chunk), key)
    )
    if index is not None:
        key, value = key.index_select(0, index), value.index_select(0, index)
    return kernel.call(query, key, value, offsets, rule)


def _offsets(blocks: list[Block], key: Tensor) -> tuple[Offsets, Tensor | None]:
    """The kernel's offsets, and the keys to gather unless the blocks take them just as they lie."""
    queries, keys = [block.queries for block in blocks], [block.key_count for block in blocks]
    query_starts, key_starts = (to_device(np.cumsum([0, *n], dtype=np.int32), key.device) for n in (queries, keys))
    spans = [span for block in blocks for span in block.keys]
    in_place = [start for start, _ in spans] + [len(key)] == [0] + [end for _, end in spans]
    index = None if in_place else to_device(torch.cat([torch.arange(*span) for span in spans]), key.device)
    return Offsets(query_starts, key_starts, max(queries), max(keys)), index


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    half = query.dtype in (torch.float16, torch.bfloat16)
    return query.is_cuda and half and size == value.shape[-1] and size <= 256 and size % 8 == 0


def _call_torch(query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, rule: Rule) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 has no such keyword, and takes GQA unasked.
    grouped: dict[str, Any] = {"enable_gqa": True} if _has_gqa_keyword(varlen_attn) else {}
    # Offsets are two tensors even where they are equal. Given one, torch 2.16 sends long samples to cuDNN, which the
    # check at first use has not seen.
    output = varlen_attn(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        offsets.queries,
        offsets.keys,
        offsets.most_queries,
        offsets.most_keys,
        scale=rule.scale,
        window_size=(rule.window - 1 if rule.window else -1, 0),
        **grouped,
    )
    assert isinstance(output, Tensor)
    return output


@cache
def _has_gqa_keyword(function: Callable[..., object]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters


TORCH_KERNEL = Kernel(
    "torch's varlen_attn",
    _call_torch,
    lambda query, value, rule: _suits_flash(query, value) and rule.softcap is None and rule.dropout == 0,
)


def flash_kernel(implementation: str) -> Kernel:
    """The kernel behind one of transformers' flash-attention implementations."""

    def call(query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, rule: Rule) -> Tensor:
        from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

        (_, varlen, *_), (keywords, *_) = lazy_import_flash_attention(implementation)
        output = varlen(
            query,
            key,
            value,
            cu_seqlens_q=offsets.queries,
            cu_seqlens_k=offsets.keys,
            **keywords(
                query_length=offsets.most_queries,
                key_length=offsets.most_keys,
                is_causal=True,
                dropout=rule.dropout,
                softmax_scale=rule.scale,
                sliding_window=rule.window,
                softcap=rule.softcap,
                max_seqlen_q=offsets.most_queries,
                max_seqlen_k=offsets.most_keys,
            ),
        )
        result: Tensor = output[0] if isinstance(output, tuple) else output
        return result

    def handles(query: Tensor, value: Tensor, rule: Rule) -> bool:
        # Only version 2 has dropout, and transformers leaves it out for the others silently.
        return _suits_flash(query, value) and (rule.dropout == 0 or implementation == "flash_attention_2")

    return Kernel(implementation, call, handles)
