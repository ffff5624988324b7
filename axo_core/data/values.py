"""Reads a record's value as text, or as the list or object that a table's cell spells."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from axo_core.data.layouts import is_list
from axo_core.data.marks import is_missing
from axo_core.data.readers.jsonfile import TypedNumber, parse_json
from axo_core.data.readers.tables import FailedCell
from axo_core.data.summary import excerpt

PRINTED_ARRAY = re.compile(r"\s*\[\{'.*?(\}\s+\{'|': array\()", re.DOTALL)


def as_text(value: object, what: str) -> str:
    """A value as it was typed. A missing one is empty."""
    if isinstance(value, FailedCell):
        raise ValueError(
            f"the {what} is {excerpt(str(value))}, a formula that failed or was never computed. Mend it and save the "
            "workbook in a spreadsheet program. For text that starts with =, + or -, type ' first."
        )
    if isinstance(value, str):
        return str(value)
    if is_missing(value):
        return ""
    if isinstance(value, TypedNumber):
        return value.spelling
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Mapping | bytes) or is_list(value):
        raise ValueError(f"the {what} must be text, but is {excerpt(value)}.")
    return str(value)  # of a ClassIndex, its name


def as_structure(value: object, what: str) -> Any:
    """A list or an object, which a table's cell holds as JSON or, when pandas wrote it, as Python. None if blank."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        if PRINTED_ARRAY.match(value):
            raise ValueError(
                f"the {what} is a numpy array as Python prints it, {excerpt(value)}, which cannot be read back whole. "
                "Dataset.to_csv writes lists so. Save the data with to_json or to_parquet."
            ) from None
        if re.match(r"\s*[\[{]+'", value):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse_json(json.dumps(ast.literal_eval(value.strip())))
        raise ValueError(f"the {what} must be JSON, but is {excerpt(value)} ({error}).") from None
