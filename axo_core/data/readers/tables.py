"""Reads CSV and TSV as spreadsheets save them. Every cell stays the text that was typed.

The csv module parses the rows. The delimiter is the one that gives known column names: csv.Sniffer and clevercsv guess
from the cells, and take the commas or quotes of long texts for the dialect.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from axo_core.data.columns import Columns, plain_name
from axo_core.data.readers.text import MAX_RECORD_CHARACTERS, TOO_LARGE
from axo_core.data.summary import Summary

_HEADER_WITHIN = 50
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?")


class Cell(str):
    """A table's cell. The file gives it no type, so a kept column is numeric only if all its cells are."""

    def is_number(self) -> bool:
        return _NUMBER.fullmatch(self) is not None


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # "a, b": the space belongs to the delimiter
    known: int


def find_header(file: TextIO, name: str, columns: Columns, prefer_tabs: bool) -> Header:
    """The line and delimiter that give known column names; failing that, the first line with the most cells.

    A header of one column shows no delimiter. It is then a comma, or with `prefer_tabs` a tab.
    """
    candidates = []
    for number, line in enumerate(islice(_lines(file, name), _HEADER_WITHIN), 1):
        for delimiter in "\t,;|" if prefer_tabs else ",\t;|":
            names = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            if any(cell.strip() for cell in names):
                spaced = line.count(delimiter + " ") == len(names) - 1 > 0
                candidates.append(Header(number, names, delimiter, spaced, columns.known(names)))
    file.seek(0)
    usable = [
        header for header in candidates if header.known and columns.has_shape(tuple(map(str.strip, header.names)))
    ]
    if usable:
        return min(usable, key=lambda header: (header.line, -len(header.names)))
    blank = Header(0, [], ",", False, 0)
    return max(candidates, key=lambda header: (header.known, -header.line, len(header.names)), default=blank)


def table_records(file: TextIO, name: str, header: Header, summary: Summary) -> Iterator[tuple[int, dict[str, Cell]]]:
    """Each row under the header, with the line that it starts on."""
    names = [cell.strip() or f"column {i}" for i, cell in enumerate(header.names, 1)]
    if len(set(names)) < len(names):
        twice = next(cell for cell in names if names.count(cell) > 1)
        raise ValueError(f"{name}, line {header.line}: two columns are named {twice!r}. Rename one.")
    width = max((i for i, cell in enumerate(header.names, 1) if cell.strip()), default=0)
    if header.line > 1:
        if width > 1 and _follows_data(file, name, header, width):
            raise ValueError(
                f"{name}, line {header.line}: this looks like the header, but the lines above it look like data. "
                "Remove them, or name the columns of line 1 with the columns option."
            )
        summary.remark(f"{name}: the header is on line {header.line}, and the lines above it were skipped")
    # The csv module has one limit for the whole process, and its default is smaller than a long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    quoted = header.delimiter != "\t" or _quotes_are_syntax(file, name, header)
    heading = [plain_name(cell) for cell in header.names]
    for line, cells in _rows(file, name, header, quoted):
        if not any(cell.strip(" \t\n\xa0\x1a") for cell in cells):
            continue
        if width > 1 and len(cells[0]) < 100 and plain_name(cells[0]) == heading[0]:  # noqa: SIM102
            if [plain_name(cell) for cell in cells] == heading:
                summary.remark(f"{name}: lines that repeat the header were skipped")
                continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{name}, line {line}: the header on line {header.line} names {width} columns, but this row has "
                f"{len(cells)}. Put double quotes around a cell that holds {header.delimiter!r} or a line break, "
                "and remove lines that are not data."
            )
        yield line, dict(zip(names[:width], map(Cell, cells), strict=False))


def _follows_data(file: TextIO, name: str, header: Header, width: int) -> bool:
    """Whether the header may be a row of data, one of whose cells happens to be a word such as "text"."""
    lines = islice(_lines(file, name), header.line - 1)
    above = [next(csv.reader([line[:65536]], delimiter=header.delimiter), []) for line in lines]
    filled = [sum(bool(cell.strip()) for cell in cells) if len(cells) == width else 0 for cells in above]
    has_other_names = header.known < sum(bool(cell.strip()) for cell in header.names)
    return (has_other_names and filled[-1] > 1) or (len(filled) > 1 and min(filled) == width)


def _quotes_are_syntax(file: TextIO, name: str, header: Header) -> bool:
    """Spreadsheets quote a TSV's cells; scripts that join with tabs do not, and then a quote is just text."""
    try:
        rows = _rows(file, name, header, quoted=True)
        spanning = [line for line, cells in rows if any("\n" in cell for cell in cells)]
    except ValueError:
        file.seek(0)
        # A doubled quote at the edge of a cell is a spreadsheet's work, so that file is broken rather than unquoted.
        return any(re.search(r'(^|\t)"[^\t]*""', line) for line in _lines(file, name))
    file.seek(0)
    lines = filter(str.strip, islice(_lines(file, name), header.line, None))
    if spanning and len(header.names) > 1 and all(line.count("\t") == len(header.names) - 1 for line in lines):
        raise ValueError(
            f"{name}, line {spanning[0]}: a quote here either opens a cell of several lines, or is text and each "
            "line is a row. Save the data as CSV or JSON Lines."
        )
    return True


def _rows(file: TextIO, name: str, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    reader = csv.reader(
        islice(_lines(file, name), header.line, None),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        cause = f'a quoted cell is not closed properly ({error}). Write a quote inside a cell as "".'
        raise ValueError(f"{name}, line {line}: {TOO_LARGE if 'field limit' in str(error) else cause}") from None


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{name}, line {number}: {TOO_LARGE}")
        yield line
