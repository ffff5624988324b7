"""Runs the kernel of `narrow_kernel.py` on torch's threads, for the keys that a sequence shares with few others."""

import warnings
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from axo_core.attention.blocks import Rule
from axo_core.rollouts.decoding.narrow_kernel import work
from axo_core.rollouts.decoding.thin_linear import on_all_threads, suits_this_cpu
from axo_kernels.cpu_matmul import is_exact_float32

Part = tuple[range, range]  # some sequences, and keys of the tree that all of them see
_FEW_PAIRS = 2048  # of a sequence and a key, which are not worth a call of torch's kernel


def is_narrow(part: Part) -> bool:
    rows, keys = part
    return len(rows) == 1 or len(rows) * len(keys) <= _FEW_PAIRS


def spans_of_rows(parts: Sequence[Part], count: int) -> Tensor:
    """[rows, spans, 2]: where each sequence's keys start and end in the tree, filled up with empty spans."""
    spans: list[list[tuple[int, int]]] = [[] for _ in range(count)]
    for rows, keys in parts:
        for row in rows:
            spans[row].append((keys.start, keys.stop))
    most = max(map(len, spans))
    return torch.tensor([own + [(0, 0)] * (most - len(own)) for own in spans], dtype=torch.int64, device="cpu")


def suits_narrow_attention(query: Tensor, held: Sequence[Tensor], rule: Rule) -> bool:
    """`held` are a layer's keys and values. The kernel reads them as raw memory."""
    is_plain = all(x.dtype == query.dtype and x.is_contiguous() and x.shape[-1] == query.shape[-1] for x in held)
    has_no_rule = not (rule.window or rule.chunk) and rule.softcap is None
    return is_plain and has_no_rule and is_exact_float32(query) and suits_this_cpu() and _agrees_with_torch()


def attend_narrowly(
    query: Tensor, held: Sequence[Tensor], length: int, spans: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Over each sequence's first `length` own keys and its `spans`.

    Args:
        query: [rows, key heads, group, size].
        held: the tree's keys and values [1, key heads, tokens, size], and the sequences' [rows or more, ...].

    Returns:
        The output [1, key heads, rows × group, size], and its log-sum-exp.
    """
    rows, heads, group, size = query.shape
    tree_keys, tree_values, own_keys, own_values = held
    scaled = (query * (size**-0.5 if scale is None else scale)).contiguous()
    output, log_sum = query.new_empty(1, heads, rows * group, size), query.new_empty(1, heads, rows * group)
    sizes = (rows, heads, group, size, length, own_keys.shape[2], tree_keys.shape[2], spans.shape[1])
    tensors = (scaled, own_keys, own_values, tree_keys, tree_values, spans, output, log_sum)
    job = np.array([0, *sizes, *(x.data_ptr() for x in tensors)], np.int64)  # the first counts the tasks taken
    on_all_threads(work)(job.ctypes.data)
    return output, log_sum


@cache
def _agrees_with_torch() -> bool:
    generator = torch.Generator().manual_seed(0)
    query, *held = torch.randn(5, 1, 2, 11, 19, generator=generator, dtype=torch.float32, device="cpu")
    keys, values = (torch.cat([own[:, :, :6], tree[:, :, 2:]], 2) for tree, own in (held[::2], held[1::2]))
    try:
        found, _ = attend_narrowly(query, held, 6, spans_of_rows([(range(1), range(2, 11))], 1), 0.3)
        with torch.autocast("cpu", enabled=False):
            torch.testing.assert_close(found, (query @ keys.mT * 0.3).softmax(-1) @ values, atol=1e-4, rtol=1e-4)
    except Exception as error:  # a compiler may raise anything
        message = f"The attention for decoding failed its check, so the slower one of torch is used: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True
