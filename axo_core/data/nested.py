"""Follows a name such as `answers.text[0]` into a record."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from axo_core.data.arrow import as_python
from axo_core.data.columns import Columns, column_holding, plain_name
from axo_core.data.example import Row
from axo_core.data.summary import Summary, excerpt
from axo_core.data.values import as_structure

_STEP = re.compile(r"[^.\[\]]+")


def with_nested_fields(record: Row, columns: Columns, summary: Summary, where: str) -> Row:
    """`record` with a column for each nested field that the user names. One that a row lacks is empty."""
    found = {}
    for path in columns.paths:
        column = column_holding(path, tuple(record))
        if column is not None:
            value = record[column]
            for step in _STEP.findall(path, len(column)):
                value = _inside(value, step, path)
            if value is None:
                summary.note(f"there is no {path}", where)
            found[path] = value
    return {**record, **found} if found else record


def _inside(value: object, step: str, path: str) -> object:
    value = as_structure(value, f"text that {path} reaches into") if isinstance(value, str) else as_python(value)
    if isinstance(value, Mapping):
        keys = {plain_name(key): key for key in value}
        if step in value or plain_name(step) in keys:
            return value[step if step in value else keys[plain_name(step)]]
        for guess in get_close_matches(step, list(map(str, value)), n=1, cutoff=0.8):
            raise ValueError(
                f"{path!r} names {step!r}, but the keys there are {excerpt(list(value))}. Is it {guess!r}?"
            )
        return None
    if isinstance(value, list | tuple) and re.fullmatch(r"-?\d+", step):
        return value[int(step)] if -len(value) <= int(step) < len(value) else None
    if value is not None:
        way_out = " Number an item, as in answers[0]." if isinstance(value, list | tuple) else ""
        raise ValueError(f"{path!r} names {step!r} inside {excerpt(value)}, which has no such field.{way_out}")
    return None
