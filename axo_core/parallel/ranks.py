"""This process's place in the job: who shares its rows, who holds other samples, and what all do together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import count
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from torch import Tensor

T = TypeVar("T")
_meetings, _votes = count(), count()


@dataclass(frozen=True)
class Ranks:
    """Consecutive ranks form a replica, which holds one set of samples. The default is a job of one process.

    Attributes:
        sequence_degree: the ranks that each hold some of a row's tokens.
        tensor_degree: the ranks that each hold a part of every layer.
        scheme: how the ranks that share a row attend over all of it.
    """

    rank: int = 0
    size: int = 1
    sequence_degree: int = 1
    tensor_degree: int = 1
    scheme: str = "allgather"

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def dp_size(self) -> int:
        return self.size // self._replica_size

    @property
    def dp_rank(self) -> int:
        return self.rank // self._replica_size

    @property
    def sequence_group(self) -> dist.ProcessGroup:
        """The ranks that share this one's rows. The first time, all ranks must ask together."""
        return sequence_group(self.sequence_degree)

    @property
    def _replica_size(self) -> int:
        return self.sequence_degree * self.tensor_degree

    def sum(self, values: Tensor) -> Tensor:
        """The sum over the replicas of what each rank of a replica has alike. With several ranks it is in float64."""
        if self.size == 1:
            return values
        total = values.to(torch.float64, copy=True)
        dist.all_reduce(total)
        return total / self._replica_size

    def gather(self, items: list[T]) -> list[T]:
        """All ranks' items, in the order of the ranks."""
        return items if self.size == 1 else list(gather_object(items))

    def any(self, flag: bool) -> bool:
        """Whether any rank passes True. No rank waits for its device."""
        return flag if self.size == 1 else on_any_rank(flag)


def sequence_group(degree: int) -> dist.ProcessGroup:
    """This rank's group of `degree` consecutive ranks. All ranks must ask together."""
    return _group(degree, dist.group.WORLD)


@cache
def _group(degree: int, world: dist.ProcessGroup) -> dist.ProcessGroup:
    group: dist.ProcessGroup = world if degree == dist.get_world_size() else dist.new_subgroups(degree)[0]
    return group


@contextmanager
def failing_together() -> Iterator[None]:
    """If bad input or a bad file fails the block on any rank, all ranks raise that error."""
    problem = None
    try:
        yield
    except (OSError, ValueError) as error:
        problem = error
    for found in filter(None, gather_object([problem])):
        raise problem or found


def on_any_rank(flag: bool) -> bool:
    """Whether any rank passes True. It goes through the job's store, so no rank waits for its device."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return flag
    store, ranks, number = dist.distributed_c10d._get_default_store(), dist.get_world_size(), next(_votes)
    ayes, arrived = divmod(store.add(f"axo_core/votes/{number}", 1 + flag * (ranks + 1)), ranks + 1)
    if arrived == ranks:  # so every rank has read the result before this one
        for old in (f"axo_core/votes/{number}", f"axo_core/result/{number - 1}"):
            store.delete_key(old)
        store.set(f"axo_core/result/{number}", str(ayes))
    return int(store.get(f"axo_core/result/{number}")) > 0


def wait_without_limit() -> None:
    """A barrier for work of any length. A collective gives up after `ddp_timeout`, so this one uses the job's store."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    store, key = dist.distributed_c10d._get_default_store(), f"axo_core/meeting/{next(_meetings)}"
    if store.add(key, 1) % dist.get_world_size() == 0:
        store.set(f"{key}/complete", "")
    store.wait([f"{key}/complete"], timedelta(days=20))
    gather_object([None])  # the rank that hosts the store must not exit while another still reads it


def give_up_next_wait() -> None:
    """For a rank that fails alone. The others leave `wait_without_limit` for a collective, which notices its exit."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.distributed_c10d._get_default_store().set(f"axo_core/meeting/{next(_meetings)}/complete", "")
