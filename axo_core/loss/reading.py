"""Scores a batch without a gradient, in passes as large as training's."""

import math

import torch
from torch import Tensor, nn

from axo_core.batch.batch import Batch
from axo_core.batch.passes import plan_passes, select
from axo_core.labels import IGNORE
from axo_core.loss.passes import pass_limit
from axo_core.loss.runner import Runner
from axo_core.parallel.ranks import Ranks


def read_in_passes(runner: Runner, model: nn.Module, batch: Batch, temperature: float = 1.0) -> Tensor:
    """Each target's log-probability, laid out as the batch and on its device. The rows must be whole."""
    given, device = runner.demands.max_tokens_per_pass or math.inf, batch.input_ids.device
    limit = pass_limit(batch, given, of_rollouts=runner.objective.is_online, device=runner.device)
    if math.isinf(limit):
        return runner.read(model, batch, temperature).to(device)
    # A sharded model needs as many passes on each rank. A second model is whole, and one rank may read it alone.
    together = runner.ranks if runner.has_engine and model is runner.model else Ranks()
    waiting, found = plan_passes(batch, limit), []
    while together.any(bool(waiting)):
        part = select(batch, waiting.pop(0).samples if waiting else [])
        found.append(runner.read(model, part, temperature).to(device)[part.targets != IGNORE])
    values = torch.cat(found)
    return values.new_zeros(batch.input_ids.shape).masked_scatter(batch.targets != IGNORE, values)
