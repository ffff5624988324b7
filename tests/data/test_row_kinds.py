"""What holds for a language model's samples holds for every other kind of row."""

import pytest

from axo_core import prepare_dataset
from tests.data.chats import turns
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
KINDS = ["prompts_only", "unpaired", "classify"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_of_a_turn_can_be_ignored(kind):
    plain = turns("q", "a")
    records = [{"messages": [plain[0] | {"weight": 70}, plain[1]], "label": True}]
    with pytest.raises(ValueError, match="name 'weight' in ignore_keys"):
        prepare_dataset(records, TOKENIZER, **{kind: True})
    (row,) = prepare_dataset(records, TOKENIZER, ignore_keys=["weight"], **{kind: True})
    (expected,) = prepare_dataset([{"messages": plain, "label": True}], TOKENIZER, **{kind: True})
    ids = "input_ids" if kind == "classify" else "prompt_ids"
    assert row[ids] == expected[ids]


@pytest.mark.parametrize("kind", KINDS)
def test_half_of_a_character_is_refused_with_its_row(kind):
    records = [{"messages": turns(question, "a"), "label": True} for question in ("whole", "cut \ud83d")]
    with pytest.raises(ValueError, match="row 1: the text has half of a character"):
        prepare_dataset(records, TOKENIZER, **{kind: True})


def test_a_labelled_row_does_not_change_how_later_rows_are_read():
    labelled = {"prompt": "q", "completion": "a", "label": True}
    group = {"prompt": "q", "responses": [turns("q", "a", "b", "c")[1:], "d"], "scores": [1, 0]}
    for records in ([group, labelled], [labelled, group]):
        with pytest.raises(ValueError, match="a response has several turns"):
            prepare_dataset(records, TOKENIZER, unpaired=True)
