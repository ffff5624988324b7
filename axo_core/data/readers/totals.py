"""Leaves out the row of totals that closes a table. Its label alone is not enough: its numbers must add up."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from axo_core.data.summary import Summary

_LABEL = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt|ergebnis|totale|totaal|итого|合计|总计|合計)\s*:?\s*", re.I)
_NUMBER = re.compile(r"\s*(-?)[$€£¥]?(\d[\d.,\s]{0,24})[$€£¥%]?\s*")
_FORMULA = re.compile(r"=(SUM|SUBTOTAL)\(", re.I)  # one that was never computed
_DECIMAL_MARKS = ".,"
_Row = tuple[int, list[str]]


@dataclass
class _Column:
    """A table does not say which decimal mark it uses, so there is a sum for each."""

    cells: int = 0
    numbers: int = 0
    sums: dict[str, Decimal] = field(default_factory=lambda: dict.fromkeys(_DECIMAL_MARKS, Decimal()))

    def add(self, cell: str) -> None:
        self.cells += bool(cell)
        readings = _readings(cell)
        self.numbers += bool(readings)
        for mark, number in readings.items():
            self.sums[mark] += number

    def has_total(self, cell: str) -> bool:
        """Whether this is the sum or the count of the cells so far."""
        totals = (number == self.cells or self._is_sum(mark, number) for mark, number in _readings(cell).items())
        return any(totals) or _FORMULA.match(cell) is not None

    def _is_sum(self, mark: str, number: Decimal) -> bool:
        """Cells that show decimals may each have been rounded in the last one."""
        decimals = -int(self.sums[mark].as_tuple().exponent)
        rounding = self.numbers * Decimal("0.5").scaleb(-decimals) if decimals > 0 else 0
        return self.numbers > 0 and abs(number - self.sums[mark]) <= rounding


def without_totals(rows: Iterable[_Row], name: str, unit: str, summary: Summary) -> Iterator[_Row]:
    columns: list[_Column] = []
    held: _Row | None = None  # it looks like totals, if no row follows

    def counted(row: _Row) -> _Row:
        columns.extend(_Column() for _ in row[1][len(columns) :])
        for column, cell in zip(columns, row[1], strict=False):
            column.add(cell)
        return row

    for row in rows:
        if held:
            yield counted(held)
        held = row if columns and _figures(row[1]) else None
        if not held:
            yield counted(row)
    if not held:
        return
    number, cells = held
    if all(at < len(columns) and columns[at].has_total(cells[at]) for at in _figures(cells)):
        summary.remark(f"{name}: {unit} {number} has the totals of those above it, and was skipped")
    else:
        summary.remark(f"{name}: {unit} {number} is labelled as a total but does not add up, so it is kept as a sample")
        yield held


def _figures(cells: list[str]) -> list[int]:
    """The places of the numbers, in a row that has nothing else but the label of a total before them."""
    label, *others = [at for at, cell in enumerate(cells) if cell.strip()] or [0]
    is_total = _LABEL.fullmatch(cells[label]) and all(
        _readings(cells[at]) or _FORMULA.match(cells[at]) for at in others
    )
    return others if is_total else []


def _readings(cell: str) -> dict[str, Decimal]:
    """The number that each decimal mark makes of a cell."""
    match = _NUMBER.fullmatch(cell) if len(cell) < 32 else None
    if match is None:
        return {}
    digits = {mark: re.sub(rf"[^\d{mark}]", "", match[2]).replace(mark, ".") for mark in _DECIMAL_MARKS}
    return {mark: Decimal(match[1] + each) for mark, each in digits.items() if each.count(".") < 2}
