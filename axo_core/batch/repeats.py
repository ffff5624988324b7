"""accelerate fills an epoch's last padded step with samples that have had their turn. They must not count twice."""

from itertools import chain

import torch
from accelerate.state import GradientState
from torch import Tensor

from axo_core.batch.batch import Batch
from axo_core.batch.samplers import SeededOrder
from axo_core.data.layouts import has_length
from axo_core.labels import IGNORE
from axo_core.parallel.ranks import Ranks

_NOTHING = {"labels": IGNORE, "shift_labels": IGNORE, "sample_ids": -1}


def count_rows(batch: Batch) -> int:
    return next((len(values) for values in batch.values() if isinstance(values, Tensor) and values.ndim), 1)


def fresh_rows(batch: Batch, loader: object, ranks: Ranks) -> int:
    """How many rows of the batch that `loader` has just given are no repeats. They come first."""
    rows, state = count_rows(batch), GradientState()
    is_last = loader is not None and state.active_dataloader is loader and state.end_of_dataloader
    if ranks.size == 1 or not is_last or state.remainder <= 0:
        return rows
    batches = getattr(state.active_dataloader.batch_sampler, "batch_sampler", None)
    order = list(chain(*batches)) if isinstance(batches, SeededOrder) else getattr(batches, "sampler", None)
    if order is not None and len(order) != state.active_dataloader.total_dataset_length:
        return rows  # accelerate takes the remainder from the dataset's length
    return min(rows, max(0, int(state.remainder) - ranks.rank // ranks.tensor_degree * rows))


def first_rows(batch: Batch, count: int) -> Batch:
    """A rank with no fresh row still runs one, because the others may wait for it in the model."""
    rows = count_rows(batch)
    return Batch({name: x[: max(count, 1)] if has_length(x, rows) else x for name, x in batch.items()})


def without_repeats(batch: Batch, ranks: Ranks) -> Batch:
    """For training. It must be called before the loader is asked for its next batch."""
    fresh = fresh_rows(batch, GradientState().active_dataloader, ranks)
    if fresh == count_rows(batch):
        return batch
    kept = first_rows(batch, fresh)
    for name in () if fresh else _NOTHING.keys() & kept.keys():
        kept[name] = torch.full_like(kept[name], _NOTHING[name])
    return kept


def filled(values: Tensor, rows: int) -> Tensor:
    """Ranks gather equal shapes, and accelerate cuts the filling off afterwards."""
    if values.ndim == 0:
        return values
    return torch.cat([values, values[:1].expand(max(0, rows - len(values)), *values.shape[1:])])
