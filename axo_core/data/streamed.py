"""Prepares rows as they are read: the user's stream, or named sources that are too large to tokenise ahead."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import datasets
import numpy as np
from torch.utils.data import IterableDataset as TorchStream

from axo_core.data.arrow import as_python, column_names
from axo_core.data.chat.corrections import described
from axo_core.data.chat.template import TODAY
from axo_core.data.encode import BOOKKEEPING, Encoder
from axo_core.data.example import NewRow, Row
from axo_core.data.mixture import Part, find_parts
from axo_core.data.readers.features import restored_row, undecoded
from axo_core.data.readers.text import known_encoding

_SHUFFLED = 4096  # samples
_OPENING = 256
_BATCH = 64


class SourceStream(TorchStream[Row]):
    """The sources take turns until each has ended. With a seed, files are shuffled, and samples within a window."""

    def __init__(self, source: object, encoder: Encoder, encoding: str | None, seed: int | None) -> None:
        self.parts = find_parts(source, encoder.columns, encoder.train_on, streaming=True)
        self.encoder, self.encoding, self.seed, self.epoch = encoder, encoding and known_encoding(encoding), seed, 0
        self.info = datasets.DatasetInfo(described(encoder.summary, encoder.template_variables.get(TODAY)))
        for part in self.parts:
            if part.options.repeat != 1:
                raise ValueError(f"{part.name} has a repeat, which needs its length. Remove that, or streaming.")

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def starts_with_chats(self) -> bool:
        """Whether a chat template applies to the first records of any source."""
        for part in self.parts:
            encoder = replace(self.encoder, columns=part.columns, train_on=part.train_on)
            records = part.files[0].records(part.columns, encoder.summary, self.encoding)
            next(filter(None, encoder.batches(records)), None)
            if encoder.summary.has_chats:
                return True
        return False

    def openings(self) -> Iterator[Row]:
        """The first samples of each source."""
        for part in self.parts:
            yield from islice(self._samples(part, None), _OPENING)

    def __iter__(self) -> Iterator[Row]:
        random = None if self.seed is None else np.random.default_rng([self.seed, self.epoch])
        streams = [self._samples(part, random) for part in self.parts]
        share = math.ceil(_SHUFFLED / len(streams))
        for window in iter(lambda: [row for stream in streams for row in islice(stream, share)], []):
            yield from window if random is None else (window[at] for at in random.permutation(len(window)))

    def _samples(self, part: Part, random: np.random.Generator | None) -> Iterator[Row]:
        encoder = replace(self.encoder, columns=part.columns, train_on=part.train_on)
        summary, limit = encoder.summary, part.options.max_rows
        files = (
            part.files if random is None or limit else [part.files[at] for at in random.permutation(len(part.files))]
        )
        records = chain.from_iterable(file.records(part.columns, summary, self.encoding) for file in files)
        for rows in encoder.batches(islice(records, limit)):
            summary.report_progress(part.name)
            yield from map(_as_lists, rows)
        summary.require_samples(part.name)


def prepare_lazily(stream: Iterable[object], encoder: Encoder) -> datasets.IterableDataset | TorchStream[Row]:
    """A stream of the same kind. One from `datasets` keeps its shards, its shuffling and its `state_dict`."""
    if not isinstance(stream, datasets.IterableDataset):
        return _PreparedStream(stream, encoder)
    # Wrapped, each record reaches the batch as it is. As columns, records would gain each other's keys.
    wrapped = (
        undecoded(stream)
        .with_format(None)
        .map(partial(_wrap, stream.features or {}), with_indices=True)
        .select_columns(["record"])
    )
    return wrapped.map(partial(_encode_batch, encoder), batched=True, batch_size=_BATCH, remove_columns=["record"])


def _wrap(features: Mapping[str, object], row: Row, index: int) -> Row:
    return {"record": (f"the stream, row {index}", restored_row(row, features))}


def _encode_batch(encoder: Encoder, batch: Mapping[str, list[tuple[str, object]]]) -> dict[str, list[object]]:
    rows = [_as_lists(row) for rows in encoder.batches(batch["record"]) for row in rows]
    encoder.summary.report_progress("the stream")
    return {name: [row.get(name) for row in rows] for name in column_names(rows) or ["input_ids"]}


class _PreparedStream(TorchStream[Row]):
    def __init__(self, stream: Iterable[object], encoder: Encoder) -> None:
        self.stream, self.encoder = stream, encoder

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Row]:
        encoder = replace(self.encoder)  # with a summary of its own
        for rows in encoder.batches((f"the stream, row {i}", record) for i, record in enumerate(self.stream)):
            encoder.summary.report_progress("the stream")
            yield from map(_as_lists, rows)
        encoder.summary.report("Prepared the stream")


def _as_lists(row: Row) -> NewRow:
    """A prepared row as a stream gives it: plain Python, without our own bookkeeping."""
    return {name: as_python(value) for name, value in row.items() if name not in BOOKKEEPING}
