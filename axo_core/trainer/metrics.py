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


class MetricBuffer:
    """Weighted means, kept on the device until they are logged."""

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


class Metrics(TrainerBase):
    @cached_property
    def _metric_buffers(self) -> dict[str, MetricBuffer]:
        return {"train": MetricBuffer(), "eval": MetricBuffer()}

    def store_metrics(self, metrics: Mapping[str, Any], train_eval: str = "train", weight: float | Tensor = 1) -> None:
        """Buffer numbers or tensors. The next log of that kind gets each key's weighted mean over batches and ranks."""
        if train_eval not in self._metric_buffers:
            raise ValueError(f"train_eval is 'train' or 'eval', not {train_eval!r}.")
        if not getattr(current_micro_batch(), "is_repeat", False):
            self._metric_buffers[train_eval].add(metrics, weight)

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
