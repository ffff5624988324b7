"""Holds an outside sampler's log-probabilities against the model's: a little is rounding, and much is other weights.

An error in the logits moves a token's log-probability in proportion to 1 − p. So the *gap* is the summed difference
over the summed 1 − p: a typical error of a logit, whether the model is sure of its tokens or not. How much of that is
rounding depends on the model and on both sides' kernels, so it is measured on a run's first rollouts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from axo_core.rollouts.micro_batches import Rollout
from axo_core.rollouts.rewards.functions import Floats

_MOST_ROUNDING = 0.5
_LEAST_LIMIT, _LEAST_LIMIT_IN_HALF = 1e-3, 0.1  # in half precision, trained weights round worse than a checkpoint's
_GROWTH = 4.0
_FEW, _ENOUGH = 4.0, 32.0  # a summed 1 − p that is too small to judge by, and one that shows what rounding does
_LARGEST_WEIGHT = 3.0  # as in TRL


class Gap(NamedTuple):
    """Over some tokens, the summed difference of two sides' log-probabilities, and the summed 1 − p."""

    difference: float = 0.0
    doubt: float = 0.0

    @classmethod
    def between(cls, ours: Floats, theirs: Floats) -> "Gap":
        """Completions that begin alike repeat one rounding error, which counts once."""
        ours, theirs = np.unique(np.stack([ours, theirs])[:, ~np.isnan(ours - theirs)], axis=1)
        return cls(float(np.abs(ours - theirs).sum()), float(-np.expm1(ours).sum()))

    @property
    def size(self) -> float:
        return self.difference / (self.doubt + _FEW)


@dataclass
class Baseline:
    """What rounding explains. `first_gap` is that of the first rollouts, once those have had enough tokens."""

    first_gap: float | None = None
    _so_far: Gap = field(default_factory=Gap)

    def add(self, gap: Gap) -> None:
        if self.first_gap is None:
            self._so_far = Gap(self._so_far.difference + gap.difference, self._so_far.doubt + gap.doubt)
            self.first_gap = self._so_far.size if self._so_far.doubt >= _ENOUGH else None

    def limit(self, is_half: bool) -> float:
        return min(_MOST_ROUNDING, max(_GROWTH * self._rounding, _LEAST_LIMIT_IN_HALF if is_half else _LEAST_LIMIT))

    def may_be_half(self, is_half: bool) -> bool:
        """Whether the sampler may hold its weights in half precision. `is_half` says if the model computes in that."""
        return self.limit(is_half) > _LEAST_LIMIT

    @property
    def _rounding(self) -> float:
        """A few tokens may have been lucky, so the fewer there have been, the more room they get."""
        if self.first_gap is not None:
            return self.first_gap
        return self._so_far.size * (_ENOUGH / self._so_far.doubt) ** 2 if self._so_far.doubt > 0 else np.inf


def end_to_end(logprobs: Iterable[list[float] | None]) -> Floats:
    return np.array([value for each in logprobs for value in each or ()], np.float64)


def importance_weights(rollouts: Sequence[Rollout]) -> Floats:
    """TRL's default, `sequence_mask`: each episode's probability over the sampler's, or 0 where that is above 3."""
    log_ratios = np.array([np.nansum(np.subtract(each.old_logp or [], each.sampler_logp or [])) for each in rollouts])
    is_kept = log_ratios <= np.log(_LARGEST_WEIGHT)
    return np.exp(np.where(is_kept, log_ratios, -np.inf))
