"""Tells the Trainer's kinds of log apart. All of them arrive through the same `on_log`."""

from collections.abc import Mapping
from typing import Any, TypeVar

Logs = dict[str, Any]  # what a trainer passes to `log`: numbers, and whatever else a subclass adds
_Value = TypeVar("_Value")


def is_training(logs: Mapping[str, object]) -> bool:
    """The loop's own log of the steps since its last one."""
    return "loss" in logs and "learning_rate" in logs


def is_summary(logs: Mapping[str, object]) -> bool:
    """The log that ends `train()`."""
    return "train_loss" in logs and "train_runtime" in logs


def is_evaluation(logs: Mapping[str, object]) -> bool:
    """The result of `evaluate()`, under whatever prefix."""
    if is_training(logs) or is_summary(logs):
        return False
    return any(str(key).startswith("eval_") or str(key).endswith("_samples_per_second") for key in logs)


def evaluation_losses(logs: Mapping[str, _Value]) -> dict[str, _Value]:
    """The loss of each evaluation set in `logs`, by the set's name; a lone set's name is empty."""
    # Every evaluation logs its runtime under its prefix, which tells a set's loss from a metric like `nll_loss`.
    prefixes = [key.removesuffix("_runtime") for key in map(str, logs) if key.endswith("_runtime")]
    return {
        prefix.removeprefix("eval").lstrip("_"): logs[f"{prefix}_loss"]
        for prefix in ["eval", *prefixes]
        if prefix.startswith("eval") and f"{prefix}_loss" in logs
    }
