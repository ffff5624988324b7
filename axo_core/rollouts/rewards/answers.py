"""The built-in rewards, which compare a completion with the column `answer`."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from axo_core.data.chat.messages import Message

_FINAL = "####"  # GSM8K's mark between the working and the result
_DECIMAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_SECONDS = 30.0  # for one completion


def exact_match(
    completions: Sequence[str | list[Message]], answer: Sequence[object], **_: object
) -> list[float | None]:
    """1 where the two texts are equal but for the space around them. Of either, what follows a last #### counts."""
    return [
        None if expected is None else float(_is_equal(_final(_text(completion)), expected))
        for completion, expected in zip(completions, answer, strict=True)
    ]


def math(completions: Sequence[str | list[Message]], answer: Sequence[object], **_: object) -> list[float | None]:
    """1 where math-verify finds the completion's result equal to the answer. None where it cannot read the answer."""
    return [
        None if expected is None else _grader.grade(_final(str(expected)), _final(_text(completion)))
        for completion, expected in zip(completions, answer, strict=True)
    ]


def _is_equal(text: str, expected: object) -> bool:
    """A number has lost its spelling: beside a 0.5, a table's 72 is read as 72.0."""
    if isinstance(expected, int | float) and not isinstance(expected, bool):
        return _DECIMAL.fullmatch(text) is not None and Decimal(text) == Decimal(str(expected))
    return text == _final(str(expected))


def _text(completion: str | list[Message]) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"])


def _final(text: str) -> str:
    return text.rpartition(_FINAL)[2].strip()


class _Grader:
    """Keeps math-verify in a process of its own, since a tower of powers can hold sympy where no signal reaches it."""

    _process: subprocess.Popen[str] | None = None

    def grade(self, answer: str, completion: str) -> float | None:
        """A completion that takes too long, or ends the process, is wrong."""
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        process = self._process
        assert process.stdout is not None
        deadline, reply = threading.Timer(_SECONDS, process.kill), ""
        deadline.start()
        try:
            print(json.dumps([answer, completion]), file=process.stdin, flush=True)
            reply = process.stdout.readline()
        finally:
            deadline.cancel()
            if not reply:  # a late one must not be taken for the next completion's
                process.kill()
                process.communicate()
        grade: float | None = json.loads(reply) if reply else 0.0
        return grade

    def _start(self) -> subprocess.Popen[str]:
        """In its own session, it outlives the Ctrl-C after which a run finishes its step. It ends with its input."""
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_grader.py"))]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        assert process.stdout is not None
        if not process.stdout.readline():
            raise ValueError("math-verify did not start. Its own message is above.")
        return process


_grader = _Grader()
