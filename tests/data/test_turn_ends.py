"""A sample has one start token, and each answer one stop token, whatever the data and the template spell."""

import pytest

from axo_core import prepare_dataset
from axo_core.cli.datasets import DataOptions
from axo_core.data.prepare import prepare_mixture
from tests.data.chats import BARE, REASONING, merging_tokenizer, trained, turns
from tests.tiny import tiny_tokenizer


@pytest.mark.parametrize(("template", "stop"), [("none", "</s>"), ("plain", "</s>"), (BARE["llama"], "<|eot|>")])
@pytest.mark.parametrize("after", ["", "\n"])
def test_tokens_that_the_data_spells_are_not_doubled(template, stop, after):
    tokenizer = merging_tokenizer()
    records = [{"prompt": "Hi", "completion": "Yes"}, {"prompt": "<s>Hi", "completion": f"Yes{stop}{after}"}]
    bare, spelled = prepare_dataset(records, tokenizer, chat_template=template)
    assert spelled == bare
    assert trained(tokenizer, spelled) == ["Yes" + stop]


def test_a_formatted_conversation_stays_as_it_is():
    tokenizer, texts = merging_tokenizer(), ("<s>Q: a\nA:", " b</s>\n", "Q: c\nA:", " d</s>")
    (row,) = prepare_dataset([{"messages": turns(*texts)}], tokenizer, chat_template="none")
    assert tokenizer.decode(row["input_ids"]) == "".join(texts)
    assert trained(tokenizer, row) == [" b</s>", " d</s>"]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_template_without_a_stop_token_gets_one(train_on):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    tokenizer = tiny_tokenizer(template)
    (row,) = prepare_dataset([{"prompt": "q", "completion": "a"}], tokenizer, train_on=train_on)
    assert trained(tokenizer, row) == ["user: q\nassistant: " * (train_on == "all") + "a\n<|im_end|>"]


def test_a_transcript_that_stops_where_the_other_runs_on_teaches_stopping(capsys):
    tokenizer, start = tiny_tokenizer(), "Human: Peru's capital?\n\nAssistant:"
    ends = [(" Lima.", " Lima. Buy my course."), (" Lima. It is large.", " Lima."), ("", " Lima.")]
    rows = prepare_dataset([{"chosen": start + a, "rejected": start + b} for a, b in ends], tokenizer)
    assert [trained(tokenizer, row) + trained(tokenizer, row, "rejected_") for row in rows] == [
        ["<|im_end|>", " Buy my course.<|im_end|>"],
        [" It is large.<|im_end|>", "<|im_end|>"],
    ]
    assert "dropped 1 row: a response is empty (first: row 2)" in capsys.readouterr().err


def test_reasoning_that_the_template_drops_from_earlier_turns_is_trained_by_default():
    tokenizer = tiny_tokenizer(REASONING)
    records = [{"messages": turns("a", f"<think>one {n}</think>b", "c", f"<think>two {n}</think>d")} for n in (0, 1)]
    rows = prepare_dataset([records[0], {"messages": turns("a", "b", "c", "d")}], tokenizer)
    assert [trained(tokenizer, row) for row in rows][:2] == [
        ["one 0\n</think>\n\nb<|im_end|>"],
        ["two 0\n</think>\n\nd<|im_end|>"],
    ]
    assert len(rows) == 3
    assert len(prepare_dataset(records, tokenizer, train_on="assistant")) == 2
    for seed in range(4):  # a conversation's turns are held out together
        sides = prepare_mixture(records, DataOptions("unused").encoder(tokenizer, 512, None), None, seed).split(0.5)
        numbers = [{trained(tokenizer, row)[0][4] for row in side} for side in sides]
        assert numbers in ([{"0"}, {"1"}], [{"1"}, {"0"}])
