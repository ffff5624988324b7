import datetime
import struct
import zipfile

import pytest
from openpyxl import Workbook
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from axo_core import prepare_dataset
from axo_core.data.readers.cells import cell_text
from axo_core.data.readers.workbook import MAX_UNPACKED
from tests.data.chats import trained
from tests.data.readers.test_files import PAIRS, TOKENIZER

HEADER = ("question", "answer")
TABLE = [HEADER, *PAIRS]
SHEET = "xl/worksheets/sheet1.xml"


def workbook(path, *rows, hidden=(), **sheets):
    book = Workbook()
    book.remove(book.active)
    for title, content in (sheets or {"Sheet": rows}).items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in content:
            sheet.append(row)
    book.save(path)
    return path


def edited(path, part, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old is None or old.encode() in parts[part]
    parts[part] = new if old is None else parts[part].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def answers(source, **options):
    return [
        trained(TOKENIZER, row)[0].removesuffix("<|im_end|>") for row in prepare_dataset(source, TOKENIZER, **options)
    ]


SAME = {
    "plain": {"Sheet": TABLE},
    "title": {"Sheet": [("Questions",), ("Exported:", "today"), (), *TABLE]},
    "offset": {"Sheet": [(), *((None, *row) for row in TABLE)]},
    "empty rows": {"Sheet": [*TABLE[:2], (), (" ", None), *TABLE[2:]]},
    "names": {"Sheet": [(" Question", "ANSWER ", "Remarks"), *PAIRS]},
    "a note beside": {"Sheet": [HEADER, (*PAIRS[0], None, "#N/A"), *PAIRS[1:]]},
    "repeated header": {"Sheet": [*TABLE[:3], HEADER, *TABLE[3:]]},
    "other sheets": {"Read me": [("Made for us",), ("today",)], "Data": TABLE, "Empty": [], "Old": TABLE},
    "two sheets": {"A": TABLE[:3], "B": [HEADER[::-1], *(row[::-1] for row in TABLE[3:])]},
}


@pytest.mark.parametrize("name", SAME)
def test_a_workbook_as_people_save_it_gives_the_same_tokens(name, tmp_path):
    rows = prepare_dataset(workbook(tmp_path / "a.xlsx", hidden=["Old"], **SAME[name]), TOKENIZER)
    assert rows.to_list() == prepare_dataset([dict(zip(HEADER, x, strict=True)) for x in PAIRS], TOKENIZER).to_list()


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (42, "General", "42"),
        (42.0, "General", "42"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-7, "0.00E+00", "0.0000001"),
        (123456789012345, "General", "123456789012345"),
        (1.5, "0.00", "1.50"),
        (3.14159, "0.00", "3.14159"),
        (100, "0", "100"),
        (7, "000", "007"),
        (0.5, "0%", "50%"),
        (0.075, "0.00%", "7.50%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
        (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
        (5, '_("$"* #,##0.00_)_("$"* \\(#,##0.00\\)_("$"* "-"??_)_(@_)', "5"),
        (-5, "0.00;[Red]0.00", "-5.00"),
        (50, '0"%"', "50%"),
        (50, "0\\%", "50%"),
        (12, '0 "kg"', "12 kg"),
        (1.75, "# ?/?", "1 3/4"),
        (5551234, "000-0000", "5551234"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 1, 31), "", "2024-01-31"),
        (datetime.datetime(2024, 1, 31, 9, 30), "", "2024-01-31 09:30"),
        (datetime.timedelta(hours=26, seconds=5), "", "26:00:05"),
        ("a_x000D_\nb", "", "a\nb"),
    ],
)
def test_a_value_is_as_it_was_typed(value, number_format, text):
    assert cell_text(value, number_format) == text


def test_formats_dates_and_formulas_reach_the_text(tmp_path, capsys):
    book = Workbook()
    for row in (HEADER, ("a", 0.5), ("b", datetime.date(2024, 1, 31)), ("c", "=1+2"), ("d", 7)):
        book.active.append(row)
    book.active["B2"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match=r"sheet 'Sheet', row 4: .*'=1\+2', a formula that failed or was never"):
        answers(tmp_path / "a.xlsx")
    edited(tmp_path / "a.xlsx", SHEET, "</f><v />", "</f><v>3</v>")
    assert answers(edited(tmp_path / "a.xlsx", SHEET, "A1:B5", "A1")) == ["50%", "2024-01-31", "3", "7"]
    assert "stores dates" in capsys.readouterr().err


def test_a_kept_column_is_numeric(tmp_path):
    path = workbook(tmp_path / "a.xlsx", (*HEADER, "score"), ("a", "b", 1), ("c", "d", 0.5))
    assert prepare_dataset(path, TOKENIZER, keep_columns=["score"])["score"][:] == [1.0, 0.5]


def test_a_sheet_can_be_chosen_and_a_held_out_one_must_be(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Train=[HEADER, ("a", "b")], Test=[HEADER, ("c", "d")])
    assert [answers(f"{path}@{sheet}") for sheet in ("train", "Test")] == [["b"], ["d"]]
    with pytest.raises(ValueError, match="held-out sheet 'Test'"):
        answers(path)
    with pytest.raises(ValueError, match=r"no sheet 'dev'. Choose one of \['Train', 'Test'\]"):
        answers(f"{path}@dev")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([HEADER, (), ("a", "#NAME?")], "row 3: the completion is '#NAME"),
        ([("q", "a"), ("b", "c")], "row 2: .*no known shape"),
        ([(*HEADER, "answer"), ("a", "b", "c")], "row 1: two columns are named 'answer'"),
        ([("q", "a"), ("Which format?", "text"), ("b", "c")], "row 2: .*above it look like data"),
        ([], "is empty"),
    ],
)
def test_a_broken_workbook_is_named_with_its_row_and_the_cause(rows, cause, tmp_path):
    with pytest.raises(ValueError, match=f"a.xlsx.* {cause}"):
        answers(workbook(tmp_path / "a.xlsx", *rows))


def test_a_workbook_that_unpacks_past_the_limit_is_refused(tmp_path):
    path = workbook(tmp_path / "a.xlsx", *TABLE)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("xl/worksheets/sheet2.xml", "w") as part:
            part.writelines([b" " * 2**20] * (MAX_UNPACKED >> 20))
        size = struct.pack("<I", archive.infolist()[-1].file_size)
    with pytest.raises(ValueError, match="unpacks to more than the limit of 256 MiB"):
        answers(path)
    path.write_bytes(path.read_bytes().replace(size, struct.pack("<I", 100)))  # the archive now understates it
    with pytest.raises(ValueError, match="not a whole .xlsx workbook"):  # noqa: RUF043
        answers(path)


def test_a_text_counts_in_every_cell_that_holds_it(tmp_path):
    path = workbook(tmp_path / "a.xlsx", HEADER, *[("q", "LONG")] * 300)
    edited(path, SHEET, 't="inlineStr"><is><t>LONG</t></is>', 't="s"><v>0</v>')
    listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{SHARED_STRINGS}"/></Types>'
    edited(path, "[Content_Types].xml", "</Types>", listed)
    strings = f'<sst xmlns="{SHEET_MAIN_NS}"><si><t>{"a" * 2**20}</t></si></sst>'
    with pytest.raises(ValueError, match="unpacks to more than the limit"):
        answers(edited(path, "xl/sharedStrings.xml", None, strings))
