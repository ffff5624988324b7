"""What a release stored depends on these, wherever the code behind them lives. The values are those of 1cbbf08."""

import pytest
import torch
from datasets import Dataset

from axo_core import AxolotlTrainingArguments, MultipackBatchSampler, get_dataset_lengths
from axo_core.batch.samplers import SeededOrder, ShardedBatchSampler
from axo_core.checkpoint.fingerprint import fingerprint
from tests.paths import ROOT
from tests.tiny import pair_rows, token_rows

SAMPLES = {"input_ids": "0a135554c90a2a6f7b69d864a08c37cb", "labels": "799d98b4bf5413a37ab9ab8fd72068ce"}
PAIRS = {
    "input_ids": "b3527a4a506d2ab598115d5391a8cce4",
    "labels": "83124de1f78847d2fc58663574971eee",
    "rejected_input_ids": "6a54d83a861031ae199b5755690258ef",
    "rejected_labels": "31fbd06170a0d9aa4b3731d02ed41e4d",
}


@pytest.mark.parametrize(
    ("rows", "digests", "lengths", "sampler"),
    [
        (token_rows([14, 5, 9, 20]), SAMPLES, [14, 5, 9, 20], "5b6d859e71cb8619cd03c0ab737d960c"),
        (pair_rows([(9, 7, 3), (1, 2, 9), (12, 1, 1)]), PAIRS, [20, 13, 15], "4582fcbaaed6cc77d41b4a355f278b1d"),
    ],
)
def test_fingerprints_of_the_data_and_the_packing_sampler(rows, digests, lengths, sampler):
    data = Dataset.from_list(rows)
    assert fingerprint(data) == {"rows": len(rows), **digests}
    assert get_dataset_lengths(data).tolist() == lengths
    assert MultipackBatchSampler(lengths=lengths, batch_max_len=24).fingerprint() == sampler


def test_the_fingerprint_of_an_unpacked_order():
    sampler = ShardedBatchSampler(SeededOrder(range(7), 0), 2, False, 2, 0)
    assert sampler.fingerprint() == "f16f5e6753324c17d057609a30757a142050218a8a2140fa0490cc061d01de44"


def test_pickled_arguments_load_and_have_every_later_option():
    paths = sorted((ROOT / "tests" / "checkpoint" / "format_1").rglob("training_args.bin"))
    assert len(paths) >= 8
    for path in paths:
        args = torch.load(path, weights_only=False)
        assert type(args) is AxolotlTrainingArguments
        assert args.max_non_finite_steps == 3
        assert args.uses_segments == (args.sample_packing or args.orpo_alpha is not None or args.objective is not None)
