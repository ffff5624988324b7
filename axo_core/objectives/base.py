"""What an objective is: it declares what it needs, and turns a batch's scores into a summed loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils.generic import ModelOutput

from axo_core.batch.batch import Batch, Columns
from axo_core.batch.dataset import Rows
from axo_core.data.encode import Encoder
from axo_core.data.example import Row
from axo_core.labels import IGNORE
from axo_core.parallel.ranks import Ranks
from axo_kernels.soft import Head, Terms

Metrics = dict[str, Tensor]
# From log-probabilities, shaped as the targets, to a sum with one term for each sample or group.
SampleLoss = Callable[[Tensor], Tensor]


class Statistic(NamedTuple):
    """A metric that is not a mean over the objective's items. `Objective.loss` may return one in place of a tensor.

    Attributes:
        value: this micro-batch's. Several values are first reduced to one.
        weight: of this micro-batch in a mean.
        reduction: `mean`, `sum`, `min` or `max`, over the micro-batches and ranks since the last log.
    """

    value: Tensor
    weight: Tensor | int = 1
    reduction: str = "mean"


class Unit(Enum):
    """What a step's loss is a mean over.

    Attributes:
        TARGET: the trained tokens.
        RESPONSE: the responses.
        GROUP: the prompts, each with all its responses.
    """

    TARGET = auto()
    RESPONSE = auto()
    GROUP = auto()


class HeadKind(Enum):
    """What the model's output layer gives.

    Attributes:
        VOCABULARY: the next token's logits.
        SCALAR: a few numbers for a whole sequence, as a `...ForSequenceClassification` does.
    """

    VOCABULARY = auto()
    SCALAR = auto()


class Scores(NamedTuple):
    """What the model's forward pass gives to `Objective.loss`. Most objectives read only `values`.

    Attributes:
        targets: each position's target, or -100: [rows, tokens].
        values: their log-probabilities, and 0 where there is no target. An objective with a scalar head gets that
            head's result for each response: [groups, k, labels]. Plain SFT gets the negated sum.
        correct: how many targets are the model's likeliest token.
        auxiliary: a MoE's load-balancing loss, which the trainer adds.
        outputs, columns, head: for the trainer's own use. They are the model's outputs, the values of weighted `terms`
            (whose sum `values` then is), and a teacher's output layer.
    """

    targets: Tensor
    values: Tensor
    correct: Tensor
    auxiliary: Tensor | None = None
    outputs: ModelOutput | None = None
    columns: Tensor | None = None
    head: Head | None = None


class Objective(ABC):
    """A loss, with what it needs from the trainer. A subclass sets these attributes, and implements `loss`.

    Attributes:
        unit: with any but `TARGET`, rows are groups of responses, and batches are always packed.
        takes_samples: whether rows are then plain samples instead, each of which is a group of one.
        head: the output layer that the model must have.
        columns: the further columns that it reads, each with its kind. The data may lack its `optional_columns`.
        encoder: what makes its rows of records, in the command.
        sees_whole_step: whether no batch has a loss before `annotate_step`, which must then leave alone those that it
            has annotated. An evaluation set counts as one step.
        learning_rates: the command's defaults, for all weights and for LoRA.
        reference: whether it reads the column `ref_logp`, which the reference model provides.
        teacher: whether it reads a teacher's output layer. With a teacher, it needs none of its `columns`.
        is_online: whether the data holds prompts, and it trains on completions that the model samples as it goes.
        skips_zero_advantages: whether such a completion has no loss if its advantage is 0, and so is only counted.
        pairs: whether a scored group is cut to its best and its worst response.
        trains_prompt: whether a group's prompt has targets.
        disables_dropout: whether it trains without dropout, where `disable_dropout` is unset.
        is_cross_entropy: whether the model's own loss, label smoothing or `compute_loss_func` may stand in for it.
        has_orpo_hooks: whether it goes through the trainer's `orpo_compute_loss`.
        setting: what selects it, for messages.
    """

    unit: ClassVar[Unit] = Unit.TARGET
    takes_samples = False
    head = HeadKind.VOCABULARY
    columns: Columns = MappingProxyType({})
    optional_columns: Collection[str] = ()
    encoder: type[Encoder] = Encoder
    sees_whole_step = False
    learning_rates = (5e-5, 5e-5)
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

    @property
    def has_scalar_head(self) -> bool:
        return self.head is HeadKind.SCALAR

    @property
    def required_columns(self) -> list[str]:
        return [name for name in self.columns if name not in self.optional_columns]

    def count(self, batch: Batch) -> int | Tensor:
        """The items in a batch, in its `unit`."""
        if self.unit is Unit.TARGET:
            return (batch.targets != IGNORE).sum()
        if not batch.is_packed:  # pairs, as `predict` has them
            return len(batch.input_ids) * (1 if self.unit is Unit.GROUP else 2)
        return batch.segments.samples if self.unit is Unit.GROUP else sum(map(len, batch.response_scores))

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

    def for_model(self, config: PreTrainedConfig | None) -> Self:
        """This objective, for a model with that config."""
        return self

    def prepare_run(self, config: PreTrainedConfig, dataset: Rows, has_new_head: bool = False) -> None:  # noqa: B027
        """Raise unless the model suits the training data, if any. With `has_new_head`, make `config` suit it."""

    def arranged(self, dataset: Rows, name: str, limit: int, strategy: str) -> Rows:
        """The rows that it needs, before they are checked. Doing it again must change nothing."""
        return dataset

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
