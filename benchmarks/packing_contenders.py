"""The ways to make batches that packing_efficiency.py compares, and the lengths that it compares them on."""

import csv
import json
import re
import time
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import numpy as np

from axo_core import MultipackBatchSampler, pack
from axo_core.data.readers.text import read_text
from axo_core.packing.checks import MAX_SAMPLES


@dataclass
class Rows:
    """What a contender made. Row i holds `samples[i]` samples, of the next so many `lengths`."""

    lengths: np.ndarray
    samples: np.ndarray
    seconds: float
    is_padded: bool = False

    def costs(self):
        """Each row's attention work: the sum of squared lengths, with padding counted."""
        firsts = np.cumsum(self.samples) - self.samples
        if self.is_padded:
            return np.maximum.reduceat(self.lengths, firsts).astype(float) ** 2 * self.samples
        return np.add.reduceat(self.lengths.astype(float) ** 2, firsts)


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def from_bins(lengths, bins, seconds):
    indices = np.fromiter(chain.from_iterable(bins), np.int64)
    assert np.array_equal(np.sort(indices), np.arange(len(lengths))), "not every sample is there once"
    return Rows(lengths[indices], np.fromiter(map(len, bins), np.int64), seconds)


def padding(lengths, capacity):
    """Random batches, as large as is safe for the longest sample."""
    size = capacity // int(lengths.max())
    shuffled, seconds = timed(np.random.default_rng(0).permutation, lengths)
    return Rows(shuffled, np.diff([*range(0, len(lengths), size), len(lengths)]), seconds, is_padded=True)


def length_grouping(lengths, capacity):
    """Grouping at its best: all samples sorted, and each batch as large as its longest sample allows."""
    start = time.perf_counter()
    ordered, edges = np.sort(lengths)[::-1], [0]
    while edges[-1] < len(ordered):
        edges.append(min(edges[-1] + capacity // int(ordered[edges[-1]]), len(ordered)))
    return Rows(ordered, np.diff(edges), time.perf_counter() - start, is_padded=True)


def first_fit(lengths, capacity):
    """Each sample, in arrival order, goes to the first bin with room, which a tree of maxima finds."""
    start = time.perf_counter()
    leaves = 1 << (2 * int(lengths.sum()) // capacity + 1).bit_length()
    room, bins = [capacity] * (2 * leaves), []
    for index, length in enumerate(lengths.tolist()):
        node = 1
        while node < leaves:
            node = 2 * node + (room[2 * node] < length)
        if node - leaves == len(bins):
            bins.append([])
        bins[node - leaves].append(index)
        room[node] -= length
        while node > 1 and room[node >> 1] != (most := max(room[node], room[node ^ 1])):
            node >>= 1
            room[node] = most
    return from_bins(lengths, bins, time.perf_counter() - start)


def trl(lengths, capacity):
    """`trl.pack_dataset` over the whole dataset at once, which is tighter than its default batches of 1,000.

    It packs tokens and not lengths, so each sample is given as that many nulls, the cheapest tokens there are.
    """
    import datasets
    import pyarrow as pa
    from trl.data_utils import pack_dataset

    datasets.disable_progress_bars()
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    column = pa.LargeListArray.from_arrays(offsets, pa.nulls(offsets[-1]))
    dataset = datasets.Dataset(pa.table({"input_ids": column}), fingerprint="lengths")
    options = {"batch_size": None, "keep_in_memory": True, "new_fingerprint": "packed"}
    packed, seconds = timed(pack_dataset, dataset, capacity, strategy="bfd", map_kwargs=options)
    rows = packed.data["seq_lengths"].combine_chunks()
    return Rows(rows.flatten().to_numpy().astype(np.int64), rows.value_lengths().to_numpy(), seconds)


def lightbinpack(lengths, capacity):
    from lightbinpack import obfd

    return from_bins(lengths, *timed(obfd, lengths.tolist(), capacity))  # a list is its fastest input


def axo(effort):
    def contender(lengths, capacity):
        packing, seconds = timed(pack, lengths, capacity, effort=effort)
        assert (np.bincount(packing.indices, minlength=len(lengths)) == 1).all(), "not every sample is there once"
        return Rows(lengths[packing.indices], np.diff(packing.offsets), seconds)

    return contender


def contenders():
    found = {"padding": padding, "length grouping": length_grouping, "first fit": first_fit, "TRL": trl}
    if find_spec("lightbinpack"):
        found["LightBinPack"] = lightbinpack
    else:
        print('LightBinPack is left out. To include it, run: pip install ".[bench]"')
    return found | {"axo fast": axo("fast"), "axo tight": axo("tight")}


def balance(costs):
    """From costs [steps, ranks]: the mean of √(max − min), and the slowest rank's work over the mean."""
    if not len(costs):
        return None, None
    return float(np.sqrt(np.ptp(costs, axis=1)).mean()), float(costs.max(axis=1).sum() / costs.mean(axis=1).sum())


def shuffled_costs(rows, ranks, steps):
    """The costs of whole steps when rows are shuffled and dealt, as a distributed sampler does."""
    costs = np.random.default_rng(0).permutation(rows.costs())
    return costs[: len(costs) // ranks * ranks].reshape(-1, ranks)[:steps]


def sampler_costs(lengths, capacity, ranks, steps=None, effort="tight"):
    """The costs of the sampler's steps. One sampler stands for all ranks, since all derive the same epoch."""
    epoch = MultipackBatchSampler(lengths=lengths, batch_max_len=capacity, num_replicas=ranks, effort=effort)._current()
    squares = lengths.astype(float) ** 2
    batches = (epoch.batches(step, range(ranks)) for step in range(epoch.steps)[:steps])
    return np.array([[sum(squares[row].sum() for row in batch) for batch in step] for step in batches])


def cut_bins(rng, bins, capacity, fewest=3, most=7):
    """Full bins cut at random places, so the optimum is known."""
    cuts = (np.sort(rng.choice(capacity - 1, rng.integers(fewest, most + 1) - 1, replace=False)) for _ in range(bins))
    return rng.permutation(np.concatenate([np.diff([0, *(places + 1), capacity]) for places in cuts]))


def triplets(rng, bins, capacity=1000):
    """Full bins of three samples between a quarter and half of the capacity, after Falkenauer."""
    first = rng.integers(capacity * 38 // 100, capacity * 49 // 100 + 1, bins)
    second = rng.integers(capacity // 4, (capacity - first) // 2 + 1)
    return rng.permutation(np.concatenate([first, second, capacity - first - second]))


def seeded_workloads(samples=100_000):
    rng = np.random.default_rng
    yield "uniform 200-500", rng(0).integers(200, 501, samples), 1024
    yield "normal 600 ± 120", rng(0).normal(600, 120, samples).clip(1, 2048).astype(int), 2048
    yield "log-normal", rng(0).lognormal(6.5, 0.8, samples).clip(1, 4096).astype(int), 4096
    yield "log-normal, long rows", rng(0).lognormal(6.5, 0.8, samples).clip(1, 4096).astype(int), 32768
    yield "long context", rng(0).lognormal(10.5, 1, samples // 5).clip(1, 2**20).astype(int), 2**20
    yield "triplets", triplets(rng(0), 3000, 8192), 8192
    yield "full bins cut in 3 to 7", cut_bins(rng(0), 3000, 2048), 2048


def read_lengths(path):
    """Lengths from .npy, a JSON list, JSON `counts` (of length 1, 2, ...), one number a line, or a table.

    A table's lengths are its `length` column, or else the sum of its columns whose names end in `tokens`.
    """
    if Path(path).suffix.lower() == ".npy":
        return np.load(path)
    text = read_text(path).rstrip("\x1a")
    if not text.lstrip().startswith(("[", "{")):
        return _table_lengths(text, path)
    try:
        data = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if isinstance(data, list):
        return data
    counts = data.get("counts")
    if not isinstance(counts, list) or any(type(count) is not int or count < 0 for count in counts):
        raise ValueError(f"{path} must hold a list of lengths, or `counts`: the samples of length 1, 2, 3 and so on.")
    if sum(counts) > MAX_SAMPLES:
        raise ValueError(f"{path} counts {sum(counts):,} samples; the limit is {MAX_SAMPLES:,}.")
    return np.repeat(np.arange(1, len(counts) + 1), counts)


def _table_lengths(text, path):
    lines, columns, delimiter, lengths = text.split("\n"), None, ",", []
    for number, line in enumerate(lines, 1):
        if not line.strip(" \t\xa0,;|\"'"):
            continue
        if columns is None and not re.fullmatch(r"[-+\d\s.,;\"']+", line):
            delimiter = max(",;\t|", key=line.count)
            names = [name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter))]
            wanted = "length" if "length" in names else ".*tokens"
            columns, width = [i for i, name in enumerate(names) if re.fullmatch(wanted, name)] or None, len(names)
            continue  # a header, or a title above it
        if columns is None:
            columns, width = [0], 1
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        picked = [cells[i] if i < len(cells) else "" for i in columns]
        if cells[0].lower().rstrip(":") in ("total", "sum", "grand total"):
            raise ValueError(f"{path}, line {number} is a total, and not a sample. Remove it.")
        # 1.000 is left out: it may be one or a thousand.
        plain = all(re.fullmatch(r"\d{1,15}(\.00?|(\.\d+)?[eE]\+?0?\d)?", cell) for cell in picked)
        if any(cells[width:]) or not plain or not all(float(cell).is_integer() for cell in picked):
            raise ValueError(f"{path}, line {number}: expected whole numbers in plain digits, but found {line[:80]!r}.")
        lengths.append(sum(int(float(cell)) for cell in picked))
    if not lengths:
        raise ValueError(f"{path} has no lengths. Give one a line, or a table with a `length` or `...tokens` column.")
    return lengths
