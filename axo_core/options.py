"""Declares options, and checks their values."""

import json
import math
from collections.abc import Collection
from dataclasses import field
from pathlib import Path
from typing import Any

OptionValues = dict[str, Any]  # by name, as a config and flags give them: each has the type that its option declares


def option(default: object, text: str, **metadata: object) -> Any:
    """A dataclass field with its help text."""
    return field(default=default, metadata={"help": text, **metadata})


def number(name: str, value: float | str | None, *, positive: bool = False, at_most: float = math.inf) -> float | None:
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


def as_mapping(config: OptionValues | str | None) -> OptionValues:
    """An option that is a mapping, its JSON or a JSON file's name."""
    if isinstance(config, str):
        is_json = config.lstrip().startswith("{")
        return dict(json.loads(config if is_json else Path(config).read_bytes()))
    return dict(config or {})


def check_choice(options: object, name: str, choices: Collection[str]) -> None:
    value = getattr(options, name)
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def check_numbers(options: object, name: str, *, positive: bool = False, at_most: float = math.inf) -> None:
    """Replace the field `name` by its value as a number, which it must have."""
    value = getattr(options, name)
    setattr(options, name, number(name, math.nan if value is None else value, positive=positive, at_most=at_most))
