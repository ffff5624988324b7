import pickle

import numpy as np
import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from axo_core import MultipackBatchSampler, PackedCollator, PackedDataset, get_dataset_lengths
from tests.tiny import pair_rows, token_rows

A, B, C = ({"input_ids": ids} for ids in ([11, 12, 13], [21, 22], [31, 32, 33, 34]))


def lists(batch, *names):
    return [batch[name].tolist() for name in names]


def test_lengths_3_and_2():
    batch = PackedCollator()([[A, B]])
    assert lists(batch, "input_ids", "position_ids", "sample_ids") == [
        [[11, 12, 13, 21, 22]],
        [[0, 1, 2, 0, 1]],
        [[0, 0, 0, 1, 1]],
    ]
    assert lists(batch, "labels", "shift_labels") == [[[-100, 12, 13, -100, 22]], [[12, 13, -100, 22, -100]]]
    assert lists(batch, "cu_seq_lens_q", "cu_seq_lens_k") == [[0, 3, 5]] * 2
    assert (batch["max_length_q"], batch["max_length_k"], batch["use_cache"]) == (3, 3, False)
    assert "attention_mask" not in batch


def test_rows_are_padded_to_the_longest():
    batch = PackedCollator(pad_token_id=9)([[A, C], [B]])
    assert lists(batch, "input_ids", "sample_ids") == [
        [[11, 12, 13, 31, 32, 33, 34], [21, 22, 9, 9, 9, 9, 9]],
        [[0, 0, 0, 1, 1, 1, 1], [2, 2, -1, -1, -1, -1, -1]],
    ]
    assert batch["shift_labels"][1].tolist() == [22] + [-100] * 6
    assert batch["position_ids"].max() == 3  # padding takes no position that the samples do not
    assert batch["segments"].real_tokens == 9


def test_further_columns_follow_samples_or_tokens():
    rows = [
        {**row, "weight": w, "name": n, "signal": [t / 2 for t in row["input_ids"]]}
        for row, w, n in ((A, 0.5, "a"), (B, 2, "b"))
    ]
    batch = PackedCollator()([rows[:1], rows[1:]])
    assert lists(batch, "weight", "signal") == [[0.5, 2.0], [[5.5, 6.0, 6.5], [10.5, 11.0, 0.0]]]
    assert batch["weight"].dtype == batch["signal"].dtype == torch.float32
    assert batch["name"] == ["a", "b"]


def test_an_empty_bin_has_no_target_but_every_column():
    data = PackedDataset([{**A, "weight": 2.0, "signal": [1, 2, 3]}])
    batch = PackedCollator()([data[[]]])
    assert (batch["shift_labels"] == -100).all()
    assert (batch["sample_ids"] == -1).all()
    assert batch["weight"][batch["sample_ids"]].shape == batch["signal"].shape == batch["input_ids"].shape
    assert PackedCollator()([[]])["segments"].real_tokens == 0


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_padding_is_removed_and_packed_rows_keep_their_boundaries(convert):
    row = {
        "input_ids": [0, 11, 12, 13, 21, 22, 0],
        "attention_mask": [0, 1, 1, 1, 1, 1, 0],
        "position_ids": [0, 0, 1, 2, 0, 1, 0],
    }
    found, expected = PackedCollator()([[{k: convert(v) for k, v in row.items()}]]), PackedCollator()([[A, B]])
    names = ("input_ids", "position_ids", "shift_labels", "sample_ids", "cu_seq_lens_q")
    assert lists(found, *names) == lists(expected, *names)


def test_a_pair_is_a_prompt_with_two_children():
    row = {
        "input_ids": [1, 2, 3, 4, 5],
        "labels": [-100] * 3 + [4, 5],
        "rejected_input_ids": [1, 2, 3, 6],
        "rejected_labels": [-100] * 3 + [6],
    }
    batch = PackedCollator()([[row]])
    assert lists(batch, "input_ids", "position_ids") == [[[1, 2, 3, 4, 5, 3, 6]], [[0, 1, 2, 3, 4, 2, 3]]]
    assert lists(batch, "shift_labels", "pair_roles") == [[[2, 3, 4, 5, -100, 6, -100]], [[0, 0, 1, 1, 0, 2, 0]]]
    assert PackedCollator(orpo_nll_on_prompt=False)([[row]])["shift_labels"][0, :2].tolist() == [-100, -100]
    assert get_dataset_lengths([row]).tolist() == [7]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "hello"}], "no `input_ids`.*prepare_dataset"),
        ([{"input_ids": []}], "no tokens"),
        ([{**A, "labels": [1, 2]}], "3 tokens, but its `labels`"),
        ([{**A, "position_ids": [0]}], "3 tokens but 1 `position_ids`"),
        ([{**A, "weight": 1}, B], "column 'weight'"),
        ([A, *pair_rows([(2, 2, 2)])], "mixes preference pairs"),
        (pair_rows([(2, 2, 0)]), "response with no trained token"),
    ],
)
def test_a_malformed_row_is_named(rows, message):
    with pytest.raises(ValueError, match=message):
        PackedCollator()([rows])


def test_lengths_come_from_the_length_column_or_the_tokens():
    rows = token_rows([5, 2, 9, 4])
    table = Dataset.from_list(rows)
    for data in (rows, table, table.with_format("torch"), PackedDataset(table)):
        assert get_dataset_lengths(data).tolist() == [5, 2, 9, 4]
    assert get_dataset_lengths(table.select([2, 0])).tolist() == [9, 5]
    assert get_dataset_lengths(table.add_column("length", [7, 7, 9, 8]).select([3, 2])).tolist() == [8, 9]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"length": 3}, {"length": 0}], "Sample 1 has length 0"),
        ([{"length": -2}], "Sample 0 has length -2"),
        ([{"length": 2.5}], "Sample 0 has length 2.5"),
        ([{"input_ids": [1]}, {"input_ids": []}], "Sample 1 has length 0"),
        ([{"length": "long"}], "whole number"),
        ([{"text": "hello"}], "columns are text"),
    ],
)
def test_bad_lengths_are_refused(rows, message):
    for data in (rows, Dataset.from_list(rows)):
        with pytest.raises(ValueError, match=message):
            get_dataset_lengths(data)


@pytest.mark.slow_cases("1-spawn")
@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_plain_loader_yields_each_sample_once(workers, start):
    data = Dataset.from_list([{"input_ids": [i] * (2 + i % 7), "id": i} for i in range(40)])
    sampler = MultipackBatchSampler(lengths=get_dataset_lengths(data), batch_max_len=16, batch_size=2)
    packed, collator = pickle.loads(pickle.dumps((PackedDataset(data), PackedCollator())))  # as for a spawned worker
    loader = DataLoader(
        packed,
        batch_sampler=sampler,
        collate_fn=collator,
        num_workers=workers,
        multiprocessing_context=start,
    )
    batches = list(loader)
    assert len(batches) == len(loader)
    assert sorted(i for batch in batches for i in batch["id"].tolist()) == list(range(40))
    for batch in batches:
        real = batch["sample_ids"] >= 0
        assert torch.equal(batch["id"][batch["sample_ids"]][real], batch["input_ids"][real])
