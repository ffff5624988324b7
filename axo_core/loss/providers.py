"""A second model's view of a batch."""

from dataclasses import dataclass

from torch import nn

from axo_core.batch.batch import Batch
from axo_core.loss.runner import Runner
from axo_core.model.forward import ScoreRequest
from axo_core.model.probes.tools import untouched
from axo_kernels.soft import Head


class ScoreProvider:
    """Something small, such as a reference's sums, goes into the batch. Something large is made for one pass."""

    def annotate(self, batch: Batch, runner: Runner) -> Batch:
        """`batch` with further columns. Its rows are whole, and doing it again must change nothing."""
        return batch

    def head(self, batch: Batch, runner: Runner) -> Head | None:
        """An output layer with its input, on this rank's part of a batch, just before the trained model's pass."""
        return None


@dataclass(frozen=True)
class Teacher(ScoreProvider):
    """Its logits are never held whole: the fused divergence makes them a chunk at a time."""

    model: nn.Module

    def head(self, batch: Batch, runner: Runner) -> Head:
        with untouched(self.model), runner.autocast():
            scores = runner.score(self.model, batch, ScoreRequest(runner.fuses, head_only=True))
        assert scores.head is not None
        return scores.head._replace(hidden=scores.values)
