"""FlexAttention as a variable-length kernel, for what torch's others lack, such as Gemma 2's soft-cap.

Each query sees one run of keys, so one mask function serves every layout and rule. The backward pass runs the forward
pass again, since FlexAttention's own cannot be given another log-sum-exp.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils._python_dispatch import _disable_current_modes

from axo_core.attention.backend import Gradients, Outcome, Pair
from axo_core.attention.blocks import Blocks, Rule
from axo_core.attention.cuda import rounded_up
from axo_core.attention.varlen import Call, Varlen
from axo_core.devices import to_device

_TILE = 128
_NARROWEST_HEAD = 16
_MOST_COMPILATIONS = 64  # each width of head, with and without gradients, and the sizes that the compiler sets apart


class Flex(Varlen):
    name = "FlexAttention"

    def obstacle(self, query: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> str | None:
        if rule.dropout:
            return "has no dropout"
        if query.dtype == torch.float64:
            return f"has no {query.dtype}"
        if query.is_meta:
            return "does not run on the meta device"
        # Uncompiled, it would hold every score.
        return "needs torch.compile, which is switched off" if os.environ.get("TORCHDYNAMO_DISABLE") == "1" else None

    def head_sizes(self, key_size: int, value_size: int) -> tuple[int, int]:
        return max(key_size, _NARROWEST_HEAD), max(value_size, _NARROWEST_HEAD)

    def forward_call(self, query: Tensor, key: Tensor, value: Tensor, call: Call, rule: Rule) -> Pair:
        if call.derived is None:
            with torch.inference_mode(False):
                call.derived = block_mask(call)
        cap = None if rule.softcap is None else query.new_full((), rule.softcap, dtype=torch.float32)
        if not torch.is_grad_enabled():
            query, key, value = query.detach(), key.detach(), value.detach()
        query, key, value = (x.contiguous().unsqueeze(0).transpose(1, 2) for x in (query, key, value))
        output, log_sum_exp = self.kernel(query, key, value, cast(BlockMask, call.derived), cap, rule.scale)
        return output[0].transpose(0, 1), log_sum_exp[0].T

    def backward_call(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, call: Call, rule: Rule
    ) -> Gradients:
        query, key, value = (x.detach().requires_grad_() for x in (query, key, value))
        with torch.enable_grad():
            output, log_sum_exp = self.forward_call(query, key, value, call, rule)
        # These keys have this share of the whole softmax.
        share = torch.exp(log_sum_exp - outcome.log_sum_exp)
        grad_output = outcome.grad_output * share.unsqueeze(-1)
        grad_log_sum_exp = (grad_output * (output.to(share.dtype) - outcome.output)).sum(-1)
        grad_outputs = (grad_output.to(output.dtype), grad_log_sum_exp)
        return cast(Gradients, torch.autograd.grad((output, log_sum_exp), (query, key, value), grad_outputs))

    def kernel(
        self, query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, cap: Tensor | None, scale: float | None
    ) -> Pair:
        """`flex`, compiled. A dispatch mode, such as that of selective checkpointing, would stop the compiler."""
        with _disable_current_modes(), torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS):
            return _compiled()(query, key, value, mask, cap, scale)


def flex(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, cap: Tensor | None, scale: float | None) -> Pair:
    """Tensors are [1, heads, tokens, size]. The cap is a tensor, so that another value is not compiled anew."""

    def capped(score: Tensor, row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return score if cap is None else torch.tanh(score / cap) * cap

    output, extras = flex_attention(
        query,
        key,
        value,
        score_mod=capped,
        block_mask=mask,
        scale=scale,
        enable_gqa=True,
        kernel_options={"FORCE_USE_FLEX_ATTENTION": True},  # and not its kernel for decoding, for a short row
        return_aux=AuxRequest(lse=True),
    )
    assert extras.lse is not None
    return output, extras.lse


@cache
def _compiled() -> Callable[..., Pair]:
    return torch.compile(flex, fullgraph=True)


def block_mask(call: Call) -> BlockMask:
    """The call's mask, with its tiles listed on the host. torch's own builder would evaluate every pair of tokens."""
    sequences, numbers = call.query_indices()
    queries, keys = len(sequences), int(call.key_counts.sum())
    end = call.key_counts.cumsum()[sequences]
    first = end - call.key_counts[sequences]
    after_own = end - call.query_counts[sequences] + numbers + 1
    if call.window:
        first = np.maximum(first, after_own - call.window)
    if call.causal:
        end = after_own
    first, end = (np.pad(x, (0, rounded_up(queries, _TILE) - queries), "edge") for x in (first, end))

    tile_starts = np.arange(0, keys, _TILE)
    firsts, ends = first.reshape(-1, _TILE), end.reshape(-1, _TILE)
    touched = (tile_starts + _TILE > firsts.min(1, keepdims=True)) & (tile_starts < ends.max(1, keepdims=True))
    full = (tile_starts >= firsts.max(1, keepdims=True)) & (tile_starts + _TILE <= ends.min(1, keepdims=True))
    first_key, end_of_keys = (to_device(x.astype(np.int32), call.device) for x in (first, end))

    def is_visible(row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return (key_index >= first_key[query_index]) & (key_index < end_of_keys[query_index])

    partial_counts, partial_tiles = _listed(touched & ~full, call.device)
    full_counts, full_tiles = _listed(full, call.device)
    return BlockMask.from_kv_blocks(
        partial_counts, partial_tiles, full_counts, full_tiles, _TILE, is_visible, seq_lengths=(queries, keys)
    )


def _listed(chosen: np.ndarray, device: torch.device) -> Pair:
    """For each tile of queries, how many tiles of keys are chosen, and all their numbers with the chosen ones first."""
    counts = chosen.sum(1).astype(np.int32)
    numbers = np.argsort(~chosen, axis=1, kind="stable").astype(np.int32)
    return to_device(counts[None, None], device), to_device(numbers[None, None], device)


FLEX = Flex()
