"""`store_metrics`: values recorded during steps reach the next log."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput, default_compute_objective

from axo_core.trainer.metric_buffer import MetricBuffer

_NO_SCORE = ("model_preparation_time", "num_input_tokens_seen")


class MetricsMixin(Trainer):
    @cached_property
    def _metric_buffers(self) -> dict[str, MetricBuffer]:
        return {"train": MetricBuffer(), "eval": MetricBuffer()}

    def store_metrics(self, metrics: Mapping[str, Any], train_eval: str = "train", weight: float | Tensor = 1) -> None:
        """Buffer numbers or tensors. The next log of that kind gets each key's weighted mean over batches and ranks."""
        if train_eval not in self._metric_buffers:
            raise ValueError(f"train_eval is 'train' or 'eval', not {train_eval!r}.")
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

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        assert output.metrics is not None
        stored = self._drain("eval", f"{metric_key_prefix}_")
        self._stored_eval_keys.update(stored)
        output.metrics.update(stored)
        return output

    @cached_property
    def _stored_eval_keys(self) -> set[str]:
        return set()

    def hyperparameter_search(self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kw: Any) -> Any:
        """As `Trainer.hyperparameter_search`. Its default objective sums all metrics, so stored ones are left out."""
        return super().hyperparameter_search(hp_space, compute_objective or self._default_objective, *args, **kw)

    def _default_objective(self, metrics: dict[str, float]) -> float:
        kept = {name: value for name, value in metrics.items() if name not in self._stored_eval_keys}
        return default_compute_objective({name: value for name, value in kept.items() if not name.endswith(_NO_SCORE)})

    def _drain(self, kind: str, prefix: str) -> dict[str, float]:
        means = self._metric_buffers[kind].drain()
        if "log_perplexity" in means:
            means["perplexity"] = math.exp(min(means.pop("log_perplexity"), 700))
        return {prefix + name: mean for name, mean in means.items()}
