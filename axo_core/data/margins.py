"""The `margin` of a pair or a group, which is kept unasked, and so must have one type whatever each source holds."""

import math

from axo_core.data.example import NewRow
from axo_core.data.layouts import layout_of
from axo_core.data.marks import is_missing
from axo_core.data.summary import Summary


def with_numeric_margin(row: NewRow, summary: Summary, where: str) -> NewRow:
    """A blank one is None. One that is no number is NaN, which only an objective that reads it refuses."""
    if "margin" not in row or not layout_of(row).is_group:
        return row
    given = row["margin"]
    if is_missing(given) or (isinstance(given, str) and not given.strip()):
        return row | {"margin": None}
    margin = as_number(given)
    if math.isnan(margin):
        summary.note("the margin is not a number", where)
    return row | {"margin": margin}


def as_number(value: object) -> float:
    """NaN for anything else."""
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return math.nan
