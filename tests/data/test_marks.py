"""What the data says about its own training is applied or refused, in a record, a turn and a part."""

import json

import pandas as pd
import pytest
from datasets import Dataset

from axo_core import prepare_dataset
from tests.data.chats import BARE, REASONING, merging_tokenizer, trained, turns
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
END = "<|im_end|>"
USER = {"role": "user", "content": "q"}
NO = [{"train": False}, {"weight": 0}, {"loss_weight": 0.0}, {"loss_scale": 0}, {"loss": "false"}, {"masked": True}]
NO += [{"step_loss_mask": 0}, {"Training": False}, {"loss": True, "loss_scale": 0}]


def said(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def part(text, **keys):
    return {"type": "text", "text": text, **keys}


def call(name, **keys):
    return {"role": "tool_call", "content": json.dumps({"name": name, "arguments": {}}), **keys}


def called(name):
    return f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>'


def targets(*messages, tokenizer=TOKENIZER, **options):
    (row,) = prepare_dataset([{"messages": list(messages)}], tokenizer, **options)
    return trained(tokenizer, row)


@pytest.mark.parametrize("mark", NO, ids=str)
def test_a_marked_turn_or_part_is_masked(mark):
    assert targets(USER, said("bad", **mark), USER, said("good")) == ["good" + END]
    assert targets(USER, said([part("a "), part("bad", **mark), part(" b")])) == ["a ", " b" + END]
    assert targets(USER, said([part("bad", **mark)]), USER, said("good")) == ["good" + END]


@pytest.mark.parametrize("template", [*BARE, "reasoning"])
@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_a_masked_part_leaves_the_tokens_and_the_other_labels(template, kind):
    tokenizer = merging_tokenizer(kind, BARE.get(template, REASONING))
    parts = [part("  the cat ", train=False), part("sat 42"), part(" model user", train=False), part(" 3.5\n")]
    whole = "".join(each["text"] for each in parts)
    plain, masked = prepare_dataset([{"messages": [USER, said(each)]} for each in (whole, parts)], tokenizer)
    assert masked["input_ids"] == plain["input_ids"]
    kept, everything = ("".join(trained(tokenizer, row)).replace(" ", "") for row in (masked, plain))
    assert kept == everything.replace("thecat", "").replace("modeluser", "") != everything


def test_train_detail_trains_only_its_ranges():
    ranges = [{"begin_offset": 0, "end_offset": 2, "train": False}, {"begin_offset": 3, "end_offset": 5, "train": True}]
    for store in (list, Dataset.from_list, pd.DataFrame):
        records = store([{"messages": [USER, said("abcdefgh", train_detail=ranges)]}, {"messages": turns("q", "a")}])
        assert [trained(TOKENIZER, row) for row in prepare_dataset(records, TOKENIZER)] == [["def", END], ["a" + END]]


def test_masked_reasoning_and_a_mask_after_a_thought():
    parts = [{"type": "reasoning", "text": "hm", "train": False}, part("yes")]
    assert targets(USER, said(parts), chat_template="chatml") == ["<think>\n", "\n</think>\nyes" + END]
    parts = [part("<think>hm</think> "), part("no", train=False), part("yes")]
    assert targets(USER, said(parts), chat_template=REASONING) == ["hm\n</think>\n\n", "yes" + END]


def test_marks_hold_when_all_tokens_are_trained():
    hidden = {"role": "user", "content": "secret", "weight": 0}
    found = targets(hidden, said("bad", weight=0), USER | {"train": True}, said("good"), train_on="all")
    after_bad = f"\n<|im_start|>user\nq{END}\n<|im_start|>assistant\ngood{END}\n"
    assert found == ["<|im_start|>user\n", END + "\n<|im_start|>assistant\n", after_bad]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([USER, said("a", loss_scale=2)], "loss_scale must be 0 or 1"),
        ([USER, said([part("a", loss_weight=0.5)])], "loss_weight must be 0 or 1"),
        ([USER, said("a", token_weights=[1, 2])], "token_weights=.* would not be applied"),
        ([USER, said("a", mask=True)], "mask=True would not be applied"),
        ([USER | {"train": True}, said("a")], r"turn 1 \(user\) is marked to be trained"),
        ([USER | {"images": ["cat.png"]}, said("a")], "'images' would be left out"),
        ([USER, said("a", train_detail=[{"begin_offset": 5, "end_offset": 9, "train": True}])], "within the text"),
        ([USER, call("f"), call("g", weight=0)], "a tool call is marked as untrained"),
    ],
)
def test_what_cannot_be_applied_is_refused_until_it_is_ignored(messages, cause):
    with pytest.raises(ValueError, match=f"^row 0: .*{cause}"):
        targets(*messages, chat_template="chatml")
    keys = ["loss_scale", "loss_weight", "token_weights", "mask", "train", "images", "train_detail", "weight"]
    assert targets(*messages, chat_template="chatml", ignore_keys=keys) in (
        ["a" + END],
        [f"{called('f')}\n{called('g')}{END}"],
    )


def test_metadata_passes():
    result = {"role": "tool", "content": {"weight": 70, "train": "ICE"}, "created_at": 5}
    messages = [
        USER | {"weight": 0, "id": 1},
        call("f"),
        result,
        said([part("a", annotations=[])], weight=1, images=[]),
    ]
    record = {"messages": messages, "loss": 2.5, "weight": 1, "body_weight": 70, "label": 1, "mask": "User", "id": 0}
    for ignored in ([], ["weight"]):
        (row,) = prepare_dataset([record], TOKENIZER, chat_template="chatml", ignore_keys=ignored)
        assert trained(TOKENIZER, row) == [called("f") + END, "a" + END]
        assert '"weight": 70' in TOKENIZER.decode(row["input_ids"])


@pytest.mark.parametrize("shape", [{"text": "a"}, {"prompt": "q", "completion": "a"}, {"input_ids": [5, 6]}], ids=str)
def test_a_records_own_weight(shape, capsys):
    assert (
        len(prepare_dataset([shape | {"weight": 0}, shape | {"weight": 1}, shape | {"train": False}], TOKENIZER)) == 1
    )
    assert "dropped 1 row: its weight marks it as not to be trained" in capsys.readouterr().err
    for key, value in {"weight": 0.5, "loss_mask": [0, 1], "chat_template_kwargs": {"enable_thinking": False}}.items():
        with pytest.raises(ValueError, match=f"^row 0: {key}=.*would not be applied.*ignore_keys"):
            prepare_dataset([shape | {key: value}], TOKENIZER)
        assert len(prepare_dataset([shape | {key: value}], TOKENIZER, ignore_keys=[key])) == 1


def test_a_conversation_does_not_lose_its_images():
    with pytest.raises(ValueError, match="'images' would be left out"):
        prepare_dataset([{"messages": turns("What is this?", "A cat."), "images": ["cat.png"]}], TOKENIZER)


def test_a_compared_response_cannot_be_masked_in_part():
    partly = [said([part("so", train=False), part(" yes")])]
    for record in ({"chosen": partly, "rejected": "no"}, {"responses": [partly, "no"], "scores": [1, 0]}):
        with pytest.raises(ValueError, match="responses are compared whole"):
            prepare_dataset([{"prompt": "q", **record}], TOKENIZER)


@pytest.mark.parametrize("bad", [False, "False", 0, 0.0, "0", -1, "undesirable"], ids=repr)
@pytest.mark.parametrize("columns", [None, {"completion": "completion"}])
def test_a_bad_answer_is_refused(bad, columns):
    records = [{"prompt": "q", "completion": "a", "label": label} for label in (1, bad)]
    with pytest.raises(ValueError, match=r"^row 1: label=.* marks this answer as a bad one"):
        prepare_dataset(records, TOKENIZER, columns=columns)
    assert len(prepare_dataset(records, TOKENIZER, ignore_keys=["label"])) == 2
    assert len(prepare_dataset([{"text": "A dull film.", "label": bad}], TOKENIZER)) == 1


@pytest.mark.parametrize(
    ("entries", "written"),
    [
        ([call("f"), call("g")], f"{called('f')}\n{called('g')}"),
        ([said("I look."), call("f")], f"I look.\n{called('f')}"),
        (
            [said("I look."), said(None, tool_calls=[{"name": "f"}]), call("g")],
            f"I look.\n{called('f')}\n{called('g')}",
        ),
        ([said("", reasoning_content="Hm."), call("f")], f"<think>\nHm.\n</think>\n{called('f')}"),
        ([said("", reasoning_content="Hm."), said("Yes.")], "<think>\nHm.\n</think>\nYes."),
        ([said("Wrong.", loss=False), call("f")], f"\n{called('f')}"),
    ],
)
def test_thoughts_and_calls_in_a_row_are_one_turn(entries, written):
    result = {"role": "tool_response", "content": "1"}
    assert targets(USER, *entries, result, said("a"), chat_template="chatml") == [written + END, "a" + END]
