"""Prepares a stream as it is read."""

from collections.abc import Iterable, Iterator
from copy import copy
from functools import partial
from typing import Any

import datasets
from torch.utils.data import IterableDataset as TorchStream

from axo_core.data.encode import OPENS_RECORD, Encoder
from axo_core.data.readers.features import restored_row
from axo_core.data.summary import Summary
from axo_core.data.tokenised import Row

_BATCH = 64


def prepare_lazily(stream: Any, encoder: Encoder) -> Any:
    """A stream of the same kind. One from `datasets` keeps its shards, its shuffling and its `state_dict`."""
    if not isinstance(stream, datasets.IterableDataset):
        return _PreparedStream(stream, encoder)
    # Wrapped, each record reaches the batch as it is. As columns, records would gain each other's keys.
    wrapped = (
        stream.with_format(None)
        .map(partial(_wrap, stream.features or {}), with_indices=True)
        .select_columns(["record"])
    )
    return wrapped.map(_EncodeBatch(encoder), batched=True, batch_size=_BATCH, remove_columns=["record"])


def _wrap(features: Any, row: Row, index: int) -> Row:
    return {"record": (f"the stream, row {index}", restored_row(row, features))}


class _EncodeBatch:
    """A stream may never end, so its summary comes whenever there is news, and at every tenfold count of rows."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.reported = (0, 0)

    def __call__(self, batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        rows = [as_lists(row) for row in self.encoder.encode(batch["record"])]
        summary = self.encoder.summary
        state = (len(summary.first) + len(summary.remarks), len(str(summary.read)))
        if state != self.reported:
            self.reported = state
            summary.report("Preparing the stream, so far")
        if summary.read >= 10_000:
            summary.require_samples("the stream")
        return {name: [row[name] for row in rows] for name in (rows[0] if rows else ["input_ids"])}


class _PreparedStream(TorchStream[Row]):
    def __init__(self, stream: Iterable[Any], encoder: Encoder) -> None:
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


def as_lists(row: Row) -> Row:
    return {
        name: value.tolist() if hasattr(value, "tolist") else value
        for name, value in row.items()
        if name != OPENS_RECORD
    }
