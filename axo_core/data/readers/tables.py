"""Reads CSV and TSV as spreadsheets save them. Every cell stays the text that was typed.

The csv module parses the rows. The delimiter is the one that gives known column names: csv.Sniffer and clevercsv guess
from the cells, and take the commas or quotes of long texts for the dialect.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from axo_core.data.columns import Columns, plain_name
from axo_core.data.readers.text import MAX_RECORD_CHARACTERS, TOO_LARGE
from axo_core.data.readers.totals import without_totals
from axo_core.data.summary import Summary

HEADER_WITHIN = 50
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?")


class Cell(str):
    """A table's cell. The file gives it no type, so a kept column is numeric only if all its cells are."""


class FailedCell(Cell):
    """A workbook's cell that has no value: an error such as #NAME?, or a formula that was never computed."""


def is_numeric_cell(value: object) -> bool:
    return isinstance(value, Cell) and _NUMBER.fullmatch(value) is not None


@dataclass(frozen=True)
class Header:
    """The line that names a table's columns, split by one delimiter."""

    line: int
    names: list[str]
    known: int  # how many of the names mean something
    delimiter: str = ","
    spaced: bool = False  # "a, b": the space belongs to the delimiter

    def is_usable(self, columns: Columns) -> bool:
        return self.known > 0 and columns.has_shape(tuple(map(str.strip, self.names)))


def find_header(file: TextIO, name: str, columns: Columns, prefer_tabs: bool) -> Header:
    """The line and delimiter that give known column names; failing that, the first line with the most cells.

    A header of one column shows no delimiter. It is then a comma, or with `prefer_tabs` a tab.
    """
    candidates = []
    for number, line in enumerate(islice(_lines(file, name), HEADER_WITHIN), 1):
        for delimiter in "\t,;|" if prefer_tabs else ",\t;|":
            names = _cells(line, delimiter)
            if any(cell.strip() for cell in names):
                spaced = line.count(delimiter + " ") == len(names) - 1 > 0
                candidates.append(Header(number, names, columns.known(names), delimiter, spaced))
    return best_header(candidates, columns)


def best_header(candidates: list[Header], columns: Columns) -> Header:
    usable = [header for header in candidates if header.is_usable(columns)]
    if usable:
        return min(usable, key=lambda header: (header.line, -len(header.names)))
    return max(candidates, key=lambda header: (header.known, -header.line, len(header.names)), default=Header(0, [], 0))


def table_records(file: TextIO, name: str, header: Header, summary: Summary) -> Iterator[tuple[int, dict[str, Cell]]]:
    """Each row under the header, with the line that it starts on."""
    names = [cell.strip() or f"column {i}" for i, cell in enumerate(header.names, 1)]
    width = max((i for i, cell in enumerate(header.names, 1) if cell.strip()), default=0)
    above = _cells(next(islice(_lines(file, name), header.line - 2, None)), header.delimiter) if header.line > 1 else []
    # The csv module has one limit for the whole process, and its default is smaller than a long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    for line, cells in data_rows(_rows(file, name, header), header, above, name, "line", summary):
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{name}, line {line}: the header on line {header.line} names {width} columns, but this row has "
                f"{len(cells)}. Put double quotes around a cell that holds {header.delimiter!r} or a line break, "
                "and remove lines that are not data."
            )
        yield line, dict(zip(names[:width], map(Cell, cells), strict=False))


def data_rows(
    rows: Iterable[tuple[int, list[str]]], header: Header, above: list[str], name: str, unit: str, summary: Summary
) -> Iterator[tuple[int, list[str]]]:
    """Checks the header and the cells just `above` it, and leaves out the `rows` that are not data."""
    names = [cell.strip() for cell in header.names if cell.strip()]
    if len(set(names)) < len(names):
        twice = next(cell for cell in names if names.count(cell) > 1)
        raise ValueError(f"{name}, {unit} {header.line}: two columns are named {twice!r}. Rename one.")
    # A row of data can pass for the header if one of its cells is a word such as "text".
    if sum(bool(cell.strip()) for cell in above) > 1:
        raise ValueError(
            f"{name}, {unit} {header.line}: this looks like the header, but the {unit}s above it look like data. "
            f"Remove them, or name the columns of {unit} 1 with the columns option."
        )
    if header.line > 1:
        summary.remark(f"{name}: the header is on {unit} {header.line}, and the {unit}s above it were skipped")
    return without_totals(_filled_rows(rows, header, name, unit, summary), name, unit, summary)


def _filled_rows(
    rows: Iterable[tuple[int, list[str]]], header: Header, name: str, unit: str, summary: Summary
) -> Iterator[tuple[int, list[str]]]:
    """Without those that are empty or repeat the header."""
    heading = [plain_name(cell) for cell in header.names]
    has_several = sum(map(bool, heading)) > 1
    for line, cells in rows:
        if not any(cell.strip(" \t\n\xa0\x1a") for cell in cells):
            continue
        starts_as_header = has_several and len(cells[0]) < 100 and plain_name(cells[0]) == heading[0]  # a quick test
        if starts_as_header and [plain_name(cell[:1000]) for cell in cells] == heading:
            summary.remark(f"{name}: {unit}s that repeat the header were skipped")
            continue
        yield line, cells


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])


def _rows(file: TextIO, name: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    below_header = islice(_lines(file, name), header.line, None)
    reader = csv.reader(below_header, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            if header.delimiter == "\t" and _could_be_several_rows(cells):
                raise ValueError(
                    f"{name}, line {line}: a quote here either opens a cell of several lines, or is text and each "
                    "line is a row. Save the data as CSV or JSON Lines."
                )
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"a quoted cell is not closed properly ({error}). Put double quotes around a cell that starts with one, "
            'and write a quote inside it as "".'
        )
        raise ValueError(f"{name}, line {line}: {TOO_LARGE if 'field limit' in str(error) else cause}") from None


def _could_be_several_rows(cells: list[str]) -> bool:
    """A script that joins cells with tabs does not quote them, so two stray quotes may enclose whole rows."""
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    return len(cells) > 1 and len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _lines(file: TextIO, name: str) -> Iterator[str]:
    """From the start of the file."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{name}, line {number}: {TOO_LARGE}")
        yield line
