"""Reads and writes the sweep's results in docs/reference/models.md."""

from collections import Counter

from tests.paths import ROOT
from tests.sweep.checks import COLUMNS, STATUSES, Result

PAGE = ROOT / "docs" / "reference" / "models.md"
_START = "<!-- `make sweep` writes the rest of this page. -->\n"


def line(family, row):
    cells, said = [], set()
    for result in row.values():
        reason = "" if result.reason in said else result.reason.replace("|", "/")
        cells.append(f"{result.status}: {reason}" if reason else result.status)
        said.add(result.reason)
    return f"| `{family}` | {' | '.join(cells)} |"


def summary(results):
    counts = {name: Counter(row[name].status for row in results.values() if name in row) for name in COLUMNS}
    rows = (f"| {status} | {' | '.join(str(count[status]) for count in counts.values())} |" for status in STATUSES)
    return "\n".join([_header(f"of {len(results)} families"), *rows])


def read():
    """Each family's results. A column that the table does not have yet is left out."""
    rows = [text.strip("| ").split(" | ") for text in PAGE.read_text().partition(_START)[2].splitlines()]
    return {
        cells[0].strip("`"): {
            name: Result(*cell.split(": ", 1)) for name, cell in zip(COLUMNS, cells[1:], strict=False)
        }
        for cells in rows
        if cells[0].startswith("`")
    }


def write(results):
    families = [_header("family"), *(line(family, results[family]) for family in sorted(results))]
    PAGE.write_text(
        f"{PAGE.read_text().partition(_START)[0]}{_START}\n{summary(results)}\n\n" + "\n".join(families) + "\n"
    )


def _header(first):
    return f"| {first} | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}"
