"""Tools and environments, as TRL takes them. Only these functions run; what the model writes is their arguments."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from axo_core.data.chat.messages import Tool
from axo_core.data.example import Row
from axo_core.data.summary import excerpt
from axo_core.rollouts.rewards.functions import RewardFunction
from axo_core.rollouts.users_code import accepted
from axo_core.rollouts.workers import Worker

_SECONDS_FOR_LATE_REWARD = 5

Function = Callable[..., object]
Factory = Callable[[], object]
_NO_TOOLS = ("reset", "get_reward")


class UnknownToolError(LookupError):
    """The model has called a tool that it was not offered."""


@dataclass
class Workspace:
    """What one episode at a time acts on. Its environment is made, reset, called and scored in one thread.

    Attributes:
        name: of its environment, where there are several.
        is_abandoned: whether a call has timed out, and may still be changing the environment.
    """

    name: str | None
    worker: Worker
    environment: Any = None
    functions: dict[str, Function] = field(default_factory=dict)
    is_abandoned: bool = False

    def reset(self, row: Row) -> str:
        """What the environment adds to the prompt."""
        if self.environment is None:
            return ""
        columns = {name: value for name, value in row.items() if self.name is None or name != "environment"}
        reset = self.environment.reset
        observation = self.worker.submit(partial(reset, **accepted(reset, columns))).result()
        if not isinstance(observation, str | None):
            raise TypeError(f"reset must return text or None, not {excerpt(observation)}")
        return observation or ""

    def call(self, name: str, arguments: Mapping[str, object]) -> Future[object]:
        def run() -> object:
            if name not in self.functions:
                raise UnknownToolError(f"Tool {name} not found.")
            return self.functions[name](**arguments)

        return self.worker.submit(run)

    def reward(self) -> Future[object]:
        return self.worker.submit(self.environment.get_reward)

    def verdict(self, outcome: Future[object]) -> object:
        """The result of `reward`. After a time-out that runs in another thread, and the hung tool may be in its way."""
        if not self.is_abandoned:
            return outcome.result()
        with suppress(Exception):
            return outcome.result(_SECONDS_FOR_LATE_REWARD)
        return None

    def abandon(self) -> None:
        self.is_abandoned, self.worker = True, Worker(has_thread=True)


class Toolbox:
    """A run's tools and environments. An environment is made once and reset for each episode.

    Attributes:
        schemas: for each environment's name, or for None, the tools that its prompts offer.
        in_use: the workspaces that `lend` has last given out.
    """

    def __init__(self, tools: object, environment_factory: object, has_threads: bool) -> None:
        self._tools, self._has_threads = _checked_tools(tools), has_threads
        self._factories = _checked_factories(environment_factory)
        self._idle = {name: [self._new_workspace(name)] for name in self._factories or [None]}
        self.in_use: list[Workspace] = []
        self.schemas = {name: list(map(_schema, first.functions.values())) for name, (first,) in self._idle.items()}
        self._classes = list(dict.fromkeys(type(first.environment) for (first,) in self._idle.values()))

    @property
    def has_environments(self) -> bool:
        return bool(self._factories)

    def name_for(self, row: Row) -> str | None:
        """That of the row's environment, if there are several to choose from."""
        if None in self.schemas:
            return None
        name = row.get("environment")
        if not isinstance(name, str) or name not in self.schemas:
            raise ValueError(f"its `environment` is {excerpt(name)}, and must be one of {list(self.schemas)}.")
        return name

    def lend(self, names: Sequence[str | None]) -> list[Workspace]:
        """A workspace for each of these episodes. Those that were lent before come back."""
        returned = defaultdict(list)
        for workspace in self.in_use:
            if not workspace.is_abandoned:
                returned[workspace.name].append(workspace)
        self._idle = {name: returned[name] + idle for name, idle in self._idle.items()}
        self.in_use = []
        for name in names:
            self.in_use.append(self._idle[name].pop(0) if self._idle[name] else self._new_workspace(name))
        return self.in_use

    def reward_functions(self) -> list[RewardFunction]:
        """One for each class of environment that has `get_reward`. It has no verdict on another's episodes."""
        return [self._reward_of(cls) for cls in self._classes if hasattr(cls, "get_reward")]

    def _reward_of(self, cls: type) -> RewardFunction:
        def reward() -> list[object]:
            outcomes = [each.reward() if type(each.environment) is cls else None for each in self.in_use]
            pairs = zip(self.in_use, outcomes, strict=True)
            return [None if outcome is None else each.verdict(outcome) for each, outcome in pairs]

        reward.__name__ = cls.__name__
        return reward

    def _new_workspace(self, name: str | None) -> Workspace:
        workspace, methods = Workspace(name, Worker(self._has_threads)), []
        if self._factories:
            environment = workspace.environment = workspace.worker.submit(self._factories[name]).result()
            if not callable(getattr(environment, "reset", None)):
                raise ValueError(f"environment_factory makes a {type(environment).__name__}, which has no `reset`.")
            own = (key for key, _ in inspect.getmembers(type(environment), inspect.isfunction))
            methods = [getattr(environment, key) for key in own if not key.startswith("_") and key not in _NO_TOOLS]
        for function in [*self._tools, *methods]:
            if function.__name__ in workspace.functions:
                raise ValueError(f"Two tools are named {function.__name__}. Rename one.")
            workspace.functions[function.__name__] = function
        return workspace


def _checked_tools(tools: Any) -> list[Function]:
    given = [] if tools is None else list(tools) if isinstance(tools, list | tuple) else [tools]
    for tool in given:
        if not (callable(tool) and hasattr(tool, "__name__")):
            raise ValueError(f"tools holds {excerpt(tool)}. Each must be a function with type hints and a docstring.")
    return given


def _checked_factories(given: Any) -> dict[str | None, Factory]:
    factories = {} if given is None else dict(given) if isinstance(given, Mapping) else {None: given}
    if not all(map(callable, factories.values())):
        raise ValueError(
            f"environment_factory is {excerpt(given)}. Pass the environment's class, a function that makes one, or a "
            "dict of those by name."
        )
    return factories


def _schema(function: Function) -> Tool:
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise ValueError(
            f"The model cannot be told of the tool {function.__name__}: {error}. Give it type hints and a docstring "
            "that describes each argument under `Args:`. A method whose name starts with _ is no tool."
        ) from None
