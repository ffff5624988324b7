import pytest
from datasets import Dataset

from axo_core import prepare_dataset
from axo_core.data.length_limit import fit_dataset
from tests.data.chats import trained
from tests.tiny import pair_rows, tiny_tokenizer, token_rows

TOKENIZER = tiny_tokenizer()
OPENING = len(TOKENIZER.encode("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"))
SHORT, LONG = {"question": "q", "answer": "a"}, {"question": "q", "answer": "a" * 40}


def test_a_long_conversation_is_dropped_by_default(capsys):
    assert len(prepare_dataset([SHORT, LONG], TOKENIZER, max_seq_length=40)) == 1
    assert f"1 row: longer than max_seq_length=40 ({OPENING + 42} tokens lost; first: row 1)" in capsys.readouterr().err


def test_long_text_is_split_by_default(capsys):
    rows = prepare_dataset([{"text": "abcdefghij", "id": 7}], TOKENIZER, max_seq_length=4, keep_columns=["id"])
    assert [(*trained(TOKENIZER, row), row["id"]) for row in rows] == [("abcd", 7), ("efgh", 7), ("ij<|im_end|>", 7)]
    assert "1 row read, 1 kept, 1 cut, 0 dropped" in capsys.readouterr().err


def test_raise_names_the_row():
    with pytest.raises(ValueError, match=f"^row 1 has {OPENING + 42} tokens, more than max_seq_length=40"):
        prepare_dataset([SHORT, LONG], TOKENIZER, max_seq_length=40, excess_length_strategy="raise")


def test_truncation_that_leaves_no_target_drops_the_row(capsys):
    options = {"max_seq_length": OPENING + 5, "excess_length_strategy": "truncate"}
    long_prompt = {"question": "q" * 40, "answer": "a"}
    assert [trained(TOKENIZER, row) for row in prepare_dataset([LONG, long_prompt], TOKENIZER, **options)] == [
        ["aaaaa"]
    ]
    report = capsys.readouterr().err
    assert "2 rows read, 1 kept, 1 cut, 1 dropped" in report
    assert "so truncated (37 tokens lost; first: row 0)" in report
    with pytest.raises(ValueError, match=r"(?s)no target left.*Raise max_seq_length"):
        prepare_dataset([long_prompt], TOKENIZER, **options)


@pytest.mark.parametrize("strategy", ["drop", "truncate"])
def test_a_prompt_longer_than_the_limit_is_dropped_and_reported(strategy, capsys):
    records = [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in ("q", "q" * 40)]
    (row,) = prepare_dataset(records, TOKENIZER, max_seq_length=40, excess_length_strategy=strategy)
    assert trained(TOKENIZER, row) == ["a<|im_end|>"]
    assert "dropped 1 row: longer than max_seq_length=40" in capsys.readouterr().err


def test_shortening_one_response_leaves_the_other_whole():
    sides = [("y" * 40, "no"), ("yes", "n" * 40), ("s" * 40 + "y", "s" * 40 + "n")]
    records = [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    rows = prepare_dataset(records, TOKENIZER, max_seq_length=OPENING + 6, excess_length_strategy="truncate")
    assert [trained(TOKENIZER, row) + trained(TOKENIZER, row, "rejected_") for row in rows] == [
        ["yyyyyy", "no<|im_end|>"],
        ["yes<|im_end|>", "nnnnnn"],
    ]
    assert list(rows["length"]) == [OPENING + 6 + 4 + 1, OPENING + 5 + 6 + 1]


@pytest.mark.parametrize("strategy", ["drop", "truncate", "split", "raise"])
def test_data_that_fits_is_returned_as_it_is(strategy):
    for rows in (token_rows([3, 8]), pair_rows([(4, 4, 4)])):
        dataset = Dataset.from_list(rows)
        assert fit_dataset(dataset, 8, strategy) is dataset


def shuffled_rows():
    rows = [{"input_ids": list(range(10, 10 + n)), "scale": [0.5] * n, "id": n, "length": n} for n in (2, 6, 3)]
    return Dataset.from_list(rows).select([2, 1, 0])


@pytest.mark.parametrize(
    ("strategy", "expected", "told"),
    [
        ("drop", [[10, 11, 12], [10, 11]], "6 tokens lost; first: sample 1"),
        ("truncate", [[10, 11, 12], [10, 11, 12, 13], [10, 11]], "2 tokens lost; first: sample 1"),
        ("split", [[10, 11, 12], [10, 11, 12, 13], [14, 15], [10, 11]], "so split (first: sample 1)"),
    ],
)
def test_fit_dataset_keeps_order_columns_and_format(strategy, expected, told, capsys):
    for _ in range(2):  # the loss is reported from the cache too
        fitted = fit_dataset(shuffled_rows().with_format("torch"), 4, strategy)
        assert [row["input_ids"].tolist() for row in fitted] == expected
        assert all(len(row["scale"]) == len(row["input_ids"]) == row["length"] for row in fitted)
        assert told in capsys.readouterr().err


def test_fit_dataset_refusals():
    with pytest.raises(ValueError, match=r"sample 0 has 3 tokens.*2 samples are too long"):
        fit_dataset(shuffled_rows(), 2, "raise")
    with pytest.raises(ValueError, match="cannot be split"):
        fit_dataset(Dataset.from_list(pair_rows([(2, 2, 9)])), 8, "split")
    with pytest.raises(ValueError, match="No row"):
        fit_dataset(Dataset.from_list(token_rows([9])), 8, "drop")


def test_fit_dataset_reads_through_a_transform():
    texts = Dataset.from_dict({"text": ["abc", "abcdef"]})
    fitted = fit_dataset(texts.with_transform(lambda batch: TOKENIZER(batch["text"])), 4, "truncate")
    assert [TOKENIZER.decode(row["input_ids"]) for row in fitted] == ["abc", "abcd"]


def test_padding_does_not_count_towards_the_limit():
    masks = [[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]]
    dataset = Dataset.from_list([{"input_ids": [5, 6, 7, 8, 9], "attention_mask": mask} for mask in masks])
    assert fit_dataset(dataset, 4, "drop").to_list() == [{"input_ids": [8, 9], "attention_mask": [1, 1]}]


def test_splitting_a_packed_row_keeps_its_boundaries():
    dataset = Dataset.from_list([{"input_ids": list(range(8)), "position_ids": [0, 1, 2, 3, 4, 5, 0, 1]}])
    assert list(fit_dataset(dataset, 4, "split")["position_ids"]) == [[0, 1, 2, 3], [0, 1, 0, 1]]
