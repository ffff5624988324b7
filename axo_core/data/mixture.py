"""Several sources as one dataset: each one's own options, how often it is repeated, and what is held out."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real

import datasets
import numpy as np
from numpy.typing import NDArray

from axo_core.data.arrow import column_values
from axo_core.data.columns import Columns
from axo_core.data.encode import BOOKKEEPING, OPENS_RECORD, TARGETS
from axo_core.data.example import Row
from axo_core.data.readers.files import Records
from axo_core.data.readers.sources import Source, find_sources
from axo_core.data.summary import Summary, announce, excerpt
from axo_core.names import plural

TRAIN_ON = ("auto", "assistant", "last", "all", "each_turn")
_MOST_REPEATS = 10_000


@dataclass
class SourceOptions:
    """A source that is given as a mapping. An unset `columns` or `train_on` is that of the whole preparation."""

    path: object
    repeat: float = 1
    max_rows: int | None = None
    columns: Mapping[str, str] | None = None
    train_on: str | None = None

    def __post_init__(self) -> None:
        repeat, rows = self.repeat, self.max_rows
        if isinstance(repeat, bool) or not isinstance(repeat, Real) or not 0 < repeat <= _MOST_REPEATS:
            raise ValueError(f"A source's repeat must be above 0 and at most {_MOST_REPEATS:,}; got {repeat!r}.")
        if rows is not None and (isinstance(rows, bool) or not isinstance(rows, Integral) or rows < 1):
            raise ValueError(f"A source's max_rows must be a whole number, 1 or more; got {rows!r}.")
        if self.train_on not in (None, *TRAIN_ON):
            raise ValueError(f"A source's train_on must be one of {', '.join(TRAIN_ON)}; got {self.train_on!r}.")


class Part:
    """One source, with the files or shards that it stands for."""

    def __init__(self, options: SourceOptions, columns: Columns, train_on: str, streaming: bool) -> None:
        self.options, self.files = options, find_sources(options.path, streaming)
        self.columns = columns if options.columns is None else columns.with_mapping(options.columns)
        self.train_on = options.train_on or train_on
        self.name = os.fspath(options.path) if isinstance(options.path, str | os.PathLike) else self.files[0].name

    def key(self, seed: int) -> list[object]:
        """All that decides this source's rows, for the cache's key."""
        chosen = self.options.max_rows and [self.options.max_rows, seed]
        return [[(each.name, each.digest()) for each in self.files], self.columns.mapping, self.train_on, chosen]

    def records(self, summary: Summary, encoding: str | None, seed: int) -> Iterator[tuple[Source, Records]]:
        """Under `max_rows`, the rows are counted first, so that only the chosen ones are tokenised."""
        wanted: Iterator[bool] | None = None
        if self.options.max_rows:
            count = sum(
                each.rows or sum(1 for _ in each.records(self.columns, summary, encoding)) for each in self.files
            )
            wanted = iter((np.random.default_rng(seed).permutation(count) < self.options.max_rows).tolist())
        for file in self.files:
            records = file.records(self.columns, summary, encoding)
            yield file, records if wanted is None else (record for record in records if next(wanted))


def find_parts(source: object, columns: Columns, train_on: str, streaming: bool = False) -> list[Part]:
    """The sources in what the user gave: one, a list of them, or a list of records that is itself one."""

    def is_source(item: object) -> bool:
        if not isinstance(item, Mapping) or isinstance(item, datasets.DatasetDict):
            return True
        return "path" in item and not columns.has_shape(tuple(item))

    items = source if isinstance(source, list | tuple) and source and all(map(is_source, source)) else [source]
    options = [
        _source_options(item)
        if isinstance(item, Mapping) and "path" in item and is_source(item)
        else SourceOptions(item)
        for item in items
    ]
    return [Part(each, columns, train_on, streaming) for each in options]


def _source_options(given: Row) -> SourceOptions:
    known = [field.name for field in fields(SourceOptions)]
    for key in given:
        if key not in known:
            raise ValueError(
                f"The source {excerpt(given['path'], 200)} has the unknown key {excerpt(key)}. Its keys are "
                f"{', '.join(known)}. If it is meant as a record, its columns match no known shape."
            )
    return SourceOptions(**given)


class Mixture:
    """Each source's samples once, end to end. A record's turns under `each_turn` are chosen together."""

    def __init__(self, dataset: datasets.Dataset, parts: list[Part], summary: Summary, seed: int) -> None:
        self.parts, self.ends, self.seed = parts, summary.source_ends, seed
        self.has_chats, self.drops = summary.has_chats, summary.drops
        self.records = column_values(dataset, OPENS_RECORD).cumsum() - 1
        self.targets = column_values(dataset, TARGETS)
        self.dataset = dataset.remove_columns(BOOKKEEPING)

    def whole(self) -> datasets.Dataset:
        """Every sample, as often as its source is repeated."""
        return self._repeated(np.ones(len(self.dataset), bool))

    def split(self, fraction: float) -> tuple[datasets.Dataset, datasets.Dataset]:
        """The training samples, and those held out before any is repeated."""
        is_held_out = held_out(int(self.records[-1]) + 1, fraction, self.seed)[self.records]
        return self._repeated(~is_held_out), _selected(self.dataset, np.flatnonzero(is_held_out))

    def _repeated(self, allowed: NDArray[np.bool_]) -> datasets.Dataset:
        chosen = []
        for number, (part, start, end) in enumerate(zip(self.parts, [0, *self.ends], self.ends, strict=False)):
            samples = start + np.flatnonzero(allowed[start:end])
            copies, rest = divmod(part.options.repeat, 1)
            chosen.append(np.tile(samples, int(copies)))
            if rest and len(samples):
                _, records = np.unique(self.records[samples], return_inverse=True)
                order = np.random.default_rng([self.seed, number]).permutation(records[-1] + 1)
                extra_records = max(round(rest * len(order)), 0 if copies else 1)
                chosen[-1] = np.append(chosen[-1], samples[order[records] < extra_records])
        if len(self.parts) > 1 or self.parts[0].options.repeat != 1:
            self._report(chosen)
        return _selected(self.dataset, np.concatenate(chosen))

    def _report(self, chosen: list[NDArray[np.intp]]) -> None:
        totals = [int(self.targets[samples].sum()) for samples in chosen]
        lines = [
            f"  {part.name}: {plural(len(samples), 'sample')}, {plural(total, 'trained token')} "
            f"({total / max(1, sum(totals)):.1%})"
            for part, samples, total in zip(self.parts, chosen, totals, strict=True)
        ]
        announce("Sources:", *lines)


def held_out(count: int, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Which of `count` records are held out. The same seed cuts alike on every rank."""
    if not 0 < fraction < 1:
        raise ValueError(f"eval_fraction must be between 0 and 1, such as 0.05; got {fraction!r}.")
    if count < 2:
        raise ValueError(f"eval_fraction needs 2 or more samples, but there are {count}.")
    size = min(max(round(fraction * count), 1), count - 1)
    return np.isin(np.arange(count), np.random.default_rng(seed).permutation(count)[:size])


def _selected(dataset: datasets.Dataset, indices: NDArray[np.intp]) -> datasets.Dataset:
    return dataset if np.array_equal(indices, np.arange(len(dataset))) else dataset.select(indices, keep_in_memory=True)
