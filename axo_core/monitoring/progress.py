"""The progress log: bars or plain lines on the screen, and `logging.jsonl` on disk."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from torch import nn
from tqdm import tqdm
from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from axo_core.monitoring import logfile
from axo_core.monitoring.callback import MonitorCallback
from axo_core.monitoring.logs import Logs, is_evaluation, is_summary, is_training
from axo_core.monitoring.meter import Meter
from axo_core.monitoring.text import WarnOnce, as_number, duration, number
from axo_core.names import printable

STYLES = ("bar", "plain", "brief", "none")
_LONGEST_TEXT = 100


class ProgressLogCallback(MonitorCallback):
    """Appends each log to `logging.jsonl` in `output_dir`, and shows it.

    `style` is `bar` (Train and Val bars, with the lines above them), `plain` (a line for each log), `brief` (lines
    for evaluations and the summary only, to go with the panel) or `none` (only the file).
    """

    def __init__(self, style: str = "plain") -> None:
        if style not in STYLES:
            raise ValueError(f"style={style!r} is not one of {', '.join(STYLES)}.")
        self.style = style
        self._train_bar: tqdm | None = None
        self._val_bar: tqdm | None = None
        self._file: BinaryIO | None = None
        self._warn = WarnOnce()

    def begin(self, args: TrainingArguments, state: TrainerState, meter: Meter, model: nn.Module | None) -> None:
        try:
            if state.global_step:
                logfile.resume(_path(args), state.global_step, state.log_history, args.eval_on_start)
            else:
                logfile.start(_path(args))
        except OSError as error:
            self._cannot_write(args, error)
        if self.style == "bar":
            self._train_bar = tqdm(desc="Train", total=meter.last_step, initial=state.global_step, dynamic_ncols=True)

    def step(self, state: TrainerState, meter: Meter) -> None:
        if self._train_bar is not None:
            self._train_bar.total = meter.last_step
            self._train_bar.update(state.global_step - self._train_bar.n)

    def record(self, args: TrainingArguments, state: TrainerState, logs: Logs) -> None:
        self._append(args, logfile.line_for(logs | (self.meter.texts() if self.meter else {}), state.global_step))
        if self.style == "none" or (self.style == "brief" and not (is_evaluation(logs) or is_summary(logs))):
            return
        self._close_val_bar()
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        line = self._line(state, logs).encode(encoding, "backslashreplace").decode(encoding)
        try:
            (tqdm.write if self.style == "bar" else print)(line)
            sys.stdout.flush()
        except OSError as error:  # the terminal or the pipe's reader has gone, which is no reason to lose the run
            self.style = "none"
            self._warn(f"Progress can no longer be shown ({error}). Training goes on.")

    def end(self, error: BaseException | None) -> None:
        self._close_file()
        self._close_val_bar()
        if self._train_bar is not None:
            self._train_bar.close()
            self._train_bar = None

    def failed_outside_training(self, args: TrainingArguments, error: BaseException) -> None:
        self._close_val_bar()

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        alone_on_screen = self.style == "brief" and self.meter is None  # no panel is up outside `train()`
        if not state.is_world_process_zero or not (self.style == "bar" or alone_on_screen):
            return
        if self._val_bar is None:
            loader: Any = kwargs.get("eval_dataloader")
            total = len(loader) if has_length(loader) else None
            self._val_bar = tqdm(desc="Val", total=total, leave=self._train_bar is None, dynamic_ncols=True)
        self._val_bar.update()

    def on_evaluate(self, *args: object, **kwargs: object) -> None:
        super().on_evaluate(*args, **kwargs)
        self._close_val_bar()

    on_predict = on_evaluate

    def _close_val_bar(self) -> None:
        if self._val_bar is not None:
            self._val_bar.close()
            self._val_bar = None

    def _append(self, args: TrainingArguments, line: bytes) -> None:
        try:
            self._file = self._file or logfile.open_to_append(_path(args))
            self._file.write(line)
        except OSError as error:
            self._cannot_write(args, error)
        if self.meter is None:
            self._close_file()

    def _cannot_write(self, args: TrainingArguments, error: OSError) -> None:
        self._close_file()
        self._warn(f"Cannot write {_path(args)} ({error}). Training goes on; checkpoints still hold the logs.")

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()

    def _line(self, state: TrainerState, logs: Logs) -> str:
        kind = "Train" if is_training(logs) else "Val" if is_evaluation(logs) else "End" if is_summary(logs) else "Log"
        parts = [f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {kind:<5}"]
        meter = self.meter
        if meter is None:
            parts.append(f"step {state.global_step}")
        else:
            percent = 100 * state.global_step // max(meter.last_step, 1)
            parts.append(f"{percent:>3}% {state.global_step}/{meter.last_step}")
            elapsed, remaining = meter.elapsed, meter.remaining
            parts.append(duration(elapsed) + ("" if remaining is None else f" of {duration(elapsed + remaining)}"))
        values = [f"{printable(key)}={_shown(value)}" for key, value in logs.items() if key != "total_flos"]
        return " ".join([*parts, "|", *values])


def _path(args: TrainingArguments) -> Path:
    return Path(args.output_dir or ".", logfile.FILE_NAME)


def _shown(value: object) -> str:
    found = as_number(value)
    if found is not None:
        return number(found).replace(",", "")
    text = str(value)
    return printable(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "...")
