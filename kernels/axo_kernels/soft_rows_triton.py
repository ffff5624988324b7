"""The row-wise work of `soft.py` as one Triton kernel: a program a row, three reads and one write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from axo_kernels.rows_triton import _transform, launch_shape, launching_on
from axo_kernels.soft_rows import DIVERGENCES, RowSettings


def triton_soft_rows(
    logits: Tensor, teacher: Tensor | None, targets: Tensor, weights: Tensor | None, settings: RowSettings
) -> tuple[Tensor, Tensor]:
    """As `torch_soft_rows`, with no host sync. `teacher` has the strides of `logits`."""
    rows, vocab_size = logits.shape
    found = logits.new_empty(rows, 4, dtype=torch.float32)
    hits = logits.new_empty(rows, dtype=torch.int32)
    with launching_on(logits):
        soft_row_kernel[(rows,)](
            logits,
            logits if teacher is None else teacher,
            targets,
            found if weights is None else weights.contiguous(),
            found,
            hits,
            float(settings.scale),
            float(settings.softcap or 1),
            float(settings.teacher_scale),
            float(settings.teacher_softcap or 1),
            1 / settings.temperature,
            STRIDE=logits.stride(0),
            CAPPED=settings.softcap is not None,
            TEACHER_CAPPED=settings.teacher_softcap is not None,
            KIND=0 if teacher is None else 1 + DIVERGENCES.index(str(settings.divergence)),
            GRADIENT=weights is not None,
            **launch_shape(vocab_size),
        )
    return found if settings.entropy else found.index_fill_(1, targets.new_ones(1), 0), hits.bool()


@triton.jit
def _load(row, columns, scale, softcap, CAPPED: tl.constexpr, VOCAB_SIZE: tl.constexpr):
    """Past the vocabulary, and for a banned token, a logit is finite but has the probability 0."""
    z = _transform(tl.load(row + columns, mask=columns < VOCAB_SIZE, other=0.0), scale, softcap, CAPPED)
    return tl.where(columns < VOCAB_SIZE, tl.maximum(z, -1e30), -1e30)


@triton.jit
def _log_other(log_p, log_q, KIND: tl.constexpr):
    """What the student's distribution is compared with: the teacher's, or for JSD their mean."""
    if KIND == 3:
        log_p = tl.maximum(log_p, log_q) + tl.log(0.5 + 0.5 * tl.exp(-tl.abs(log_p - log_q)))
    return log_p


@triton.jit
def soft_row_kernel(
    logits,
    teacher,
    targets,
    weights,
    found,
    hits,
    scale,
    softcap,
    teacher_scale,
    teacher_softcap,
    coolness,
    STRIDE: tl.constexpr,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    KIND: tl.constexpr,
    GRADIENT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`coolness` is 1 / temperature. `KIND` is 0 with no teacher, and then counts through `DIVERGENCES`."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    teacher += row * STRIDE
    target = tl.load(targets + row).to(tl.int32)

    peak = tl.full((), -1e30, tl.float32)
    teacher_peak = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    tempered_total = tl.zeros((), tl.float32)
    teacher_total = tl.zeros((), tl.float32)
    top = tl.zeros((), tl.int32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = _load(logits, columns, scale, softcap, CAPPED, VOCAB_SIZE)
        block_peak, block_top = tl.max(z, axis=0, return_indices=True)
        top = tl.where(block_peak > peak, start + block_top, top)
        new = tl.maximum(peak, block_peak)
        total = total * tl.exp(peak - new) + tl.sum(tl.exp(z - new), axis=0)
        tempered_total = tempered_total * tl.exp((peak - new) * coolness) + tl.sum(tl.exp((z - new) * coolness), axis=0)
        peak = new
        if KIND > 0:
            t = _load(teacher, columns, teacher_scale, teacher_softcap, TEACHER_CAPPED, VOCAB_SIZE)
            new = tl.maximum(teacher_peak, tl.max(t, axis=0))
            teacher_total *= tl.exp((teacher_peak - new) * coolness)
            teacher_total += tl.sum(tl.exp((t - new) * coolness), axis=0)
            teacher_peak = new

    logprob = tl.zeros((), tl.float32)
    entropy = tl.zeros((), tl.float32)
    from_student = tl.zeros((), tl.float32)
    from_teacher = tl.zeros((), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = _load(logits, columns, scale, softcap, CAPPED, VOCAB_SIZE) - peak
        log_plain = z - tl.log(total)
        logprob += tl.sum(tl.where(columns == target, log_plain, 0.0), axis=0)
        entropy -= tl.sum(tl.exp(log_plain) * log_plain, axis=0)
        if KIND > 0:
            t = _load(teacher, columns, teacher_scale, teacher_softcap, TEACHER_CAPPED, VOCAB_SIZE) - teacher_peak
            log_p, log_q = t * coolness - tl.log(teacher_total), z * coolness - tl.log(tempered_total)
            other = _log_other(log_p, log_q, KIND)
            from_student += tl.sum(tl.exp(log_q) * (log_q - other), axis=0)
            from_teacher += tl.sum(tl.exp(log_p) * (log_p - (log_q if KIND == 1 else other)), axis=0)
    divergence = (from_student + from_teacher) / 2
    if KIND == 1:
        divergence = from_teacher
    if KIND == 2:
        divergence = from_student
    tl.store(found + 4 * row, tl.where((target >= 0) & (target < VOCAB_SIZE), logprob, float("nan")))
    tl.store(found + 4 * row + 1, entropy)
    tl.store(found + 4 * row + 2, divergence)
    tl.store(found + 4 * row + 3, peak * coolness + tl.log(tempered_total))
    tl.store(hits + row, (top == target).to(tl.int32))

    if GRADIENT:
        tl.debug_barrier()  # every thread has read the row before one of them overwrites it
        target_weight, entropy_weight = tl.load(weights + 4 * row), tl.load(weights + 4 * row + 1)
        divergence_weight, selected_weight = tl.load(weights + 4 * row + 2), tl.load(weights + 4 * row + 3)
        for start in range(0, VOCAB_SIZE, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            z = _load(logits, columns, scale, softcap, CAPPED, VOCAB_SIZE)
            log_plain, log_q = z - peak - tl.log(total), (z - peak) * coolness - tl.log(tempered_total)
            gradient = tl.where(columns == target, target_weight, 0.0) - tl.exp(log_q) * (selected_weight * coolness)
            gradient -= tl.exp(log_plain) * target_weight + tl.exp(log_plain) * (log_plain + entropy) * entropy_weight
            if KIND > 0:
                t = _load(teacher, columns, teacher_scale, teacher_softcap, TEACHER_CAPPED, VOCAB_SIZE) - teacher_peak
                log_p = t * coolness - tl.log(teacher_total)
                if KIND == 1:
                    towards = tl.exp(log_q) - tl.exp(log_p)
                else:
                    towards = tl.exp(log_q) * (log_q - _log_other(log_p, log_q, KIND) - from_student)
                gradient += towards * (divergence_weight * coolness * (0.5 if KIND == 3 else 1.0))
            if CAPPED:
                ratio = tl.maximum(z, -softcap) * (1 / softcap)
                gradient *= 1 - ratio * ratio
            tl.store(logits + columns, gradient.to(logits.dtype.element_ty), mask=columns < VOCAB_SIZE)
