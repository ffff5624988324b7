"""What an objective is: it says what it counts and which scores it needs, and turns those into a summed loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from axo_kernels.soft import Head, Terms

Batch = Mapping[str, Any]
Metrics = dict[str, Tensor]
# From log-probabilities, shaped as the targets, to a sum with one term for each sample or group.
SampleLoss = Callable[[Tensor], Tensor]


class Scores(NamedTuple):
    """A forward pass. `values` are the log-probabilities of `targets` [rows, tokens], or their negated sum."""

    targets: Tensor
    values: Tensor
    correct: Tensor  # how many targets are the argmax
    auxiliary: Tensor | None = None  # a MoE's load-balancing loss
    outputs: Any = None
    columns: Tensor | None = None  # with weighted `Terms`, their values [rows, tokens, 3 + k]; `values` is the sum


class Objective(ABC):
    """A subclass is a dataclass, whose fields become training arguments."""

    setting: str  # what selects it, for messages
    counts_groups: ClassVar[bool] = False  # or targets; it then needs each log-probability, and not only their sum
    trains_prompt = False
    pairs = False  # whether a scored group is cut to its best and its worst response
    reference = False  # whether its batches need `ref_logp`
    disables_dropout = True
    columns: tuple[str, ...] = ()  # the further columns that it reads

    @abstractmethod
    def count(self, batch: Batch) -> int | Tensor:
        """The items in a batch, over which the step's loss is a mean."""

    @abstractmethod
    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Metrics]:
        """The loss summed over the batch's items, and metrics that are means over them."""

    def before_sharding(self, batch: Batch) -> Batch:
        """Whatever needs whole rows. Doing it again must change nothing."""
        return batch

    def terms(self, batch: Batch, teacher: Head | None) -> Terms | None:
        """What it needs of each position beyond the target's log-probability."""
        return None

    def forecast(self, batch: Batch) -> SampleLoss | None:
        """The loss as a function of the log-probabilities. Knowing it saves the fused head a matmul."""
        return None
