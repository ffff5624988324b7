"""Mends what Hugging Face keeps in `trainer_state.json`: the best checkpoint, and the state of callbacks."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from transformers import EarlyStoppingCallback, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from axo_core.checkpoint.folders import checkpoint_of
from axo_core.checkpoint.records import Record

# How such metrics' names end. transformers takes every metric but a loss to be better when it is greater.
_BETTER_WHEN_LOWER = (
    "perplexity",
    "divergence",
    "kl",
    "rewards/rejected",
    "logps/rejected",
    "rejected_geometric_mean",
    "completions/clipped_ratio",
    *(f"tools/{kind}_frequency" for kind in ("failure", "exception", "unknown", "timeout", "malformed", "oversized")),
    "runtime",
    "preparation_time",
)


def is_better_when_lower(metric: str | None) -> bool:
    """Whether this is one of the logged metrics whose direction transformers gets wrong."""
    return metric is not None and metric.endswith(_BETTER_WHEN_LOWER)


def locate_best(state: TrainerState, checkpoint: Path) -> None:
    """Look for the best checkpoint beside this one, which is being saved or resumed."""
    if state.best_global_step:
        best = checkpoint_of(checkpoint.parent, state.best_global_step)
        if best == checkpoint or best.is_dir():
            state.best_model_checkpoint = str(best)


def rank_again(state: TrainerState, metric: str, greater_is_better: bool, run_dir: Path) -> None:
    """Choose the best checkpoint by the logged `metric`, among those that `run_dir` still has."""
    key = "eval_" + metric.removeprefix("eval_")
    values = {int(entry["step"]): entry[key] for entry in state.log_history if key in entry}
    steps = [step for step in values if not math.isnan(values[step]) and checkpoint_of(run_dir, step).is_dir()]
    choose = max if greater_is_better else min
    step = choose(steps, key=values.__getitem__, default=None)
    state.best_global_step = step
    state.best_metric = None if step is None else values[step]
    state.best_model_checkpoint = None if step is None else str(checkpoint_of(run_dir, step))


def unknown_metric(state: TrainerState, args: TrainingArguments) -> ValueError:
    """For a `metric_for_best_model` that the present step's evaluation did not give, once that step is saved."""
    logged = [name for entry in state.log_history if entry["step"] == state.global_step for name in entry]
    known = ", ".join(name.removeprefix("eval_") for name in logged if name.startswith("eval_"))
    return ValueError(
        f"metric_for_best_model is {args.metric_for_best_model!r}, but the evaluation gave only {known}. "
        f"Name one of those, and resume: step {state.global_step} has been saved in {args.output_dir}."
    )


def restore_callbacks(trainer_state: TrainerState, callbacks: Iterable[object]) -> bool:
    """Give each callback its saved attributes. It keeps the arguments that it was given now.

    Returns whether early stopping had ended the saved run.
    """
    by_class = defaultdict(list)
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            by_class[type(callback).__name__].append(callback)
    entries = cast(Record, trainer_state.stateful_callbacks)  # it is a list only before the state is made
    stopped_early = False
    for name, alike in by_class.items():
        # With several of a kind, the Trainer appends to a list at each save. It expects an entry for a new one.
        saved = entries.setdefault(name, {} if len(alike) == 1 else [])
        states = saved[-len(alike) :] if isinstance(saved, list) else [saved]
        for callback, state in zip(alike, states, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)
            if isinstance(callback, EarlyStoppingCallback):
                stopped_early |= callback.early_stopping_patience_counter >= max(1, callback.early_stopping_patience)
    return stopped_early
