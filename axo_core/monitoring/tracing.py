"""A run as an OpenTelemetry trace, with its numbers also as gauges."""

import dataclasses
import json
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from time import time_ns
from typing import TYPE_CHECKING

from torch import nn
from transformers import TrainerControl, TrainerState, TrainingArguments

from axo_core.extras import require_extra
from axo_core.monitoring.callback import MonitorCallback, status_after
from axo_core.monitoring.logs import Logs, is_training
from axo_core.monitoring.meter import Meter
from axo_core.monitoring.settings import Settings
from axo_core.monitoring.text import numbers_in

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.metrics import MeterProvider, _Gauge
    from opentelemetry.trace import Span, TracerProvider

_Attribute = str | float | list[str]  # what a span can hold

_MOST_ATTRIBUTES = 100  # the SDK keeps 128 on a span or an event, and drops the rest
_GAUGE_NANOSECONDS = 10**9  # a gauge exports only its last value, so setting it more often than this buys nothing


class TracingCallback(MonitorCallback):
    """Emits a `run` span that holds `epoch` spans, which hold `step`, `evaluation` and `save` spans.

    Only every `step_every`-th step gets a span, and none if it is 0. A log's numbers go on the span of its step or
    its evaluation, or on a `log` span where there is none. The providers default to the application's.
    """

    def __init__(
        self,
        project: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, object] | Iterable[str] | None = None,
        *,
        step_every: int = 1,
        tracer_provider: "TracerProvider | None" = None,
        meter_provider: "MeterProvider | None" = None,
    ) -> None:
        require_extra("opentelemetry.trace", "tracing", "TracingCallback")
        from opentelemetry import metrics, trace

        if not isinstance(step_every, int) or step_every < 0:
            raise ValueError(f"step_every={step_every!r} is not a whole number of steps. 0 turns step spans off.")
        self.project, self.run_name, self.step_every = project, run_name, step_every
        self.tags = dict(tags) if isinstance(tags, Mapping) else [tags] if isinstance(tags, str) else list(tags or ())
        self._api = trace
        self._tracer = trace.get_tracer("axo_core", tracer_provider=tracer_provider)
        self._metrics = metrics.get_meter("axo_core", meter_provider=meter_provider)
        self._gauges: dict[str, _Gauge] = {}
        self._readings: dict[str, float] = {}  # not yet on their gauges
        self._gauges_due = 0
        self._identity: dict[str, _Attribute] = {}
        self._ended_step: tuple[Span, int] | None = None  # held back, with its end, in case its log follows
        self._open: dict[str, Span] = {}  # by name, outermost first
        # No event announces an evaluation, a save or a step's data loading: each starts where the last thing ended.
        self._idle_since = 0
        self._epoch = self._step = 0

    def begin(self, args: TrainingArguments, state: TrainerState, meter: Meter, model: nn.Module | None) -> None:
        settings = self._settings = Settings(args, model, {**self.settings, "tags": self.tags or None})
        defaults = {field.name: field.default for field in dataclasses.fields(args)}
        project = self.project or (args.project if args.project != defaults["project"] else "axo")
        self._identity = {
            "project": settings.scrub(project),
            "run_name": settings.scrub(self.run_name or settings.name),
            "run_id": meter.run_id,
        }
        parameters = {key: _attribute(value) for key, value in settings.values.items() if value is not None}
        parameters = {key: value for key, value in parameters.items() if key not in self._identity}
        # There are more parameters than a span can hold, so it takes the telling ones and its events take them all.
        telling = sorted(parameters, key=lambda key: _rank(key, parameters[key], defaults))[:_MOST_ATTRIBUTES]
        self._open.clear()
        self._idle_since = time_ns()
        run = self._start("run", {key: parameters[key] for key in telling} | self._identity)
        entries = list(parameters.items())
        for start in range(0, len(entries), _MOST_ATTRIBUTES):
            run.add_event("parameters", dict(entries[start : start + _MOST_ATTRIBUTES]))
        self._step = state.global_step

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if "run" in self._open:
            # Not at `on_epoch_end`: the epoch's evaluation and save come after that.
            first = "epoch" not in self._open
            self._finish("epoch")
            self._epoch = int(state.epoch or 0) if first else self._epoch + 1
            self._start("epoch", {"epoch": self._epoch})

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_step_begin(args, state, control, **kwargs)
        self._release_step()
        step = state.global_step + 1
        if "run" in self._open and "step" not in self._open and self.step_every and step % self.step_every == 0:
            self._start("step", {"step": step})

    def step(self, state: TrainerState, meter: Meter) -> None:
        self._step, self._idle_since = state.global_step, time_ns()
        if "step" in self._open:
            self._ended_step = self._open.pop("step"), self._idle_since

    def record(self, args: TrainingArguments, state: TrainerState, logs: Logs) -> None:
        numbers = {_renamed(key): n if abs(n) < 2**63 else float(n) for key, n in numbers_in(logs).items()}
        numbers["step"] = state.global_step
        training = is_training(logs)
        if training and self._ended_step is not None:
            self._ended_step[0].set_attributes(numbers)
            self._release_step()
        elif "evaluation" in self._open:
            self._open["evaluation"].set_attributes(numbers)
        else:
            self._tracer.start_span("log", self._context(), attributes=numbers).end()
        self._idle_since = time_ns()
        self._readings |= numbers
        if not training or self._idle_since >= self._gauges_due:
            self._set_gauges()

    def _set_gauges(self) -> None:
        for key, value in self._readings.items():
            if key not in self._gauges:
                self._gauges[key] = self._metrics.create_gauge(_instrument_name(key))
            self._gauges[key].set(value, self._identity)
        self._readings, self._gauges_due = {}, time_ns() + _GAUGE_NANOSECONDS

    def _release_step(self) -> None:
        if self._ended_step is not None:
            (span, end), self._ended_step = self._ended_step, None
            span.end(end)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.is_world_process_zero and "evaluation" not in self._open:
            if self.meter is None:
                self._idle_since = time_ns()
            self._start("evaluation", {"step": state.global_step} | self._identity)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_evaluate(args, state, control, **kwargs)
        self._finish("evaluation")

    def on_predict(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: Logs, **kwargs: object
    ) -> None:
        super().on_predict(args, state, control, metrics, **kwargs)
        if state.is_world_process_zero:
            self.record(args, state, metrics)  # `predict()` logs nothing itself
        self._finish("evaluation")

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        super().on_save(args, state, control, **kwargs)
        if "run" in self._open:
            self._start("save", {"step": state.global_step})
            self._finish("save")

    def end(self, error: BaseException | None) -> None:
        self._release_step()
        self._set_gauges()
        self._open["run"].set_attributes({"status": status_after(error), "step": self._step})
        self._finish_all(error, self._settings.scrub)

    def failed_outside_training(self, args: TrainingArguments, error: BaseException) -> None:
        if self._open:
            self._finish_all(error, Settings(args).scrub)

    def _finish_all(self, error: BaseException | None, scrub: Callable[[object], str]) -> None:
        for name, span in reversed(list(self._open.items())):
            if error is not None:
                # Not `record_exception`: a message or a traceback can quote a secret.
                kind, message = type(error).__name__, scrub(error)
                stack = scrub("".join(traceback.format_exception(error)))
                details = {"exception.type": kind, "exception.message": message, "exception.stacktrace": stack}
                span.add_event("exception", details)
                span.set_status(self._api.StatusCode.ERROR, f"{kind}: {message}".removesuffix(": "))
            self._finish(name)

    def _context(self) -> "Context | None":
        """The innermost open span; with none, whatever span the application is in."""
        return self._api.set_span_in_context(next(reversed(self._open.values()))) if self._open else None

    def _start(self, name: str, attributes: Mapping[str, _Attribute]) -> "Span":
        span = self._tracer.start_span(name, self._context(), attributes=attributes, start_time=self._idle_since)
        self._open[name] = span
        return span

    def _finish(self, name: str) -> None:
        self._idle_since = time_ns()
        if name in self._open:
            self._open.pop(name).end(self._idle_since)


@lru_cache(maxsize=1024)
def _renamed(key: str) -> str:
    return re.sub(r"^(eval|test|train)_", r"\1/", key)


def _rank(key: str, value: object, defaults: Mapping[str, object]) -> int:
    """How telling a parameter is, from 0: tags and data, changed arguments, the model's own, defaults, the rest."""
    if key in defaults:
        return 3 if value == defaults[key] else 1
    if key.startswith(("model/", "peft/")):
        return 2 if value and key.count("/") == 1 else 4
    return 0 if key.split("/")[0] in ("tags", "dataset") else 4


def _attribute(value: object) -> _Attribute:
    """Backends take scalars and lists of text. Anything else goes as JSON."""
    if isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    return value if isinstance(value, list) and all(isinstance(item, str) for item in value) else json.dumps(value)


def _instrument_name(key: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_./-]+", "_", key).strip("_")[:250].lower()
    return name if name[:1].isalpha() else f"axo_{name}"
