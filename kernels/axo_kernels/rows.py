"""The row-wise work on one chunk of logits, in torch operations."""

import math
from typing import Protocol

import torch
from torch import Tensor

_SEGMENT = 256


class RowKernel(Protocol):
    """What a backend supplies. The matmuls around it are the same for all."""

    def __call__(
        self, logits: Tensor, targets: Tensor, weights: Tensor | None, scale: float, softcap: float | None
    ) -> tuple[Tensor, Tensor]:
        """Return each row's target log-probability, and whether the target is the row's argmax.

        `logits` [rows, vocab_size] has contiguous rows, and is neither scaled nor capped yet. With `weights` [rows]
        it is overwritten by the gradient of -sum(weights * logprobs) with respect to `scale * logits`; without,
        it is left as it is.
        """


def new_logits(rows: int, vocab_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty [rows, vocab_size] buffer whose rows start an odd number of cache lines apart.

    Vocabularies are often a multiple of 1,024, which maps a whole column to one cache set and slows a CPU's
    matmuls. An odd vocabulary leaves a GPU's rows unaligned.
    """
    line = (64 if device.type == "cpu" else 128) // dtype.itemsize
    return torch.empty((rows, (-(-vocab_size // line) | 1) * line), dtype=dtype, device=device)[:, :vocab_size]


def torch_rows(
    logits: Tensor, targets: Tensor, weights: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """A `RowKernel` for any device. It takes a few rows at a time, so that its passes over them hit the cache."""
    rows, vocab_size = logits.shape
    wide = torch.promote_types(logits.dtype, torch.float32)
    elements = 2**19 * min(torch.get_num_threads(), 16) if logits.is_cpu else 2**23
    step = min(rows, max(1, elements // vocab_size))
    in_place = weights is not None and logits.dtype == wide
    scratch = None if in_place else logits.new_empty((step, vocab_size), dtype=wide)
    logprobs = logits.new_empty(rows, dtype=wide)
    hits = logits.new_empty(rows, dtype=torch.bool)

    for start in range(0, rows, step):
        part = slice(start, start + step)
        raw, target = logits[part], targets[part, None]
        z = raw if scratch is None else scratch[: len(raw)].copy_(raw)
        slope = None
        if softcap is not None:
            z.mul_(scale / softcap).tanh_()
            slope = None if weights is None else z.square().neg_().add_(1)
            z.mul_(softcap)
        elif scale != 1:
            z.mul_(scale)

        top = argmax(z)
        hits[part] = (top == target)[:, 0]
        picked = z.sub_(z.gather(1, top)).gather(1, target)
        # Not softmax: `sum` adds pairwise, which keeps the many tiny terms of a confident row.
        total = exp_(z).sum(1, keepdim=True)
        logprobs[part] = (picked - total.log())[:, 0]

        if weights is not None:
            weight = weights[part, None]
            z.mul_(weight / total).scatter_add_(1, target, -weight)
            if slope is not None:
                z.mul_(slope)
            if not in_place:
                raw.copy_(z)
    return logprobs, hits


def exp_(z: Tensor) -> Tensor:
    """On AMD's CPUs, torch's `exp` takes twice as long as a multiplication and `exp2`."""
    return z.mul_(math.log2(math.e)).exp2_() if z.is_cpu else z.exp_()


def argmax(z: Tensor) -> Tensor:
    """`z.argmax(1, keepdim=True)` at the cost of `amax`, which a CPU vectorises and runs four times as fast."""
    vocab_size = z.shape[1]
    if not z.is_cpu or vocab_size <= _SEGMENT:
        return z.argmax(1, keepdim=True)
    peaks = torch.cat([z.unfold(1, _SEGMENT, _SEGMENT).amax(2), z[:, -_SEGMENT:].amax(1, keepdim=True)], dim=1)
    start = (peaks.argmax(1, keepdim=True) * _SEGMENT).clamp_(max=vocab_size - _SEGMENT)
    return start + z.gather(1, start + torch.arange(_SEGMENT)).argmax(1, keepdim=True)
