"""Finds a model's dropout rates, and turns them off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from axo_core.model.watch import Snapshot

Rates = list[tuple[nn.Module, str]]  # each a module, and the name of its attribute
_ENDINGS = ("dropout", "dropout_p", "dropout_prob")


def _is_rate(module: nn.Module, name: str) -> bool:
    """Attention keeps its rate as a number, and not as a module."""
    if isinstance(module, nn.Dropout):
        return name == "p"
    return name.endswith(_ENDINGS) and isinstance(vars(module)[name], float)


def dropout_rates(model: nn.Module, further: tuple[str, ...] = ()) -> Rates:
    """`further` are the endings of other attributes that draw noise."""
    return [
        (module, name)
        for module in model.modules()
        for name in vars(module)
        if _is_rate(module, name) or name.endswith(further)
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
    before = [(vars(module), name, vars(module)[name]) for module, name in rates if vars(module)[name]]
    for attributes, name, rate in before:
        attributes[name] = type(rate)(0)
    try:
        yield
    finally:
        for attributes, name, rate in before:
            attributes[name] = rate
