import pytest

from tests.data.readers.test_files import saved, table
from tests.data.readers.test_workbooks import HEADER, answers, workbook

ROWS = [("a?", "1250.5"), ("b?", "8"), ("c?", "-3.25")]


@pytest.fixture(params=["csv", "xlsx"])
def read(request, tmp_path):
    def read(*rows):
        if request.param == "csv":
            return answers(saved(tmp_path, "a.csv", table(rows=rows)))
        return answers(workbook(tmp_path / "a.xlsx", HEADER, *rows))

    return read


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        (ROWS, ("Total", "1255.25")),
        (ROWS, (" grand total: ", "$1,255.25")),
        (ROWS, ("Total", "=SUM(B2:B4)")),
        ([("a?", "1.250,5"), ("b?", "8")], ("Summe", "1258,50")),
        ([("a?", "yes"), ("b?", "no")], ("Total", "2")),
        ([("a?", "0.33"), ("b?", "0.33"), ("c?", "0.33")], ("Total", "1.00")),
    ],
)
def test_a_closing_row_that_adds_up_the_others_is_skipped(read, rows, last, capsys):
    assert read(*rows, ("", ""), last) == [answer for _, answer in rows]
    assert f"{len(rows) + 3} has the totals" in capsys.readouterr().err


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS, ("And all together?", "1255.25")],
        [*ROWS, ("Total", "the whole amount")],
        [ROWS[0], ("Total", "1250.5"), ROWS[1]],
        [("Total", "0")],
    ],
)
def test_any_other_row_is_a_sample(read, rows):
    assert read(*rows) == [answer for _, answer in rows]


@pytest.mark.parametrize(("rows", "last"), [(ROWS, ("Total", "7")), ([("a?", "yes"), ("b?", "no")], ("Sum", "0"))])
def test_a_total_that_does_not_add_up_is_a_sample_with_a_note(read, rows, last, capsys):
    assert read(*rows, last) == [answer for _, answer in [*rows, last]]
    assert "does not add up" in capsys.readouterr().err
