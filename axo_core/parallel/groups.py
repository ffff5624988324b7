"""The ranks that share a row, and sums over the whole job."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def sequence_group(degree: int) -> Any:
    """This rank's group of `degree` consecutive ranks. All ranks must ask together."""
    return _group(degree, dist.group.WORLD)


@cache
def _group(degree: int, world: Any) -> Any:
    return world if degree == dist.get_world_size() else dist.new_subgroups(degree)[0]


def sum_over_ranks(values: Tensor) -> Tensor:
    """`values` summed over all ranks of the job in float64; unchanged in a single process."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return values
    total = values.to(torch.float64, copy=True)
    dist.all_reduce(total)
    return total
