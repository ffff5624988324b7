"""Sums of per-token values over each sample or response, whole even where ranks share its row."""

import torch
from torch import Tensor

from axo_core.batch.batch import Batch
from axo_core.labels import IGNORE
from axo_core.parallel.collectives import Collective, all_sum


def sample_sums(values: Tensor, batch: Batch, over_ranks: Collective = all_sum) -> Tensor:
    """[samples], of `values` [rows, tokens]."""
    if not batch.is_packed:
        real = batch["attention_mask"] != 0 if "attention_mask" in batch else values.new_ones((), dtype=torch.bool)
        return torch.where(real, values, 0).sum(1)
    return _sums(values, batch["sample_ids"], batch.segments.samples, batch, over_ranks)


def response_sums(values: Tensor, batch: Batch, over_ranks: Collective = all_sum) -> Tensor:
    """[groups, 1 + k, ...]: over a group's targets outside its responses, then over each response's.

    There is at least one group.
    """
    scores = batch.segments.scores
    groups, width = max(len(scores), 1), 1 + max(map(len, scores), default=2)
    slots = torch.where(batch["shift_labels"] != IGNORE, batch["sample_ids"] * width + batch["pair_roles"], -1)
    return _sums(values, slots, groups * width, batch, over_ranks).view(groups, width, *values.shape[2:])


def _sums(values: Tensor, slots: Tensor, count: int, batch: Batch, over_ranks: Collective) -> Tensor:
    """[count, ...]: the sum of the values in each slot. Those in slot -1 are left out."""
    # Runs of a sorted copy, because index_add is not deterministic on CUDA. In float64, because each is summed in turn.
    sorted_slots, order = slots.flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_slots, torch.arange(-1, count + 1, device=slots.device))
    terms = values.flatten(0, 1).index_select(0, order).to(torch.float32 if values.is_mps else torch.float64)
    sums = torch.segment_reduce(terms, "sum", offsets=offsets, unsafe=True)[1:].to(values.dtype)
    exchange = batch.segments.exchange
    return sums if exchange is None or not count else over_ranks(sums, exchange.group)
