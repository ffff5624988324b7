"""Reads what a `rollout_func`, written as for TRL, has sampled."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from axo_core.data.arrow import as_python
from axo_core.data.layouts import has_length, is_list
from axo_core.data.summary import excerpt
from axo_core.rollouts.episodes import Branch, Episode
from axo_core.rollouts.users_code import RolloutError

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


class Returned(NamedTuple):
    """`completion_ids` also have the tokens that were not sampled, and `columns` go to the reward functions."""

    episodes: list[Episode]
    completion_ids: list[list[int]]
    columns: dict[str, object]


def read_rollouts(output: object, count: int, stops: Collection[int], room: int, limit: int | None) -> Returned:
    """`count` completions, each of which may have `room` sampled tokens, and `limit` with its prompt."""
    if not isinstance(output, Mapping) or not output.keys() >= set(_REQUIRED):
        found = f"the keys {list(output)}" if isinstance(output, Mapping) else excerpt(output)
        raise RolloutError(f"rollout_func returned {found}. Return a dict with {', '.join(_REQUIRED)}.")
    fields = {name: output.get(name) for name in (*_REQUIRED, "env_mask")}
    for name, values in fields.items():
        if values is None and name in ("logprobs", "env_mask"):
            fields[name] = [None] * count
        elif not has_length(values, count):
            found = f"{len(values):,} entries" if is_list(values) else excerpt(values)
            raise RolloutError(
                f"rollout_func returned {found} as {name}, for {count:,} completions. It gets each prompt once: return "
                "num_generations entries for each, a prompt's together."
            )
    episodes = []
    for at, entry in enumerate(zip(*fields.values(), strict=True)):
        try:
            episodes.append(_episode(*map(as_python, entry), stops=stops, room=room, limit=limit))
        except (TypeError, ValueError) as error:
            raise RolloutError(f"Completion {at} of rollout_func: {error}") from None
    completion_ids = [each.branches[0].token_ids[len(each.prompt_ids) :] for each in episodes]
    return Returned(episodes, completion_ids, {name: values for name, values in output.items() if name not in fields})


def _episode(*entry: Any, stops: Collection[int], room: int, limit: int | None) -> Episode:
    prompt, completion = (list(map(operator.index, ids)) for ids in entry[:2])
    logprobs: Sequence[object] = [None] * len(completion) if entry[2] is None else entry[2]
    mask: Sequence[int] = [1] * len(completion) if entry[3] is None else entry[3]
    if not prompt:
        raise ValueError("its prompt_ids are empty.")
    for name, values in (("logprobs", logprobs), ("env_mask", mask)):
        if len(values) != len(completion):
            raise ValueError(
                f"it has {len(completion):,} tokens but {len(values):,} values in {name}. Give one a token."
            )
    if not set(mask) <= {0, 1}:
        raise ValueError("its env_mask must be 1 for each token that the model has sampled, and 0 for any other.")
    if sum(mask) > room:
        raise ValueError(f"it has {sum(mask):,} sampled tokens, more than max_completion_length={room}. Raise that.")
    if limit is not None and len(prompt) + len(completion) > limit:
        raise ValueError(
            f"with its prompt it has {len(prompt) + len(completion):,} tokens, more than the {limit:,} of "
            "max_seq_length or the model's context."
        )
    branch = Branch(prompt + completion, [False] * len(prompt) + list(map(bool, mask)))
    sampled = [_logprob(value) for value in compress(logprobs, mask)]
    return Episode(prompt, [branch], sampled, finished=bool(completion) and completion[-1] in stops)


def _logprob(value: object) -> float:
    """TRL's vLLM adapter puts each in a list of one."""
    number = np.asarray(value).item()
    return math.nan if number is None else float(number)
