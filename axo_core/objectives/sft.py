"""Supervised fine-tuning: the next-token cross-entropy."""

from dataclasses import dataclass

from torch import Tensor

from axo_core.batch.targets import targets_of
from axo_core.labels import IGNORE
from axo_core.objectives.base import Batch, Metrics, Objective, Scores


@dataclass
class Sft(Objective):
    setting = "objective='sft'"
    disables_dropout = False

    def count(self, batch: Batch) -> Tensor:
        return (targets_of(batch) != IGNORE).sum()

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Metrics]:
        nll = -scores.values.sum() if scores.values.ndim else scores.values
        count = (scores.targets != IGNORE).sum()
        return nll, {"mean_token_accuracy": scores.correct.to(count.device) / count, "log_perplexity": nll / count}
