"""Weighted means of metrics, kept on the device until they are logged."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor


class MetricBuffer:
    def __init__(self) -> None:
        self._totals: dict[str, tuple[Any, Any]] = {}

    def add(self, metrics: Mapping[str, Any], weight: float | Tensor) -> None:
        weight = _scalar("weight", weight)
        for name, value in metrics.items():
            value = _scalar(name, value)
            # A mean over nothing is NaN, and comes with the weight 0.
            weighted: float | Tensor
            if isinstance(weight, Tensor):
                weighted = torch.where(weight == 0, 0.0, weight * value)
            else:
                weighted = weight * value if weight else 0.0
            total, mass = self._totals.get(name, (0.0, 0.0))
            self._totals[name] = (total + weighted, mass + weight)

    def clear(self) -> None:
        self._totals = {}

    def drain(self) -> dict[str, float]:
        """Each key's mean over all ranks, which must call this together. Ranks may hold different keys."""
        local = [(name, float(total), float(mass)) for name, (total, mass) in self._totals.items()]
        self.clear()
        sums: dict[str, list[float]] = {}
        for name, total, mass in gather_object(local):
            pair = sums.setdefault(name, [0.0, 0.0])
            pair[0] += total
            pair[1] += mass
        return {name: total / mass for name, (total, mass) in sums.items() if mass}


def _scalar(name: str, value: Any) -> float | Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(torch.float32 if value.is_mps else torch.float64).mean()
    if not isinstance(value, Real) and getattr(value, "ndim", None) != 0:
        raise ValueError(f"store_metrics takes numbers or tensors, but {name!r} is a {type(value).__name__}.")
    return float(value)
