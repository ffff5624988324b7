"""The keywords that `AxolotlTrainer` shares with other trainers, such as TRL's."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn


class SharedKeywords(NamedTuple):
    """As the user gave them, unchecked. `AxolotlTrainer` describes each."""

    ref_model: nn.Module | None = None
    teacher_model: nn.Module | None = None
    reward_funcs: object = None
    reward_processing_classes: object = None
    tools: object = None
    environment_factory: object = None
    rollout_func: object = None


def take_keywords(kwargs: dict[str, Any], behind: Sequence[Any]) -> SharedKeywords:
    """Remove them from `kwargs`, but for those that a class mixed in `behind` ours has its own use for."""
    theirs = {name for cls in behind for name in inspect.signature(cls.__init__).parameters}
    return SharedKeywords(**{name: kwargs.pop(name, None) for name in SharedKeywords._fields if name not in theirs})
