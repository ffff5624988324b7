"""What the monitoring callbacks share: the meter, and an ending that also comes after an error."""

import atexit
import sys
from collections.abc import Mapping
from types import MappingProxyType, TracebackType
from typing import Any, Self

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from axo_core.monitoring.logs import Logs, is_summary, is_training
from axo_core.monitoring.meter import Meter


class Interrupted(KeyboardInterrupt):
    """Stands for the signal that made `train()` stop early and return."""


class MonitorCallback(TrainerCallback):
    """Keeps the run's meter going, and turns the Trainer's events into `begin`, `step`, `record` and `end`.

    The first of these callbacks makes the meter and the others join it, so that any selection of them works. The
    four hooks run on the main rank only.

    The Trainer tells no callback about an exception. `MonitoringMixin` does, and so does a `with` block around
    `train()`. Failing both, `end` is called at the next `train()` or when the interpreter exits.
    """

    meter: Meter | None = None  # None outside `train()`
    settings: Mapping[str, object] = MappingProxyType({})  # what describes the run, beside its arguments and its model
    watch_model = True  # whether a meter that this callback makes counts the model's calls
    _writes = False  # whether `begin` has run, and `end` has not

    def begin(self, args: TrainingArguments, state: TrainerState, meter: Meter, model: nn.Module | None) -> None:
        """Training starts, or resumes."""

    def step(self, state: TrainerState, meter: Meter) -> None:
        """An optimizer step has ended."""

    def record(self, args: TrainingArguments, state: TrainerState, logs: Logs) -> None:
        """Something was logged, in `train()` or outside it."""

    def end(self, error: BaseException | None) -> None:
        """Training is over. Called once for each `begin`."""

    def failed_outside_training(self, args: TrainingArguments, error: BaseException) -> None:
        """An `evaluate()` or a `predict()` of its own has raised."""

    def close(self, error: BaseException | None = None) -> None:
        """End the run that is being watched, if there is one."""
        if self.meter is None:
            return
        atexit.unregister(self._abandon)
        self.meter.close()
        self.meter = None
        if self._writes:
            self._writes = False
            self.end(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error or _unfinished())

    def _abandon(self) -> None:
        self.close(getattr(sys, "last_value", None) or _unfinished())

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.close(_unfinished())
        model = kwargs.get("model")
        self.meter = Meter.of(state) or Meter(args, state, watched=model if self.watch_model else None)
        atexit.register(self._abandon)
        if state.is_world_process_zero:
            self.begin(args, state, self.meter, model)
            self._writes = True  # only now, so that `end` never meets a `begin` that was cut short

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.meter is not None:
            self.meter.step_began()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.meter is None:
            return
        self.meter.step_ended()
        if control.should_save or control.should_evaluate:  # no event announces a save; an evaluation may lead to one
            self.meter.settle()
        if self._writes:
            self.step(state, self.meter)

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        if self.meter is not None:
            self.meter.settle()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs.get("logs") or {}
        added = {} if self.meter is None else add_numbers(self.meter, logs)
        if state.log_history:
            state.log_history[-1].update(added)  # the Trainer made that copy before it called anyone
        if state.is_world_process_zero:
            self.record(args, state, logs)

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        if self.meter is not None:
            self.meter.pause_ended()

    on_evaluate = on_predict = on_save

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        was_interrupted = self.meter is not None and self.meter.was_interrupted
        self.close(Interrupted("a signal stopped the run") if was_interrupted else None)


class ThroughputCallback(MonitorCallback):
    """Adds `num_consume_token`, `avg_tgs` and the meter's other numbers to each training log, and nothing else."""

    def __init__(self, *, watch_model: bool = True) -> None:
        """`watch_model=False` is for a trainer that hands its batches to the meter, as `MonitoringMixin` does."""
        self.watch_model = watch_model


def add_numbers(meter: Meter, logs: Logs) -> dict[str, float]:
    """Add the meter's numbers to a log of the loop's own that lacks them, and return those added.

    Other logs are left alone: one rank may make them by itself, and must not wait for the rest.
    """
    if not (is_training(logs) or is_summary(logs)) or "train_speed(s/it)" in logs:
        return {}
    meter.settle()
    numbers = meter.numbers()
    logs.update(numbers)
    return numbers


def status_after(error: BaseException | None) -> str:
    """The status of a run that ended with `error`."""
    if error is None:
        return "completed"
    return "killed" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"


def _unfinished() -> RuntimeError:
    return RuntimeError("train() did not reach its end")
