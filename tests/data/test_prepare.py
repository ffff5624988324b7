import json
import multiprocessing
import os
import pickle
from itertools import count, cycle, islice

import datasets
import numpy as np
import pandas
import pytest
import torch
from datasets import Dataset, DatasetDict, IterableDataset
from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer

from axo_core import prepare_dataset
from axo_core.data.encode import Encoder
from axo_core.data.mixture import held_out
from tests.data.chats import trained, turns
from tests.paths import public_data
from tests.tiny import CHATML, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(path, *texts):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def texts(source, **options):
    return [TOKENIZER.decode(row["input_ids"][:-1]) for row in prepare_dataset(source, TOKENIZER, **options)]


def test_folders_globs_and_several_sources(folder, capsys):
    write("d/b.jsonl", "b")
    write("d/sub/c[1].jsonl", "c")
    write("d/.hidden.jsonl", "hidden")
    for name, content in {"a.csv": "text\na", "README.md": "about", "logo.png": ""}.items():
        (folder / "d" / name).write_text(content)
    assert texts("d") == ["a", "b", "c"]
    assert "logo.png" in capsys.readouterr().err
    assert texts("d/**/*.jsonl") == ["b", "c"]
    mixed = ["d/sub/c[1].jsonl", Dataset.from_dict({"text": ["x"]}), [{"text": "y"}], folder / "d/b.jsonl"]
    assert texts(mixed) == ["c", "x", "y", "b"]


def test_held_out_files_are_not_trained_by_accident():
    write("d/train-0.jsonl", "a")
    write("d/test-0.jsonl", "b")
    with pytest.raises(ValueError, match="d@train"):
        texts("d")
    assert (texts("d@train"), texts("d@test"), texts("d/**")) == (["a"], ["b"], ["b", "a"])


def test_a_data_frame_with_missing_values():
    frame = pandas.DataFrame({"text": pandas.array(["a", None, "NA"], dtype="string")})
    assert texts(frame) == ["a", "NA"]


def test_saved_data_sets():
    splits = DatasetDict({name: Dataset.from_dict({"text": [name]}) for name in ("train", "test")})
    splits.save_to_disk("saved")
    assert [texts(s) for s in (splits, "saved", "saved@test", "saved/test")] == [["train"]] * 2 + [["test"]] * 2
    with pytest.raises(ValueError, match=r"no split 'dev'.*\['train', 'test'\]"):
        texts("saved@dev")


def test_a_hub_name_carries_its_config_and_split(folder, monkeypatch):
    """The real loader, on a repository that lies in a local folder."""
    configs = [
        {"config_name": name, "data_files": [{"split": s, "path": f"{name}-{s}.jsonl"} for s in ("train", "test")]}
        for name in ("en", "fr")
    ]
    for name in ("en-train", "en-test", "fr-train", "fr-test"):
        write(f"hub/owner/set/{name}.jsonl", name, "more")
    (folder / "hub/owner/set/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", lambda path, *a, **k: load(str(folder / "hub" / path), *a, **k))
    assert texts("owner/set:en") == ["en-train", "more"]
    assert texts("owner/set:fr@test[:1]") == ["fr-test"]
    with pytest.raises(ValueError, match=r"(?s)owner/name:config@split.*'en', 'fr'"):
        texts("owner/set:de")


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("d/trian.jsonl", "Did you mean 'd/train.jsonl'"),
        ("d/other", "does not exist"),
        ("gsm8k", "owner/name"),
        ("d/*.csv", "No file matches"),
        ("d@test", "no data file with 'test'"),
    ],
)
def test_missing_data(source, told):
    write("d/train.jsonl", "a")
    with pytest.raises(FileNotFoundError, match=told):
        texts(source)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"max_seq_length": 0}, "2 or more"),
        ({"max_seq_length": -5}, "2 or more"),
        ({"max_seq_length": 8.5}, "whole number"),
        ({"train_on": "user"}, "assistant, last, all"),
        ({"excess_length_strategy": "cut"}, "drop, truncate, split, raise"),
        ({"columns": {"promt": "a"}}, "Did you mean 'prompt'"),
        ({"columns": {"text": "txt"}}, "Did you mean 'text'"),
        ({"keep_columns": ["wieght"]}, "Did you mean 'weight'"),
        ({"keep_columns": ["labels"]}, "makes itself"),
    ],
)
def test_bad_options(options, told):
    with pytest.raises(ValueError, match=told):
        texts([{"text": "a", "weight": 1}], **options)


def test_a_kept_column_takes_the_type_that_fits_all_its_rows():
    records = [{"text": "a", "weight": weight} for weight in [None] * 300 + [1] * 300 + [0.5]]
    assert prepare_dataset(records, TOKENIZER, keep_columns=["weight"])[-2:]["weight"] == [1.0, 0.5]
    with pytest.raises(ValueError, match="one type"):
        prepare_dataset([*records, {"text": "a", "weight": "heavy"}], TOKENIZER, keep_columns=["weight"])


def test_the_cache_follows_data_tokenizer_and_options(folder, capsys):
    def cached(tokenizer=TOKENIZER, **options):
        prepare_dataset("a.jsonl", tokenizer, **options)
        report = capsys.readouterr().err
        assert "dropped 1 row: the text is empty" in report
        return "(cached)" in report

    write("a.jsonl", "ab", "")
    used, grown = tiny_tokenizer(), tiny_tokenizer()
    used("a", truncation=True, max_length=1, padding="max_length")
    grown.add_tokens(["ab"])
    assert [cached(), cached(), cached(used)] == [False, True, True]
    others = [cached(grown), cached(tiny_tokenizer(CHATML + " ")), cached(max_seq_length=9), cached(train_on="all")]
    assert not any(others)
    before = os.stat("a.jsonl")
    write("a.jsonl", "cd", "")
    os.utime("a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts("a.jsonl") == ["cd"]


def test_a_damaged_cache_entry_is_made_again_and_a_failure_leaves_none(folder):
    write("a.jsonl", "a")
    texts("a.jsonl")
    (entry,) = folder.glob("cache/axo_core/*/rows.arrow")
    entry.write_bytes(entry.read_bytes()[:-40])
    assert texts("a.jsonl") == ["a"]
    with pytest.raises(ValueError, match="row 300"):
        texts([{"text": "a"}] * 300 + [{"txet": "a"}])
    assert [path for path in folder.glob("cache/axo_core/*") if path.is_dir()] == [entry.parent]


def test_it_works_where_the_cache_cannot_be_written(folder):
    (folder / "cache").write_text("a file in the way")
    assert texts([{"text": "a"}]) == ["a"]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_ranks_that_start_together_prepare_once(folder, monkeypatch):
    write("a.jsonl", *map(str, range(500)))
    context, batches = multiprocessing.get_context("fork"), Encoder.batches
    start, preparations, rows = context.Barrier(3), context.Value("i"), context.SimpleQueue()

    def counted(self, records, **options):
        with preparations.get_lock():
            preparations.value += 1
        return batches(self, records, **options)

    def rank():
        start.wait()
        rows.put(len(prepare_dataset("a.jsonl", TOKENIZER)))

    monkeypatch.setattr(Encoder, "batches", counted)
    ranks = [context.Process(target=rank, daemon=True) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert [process.exitcode for process in ranks] == [0] * 3
    assert [rows.get() for _ in ranks] == [500] * 3
    assert preparations.value == 1


def test_held_out_rows_are_chosen_by_the_seed():
    chosen = held_out(50, 0.1, 0)
    assert chosen.nonzero()[0].tolist() == sorted(np.random.default_rng(0).permutation(50)[:5])
    assert (chosen != held_out(50, 0.1, 1)).any()
    assert [held_out(50, fraction, 0).sum() for fraction in (0.001, 0.999)] == [1, 49]
    with pytest.raises(ValueError, match="between 0 and 1"):
        held_out(50, 10, 0)


STREAMED = [{"question": f"q{i}", "answer": "" if 60 < i < 200 else f"a{i}", "id": i} for i in range(300)]


def test_a_stream_gives_the_same_rows_and_resumes(capsys):
    expected = prepare_dataset(STREAMED, TOKENIZER, keep_columns=["id"]).to_list()
    capsys.readouterr()
    stream = prepare_dataset(Dataset.from_list(STREAMED).to_iterable_dataset(3), TOKENIZER, keep_columns=["id"])
    assert isinstance(stream, IterableDataset)
    assert stream.num_shards == 3
    assert list(pickle.loads(pickle.dumps(stream))) == expected
    assert "a response is empty" in capsys.readouterr().err
    for stop in (10, 70):
        fresh = pickle.loads(pickle.dumps(stream))
        assert list(islice(fresh, stop)) == expected[:stop]
        resumed = pickle.loads(pickle.dumps(stream))
        resumed.load_state_dict(fresh.state_dict())
        assert list(resumed) == expected[stop:]


def endless():
    return ({"text": "a"} if i % 2 else {"messages": turns("q", "b")} for i in count())


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return endless()


@pytest.mark.parametrize("make", [Endless, lambda: IterableDataset.from_generator(endless)])
def test_an_endless_stream_of_mixed_shapes_is_read_lazily(make):
    rows = islice(prepare_dataset(make(), TOKENIZER), 2)
    assert [trained(TOKENIZER, row) for row in rows] == [["b<|im_end|>"], ["a<|im_end|>"]]


class Repeating(torch.utils.data.IterableDataset):
    def __init__(self, *records):
        self.records = records

    def __iter__(self):
        yield from islice(cycle(self.records), 20_000)
        raise AssertionError("It would be read for ever.")


def test_an_endless_stream_says_what_it_drops(capsys):
    next(iter(prepare_dataset(Repeating({"text": "a"}, {"text": ""}), TOKENIZER)))
    assert "the text is empty" in capsys.readouterr().err


@pytest.mark.parametrize("record", [{"text": ""}, {"input_ids": [5, 6, 7]}])
def test_an_endless_stream_of_which_nothing_is_left_is_refused(record):
    with pytest.raises(ValueError, match="No row of the stream is left"):
        next(iter(prepare_dataset(Repeating(record), TOKENIZER, max_seq_length=2)))


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_a_kept_column_loses_the_padding_with_its_tokens(make):
    record = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "gain": [0.0, 0.5, 2.0]}
    (row,) = prepare_dataset([{name: make(x) for name, x in record.items()}], TOKENIZER, keep_columns=["gain"])
    assert (row["input_ids"], row["gain"]) == ([5, 6], [0.5, 2.0])


def test_text_beside_an_array_of_audio():
    assert texts([{"text": "a", "audio": np.zeros(4)}]) == ["a"]


@pytest.fixture(scope="module")
def smollm2():
    found = try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    if not isinstance(found, str):
        pytest.skip("SmolLM2's tokenizer is not in the Hugging Face cache")
    return AutoTokenizer.from_pretrained(os.path.dirname(found))


def _called(call):
    arguments = json.loads(call["arguments"]) if isinstance(call["arguments"], str) else call["arguments"]
    return f"<tool_call>{json.dumps({'name': call['name'], 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


PUBLIC = {
    "sft/gsm8k_test.jsonl": lambda r: [r["answer"]],
    "sft/alpaca_rasbt.json": lambda r: [r["output"]],
    "sft/messages_azure_function_call.jsonl": lambda r: [
        _called(m["function_call"]) if "function_call" in m else m["content"]
        for m in r["messages"]
        if m["role"] == "assistant"
    ],
    "sft/sharegpt_glaive_toolcall_en.json": lambda r: [
        m["value"] if m["from"] == "gpt" else _called(json.loads(m["value"]))
        for m in r["conversations"]
        if m["from"] in ("gpt", "function_call")
    ],
    "preference/plain_rasbt.json": lambda r: [r["chosen"], r["rejected"]] * (r["chosen"] != r["rejected"]),
    "preference/sharegpt_dpo_en_demo.json": lambda r: [r["chosen"]["value"], r["rejected"]["value"]],
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_data_trains_exactly_its_answers(name, smollm2):
    path = public_data(name)
    text = path.read_text(encoding="utf-8")
    records = json.loads(text) if path.suffix == ".json" else map(json.loads, text.strip().split("\n"))
    expected = [[answer + "<|im_end|>" for answer in answers] for answers in map(PUBLIC[name], records) if answers]
    if "call" in name:
        with pytest.raises(ValueError, match=r"line \d+: the chat template would drop the tool call"):
            prepare_dataset(path, smollm2)
    rows = prepare_dataset(path, smollm2, max_seq_length=16384, chat_template="chatml" if "call" in name else None)
    sides = ["", "rejected_"] if "preference" in name else [""]
    for row, answers in zip(rows, expected, strict=True):
        runs = [run for side in sides for run in trained(smollm2, row, side)]
        # A leading space or line break shares its token with the line break that ends the header.
        assert [run.lstrip() for run in runs] == [answer.lstrip() for answer in answers]


def test_batches_stay_whole_and_in_order_beside_a_transform_that_truncates():
    tokenizer, texts = tiny_tokenizer(), [f"text number {number}" for number in range(600)]

    def truncating(batch):
        tokenizer(batch["text"], truncation=True, max_length=2)
        return batch

    plain = Dataset.from_dict({"text": texts})
    for source in (plain, plain.with_transform(truncating)):
        rows = prepare_dataset(source, tokenizer)["input_ids"]
        assert tokenizer.batch_decode(list(rows), skip_special_tokens=True) == texts
