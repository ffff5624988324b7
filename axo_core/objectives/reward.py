"""A reward model, by the Bradley-Terry loss on the scores of a chosen and a rejected response."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import PreTrainedConfig

from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.dataset import Rows
from axo_core.data.example import Row
from axo_core.data.margins import as_number
from axo_core.data.vocabulary import column_of
from axo_core.objectives.base import HeadKind, Objective, Scores, Statistic, Unit
from axo_core.options import number, option


@dataclass
class Reward(Objective):
    center_rewards_coefficient: float | None = option(
        None, "Weight of the squared sum of a pair's rewards, which keeps rewards near 0."
    )
    setting = "objective='reward'"
    unit = Unit.GROUP
    head = HeadKind.SCALAR
    pairs = True
    columns = {"margin": ColumnKind.SAMPLE}  # noqa: RUF012
    optional_columns = ("margin",)
    learning_rates = (5e-5, 2e-4)

    def __post_init__(self) -> None:
        self._centering = number("center_rewards_coefficient", self.center_rewards_coefficient) or 0.0

    def prepare_run(self, config: PreTrainedConfig, dataset: Rows, has_new_head: bool = False) -> None:
        if has_new_head:
            config.num_labels = 1
        if config.num_labels != 1:
            raise ValueError(
                f"{self.setting} needs a model with one label, and this one has {config.num_labels}. Load it with "
                "num_labels=1, or train its classes with objective='classify'."
            )

    def check_columns(self, dataset: Rows, name: str) -> None:
        for index, margin in enumerate(column_of(dataset, "margin")):
            _margin(margin, f"Row {index:,} of {name}")

    def complete_row(self, row: Row) -> Row:
        return {**row, "margin": _margin(row.get("margin"), "A pair")}

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, dict[str, Tensor | Statistic]]:
        rewards = scores.values[..., 0]
        chosen, rejected = rewards.unbind(1)
        margins = batch["margin"][: len(rewards)].to(rewards) if "margin" in batch else 0.0
        losses = -logsigmoid(chosen - rejected - margins) + self._centering * (chosen + rejected).square()
        metrics: dict[str, Tensor | Statistic] = {
            "accuracy": (chosen > rejected).to(torch.float32),
            "margin": chosen - rejected,
            "mean_reward": rewards,
        }
        if len(rewards):
            metrics |= {f"{extreme}_reward": Statistic(rewards, reduction=extreme) for extreme in ("min", "max")}
        return losses.sum(), metrics


def _margin(given: object, where: str) -> float:
    """A pair without one has 0."""
    margin = 0.0 if given is None or given == "" else as_number(given)
    if not math.isfinite(margin):
        raise ValueError(f"{where} has margin={given!r:.60}, which must be a finite number.")
    return margin
