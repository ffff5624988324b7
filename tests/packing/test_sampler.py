import json
import pickle
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from axo_core import MultipackBatchSampler
from tests.paths import public_data

rng = np.random.default_rng
LENGTHS = rng(0).integers(1, 33, 200)


class Redrawn:
    """Draws another number of samples each epoch, with repeats."""

    def __init__(self, samples):
        self.samples, self.epoch = samples, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        r = rng(self.epoch)
        return iter(r.integers(0, self.samples, r.integers(1, 2 * self.samples + 1)).tolist())


def make(sampler=None, **options):
    return MultipackBatchSampler(sampler, **{"lengths": LENGTHS, "batch_max_len": 64, **options})


def job(sampler=None, ranks=1, **options):
    return [make(sampler, num_replicas=ranks, rank=rank, **options) for rank in range(ranks)]


def steps_of(samplers):
    """steps[step][rank] is a batch."""
    return list(zip(*map(list, samplers), strict=True))


def flat(nested):
    return [index for part in nested for index in flat(part)] if isinstance(nested, list | tuple) else [nested]


def random_jobs(count):
    for seed in range(count):
        r = rng(seed)
        lengths = r.integers(1, r.choice([4, 17, 33]), r.choice([1, 2, 5, 11, 40, 90]))
        subset = r.permutation(len(lengths))[: r.integers(1, len(lengths) + 1)].tolist()
        sampler = [None, subset, subset + subset, Redrawn(len(lengths))][r.integers(4)]
        options = {
            "lengths": lengths,
            "batch_max_len": 32,
            "batch_size": r.choice([1, 1, 2, 3]),
            "bin_size": r.choice([None, None, 1, 3]),
            "group_size": r.choice([None, None, 1, 7, 25]),
            "sequential": r.random() < 0.25,
            "effort": r.choice(["tight", "fast"]),
            "seed": seed,
        }
        yield sampler, int(r.choice([1, 2, 3, 8, 35], p=[0.25, 0.25, 0.25, 0.22, 0.03])), options


def check_epoch(samplers, drawn, options):
    planned = {len(sampler) for sampler in samplers}
    steps = steps_of(samplers)
    assert planned == {len(steps)}
    assert Counter(flat(steps)) == Counter(drawn)
    assert all(type(index) is int for index in flat(steps))
    batches = [batch for step in steps for batch in step]
    assert all(1 <= len(batch) <= options["batch_size"] for batch in batches)
    bins = [indices for batch in batches for indices in batch]
    assert all(options["lengths"][b].sum() <= 32 and len(b) <= (options["bin_size"] or 32) for b in bins)
    assert bins.count([]) == max(0, len(batches) - len(drawn))
    assert all(flat(step) for step in steps) or len(drawn) < len(steps)
    for count in (0, 1, len(steps), len(steps) + 1):
        assert sorted(samplers[-1].samples_in(count).tolist()) == sorted(flat(steps[:count]))
    assert len({sampler.fingerprint() for sampler in samplers}) == 1
    return steps


def test_every_option_deals_each_drawn_index_once():
    for sampler, ranks, options in random_jobs(250):
        samplers, counts = job(sampler, ranks, **options), set()
        if held := options["seed"] % 2:
            for each in samplers:
                each.hold_length(3)
        for epoch in range(3):
            for each in [*samplers, *([sampler] if isinstance(sampler, Redrawn) else [])]:
                each.set_epoch(epoch)
            drawn = list(range(len(options["lengths"])) if sampler is None else sampler)
            steps = check_epoch(samplers, drawn, options)
            counts.add(len(steps))
            if options["sequential"] and sampler is not None:
                assert flat(steps) == drawn
        if held or not (options["sequential"] or options["group_size"] or isinstance(sampler, Redrawn)):
            assert len(counts) == 1


def test_a_state_resumes_any_job_at_any_batch():
    for sampler, ranks, options in random_jobs(150):
        first, last = (make(sampler, num_replicas=ranks, rank=rank, **options) for rank in (0, ranks - 1))
        for each in (first, last):
            each.hold_length(3)
            each.set_epoch(1)
        done = options["seed"] % (len(first) + 1)
        list(islice(first, done))
        resumed = make(sampler, num_replicas=ranks, rank=ranks - 1, **options)
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        resumed.set_epoch(1)
        assert len(resumed) == len(last)
        assert list(resumed) == list(last)[done:]
        for each in (resumed, last):
            each.set_epoch(2)
        assert list(resumed) == list(last)


def test_another_number_of_ranks_finishes_an_epoch_by_exclusion():
    for sampler, ranks, options in random_jobs(100):
        before = make(sampler, num_replicas=ranks, **options)
        done, drawn = before.samples_in(len(before) // 2), before.samples_in(len(before))
        after = job(sampler, ranks % 3 + 1, **options)
        for each in after:
            each.exclude(done)
            each.set_epoch(0)
        check_epoch(after, list((Counter(drawn.tolist()) - Counter(done.tolist())).elements()), options)
        again = make(sampler, num_replicas=len(after), **options)
        again.load_state_dict(after[0].state_dict(batches=0))
        assert list(again) == list(after[0])
        fresh = make(sampler, num_replicas=len(after), **options)
        for each in (fresh, after[0]):
            each.set_epoch(1)
        assert list(after[0]) == list(fresh)


def test_drop_last_keeps_only_whole_steps():
    for sampler, ranks, options in random_jobs(100):
        bins = len(make(sampler, **options | {"batch_size": 1}))
        samplers = job(sampler, ranks, drop_last=True, **options)
        if bins < ranks * options["batch_size"]:
            with pytest.raises(ValueError, match="drop_last leaves no batch"):
                len(samplers[0])
            continue
        steps = steps_of(samplers)
        assert len(steps) == bins // (ranks * options["batch_size"])
        assert all(len(batch) == options["batch_size"] and all(batch) for step in steps for batch in step)


def test_reported_cases():
    sampler = make(lengths=[6, 3], batch_max_len=8)
    assert [sorted(flat(list(sampler))) for _ in range(5)] == [[0, 1]] * 5
    assert len(make(lengths=[4] * 40, batch_max_len=16)) == 10
    steps = steps_of(job(ranks=2, lengths=[8, 8, 8], batch_max_len=8))
    assert (len(steps), sorted(flat(steps)), steps[1][1]) == (2, [0, 1, 2], [[]])
    steps = steps_of(job(ranks=2, lengths=[4] * 6, batch_max_len=8))
    assert [[len(batch[0]) for batch in step] for step in steps] == [[2, 2], [1, 1]]
    assert steps_of(job(ranks=2, lengths=[5])) == [([[0]], [[]])]
    with pytest.raises(ValueError, match=r"sample 1 has 65 tokens, more than batch_max_len=64 \(1 sample is"):
        make(lengths=[1, 65])
    assert list(make(lengths=[])) == list(make([])) == []


def test_sequential_starts_a_bin_only_when_it_must():
    batches = list(make(range(5), lengths=[5, 4, 3, 1, 1], batch_max_len=8, sequential=True, batch_size=2))
    assert batches == [[[0], [1, 2, 3]], [[4]]]


def test_bins_stay_within_their_window_and_windows_in_order():
    steps = steps_of(job(range(200), ranks=3, group_size=40))
    windows = [{index // 40 for index in indices} for step in steps for batch in step for indices in batch]
    assert all(len(window) == 1 for window in windows)
    assert list(map(min, windows)) == sorted(map(min, windows))


def test_passes_are_epochs_until_set_epoch_is_called():
    sampler, chosen = make(), make()
    passes = [list(sampler), list(islice(sampler, len(sampler))), list(sampler)]
    for epoch in (2, 0, 1, 1):
        chosen.set_epoch(epoch)
        assert chosen.generate_batches() == list(chosen) == list(chosen) == passes[epoch]
    assert passes[0] != passes[1] != list(make(seed=1))
    assert next(iter(sampler)) == next(iter(sampler))


def test_a_skip_lasts_one_pass_and_survives_an_unread_iterator():
    sampler = make()
    sampler.set_epoch(3)
    whole = list(sampler)
    sampler.skip(5)
    sampler.set_epoch(3)
    iter(sampler)
    assert (len(sampler), list(sampler), list(sampler)) == (len(whole), whole[5:], whole)
    sampler.skip(5)
    sampler.set_epoch(4)
    assert len(list(sampler)) == len(whole)


def test_a_generator_serves_every_epoch():
    sampler = make(index for index in range(0, 200, 2))
    assert sorted(flat(list(sampler))) == sorted(flat(list(sampler))) == list(range(0, 200, 2))


def test_ranks_agree_even_if_each_shuffles_in_its_own_way():
    assert sorted(flat(steps_of(job(RandomSampler(range(200)), ranks=3)))) == list(range(200))


def test_an_unseeded_weighted_draw_is_read_once_an_epoch_and_saved(tmp_path):
    weighted = WeightedRandomSampler([0.0] * 100 + [1.0] * 100, 300)
    sampler = make(weighted)
    whole, planned, batches = sampler.generate_batches(), len(sampler), iter(sampler)
    assert (len(whole), len(flat(whole)), min(flat(whole)) >= 100) == (planned, 300, True)
    assert list(islice(batches, 7)) == whole[:7]
    torch.save(sampler.state_dict(), tmp_path / "state.pt")
    resumed = make(weighted)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert list(resumed) == whole[7:]
    assert sorted(flat(list(resumed))) != sorted(flat(whole))


def test_held_epochs_of_an_unseeded_draw_cut_nothing():
    sampler = make(WeightedRandomSampler([1.0] * 200, 100))
    sampler.hold_length(12)
    epochs = [list(sampler) for _ in range(12)]
    assert {(len(epoch), len(flat(epoch))) for epoch in epochs} == {(len(epochs[0]), 100)}


def test_a_state_behind_workers_takes_the_batches_trained():
    sampler = make()
    sampler.set_epoch(0)
    batches = iter(DataLoader(Echo(), batch_sampler=sampler, collate_fn=list, num_workers=1))
    seen = [next(batches) for _ in range(3)]
    assert sampler.state_dict()["batches"] > 3
    resumed = pickle.loads(pickle.dumps(make()))
    resumed.load_state_dict(sampler.state_dict(batches=3))
    assert seen + list(resumed) == sampler.generate_batches()


class Echo:
    def __getitem__(self, indices):
        return indices


def test_the_first_stored_format_still_loads():
    saved = json.loads((Path(__file__).parent / "fixtures" / "sampler_state_v1.json").read_text())
    sampler = MultipackBatchSampler(Redrawn(len(saved["arguments"]["lengths"])), **saved["arguments"])
    sampler.load_state_dict(saved["state"])
    assert list(sampler) == saved["rest"]


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"num_replicas": 2}, {}, r"num_replicas=1 \(now 2\)"),
        ({"lengths": LENGTHS[::-1]}, {}, "other lengths"),
        ({"sampler": range(100)}, {}, "no longer has the bins"),
        ({}, {"version": 2}, "version 2"),
        ({}, {"excluded": "abc"}, "damaged"),
        ({}, {"batches": -1}, "batches must be at least 0"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(options, change, message):
    saver, loader = make(), make(**options)
    saver.set_epoch(2)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(saver.state_dict(batches=2) | change)
    assert list(loader) == list(make(**options))


def test_the_fingerprint_follows_whatever_changes_the_batches():
    changes = [{}, {"seed": 1}, {"num_replicas": 2}, {"batch_size": 2}, {"lengths": LENGTHS[::-1]}, {"group_size": 50}]
    samplers = [*(make(**change) for change in changes), make(range(199)), make(range(1, 200)), make()]
    samplers[-1].exclude([3])
    assert len({sampler.fingerprint() for sampler in samplers}) == len(samplers)
    assert (
        make(range(200), lengths=LENGTHS.tolist(), packing_efficiency_estimate=0.5).fingerprint()
        == make().fingerprint()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "num_replicas": 2}, "rank .* at most 1"),
        ({"batch_size": 0}, "batch_size"),
        ({"group_size": -1}, "group_size"),
        ({"sampler": [0, 200]}, "index 200 at position 1"),
        ({"sampler": [-1]}, "index -1 at position 0"),
        ({"sampler": [[0, 1]]}, r"sampler\[0\] is \[0, 1\]"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        len(make(**options))


def test_later_changes_to_the_lengths_do_not_reach_the_sampler():
    lengths = LENGTHS.astype(np.uint16)
    sampler = make(lengths=lengths)
    lengths[:] = 60_000
    assert list(sampler) == list(make())


def test_efficiency_counts_split_and_empty_bins():
    assert make(lengths=[4] * 6, batch_max_len=8).efficiency() == 1
    assert make(lengths=[4] * 6, batch_max_len=8, num_replicas=2).efficiency() == 0.75
    assert make(lengths=[8], batch_max_len=8, num_replicas=4).efficiency() == 0.25


@pytest.mark.parametrize("effort", ["tight", "fast"])
def test_epochs_have_no_drift_and_new_neighbours(effort):
    lengths = np.sort(rng(0).integers(10, 200, 20_000))
    sampler = make(lengths=lengths, batch_max_len=512, effort=effort)
    first, second = ([batch[0] for batch in sampler] for _ in range(2))
    assert abs(np.corrcoef(range(len(first)), [lengths[indices].mean() for indices in first])[0, 1]) < 0.05
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.01 * len(first)


def test_long_rows_each_hold_a_cross_section():
    lengths = rng(0).integers(200, 501, 20_000)
    means = [lengths[batch[0]].mean() for batch in make(lengths=lengths, batch_max_len=16384)]
    assert np.std(means) < 0.1 * lengths.std()


def test_a_step_holds_the_same_samples_however_it_is_spread_over_ranks():
    alone = [sorted(flat(batch)) for batch in make(batch_size=4)]
    for ranks in (2, 4):
        assert [sorted(flat(step)) for step in steps_of(job(ranks=ranks, batch_size=4 // ranks))] == alone


def costs_of(steps, lengths):
    return np.array([[(lengths[flat(batch)] ** 2).sum() for batch in step] for step in steps])


@pytest.mark.parametrize("seed", range(3))
def test_openchat_ranks_finish_together(seed):
    lengths = np.array(json.loads(public_data("lengths/openchat_v1.json").read_text()))
    steps = steps_of(job(ranks=8, lengths=lengths, batch_max_len=32768, seed=seed))
    assert (len(steps), sorted(flat(steps))) == (37, list(range(len(lengths))))
    assert np.sqrt(np.ptp(costs_of(steps, lengths), axis=1)).mean() < 300


@pytest.mark.parametrize(("ranks", "rows"), [(4, 1), (4, 8), (70, 1)])
def test_the_slowest_rank_is_near_the_mean(ranks, rows):
    lengths = rng(0).lognormal(4, 0.7, 9000).clip(1, 256).astype(int)
    steps = steps_of(job(ranks=ranks, lengths=lengths, batch_max_len=2048 // rows, batch_size=rows))
    assert sorted(flat(steps)) == list(range(len(lengths)))
    assert all(lengths[indices].sum() <= 2048 // rows for step in steps for batch in step for indices in batch)
    costs = costs_of(steps[:-1], lengths)
    assert costs.max(axis=1).sum() < 1.02 * costs.mean(axis=1).sum()
