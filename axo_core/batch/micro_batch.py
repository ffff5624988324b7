"""A micro-batch with what its step knows about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

from axo_core.batch.batch import Batch


class MicroBatch(NamedTuple):
    """The batch that `compute_loss` is given, and its step's count.

    Attributes:
        items: what a summed loss is divided by: the items of all the step's micro-batches and ranks. None: a mean.
        is_repeat: it only fills up a rank's last evaluation step, so its metrics are not recorded.
        shared_sums: what `sample_sums` has returned, which all ranks that share a row hold alike.
    """

    inputs: Batch
    items: Tensor | int | None = None
    is_repeat: bool = False
    shared_sums: list[Tensor] | None = None

    def divisor(self, own_items: Tensor | int) -> Tensor | int:
        return own_items + (own_items == 0) if self.items is None else self.items


# The package passes a MicroBatch as an argument. This bridges a subclass's own code, which has no such argument.
_current: ContextVar[MicroBatch | None] = ContextVar("micro_batch", default=None)
current_micro_batch = _current.get


@contextmanager
def in_micro_batch(micro_batch: MicroBatch | None) -> Iterator[None]:
    """None is for calls that have nothing to do with the batch in hand, such as a probe's."""
    token = _current.set(micro_batch)
    try:
        yield
    finally:
        _current.reset(token)
