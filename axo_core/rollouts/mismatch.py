"""Holds an outside sampler's log-probabilities against the model's: a little is rounding, and much is other weights.

An error in the logits moves a token's log-probability in proportion to 1 − p. So the *gap* is the summed difference
over the summed 1 − p: a typical error of a logit, whether the model is sure of its tokens or not. How much of that is
rounding depends on the model and on both sides' kernels, so it is measured on a run's first rollouts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from axo_core.rollouts.micro_batches import Rollout
from axo_core.rollouts.rewards import Floats, RolloutError

_MOST_ROUNDING = 0.5
_LEAST_LIMIT, _LEAST_LIMIT_IN_HALF = 1e-3, 0.1  # in half precision, trained weights round worse than a checkpoint's
_GROWTH = 4.0
_FEW = 4.0  # a summed 1 − p that is too small to judge by
_LARGEST_WEIGHT = 3.0  # as in TRL


@dataclass
class SamplerCheck:
    """`first_gap` is that of the first rollouts with enough tokens."""

    first_gap: float | None = None

    def judge(self, rollouts: Sequence[Rollout], is_half: bool, allowed: float | None) -> dict[str, object]:
        """Raise if the gap is over what is `allowed`, by default over what rounding explains. Returns metrics."""
        ours = np.array([value for each in rollouts for value in each.old_logp or ()])
        differences = np.abs(ours - [value for each in rollouts for value in each.sampler_logp or ()])
        is_known = ~np.isnan(differences)
        if not is_known.any():
            return {}
        differences, doubt = differences[is_known], float(-np.expm1(ours[is_known]).sum())
        gap = float(differences.sum()) / (doubt + _FEW)
        limit = self._limit(is_half) if allowed is None else allowed
        if gap > limit:
            at_first = "" if self.first_gap is None else f" At the start it was {self.first_gap:.2g}."
            raise RolloutError(
                f"The sampler has other weights than the model: the gap between their log-probabilities is {gap:.2g}, "
                f"and at most {limit:.2g} is allowed.{at_first} Give the sampler the weights of every step, and have "
                "it report log-probabilities at rollout_temperature, before top-p or top-k. If it is meant to differ, "
                "as a quantised one does, set max_sampler_gap."
            )
        if self.first_gap is None and doubt >= 2 * _FEW:
            self.first_gap = gap
        return {
            "sampling/gap": gap,
            "sampling/sampling_logp_difference/mean": differences.mean(),
            "sampling/sampling_logp_difference/max": (differences.max(), "max"),
        }

    def _limit(self, is_half: bool) -> float:
        if self.first_gap is None:
            return _MOST_ROUNDING
        return min(_MOST_ROUNDING, max(_GROWTH * self.first_gap, _LEAST_LIMIT_IN_HALF if is_half else _LEAST_LIMIT))


def importance_weights(rollouts: Sequence[Rollout]) -> Floats:
    """TRL's default, `sequence_mask`: each episode's probability over the sampler's, or 0 where that is above 3."""
    log_ratios = np.array([np.nansum(np.subtract(each.old_logp or [], each.sampler_logp or [])) for each in rollouts])
    is_kept = log_ratios <= np.log(_LARGEST_WEIGHT)
    return np.exp(np.where(is_kept, log_ratios, -np.inf))
