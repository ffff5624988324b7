"""Objectives over whole responses. A group is one prompt with its responses, and a pair a group of two."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from axo_core.batch.batch import Batch
from axo_core.batch.sums import response_sums
from axo_core.devices import forked_rng, to_device
from axo_core.objectives.base import Metrics, Objective, SampleLoss, Scores, Unit, losses_and_metrics


@dataclass(frozen=True)
class Responses:
    """A micro-batch's groups. Each field is [groups, k], and 0 where `mask` is false.

    Attributes:
        logp, ref_logp: the sum of a response's log-probabilities under the model, and under the reference.
        num_tokens: how many those are.
        score: the data's score. A pair has the chosen response first with 1, and then the rejected one with 0.
        mask: whether the group has this response. k is the most that a group of the micro-batch has.
    """

    logp: Tensor
    num_tokens: Tensor
    score: Tensor
    mask: Tensor
    _ref_logp: Tensor | None = field(default=None, repr=False)
    _prompt: Tensor | None = field(default=None, repr=False)  # [2, groups]: the sum and the number of other targets

    @property
    def ref_logp(self) -> Tensor:
        if self._ref_logp is None:
            raise ValueError("The objective reads ref_logp. Declare it with @sequence_objective(reference=True).")
        return self._ref_logp


class GroupObjective(Objective):
    """A loss with one term for each group, made from its responses' summed log-probabilities."""

    unit = Unit.GROUP

    @abstractmethod
    def group_losses(self, responses: Responses) -> tuple[Tensor, Metrics]:
        """Each group's loss and metrics: [groups]."""

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Metrics]:
        losses, metrics = self.group_losses(self._reader(batch)(scores.values))
        return losses[: batch.segments.samples].sum(), metrics  # a batch without a group has a filler in its place

    def forecast(self, batch: Batch) -> SampleLoss | None:
        if batch.is_shard:
            return None
        read = self._reader(batch)
        return lambda logprobs: self.group_losses(read(logprobs))[0].sum()

    def _reader(self, batch: Batch) -> Callable[[Tensor], Responses]:
        """From log-probabilities to `Responses`. What does not depend on them is made once."""
        segments, device = batch.segments, batch.input_ids.device
        scores = segments.scores or [(1.0, 0.0)]
        width = max(map(len, scores))
        padded = torch.tensor([[*each, *[torch.nan] * (width - len(each))] for each in scores])
        padded = to_device(padded, device)
        tokens = response_sums(torch.ones(batch["shift_labels"].shape, device=device), batch)
        real = tokens[:, 1:] if segments.scores else torch.ones_like(padded)

        def read(logprobs: Tensor) -> Responses:
            sums = response_sums(logprobs, batch)
            prompt = torch.stack([sums[:, 0], tokens[:, 0]])
            return Responses(sums[:, 1:], real, padded.nan_to_num(), ~padded.isnan(), batch.get("ref_logp"), prompt)

        return read


GroupLoss = Callable[[Responses], Tensor | tuple[Tensor, Metrics]]


@dataclass(frozen=True)
class SequenceObjective(GroupObjective):
    """A function of the user's as an objective. It can still be called as that function."""

    function: GroupLoss
    reference: bool = False
    pairs: bool = False

    def __call__(self, responses: Responses) -> Tensor | tuple[Tensor, Metrics]:
        return self.function(responses)

    def group_losses(self, responses: Responses) -> tuple[Tensor, Metrics]:
        return losses_and_metrics(self.function(responses), len(responses.logp), "group")

    def check(self, device: torch.device) -> None:
        """Try the function on three made-up pairs, so that a mistake shows before any work."""
        logp = -torch.arange(1.0, 7.0, device=device).view(3, 2)
        ones = torch.ones_like(logp)
        score = ones * torch.tensor([1.0, 0.0], device=device)
        with forked_rng(device):
            self.group_losses(Responses(logp, ones, score, ones.bool(), logp / 2 if self.reference else None))


def sequence_objective(function: GroupLoss | None = None, *, reference: bool = False, pairs: bool = False) -> Any:
    """Make an objective of a function from `Responses` to [groups] losses, or to those and a dict of such metrics.

    Args:
        reference: whether it reads `ref_logp`.
        pairs: whether it needs pairs. A scored group is then cut to its best and its worst response, in that order.
    """
    make = partial(SequenceObjective, reference=reference, pairs=pairs)
    return make if function is None else make(function)


def as_objective(given: Objective | GroupLoss) -> Objective:
    """A plain function counts as decorated with the defaults."""
    if hasattr(given, "as_objective") and not isinstance(given, type):
        return given.as_objective()
    if not callable(given) or isinstance(given, type):
        raise ValueError(
            f"objective= takes a function or an instance of Objective. Give a name, such as {given!r}, as the training "
            "argument `objective`."
        )
    return SequenceObjective(given)


def preference_metrics(rewards: Tensor, logps: Tensor) -> Metrics:
    """TRL's keys, from the [pairs, 2] rewards and log-probabilities."""
    chosen, rejected = rewards.unbind(1)
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/accuracies": (chosen > rejected).to(rewards.dtype),
        "rewards/margins": chosen - rejected,
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
    }
