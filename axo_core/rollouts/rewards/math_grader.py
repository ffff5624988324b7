"""The process behind the reward `math`. It answers each JSON line [answer, completion] with a line: 1, 0 or null.

It runs as a script, and imports nothing of the package, so that it starts quickly.
"""

import json
import logging
import signal
import sys
from contextlib import redirect_stdout

from math_verify import parse, verify


def grade(answer: str, completion: str) -> float | None:
    is_delimited = any(mark in answer for mark in ("$", "\\boxed", "\\(", "\\["))
    expected = parse(answer if is_delimited else f"${answer}$")
    return float(verify(expected, parse(completion))) if expected else None


def serve() -> None:
    logging.disable(logging.WARNING)  # its warnings quote the completion, control characters and all
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process, and the run ends its step first
    print("ready", flush=True)
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            result = grade(*json.loads(line))
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    serve()
