"""Sources with their own options, streams of them, and data that has passed through other tools."""

import gzip
import json
import lzma
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, Features, Value

from axo_core import main, prepare_dataset
from axo_core.cli.datasets import DataOptions
from axo_core.cli.entry import run
from axo_core.cli.settings import read_settings
from axo_core.data.length_limit import fit_dataset
from axo_core.data.prepare import prepare_mixture
from axo_core.data.streamed import SourceStream
from tests.checkpoint.jobs import fork
from tests.cli.conftest import save_model
from tests.data.chats import trained, turns
from tests.tiny import tiny_tokenizer, token_rows

TOKENIZER = tiny_tokenizer()


def answers(dataset):
    return ["".join(trained(TOKENIZER, row)).removesuffix("<|im_end|>") for row in dataset]


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def two(tmp_path):
    first = saved(tmp_path / "a.jsonl", [{"question": "q", "answer": f"a{n}"} for n in range(10)])
    return first, saved(tmp_path / "b.jsonl", [{"q": "q", "r": f"b{n}"} for n in range(10)])


def test_repeat_max_rows_and_columns(two, capsys):
    sources = [
        {"path": two[0], "repeat": 2.3},
        {"path": two[1], "max_rows": 4, "columns": {"prompt": "q", "completion": "r"}},
    ]
    counts = Counter(found := answers(prepare_dataset(sources, TOKENIZER)))
    assert sorted(counts[f"a{n}"] for n in range(10)) == [2] * 7 + [3] * 3
    assert sorted(counts[f"b{n}"] for n in range(10)) == [0] * 6 + [1] * 4
    assert "a.jsonl: 23 samples, 69 trained tokens (85.2%)" in capsys.readouterr().err
    assert answers(prepare_dataset(sources, TOKENIZER)) == found != answers(prepare_dataset(sources, TOKENIZER, seed=1))


def test_a_source_has_its_own_train_on(two):
    rows = prepare_dataset([two[0], {"path": two[0], "train_on": "all"}], TOKENIZER)
    assert [-100 in row["labels"] for row in rows] == [True] * 10 + [False] * 10


def test_a_record_with_a_path_is_a_record(two):
    assert answers(prepare_dataset([{"path": two[0], "text": "mine"}], TOKENIZER)) == ["mine"]
    assert len(prepare_dataset({"path": two[0], "repeat": 0.5}, TOKENIZER)) == 5


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"repeats": 2}, "unknown key 'repeats'"), ({"repeat": 0}, "repeat must"), ({"max_rows": 1.5}, "max_rows must")],
)
def test_a_bad_source(two, keys, message):
    with pytest.raises(ValueError, match=message):
        prepare_dataset([{"path": two[0], **keys}], TOKENIZER)


def test_held_out_conversations_are_whole_and_never_repeated(tmp_path):
    path = saved(tmp_path / "a.jsonl", [{"messages": turns("q", f"{n}a", "q", f"{n}b")} for n in range(10)])
    (config := tmp_path / "a.yaml").write_text(f"dataset:\n  - path: {path}\n    repeat: 2.5\ntrain_on: each_turn")
    data = DataOptions(**read_settings([str(config)], [DataOptions]))
    mixture = prepare_mixture(data.dataset, data.encoder(TOKENIZER, 99, None), data.encoding, 0)
    train, held_out = map(answers, mixture.split(0.2))
    assert (len(train), len(held_out)) == (40, 4)
    assert not {answer[0] for answer in train} & {answer[0] for answer in held_out}
    assert all(train.count(answer[0] + "a") == train.count(answer[0] + "b") for answer in train)


def test_a_stream_of_sources_has_each_row_once_in_a_new_order_each_epoch(two):
    other = {"path": two[1], "max_rows": 3, "columns": {"prompt": "q", "completion": "r"}}
    stream = SourceStream([two[0], other], DataOptions("unused").encoder(TOKENIZER, 99, None), None, 0)
    first, again = answers(stream), answers(stream)
    stream.set_epoch(1)
    assert first == again != answers(stream)
    assert sorted(first) == [*(f"a{n}" for n in range(10)), "b0", "b1", "b2"]


def streamed_weights(base, path, folder, *more):
    words = ["--model_name_or_path", base, "--dataset", path, "--streaming", "--max_steps", 6, "--save_steps", 2]
    trainer = main(argv=[*words, "--output_dir", folder, "--per_device_train_batch_size", 2, *more])
    return trainer.model.lm_head.weight.tolist()


@pytest.mark.slow_except("packed")
@pytest.mark.parametrize("layout", [["--sample_packing", "--max_seq_length", 30], []], ids=["packed", "padded"])
def test_axo_train_streams_and_resumes_on_two_ranks(two, tmp_path, layout):
    base, checkpoint = save_model(tmp_path / "base"), tmp_path / "whole" / "checkpoint-2"
    whole = fork(streamed_weights, base, two[0], tmp_path / "whole", *layout, ranks=2)
    resumed = [*layout, "--resume_from_checkpoint", checkpoint]
    assert fork(streamed_weights, base, two[0], tmp_path / "resumed", *resumed, ranks=2) == whole


def test_a_stream_needs_max_steps(two, capsys):
    assert run(["train", "--model_name_or_path", "any", "--dataset", two[0], "--streaming"]) == 2
    assert "streaming needs max_steps" in capsys.readouterr().err


def calling(name, **arguments):
    tool = {"name": "f", "parameters": {"type": "object", "properties": {name: {"type": "any"}}}}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"messages": [{"role": "user", "content": "q"}, call], "tools": [tool]}


@pytest.mark.parametrize("way", ["frame", "list", "jsonl"])
def test_arrow_lends_no_call_the_arguments_of_another(tmp_path, way):
    records = [calling("city", city="Oslo"), calling("amount", amount=5)]
    table = pa.Table.from_pylist(records)
    source = {"frame": table.to_pandas(), "list": table.to_pylist(), "jsonl": saved(tmp_path / "a", table.to_pylist())}
    found, expected = (prepare_dataset(each, TOKENIZER, chat_template="chatml") for each in (source[way], records))
    assert found.to_list() == expected.to_list()


def test_a_null_that_was_written_stays():
    assert (
        '"city": null' in answers(prepare_dataset([calling("city", city=None)], TOKENIZER, chat_template="chatml"))[0]
    )


@pytest.mark.parametrize("way", ["dataset", "stream", "parquet"])
def test_a_class_is_trained_by_its_name_and_kept_as_its_number(tmp_path, way):
    features = Features({"prompt": Value("string"), "completion": ClassLabel(names=["negative", "positive"])})
    data = Dataset.from_dict({"prompt": ["a", "b", "c"], "completion": [1, 0, -1]}, features)
    data.to_parquet(tmp_path / "a.parquet")
    source = {"dataset": data, "stream": data.to_iterable_dataset(), "parquet": tmp_path / "a.parquet"}[way]
    rows = list(prepare_dataset(source, TOKENIZER, keep_columns=["completion"]))
    assert (answers(rows), [row["completion"] for row in rows]) == (["positive", "negative"], [1, 0])


def test_an_answer_that_is_marked_bad_is_never_learned_unasked():
    rows = [{"messages": turns("q", "a"), "label": label} for label in (True, False)]
    with pytest.raises(ValueError, match="row 1: label=False"):
        prepare_dataset(rows, TOKENIZER)
    assert list(prepare_dataset(rows, TOKENIZER, keep_columns=["label"])["label"]) == [True, False]


def test_turns_as_numpy_prints_them_are_refused(tmp_path):
    Dataset.from_list([{"chosen": turns("q", "A"), "rejected": turns("q", "B")}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r"line 2: .*numpy array as Python prints it"):
        prepare_dataset(tmp_path / "a.csv", TOKENIZER)


def test_content_in_parts_with_reasoning_and_calls():
    call = {"type": "tool_call", "value": '{"name": "f", "arguments": {"n": 1}}'}
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Wait."}, call]
    rows = prepare_dataset([{"messages": turns([parts[1]], parts)}], TOKENIZER, chat_template="chatml")
    assert answers(rows) == [
        '<think>\nHm.\n</think>\nWait.\n<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'
    ]


@pytest.mark.parametrize("text", ["„Spaß“", "“CAFÉ”", "Það er góður dagur í dag"])
def test_windows_1252(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(f"text\n{text}".encode("cp1252"))
    assert answers(prepare_dataset(tmp_path / "a.csv", TOKENIZER)) == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Işık hızı", "cp1254"), ("привет", "cp1251"), ("こんにちは", "shift_jis"), ("«ÉTÉ»", "cp1252")],
)
def test_another_code_page_or_an_unclear_one_must_be_named(tmp_path, text, encoding):
    (path := tmp_path / "a.csv").write_bytes(f"text\n{text}".encode(encoding))
    with pytest.raises(ValueError, match="set the encoding option"):
        prepare_dataset(path, TOKENIZER)
    assert answers(prepare_dataset(path, TOKENIZER, encoding=encoding)) == [text]
    with pytest.raises(ValueError, match="encoding='latin-99' is not known"):
        prepare_dataset(path, TOKENIZER, encoding="latin-99")


def test_a_name_does_not_decide_the_compression(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(b'{"text": "a"}')
    (tmp_path / "b.jsonl").write_bytes(gzip.compress(b'{"text": "b"}'))
    assert answers(prepare_dataset(tmp_path, TOKENIZER)) == ["a", "b"]


def test_markdown_is_a_document_and_a_fenced_block_is_text(tmp_path):
    (tmp_path / "a.md").write_text("prompt\tcompletion\n\nare the two columns.")
    block = "Like so:\n```csv\nprompt,completion\na,b\n```"
    (tmp_path / "b.csv").write_text(f'text\n"{block}"\nplain\n')
    assert answers(prepare_dataset(tmp_path, TOKENIZER)) == [
        "prompt\tcompletion\n\nare the two columns.",
        block,
        "plain",
    ]


@pytest.mark.parametrize("nested", [False, True])
def test_a_parquet_dictionary_that_expands_without_bound(tmp_path, nested):
    texts = pa.DictionaryArray.from_arrays(pa.array([0] * 50_000, pa.int32()), ["a" * 100_000])
    column = pa.ListArray.from_arrays([0, len(texts)], texts) if nested else texts
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", compression="zstd", store_schema=False)
    with pytest.raises(ValueError, match="expands to more than the limit"):
        prepare_dataset(tmp_path / "a.parquet", TOKENIZER)


def test_a_compressed_line_of_16_gib(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "') + gzip.compress(b"a" * 2**24) * 1024)
    with pytest.raises(ValueError, match="line 1: the record is larger than the limit"):
        prepare_dataset(tmp_path / "a.jsonl.gz", TOKENIZER)


def test_configs_that_expand_without_bound(tmp_path):
    (tmp_path / "a.yaml").write_bytes(lzma.compress(b"a: b\n" * 2**20, preset=0) * 200)
    levels = [f"k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * 10)}]" for n in range(10)]
    (tmp_path / "b.yaml").write_text("\n".join([f"k0: &k0 {'a' * 200_000}", *levels]))
    for name, message in (("a", "larger than the limit"), ("b", "expands to over")):
        with pytest.raises(ValueError, match=message):
            read_settings([str(tmp_path / f"{name}.yaml")], [DataOptions])


@pytest.mark.parametrize("strategy", ["split", "truncate"])
def test_long_rows_of_a_shuffled_dataset_are_cut_in_place(monkeypatch, strategy):
    monkeypatch.setattr("axo_core.data.arrow._ROWS_AT_ONCE", 4)
    rows = [{"input_ids": row["input_ids"]} for row in token_rows([3, 20, 8, 4, 12, 5, 6, 7, 2, 16])]
    data = Dataset(pa.Table.from_batches(pa.Table.from_pylist(rows).to_batches(3))).shuffle(0)
    pieces = ([ids[at : at + 8] for at in range(0, len(ids), 8)] for ids in data["input_ids"])
    expected = [piece for each in pieces for piece in islice(each, None if strategy == "split" else 1)]
    assert list(fit_dataset(data, 8, strategy)["input_ids"]) == expected
