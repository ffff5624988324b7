"""Holds a template that writes today's date to one day, so that a run's tokens are the same when it is resumed."""

import json
import re
from datetime import date

TODAY = "strftime_now"  # the function that templates call, and the variable that names the day in its place
_CALL = re.compile(rf"""{TODAY}\(\s*(["'])([^"'\\]*)\1\s*\)""")


def with_a_day(variables: dict[str, object], template: str, started_on: str | None) -> dict[str, object]:
    """`variables` with the day that `template` is to write: the one given, the run's first, or today."""
    if TODAY not in template:
        return variables
    day = variables.get(TODAY) or started_on or date.today()
    try:
        return variables | {TODAY: date.fromisoformat(str(day)).isoformat()}
    except ValueError:
        raise ValueError(f"chat_template_kwargs sets {TODAY} to {day!r}. Give a day, such as 2026-01-31.") from None


def on_day(template: str, day: str) -> str:
    """transformers passes no function to a template, so each call is replaced by its result."""
    return _CALL.sub(lambda call: json.dumps(date.fromisoformat(day).strftime(call[2]), ensure_ascii=False), template)
