"""Keeps a frame at the foot of a terminal while other output scrolls above it.

Rich's own `Live` is not used because it hides the cursor, which a killed job then leaves hidden; reads flushed
output as markup; and pulls a redirected standard output back to the screen. This changes no mode of the terminal.
"""

import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console, RenderableType

REDRAW_SECONDS = 0.5
_ERASE_BELOW = "\r\x1b[J"


class Screen:
    """Draws `frame(width)` from a thread of its own, so that a step pays only for setting `stale`.

    Where other processes write to the same terminal (`shared`), the cursor rests at the frame's top. Their lines
    then overwrite the frame, which is untidy, but the next frame cannot erase them.
    """

    def __init__(self, frame: Callable[[int], RenderableType], shared: bool = False) -> None:
        self.stale = True
        self._frame, self._shared = frame, shared
        self._out = sys.stdout
        self._console = Console(file=self._out, highlight=False, markup=False, emoji=False)
        self.is_unicode = not self._console.options.ascii_only
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_drawing, name="axo-panel", daemon=True)
        self._pid = os.getpid()
        self._notes: deque[str] = deque()
        self._text = ""
        self._lines_above: int | None = None  # from the cursor up to the frame's top; None while no frame shows
        self._mid_line = False

    def start(self) -> None:
        if not is_terminal(self._out) or self._console.legacy_windows:
            return  # only the last frame is printed
        self._redraw()
        _swap_streams(lambda stream: _Above(stream, self) if is_terminal(stream) else stream)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        with self._lock:
            _swap_streams(lambda stream: stream.stream if isinstance(stream, _Above) else stream)
            self._shared = False
            with suppress(OSError, ValueError):
                self._redraw()
            self._lines_above = None

    def write(self, stream: TextIO, text: str) -> int:
        """Write `text` where the frame is, and the frame below it."""
        if not text or self._stopping.is_set() or os.getpid() != self._pid:  # a forked child may inherit a held lock
            return stream.write(text)
        with self._lock:
            print(self._erase(), end="", file=self._out, flush=True)
            written = stream.write(text)
            stream.flush()
            self._mid_line = not text.endswith("\n")
            if not self._mid_line:
                self._show()
        return written

    def write_later(self, text: str) -> None:
        """For signal handlers, which may have interrupted a write."""
        self._notes.append(text.strip("\n") + "\n")
        self.stale = True

    def _keep_drawing(self) -> None:
        with suppress(OSError, ValueError):  # the terminal has gone
            while not self._stopping.wait(REDRAW_SECONDS):
                with self._lock:
                    if self.stale and not self._stopping.is_set():
                        self._redraw()

    def _redraw(self) -> None:
        self.stale = False
        with suppress(OSError, ValueError, AttributeError):  # Rich would ask standard input, which may lead elsewhere
            columns, rows = os.get_terminal_size(self._out.fileno())
            self._console.size = columns or 80, rows or 25
        with self._console.capture() as captured:
            self._console.print(self._frame(self._console.width))
        # A frame as tall as the terminal would scroll out of the cursor's reach.
        lines = captured.get().splitlines(keepends=True)
        self._text = "".join(lines if self._stopping.is_set() else lines[: max(self._console.height - 1, 1)])
        self._show()

    def _show(self) -> None:
        lead = self._erase() + "\n" * self._mid_line
        while self._notes:
            lead += self._notes.popleft()
        height = self._text.count("\n")
        rest_at_top = self._shared and height > 0
        self._lines_above, self._mid_line = 0 if rest_at_top else height, False
        text = self._text if self.is_unicode else self._text.encode("ascii", "replace").decode()
        self._out.write(lead + text + (f"\x1b[{height}A" if rest_at_top else ""))
        self._out.flush()

    def _erase(self) -> str:
        above, self._lines_above = self._lines_above, None
        return "" if above is None else (f"\x1b[{above}A" if above else "") + _ERASE_BELOW


class _Above:
    """Stands in for a stream that leads to the terminal."""

    def __init__(self, stream: TextIO, screen: Screen) -> None:
        self.stream, self._screen = stream, screen
        self.write_later = screen.write_later

    def write(self, text: str) -> int:
        return self._screen.write(self.stream, text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)


def is_terminal(stream: TextIO) -> bool:
    try:
        return bool(stream.isatty()) and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


def _swap_streams(swap: Callable[[Any], Any]) -> None:
    """Apply `swap` to the standard streams, and to those that logging handlers took hold of earlier."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    for handler in {handler for logger in loggers for handler in getattr(logger, "handlers", ())}:
        if type(handler) is logging.StreamHandler:
            handler.stream = swap(handler.stream)
    sys.stdout, sys.stderr = swap(sys.stdout), swap(sys.stderr)
