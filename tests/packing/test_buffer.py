import random
from itertools import combinations

import numpy as np
import pytest

from axo_core.packing.buffer import Buffer
from tests.paths import public_data


def bins_of(lengths, capacity, **options):
    """The bins, as indices, and the most samples that waited at once."""
    buffer, waiting, bins, most = Buffer(capacity, **options), enumerate(lengths), [], 0
    while True:
        while not buffer.is_full and (sample := next(waiting, None)):
            buffer.add(*sample)
        most = max(most, len(buffer.items))
        if not buffer.items:
            return bins, most
        bins.append(buffer.take())


@pytest.mark.parametrize("seed", range(40))
def test_every_sample_is_in_one_bin_within_the_limits_and_the_oldest_goes_first(seed):
    rng = random.Random(seed)
    capacity = rng.choice([2, 16, 100, 5000])
    lengths = [rng.randint(1, rng.choice([2, capacity])) for _ in range(rng.randint(1, 300))]
    options = {"max_items": rng.choice([None, 1, 3]), "size": rng.choice([None, 1, 20])}
    bins, most = bins_of(lengths, capacity, sequential=rng.random() < 0.3, **options)
    left = set(range(len(lengths)))
    for group in bins:
        assert group == sorted(set(group) & left)
        assert group[0] == min(left)
        assert sum(lengths[index] for index in group) <= capacity
        assert len(group) <= (options["max_items"] or capacity)
        left -= set(group)
    assert not left
    assert most <= (options["size"] or most)


@pytest.mark.parametrize("seed", range(20))
def test_a_bin_is_as_full_as_any_that_holds_the_oldest_sample(seed):
    lengths = random.Random(seed).choices(range(25, 70), k=9)
    sums = (lengths[0] + sum(others) for n in range(9) for others in combinations(lengths[1:], n))
    assert sum(lengths[index] for index in bins_of(lengths, 100)[0][0]) == max(total for total in sums if total <= 100)


def test_sequential_ends_a_bin_when_the_next_sample_does_not_fit():
    assert bins_of([3, 4, 2, 1, 8, 1], 8, sequential=True)[0] == [[0, 1], [2, 3], [4], [5]]


def test_a_sample_over_capacity_is_alone():
    assert bins_of([2, 11, 6], 8)[0] == [[0, 2], [1]]


@pytest.mark.parametrize("length", [3, 9000])
def test_the_buffer_is_bounded(length):
    assert bins_of([length] * 3000, 9000 if length > 3 else 64)[1] == (1024 if length == 3 else 234)


def test_azure_lengths_fill_99_percent_of_16384():
    columns = np.loadtxt(public_data("lengths/azure_llm_2023_conv.csv"), int, delimiter=",", skiprows=1, usecols=(1, 2))
    lengths = columns.sum(axis=1).tolist()
    assert sum(lengths) / (len(bins_of(lengths, 16384)[0]) * 16384) >= 0.99
