"""Finds a model's dropout rates, and turns them off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from axo_core.model.watch import DROPOUT_ENDINGS, Snapshot, configs_of

Rates = list[tuple[object, str]]  # each a module or a config, and the name of its attribute


def _is_rate(owner: object, name: str) -> bool:
    """Attention keeps its rate as a number and not as a module, and some families read theirs from the config."""
    if isinstance(owner, nn.Dropout):
        return name == "p"
    return name.endswith(DROPOUT_ENDINGS) and isinstance(vars(owner)[name], float)


def dropout_rates(model: nn.Module, further: tuple[str, ...] = ()) -> Rates:
    """`further` are the endings of other attributes that draw noise."""
    modules = list(model.modules())
    of_modules: Rates = [
        (module, name)
        for module in modules
        for name in vars(module)
        if _is_rate(module, name) or name.endswith(further)
    ]
    return of_modules + [
        (config, name) for config in configs_of(modules) for name in vars(config) if _is_rate(config, name)
    ]


class KnownDropout:
    """A model's rates, without a search of all its modules at each step."""

    _known: tuple[nn.Module, Snapshot, Rates] | None = None

    def rates(self, model: nn.Module) -> Rates:
        if self._known is None or self._known[0] is not model or not self._known[1].is_current():
            self._known = model, Snapshot(model.modules()), dropout_rates(model)
        return self._known[2]


@contextmanager
def zeroed(rates: Rates) -> Iterator[None]:
    before = [(vars(owner), name, vars(owner)[name]) for owner, name in rates if vars(owner)[name]]
    for attributes, name, rate in before:
        attributes[name] = type(rate)(0)
    try:
        yield
    finally:
        for attributes, name, rate in before:
            attributes[name] = rate
