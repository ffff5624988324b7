"""Passes a run's progress on to the live panel, or to a display and a tracker of the user's."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import nn
from transformers import TrainerState, TrainingArguments

from axo_core.monitoring.callback import MonitorCallback
from axo_core.monitoring.logs import Logs, evaluation_losses, is_training
from axo_core.monitoring.meter import GIB, Meter, total_bytes
from axo_core.monitoring.panel import PanelDisplay
from axo_core.monitoring.settings import Settings
from axo_core.monitoring.text import WarnOnce, numbers_in

# What has a place of its own in the panel, or none. Every other number of a training log is listed below those.
_PLACED = frozenset(
    {"loss", "learning_rate", "grad_norm", "epoch", "step", "avg_tgs", "packing_efficiency", "memory(GiB)"}
    | {"train_speed(s/it)", "num_consume_token", "num_input_tokens_seen", "train_runtime", "train_tokens_per_second"}
    | {"reward"}
)
_FIRST = ("reward_std", "frac_reward_zero_std", "completions/mean_length", "completions/clipped_ratio", "entropy", "kl")


class Display(Protocol):
    def start(self, total_steps: int, /) -> object: ...
    def update(self, *args: Any, **values: Any) -> object: ...
    def stop(self) -> object: ...


class Tracker(Protocol):
    def log_metrics(self, run_id: str, /, *args: Any, **values: Any) -> object: ...


class LivePanelCallback(MonitorCallback):
    """Shows the run in a panel at the foot of the terminal, or on any other `display`.

    At each training log, `display.update(...)` and `tracker.log_metrics(run_id, ...)` get the keywords `step`, `epoch`,
    `loss`, `lr`, `grad_norm`, `speed` (tokens a second a device) and `gpu_mem` (text, like `3.1/79.2 GiB`). What was
    not measured is None. `run_id` defaults to the id that the run store uses.
    """

    def __init__(
        self, display: Display | None = None, tracker: Tracker | None = None, run_id: str | None = None
    ) -> None:
        self.display, self.tracker, self.run_id = display, tracker, run_id
        self._panel: PanelDisplay | None = None
        self._warn = WarnOnce()

    def begin(self, args: TrainingArguments, state: TrainerState, meter: Meter, model: nn.Module | None) -> None:
        self._total_memory = total_bytes(args.device) / GIB
        self._eval_losses: dict[str, float] = {}
        if self.display is not None:
            self._shown, self._panel = self.display, None
        else:
            self._shown = self._panel = PanelDisplay(Settings(args).name, shared=args.world_size > 1)
            self._panel.show(step=state.global_step, epoch=state.epoch)
            for logs in state.log_history:  # a resumed run keeps its trend and its latest evaluation
                self._show_details(self._panel, logs)
                if is_training(logs):
                    self._panel.update(loss=logs["loss"])
        self._guarded(self._shown.start, meter.last_step)

    def step(self, state: TrainerState, meter: Meter) -> None:
        if self._panel is not None:
            step, total = state.global_step, meter.last_step
            self._panel.show(step=step, total_steps=total, epoch=state.epoch, remaining=meter.remaining)

    def record(self, args: TrainingArguments, state: TrainerState, logs: Logs) -> None:
        if self.meter is None:
            return
        if self._panel is not None:
            self._show_details(self._panel, logs)
        if not is_training(logs):
            return
        used = logs.get("memory(GiB)")
        values = {
            "step": state.global_step,
            "epoch": state.epoch,
            "loss": logs["loss"],
            "lr": logs["learning_rate"],
            "grad_norm": logs.get("grad_norm"),
            "speed": logs.get("avg_tgs"),
            "gpu_mem": None if used is None else f"{used:.1f}/{self._total_memory:.1f} GiB",
        }
        self._guarded(self._shown.update, **values)
        if self.tracker is not None:
            self._guarded(self.tracker.log_metrics, self.run_id or self.meter.run_id, **values)

    def end(self, error: BaseException | None) -> None:
        self._guarded(self._shown.stop)

    def _show_details(self, panel: PanelDisplay, logs: Logs) -> None:
        if is_training(logs):
            metrics = numbers_in({key: value for key, value in logs.items() if key not in _PLACED})
            metrics = {key: metrics[key] for key in _FIRST if key in metrics} | metrics
            panel.show(packing_efficiency=logs.get("packing_efficiency"), metrics=metrics, reward=logs.get("reward"))
        else:
            self._eval_losses = self._eval_losses | evaluation_losses(numbers_in(logs))
            panel.show(eval_losses=self._eval_losses, eval_reward=logs.get("eval_reward"))

    def _guarded(self, call: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        try:
            call(*args, **kwargs)
        except Exception as error:  # on the main rank alone, it would leave the others waiting
            self._warn(f"{getattr(call, '__qualname__', call)} raised {error!r}. Training goes on.")


def show_completion(callbacks: Iterable[object], text: str) -> None:
    """Put a completion that the model has just sampled into the panel, if one of the callbacks has one up."""
    for callback in callbacks:
        if isinstance(callback, LivePanelCallback) and callback._panel is not None:
            callback._panel.show(completion=text)
