"""The row-wise work of `soft.py` on one chunk of logits, in torch operations."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from axo_kernels.rows import argmax, exp_

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd")
_LOWEST = -1e30  # for a banned token, so that 0 × log 0 is 0


class RowSettings(NamedTuple):
    """All that a row kernel needs to know besides its tensors."""

    scale: float
    softcap: float | None
    temperature: float
    entropy: bool
    divergence: str | None = None
    teacher_scale: float = 1.0
    teacher_softcap: float | None = None


SoftRowKernel = Callable[[Tensor, Tensor | None, Tensor, Tensor | None, RowSettings], tuple[Tensor, Tensor]]


def transformed(raw: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, Tensor | float]:
    """The scaled and capped logits, and their derivative with respect to the scaled ones."""
    if softcap is None:
        return raw * scale, 1.0
    bounded = (raw * (scale / softcap)).tanh_()
    return bounded * softcap, 1 - bounded.square()


def torch_soft_rows(
    logits: Tensor, teacher: Tensor | None, targets: Tensor, weights: Tensor | None, settings: RowSettings
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability, entropy, divergence and tempered log-sum-exp, and whether its target is the argmax.

    With `weights` [rows, 4], `logits` [rows, vocab_size] is overwritten by the gradient, with respect to the scaled
    logits, of the first three under their weights less the last under its weight.
    """
    rows, vocab_size = logits.shape
    found = logits.new_zeros(rows, 4, dtype=torch.promote_types(logits.dtype, torch.float32))
    hits = logits.new_empty(rows, dtype=torch.bool)
    step = max(1, (2**17 * min(torch.get_num_threads(), 16) if logits.is_cpu else 2**22) // vocab_size)
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        target, out, temperature = targets[part, None], found[part], settings.temperature
        z, slope = transformed(logits[part].to(found.dtype), settings.scale, settings.softcap)
        hits[part] = (argmax(z) == target)[:, 0]
        log_q, q, out[:, 3] = _distribution(z / temperature if temperature != 1 else z)
        log_plain, plain = _distribution(z)[:2] if temperature != 1 else (log_q, q)
        out[:, 0] = log_plain.gather(1, target)[:, 0]
        if settings.entropy:
            out[:, 1] = -(plain * log_plain).sum(1)
        if teacher is not None:
            other = transformed(teacher[part].to(found.dtype), settings.teacher_scale, settings.teacher_softcap)[0]
            out[:, 2], towards = _divergence(*_distribution(other.div_(temperature))[:2], log_q, q, settings.divergence)
        if weights is None:
            continue
        target_weight, entropy_weight, divergence_weight, selected_weight = weights[part].T[..., None]
        gradient = plain * -target_weight
        if settings.entropy:
            gradient.addcmul_(plain * (log_plain + out[:, 1:2]), -entropy_weight)
        if teacher is not None:
            gradient.addcmul_(towards, divergence_weight / temperature)
        gradient.addcmul_(q, -selected_weight / temperature).scatter_add_(1, target, target_weight)
        logits[part] = gradient if settings.softcap is None else gradient.mul_(slope)
    return found, hits


def _distribution(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities, which take the place of `z`, the probabilities, and the log-sum-exp."""
    peak = z.amax(1, keepdim=True)
    exponentials = exp_(z.sub_(peak).clamp_min_(_LOWEST).clone())
    total = exponentials.sum(1, keepdim=True)  # `sum` adds pairwise, which keeps the many tiny terms
    return z.sub_(total.log()), exponentials.div_(total), (peak + total.log())[:, 0]


def _divergence(log_p: Tensor, p: Tensor, log_q: Tensor, q: Tensor, kind: str | None) -> tuple[Tensor, Tensor]:
    """Its value for each row, and its gradient with respect to the tempered logits. It overwrites the teacher's."""
    if kind == "forward_kl":
        return log_p.sub_(log_q).mul_(p).sum(1), p.neg_().add_(q)
    log_other = log_p if kind == "reverse_kl" else torch.logaddexp(log_p, log_q).sub_(math.log(2))
    ratio = log_q - log_other
    value = (q * ratio).sum(1)
    gradient = ratio.sub_(value[:, None]).mul_(q)
    if kind == "reverse_kl":
        return value, gradient
    return (value + log_p.sub_(log_other).mul_(p).sum(1)) / 2, gradient.div_(2)
