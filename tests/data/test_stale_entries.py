"""Whatever the data package stores follows what it was made from."""

import importlib
import json
from dataclasses import dataclass, field

import pytest
from datasets import ClassLabel, Dataset, Features, Value
from tokenizers import processors

from axo_core import prepare_dataset
from axo_core.checkpoint.fingerprint import difference, fingerprint
from axo_core.data.derived import as_pairs
from axo_core.data.encode import Encoder
from axo_core.data.length_limit import fit_dataset
from tests.data.chats import trained
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
CHAT = [{"prompt": "q", "completion": "a"}]
USES = {
    "prepare": (lambda n: {"input_ids": [n, n]}, lambda data: prepare_dataset(data, TOKENIZER)),
    "fit": (lambda n: {"input_ids": [n] * 5}, lambda data: fit_dataset(data, 2, "truncate")),
    "pairs": (
        lambda n: {"prompt_ids": [n], "response_ids": [[n], [3]], "scores": [1.0, 0.0]},
        lambda data: as_pairs(data, "groups"),
    ),
}


@pytest.mark.parametrize("use", USES)
def test_rows_that_changed_under_one_fingerprint(use):
    row, make = USES[use]
    for token in (7, 8):
        data = Dataset.from_list([row(token)]).map(lambda each: each, new_fingerprint="by-hand", keep_in_memory=True)
        assert make(data)[0]["input_ids"] == [token, token]


@pytest.mark.parametrize("use", USES)
def test_a_transform_that_reads_a_file(use, tmp_path):
    (row, make), path = USES[use], tmp_path / "token"
    plain = Dataset.from_list([row(5)])

    def transform(batch):
        return {name: [value] for name, value in row(int(path.read_text())).items()}

    data = plain.with_transform(transform)
    for token in (7, 8):
        path.write_text(str(token))
        assert make(data)[0]["input_ids"] == [token, token]


def test_equal_rows_are_found_again_and_a_classes_name_counts(capsys):
    for name, cached in (("yes", False), ("yes", True), ("no", False)):
        features = Features({"prompt": Value("string"), "completion": ClassLabel(names=[name])})
        data = Dataset.from_dict({"prompt": ["class?"], "completion": [0]}, features)
        assert trained(TOKENIZER, prepare_dataset(data, TOKENIZER)[0]) == [f"{name}<|im_end|>"]
        assert ("(cached)" in capsys.readouterr().err) == cached


def test_a_variable_whose_repr_hides_its_change():
    @dataclass
    class Greeting:
        word: str = field(repr=False)

    template = "{{ greeting.word }}" + TOKENIZER.chat_template
    for word in ("one", "two"):
        (row,) = prepare_dataset(
            CHAT, TOKENIZER, chat_template=template, chat_template_kwargs={"greeting": Greeting(word)}
        )
        assert TOKENIZER.decode(row["input_ids"]).startswith(word)


def test_a_template_file_that_is_edited(tmp_path):
    for word in ("one", "two"):
        (tmp_path / "chat.jinja").write_text(word + TOKENIZER.chat_template)
        (row,) = prepare_dataset(CHAT, TOKENIZER, chat_template=str(tmp_path / "chat.jinja"))
        assert TOKENIZER.decode(row["input_ids"]).startswith(word)


def test_a_tokenizer_class_that_is_edited(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for method, expected in (("upper", "AB CD"), ("capitalize", "Ab cd")):
        (tmp_path / "own_tokenizer.py").write_text(
            "from transformers import PreTrainedTokenizerFast\n"
            "class Own(PreTrainedTokenizerFast):\n"
            "    def __call__(self, texts, **options):\n"
            f"        return super().__call__([text.{method}() for text in texts], **options)\n"
        )
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("own_tokenizer"))
        tokenizer = module.Own(tokenizer_object=tiny_tokenizer().backend_tokenizer)
        assert tokenizer.decode(prepare_dataset([{"text": "ab cd"}], tokenizer)[0]["input_ids"]) == expected


def test_the_post_processor_which_moves_offsets_and_the_ignored_keys(capsys):
    tokenizer, records = tiny_tokenizer(), [{"text": "offsets", "id": 1}]
    prepare_dataset(records, tokenizer)
    prepare_dataset(records, tokenizer, ignore_keys=["id"])
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    prepare_dataset(records, tokenizer)
    assert "(cached)" not in capsys.readouterr().err


def test_a_file_that_is_written_while_it_is_read_leaves_no_entry(tmp_path, monkeypatch):
    path, batches = tmp_path / "a.jsonl", Encoder.batches
    path.write_text(json.dumps({"text": "old"}))

    def overwritten_first(self, records, **options):
        path.write_text(json.dumps({"text": "newer"}))
        return batches(self, records, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "batches", overwritten_first)
        with pytest.raises(ValueError, match="changed while it was being read"):
            prepare_dataset(str(path), TOKENIZER)
    path.write_text(json.dumps({"text": "old"}))
    assert trained(TOKENIZER, prepare_dataset(str(path), TOKENIZER)[0]) == ["old<|im_end|>"]


def test_a_stream_follows_its_tokenizer():
    tokenizer = tiny_tokenizer()
    stream = prepare_dataset(Dataset.from_list([*CHAT]).to_iterable_dataset(), tokenizer)
    assert trained(tokenizer, next(iter(stream))) == ["a<|im_end|>"]
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<end>")
    assert trained(tokenizer, next(iter(stream))) == ["a<end>"]


@pytest.mark.parametrize("store", [list, Dataset.from_list])
def test_a_checkpoints_fingerprint_covers_the_masks(store):
    before, after = (store([{"input_ids": [5, 6, 7], "completion_mask": mask}]) for mask in ([0, 1, 1], [0, 0, 1]))
    assert difference(fingerprint(before), fingerprint(after)) == "the samples differ in their completion_mask"
