"""Runs the user's functions, plain or async, so that the caller can stop waiting for one."""

import asyncio
import inspect
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import cache
from queue import SimpleQueue

_Job = tuple[Callable[[], object], Future[object]]


def event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, since clients bind to theirs. It has its own thread, as a notebook's is taken."""
    return _loop_of(os.getpid())


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="axo-async", daemon=True).start()
    return loop


class Worker:
    """Calls functions one after another, in a thread of its own or else at once. Their awaitables run side by side.

    An executor's thread would keep the process alive for as long as a function hangs.
    """

    def __init__(self, has_thread: bool) -> None:
        self._jobs: SimpleQueue[_Job | None] | None = None
        if has_thread:
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=(self._jobs,), name="axo-tools", daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)

    def submit(self, function: Callable[[], object]) -> Future[object]:
        """Cancelling the result cancels an awaitable, or a call that has not begun."""
        outcome: Future[object] = Future()
        if self._jobs is None:
            _run(function, outcome)
        else:
            self._jobs.put((function, outcome))
        return outcome


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    for job in iter(jobs.get, None):
        _run(*job)


def _run(function: Callable[[], object], outcome: Future[object]) -> None:
    if outcome.cancelled():
        return
    with _failing_into(outcome):
        result = function()
        if inspect.isawaitable(result):
            task = asyncio.run_coroutine_threadsafe(_finish(result, outcome), event_loop())
            outcome.add_done_callback(lambda _: outcome.cancelled() and task.cancel())
        else:
            outcome.set_result(result)


async def _finish(result: Awaitable[object], outcome: Future[object]) -> None:
    with _failing_into(outcome):
        outcome.set_result(await result)


@contextmanager
def _failing_into(outcome: Future[object]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        with suppress(InvalidStateError):  # it has been cancelled
            outcome.set_exception(error)
