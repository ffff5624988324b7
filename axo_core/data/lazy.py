"""Prepares a stream as it is read."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import partial

import datasets
from torch.utils.data import IterableDataset as TorchStream

from axo_core.data.arrow import as_python
from axo_core.data.encode import OPENS_RECORD, Encoder
from axo_core.data.example import NewRow, Row
from axo_core.data.readers.features import restored_row
from axo_core.data.summary import Summary

_BATCH = 64


def prepare_lazily(stream: Iterable[object], encoder: Encoder) -> datasets.IterableDataset | TorchStream[Row]:
    """A stream of the same kind. One from `datasets` keeps its shards, its shuffling and its `state_dict`."""
    if not isinstance(stream, datasets.IterableDataset):
        return _PreparedStream(stream, encoder)
    # Wrapped, each record reaches the batch as it is. As columns, records would gain each other's keys.
    wrapped = (
        stream.with_format(None)
        .map(partial(_wrap, stream.features or {}), with_indices=True)
        .select_columns(["record"])
    )
    return wrapped.map(partial(_encode_batch, encoder), batched=True, batch_size=_BATCH, remove_columns=["record"])


def _wrap(features: Mapping[str, object], row: Row, index: int) -> Row:
    return {"record": (f"the stream, row {index}", restored_row(row, features))}


def _encode_batch(encoder: Encoder, batch: Mapping[str, list[tuple[str, object]]]) -> dict[str, list[object]]:
    rows = [as_lists(row) for rows in encoder.batches(batch["record"]) for row in rows]
    encoder.summary.report_progress("the stream")
    return {name: [row[name] for row in rows] for name in (rows[0] if rows else ["input_ids"])}


class _PreparedStream(TorchStream[Row]):
    def __init__(self, stream: Iterable[object], encoder: Encoder) -> None:
        self.stream, self.encoder = stream, encoder

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Row]:
        encoder = copy(self.encoder)
        encoder.summary = Summary()
        for rows in encoder.batches((f"the stream, row {i}", record) for i, record in enumerate(self.stream)):
            yield from map(as_lists, rows)
        encoder.summary.report("Prepared the stream")


def as_lists(row: Row) -> NewRow:
    """A prepared row as a stream gives it: plain Python, without our own bookkeeping."""
    return {name: as_python(value) for name, value in row.items() if name != OPENS_RECORD}
