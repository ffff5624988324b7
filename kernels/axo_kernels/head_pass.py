"""A pass over the head, a chunk of positions at a time: project, run the backend's row kernel, form the gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from axo_kernels.matmul import logits_into, matmul_into
from axo_kernels.rows import RowKernel, new_logits

# float16 would flush the small probabilities of a large vocabulary to zero, and the loss scale that prevents
# it arrives only in the backward pass. So logit gradients are stored with this for their largest weight.
_FLOAT16_PEAK = 2.0**15


@dataclass(frozen=True)
class Plan:
    """How one call is computed."""

    rows: RowKernel
    dtype: torch.dtype  # of the matmuls' operands and of the logits
    scale: float = 1.0
    softcap: float | None = None

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)


def needs_gradients(*tensors: Tensor | None) -> tuple[bool, ...]:
    """Unlike `ctx.needs_input_grad`, this knows whether gradients are enabled."""
    return tuple(torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors)


class HeadPass:
    """Fills in `logprobs`, `hits` and `gradients` for runs of positions. Use it outside autocast.

    Args:
        needs: which of `hidden`, `weight` and `bias` get a gradient.
        logits: the buffer for a chunk, or the rows that a new one is to have.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        plan: Plan,
        needs: tuple[bool, ...],
        logits: Tensor | int,
    ) -> None:
        self.hidden, self.targets, self.plan = hidden, targets, plan
        self.weight, self.bias = weight.to(plan.dtype), None if bias is None else bias.to(plan.dtype)
        self.logits = new_logits(logits, len(weight), plan.dtype, hidden.device) if isinstance(logits, int) else logits
        self.logprobs = hidden.new_zeros(len(targets), dtype=plan.wide)
        self.hits = hidden.new_empty(len(targets), dtype=torch.bool)
        allocate = torch.empty if len(targets) else torch.zeros
        self.gradients = [
            allocate(t.shape, dtype=plan.wide, device=t.device) if need and t is not None else None
            for t, need in zip((hidden, weight, bias), needs, strict=True)
        ]
        self.factor: Tensor | float = plan.scale  # the gradients are still to be multiplied by it

    def score(self, run: slice) -> None:
        """Find the run's values. The logits of its first chunk stay in the buffer."""
        for part in reversed(self._chunks(run)):
            self._visit(part, None)

    def differentiate(self, run: slice, weights: Tensor, scored: bool = False) -> None:
        """Find the run's values and gradients of -sum(weights * logprobs). `weights` covers all positions.

        Runs must come in order, and in float16 there can be only one. `scored` says that the buffer is as `score` left
        it for this run.
        """
        if self.plan.dtype == torch.float16 and len(weights):
            largest = weights.abs().amax().clamp_min(1e-30)
            weights, self.factor = weights / largest * _FLOAT16_PEAK, largest * (self.plan.scale / _FLOAT16_PEAK)
        for part in self._chunks(run):
            self._visit(part, weights[part].contiguous(), projected=scored and part.start == run.start)

    def _chunks(self, run: slice) -> list[slice]:
        size = len(self.logits)
        return [slice(start, min(start + size, run.stop)) for start in range(run.start, run.stop, size)]

    def _rows(self, logits: Tensor, part: slice, weights: Tensor | None) -> None:
        plan = self.plan
        self.logprobs[part], self.hits[part] = plan.rows(logits, self.targets[part], weights, plan.scale, plan.softcap)

    def _visit(self, part: slice, weights: Tensor | None, projected: bool = False) -> None:
        states = self.hidden[part].to(self.plan.dtype)
        logits = self.logits[: len(states)]
        if not projected:
            logits_into(logits, states, self.weight, self.bias)
        self._rows(logits, part, weights)
        if weights is None:
            return
        grad_hidden, grad_weight, grad_bias = self.gradients
        if grad_hidden is not None:
            matmul_into(grad_hidden[part], logits, self.weight)
        if grad_weight is not None:
            matmul_into(grad_weight, logits.T, states, add=part.start > 0)
        if grad_bias is not None:
            matmul_into(grad_bias[:, None], logits.T, logits.new_ones((len(states), 1)), add=part.start > 0)
