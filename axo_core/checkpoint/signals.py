"""Turns SIGTERM and a first Ctrl-C into a request that the training loop can answer between steps."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType

import torch
from accelerate import PartialState
from accelerate.utils import reduce


class StopRequest:
    """`received` is the first stop signal that came while `listening`, or 0. `answer` tells the user what follows."""

    def __init__(self, answer: str = "finishing this step, then saving") -> None:
        self.answer = answer
        self.received = 0
        self.is_listening = False
        self._ctrl_c_seen = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.received, self._ctrl_c_seen = 0, False
        if threading.current_thread() is not threading.main_thread():  # Python delivers signals nowhere else.
            yield
            return
        self._pid = os.getpid()
        before = {number: signal.signal(number, self._handle) for number in (signal.SIGTERM, signal.SIGINT)}
        self.is_listening = True
        try:
            yield
        finally:
            self.is_listening = False
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def on_any_rank(self) -> bool:
        """Whether any rank has been asked to stop. All ranks must ask together."""
        state = PartialState()
        if state.num_processes == 1:
            return bool(self.received)
        return bool(reduce(torch.tensor(self.received, device=state.device), "sum"))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked child inherits this handler, and must stay possible to terminate.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            if self._ctrl_c_seen:
                raise KeyboardInterrupt
            self._ctrl_c_seen = True
        if not self.received:
            self.received = number
            note = f"\n{signal.Signals(number).name}: {self.answer}."
            note += " Ctrl-C again stops at once.\n" if number == signal.SIGINT else "\n"
            if hasattr(sys.stderr, "write_later"):
                sys.stderr.write_later(note)  # The live panel is up, and would draw over a direct write.
                return
            with suppress(OSError):  # Not through logging or sys.stderr, which the interrupted code may be inside.
                os.write(2, note.encode())


@contextmanager
def holding_signals(answer: str) -> Iterator[None]:
    """Put off SIGTERM and a first Ctrl-C until the block has succeeded. They then have their usual effect."""
    request = StopRequest(answer)
    with request.listening():
        yield
    if request.received:
        signal.raise_signal(request.received)


def shield_workers(loader: object) -> None:
    """Let a loader's workers outlive a signal to the whole job, so that the step in hand still gets its batches."""
    loader = getattr(loader, "base_dataloader", loader)
    options = getattr(getattr(loader, "dataset", None), "loader_options", None)
    if options is not None:
        options["worker_init_fn"] = _ShieldedInit(None)  # a packed stream starts its own readers
    if hasattr(loader, "worker_init_fn") and not isinstance(loader.worker_init_fn, _ShieldedInit):
        loader.worker_init_fn = _ShieldedInit(loader.worker_init_fn)


@dataclass
class _ShieldedInit:
    inner: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if hasattr(signal, "sigwaitinfo"):
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=_end_when_parent_asks, daemon=True).start()
        if self.inner is not None:
            self.inner(worker_id)


def _end_when_parent_asks() -> None:
    # The loader ends a stuck worker with SIGTERM, and Python ends all of them so on exit.
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
