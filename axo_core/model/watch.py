"""Notices that a model has changed since it was probed. It reads host values only, so it causes no host sync.

Two levels keep it cheap. `Snapshot` compares every attribute by identity, in C loops. Only if that differs does
`ProbedState` look at what the probes depend on: which modules there are, their hooks and settings, and the configs.
"""

from collections.abc import Collection, Iterable, Iterator
from copy import deepcopy
from itertools import chain
from operator import is_

from torch import nn
from transformers import PreTrainedConfig

from axo_core.model.hooks import HOOK_TABLES, users_global_hooks, users_hooks
from axo_core.model.patches.fused_layers import is_patched
from axo_core.model.structure import around_head

Facts = dict[tuple[object, str], object]  # by owner and name
_TABLES = {"_modules", *HOOK_TABLES}
# What the Trainer sets as it starts, saves or changes mode. No probe's result depends on these.
_BOOKKEEPING = (
    *("training", "checkpointing", "use_cache", "neftune_noise_alpha", "_token_id"),
    *("architectures", "dtype", "transformers_version", "name_or_path"),
)
DROPOUT_ENDINGS = ("dropout", "dropout_p", "dropout_prob", "pdrop")
_ABSENT = object()


class Snapshot:
    """Whether any attribute of these modules or their configs has been set, or a hook or a module added or removed."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._classes = list({type(module) for module in self._modules})
        self._views = [view for owner in (*self._modules, *configs_of(self._modules)) for view in _live_views(owner)]
        self._values = self._read()

    def is_current(self) -> bool:
        values = self._read()
        return len(values) == len(self._values) and all(map(is_, values, self._values))

    def _read(self) -> list[object]:
        forwards = (cls.forward for cls in self._classes)
        return [*chain.from_iterable(self._views), *map(type, self._modules), *forwards, *users_global_hooks()]


def _live_views(owner: object) -> Iterator[Collection[object]]:
    attributes = vars(owner)
    if isinstance(owner, nn.ModuleDict | nn.ModuleList | nn.ParameterDict):  # never called, and most of a LoRA model
        yield attributes["_modules"].values()
        return
    yield attributes.values()
    for name, value in attributes.items():
        if name in _TABLES or not name.startswith("_"):
            yield from _containers(value)


def _containers(value: object) -> Iterator[Collection[object]]:
    if isinstance(value, dict | list):
        view = dict.values(value) if isinstance(value, dict) else value
        yield view
        for item in view:
            yield from _containers(item)


def configs_of(modules: Collection[nn.Module]) -> list[PreTrainedConfig]:
    own = (vars(module).get("config") for module in modules)
    distinct = {id(config): config for config in own if isinstance(config, PreTrainedConfig)}
    inner = (value for config in distinct.values() for value in vars(config).values())
    return list((distinct | {id(each): each for each in inner if isinstance(each, PreTrainedConfig)}).values())


class ProbedState:
    """What a model was like when it was probed.

    Args:
        before: `settings_of` its modules from just before the probes ran. What a forward pass changes by itself, such
            as a count of calls, is then not taken for a setting.
    """

    def __init__(self, model: nn.Module, before: Facts) -> None:
        after = settings_of(list(model.modules()))
        self._volatile = {key for key, value in after.items() if before.get(key, value) != value}
        self._model, self._snapshot = model, Snapshot(model.modules())
        self._facts, self._hooks = _facts_of(model), _hooks_of(model)
        self._outer = around_head(model)
        self._outer_snapshot, self._outer_settings = Snapshot(self._outer), settings_of(self._outer)

    def change(self) -> str | None:
        """Names something that is no longer as it was probed, if there is any."""
        if self._snapshot.is_current():
            return None
        for module, _ in _hooks_of(self._model) - self._hooks:  # a hook that has gone makes no fast path wrong
            return f"a hook on {type(module).__name__}"
        change = self._difference(_facts_of(self._model), self._facts)
        if change is None:
            self._snapshot, self._outer_snapshot = Snapshot(self._model.modules()), Snapshot(self._outer)
        return change

    def head_has_changed(self) -> bool:
        """Whether a setting that may act on the logits has. This is cheap enough for each forward pass."""
        is_current = self._outer_snapshot.is_current()
        return not is_current and self._difference(settings_of(self._outer), self._outer_settings) is not None

    def _difference(self, now: Facts, then: Facts) -> str | None:
        for key in (now.keys() | then.keys()) - self._volatile:
            if now.get(key, _ABSENT) != then.get(key, _ABSENT):
                owner, name = key
                return f"{type(owner).__name__ if isinstance(owner, nn.Module) else 'config'}.{name}"
        return None


def _hooks_of(model: nn.Module) -> set[tuple[nn.Module, object]]:
    own = {(module, hook) for module in model.modules() for hook in users_hooks(module)}
    return own | {(model, hook) for hook in users_global_hooks()}


def _facts_of(model: nn.Module) -> Facts:
    """The structure and the settings that the probes' results depend on."""
    modules = list(model.modules())
    stood_in_for = {part for module in modules if is_patched(module) for part in module.modules()}
    stood_in_for.update(around_head(model))
    facts = settings_of(modules)
    for (owner, name), value in facts.items():
        # Where a module's own code runs, a number can matter to a probe only by switching something on.
        if isinstance(owner, nn.Module) and owner not in stood_in_for and isinstance(value, int | float):
            facts[owner, name] = bool(value)
    for module in modules:
        facts[module, "forward"], facts[module, "modules"] = type(module).forward, dict(module._modules)
    return facts


def settings_of(modules: Collection[nn.Module]) -> Facts:
    """The plain values and the functions that these modules and their configs hold."""
    of_modules: Facts = {(module, name): value for module in modules for name, value in _settings(module)}
    return of_modules | {
        (id(config), name): value for config in configs_of(modules) for name, value in _settings(config)
    }


def _settings(owner: object) -> Iterator[tuple[str, object]]:
    if isinstance(owner, nn.Dropout) or type(owner).__module__.startswith("peft."):  # patches read these at each call
        return
    # A step may turn a config's dropout off, which must not look like a change to the head.
    ignored = (*_BOOKKEEPING, *DROPOUT_ENDINGS) if isinstance(owner, PreTrainedConfig) else _BOOKKEEPING
    for name, value in vars(owner).items():
        is_private = name.startswith("_") and name != "_loss_function"
        if is_private or name.endswith(ignored) or name == "forward":
            continue
        if _is_plain(value):
            yield name, deepcopy(value) if isinstance(value, dict | list) else value
        elif callable(value) and not isinstance(value, nn.Module):
            yield name, getattr(value, "__code__", type(value))


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None) and value == value  # NaN would differ from itself
