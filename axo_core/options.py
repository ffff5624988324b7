"""Declares options, and checks their values."""

import json
import math
from dataclasses import field
from inspect import get_annotations
from pathlib import Path
from typing import Any

_LIBRARIES = ("axo_core", "transformers", "trl")


def option(default: Any, text: str, **metadata: Any) -> Any:
    """A dataclass field with its help text."""
    return field(default=default, metadata={"help": text, **metadata})


def declared_by_user(cls: type, name: str) -> bool:
    """Whether a subclass of the user's adds the option `name` to the dataclass `cls`, or declares it anew."""
    own = (base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES)
    return any(name in get_annotations(base) or name in vars(base) for base in own)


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


def as_mapping(config: Any) -> dict[str, Any]:
    """An option that is a mapping, its JSON or a JSON file's name."""
    if isinstance(config, str):
        return json.loads(config if config.lstrip().startswith("{") else Path(config).read_bytes())  # type: ignore[no-any-return]
    return dict(config or {})


def check_numbers(options: Any, name: str, **limits: Any) -> None:
    """Replace the field `name` by its value as a number, which it must have."""
    value = getattr(options, name)
    setattr(options, name, number(name, math.nan if value is None else value, **limits))
