"""Distillation: the cross-entropy, mixed with a divergence from a teacher's distribution or its stored top k."""

from dataclasses import dataclass

import torch
from torch import Tensor

from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.dataset import Rows
from axo_core.data.example import Row
from axo_core.data.layouts import TEACHER_COLUMNS
from axo_core.data.top_k import check_top_k, with_whole_top_k
from axo_core.labels import IGNORE
from axo_core.objectives.base import Metrics, Objective, Scores
from axo_core.options import check_choice, check_numbers, number, option
from axo_core.parallel.collectives import all_sum
from axo_kernels.soft import DIVERGENCE, LOGPROB, SELECTED, Head, Terms
from axo_kernels.soft_rows import DIVERGENCES

_USUAL_ALPHA, _USUAL_DIVERGENCE = 0.5, "forward_kl"


@dataclass
class Distill(Objective):
    distill_alpha: float | None = option(
        None,
        "Weight of the divergence from the teacher. The cross-entropy gets the rest. Unset: 0.5, on-policy 1.",
        unset_means=_USUAL_ALPHA,
    )
    distill_temperature: float = option(1.0, "The temperature of both distributions in the divergence.")
    distill_divergence: str | None = option(
        None,
        "How student and teacher are compared. Unset: forward_kl, on-policy reverse_kl.",
        choices=list(DIVERGENCES),
        unset_means=_USUAL_DIVERGENCE,
    )
    distill_on_policy: bool = option(False, "Train on the student's own completions of the data's prompts.")
    setting = "objective='distill'"
    teacher = True
    columns = dict.fromkeys(TEACHER_COLUMNS, ColumnKind.TARGET)

    def __post_init__(self) -> None:
        alpha = number("distill_alpha", self.distill_alpha, at_most=1)
        usual_alpha, usual_divergence = (
            (1.0, "reverse_kl") if self.distill_on_policy else (_USUAL_ALPHA, _USUAL_DIVERGENCE)
        )
        self._alpha = usual_alpha if alpha is None else alpha
        self.distill_divergence = self._divergence = self.distill_divergence or usual_divergence
        check_numbers(self, "distill_temperature", positive=True)
        check_choice(self, "distill_divergence", DIVERGENCES)
        if self.distill_on_policy:
            self.is_online, self.columns = True, {}

    @property
    def counts_groups(self) -> bool:
        """Rollouts are laid out as groups, although the mean is over their targets."""
        return self.is_online

    def check_columns(self, dataset: Rows, name: str) -> None:
        if self.distill_divergence != "forward_kl":
            raise ValueError(
                f"distill_divergence={self.distill_divergence!r} needs a teacher_model, and not its top k."
            )
        check_top_k(dataset, name)

    def complete_row(self, row: Row) -> Row:
        return with_whole_top_k(row)

    def terms(self, batch: Batch, teacher: Head | None) -> Terms:
        alpha, temperature = self._alpha, self.distill_temperature
        weights = torch.zeros(*batch.input_ids.shape, SELECTED, device=batch.input_ids.device)
        weights[..., LOGPROB] = alpha - 1
        if teacher is not None:
            weights[..., DIVERGENCE] = alpha * temperature**2
            return Terms(temperature, teacher=teacher, divergence=self._divergence, weights=weights)
        weights = torch.cat([weights, -alpha * temperature**2 * self._stored(batch)], -1)
        return Terms(temperature, token_ids=batch["shift_teacher_token_ids"].long(), weights=weights)

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Metrics]:
        assert scores.columns is not None
        trained, total = scores.targets != IGNORE, scores.values
        divergence, count = scores.columns[..., DIVERGENCE].sum(), trained.sum()
        if scores.columns.shape[-1] > SELECTED:  # the stored top k, whose own entropy completes the divergence
            p = torch.where(trained[..., None], self._stored(batch), 0)
            negative_entropy = torch.xlogy(p, p).sum()
            total = total + self._alpha * self.distill_temperature**2 * negative_entropy
            divergence = negative_entropy - (p * scores.columns[..., SELECTED:]).sum()
        if self.counts_groups and batch.segments.exchange is not None:  # a loss over groups covers whole rows
            total = all_sum(total, batch.segments.exchange.group)
        sums = {"distill_divergence": divergence, "log_perplexity": -scores.columns[..., LOGPROB].sum()}
        return total, {name: x / count for name, x in (sums | {"mean_token_accuracy": scores.correct}).items()}

    def _stored(self, batch: Batch) -> Tensor:
        probabilities: Tensor = (batch["shift_teacher_logprobs"].float() / self.distill_temperature).softmax(-1)
        return probabilities
