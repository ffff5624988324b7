import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from axo_core import prepare_dataset
from axo_core.data.readers import jsonfile
from axo_core.data.readers.jsonfile import json_records
from axo_core.data.readers.text import MAX_RECORD_CHARACTERS, read_text
from tests.data.chats import trained
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
PAIRS = [("Où est René?", "NA"), ('Say "hi"; then, go', "One,\ntwo — “three”"), ("Price", "1.50"), ("Code", "007")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2)


def table(delimiter=",", header=("question", "answer"), rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SAME = {
    "clean.jsonl": JSONL,
    "clean.json": ARRAY,
    "clean.csv": table(),
    "clean.tsv": table("\t"),
    "mark.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-mark.csv": table().encode("utf-16-be"),
    "utf32.json": ARRAY.encode("utf-32"),
    "windows.CSV": table().replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": table().replace("\n", "\r"),
    "unicode-text.txt": table("\t").encode("utf-16"),
    "blank-rows.jsonl": "\n" + JSONL.replace("}\n", "}\r\n \r\n"),
    "blank-rows.csv": table().replace("NA\n", "NA\n\n,\n"),
    "semicolons.csv": "sep=;\n" + table(";"),
    "title.csv": "Questions, and answers\nExported today,\n\n" + table(),
    "comma-in-title.csv": '"Questions, and answers",\n' + table(),
    "facts-above.csv": "Exported:,today\nBy:,me\n\n" + table(),
    "names.csv": table(header=(" Question", "ANSWER ")),
    "spare-columns.csv": table(header=("", "question", "answer", ""), rows=[(0, *pair, "") for pair in PAIRS]),
    "joined.csv": table(rows=PAIRS[:2]) + "\ufeff" + table(rows=PAIRS[2:]),
    "array.jsonl": ARRAY,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "no-suffix": JSONL,
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "pandas.json": json.dumps({key: {str(i): r[key] for i, r in enumerate(RECORDS)} for key in RECORDS[0]}),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(table().encode("utf-16")),
    "a.json.xz": lzma.compress(ARRAY.encode()),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_same_tokens(name, tmp_path):
    rows = prepare_dataset(saved(tmp_path, name, SAME[name]), TOKENIZER)
    assert [TOKENIZER.decode(row["input_ids"]) for row in rows] == [
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
        for question, answer in PAIRS
    ]


GOOD = '{"text": "a"}\n'
BROKEN = {
    "cut.jsonl": (GOOD + '{"text": "b', "line 2: .*cut short"),
    "unclosed.json": ("[\n" + GOOD, "line 3: the array opened on line 1 is never closed"),
    "quotes.jsonl": (GOOD + "{'text': 'b'}", "line 2: .*double quotes"),
    "comma.json": ('[\n{\n"text": "b",}]', "line 3: .*starts on line 2.*Remove the comma"),
    "break.jsonl": (GOOD + '{"text": "b\nc"}\n' + GOOD * 3, "line 2: .*raw line break"),
    "twice.jsonl": (GOOD + '{"text": "b", "text": "c"}', "line 2: the key 'text' is given twice"),
    "shape.jsonl": (GOOD + '\n{"txet": "b"}', "line 3: .*no known shape"),
    "deep.jsonl": (GOOD + '{"text": "b", "x": ' + "[" * 70 + "]" * 70 + "}", "line 2: .*nested deeper"),
    "deeper.json": ("[" * 100_000, "line 1: .*nested deeper"),
    "mixed.jsonl": ('{"text": "é"}\n'.encode() + '{"text": "é"}'.encode("cp1252"), "line 2: .*mixes two"),
    "stray.jsonl": (JSONL.encode() + '{"text": "Où est le café?"}'.encode("cp1252"), "mixes.*encoding option"),
    "late.jsonl": ((GOOD * 2000 + '{"text": "say привет"}').encode("cp1251"), "line 2001: .*may be cp1251"),
    "cyrillic.csv": ("text\nпривет".encode("cp1251"), "line 2: .*another encoding"),
    "mac.csv": ("text\ncafé".encode("mac_roman"), "line 2: .*another encoding"),
    "zeros.jsonl": (GOOD * 9 + "\0\0", "line 10: there is a zero byte"),
    "extra.csv": ('question,answer\n"a\nb",c\nd,e,f\n', "line 4: .*names 2 columns, but this row has 3"),
    "short.csv": ("question,answer\na,b\nc\n", "line 3: .*names 2 columns, but this row has 1"),
    "quote.csv": ('question,answer\na,"b\nc,d\n', "line 2: a quoted cell is not closed"),
    "quote.tsv": ('question\tanswer\n"a ""b"""\t"c\n', "line 2: a quoted cell is not closed"),
    "script.tsv": ('question\tanswer\nq\t"Go," she said\n', "line 2: .*quotes around a cell that starts with one"),
    "either.tsv": ('question\tanswer\na\t"b\nc\td"\n', "line 2: a quote here either opens"),
    "late-header.csv": ("q,a\nb,c\nquestion,answer\nd,e\n", "line 3: .*above it look like data"),
    "word.csv": ("q,a\nWhich format?,text\nb,c\n", "line 2: .*above it look like data"),
    "late-word.csv": ('q,a\n"b, c",d\nWhich format?,text\ne,f\n', "line 3: .*above it look like data"),
    "turns.jsonl": ('[{"role": "user", "content": "a"}]', "line 1: this is a single turn"),
    "same-name.csv": ("question,answer,answer\na,b,c\n", "line 1: two columns are named 'answer'"),
    "no-header.csv": ("a,b\nc,d\n", "line 2: .*no known shape"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "damaged or cut short"),
    "cut.parquet": (b"PAR1\x15abc", "not a whole Parquet file"),
    "book.xlsx": (b"PK\x03\x04abc", "Save it as CSV"),
    "notes.rst": ("a", "is not known"),
    "empty.json": ("[]", "is empty"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_the_cause(name, tmp_path):
    content, cause = BROKEN[name]
    with pytest.raises(ValueError, match=f"{name},? .*{cause}"):
        prepare_dataset(saved(tmp_path, name, content), TOKENIZER)


@pytest.mark.parametrize(("name", "opening"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n"), ("a.txt", "")])
def test_a_record_past_the_size_limit_is_refused(name, opening, tmp_path):
    with pytest.raises(ValueError, match=r"line \d: the record is larger than the limit"):
        prepare_dataset(saved(tmp_path, name, opening + "a" * (MAX_RECORD_CHARACTERS + 9) + '"}'), TOKENIZER)


def test_a_record_that_contains_itself_is_refused():
    record = {"text": "a"}
    record["self"] = record
    with pytest.raises(ValueError, match=r"row 0: .*nested deeper"):
        prepare_dataset([record], TOKENIZER)


@pytest.mark.parametrize("block", [1, 2, 7, 50])
def test_json_is_read_alike_wherever_a_block_ends(block, monkeypatch):
    monkeypatch.setattr(jsonfile, "_BLOCK", block)
    records = [{"a": '🙂\\"' * n, "b": [True, None, -1.5e-3, {}]} for n in range(9)]
    text = "[\n" + ",\n\n".join(map(json.dumps, records)) + "]"
    assert list(json_records(io.StringIO(text), "a")) == [(2 + 2 * i, record) for i, record in enumerate(records)]


def test_answers_that_are_not_strings_are_kept_as_typed(tmp_path):
    answers = ["0", "1e3", "2.50", "12345678901234567890123", "false"]
    path = saved(tmp_path, "a.jsonl", "\n".join(f'{{"question": "q", "answer": {answer}}}' for answer in answers))
    assert [trained(TOKENIZER, row) for row in prepare_dataset(path, TOKENIZER)] == [
        [a + "<|im_end|>"] for a in answers
    ]


def test_quotes_inside_a_cell_of_a_tsv_are_text(tmp_path):
    rows = prepare_dataset(saved(tmp_path, "a.tsv", 'question\tanswer\nq\tShe said "Go"\nq\t5"\n'), TOKENIZER)
    assert [trained(TOKENIZER, row) for row in rows] == [['She said "Go"<|im_end|>'], ['5"<|im_end|>']]


@pytest.mark.parametrize(
    "text",
    [
        "a +AGEAYgBj- b ~{<:Ky~}",
        '<meta charset="windows-1251"> é',
        "\x1b$B$3\x1b(B \x01\x02",
        "GIF89a is a format, café",
        "plain\n" * 200_000 + "é",
    ],
    ids=range(5),
)
def test_utf8_is_read_as_that_whatever_it_spells(tmp_path, text):
    assert read_text(saved(tmp_path, "a.txt", text)) == text


def test_commas_in_a_tsv_of_one_column_are_text(tmp_path):
    rows = prepare_dataset(saved(tmp_path, "a.tsv", "text\nDear Ann,\nYes, please\n"), TOKENIZER)
    assert [trained(TOKENIZER, row) for row in rows] == [["Dear Ann,<|im_end|>"], ["Yes, please<|im_end|>"]]


def test_guesses_about_a_file_are_reported(tmp_path, capsys):
    prepare_dataset(saved(tmp_path, "a.csv", ("Title\n" + table()).encode("cp1252")), TOKENIZER)
    report = capsys.readouterr().err
    assert "read as Windows-1252" in report
    assert "the header is on line 2" in report


def test_a_kept_column_of_a_table_is_numeric_only_if_all_of_it_is(tmp_path):
    rows = [("a", 1, 1, 1)] * 300 + [("a", 0.5, 2, "007")]
    path = saved(tmp_path, "a.csv", table(header=("text", "weight", "count", "code"), rows=rows))
    last = prepare_dataset(path, TOKENIZER, keep_columns=["weight", "count", "code"])[-2:]
    assert repr([last["weight"], last["count"], last["code"]]) == "[[1.0, 0.5], [1, 2], ['1', '007']]"


def test_a_text_file_is_one_document(tmp_path):
    path = saved(tmp_path, "a.txt", "\r\n One.\r\n\r\nTwo.\r\n".encode("utf-16"))
    assert [trained(TOKENIZER, row) for row in prepare_dataset(path, TOKENIZER)] == [[" One.\n\nTwo.<|im_end|>"]]
    assert read_text(path) == "\n One.\n\nTwo.\n"


def test_parquet_does_not_lend_one_call_the_arguments_of_another(tmp_path):
    calls = [{"name": "f", "arguments": arguments} for arguments in ({"a": 1}, {"b": "x"})]
    user = {"role": "user", "content": "q"}
    records = [{"messages": [user, {"role": "assistant", "function_call": call}]} for call in calls]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    read, given = (prepare_dataset(s, TOKENIZER, chat_template="chatml") for s in (tmp_path / "a.parquet", records))
    assert read.to_list() == given.to_list()


def test_parquet_columns_of_json_are_decoded(tmp_path):
    turns = [json.dumps({"role": "user", "content": "q"}), json.dumps({"role": "assistant", "content": "a"})]
    columns = {
        "messages": pa.ListArray.from_arrays([0, 2, 3, 4], pa.array([*turns, turns[0], turns[0]], pa.json_())),
        "answer": pa.array([None, '"b"', "1.50"], pa.json_()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    rows = prepare_dataset(tmp_path / "a.parquet", TOKENIZER)
    assert [trained(TOKENIZER, row) for row in rows] == [[f"{answer}<|im_end|>"] for answer in ("a", "b", "1.50")]
    pq.write_table(pa.table({"text": pa.array(['"a"', "{"], pa.json_())}), tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=r"b\.parquet, row 1: a column of JSON"):
        prepare_dataset(tmp_path / "b.parquet", TOKENIZER)


def test_data_cannot_drive_the_terminal(tmp_path, capsys):
    prepare_dataset(saved(tmp_path, "a\x1b[2J.jsonl", '{"text": "a", "\\u001b[31m": 1}'), TOKENIZER)
    assert "\x1b" not in capsys.readouterr().err
