"""Records a run in the run store, from a thread of its own so that training never waits for the file."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import nn
from transformers import TrainerState, TrainingArguments

from axo_core.monitoring.callback import MonitorCallback, status_after
from axo_core.monitoring.logs import Logs
from axo_core.monitoring.meter import Meter
from axo_core.monitoring.settings import Settings
from axo_core.monitoring.store import (
    HEARTBEAT_SECONDS,
    RunStore,
    StoreError,
    StoreLockedError,
    default_store_path,
    open_store,
)
from axo_core.monitoring.text import WarnOnce, numbers_in

FLUSH_SECONDS = 1.0
PATIENCE_SECONDS = 3.0  # how long a lock is waited for without a warning, and the most that a run's end waits


class RunStoreCallback(MonitorCallback):
    """Keeps a run's settings, status and metrics in the SQLite file at `path`, by default the user's own.

    `settings` are recorded beside the arguments. `run_id` is the latest run's id.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, settings: Mapping[str, object] | None = None
    ) -> None:
        self.path = Path(os.path.expanduser(path or default_store_path())).absolute()
        self.settings = dict(settings or {})
        self.run_id: str | None = None
        self._warn = WarnOnce()

    def begin(self, args: TrainingArguments, state: TrainerState, meter: Meter, model: nn.Module | None) -> None:
        settings = self._settings = Settings(args, model, self.settings)
        run_id = self.run_id = meter.run_id
        step, last_step = state.global_step, meter.last_step
        folder = settings.scrub(Path(args.output_dir or ".").resolve())
        # A checkpoint's history makes up for what a kill kept from the store, and gives a branch its beginning.
        history = [(int(logs["step"]), _metrics(logs)) for logs in state.log_history if "step" in logs]
        self._progress: tuple[int, str, str | None] = (step, "running", None)  # the step, the status and the error
        self._writer = _Writer(self.path, self._warn, lambda store: store.update(run_id, *self._progress))
        self._writer.changes += (
            lambda store: store.begin(run_id, settings.name, folder, step, last_step, settings.values),
            lambda store: store.add(run_id, history),
        )
        self._writer.start()

    def step(self, state: TrainerState, meter: Meter) -> None:
        self._progress = (state.global_step, "running", None)

    def record(self, args: TrainingArguments, state: TrainerState, logs: Logs) -> None:
        run_id, entry = self.run_id, [(state.global_step, _metrics(logs))]
        if run_id is None:
            return
        if self.meter is not None:
            self._writer.changes.append(lambda store: store.add(run_id, entry))
        else:  # `evaluate()` after the run, perhaps of the best checkpoint: it must not overwrite the last step's
            writer = _Writer(self.path, self._warn, lambda store: store.add(run_id, entry, replace=False))
            writer.start()
            writer.finish()

    def end(self, error: BaseException | None) -> None:
        reason = None if error is None else self._settings.scrub(f"{type(error).__name__}: {error}".removesuffix(": "))
        self._progress = (self._progress[0], status_after(error), reason)
        self._writer.finish()


def _metrics(logs: Mapping[str, object]) -> dict[str, float]:
    return {key: value for key, value in numbers_in(logs).items() if key != "step"}


class _Writer(threading.Thread):
    """Applies the queued changes in order, each batch in one transaction that ends with `conclude`.

    What a lock or a fault holds up stays queued, and is written if the store comes back while the process lives.
    """

    def __init__(self, path: Path, warn: WarnOnce, conclude: Callable[[RunStore], None]) -> None:
        super().__init__(name="axo-run-store", daemon=True)
        self._path, self._warn, self._conclude = path, warn, conclude
        self.changes: deque[Callable[[RunStore], None]] = deque()
        self._finishing = threading.Event()

    def finish(self) -> None:
        self._finishing.set()
        self.join(PATIENCE_SECONDS)
        if self.is_alive():
            self._warn(f"The run store {self._path} is locked or slow. The run's end is written if it frees in time.")

    def run(self) -> None:
        written = -float("inf")
        while True:
            last = self._finishing.is_set()
            if last or self.changes or time.monotonic() - written > HEARTBEAT_SECONDS:
                try:
                    self._flush()
                    written = time.monotonic()
                except StoreLockedError as error:
                    self._warn(f"{error} Training goes on, and the store catches up when it is free.")
                    time.sleep(FLUSH_SECONDS)
                    continue
                except StoreError as error:
                    self._warn(f"{error} Training goes on without it.")
            if last:
                return
            self._finishing.wait(FLUSH_SECONDS)

    def _flush(self) -> None:
        with open_store(self._path, write=True, timeout=PATIENCE_SECONDS) as store:
            changes = self.changes.copy()
            for change in changes:
                change(store)
            self._conclude(store)
        for _ in changes:
            self.changes.popleft()
