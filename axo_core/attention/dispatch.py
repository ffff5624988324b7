"""The one attention function. It picks a backend for each call, and trusts a kernel only after checking it."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from axo_core.attention.backend import Attention, Backend, GatherKeys, Pair, is_autocasting
from axo_core.attention.blocks import Block, Blocks, Rule
from axo_core.attention.cuda import EFFICIENT, FLASH
from axo_core.attention.first_use import fault_of
from axo_core.attention.flash_attention import FlashAttention
from axo_core.attention.flex import FLEX
from axo_core.attention.plain import PLAIN
from axo_core.attention.segments import Segments
from axo_core.attention.tiled import CPU_FLASH

# For each type of device, the fastest first. `meta` stands for a GPU when bytes and operations are counted.
KERNELS: dict[str, Sequence[Backend]] = {
    "cpu": [CPU_FLASH],
    "cuda": [FLASH, EFFICIENT, FLEX],
    "meta": [FLASH, EFFICIENT, FLEX],
}
_QUIET_DEVICES = ("cpu", "meta")  # where a call for each tile costs next to nothing
_NO_RULE = Rule()
_told: set[str] = set()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Iterable[Block],
    rule: Rule = _NO_RULE,
    sinks: Tensor | None = None,
    *,
    gather_keys: GatherKeys | None = None,
) -> Pair:
    """Attention over `blocks`: the output, and the log-sum-exp of each query's scores. Both are differentiable.

    Args:
        query: [queries, heads, size], in the order of the blocks.
        key: [keys, key heads, size], which the blocks' spans refer to. A key may be in any number of blocks.
        value: [keys, key heads, value size].
        blocks: pass the same `Blocks` to every layer, and the calls are planned once.
        sinks: [heads], a further score for each query, which counts in the log-sum-exp and has no value.
        gather_keys: makes the blocks' keys and values from `key` and `value`, in the forward pass and again in the
            backward pass, so that they are not kept.

    Returns:
        [queries, heads, value size], and [queries, heads] in float32 or wider.
    """
    query, key, value = in_autocast_dtype(query, key, value)
    blocks = blocks if isinstance(blocks, Blocks) else Blocks(blocks)
    rule = _resolved(rule, query, blocks)
    backend = _choose(query, key, value, blocks, rule)
    return Attention(backend, blocks, rule, gather_keys)(query, key, value, sinks)


def segment_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    rule: Rule,
    sinks: Tensor | None = None,
    flash: FlashAttention | None = None,
) -> Tensor:
    """A layer's output over `segments`. Tensors are [tokens, heads, size], and hold this rank's tokens."""
    blocks = segments.shared_blocks

    def output(
        query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, gather_keys: GatherKeys | None = None
    ) -> Tensor:
        if flash is not None and sinks is None and gather_keys is None:
            resolved = _resolved(rule, query, blocks)
            if _is_usable(flash, query, key, value, blocks, resolved):
                blocks.backends.add(flash.name)
                return flash(query, key, value, blocks, resolved)
        return attend(query, key, value, blocks, rule, sinks, gather_keys=gather_keys)[0]

    query, key, value = in_autocast_dtype(query, key, value)
    if segments.exchange is None:
        return output(query, key, value, sinks)
    return segments.exchange(output, query, key, value, sinks)


def in_autocast_dtype(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotary embeddings leave queries and keys in float32, beside half-precision values."""
    if not is_autocasting(query.device) or query.dtype == torch.float64:
        return query, key, value
    dtype = torch.get_autocast_dtype(query.device.type)
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _resolved(rule: Rule, query: Tensor, blocks: Blocks) -> Rule:
    """The rule with its scale, which padded heads would change, and without a window that hides nothing."""
    scale = query.shape[-1] ** -0.5 if rule.scale is None else rule.scale
    return replace(rule, scale=scale, window=rule.window if rule.window and rule.window < blocks.reach else None)


def _choose(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> Backend:
    reasons = []
    for kernel in KERNELS.get(query.device.type, ()):
        reason = kernel.obstacle(query, value, blocks, rule) or _fault(kernel, query, key, value, rule)
        if reason is None:
            blocks.backends.add(kernel.name)
            return kernel
        reasons.append(f"{kernel.name} {reason}")
    why = "; ".join(reasons) or f"there is no kernel for {query.device.type}"
    blocks.backends.add(f"{PLAIN.name} ({why})")
    if query.device.type not in _QUIET_DEVICES and why not in _told:
        _told.add(why)
        warnings.warn(f"Attention falls back to {PLAIN.name}, which is slower: {why}.", stacklevel=2)
    return PLAIN


def _fault(kernel: Backend, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> str | None:
    def run(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> Pair:
        return Attention(kernel, blocks, rule)(query, key, value)

    return fault_of(kernel.name, run, lambda *call: kernel.obstacle(*call) is None, query, key, value, rule)


def _is_usable(flash: FlashAttention, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> bool:
    if not flash.takes(query, value, blocks, rule):
        return False
    return fault_of(flash.name, lambda *call: [flash(*call)], flash.takes, query, key, value, rule) is None
