"""Reads a stream's rows in an order that can be repeated, and fits them to the length limit."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice, pairwise
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from axo_core.batch.dataset import Rows
from axo_core.batch.seeding import OwnGenerators, mixed_seed
from axo_core.data.derived import best_and_worst
from axo_core.data.example import NewRow
from axo_core.data.layouts import GROUP, SAMPLE, layout_of
from axo_core.data.length_limit import fit_row
from axo_core.data.summary import Summary

_CHUNK = 64  # rows that a worker sends at once
_HOPELESS = 10_000  # rows in a row that are all dropped before an endless stream is given up on


def usable_workers(source: Rows, wanted: int) -> int:
    """Only a `datasets` stream is known to share its rows out among workers; another might give each of them all."""
    return min(wanted, source.num_shards if isinstance(source, datasets.IterableDataset) else 1)


def read_rows(source: Rows, epoch: int, seed: int, workers: int, **loader_options: Any) -> Iterator[object]:
    """One pass over `source`, read here or by `workers` others, in an order that any rank or restart reproduces."""
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    chunks = _Chunks(source, seed, epoch)
    if not workers:
        return chain.from_iterable(chunks)
    loader = DataLoader(
        chunks, batch_size=None, collate_fn=list, num_workers=workers, generator=torch.Generator(), **loader_options
    )
    return chain.from_iterable(loader)


def fitted(
    rows: Iterator[object], max_seq_length: int, strategy: str, summary: Summary, pairs: bool, suffixes: bool = False
) -> Iterator[NewRow]:
    """The samples that `strategy` makes of `rows`. `summary` counts what is lost."""
    for number, row in enumerate(rows):
        where = f"row {number} of the stream"
        if isinstance(row, Mapping) and layout_of(row) is GROUP:
            summary.read += 1
            kept = best_and_worst(dict(row), summary, where, suffixes) if pairs else [dict(row)]
            yield from (piece for each in kept for piece in fit_row(each, max_seq_length, strategy, summary, where))
            continue
        if not isinstance(row, Mapping) or row.get("input_ids") is None:
            found = f"has the columns {', '.join(map(str, row))}" if isinstance(row, Mapping) else "is not a mapping"
            raise ValueError(
                f"{where} {found}, and packing needs `input_ids`. Tokenise the stream, for example with its `map`."
            )
        if np.ndim(row["input_ids"][:1]) != 1:
            raise ValueError(f"{where} holds a batch of `input_ids`. Yield one sample a row, as a flat list of ids.")
        for sample in _samples(dict(row), max_seq_length):
            summary.read += 1
            if not len(sample["input_ids"]):
                summary.drop("no tokens", where)
                continue
            yield from fit_row(sample, max_seq_length, strategy, summary, where)
        if summary.read >= _HOPELESS:
            summary.require_samples("the stream")
    if summary.read:
        summary.require_samples("the stream")


def _samples(row: NewRow, max_seq_length: int) -> list[NewRow]:
    """A row that arrived packed stays whole if it fits. Otherwise the limit applies to each sample in it."""
    if len(row["input_ids"]) <= max_seq_length or row.get("position_ids") is None or layout_of(row).is_group:
        return [row]
    row = SAMPLE.without_padding(row)  # whose positions would look like restarts
    bounds = [0, *(np.flatnonzero(np.diff(row["position_ids"]) <= 0) + 1), len(row["input_ids"])]
    per_token = SAMPLE.per_token_columns(row)
    return [row | {name: row[name][start:stop] for name in per_token} for start, stop in pairwise(bounds)]


class _Chunks(IterableDataset[list[object]]):
    """A source's rows. It draws from global generators of its own, so its shuffle depends on seed and epoch alone."""

    def __init__(self, source: Rows, seed: int, epoch: int) -> None:
        self.source, self.seed, self.epoch = source, seed, epoch

    def __iter__(self) -> Iterator[list[object]]:
        generators, rows = OwnGenerators(mixed_seed(self.seed, self.epoch)), self._rows()
        while True:
            with generators:
                chunk = list(islice(rows, _CHUNK))
            if not chunk:
                return
            yield chunk

    def _rows(self) -> Iterator[object]:
        if hasattr(self.source, "__iter__"):
            yield from self.source
        else:
            yield from (self.source[index] for index in range(len(self.source)))
