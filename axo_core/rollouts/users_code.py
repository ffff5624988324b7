"""Calls the user's reward functions, environments and samplers so that an error names the one at fault."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from axo_core.checkpoint.checkpointer import BetweenStepsError


class RolloutError(BetweenStepsError):
    """A reward function, an environment or a sampler of the user's has raised, or has given what cannot be trained."""


def accepted(function: Callable[..., object], keywords: Mapping[str, object]) -> Mapping[str, object]:
    """A function without `**kwargs` gets the keywords that it names."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename}, line {frame.lineno}"
        raise RolloutError(f"{culprit} raised {error!r} ({place}).") from error
