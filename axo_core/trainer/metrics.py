"""`store_metrics`: values recorded during steps reach the next log."""

import math
from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from axo_core.batch.micro_batch import current_micro_batch
from axo_core.trainer.base import TrainerBase

REDUCTIONS = ("mean", "sum", "min", "max")


class MetricBuffer:
    """Weighted means, sums and extremes, kept on the device until they are logged."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[str, Any, Any]] = {}

    def add(self, metrics: Mapping[str, Any], weight: float | Tensor, reduction: str = "mean") -> None:
        weight = _scalar("weight", weight)
        for name, given in metrics.items():
            value, kind = given if isinstance(given, tuple) and len(given) == 2 else (given, reduction)
            if kind not in REDUCTIONS or kind != self._totals.get(name, (kind,))[0]:
                raise ValueError(f"{name!r} needs one reduction throughout, of {', '.join(REDUCTIONS)}; got {kind!r}.")
            value, mass = _scalar(name, value, kind), weight if kind == "mean" else 1.0
            # A mean over nothing is NaN, and comes with the weight 0.
            if isinstance(mass, Tensor):
                value = torch.where(mass == 0, 0.0, mass * value)
            else:
                value = mass * value if mass else 0.0
            _merge(self._totals, name, kind, value, mass)

    def clear(self) -> None:
        self._totals = {}

    def drain(self) -> dict[str, float]:
        """Each key's value over all ranks, which must call this together. Ranks may hold different keys."""
        local = [(name, kind, float(total), float(mass)) for name, (kind, total, mass) in self._totals.items()]
        self.clear()
        totals: dict[str, tuple[str, Any, Any]] = {}
        for entry in gather_object(local):
            _merge(totals, *entry)
        return {
            name: float(total) / (mass if kind == "mean" else 1) for name, (kind, total, mass) in totals.items() if mass
        }


def _merge(totals: dict[str, tuple[str, Any, Any]], name: str, kind: str, value: Any, mass: Any) -> None:
    if name in totals and kind in ("mean", "sum"):
        value, mass = totals[name][1] + value, totals[name][2] + mass
    elif name in totals:
        both = (x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64) for x in (totals[name][1], value))
        value = (torch.minimum if kind == "min" else torch.maximum)(*both)
    totals[name] = kind, value, mass


def _scalar(name: str, value: Any, reduction: str = "mean") -> float | Tensor:
    if isinstance(value, Tensor):
        reduced: Tensor = getattr(value.detach().to(torch.float32 if value.is_mps else torch.float64), reduction)()
        return reduced
    if not isinstance(value, Real) and getattr(value, "ndim", None) != 0:
        raise ValueError(f"store_metrics takes numbers or tensors, but {name!r} is a {type(value).__name__}.")
    return float(value)


class Metrics(TrainerBase):
    @cached_property
    def _metric_buffers(self) -> dict[str, MetricBuffer]:
        return {"train": MetricBuffer(), "eval": MetricBuffer()}

    def store_metrics(
        self, metrics: Mapping[str, Any], train_eval: str = "train", weight: Any = 1, reduction: str = "mean"
    ) -> None:
        """Buffer numbers or tensors. The next log of that kind gets each key's reduction over batches and ranks.

        A mean is weighted. A value may be `(value, reduction)`, and as in Axolotl the reduction may come third.
        """
        if isinstance(weight, str):
            weight, reduction = 1, weight
        if train_eval not in self._metric_buffers:
            raise ValueError(f"train_eval is 'train' or 'eval', not {train_eval!r}.")
        if not getattr(current_micro_batch(), "is_repeat", False):
            self._metric_buffers[train_eval].add(metrics, weight, reduction)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Draining communicates, so a log of neither kind, which one rank may make alone, must not do it.
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._drain("train", ""))
        elif "eval_loss" in logs:
            logs.update(self._drain("eval", "eval_"))
        super().log(logs, start_time)

    def _inner_training_loop(self, batch_size: Any = None, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._inner_training_loop(batch_size, *args, **kwargs)
        finally:  # what a failed attempt stored is no part of the next
            for buffer in self._metric_buffers.values():
                buffer.clear()

    def _drain(self, kind: str, prefix: str) -> dict[str, float]:
        means = self._metric_buffers[kind].drain()
        if "log_perplexity" in means:
            means["perplexity"] = math.exp(min(means.pop("log_perplexity"), 700))
        return {prefix + name: mean for name, mean in means.items()}
