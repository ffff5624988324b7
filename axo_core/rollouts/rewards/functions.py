"""Calls reward functions as TRL does, and checks what they return."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from axo_core.data.layouts import is_list
from axo_core.data.summary import excerpt
from axo_core.rollouts.users_code import RolloutError, accepted, blaming
from axo_core.rollouts.workers import event_loop

RewardFunction = Callable[..., Any]  # it returns a number or None for each completion, or an awaitable of those
Floats = NDArray[np.float64]
KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass
class Notes:
    """What reward functions record besides: `metrics` to be averaged, and `columns` with a value a completion."""

    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, list[object]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((name, float(value)))

    def log_extra(self, column: str, values: Sequence[object]) -> None:
        self.columns[column] = list(values)


class Rewards:
    """A run's reward functions. `names` tell them apart in the logs."""

    def __init__(self, functions: Sequence[RewardFunction]) -> None:
        self.functions = list(functions)
        names = [_name_of(function) for function in functions]
        self.names = [name if names.count(name) == 1 else f"{name}_{at}" for at, name in enumerate(names)]

    def __len__(self) -> int:
        return len(self.functions)

    def check_columns(self, columns: Collection[str], dataset: str) -> None:
        """Raise if a function has a parameter that neither we nor the data supply."""
        for name, function in zip(self.names, self.functions, strict=True):
            for parameter in inspect.signature(function).parameters.values():
                is_needed = parameter.kind in _NAMED and parameter.default is parameter.empty
                if is_needed and parameter.name not in (*KEYWORDS, *columns):
                    raise ValueError(
                        f"The reward function {name} takes {parameter.name!r}, but {dataset} has no such column. It "
                        f"can take {', '.join([*KEYWORDS, *columns])}. Rename the column or the parameter."
                    )

    def score(self, keywords: Mapping[str, object], count: int) -> Floats:
        """[count, functions], with NaN where a function has returned None. Async ones run at the same time."""
        results = []
        for name, function in zip(self.names, self.functions, strict=True):
            with blaming(f"The reward function {name}"):
                results.append(function(**accepted(function, keywords)))
        waiting = {
            at: asyncio.run_coroutine_threadsafe(_awaited(result), event_loop())
            for at, result in enumerate(results)
            if inspect.isawaitable(result)
        }
        for at, future in waiting.items():
            with blaming(f"The reward function {self.names[at]}"):
                results[at] = future.result()
        columns = [_checked(name, each, count) for name, each in zip(self.names, results, strict=True)]
        return np.array(columns).reshape(len(self), count).T


async def _awaited(result: Awaitable[object]) -> object:
    return await result


def _name_of(function: RewardFunction) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _checked(name: str, result: object, count: int) -> Floats:
    if not is_list(result) or len(result) != count:
        found = f"{len(result):,} rewards" if is_list(result) else excerpt(result)
        raise RolloutError(
            f"The reward function {name} returned {found} for {count:,} completions. Return a list with a number, or "
            "None, for each."
        )
    rewards = np.full(count, np.nan)
    for at, value in enumerate(result):
        if value is None:
            continue
        if isinstance(value, str) or is_list(value) or not hasattr(value, "__float__") or not math.isfinite(value):
            raise RolloutError(
                f"The reward function {name} returned {excerpt(value)} for completion {at}. Return a finite number, "
                "or None where it has no verdict."
            )
        rewards[at] = float(value)
    return rewards
