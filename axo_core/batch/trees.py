"""What tree packing needs of a dataset, and what it would gain on one."""

from collections.abc import Iterator

import datasets
import numpy as np

from axo_core.batch.dataset import Rows
from axo_core.data.example import Ints, Row
from axo_core.data.layouts import SAMPLE, common_length, layout_of
from axo_core.data.media.spans import SPANS, keyed_tokens, spans_of
from axo_core.data.tokenised import with_masks_applied
from axo_core.data.vocabulary import column_of, is_readable
from axo_core.packing.forest import Forest

_Sample = tuple[Ints, int]  # its ids, and the tokens that it costs
_RUNS, _RUN = 8, 256  # an estimate reads runs of neighbours, since related samples usually lie together


def forest_of(dataset: Rows, shares: bool, column: str | None) -> Forest:
    """A group's first sequence stands for it. The sampler counts the rest of its length as shared with nothing."""
    is_table = isinstance(dataset, datasets.Dataset) and is_readable(dataset)
    if column is not None and column not in dataset[0]:
        raise ValueError(
            f"keep_together names the column {column!r}, but the data has {', '.join(dataset[0])}. With "
            "prepare_dataset, name it in keep_columns."
        )
    ids = None
    if column is not None and is_table:
        ids = column_of(dataset, column)
    elif column is not None:
        ids = [np.asarray(dataset[index][column]).tolist() for index in range(len(dataset))]
    if not shares:
        return Forest(None, ids, len(dataset))
    if (
        is_table
        and layout_of(dataset[0]) is SAMPLE
        and not {"attention_mask", "position_ids", "seq_lengths", SPANS} & {*dataset.column_names}
    ):
        if dataset._indices is None:
            return Forest(dataset.data.column("input_ids"), ids, len(dataset))
        whole = Forest(dataset.data.column("input_ids"), None, None)
        return whole.subset(dataset._indices.column(0).to_numpy(), ids)
    return Forest((_sample(dataset[index])[0] for index in range(len(dataset))), ids, len(dataset))


def _sample(row: Row) -> _Sample:
    example = layout_of(row).examples(with_masks_applied(row, ["seq_lengths"], boundaries=True))[0]
    return keyed_tokens(example.sequences[0].ids, spans_of(row)), len(example)


def estimated_gain(dataset: Rows, capacity: int) -> float:
    """The computed tokens of rows filled at random, over those of rows filled in sorted order, on part of the data."""
    starts = np.linspace(0, max(0, len(dataset) - _RUN), _RUNS).astype(int)
    chosen = np.unique(starts[:, None] + np.arange(min(_RUN, len(dataset)))).tolist()
    rows = dataset.with_format("numpy").__getitems__(chosen) if isinstance(dataset, datasets.Dataset) else None
    samples = [_sample(row) for row in rows or (dataset[index] for index in chosen)]
    shuffled, at_random = [samples[at] for at in np.random.default_rng(0).permutation(len(samples))], 0
    for row in _filled(shuffled, capacity, shares=False):
        at_random += sum(cost for each in _filled(_in_order(row), capacity) for _, cost in each)
    return at_random / sum(cost for row in _filled(_in_order(samples), capacity) for _, cost in row)


def _in_order(samples: list[_Sample]) -> list[_Sample]:
    return sorted(samples, key=lambda sample: sample[0].tobytes())


def _filled(samples: list[_Sample], capacity: int, shares: bool = True) -> Iterator[list[_Sample]]:
    """Rows of (ids, cost), where a cost leaves out what is shared with the sample before."""
    row: list[_Sample] = []
    room = capacity
    for ids, length in samples:
        cost = length - (common_length(row[-1][0], ids) if row and shares else 0)
        if row and cost > room:
            yield row
            row, room, cost = [], capacity, length
        row.append((ids, cost))
        room -= cost
    yield row
