"""What an objective is: it says what it counts and which scores it needs, and turns those into a summed loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from axo_core.labels import IGNORE
from axo_core.parallel.collectives import all_sum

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


class Objective(ABC):
    """A subclass is a dataclass, whose fields become training arguments."""

    setting: ClassVar[str]  # what selects it, for messages
    counts_groups: ClassVar[bool] = False  # or targets; it then needs each log-probability, and not only their sum
    trains_prompt = False

    @abstractmethod
    def count(self, batch: Batch) -> int | Tensor:
        """The items in a batch, over which the step's loss is a mean."""

    @abstractmethod
    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Metrics]:
        """The loss summed over the batch's items, and metrics that are means over them."""

    def forecast(self, batch: Batch) -> SampleLoss | None:
        """The loss as a function of the log-probabilities. Knowing it saves the fused head a matmul."""
        return None


@dataclass(frozen=True)
class Responses:
    """Sums over each response's tokens, [groups, k]. The `prompt_` ones are over a group's other targets, [groups]."""

    logp: Tensor
    num_tokens: Tensor
    prompt_logp: Tensor
    prompt_tokens: Tensor


class GroupObjective(Objective):
    """An objective over whole responses. A pair is a group of two, with the chosen response first."""

    counts_groups = True

    @abstractmethod
    def group_losses(self, responses: Responses) -> tuple[Tensor, Metrics]:
        """Each group's loss and metrics: [groups]."""

    def count(self, batch: Batch) -> int:
        return int(batch["segments"].samples) if "segments" in batch else len(batch["input_ids"])

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Metrics]:
        losses, metrics = self.group_losses(self._responses(batch, scores.values))
        return losses[: self.count(batch)].sum(), metrics  # a batch without a group has a filler in its place

    def forecast(self, batch: Batch) -> SampleLoss | None:
        if batch["segments"].exchange is not None:
            return None
        return lambda logprobs: self.group_losses(self._responses(batch, logprobs))[0].sum()

    def _responses(self, batch: Batch, logprobs: Tensor) -> Responses:
        roles, owners, targets = (batch[name].flatten() for name in ("pair_roles", "sample_ids", "shift_labels"))
        groups, width = max(self.count(batch), 1), 3
        slots = torch.where(targets != IGNORE, owners * width + roles, -1)
        # A dense sum, because index_add is not deterministic on CUDA.
        member = slots == torch.arange(groups * width, device=slots.device)[:, None]
        sums = torch.stack([torch.where(member, logprobs.flatten(), 0).sum(1), member.sum(1).to(logprobs.dtype)])
        if (exchange := batch["segments"].exchange) is not None:
            sums = all_sum(sums, exchange.group)
        logp, tokens = sums.view(2, groups, width)
        return Responses(logp[:, 1:], tokens[:, 1:], logp[:, 0], tokens[:, 0])
