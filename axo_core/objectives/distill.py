"""Distillation: the cross-entropy, mixed with a divergence from a teacher's distribution or its stored top k."""

from dataclasses import dataclass

import torch
from torch import Tensor

from axo_core.batch.targets import targets_of
from axo_core.data.layouts import TEACHER_COLUMNS
from axo_core.labels import IGNORE
from axo_core.objectives.base import Batch, Metrics, Objective, Scores
from axo_core.options import check_numbers, option
from axo_kernels.soft import DIVERGENCE, LOGPROB, SELECTED, Head, Terms
from axo_kernels.soft_rows import DIVERGENCES


@dataclass
class Distill(Objective):
    distill_alpha: float = option(0.5, "Weight of the divergence from the teacher. The cross-entropy gets the rest.")
    distill_temperature: float = option(1.0, "The temperature of both distributions in the divergence.")
    distill_divergence: str = option("forward_kl", "How student and teacher are compared.", choices=list(DIVERGENCES))
    setting = "objective='distill'"
    columns = TEACHER_COLUMNS

    def __post_init__(self) -> None:
        check_numbers(self, "distill_alpha", at_most=1)
        check_numbers(self, "distill_temperature", positive=True)
        if self.distill_divergence not in DIVERGENCES:
            choices = ", ".join(DIVERGENCES)
            raise ValueError(f"distill_divergence must be one of {choices}; got {self.distill_divergence!r}.")

    def count(self, batch: Batch) -> Tensor:
        return (targets_of(batch) != IGNORE).sum()

    def before_sharding(self, batch: Batch) -> Batch:
        """The stored columns are aligned with `labels`, so they are shifted as those are."""
        if not batch.keys() >= set(TEACHER_COLUMNS):
            return batch
        rest = {name: value for name, value in batch.items() if name not in TEACHER_COLUMNS}
        return rest | {f"shift_{name}": batch[name].roll(-1, 1) for name in TEACHER_COLUMNS}

    def terms(self, batch: Batch, teacher: Head | None) -> Terms:
        alpha, temperature = self.distill_alpha, self.distill_temperature
        weights = torch.zeros(*targets_of(batch).shape, SELECTED, device=batch["input_ids"].device)
        weights[..., LOGPROB] = alpha - 1
        if teacher is not None:
            weights[..., DIVERGENCE] = alpha * temperature**2
            return Terms(temperature, teacher=teacher, divergence=self.distill_divergence, weights=weights)
        weights = torch.cat([weights, -alpha * temperature**2 * self._stored(batch)], -1)
        return Terms(temperature, token_ids=batch["shift_teacher_token_ids"].long(), weights=weights)

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Metrics]:
        assert scores.columns is not None
        trained, total = scores.targets != IGNORE, scores.values
        divergence, count = scores.columns[..., DIVERGENCE].sum(), trained.sum()
        if scores.columns.shape[-1] > SELECTED:  # the stored top k, whose own entropy completes the divergence
            p = torch.where(trained[..., None], self._stored(batch), 0)
            total = total + self.distill_alpha * self.distill_temperature**2 * (own := torch.xlogy(p, p).sum())
            divergence = own - (p * scores.columns[..., SELECTED:]).sum()
        sums = {"distill_divergence": divergence, "log_perplexity": -scores.columns[..., LOGPROB].sum()}
        return total, {name: x / count for name, x in (sums | {"mean_token_accuracy": scores.correct}).items()}

    def _stored(self, batch: Batch) -> Tensor:
        probabilities: Tensor = (batch["shift_teacher_logprobs"].float() / self.distill_temperature).softmax(-1)
        return probabilities
