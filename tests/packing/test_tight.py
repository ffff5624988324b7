import json

import numpy as np
import pytest

from axo_core import pack
from axo_core.packing import coarse
from axo_core.packing.bounds import quick_bound, rounding_bound
from axo_core.packing.deal import histogram
from axo_core.packing.fit import best_fit
from axo_core.packing.relaxation import relax
from tests.packing.oracles import check_packing, cut_bins, optimum, triplets
from tests.paths import public_data

rng = np.random.default_rng


def tight(lengths, capacity, max_items=None):
    packing = check_packing(pack(lengths, capacity, max_items), lengths, capacity, max_items)
    assert len(packing) <= len(pack(lengths, capacity, max_items, effort="fast"))
    return packing


def small_cases(count):
    for seed in range(count):
        r = rng(seed)
        capacity = int(r.choice([12, 30, 100, 1000, 10**8]))
        low, high = [(0, 1), (0.1, 0.7), (0.2, 0.5), (0.15, 0.4), (0, 0.45)][seed % 5]
        lengths = r.integers(int(low * capacity) + 1, int(high * capacity) + 1, r.integers(6, 11))
        if seed % 7 == 0 and capacity >= 100:
            lengths = triplets(r, 3, capacity)
        yield lengths, capacity, [None, None, 2, 3][seed % 4]


def test_small_cases_are_optimal_and_every_bound_is_true():
    improved = proved = 0
    for lengths, capacity, max_items in small_cases(400):
        best, packing = optimum(lengths.tolist(), capacity, max_items), tight(lengths, capacity, max_items)
        assert packing.lower_bound <= best == len(packing)
        problem = histogram(lengths.astype(np.uint32), capacity, max_items)
        bounds = [quick_bound(problem), rounding_bound(problem)]
        if capacity <= 1000:
            bounds += [relax(problem, work, 0).bound for work in (1, 10**8)]  # true also when cut short
        assert max(bounds) <= best
        improved += best < best_fit(problem).bins
        proved += packing.lower_bound == best
    assert improved > 10
    assert proved >= 396


def test_rounding_down_never_raises_a_bound_and_rounding_up_seats_everyone():
    for seed in range(20):
        problem = histogram(rng(seed).integers(1, 700, 300).astype(np.uint32), 1000, None)

        def ranked(p, unit=1):
            return np.repeat(p.sizes, p.counts)[::-1] * unit

        down = ranked(coarse.with_fewer_sizes(coarse.in_units(problem, 7, up=False), 30, up=False), 7)
        assert (down <= ranked(problem)[: len(down)]).all()
        for small, factor in [(coarse.with_fewer_sizes(problem, 30, up=True), 1), (coarse.thinned(problem, 7), 7)]:
            plan = best_fit(small)
            seated = coarse.seat(problem, plan.with_repeats(plan.repeats * factor))
            assert seated.counts(problem.sizes).tolist() == problem.counts.tolist()
            assert seated.loads.max() <= 1000
            assert seated.bins <= plan.bins * factor


@pytest.mark.parametrize(
    ("name", "capacity", "bound", "reach"),
    [
        ("gsm8k_smollm2", 1024, 1583, 1583),
        ("openchat_v1", 2048, 4663, 4668),
        ("wikipedia_bert_512", 512, 8135727, 8135727),
    ],
)
def test_public_lengths(name, capacity, bound, reach):
    data = json.loads(public_data(f"lengths/{name}.json").read_text())
    packing = tight(data if isinstance(data, list) else np.repeat(np.arange(1, 513), data["counts"]), capacity)
    assert bound <= packing.lower_bound <= len(packing) <= reach


def test_the_uniform_and_the_normal_million_are_proved_optimal():
    packing = tight(rng(0).integers(200, 501, 10**6), 1024)
    assert len(packing) == packing.lower_bound == 343_061
    packing = tight(rng(0).normal(600, 120, 10**6).clip(1, 2048).astype(int), 2048)
    assert len(packing) == packing.lower_bound == 292_784


@pytest.mark.parametrize(
    ("make", "capacity"), [(cut_bins, 4096), (triplets, 8192), (triplets, 2**20)], ids=["cut", "triplets", "1M"]
)
def test_thousands_of_full_bins_are_put_back_within_half_a_percent(make, capacity):
    lengths = make(rng(0), 2000, capacity)
    packing = tight(lengths, capacity)
    assert packing.lower_bound == 2000
    assert len(packing) <= 2010 < len(pack(lengths, capacity, effort="fast"))


@pytest.mark.parametrize(
    "draw",
    [
        lambda r: (triplets(r, 20, 1000), 1000),
        lambda r: (triplets(r, 167, 1000), 1000),
        lambda r: (r.integers(20, 101, 500), 150),
        lambda r: (r.integers(20_000, 35_001, 200), 100_000),
        lambda r: (r.integers(150, 201, 120), 1000),
    ],
    ids=["triplets 60", "triplets 501", "uniform", "Scholl 3", "Schwerin"],
)
def test_classic_instances_are_proved_optimal(draw):
    for seed in range(3):
        packing = tight(*draw(rng(seed)))
        assert len(packing) == packing.lower_bound


def test_a_capacity_that_must_be_rounded_comes_within_a_bin_of_the_bound():
    for seed in range(2):
        packing = tight(rng(seed).integers(2**18, 2**19, 500), 2**20)
        assert len(packing) <= packing.lower_bound + 1


@pytest.mark.parametrize(("capacity", "max_items"), [(4096, 8), (2048, 3)])
def test_a_limit_on_samples_a_bin(capacity, max_items):
    lengths = rng(0).lognormal(6, 0.8, 30_000).clip(1, capacity).astype(int)
    packing = tight(lengths, capacity, max_items)
    assert len(packing) <= 1.002 * packing.lower_bound


def test_samples_that_must_be_alone_do_not_weaken_the_bound():
    packing = tight([2**20] * 5 + list(range(1000, 1015)), 2**20, max_items=2)
    assert len(packing) == packing.lower_bound == 5 + 8


def test_tiny_samples_do_not_stall_the_linear_program():
    large = rng(0).integers(236, 313, 21_000)
    packing = tight([1] * 9000 + large.tolist(), 1000)
    assert pack(large, 1000).lower_bound <= packing.lower_bound >= len(packing) - 1


def test_lengths_padded_to_a_multiple_give_a_tighter_bound():
    assert pack(rng(0).integers(1, 4, 3000) * 64, 1023, effort="fast").lower_bound > 3000 * 128 / 1023 * 1.05


def test_random_shapes_stay_valid():
    for seed in range(60):
        r = rng(seed)
        capacity = int(r.choice([9, 64, 500, 70_000]))
        modes = r.uniform(0, r.choice([0.05, 0.3, 1]), r.integers(1, 5))
        lengths = (r.choice(modes, r.integers(1, 70)) * capacity).repeat(r.choice([1, 1, 600]))
        lengths = (lengths + r.integers(0, 4, len(lengths))).clip(1, capacity).astype(int)
        tight(lengths, capacity, r.choice([None, 1, 4, 20]))
