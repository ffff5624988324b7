"""Shows one rank's episodes to the reward functions, in the form that TRL does, and groups them by prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase, TrainerState

from axo_core.data.example import Row
from axo_core.rollouts.episodes import Episode
from axo_core.rollouts.groups import Group
from axo_core.rollouts.rewards.functions import Notes, Rewards


@dataclass
class Sampled:
    """One rank's episodes, a prompt's together.

    Attributes:
        columns: further keywords for the reward functions, which win over the data's.
        completion_ids: what those are told in place of the sampled tokens.
        refusal: what has gone wrong, to be raised once all ranks have met.
    """

    episodes: list[Episode]
    columns: Mapping[str, object] = field(default_factory=dict)
    completion_ids: list[list[int]] | None = None
    refusal: ValueError | None = None


def score(
    sampled: Sampled,
    rows: Sequence[Row],
    rewards: Rewards,
    weights: Sequence[float] | None,
    tokenizer: PreTrainedTokenizerBase,
    state: TrainerState,
) -> tuple[list[Group], list[tuple[str, float]]]:
    """A group for each of `rows`, and the metrics that were logged. A function that `weights` do not reach has 1."""
    episodes, notes = sampled.episodes, Notes()
    size = len(episodes) // len(rows)
    columns: dict[str, Any] = {name: [row[name] for row in rows for _ in range(size)] for name in rows[0]}
    columns["prompts"] = columns.pop("prompt")
    columns |= sampled.columns
    prompts, ids = columns["prompts"], sampled.completion_ids or [each.sampled_ids for each in episodes]
    texts = [str(tokenizer.decode(each, skip_special_tokens=True)) for each in ids]
    answers = [
        episode.turns or (text if isinstance(prompt, str) else [{"role": "assistant", "content": text}])
        for episode, prompt, text in zip(episodes, prompts, texts, strict=True)
    ]
    keywords = {
        **columns,
        "completions": answers,
        "completion_ids": ids,
        "trainer_state": state,
        "log_metric": notes.log_metric,
        "log_extra": notes.log_extra,
    }
    scores = rewards.score(keywords, len(episodes))
    factors = np.ones(len(rewards))
    if weights is not None:
        factors[: len(weights)] = weights
    totals = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * factors, 1))

    groups = []
    for start in range(0, len(episodes), size):
        part = slice(start, start + size)
        extras = {name: values[part] for name, values in notes.columns.items() if len(values) == len(episodes)}
        groups.append(Group(prompts[part], episodes[part], texts[part], scores[part], totals[part], extras))
    return groups, notes.metrics
