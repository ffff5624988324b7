"""More than the target's log-probability, from the same chunks: entropy, chosen tokens, and a teacher's divergence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from axo_kernels.backends import plan_for, soft_kernel_for
from axo_kernels.chunked import chunk_rows
from axo_kernels.head_pass import HeadPass, Plan, needs_gradients
from axo_kernels.matmul import logits_into
from axo_kernels.rows import new_logits
from axo_kernels.soft_rows import RowSettings, SoftRowKernel, transformed

LOGPROB, ENTROPY, DIVERGENCE, SELECTED = range(4)  # the columns of the values; the selected tokens fill the rest
_STEEPEST = 64.0  # a bound on a term's gradient, which float16 must hold


class Head(NamedTuple):
    """An output layer with its input, `hidden` [positions, hidden_size]. Without a weight, `hidden` are the logits."""

    hidden: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None

    def to(self, device: torch.device, dtype: torch.dtype) -> "Head":
        """`hidden` is cast a chunk at a time."""
        weight, bias = (None if x is None else x.to(device, dtype) for x in (self.weight, self.bias))
        return self._replace(hidden=self.hidden.to(device), weight=weight, bias=bias)

    @property
    def vocab_size(self) -> int:
        return self.hidden.shape[-1] if self.weight is None else len(self.weight)

    def first_tokens(self, count: int) -> "Head":
        """The same layer without the rows from `count` on. Its tensors are views."""
        if self.weight is None:
            return self._replace(hidden=self.hidden[..., :count])
        return self._replace(weight=self.weight[:count], bias=None if self.bias is None else self.bias[:count])

    def logits(self, part: slice, out: Tensor) -> Tensor:
        """Before the scale and the soft-cap."""
        if self.weight is None:
            return out.copy_(self.hidden[part])
        logits_into(out, self.hidden[part].to(out.dtype), self.weight, self.bias)
        return out


@dataclass(frozen=True)
class Terms:
    """What to compute at each position. The divergence and the selected log-probabilities are at `temperature`.

    Attributes:
        token_ids: [positions, k], the tokens to select.
        teacher: if its vocabulary is padded to another size, the divergence is over the tokens that both heads have.
        weights: [positions, 3 + k], if the loss is known to be the values' sum under these weights. Its gradients are
            then formed while each chunk of logits is at hand, which saves a matmul.
        tempers_all: the target's log-probability and the entropy are at `temperature` too.
        trains_logprob_only: no other value will get a gradient. Under a frozen head, that too saves the matmul.
    """

    temperature: float = 1.0
    entropy: bool = False
    token_ids: Tensor | None = None
    teacher: Head | None = None
    divergence: str = "forward_kl"
    weights: Tensor | None = None
    tempers_all: bool = False
    trains_logprob_only: bool = False

    def row_settings(self, scale: float, softcap: float | None) -> RowSettings:
        if self.teacher is None:
            return RowSettings(scale, softcap, self.temperature, self.entropy)
        teacher_transform = self.teacher.scale or 1.0, self.teacher.softcap
        return RowSettings(scale, softcap, self.temperature, self.entropy, self.divergence, *teacher_transform)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def soft_project(head: Head, targets: Tensor, terms: Terms, backend: str = "auto") -> tuple[Tensor, Tensor, Tensor]:
    """The values [positions, 3 + k], their weighted sum, and how many of `targets` [positions] are the argmax.

    With `terms.weights` the sum is differentiable, and otherwise the values are.
    """
    if terms.teacher is not None:
        if terms.teacher.vocab_size < head.vocab_size:
            return _with_narrower_teacher(head, targets, terms, backend)
        terms = replace(terms, teacher=terms.teacher.first_tokens(head.vocab_size))
    hidden, weight, bias, scale, softcap = head
    assert weight is not None
    if terms.tempers_all:  # dividing capped logits by T is dividing the scale and the cap by it
        scale, softcap = (scale or 1.0) / terms.temperature, softcap and softcap / terms.temperature
        terms = replace(terms, temperature=1.0)
    plan = plan_for("torch" if backend == "auto" else backend, hidden, weight, scale or 1.0, softcap)
    kernel = soft_kernel_for(backend, hidden.device, plan.dtype, len(weight), terms.row_settings(plan.scale, softcap))
    needs = needs_gradients(hidden, weight, bias)
    function: Any = _SoftHead  # `apply` has no annotations
    with torch.autocast(hidden.device.type, enabled=False):
        values, total, correct = function.apply(hidden, weight, bias, targets, plan, needs, terms, kernel)
    return values, total, correct


def _with_narrower_teacher(head: Head, targets: Tensor, terms: Terms, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The divergence has a softmax of its own, over fewer tokens than the other values, so it takes a second pass."""
    assert terms.teacher is not None
    values, total, correct = soft_project(head, targets, replace(terms, teacher=None), backend)
    is_divergence = torch.arange(values.shape[1], device=values.device) == DIVERGENCE
    weights = None if terms.weights is None else (terms.weights * is_divergence)[:, :SELECTED]
    divergence_only = replace(terms, entropy=False, token_ids=None, weights=weights)
    shared = head.first_tokens(terms.teacher.vocab_size)
    shared_values, shared_total, _ = soft_project(shared, torch.zeros_like(targets), divergence_only, backend)
    return torch.where(is_divergence, shared_values[:, DIVERGENCE, None], values), total + shared_total, correct


class _SoftPass(HeadPass):
    """A pass over the head that fills in `values`, [positions, 3 + k]."""

    def __init__(
        self, inputs: Sequence[Tensor], plan: Plan, needs: tuple[bool, ...], terms: Terms, kernel: SoftRowKernel
    ) -> None:
        hidden, weight, bias, targets = inputs
        rows = chunk_rows(len(targets), weight, plan)
        rows = rows if terms.teacher is None else -(-rows // 2)  # the two models share the memory of one chunk
        super().__init__(hidden, weight, bias, targets, plan, needs, rows)
        self.terms, self.kernel, self.teacher = terms, kernel, terms.teacher
        self.settings = terms.row_settings(plan.scale, plan.softcap)
        self.token_ids = targets.new_empty(len(targets), 0) if terms.token_ids is None else terms.token_ids
        self.values = hidden.new_zeros(len(targets), SELECTED + self.token_ids.shape[1], dtype=plan.wide)
        self.term_weights = self.values[:0]
        if terms.teacher is not None:
            self.teacher = terms.teacher.to(hidden.device, plan.dtype)
            self.teacher_logits = new_logits(rows, len(weight), plan.dtype, hidden.device)

    def weigh(self, weights: Tensor) -> None:
        """Find the values, and the gradients of their sum under `weights`."""
        if len(weights):
            bound = weights.abs().sum(1).amax().clamp_min(1e-30) * (_STEEPEST / min(1.0, self.terms.temperature))
            self.term_weights = (weights / bound).to(self.plan.wide)
            self.differentiate(slice(0, len(weights)), bound.to(self.plan.wide).expand(len(weights)))

    def _rows(self, logits: Tensor, part: slice, weights: Tensor | None) -> None:
        settings, ids = self.settings, self.token_ids[part]
        teacher = self.teacher and self.teacher.logits(part, self.teacher_logits[: len(logits)])
        picked, slope = transformed(logits.gather(1, ids).to(self.plan.wide), settings.scale, settings.softcap)
        per_term = per_kernel_column = None if weights is None else self.term_weights[part] * weights[:, None]
        if per_term is not None:
            per_kernel_column = torch.cat([per_term[:, :SELECTED], per_term[:, SELECTED:].sum(1, keepdim=True)], 1)
        found, self.hits[part] = self.kernel(logits, teacher, self.targets[part], per_kernel_column, settings)
        self.values[part] = torch.cat([found[:, :SELECTED], picked / settings.temperature - found[:, SELECTED:]], 1)
        if per_term is not None and ids.shape[1]:
            logits.scatter_add_(1, ids, (per_term[:, SELECTED:] * slope / settings.temperature).to(logits.dtype))


class _SoftHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        *inputs, plan, needs, terms, kernel = arguments
        # A position's own gradient can be weighted afterwards.
        by_position = terms.weights is None and terms.trains_logprob_only and needs == (True, False, False)
        at_once = by_position or (terms.weights is not None and any(needs))
        head = _SoftPass(inputs, plan, needs if at_once else (False,) * 3, terms, kernel)
        if by_position:
            is_logprob = torch.arange(head.values.shape[1], device=head.values.device) == LOGPROB
            head.weigh(is_logprob.to(head.values.dtype).expand_as(head.values))
        elif at_once:
            head.weigh(terms.weights)
        else:
            head.score(slice(0, len(head.values)))
        ctx.formed = (head.gradients, head.factor) if at_once else None
        ctx.save_for_backward(*inputs)
        ctx.arguments = plan, needs, terms, kernel
        total = head.values.new_zeros(()) if terms.weights is None else (head.values * terms.weights).sum()
        correct = head.hits.sum()
        ctx.mark_non_differentiable(correct, total if terms.weights is None else head.values)
        return head.values, total, correct

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_values: Tensor, grad_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs, terms = ctx.saved_tensors, ctx.arguments[2]
        formed, ctx.formed = ctx.formed, None  # the buffers are handed on, so a second backward pass computes anew
        if formed is not None and terms.weights is None:
            formed = formed[0], formed[1] * grad_values[:, LOGPROB, None]
        elif formed is None:
            with torch.autocast(inputs[0].device.type, enabled=False):
                head = _SoftPass(inputs, *ctx.arguments)
                head.weigh(grad_values if terms.weights is None else terms.weights)
            formed = head.gradients, head.factor
        factor = formed[1] * (1.0 if terms.weights is None else grad_total)
        scaled = (g if g is None else g.mul_(factor).to(x.dtype) for g, x in zip(formed[0], inputs, strict=False))
        return *scaled, None, None, None, None, None


def soft_reference(logits: Tensor, targets: Tensor, terms: Terms) -> tuple[Tensor, Tensor, Tensor]:
    """What `soft_project` returns, from whole `logits` [positions, vocab_size] that are already scaled and capped."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    q = (logits / terms.temperature).log_softmax(1)
    plain = q if terms.tempers_all else logits.log_softmax(1)
    entropy = divergence = logits.new_zeros(len(logits))
    if terms.entropy:
        entropy = -(plain.exp() * plain.clamp_min(-1e30)).sum(1)
    if terms.teacher is not None:
        shared = min(terms.teacher.vocab_size, logits.shape[1])
        teacher = terms.teacher.first_tokens(shared).to(logits.device, logits.dtype)
        with torch.autocast(logits.device.type, enabled=False):
            raw = teacher.logits(slice(None), logits.new_empty(len(logits), shared))
        student = q if shared == logits.shape[1] else q[:, :shared].log_softmax(1)
        p = (transformed(raw, teacher.scale or 1.0, teacher.softcap)[0] / terms.temperature).log_softmax(1)
        mean = torch.logaddexp(p, student) - torch.tensor(2.0).log()
        pairs = {"forward_kl": [(p, student)], "reverse_kl": [(student, p)], "jsd": [(p, mean), (student, mean)]}
        divergence = torch.stack([(a.exp() * (a - b)).sum(1) for a, b in pairs[terms.divergence]]).mean(0)
    selected = q[:, :0] if terms.token_ids is None else q.gather(1, terms.token_ids)
    values = torch.cat([plain.gather(1, targets[:, None]), entropy[:, None], divergence[:, None], selected], 1)
    total = values.new_zeros(()) if terms.weights is None else (values * terms.weights).sum()
    return values, total, (logits.argmax(1) == targets).sum()
