"""Reads the tables of an Excel workbook, once it is known not to expand without bound.

openpyxl parses it. python-calamine is faster, but gives no number formats, so `50%` would be trained as 0.5.
"""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

from openpyxl import load_workbook

from axo_core.data.columns import Columns
from axo_core.data.readers.cells import cell_text
from axo_core.data.readers.tables import HEADER_WITHIN, Cell, FailedCell, Header, best_header, data_rows
from axo_core.data.summary import Summary

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
HELD_OUT = {"test", "val", "valid", "validation", "eval", "dev"}
MAX_UNPACKED = 2**28
_CELL_BYTES = 16  # what a row or a cell counts for, beside its text
_Rows = list[tuple[int, list[str]]]  # those that are not empty, with their numbers


class _TooLargeError(ValueError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED >> 20} MiB. Divide it, or save it as CSV."
        )


def workbook_records(path: Path, sheet: str | None, columns: Columns, summary: Summary) -> Iterator[tuple[str, object]]:
    """Each row after its place, as messages give it. Without `sheet`, those of every visible sheet of data."""
    sheets = _read_sheets(path, sheet, summary)
    headers = {title: _header(rows, columns) for title, rows in sheets.items() if rows}
    chosen = [title for title, header in headers.items() if header.is_usable(columns)]
    held_out = [title for title in chosen if HELD_OUT & set(re.split(r"[^a-z]+", title.lower()))]
    if held_out and len(held_out) < len(chosen):
        raise ValueError(f"{path} has the held-out sheet {held_out[0]!r} among {chosen}. Choose one, as {path}@SHEET.")
    # With no known header, the likeliest sheet gets the message that names its columns.
    chosen = chosen or sorted(headers, key=lambda title: (-headers[title].known, -len(sheets[title])))[:1]
    if len(headers) > 1:
        summary.remark(f"{path}: of the sheets {list(headers)}, these were read: {chosen}")
    for title in chosen:
        header, name = headers[title], f"{path}, sheet {title!r}"
        above = next((cells for number, cells in sheets[title] if number == header.line - 1), [])
        below = (row for row in sheets[title] if row[0] > header.line)
        for number, cells in data_rows(below, header, above, name, "row", summary):
            yield f"{name}, row {number}", _record(header.names, cells)


def _record(names: list[str], cells: list[str]) -> dict[str, Cell]:
    """A cell under no name, such as a note beside the table, is a column that the summary reports as unused."""
    record = {}
    for at, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), 1):
        if name.strip() or cell:
            record[name.strip() or f"column {at}"] = cell if isinstance(cell, Cell) else Cell(cell)
    return record


def _header(rows: _Rows, columns: Columns) -> Header:
    return best_header([Header(number, cells, columns.known(cells)) for number, cells in rows[:HEADER_WITHIN]], columns)


def _read_sheets(path: Path, wanted: str | None, summary: Summary) -> dict[str, _Rows]:
    """All of it is read first, so that a workbook past the limit is refused before any of it is tokenised."""
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of what it would leave out if it saved the workbook
            _check_archive(file, path)
            sheets, titles = _Book(file, path, summary).read(wanted)
    except _TooLargeError:
        raise
    except Exception as error:  # those of zipfile, the XML parser and openpyxl share no base class
        raise ValueError(
            f"{path} is not a whole .xlsx workbook ({error}). Save it as CSV or as .xlsx, with no password. If it is "
            "an archive, unpack it."
        ) from None
    if wanted is not None and not sheets:
        raise ValueError(f"{path} has no sheet {wanted!r}. Choose one of {titles}.")
    return sheets


def _check_archive(file: IO[bytes], path: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED:
            raise _TooLargeError(path)
        damaged = archive.testzip()  # which also finds a part that is longer than the archive says
        if damaged:
            raise ValueError(f"{damaged} is damaged")


class _Book:
    def __init__(self, file: IO[bytes], path: Path, summary: Summary) -> None:
        self.file, self.path, self.summary = file, path, summary
        self.size = 0

    def read(self, wanted: str | None) -> tuple[dict[str, _Rows], list[str]]:
        """The rows of the `wanted` sheet or of the visible ones, and the titles of all."""
        with closing(load_workbook(self.file, read_only=True, keep_links=False)) as book:
            titles = [sheet.title for sheet in book.worksheets]
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            named = [sheet for sheet in book.worksheets if sheet.title.lower() == str(wanted).lower()]
            return {sheet.title: self._rows(sheet) for sheet in (visible if wanted is None else named)}, titles

    def _rows(self, sheet: Any) -> _Rows:
        rows, results = [], self._results(sheet.title)
        for number, cells in _numbered(sheet):
            if any(cell.data_type == "f" for cell in cells):
                computed = next(row for at, row in results if at == number)
                texts = [self._text(*both) for both in zip(computed, cells, strict=True)]
            else:
                texts = [self._text(cell, cell) for cell in cells]
            self.size += _CELL_BYTES * (1 + len(cells)) + sum(map(len, texts))
            if self.size > MAX_UNPACKED:  # one stored text can stand in any number of cells
                raise _TooLargeError(self.path)
            while texts and not texts[-1]:
                texts.pop()
            if texts:
                rows.append((number, texts))
        return rows

    def _results(self, title: str) -> Iterator[tuple[int, Any]]:
        """openpyxl gives either the formulas or their results, so a sheet that has some is read a second time."""
        yield from _numbered(load_workbook(self.file, read_only=True, data_only=True, keep_links=False)[title])

    def _text(self, cell: Any, as_written: Any) -> str:
        if cell.data_type == "e":
            return FailedCell(cell.value)
        if cell.value is None:
            is_uncomputed = as_written.data_type == "f" and cell.data_type == "n"
            return FailedCell(getattr(as_written.value, "text", as_written.value)) if is_uncomputed else ""
        if cell.data_type == "d":
            self.summary.remark(f"{self.path} stores dates or times, which are written as in 2026-01-31 09:30")
        return cell_text(cell.value, cell.number_format if cell.data_type == "n" else "")


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs write them wrongly, which would hide rows
    return enumerate(sheet.iter_rows(), 1)
