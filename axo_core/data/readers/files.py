"""Reads the records of one file, by its format."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from axo_core.data.columns import Columns
from axo_core.data.readers.jsonfile import json_records
from axo_core.data.readers.parquet import parquet_records
from axo_core.data.readers.tables import find_header, table_records
from axo_core.data.readers.text import COMPRESSED_SUFFIXES, MAX_RECORD_CHARACTERS, TOO_LARGE, open_text
from axo_core.data.readers.workbook import WORKBOOK_SUFFIXES, workbook_records
from axo_core.data.summary import Summary

Records = Iterator[tuple[str, object]]  # each record after its place, as messages give it

_TABBED = (".tsv", ".tab")
_JSON, _TABLE, _TEXT = (".json", ".jsonl", ".ndjson"), (".csv", *_TABBED), (".txt", ".text", ".md")
DATA_SUFFIXES = (*_JSON, *_TABLE, *_TEXT, *WORKBOOK_SUFFIXES, ".parquet")
_DOCUMENT_CHARACTERS = 1 << 20


def suffix_of(path: Path) -> str:
    """The suffix that tells the format, under any that tells the compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


def file_records(
    path: Path, columns: Columns, summary: Summary, encoding: str | None = None, sheet: str | None = None
) -> Records:
    """The content decides the format where the name is vague or wrong. `sheet` chooses one of a workbook."""
    suffix, name = suffix_of(path), str(path)
    with path.open("rb") as raw:
        start = raw.read(5)
    if start == b"PAR1\x15" or suffix == ".parquet":
        yield from parquet_records(path)
        return
    if start.startswith(b"PK\x03\x04") or suffix in WORKBOOK_SUFFIXES:
        yield from workbook_records(path, sheet, columns, summary)
        return
    with open_text(path, encoding) as file:
        if file.encoding == "cp1252" and not encoding:
            summary.remark(f"{name} is not UTF-8, and was read as Windows-1252")
        looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', file.read(4096))
        file.seek(0)
        records: Iterator[tuple[int | str, object]]
        if suffix == ".md" and not looks_like_json:
            records = _documents(file, name)
        elif suffix in _JSON or looks_like_json:
            records = _unwrapped(json_records(file, name), columns)
        else:
            header = find_header(file, name, columns, prefer_tabs=suffix in _TABBED)
            # Excel's "Unicode Text" is a table named .txt.
            if suffix in _TABLE or (header.known > 1 and (header.line == 1 or header.delimiter == "\t")):
                records = table_records(file, name, header, summary)
            elif suffix in _TEXT:
                records = _documents(file, name)
            else:
                raise ValueError(f"The format of {name} is not known. Give it one of {', '.join(DATA_SUFFIXES)}.")
        for line, record in records:
            yield f"{name}, line {line}", record


def _unwrapped(records: Iterator[tuple[int, object]], columns: Columns) -> Iterator[tuple[int | str, object]]:
    """Takes the rows out of {"data": [...]}, and out of the {"column": {"0": ...}} that pandas writes by default."""
    for line, record in records:
        rows = _wrapped_rows(record, columns) if isinstance(record, dict) and record else None
        if rows is None:
            yield line, record
        else:
            yield from ((f"{line}, row {index}", row) for index, row in enumerate(rows))


def _wrapped_rows(record: dict[str, Any], columns: Columns) -> list[object] | None:
    values = record.values()
    if all(isinstance(value, dict) and value and all(map(str.isdigit, value)) for value in values):
        labels = dict.fromkeys(label for value in values for label in value)
        return [{key: value.get(label) for key, value in record.items()} for label in labels]
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    is_wrapper = len(lists) == 1 and not columns.known(record) and columns.known(lists[0][0])
    return lists[0] if is_wrapper else None


def _documents(file: TextIO, name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """A text file is one document. A large one is divided at line ends, so that memory stays bounded."""
    file.seek(0)
    line = 1
    for block in iter(lambda: file.read(_DOCUMENT_CHARACTERS), ""):
        text = block + file.readline(MAX_RECORD_CHARACTERS)
        if len(text) > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{name}, line {line + text.count(chr(10))}: {TOO_LARGE}")
        if text.strip():
            yield line, {"text": re.sub(r"\A\s*\n", "", text).rstrip("\x1a").rstrip()}
        line += text.count("\n")
