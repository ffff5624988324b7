"""A model's dropout rates, without a search of all its modules at each step."""

from torch import nn

from axo_core.model.dropout import Rates, dropout_rates
from axo_core.model.watch import Snapshot


class KnownDropout:
    _known: tuple[nn.Module, Snapshot, Rates] | None = None

    def rates(self, model: nn.Module) -> Rates:
        if self._known is None or self._known[0] is not model or not self._known[1].is_current():
            self._known = model, Snapshot(model.modules()), dropout_rates(model)
        return self._known[2]
