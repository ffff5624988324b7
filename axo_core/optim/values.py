"""Reads numbers from options."""

import math
from typing import Any


def number(name: str, value: Any, *, positive: bool = False, at_most: float = math.inf) -> float | None:
    """`value` as a finite float, from 0 up; None stays None. Text counts, since YAML reads `1e-4` as text."""
    if value is None:
        return None
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        result = math.nan
    if not (math.isfinite(result) and 0 <= result <= at_most) or (positive and result == 0):
        lower = "above 0" if positive else "of at least 0"
        upper = f" and at most {at_most:g}" if math.isfinite(at_most) else ""
        raise ValueError(f"{name} must be a number {lower}{upper}, not {value!r}.")
    return result
