"""Trains a micro-batch in as many forward and backward passes as its size needs, and finds that size if asked to."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor, nn

from axo_core.batch.batch import Batch
from axo_core.batch.passes import Pass, plan_passes, select
from axo_core.batch.sharding import shard_batch
from axo_core.checkpoint.records import read_record, write_record
from axo_core.loss.metrics import MetricBuffers
from axo_core.loss.runner import Runner

logger = logging.getLogger(__name__)
_RECORD = "passes.json"
# The tokens in a pass over rollouts. So many keep the matmuls at their full rate.
_ROLLOUT_TOKENS_ON_CPU, _ROLLOUT_TOKENS_ON_ACCELERATOR = 1024, 16384
_ROLLOUTS_IN_A_PASS = 4  # at least, since each pass computes their prompt again


@dataclass
class Passes:
    """One run's. All ranks make the same number of passes.

    Attributes:
        limit: the most tokens that a rank computes in one.
        finds_limit: whether running out of memory halves that, and starts the step again.
        together: the column whose equal values keep samples in one pass.
        of_rollouts: whether the policy decides how large a micro-batch is. It is then cut even without a limit.
    """

    accelerator: Accelerator
    metrics: MetricBuffers
    limit: float = math.inf
    finds_limit: bool = False
    together: str | None = None
    of_rollouts: bool = False
    _step: list[Batch] = field(default_factory=list)  # the micro-batches that the gradient holds so far
    _metrics_before: MetricBuffers | None = None

    def begin_step(self) -> None:
        if self.finds_limit:
            self._step, self._metrics_before = [], deepcopy(self.metrics)

    def train(self, batch: Batch, model: nn.Module, runner: Runner, run_pass: Callable[[Batch], Tensor]) -> Tensor:
        """The micro-batch's loss. `run_pass` adds a batch's gradient to `model`, and returns its loss."""
        syncs = self.accelerator.sync_gradients
        loss = self._attempt(batch, model, runner, run_pass, syncs)
        while loss is None:  # part of a gradient cannot be taken back, so the step's earlier micro-batches run again
            model.zero_grad()
            vars(self.metrics).update(vars(deepcopy(self._metrics_before)))
            clear_device_cache(garbage_collection=True)
            if all(self._attempt(earlier, model, runner, run_pass, False) is not None for earlier in self._step):
                loss = self._attempt(batch, model, runner, run_pass, syncs)
        if self.finds_limit:
            self._step.append(batch)
        return loss

    def save(self, folder: Path) -> None:
        if self.finds_limit and math.isfinite(self.limit):
            write_record(folder / _RECORD, {"max_tokens_per_pass": int(self.limit)})

    def restore(self, folder: Path) -> None:
        if self.finds_limit and (folder / _RECORD).exists():
            self.limit = min(self.limit, read_record(folder / _RECORD, max_tokens_per_pass=int)["max_tokens_per_pass"])

    def _attempt(
        self, batch: Batch, model: nn.Module, runner: Runner, run_pass: Callable[[Batch], Tensor], syncs: bool
    ) -> Tensor | None:
        """None if any rank has run out of memory."""
        ranks, whole = runner.ranks, batch.segments.whole if batch.is_shard else batch
        assert whole is not None
        # Planning reads the tokens on the host, so with no limit it waits for a failure. None stands for all samples.
        is_planned = math.isfinite(self.limit) or self.of_rollouts
        waiting: list[Pass | None] = [*self._plan(whole, runner)] if is_planned else [None]
        # A rank that fails in a pass that reduces gradients would leave the others waiting, so an empty one does that.
        reduces_apart = self.finds_limit and syncs and ranks.size > 1 and _can_retry(runner)
        total, is_last = torch.zeros((), device=runner.device), False
        while not is_last:
            is_last = not ranks.any(len(waiting) + reduces_apart > 1)
            current = waiting.pop(0) if waiting else Pass([])
            part = whole if current is None else select(whole, current.samples)
            loss = self._run(
                batch if part is whole else shard_batch(part, ranks), model, runner, run_pass, syncs and is_last
            )
            others_failed = self.finds_limit and _can_retry(runner) and ranks.any(loss is None)
            if loss is None or others_failed:
                failed = self._plan(whole, runner) if current is None else [current]
                self._halve(failed if loss is None else [], runner)
                return None
            total = total + loss
        return total

    def _plan(self, batch: Batch, runner: Runner) -> list[Pass]:
        """A subclass's loss may call the model on the padded rows, so there the padding counts."""
        unpadded = not (batch.is_packed or runner.demands.has_own_loss or runner.why_padded(batch))
        limit = pass_limit(batch, self.limit, self.of_rollouts, runner.device, runner.ranks.sequence_degree)
        return plan_passes(batch, limit, self.together, unpadded)

    def _run(
        self, batch: Batch, model: nn.Module, runner: Runner, run_pass: Callable[[Batch], Tensor], syncs: bool
    ) -> Tensor | None:
        state = self.accelerator.gradient_state
        before = state.sync_gradients
        state._set_sync_gradients(syncs)  # DeepSpeed takes its optimizer step where this is set
        try:
            with nullcontext() if syncs or runner.has_engine else self.accelerator.no_sync(model):
                return run_pass(batch)
        except RuntimeError as error:
            if not (self.finds_limit and should_reduce_batch_size(error)):
                raise
            return None
        finally:
            state._set_sync_gradients(before)

    def _halve(self, failed: list[Pass], runner: Runner) -> None:
        smallest = min(runner.ranks.gather(failed) if _can_retry(runner) else failed, key=lambda each: each.tokens)
        tokens = math.ceil(smallest.tokens / runner.ranks.sequence_degree)
        if not smallest.is_divisible:
            raise MemoryError(
                f"A single sample or group of {smallest.tokens:,} tokens does not fit in memory. Lower max_seq_length, "
                "or set activation_checkpointing, activation_offloading or sequence_parallel_degree."
            )
        if not _can_retry(runner):
            raise MemoryError(
                f"A pass of {tokens:,} tokens does not fit in memory, and ranks that share weights or rows cannot take "
                f"one back. Set max_tokens_per_pass={tokens // 2}, and resume or start again."
            )
        self.limit = tokens // 2
        if runner.ranks.is_first:
            logger.warning("Out of memory: the step starts again with max_tokens_per_pass=%d.", self.limit)


def pass_limit(batch: Batch, given: float, of_rollouts: bool, device: torch.device, sharing: int = 1) -> float:
    """The tokens in a pass that so many ranks are `sharing`. Each computes at most the `given` ones, if that is set."""
    if math.isfinite(given) or not of_rollouts:
        return given * sharing
    usual = _ROLLOUT_TOKENS_ON_CPU if device.type == "cpu" else _ROLLOUT_TOKENS_ON_ACCELERATOR
    longest = int(batch["position_ids"].max()) + 1
    return max(usual * sharing, _ROLLOUTS_IN_A_PASS * longest)


def _can_retry(runner: Runner) -> bool:
    """Otherwise a pass has collectives of its own, in which the other ranks may be waiting."""
    return not runner.has_engine and runner.ranks.sequence_degree == 1
