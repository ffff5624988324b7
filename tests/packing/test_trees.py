"""The sampler with `sequences` and `together` keeps its promises."""

import json
import random
import runpy

import numpy as np
import pyarrow as pa
import pytest

from axo_core import MultipackBatchSampler
from tests.packing.forests import distinct_prefixes, random_forest
from tests.paths import ROOT


def all_bins(sequences, ranks=1, epoch=0, **options):
    samplers = [MultipackBatchSampler(sequences=sequences, num_replicas=ranks, rank=r, **options) for r in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    batches = [list(sampler) for sampler in samplers]
    assert {len(each) for each in batches} == {len(samplers[0])}
    return [members for each in batches for batch in each for members in batch], samplers[0]


@pytest.mark.parametrize("seed", range(40))
def test_each_sample_once_within_the_limits(seed):
    rng, sequences = random.Random(seed), random_forest(seed, 1 + seed * 3)
    sets = rng.choice([None, [f"set {rng.randrange(len(sequences))}" for _ in sequences]])
    order = rng.choice([None, rng.choices(range(len(sequences)), k=len(sequences))])
    options = {"batch_max_len": rng.choice([24, 40, 90]), "bin_size": rng.choice([None, 3, 9]), "together": sets}
    options |= {"batch_size": rng.choice([1, 2]), "ranks": rng.choice([1, 3]), "sampler": order}
    options |= rng.choice([{}, {}, {"sequential": True}, {"group_size": 7}])
    bins, sampler = all_bins(sequences, **options)
    assert sorted(index for members in bins for index in members) == sorted(order or range(len(sequences)))
    costs = [distinct_prefixes(sequences[index] for index in members) for members in bins]
    for members, cost in zip(bins, costs, strict=True):
        if not sets or len({sets[index] for index in members}) > 1:
            assert cost <= options["batch_max_len"]
            assert len(members) <= (options["bin_size"] or len(members))
    if sets:
        homes = [name for members in bins for name in {sets[index] for index in members}]
        assert len(homes) == len(set(homes))
    filled = sum(min(cost, options["batch_max_len"]) for cost in costs)
    assert sampler.efficiency() == pytest.approx(filled / len(bins) / options["batch_max_len"])
    if not sampler.sequential and not sampler.group_size:
        assert len(all_bins(sequences, epoch=3, **options)[1]) == len(sampler)


def test_sequential_keeps_the_order():
    sequences = random_forest(1)
    bins, _ = all_bins(sequences, batch_max_len=40, sequential=True, sampler=range(40))
    assert [index for members in bins for index in members] == list(range(40))
    assert len(bins) < len(
        list(MultipackBatchSampler(range(40), lengths=map(len, sequences), batch_max_len=40, sequential=True))
    )


def test_lists_and_arrow_columns_plan_alike():
    sequences = random_forest(2)
    chunked = pa.chunked_array([pa.array([[1], *sequences[:9]])[1:], pa.array(sequences[9:])])
    forms = [chunked, pa.array(sequences, pa.large_list(pa.uint16())), [np.array(ids) for ids in sequences]]
    assert all(all_bins(form, batch_max_len=40)[0] == all_bins(sequences, batch_max_len=40)[0] for form in forms)


def test_sets_alone_pack_as_tightly_as_samples_of_their_size():
    lengths, sets = [3, 2, 4, 1, 5, 5, 9, 9, 9], [0, 1, 0, 2, 3, 1, 4, 5, 5]
    bins = [sorted(b) for (b,) in MultipackBatchSampler(lengths=lengths, together=sets, batch_max_len=10)]
    assert len(bins) == 5
    assert [7, 8] in bins


def test_conversations_share_as_much_as_a_sorted_fill_in_a_new_deal_each_epoch():
    script = runpy.run_path(str(ROOT / "benchmarks" / "tree_packing.py"))
    sequences = script["conversations"](60)
    deals = [all_bins(sequences, epoch=epoch, batch_max_len=8192) for epoch in range(2)]
    assert len({frozenset(map(frozenset, bins)) for bins, _ in deals}) == 2
    for bins, sampler in deals:
        assert sampler.efficiency() > 0.75
        assert sampler.efficiency() * len(bins) * 8192 < script["sorted_fill"](sequences, 8192)[0] / 0.97


def test_the_ranks_of_a_step_get_similar_work():
    rng = random.Random(0)
    sequences = [[rng.randrange(1000) for _ in range(int(rng.lognormvariate(3, 1)) % 250 + 2)] for _ in range(3000)]
    bins, sampler = all_bins(sequences, ranks=4, batch_max_len=256)
    work = np.array([sum(len(sequences[index]) ** 2 for index in members) for members in bins]).reshape(4, len(sampler))
    assert work.max(0).sum() < 1.1 * work.mean(0).sum()


def test_state_resumes_and_knows_its_tokens():
    sequences = random_forest(3)
    first, second = (MultipackBatchSampler(sequences=sequences, batch_max_len=30) for _ in range(2))
    first.set_epoch(2)
    second.load_state_dict(json.loads(json.dumps(state := first.state_dict(2))))
    assert list(second) == list(first)[2:]
    second.exclude(done := first.samples_in(2))
    assert sorted([*done, *(index for (members,) in second for index in members)]) == list(range(40))
    other = MultipackBatchSampler(sequences=[ids[::-1] for ids in sequences], batch_max_len=30)
    with pytest.raises(ValueError, match="other lengths"):
        other.load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs lengths, or sequences"),
        ({"sequences": [[1], []]}, "sample 1 has length 0"),
        ({"sequences": [1, 2]}, "flat list of token ids"),
        ({"sequences": [[1] * 9]}, "more than batch_max_len"),
        ({"sequences": [[1, 2]], "lengths": [1]}, "but 2 tokens in sequences"),
        ({"sequences": [[1, 2]], "lengths": [2, 2]}, "sequences has 1 entries"),
        ({"lengths": [1, 2], "together": [0]}, "together has 1 entries"),
        ({"lengths": [1, 2], "together": [0, None]}, r"together\[1\] is None"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        MultipackBatchSampler(batch_max_len=8, **options)
