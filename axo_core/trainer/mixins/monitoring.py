"""Installs the monitoring callbacks, and tells them what the Trainer tells no callback."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, cast

from transformers import PrinterCallback, Trainer, TrainingArguments
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from axo_core.extras import require_extra
from axo_core.monitoring.callback import MonitorCallback, ThroughputCallback, add_numbers
from axo_core.monitoring.flow import FlowCallback, check_max_epochs
from axo_core.monitoring.live import LivePanelCallback
from axo_core.monitoring.logs import is_summary
from axo_core.monitoring.meter import STATE_KEY, Meter, stateful_entries
from axo_core.monitoring.progress import ProgressLogCallback
from axo_core.monitoring.recorder import RunStoreCallback
from axo_core.monitoring.screen import is_terminal
from axo_core.monitoring.tracing import TracingCallback
from axo_core.options import option

PROGRESS = ("auto", "panel", "bar", "plain", "none")


@dataclass
class MonitoringOptions:
    """The arguments that `MonitoringMixin` reads."""

    progress: str = option(
        "auto",
        "auto, panel, bar, plain or none. auto is the panel on a terminal, and plain lines elsewhere or with "
        "disable_tqdm.",
    )
    max_epochs: int | None = option(
        None,
        "Stop after this many whole epochs, evaluating and saving. "
        "The schedule is still that of num_train_epochs or max_steps.",
    )
    run_store: str | None = option(None, "SQLite file that records the run for `axo runs`.")
    tracing: bool = option(False, "Emit OpenTelemetry spans and metrics. Needs the tracing extra.")

    def __post_init__(self) -> None:
        getattr(super(), "__post_init__", lambda: None)()
        if self.progress not in PROGRESS:
            raise ValueError(f"progress={self.progress!r} is not one of {', '.join(PROGRESS)}.")
        check_max_epochs(self.max_epochs)
        epochs = getattr(self, "num_train_epochs", float("inf"))
        if self.max_epochs is not None and getattr(self, "max_steps", -1) <= 0 and self.max_epochs > epochs:
            raise ValueError(
                f"max_epochs={self.max_epochs} would have no effect, because num_train_epochs={epochs:g} ends the run "
                "sooner. num_train_epochs sets the schedule's length, and max_epochs stops before its end."
            )
        if self.run_store is not None:
            if not isinstance(self.run_store, str | os.PathLike):
                raise ValueError(f"run_store={self.run_store!r} is not a path. Name a file, or leave it unset.")
            self.run_store = os.fspath(self.run_store)
        if self.tracing:
            require_extra("opentelemetry.trace", "tracing", "tracing=True")


class MonitoringMixin(Trainer):
    """Adds throughput, the progress log, the panel, the run store and tracing, as `MonitoringOptions` ask.

    A callback of one of these kinds that is passed to the trainer takes the place of the one it would install.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for stock in (PrinterCallback, DEFAULT_PROGRESS_CALLBACK):
            self.remove_callback(stock)
        callbacks = self.callback_handler.callbacks
        throughput = cast(ThroughputCallback, self.pop_callback(ThroughputCallback) or ThroughputCallback())
        throughput.watch_model = False
        # First, so that a step's time is taken before another callback can spend any on an evaluation of its own.
        callbacks.insert(0, throughput)
        for wanted in _callbacks_for(self.args):
            if not any(isinstance(given, type(wanted)) for given in callbacks):
                self.add_callback(wanted)

    def _monitors(self) -> list[MonitorCallback]:
        return [callback for callback in self.callback_handler.callbacks if isinstance(callback, MonitorCallback)]

    def record_settings(self, settings: Mapping[str, object]) -> None:
        """Have the run store and the trace hold these too, such as the dataset's name. Call it before `train()`."""
        for monitor in self._monitors():
            monitor.settings = {**monitor.settings, **settings}

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        with ExitStack() as monitors:
            for monitor in self._monitors():
                monitors.enter_context(monitor)
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        try:
            return super().evaluation_loop(*args, **kwargs)
        except BaseException as error:
            for monitor in self._monitors():
                if monitor.meter is None:
                    monitor.failed_outside_training(self.args, error)
            raise

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[int, int, int, int, int, int | None, int]:
        # With no epoch to enter, resuming a run that has reached `max_epochs` trains nothing.
        values = super().set_initial_training_values(*args, **kwargs)
        max_epochs = getattr(self.args, "max_epochs", None) or values[0]
        return min(values[0], int(max_epochs)), *values[1:]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        meter = Meter.of(self.state)
        if meter is not None:
            add_numbers(meter, logs)  # before any callback, so that every tracker gets them
            # An interrupted run still logs its summary, just before the callbacks are told that it has ended.
            meter.was_interrupted = getattr(self, "interrupted", False)
            if is_summary(logs) and meter.samples and logs["train_runtime"]:
                # The Trainer takes every batch to be full, and every row to be one sample.
                logs["train_samples_per_second"] = round(meter.samples / logs["train_runtime"], 3)
        super().log(logs, start_time)

    def store_flos(self) -> None:
        # Here the ranks add up the Trainer's own count, before each log and each checkpoint.
        meter = Meter.of(self.state)
        if meter is not None:
            meter.settle()
        super().store_flos()

    def _track_num_input_tokens(self, inputs: Mapping[str, object]) -> None:
        # The public hooks that see a micro-batch are those that subclasses replace without calling `super()`.
        super()._track_num_input_tokens(inputs)  # type: ignore[no-untyped-call]
        meter = Meter.of(self.state)
        if meter is not None and not meter.is_watching:
            # Segments describe this rank's share of a row, while a plain batch is whole on each rank that shares it.
            meter.copies_of_segments = self.get_tp_size()
            meter.copies_of_rows = meter.copies_of_segments * self.get_cp_size()
            meter.count(inputs)

    def _load_callback_state(self) -> None:
        # The meter restores its own entry, which the Trainer would report as an unknown callback's.
        entries = stateful_entries(self.state)
        kept = entries.pop(STATE_KEY, {})
        super()._load_callback_state()
        entries[STATE_KEY] = kept


def _callbacks_for(args: TrainingArguments) -> Iterator[MonitorCallback]:
    progress = getattr(args, "progress", "auto")
    on_terminal = is_terminal(sys.stdout)
    if progress == "auto":
        progress = "panel" if on_terminal and not args.disable_tqdm else "plain"
    yield FlowCallback(getattr(args, "max_epochs", None))
    if progress == "panel":
        yield LivePanelCallback()
        progress = "brief" if on_terminal else "plain"
    yield ProgressLogCallback(progress)
    run_store = getattr(args, "run_store", None)
    if run_store:
        yield RunStoreCallback(run_store)
    if getattr(args, "tracing", False):
        yield TracingCallback()
