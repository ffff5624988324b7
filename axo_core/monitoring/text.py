"""Numbers and users' text, as they are shown."""

import logging
import math
from collections.abc import Mapping
from numbers import Real

from axo_core.names import printable

logger = logging.getLogger("axo_core.monitoring")


def encodable(text: str) -> str:
    """`text` without the lone surrogates that an undecodable file name leaves, and that UTF-8 refuses."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def duration(seconds: float) -> str:
    """For example `5s`, `2m 0s` or `1d 1h 2m 5s`."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    day, hour = divmod(hours, 24)
    return f"{day}d {hour}h {minute}m {second}s".removeprefix("0d ").removeprefix("0h ").removeprefix("0m ")


def number(value: float | None) -> str:
    """Four significant digits, or all the whole ones. What was not measured is blank."""
    if value is None:
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def as_number(value: object) -> float | None:
    """A Python number for a number, or for a tensor or array of one element; else None."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    if isinstance(value, int):
        return int(value)
    return float(value) if isinstance(value, float | Real) else None


def numbers_in(logs: Mapping[str, object]) -> dict[str, float]:
    """The numeric entries of a log."""
    numbers = {encodable(str(key)): as_number(value) for key, value in logs.items()}
    return {key: value for key, value in numbers.items() if value is not None}


class WarnOnce:
    """Logs the first message that it is given, and no other."""

    def __init__(self) -> None:
        self._first: dict[str, object] = {}

    def __call__(self, message: str) -> None:
        mine = object()
        if self._first.setdefault("caller", mine) is mine:  # atomic, so two threads cannot both be first
            logger.warning("%s", printable(message))
