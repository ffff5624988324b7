"""`store_metrics`: values recorded during steps reach the next log."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor

from axo_core.batch.batch import current_micro_batch

REDUCTIONS = ("mean", "sum", "min", "max")


Number = float | Tensor


class _Total(NamedTuple):
    reduction: str
    value: Number
    weight: Number

    def merged(self, other: "_Total") -> "_Total":
        if self.reduction in ("mean", "sum"):
            return _Total(self.reduction, self.value + other.value, self.weight + other.weight)
        both = (x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64) for x in (self.value, other.value))
        return other._replace(value=(torch.minimum if self.reduction == "min" else torch.maximum)(*both))


class MetricBuffer:
    """Weighted means, sums and extremes, kept on the device until they are logged."""

    def __init__(self) -> None:
        self._totals: dict[str, _Total] = {}

    def add(self, metrics: Mapping[str, object], weight: Number, reduction: str = "mean") -> None:
        weight = _scalar("weight", weight)
        for name, given in metrics.items():
            value, kind = given if isinstance(given, tuple) and len(given) == 2 else (given, reduction)
            if kind not in REDUCTIONS or (name in self._totals and kind != self._totals[name].reduction):
                raise ValueError(f"{name!r} needs one reduction throughout, of {', '.join(REDUCTIONS)}; got {kind!r}.")
            value, mass = _scalar(name, value, kind), weight if kind == "mean" else 1.0
            # A mean over nothing is NaN, and comes with the weight 0.
            if isinstance(mass, Tensor):
                value = torch.where(mass == 0, 0.0, mass * value)
            else:
                value = mass * value if mass else 0.0
            self._merge(name, _Total(kind, value, mass))

    def drain(self) -> dict[str, float]:
        """Each key's value over all ranks, which must call this together. Ranks may hold different keys."""
        local = [(name, _Total(kind, float(value), float(mass))) for name, (kind, value, mass) in self._totals.items()]
        self._totals, everyones = {}, MetricBuffer()
        for name, total in gather_object(local):
            everyones._merge(name, total)
        totals = everyones._totals.items()
        return {name: float(value / (mass if kind == "mean" else 1)) for name, (kind, value, mass) in totals if mass}

    def _merge(self, name: str, total: _Total) -> None:
        self._totals[name] = self._totals[name].merged(total) if name in self._totals else total


class MetricBuffers:
    """What the next training log and the next evaluation log will get."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._buffers = {"train": MetricBuffer(), "eval": MetricBuffer()}

    def store(self, metrics: Mapping[str, object], kind: str, weight: Number = 1, reduction: str = "mean") -> None:
        if kind not in self._buffers:
            raise ValueError(f"train_eval is 'train' or 'eval', not {kind!r}.")
        micro_batch = current_micro_batch()
        if micro_batch is None or not micro_batch.is_repeat:
            self._buffers[kind].add(metrics, weight, reduction)

    def drain(self, kind: str, prefix: str = "") -> dict[str, float]:
        """All ranks must call this together."""
        means = self._buffers[kind].drain()
        if "log_perplexity" in means:
            means["perplexity"] = math.exp(min(means.pop("log_perplexity"), 700))
        return {prefix + name: mean for name, mean in means.items()}


def _scalar(name: str, value: Any, reduction: str = "mean") -> float | Tensor:
    if isinstance(value, Tensor):
        reduced: Tensor = getattr(value.detach().to(torch.float32 if value.is_mps else torch.float64), reduction)()
        return reduced
    if not isinstance(value, Real) and getattr(value, "ndim", None) != 0:
        raise ValueError(f"store_metrics takes numbers or tensors, but {name!r} is a {type(value).__name__}.")
    return float(value)
