"""Reads JSON records one at a time, whatever the layout: an array, one a line, or several of either in a row.

The json module parses each record. ijson would give no line numbers, and would lose how a number is spelled.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Self, TextIO

from axo_core.data.readers.text import MAX_RECORD_CHARACTERS, TOO_LARGE

MAX_DEPTH = 64
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels."
_BLOCK = 1 << 18
# Files joined with `cat` keep their byte-order marks, and old Windows tools end a file with Ctrl-Z.
_SEPARATORS = re.compile(r"[\s,\ufeff\x1a\x1e]*")


class TypedNumber(float):
    """A number that remembers its spelling, so that the answer 1.50 is not trained as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """The json module would let a repeated key replace the first."""
    result = dict(pairs)
    for key, value in pairs if len(result) < len(pairs) else ():
        if result[key] != value:
            raise ValueError(f"the key {key!r} is given twice, with different values. Keep one.")
    return result


_DECODER = json.JSONDecoder(parse_float=TypedNumber, object_pairs_hook=_object)


def check_limits(record: object) -> None:
    """Refuse a record that is too large or too deeply nested."""
    size, level = 0, [record]
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, list | tuple):
                size += len(value)
                if value and type(value[0]) is not int:  # token ids are checked where they are read
                    below += value
            elif isinstance(value, Mapping):
                size += len(value)
                below += value.values()
            if size > MAX_RECORD_CHARACTERS:
                raise ValueError(TOO_LARGE)
        if not below:
            return
        level = below
    raise ValueError(TOO_DEEP)


def parse_json(text: str) -> object:
    """JSON held in a string, under the same rules and limits as a file's."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_limits(value)
    return value


def json_records(file: TextIO, name: str) -> Iterator[tuple[int, object]]:
    """Each record with the line that it starts on. Memory is bounded by the largest record."""
    buffer, at, ended = "", 0, False
    line, array_line = 1, 0  # where the array that is open began, if one is
    while True:
        gap = _SEPARATORS.match(buffer, at)
        assert gap is not None
        line += gap.group().count("\n")
        at = gap.end()
        if at < len(buffer) and buffer[at] == ("]" if array_line else "["):
            array_line, at = 0 if array_line else line, at + 1
            continue
        try:
            record, end = _DECODER.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            unfinished = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if unfinished and not ended:
                if len(buffer) - at > MAX_RECORD_CHARACTERS:
                    raise ValueError(f"{name}, line {line}: {TOO_LARGE}") from None
                more = file.read(max(_BLOCK, len(buffer) - at))
                buffer, at, ended = buffer[at:] + more, 0, not more
                continue
            if at < len(buffer):
                raise ValueError(_syntax_message(error, name, line, at)) from None
            if array_line:
                raise ValueError(
                    f"{name}, line {line}: the array opened on line {array_line} is never closed. "
                    "The file may have been cut short."
                ) from None
            return
        except RecursionError:
            raise ValueError(f"{name}, line {line}: {TOO_DEEP}") from None
        except ValueError as error:
            raise ValueError(f"{name}, line {line}: {error}") from None
        yield line, record
        line += buffer.count("\n", at, end)
        at = end


def _syntax_message(error: json.JSONDecodeError, name: str, line: int, start: int) -> str:
    text, at = error.doc, error.pos
    found = text[at : at + 30].partition("\n")[0]
    closes_after_comma = found.startswith(("}", "]")) and text[start:at].rstrip().endswith(",")
    causes = (
        (
            error.msg.startswith("Unterminated") or not text[at:].strip(),
            "The file ends inside this record: it may have been cut short.",
        ),
        (
            error.msg.startswith("Invalid control"),
            "A string is not closed, or holds a raw line break or tab: write those as \\n and \\t.",
        ),
        (error.msg.startswith("Invalid \\"), "Write a backslash as \\\\."),
        (found.startswith(("'", "“", "”", "‘")), 'JSON needs straight double quotes (").'),
        (found.startswith("```"), "Remove the Markdown fence around the data."),
        (found.startswith(("//", "/*", "#")), "JSON has no comments: remove this one."),
        ("trailing comma" in error.msg or closes_after_comma, "Remove the comma before the closing bracket."),
    )
    cause = next((advice for applies, advice in causes if applies), "Look for a missing comma, quote or bracket.")
    here = line + text.count("\n", start, at)
    begun = f" in the record that starts on line {line}" if here != line else ""
    return f"{name}, line {here}: not valid JSON{begun} ({error.msg.removesuffix(' at')}, at {found!r}). {cause}"
