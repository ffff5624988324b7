"""`prompts_only` makes a prompt of every shape that has one, and keeps the source's columns."""

import pytest

from axo_core import prepare_dataset
from tests.tiny import tiny_tokenizer

HI, YES, NO = (
    {"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Yes"), ("assistant", "No"))
)
SYSTEM = {"role": "system", "content": "Be brief."}


def asking(turns):
    return tiny_tokenizer().apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("record", "turns"),
    [
        ({"question": "Hi"}, [HI]),
        ({"problem": "Hi", "solution": "Long", "answer": "1", "label": False}, [HI]),
        ({"prompt": [SYSTEM, HI], "completion": [YES]}, [SYSTEM, HI]),
        ({"system": "Be brief.", "instruction": "H", "input": "i"}, [SYSTEM, {"role": "user", "content": "H\n\ni"}]),
        ({"messages": [HI, YES, HI, NO]}, [HI, YES, HI]),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, [HI]),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, [HI]),
        ({"chosen": [HI, YES], "rejected": [HI, NO]}, [HI]),
        ({"prompt": "Hi", "responses": ["a", "b"], "scores": [1, 0]}, [HI]),
    ],
)
def test_each_shape(record, turns):
    (row,) = prepare_dataset([record], tiny_tokenizer(), prompts_only=True)
    assert row == {**record, "prompt": turns, "prompt_ids": asking(turns), "length": len(asking(turns))}


def test_tokens_are_cut_before_their_last_answer():
    record = {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, -100, 8, 9], "answer": "x"}
    (row,) = prepare_dataset([record], tiny_tokenizer(), prompts_only=True)
    assert row == {"answer": "x", "prompt_ids": [5, 6, 7], "length": 3}


def test_sources_with_other_columns_are_mixed_and_long_or_empty_prompts_dropped(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(f"q,result\nHi,3\n{'long' * 9},4\n ,5\n")
    (tmp_path / "b.jsonl").write_text('{"prompt": "Hi", "tests": ["a"]}\n{"prompt": "Hi", "level": 2}\n')
    sources = [{"path": tmp_path / "a.csv", "columns": {"prompt": "q", "answer": "result"}}, tmp_path / "b.jsonl"]
    data = prepare_dataset(sources, tiny_tokenizer(), prompts_only=True, max_seq_length=30)
    assert [(row["answer"], row["tests"], row["level"]) for row in data] == [
        (3, None, None),
        (None, ["a"], None),
        (None, None, 2),
    ]
    assert "5 rows read, 3 kept" in capsys.readouterr().err


def test_the_cache_tells_prompts_from_samples_and_plain_text_is_refused():
    records = [{"question": "Hi", "answer": "Yes"}]
    assert "labels" in prepare_dataset(records, tiny_tokenizer()).column_names
    assert "labels" not in prepare_dataset(records, tiny_tokenizer(), prompts_only=True).column_names
    with pytest.raises(ValueError, match="is known as a prompt"):
        prepare_dataset([{"text": "Hi"}], tiny_tokenizer(), prompts_only=True)
