"""This process's place in the job: who shares its rows, who holds other samples, and what all do together."""

from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from torch import Tensor

from axo_core.parallel.groups import on_any_rank, sequence_group

T = TypeVar("T")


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
