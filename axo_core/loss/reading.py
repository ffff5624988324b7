"""Scores a batch of rollouts without a gradient, in passes as large as training's."""

import math

import torch
from torch import Tensor, nn

from axo_core.batch.batch import Batch
from axo_core.batch.passes import plan_passes, select
from axo_core.labels import IGNORE
from axo_core.loss.passes import pass_limit
from axo_core.loss.runner import Runner
from axo_core.parallel.ranks import Ranks


def read_in_passes(runner: Runner, model: nn.Module, batch: Batch, temperature: float) -> Tensor:
    """Each target's log-probability, laid out as the batch and on its device."""
    limit = pass_limit(batch, runner.demands.max_tokens_per_pass or math.inf, of_rollouts=True, device=runner.device)
    device = batch.input_ids.device
    waiting, found = plan_passes(batch, limit), []
    together = runner.ranks if runner.has_engine else Ranks()  # a sharded model needs as many passes on each rank
    while together.any(bool(waiting)):
        part = select(batch, waiting.pop(0).samples if waiting else [])
        found.append(runner.read(model, part, temperature)[0].to(device)[part.targets != IGNORE])
    values = torch.cat(found)
    return values.new_zeros(batch.input_ids.shape).masked_scatter(batch.targets != IGNORE, values)
