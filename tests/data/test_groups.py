"""Scored groups, as text and as tokens."""

import csv
import json

import pytest

from axo_core import prepare_dataset
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
GROUP = {"prompt": "2+2?", "responses": ["4", "four", "5"], "scores": [1, 0.5, 0]}
TURNS = {"messages": [{"role": "user", "content": "2+2?"}], "responses": GROUP["responses"], "scores": GROUP["scores"]}


def as_csv(path):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([GROUP, [x if isinstance(x, str) else json.dumps(x) for x in GROUP.values()]])
    return path


@pytest.mark.parametrize("form", ["prompt", "messages", "csv", "tokens"])
def test_every_form_gives_one_prompt_and_its_responses(tmp_path, form):
    sources = {"prompt": [GROUP], "messages": [TURNS], "csv": as_csv(tmp_path / "groups.csv")}
    (row,) = prepare_dataset(sources.get(form) or prepare_dataset([GROUP], TOKENIZER).to_list(), TOKENIZER)
    assert TOKENIZER.decode(row["prompt_ids"]) == "<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n"
    assert [TOKENIZER.decode(ids) for ids in row["response_ids"]] == ["4<|im_end|>", "four<|im_end|>", "5<|im_end|>"]
    assert row["scores"] == [1, 0.5, 0]


@pytest.mark.parametrize("responses", [["same start a", "same start b"], ["alone"]])
def test_a_prefix_that_responses_share_stays_in_each(responses):
    (row,) = prepare_dataset([GROUP | {"responses": responses, "scores": [1.0] * len(responses)}], TOKENIZER)
    assert [TOKENIZER.decode(ids[:-1]) for ids in row["response_ids"]] == responses


def test_the_limit_is_for_each_response_with_its_prompt():
    long = GROUP | {"responses": ["4", "4" * 50, "5"]}
    assert len(prepare_dataset([GROUP, long], TOKENIZER, max_seq_length=30)) == 1
    (row,) = prepare_dataset([long], TOKENIZER, max_seq_length=30, excess_length_strategy="truncate")
    assert len(row["prompt_ids"]) + max(map(len, row["response_ids"])) == 30


def test_released_shapes_come_first():
    (row,) = prepare_dataset([GROUP | {"completion": "4"}], TOKENIZER)
    assert "labels" in row


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [1, 0]}, "3 responses and needs a number for each"),
        ({"scores": [1, None, 0]}, "needs a number for each"),
        ({"scores": ["good", "bad", "bad"]}, "needs a number for each"),
        ({"responses": "4"}, "must be a list"),
    ],
)
def test_a_bad_group_names_its_place(tmp_path, change, message):
    (path := tmp_path / "groups.jsonl").write_text(f"{json.dumps(GROUP)}\n{json.dumps(GROUP | change)}\n")
    with pytest.raises(ValueError, match=f"line 2.*{message}"):
        prepare_dataset(path, TOKENIZER)
