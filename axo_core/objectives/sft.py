"""Supervised fine-tuning: the next-token cross-entropy."""

from dataclasses import dataclass

from torch import Tensor

from axo_core.batch.batch import Batch
from axo_core.labels import IGNORE
from axo_core.objectives.base import Metrics, Objective, Scores


@dataclass
class Sft(Objective):
    setting = "objective='sft'"
    disables_dropout = False
    is_cross_entropy = True

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Metrics]:
        nll = -scores.values.sum() if scores.values.ndim else scores.values
        count = (scores.targets != IGNORE).sum()
        return nll, {"mean_token_accuracy": scores.correct.to(count.device) / count, "log_perplexity": nll / count}
