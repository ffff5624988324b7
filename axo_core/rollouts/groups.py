"""Prompts with their scored completions, and what follows from those: advantages, and the numbers to log."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from axo_core.data.chat.messages import Message
from axo_core.rollouts.episodes import Episode
from axo_core.rollouts.rewards.functions import Floats

_LEAST_DEVIATION = 1e-4
_FAILURES = ("exception", "unknown", "timeout")  # of a call


@dataclass
class Group:
    """One prompt's. Each field has an entry for each of its completions.

    Attributes:
        prompts: as the data has it, with whatever an environment has added.
        scores: [completions, functions], with NaN where a function has returned None.
        rewards: [completions], their weighted sum. NaN where no function had a verdict.
        extras: what the functions have passed to `log_extra`.
    """

    prompts: list[str | list[Message]]
    episodes: list[Episode]
    texts: list[str]
    scores: Floats
    rewards: Floats
    extras: dict[str, list[object]]


@dataclass
class ScoredGroups:
    """The groups of all ranks, with the `names` of the reward functions and the `metrics` that those have logged."""

    groups: list[Group]
    names: Sequence[str]
    metrics: list[tuple[str, float]]

    def advantages(self, scale: str) -> Floats:
        """[groups, completions]. It is exactly 0 without a reward, and in a group whose rewards are all equal."""
        advantages = np.zeros((len(self.groups), len(self.groups[0].rewards)))
        for row, group, deviation in zip(advantages, self.groups, self._deviations(scale), strict=True):
            is_scored = ~np.isnan(group.rewards)
            rewards = group.rewards[is_scored]
            if len(set(rewards)) > 1:
                row[is_scored] = (rewards - rewards.mean()) / (1 if scale == "none" else deviation + _LEAST_DEVIATION)
        return advantages

    def share_without_spread(self, scale: str) -> float:
        return float(np.isclose(self._deviations(scale), 0).mean())

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes]

    def tokens(self) -> int:
        """The sampled ones of all completions, each with its prompt."""
        return sum(len(episode.prompt_ids) + len(episode.logprobs) for episode in self.episodes)

    def statistics(self) -> dict[str, float]:
        """Under TRL's names. One that has no value, such as the deviation of a single reward, is left out."""
        rewards = np.concatenate([group.rewards for group in self.groups])
        found = {"reward": _mean(rewards), "reward_std": _deviation(rewards)}
        for name, scores in zip(self.names, np.concatenate([group.scores for group in self.groups]).T, strict=True):
            found |= {f"rewards/{name}/mean": _mean(scores), f"rewards/{name}/std": _deviation(scores)}

        lengths = np.array([len(episode.logprobs) for episode in self.episodes])
        finished = np.array([episode.finished for episode in self.episodes])
        found["completions/clipped_ratio"] = 1 - finished.mean()
        terminated = lengths[finished] if finished.any() else np.zeros(1)
        for kind, each in (("length", lengths), ("terminated_length", terminated)):
            extremes = {"mean": each.mean(), "min": each.min(), "max": each.max()}
            found |= {f"completions/{name}_{kind}": value for name, value in extremes.items()}
        if self.episodes[0].turns:
            found |= _tool_statistics(self.episodes)

        logged = defaultdict(list)
        for name, value in self.metrics:
            logged[name].append(value)
        found |= {name: _mean(np.array(values)) for name, values in logged.items()}
        return {name: float(value) for name, value in found.items() if not np.isnan(value)}

    def _deviations(self, scale: str) -> list[float]:
        if scale == "batch":
            return [_deviation(np.concatenate([group.rewards for group in self.groups]))] * len(self.groups)
        return [_deviation(group.rewards) for group in self.groups]


def _tool_statistics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each is a count per episode, but for TRL's share of the calls that fail."""
    events = sum((episode.events for episode in episodes), Counter[str]())
    events["fork"] = sum(len(episode.branches) - 1 for episode in episodes)
    kinds = ("call", *_FAILURES, "malformed", "oversized", "fork")
    failures = sum(events[kind] for kind in _FAILURES) / max(events["call"], 1)
    return {f"tools/{kind}_frequency": events[kind] / len(episodes) for kind in kinds} | {
        "tools/failure_frequency": failures
    }


def _mean(values: Floats) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def _deviation(values: Floats) -> float:
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if len(known) > 1 else np.nan
