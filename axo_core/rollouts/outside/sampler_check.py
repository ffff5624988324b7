"""Stops a run whose outside sampler has other weights than the model, in any of three ways.

1. The gap between the two has outgrown rounding.
2. The sampler's log-probabilities fit earlier weights better than the present ones. That shows in a change of about
   a quarter of the rounding, which the gap would never show.
3. vLLM answers fixed prompts bit for bit as before, although its weights should have changed. That shows in far less.

A sampler that may be in half precision is given the benefit of the doubt: it must also be wrong for weights
that are rounded to either type.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray

from axo_core.loss.runner import Runner
from axo_core.rollouts.episodes import Episode
from axo_core.rollouts.micro_batches import Rollout
from axo_core.rollouts.outside.mismatch import Baseline, Gap, end_to_end
from axo_core.rollouts.outside.sampler_weights import Weights, can_round, copy_weights, with_weights
from axo_core.rollouts.rewards.functions import Floats
from axo_core.rollouts.users_code import RolloutError

Read = Callable[[list[Rollout]], Floats]  # the model's log-probabilities of the sampled tokens, on every rank
_MOST_TOKENS = 4096  # sampled ones, that are scored again
# In standard errors. By chance, a self-normalised sum passes z at most exp(-z² / 2) of the time.
_STALE, _FRESH = 5.0, -3.0
_LEAST_SHARE = 0.05  # of the squared differences, that the earlier weights must explain
_FLOAT32_ROUNDING = 1e-5  # of a log-probability
_HALVES = (torch.bfloat16, torch.float16)
_ADVICE = (
    "Give the sampler the weights of every step, and have it report log-probabilities at rollout_temperature, before "
    "top-p or top-k. If it is meant to differ, as a quantised one does, set max_sampler_gap."
)


@dataclass
class SamplerCheck:
    """All ranks use theirs together, and come to the same verdict.

    Attributes:
        _weights, _answers: the model's and vLLM's, from when the sampler last showed that it follows the model. Until
            it shows that again, small updates add up.
    """

    baseline: Baseline = field(default_factory=Baseline)
    _weights: Weights | None = None
    _answers: list[Episode] = field(default_factory=list)

    def judge(
        self, runner: Runner, read: Read, rollouts: list[Rollout], answers: list[Episode], allowed: float | None
    ) -> dict[str, object]:
        """Raise if the sampler has other weights, and otherwise return metrics.

        Args:
            rollouts: with `old_logp` and `sampler_logp`.
            answers: vLLM's to its fixed prompts, or none.
            allowed: a limit on the gap, which then is the only test.
        """
        ours, theirs = _logprobs(rollouts)
        gap = Gap.between(ours, theirs)
        is_half = runner.is_half or any(weight.dtype != torch.float32 for weight in runner.model.parameters())
        limit = self.baseline.limit(is_half) if allowed is None else allowed
        rounds = allowed is None and self.baseline.may_be_half(is_half)
        trial = _Trial(runner, read, _first(rollouts), rounds)
        if gap.size > limit and not (rounds and can_round(runner.model) and trial.rounded_gap() <= limit):
            first_gap = self.baseline.first_gap
            at_first = "" if first_gap is None else f" At the start it was {first_gap:.2g}"
            found = f"the gap between their log-probabilities is {gap.size:.2g}, and at most {limit:.2g} is allowed"
            raise _stale(f"{found}.{at_first}".removesuffix("."))
        self.baseline.add(gap)
        trial.rounds = self.baseline.may_be_half(is_half)
        if allowed is None and (not trial.rounds or can_round(runner.model)):
            self._compare_with_earlier(trial, answers)

        differences = np.abs(ours - theirs)[~np.isnan(ours - theirs)]
        if not len(differences):
            return {}
        return {
            "sampling/gap": gap.size,
            "sampling/sampling_logp_difference/mean": differences.mean(),
            "sampling/sampling_logp_difference/max": (differences.max(), "max"),
        }

    def _compare_with_earlier(self, trial: "_Trial", answers: list[Episode]) -> None:
        follows = self._weights is None
        if self._weights is not None:
            evidence = trial.evidence_for(self._weights, rounded=None)
            if_rounded = (trial.evidence_for(self._weights, half) for half in _HALVES if trial.rounds)
            if evidence > _STALE and all(each > _STALE for each in if_rounded):
                raise _stale("its log-probabilities are those of an earlier step")
            is_unchanged = trial.runner.ranks.any(bool(answers) and answers == self._answers)
            if is_unchanged and all(trial.should_differ(self._weights, answers, half) for half in _HALVES):
                raise _stale("vLLM answers exactly as it did before the weights changed")
            follows = evidence < _FRESH or (bool(answers) and not is_unchanged)
        if follows:
            self._weights, self._answers = trial.current, answers


@dataclass
class _Trial:
    """Scores some of a set's rollouts with other weights. `rounds`: whether the sampler may be in half precision."""

    runner: Runner
    read: Read
    rollouts: list[Rollout]
    rounds: bool

    @cached_property
    def current(self) -> Weights:
        return copy_weights(self.runner)

    def rounded_gap(self) -> float:
        _, theirs = _logprobs(self.rollouts)
        return min(Gap.between(self._read(self.rollouts, self.current, half), theirs).size for half in _HALVES)

    def evidence_for(self, earlier: Weights, rounded: torch.dtype | None) -> float:
        if not self.rollouts:
            return 0.0
        now, theirs = _logprobs(self.rollouts)
        now = self._read(self.rollouts, self.current, rounded) if rounded else now
        branches = (branch for rollout in self.rollouts for branch in rollout.branches)
        tokens = np.array([token for branch in branches for token in compress(branch.token_ids, branch.is_sampled)])
        return paired_evidence(theirs, now, self._read(self.rollouts, earlier, rounded), tokens)

    def should_differ(self, earlier: Weights, answers: list[Episode], half: torch.dtype) -> bool:
        """Whether most answers have moved since then, by more than two passes with the same weights differ.

        We compute in half precision, as vLLM does. There the least change tips some rounding, and so shows.
        """
        if not can_round(self.runner.model):
            return False
        first = self.runner.ranks.gather([answers])[0]
        rollouts = [Rollout(each.branches, advantage=1.0, is_masked=False) for each in first]
        with nullcontext() if self.runner.is_half else torch.autocast(self.runner.device.type, torch.bfloat16):
            then, now, again = (self._read(rollouts, each, half) for each in (earlier, self.current, self.current))
        return bool(np.median(np.abs(now - then)) > _FLOAT32_ROUNDING + 4 * np.median(np.abs(now - again)))

    def _read(self, rollouts: list[Rollout], weights: Weights, rounded: torch.dtype | None) -> Floats:
        with with_weights(self.runner, weights, self.current, rounded):
            return self.read(rollouts)


def paired_evidence(theirs: Floats, now: Floats, then: Floats, tokens: NDArray[np.int64]) -> float:
    """By how many standard errors `theirs` are nearer to `then` than to `now`. Each has a value for each token.

    Equal tokens round alike, so all those with one id are one observation.
    """
    is_known = ~np.isnan(theirs + now + then)
    theirs, now, then, tokens = theirs[is_known], now[is_known], then[is_known], tokens[is_known]
    scale = 0.05 - np.expm1(theirs)  # so that sure and unsure tokens have about the same variance
    from_now, from_then = ((theirs - now) / scale) ** 2, ((theirs - then) / scale) ** 2
    _, ids, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    gains = np.bincount(ids, from_now - from_then) / np.sqrt(counts)
    # A slight bias of the sampler's may point the way of a tiny update, however many tokens there are.
    least_gain = _LEAST_SHARE * from_now.sum() + len(tokens) * _FLOAT32_ROUNDING**2
    if not gains.any() or (gains.sum() > 0 and (from_now - from_then).sum() < least_gain):
        return 0.0
    return float(gains.sum() / np.linalg.norm(gains))


def _logprobs(rollouts: Sequence[Rollout]) -> tuple[Floats, Floats]:
    """The model's and the sampler's."""
    return end_to_end(each.old_logp for each in rollouts), end_to_end(each.sampler_logp for each in rollouts)


def _first(rollouts: list[Rollout]) -> list[Rollout]:
    ends = np.cumsum([rollout.tokens for rollout in rollouts])
    return rollouts[: int(np.searchsorted(ends, _MOST_TOKENS)) + 1]


def _stale(finding: str) -> RolloutError:
    return RolloutError(f"The sampler has other weights than the model: {finding}. {_ADVICE}")
