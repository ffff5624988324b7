import json
import random

import numpy as np
import pandas as pd
import pytest

from axo_core import prepare_dataset
from tests.data.chats import BARE, REASONING, WORDS, merging_tokenizer, trained, turns
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
END = "<|im_end|>"


def one(record, **options):
    (row,) = prepare_dataset([record], TOKENIZER, **options)
    return row


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "q\n\nx"}, {"from": "gpt", "value": "a"}]},
        {" Messages": [{"Role": " USER ", "Content ": "q\n\nx"}, {"ROLE": "Assistant", "content": "a"}]},
        {"messages": turns([{"type": "text", "text": "q\n"}, {"type": "text", "text": "\nx"}], [{"text": "a"}])},
        {"messages": json.dumps(turns("q\n\nx", "a"))},
        {"messages": repr(turns("q\n\nx", "a"))},
        {"messages": turns("q\n\nx"), "response": "a"},
        {"instruction": "q", "input": "x", "output": "a", "text": "a rendering that is not used"},
        {"instruction": "q\n\nx", "input": float("nan"), "output": "a"},
        {"input": "q\n\nx", "output": "a"},
        {"question": "q", "context": "x", "answer": "a"},
        {"prompt": "q\n\nx", "completion": "a"},
        {"prompt": turns("q\n\nx"), "completion": [{"role": "assistant", "content": "a"}]},
    ],
)
def test_every_shape_gives_the_same_row(record):
    row = one(record)
    assert row["input_ids"] == TOKENIZER.apply_chat_template(turns("q\n\nx", "a"))["input_ids"]
    assert trained(TOKENIZER, row) == ["a" + END]


def test_an_answer_that_looks_like_a_turn_is_text():
    answer = json.dumps(turns("x")[0])
    assert trained(TOKENIZER, one({"question": "q", "answer": answer})) == [answer + END]


def test_system_and_history_columns():
    row = one({"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"})
    assert row == one({"messages": [{"role": "system", "content": "s"}, *turns(*"abcd")]})


@pytest.mark.parametrize(("history", "learnt"), [(None, "d"), ([], "d"), ([["x", "y"]], "yd")])
def test_assistant_turns_in_a_prompt_are_context(history, learnt):
    row = one({"history": history, "prompt": turns(*"abc"), "completion": "d"})
    assert trained(TOKENIZER, row) == [answer + END for answer in learnt]


def test_columns_choose_the_shape_and_the_rest_is_reported(capsys):
    record = {"Frage": "q", "Antwort": "a", "text": "t", "id": 7}
    expected = one({"question": "q", "answer": "a"})
    assert one(record, columns={"prompt": "frage", "completion": "Antwort"}) == expected
    assert "columns not used: ['text', 'id']" in capsys.readouterr().err
    assert one(record, columns={"Frage": "question", "Antwort": "answer"}) == expected
    assert trained(TOKENIZER, one({"question": "q", "answer": "a", "text": "t"}, columns={"text": "text"})) == [
        "t" + END
    ]


def test_the_three_ways_to_write_a_tool_call_agree():
    function, call = {"name": "add", "parameters": {}}, {"name": "add", "arguments": {"a": 1, "b": "é"}}
    as_string = {"name": "add", "arguments": json.dumps(call["arguments"])}
    answer = {"role": "assistant", "content": "3"}
    rows = [
        one(record, chat_template="chatml")
        for record in (
            {
                "messages": [
                    *turns("q"),
                    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": as_string}]},
                    {"role": "tool", "tool_call_id": "1", "content": {"sum": 3}},
                    answer,
                ],
                "tools": [{"type": "function", "function": function}],
            },
            {
                "messages": [
                    *turns("q"),
                    {"role": "assistant", "function_call": as_string},
                    {"role": "function", "name": "add", "content": '{"sum": 3}'},
                    answer,
                ],
                "functions": [function],
            },
            {
                "conversations": [
                    {"from": "human", "value": "q"},
                    {"from": "function_call", "value": json.dumps(call)},
                    {"from": "observation", "value": '{"sum": 3}'},
                    {"from": "gpt", "value": "3"},
                ],
                "tools": json.dumps([function]),
            },
        )
    ]
    assert rows[0] == rows[1] == rows[2]
    called = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": "é"}}</tool_call>'
    assert trained(TOKENIZER, rows[0]) == [called + END, "3" + END]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"foo": "a", "bar": "b"}, r"\['foo', 'bar'\] match no known shape"),
        ({"question": "q", "answer": "a", "response": "b"}, "'answer' and 'response' could each be the completion"),
        ({"prompt": "q", "chosen": "a", "output": "a"}, "needs both"),
        ({"prompt": "q", "completion": "a", "label": False}, "bad one"),
        ({"question": "q", "answer": ["a", "b"]}, "completion must be text or turns"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role 'narrator'"),
        ({"messages": [{"role": "user", "contnet": "a"}]}, "no 'content'.*contnet"),
        ({"messages": turns([{"type": "image_url", "image_url": {}}], "a")}, "not text"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "{a"}}]}, "must be JSON"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "0 or 1"),
        ({"messages": turns("q", "a"), "tools": ["look"]}, "must be JSON"),
        ({"history": 5, "prompt": "q", "output": "a"}, "history must hold"),
        ({"text": "cut \ud83d"}, "half of a character"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "pairs are mixed with other rows"),
        ({"chosen": turns("q", "a"), "rejected": turns("r", "b")}, "must share its prompt"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "already shifted"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7]}, "2 values, but there are 3 tokens"),
        ({"input_ids": [5, 6, 7], "labels": [-1, 6, 7]}, "with -100"),
        ({"input_ids": [[5, 6, 7]]}, "flat list"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ("just text", "must be an object"),
    ],
)
def test_a_malformed_record_is_an_error_that_names_it(record, cause):
    with pytest.raises(ValueError, match=f"^row 1: .*{cause}"):
        prepare_dataset([{"text": "fine"}, record], TOKENIZER)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"question": "q", "answer": None}, "a response is empty"),
        ({"question": " ", "answer": "a"}, "the prompt is empty"),
        ({"messages": turns(None, "a")}, "the prompt is empty"),
        ({"messages": turns("q")}, "there is no assistant turn"),
        ({"text": "\n"}, "the text is empty"),
        ({"input_ids": [5, 6], "labels": [5, -100]}, "there is no trainable token"),
    ],
)
def test_a_record_with_nothing_to_learn_is_dropped_and_counted(record, reason, capsys):
    assert len(prepare_dataset([{"text": "fine"}, record], TOKENIZER)) == 1
    report = capsys.readouterr().err
    assert "2 rows read, 1 kept, 0 cut, 1 dropped" in report
    assert f"dropped 1 row: {reason} (first: row 1)" in report
    with pytest.raises(ValueError, match=f"(?s)No row .* trainable token.*{reason}"):
        prepare_dataset([record], TOKENIZER)


def test_tokenised_rows_lose_their_padding_and_keep_their_masks():
    record = {
        "input_ids": [0, 5, 6, 7],
        "attention_mask": [0, 1, 1, 1],
        "completion_mask": [0, 0, 1, 1],
        "w": [1, 2, 3, 4],
    }
    assert one(record, keep_columns=["w"]) == {
        "input_ids": [5, 6, 7],
        "labels": [-100, 6, 7],
        "w": [2, 3, 4],
        "length": 3,
    }


def test_shifted_labels_are_moved_back():
    assert one({"input_ids": [5, 6, 7, 8], "shift_labels": [-100, 7, 8, -100]})["labels"] == [-100, -100, 7, 8]


def test_packed_rows_keep_their_boundaries():
    for boundaries in ({"position_ids": [0, 1, 2, 0, 1]}, {"seq_lengths": [3, 2]}):
        assert one({"input_ids": [5, 6, 7, 8, 9], **boundaries})["position_ids"] == [0, 1, 2, 0, 1]


def prompt_size(row):
    sizes = {next(i for i, label in enumerate(row[side]) if label != -100) for side in ("labels", "rejected_labels")}
    (size,) = sizes
    assert size >= 1
    assert row["input_ids"][:size] == row["rejected_input_ids"][:size]
    assert row["length"] == len(row["input_ids"]) + len(row["rejected_input_ids"]) - size + 1
    return size


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "so yes", "rejected": "so no"},
        {"instruction": "q", "input": "", "output": "unused", "chosen": "so yes", "rejected": "so no"},
        {"prompt": turns("q"), "chosen": turns("q", "so yes")[1:], "rejected": turns("q", "so no")[1:]},
        {"chosen": turns("q", "so yes"), "rejected": turns("q", "so no")},
        {
            "prompt": "q",
            "chosen": turns("q", "so yes"),
            "rejected": turns("q", "so no"),
            "messages": turns("q", "so yes"),
        },
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "so yes"},
            "rejected": {"from": "gpt", "value": "so no"},
        },
    ],
)
def test_every_preference_shape_gives_the_same_pair(record):
    row = one(record)
    assert row["input_ids"] == TOKENIZER.apply_chat_template(turns("q", "so yes"))["input_ids"]
    assert row["rejected_input_ids"] == TOKENIZER.apply_chat_template(turns("q", "so no"))["input_ids"]
    assert (trained(TOKENIZER, row), trained(TOKENIZER, row, "rejected_")) == (["so yes" + END], ["so no" + END])
    prompt_size(row)


def test_the_prompt_of_two_texts_is_their_common_start_in_tokens():
    tokenizer = merging_tokenizer()
    (row,) = prepare_dataset([{"chosen": "the cat assistant", "rejected": "the cat a"}], tokenizer)
    assert tokenizer.decode(row["input_ids"][: prompt_size(row)]) == "<s>the cat"
    assert trained(tokenizer, row) == [" assistant</s>"]


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("template", [*BARE.values(), REASONING, "none"], ids=[*BARE, "reasoning", "none"])
def test_pairs_share_a_prompt_and_train_each_whole_response(template, kind):
    rng, tokenizer = random.Random(0), merging_tokenizer(kind)

    def text(word):
        return "".join([*rng.choices(WORDS, k=rng.randint(0, 2)), word, *rng.choices(WORDS, k=rng.randint(0, 2))])

    records = [
        {"prompt": turns(*[text("Q") for _ in range(rng.choice([1, 3]))]), "chosen": text("Y"), "rejected": text("N")}
        for _ in range(30)
    ]
    for record, row in zip(records, prepare_dataset(records, tokenizer, chat_template=template), strict=True):
        prompt_size(row)
        for side, response in (("", record["chosen"]), ("rejected_", record["rejected"])):
            (run,) = trained(tokenizer, row, side)
            assert response.strip() in run
            assert "Q" not in run


def test_useless_pairs_are_dropped_and_counted(capsys):
    sides = [("a", "b"), ("a", "a"), ("a", "a "), ("", "b"), ("a", None)]
    records = [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    records += [{"chosen": "model:", "rejected": "model: cat"}, {"chosen": "the", "rejected": "cat"}]
    assert len(prepare_dataset(records, merging_tokenizer(chat_template=BARE["llama"]))) == 1
    report = capsys.readouterr().err
    assert "dropped 2 rows: the chosen and the rejected response are identical" in report
    assert "dropped 3 rows: a response is empty" in report
    assert "dropped 1 row: the chosen and the rejected text share no prompt" in report


def test_a_pair_whose_prompt_is_rendered_two_ways_is_refused():
    record = {"system": "s", "chosen": turns(*"abcd"), "rejected": turns(*"ax")}
    with pytest.raises(ValueError, match=r"row 0: .*renders the prompt differently"):
        prepare_dataset([record], merging_tokenizer(chat_template=BARE["mistral"]))


def test_tokenised_pairs_get_one_prompt():
    record = {"input_ids": [5, 6, 7, 8], "rejected_input_ids": [5, 6, 7, 9, 9]}
    assert prompt_size(one(record)) == 3
    assert prompt_size(one({**record, "prompt_attention_mask": [1, 1, 0, 0]})) == 2


@pytest.mark.parametrize("missing", [np.float32("nan"), pd.NA, pd.NaT], ids=str)
def test_a_missing_value_from_pandas_is_not_trained_as_its_name(missing):
    (row,) = prepare_dataset([{"question": "q", "answer": answer} for answer in (missing, "a")], TOKENIZER)
    assert trained(TOKENIZER, row) == ["a<|im_end|>"]


def test_an_array_is_not_trained_as_its_printout():
    with pytest.raises(ValueError, match="row 0: the text must be text"):
        prepare_dataset([{"text": np.array(["a", "b"])}], TOKENIZER)


def test_a_weight_may_be_text_or_missing():
    weights = {"a": "0", "b": "1", "c": float("nan")}
    answers = [{"role": "assistant", "content": text, "weight": weight} for text, weight in weights.items()]
    messages = [turn for answer in answers for turn in ({"role": "user", "content": "q"}, answer)]
    (row,) = prepare_dataset([{"messages": messages}], TOKENIZER)
    assert trained(TOKENIZER, row) == ["b<|im_end|>", "c<|im_end|>"]
