"""What an objective is: it declares what it needs, and turns a batch's scores into a summed loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers.utils.generic import ModelOutput

from axo_core.batch.batch import Batch, Columns
from axo_core.batch.dataset import Rows
from axo_core.data.example import Row
from axo_core.labels import IGNORE
from axo_core.parallel.ranks import Ranks
from axo_kernels.soft import Head, Terms

Metrics = dict[str, Tensor]
# From log-probabilities, shaped as the targets, to a sum with one term for each sample or group.
SampleLoss = Callable[[Tensor], Tensor]


class Statistic(NamedTuple):
    """A metric that is not a mean over the objective's items: a mean with a weight of its own, or an extreme."""

    value: Tensor
    weight: Tensor | int = 1
    reduction: str = "mean"


class Unit(Enum):
    """What a step's loss is a mean over."""

    TARGET = auto()
    RESPONSE = auto()
    GROUP = auto()


class Scores(NamedTuple):
    """What a forward pass gives.

    Attributes:
        targets: [rows, tokens].
        values: their log-probabilities, 0 where there is no target. For the plain cross-entropy, the negated sum.
        correct: how many targets are the argmax.
        auxiliary: a MoE's load-balancing loss.
        columns: with weighted `Terms`, their values [rows, tokens, 3 + k]. `values` is then the weighted sum.
        head: the output layer, if only its input was asked for.
    """

    targets: Tensor
    values: Tensor
    correct: Tensor
    auxiliary: Tensor | None = None
    outputs: ModelOutput | None = None
    columns: Tensor | None = None
    head: Head | None = None


class Objective(ABC):
    """A loss, with its needs. The trainer reads these attributes, and never asks for the class.

    Attributes:
        unit: with any but `TARGET`, rows are groups of responses, and batches are always packed.
        columns: the further columns that it reads, each with its kind.
        reference: whether it reads the column `ref_logp`, which the reference model provides.
        teacher: whether it reads a teacher's output layer. With a teacher, it needs none of its `columns`.
        is_online: whether the data holds prompts, and it trains on completions that the model samples as it goes.
        skips_zero_advantages: whether such a completion has no loss if its advantage is 0, and so is only counted.
        pairs: whether a scored group is cut to its best and its worst response.
        trains_prompt: whether a group's prompt has targets.
        is_cross_entropy: whether the model's own loss, label smoothing or `compute_loss_func` may stand in for it.
        has_orpo_hooks: whether it goes through the trainer's `orpo_compute_loss`.
        setting: what selects it, for messages.
    """

    unit: ClassVar[Unit] = Unit.TARGET
    columns: Columns = MappingProxyType({})
    reference = False
    teacher = False
    is_online = False
    skips_zero_advantages = False
    pairs = False
    trains_prompt = False
    disables_dropout = True
    is_cross_entropy = False
    has_orpo_hooks = False
    setting = "objective="

    @abstractmethod
    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Mapping[str, Tensor | Statistic]]:
        """The loss summed over the batch's items, and metrics that are means over them."""

    @property
    def counts_groups(self) -> bool:
        return self.unit is not Unit.TARGET

    def count(self, batch: Batch) -> int | Tensor:
        """The items in a batch, in its `unit`."""
        if self.unit is Unit.TARGET:
            return (batch.targets != IGNORE).sum()
        if not batch.is_packed:  # pairs, as `predict` has them
            return len(batch.input_ids) * (1 if self.unit is Unit.GROUP else 2)
        return batch.segments.samples if self.unit is Unit.GROUP else sum(map(len, batch.segments.scores))

    def model_inputs(self, batch: Batch) -> Batch:
        """`batch` without the columns that only the loss reads."""
        return batch.without([prefix + name for name in self.columns for prefix in ("", "shift_")])

    def annotate_step(self, batches: list[Batch], logprobs: Callable[[Batch], Tensor], ranks: Ranks) -> list[Batch]:
        """Add whatever depends on the whole step, such as a baseline, before any of its micro-batches is trained.

        `batches` are this replica's, and `logprobs` scores one of them without a gradient.
        """
        return batches

    def terms(self, batch: Batch, teacher: Head | None) -> Terms | None:
        """What it needs of each position beyond the target's log-probability."""
        return None

    def forecast(self, batch: Batch) -> SampleLoss | None:
        """The loss as a function of the log-probabilities. Knowing it saves the fused head a matmul."""
        return None

    def check(self, device: torch.device) -> None:  # noqa: B027 - most have nothing to check
        """Raise for a mistake of the user's that can be found before any work."""

    def check_columns(self, dataset: Rows, name: str) -> None:  # noqa: B027
        """Raise for a row whose `columns` cannot be trained."""

    def complete_row(self, row: Row) -> Row:
        """A row on its way to the collator, if it has `columns`."""
        return row

    def as_objective(self) -> "Objective":
        """Tells it from a plain function, which may be callable too."""
        return self


def losses_and_metrics(result: Tensor | tuple[Tensor, Metrics], count: int, item: str) -> tuple[Tensor, Metrics]:
    """What a function of the user's has returned, which must have one value for each of `count` groups or tokens."""
    losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, dict):
        raise ValueError(f"The objective's second result is a {type(metrics).__name__}, not a dict of metrics.")
    for name, values in (("its loss", losses), *((f"the metric {key!r}", x) for key, x in metrics.items())):
        if getattr(values, "shape", None) != (count,):
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise ValueError(
                f"The objective returns {found} as {name}, for {count} {item}s. Return one value for each {item}, and "
                f"leave the mean over {item}s to the trainer."
            )
    return losses, {name: values.detach() for name, values in metrics.items()}
