"""Packs a stream on the fly, and deals its bins to the replicas.

Every replica reads and packs the whole stream, and collates only its own bins. That repeats the reading, but the
replicas end together without a message, and one small state resumes the stream under any number of them.
"""

import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import chain, islice, pairwise
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from axo_core.batch.dataset import Bin, Rows
from axo_core.batch.seeding import OwnGenerators, mixed_seed
from axo_core.data.layouts import GROUP, SAMPLE, layout_of
from axo_core.data.length_limit import EARLIER_LIMIT, best_and_worst, check_limit, fit_row
from axo_core.data.summary import Summary
from axo_core.packing.buffer import Buffer

_STATES_KEPT = 1024  # batches by which reading may be ahead of training
Row = dict[str, Any]
_CHUNK = 64  # rows that a worker sends at once
_HOPELESS = 10_000  # rows in a row that are all dropped before an endless stream is given up on


@dataclass(frozen=True)
class StreamSettings:
    max_seq_length: int
    capacity: int  # tokens in a bin
    bins: int = 1  # in one replica's batch
    strategy: str = "drop"
    bin_size: int | None = None
    buffer_size: int | None = None
    sequential: bool = False
    drop_last: bool = False
    seed: int = 0
    replicas: int = 1
    replica: int = 0
    workers: int = 0
    pairs: bool = False  # whether scored groups are cut to pairs
    suffixes: bool = False  # whether those pairs keep what follows each response


@dataclass
class _Place:
    """A point in one pass: the first `read` samples are done, except those `waiting` in the buffer."""

    workers: int  # their number decides the order
    read: int = 0
    checksum: int = 0  # of the tokens of those samples
    waiting: Iterable[int] = field(default_factory=list)


class PackedStream(IterableDataset[list[Bin]]):
    """Yields one replica's batches, each a list of bins.

    Args:
        source: any iterable of tokenised rows that gives the same rows on every replica.
        compare: is given a checksum of the first rows of each pass, to check that against the other replicas.
        loader_options: for the DataLoader of the workers that read.
    """

    def __init__(
        self,
        source: Rows,
        settings: StreamSettings,
        compare: Callable[[int], None] | None = None,
        **loader_options: object,
    ) -> None:
        check_limit(settings.max_seq_length, settings.strategy)
        self.source, self.settings, self._compare, self.loader_options = source, settings, compare, loader_options
        self._epoch, self._batches = 0, 0
        self._start: _Place | None = None
        self._places = deque([self._beginning()], maxlen=_STATES_KEPT)
        self._summary, self._reported = Summary(), 0

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._start = epoch, None

    def state_after(self, batches: int) -> dict[str, Any]:
        """The place after this many batches of the current pass. It is the same on every replica."""
        place = self._places[-1 - max(0, self._batches - batches)]
        return {**asdict(place), "waiting": [int(number) for number in place.waiting]}

    def seek(self, state: dict[str, Any]) -> None:
        """Start the next pass at a place from `state_after`, which a stream with other settings may have given."""
        self._start = _Place(**state)

    def count(self, state: dict[str, Any] | None = None) -> int:
        """The batches from the start, or from that place, to the end. It reads the whole source."""
        return sum(1 for _ in self._steps(_Place(**state) if state else self._beginning(), Summary(), None))

    def report(self) -> None:
        """Say what the limit has cost, if it is more than was said before."""
        lost = self._summary.drops.total() + self._summary.cuts.total()
        if lost > self._reported:
            self._reported = lost
            self._summary.report(f"Fitted the stream to max_seq_length={self.settings.max_seq_length}")

    def __iter__(self) -> Iterator[list[Bin]]:
        start, self._start = self._start or self._beginning(), None
        self._summary, self._batches = Summary(), 0
        self._places.append(start)
        for bins, place in self._steps(start, self._summary, self._compare):
            self._places.append(place)
            self._batches += 1
            if not self._reported:  # at once, since the stream may never end
                self.report()
            yield [Bin(rows) for rows in bins[self.settings.replica :: self.settings.replicas]] or [
                Bin(example=bins[0][0])
            ]
        self.report()

    def _beginning(self) -> _Place:
        return _Place(usable_workers(self.source, self.settings.workers))

    def _steps(
        self, start: _Place, summary: Summary, compare: Callable[[int], None] | None
    ) -> Iterator[tuple[list[list[Row]], _Place]]:
        """All replicas' bins for each batch, and the place after it."""
        settings, wanted = self.settings, self.settings.bins * self.settings.replicas
        options = self.loader_options if start.workers else {}
        rows = read_rows(self.source, self._epoch, settings.seed, start.workers, **options)
        samples = fitted(rows, settings.max_seq_length, settings.strategy, summary, settings.pairs, settings.suffixes)
        feed = _Feed(samples, settings)
        feed.replay(start)
        feed.fill()
        if compare is not None:
            compare(feed.checksum)
        is_first = not start.read
        while bins := list(islice(iter(feed.take, []), wanted)):
            if len(bins) < wanted and settings.drop_last:
                if is_first:
                    raise ValueError(
                        f"dataloader_drop_last leaves no batch: the stream fills {len(bins):,} bin(s), and one step "
                        f"takes {wanted:,}. Turn it off, or lower the batch size."
                    )
                return
            is_first = False
            waiting = np.array([number for number, _ in feed.buffer.items], np.int64)
            yield _spread(bins, settings.replicas), _Place(start.workers, feed.read, feed.checksum, waiting)


class _Feed:
    """Numbers the samples, and keeps the buffer full of them."""

    def __init__(self, samples: Iterator[Row], settings: StreamSettings) -> None:
        self.samples, self.read, self.checksum = samples, 0, 0
        self.buffer: Buffer[tuple[int, Row]] = Buffer(
            settings.capacity, settings.bin_size, settings.buffer_size, settings.sequential
        )

    def replay(self, place: _Place) -> None:
        waiting = set(place.waiting)
        for row in islice(self.samples, place.read):
            self._count(row, keep=self.read in waiting)
        if (self.read, self.checksum) != (place.read, place.checksum):
            raise ValueError(
                f"The stream's first {place.read:,} samples are not those that the checkpoint was trained on: the "
                "data, its seed, the tokenizer or max_seq_length has changed. Put that back, or set "
                "ignore_data_skip=True to keep the weights and the optimizer and read this stream from its start. "
                + EARLIER_LIMIT
            )

    def fill(self) -> None:
        while not self.buffer.is_full and (row := next(self.samples, None)) is not None:
            self._count(row, keep=True)

    def take(self) -> list[Row]:
        self.fill()
        return [row for _, row in self.buffer.take()] if self.buffer.items else []

    def _count(self, row: Row, keep: bool) -> None:
        ids = layout_of(row).tokens(row)
        try:  # struct converts a list faster than numpy does
            tokens = struct.pack(f"<{len(ids)}i", *ids) if isinstance(ids, list) else np.asarray(ids, "<i4").tobytes()
        except (struct.error, TypeError, ValueError):
            raise ValueError(f"Sample {self.read} of the stream has `input_ids` that are not whole numbers.") from None
        if keep:
            self.buffer.add((self.read, row), layout_of(row).packed_length(row))
        self.checksum = zlib.crc32(tokens + len(ids).to_bytes(8, "little"), self.checksum)
        self.read += 1


def _spread(bins: list[list[Row]], replicas: int) -> list[list[Row]]:
    """At the stream's end, split bins so that no replica goes empty while there are samples enough."""
    while len(bins) < replicas and len(fullest := max(bins, key=len)) > 1:
        half = len(fullest) // 2
        bins.append(fullest[half:])
        del fullest[half:]
    return bins


class StreamLoader(DataLoader[list[Bin]]):
    """Collates a `PackedStream` in this process. It has a length only if it is given one."""

    dataset: PackedStream

    def __init__(self, stream: PackedStream, length: int | None = None, **options: Any) -> None:
        super().__init__(stream, batch_size=None, **options)
        self.length = length

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("A stream has no length.")
        return self.length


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
) -> Iterator[Row]:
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
            try:
                pieces = fit_row(sample, max_seq_length, strategy, summary, where)
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            yield from pieces
        if summary.read >= _HOPELESS:
            summary.require_samples("the stream")
    if summary.read:
        summary.require_samples("the stream")


def _samples(row: Row, max_seq_length: int) -> list[Row]:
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
