"""Which way a metric improves, for the choice of the best checkpoint."""

import math
from pathlib import Path

from transformers import TrainerState

# How their names end. transformers takes every metric but a loss to be better when it is greater.
_BETTER_WHEN_LOWER = (
    "perplexity",
    "divergence",
    "rewards/rejected",
    "logps/rejected",
    "rejected_geometric_mean",
    "runtime",
    "preparation_time",
)


def is_better_when_lower(metric: str | None) -> bool:
    """Whether this is one of the logged metrics whose direction transformers gets wrong."""
    return metric is not None and metric.endswith(_BETTER_WHEN_LOWER)


def rank_again(state: TrainerState, metric: str, greater_is_better: bool, run_dir: Path) -> None:
    """Choose the best checkpoint by the logged `metric`, among those that `run_dir` still has."""
    key = "eval_" + metric.removeprefix("eval_")
    values = {int(entry["step"]): entry[key] for entry in state.log_history if key in entry}
    steps = [step for step in values if not math.isnan(values[step]) and (run_dir / f"checkpoint-{step}").is_dir()]
    state.best_metric = state.best_global_step = state.best_model_checkpoint = None
    if steps:
        step = (max if greater_is_better else min)(steps, key=values.__getitem__)
        state.best_metric, state.best_global_step = values[step], step
        state.best_model_checkpoint = str(run_dir / f"checkpoint-{step}")
