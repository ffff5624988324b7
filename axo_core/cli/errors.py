"""Turns a user's mistake into one message and an exit status."""

import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from axo_core.import_notices import without_import_notices
from axo_core.names import printable as printable_line
from axo_core.redaction import environment_secrets, without_secrets

_PACKAGE = Path(__file__).parents[1]


def exit_status(command: Callable[[], int | None]) -> int:
    """Run `command`, and return the status that it returns or exits with, which is 0 for None.

    Bad input gives one message and status 2; AXO_TRACEBACK=1 lets the exception through.
    """
    try:
        with without_import_notices():
            return command() or 0
    except SystemExit as stop:
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    except KeyboardInterrupt:
        print("axo: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # `axo ... | head`; without this, Python complains again as it flushes on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, FloatingPointError) as error:  # ImportError: an option's library
        if os.environ.get("AXO_TRACEBACK", "0") not in ("", "0"):
            raise
        message = without_secrets(str(error), environment_secrets())
        print(f"axo: error: {printable(message)}{_origin(error)}", file=sys.stderr)
        return 1 if isinstance(error, FloatingPointError) else 2


def printable(text: str) -> str:
    """`text` with its control characters but line ends spelled out, so that a file cannot drive the terminal."""
    return "\n".join(map(printable_line, text.split("\n")))


def _origin(error: BaseException) -> str:
    """Where an error from other code was raised: it may be a fault in a subclass, not in the input."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if Path(frame.filename).is_relative_to(_PACKAGE):
        return ""
    return f"\n(Raised at {frame.filename}:{frame.lineno}. Set AXO_TRACEBACK=1 for the traceback.)"
