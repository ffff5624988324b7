"""Packs a stream on the fly, and deals its bins to the replicas.

Every replica reads and packs the whole stream, and collates only its own bins. That repeats the reading, but the
replicas end together without a message, and one small state resumes the stream under any number of them.
"""

import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from axo_core.batch.dataset import Bin, Rows
from axo_core.batch.stream_rows import fitted, read_rows, usable_workers
from axo_core.data.example import NewRow
from axo_core.data.layouts import layout_of
from axo_core.data.length_limit import EARLIER_LIMIT, check_limit
from axo_core.data.summary import Summary
from axo_core.packing.buffer import Buffer

_STATES_KEPT = 1024  # batches by which reading may be ahead of training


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
            own = bins[self.settings.replica :: self.settings.replicas]
            yield [Bin(rows) for rows in own] or [Bin(example=bins[0][0])]
        self.report()

    def _beginning(self) -> _Place:
        return _Place(usable_workers(self.source, self.settings.workers))

    def _steps(
        self, start: _Place, summary: Summary, compare: Callable[[int], None] | None
    ) -> Iterator[tuple[list[list[NewRow]], _Place]]:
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

    def __init__(self, samples: Iterator[NewRow], settings: StreamSettings) -> None:
        self.samples, self.read, self.checksum = samples, 0, 0
        self.buffer: Buffer[tuple[int, NewRow]] = Buffer(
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

    def take(self) -> list[NewRow]:
        self.fill()
        return [row for _, row in self.buffer.take()] if self.buffer.items else []

    def _count(self, row: NewRow, keep: bool) -> None:
        ids = layout_of(row).tokens(row)
        try:  # struct converts a list faster than numpy does
            tokens = struct.pack(f"<{len(ids)}i", *ids) if isinstance(ids, list) else np.asarray(ids, "<i4").tobytes()
        except (struct.error, TypeError, ValueError):
            raise ValueError(f"Sample {self.read} of the stream has `input_ids` that are not whole numbers.") from None
        if keep:
            self.buffer.add((self.read, row), layout_of(row).packed_length(row))
        self.checksum = zlib.crc32(tokens + len(ids).to_bytes(8, "little"), self.checksum)
        self.read += 1


def _spread(bins: list[list[NewRow]], replicas: int) -> list[list[NewRow]]:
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
