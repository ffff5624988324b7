"""Rollouts as a source of batches. A step's are sampled when it asks for them: never ahead, and never in a worker."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from axo_core.batch.batch import Batch
from axo_core.batch.dataset import Rows
from axo_core.batch.samplers import Order, SeededOrder, for_whole_job
from axo_core.batch.seeding import mixed_seed
from axo_core.batch.sources import BatchSource, LoaderPlan
from axo_core.labels import IGNORE
from axo_core.loss.engine import StoreMetrics
from axo_core.loss.reading import read_in_passes
from axo_core.parallel.ranks import Ranks
from axo_core.rollouts.completion_log import CompletionLog
from axo_core.rollouts.groups import ScoredGroups
from axo_core.rollouts.micro_batches import Rollout, Share, collate, deal
from axo_core.rollouts.options import reads_rewards
from axo_core.rollouts.outside.mismatch import Baseline, end_to_end, importance_weights
from axo_core.rollouts.outside.sampler_check import SamplerCheck
from axo_core.rollouts.rewards.functions import Floats
from axo_core.rollouts.sampler import Sampler
from axo_core.rollouts.steps import PromptSets

logger = logging.getLogger(__name__)
_FORMAT = 1
_IDLE_SETS = 10  # in a row without an advantage, at which that is pointed out
_EVALUATION = -1  # stands for the epoch in its seed, so that every evaluation draws alike


@dataclass
class RolloutSource(BatchSource):
    """Training's rollouts. Every rank holds all of a step's, and trains its own share.

    Attributes:
        order: of the prompts, for the whole job.
        log: where this rank writes completions, if it does.
        show: is given a completion's text after each set.
    """

    sampler: Sampler
    order: Order
    store_metrics: StoreMetrics
    log: CompletionLog | None = None
    show: Callable[[str], None] | None = None
    _pending: list[list[Rollout]] = field(default_factory=list)  # those that a later step trains again
    _tokens: int = 0
    _idle_sets: int = 0
    _has_begun: bool = False
    _check: SamplerCheck = field(default_factory=SamplerCheck)

    def loader(self, plan: LoaderPlan) -> "RolloutLoader":
        size = plan.batch_size * plan.micro_batches * plan.ranks.dp_size
        repeats = plan.micro_batches * self.sampler.options.grpo_iterations
        order = SeededOrder(for_whole_job(self.order), plan.seed)
        return RolloutLoader(self, plan, PromptSets(order, size, plan.drop_last, repeats), self.sampler.prompts.dataset)

    def state_dict(self) -> dict[str, Any]:
        pending = [[rollout.stored() for rollout in group] for group in self._pending]
        counts = {"tokens": self._tokens, "idle_sets": self._idle_sets, "first_gap": self._check.baseline.first_gap}
        return {"format": _FORMAT, "pending": pending, **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") != _FORMAT:
            raise ValueError(
                "The checkpoint's rollouts are from another source of batches, or from a later axo-core. Upgrade, or "
                "start a new run from its weights."
            )
        self._pending = [list(map(Rollout.from_stored, group)) for group in state["pending"]]
        self._tokens, self._idle_sets = state["tokens"], state["idle_sets"]
        self._check = SamplerCheck(Baseline(state["first_gap"]))

    def batches(self, sets: PromptSets, plan: LoaderPlan) -> Iterator[Batch]:
        """This replica's micro-batches, for the rest of the epoch."""
        options, runner = self.sampler.options, self.sampler.runner
        remaining, batches_done = sets.remaining()
        iterations, iterations_done = sets.repeats // plan.micro_batches, batches_done // plan.micro_batches
        self._begin_log()
        for indices in remaining:
            groups = self._resumed(indices) if iterations_done else []
            groups = groups or self._sample(indices, mixed_seed(plan.seed, sets.epoch), plan)
            shares = self._deal(groups, plan)
            if iterations > 1 and any(each.old_logp is None for share in shares for each in share.computed):
                self._add_old_logp(shares, plan.ranks)
            for iteration in range(iterations_done, iterations):
                self._pending = groups if iteration + 1 < iterations else []
                for share in _own(shares, plan.ranks):
                    yield collate(share, runner().objective, options, self.sampler.images)
            iterations_done = 0

    def _resumed(self, indices: Sequence[int]) -> list[list[Rollout]]:
        """The pending rollouts, with their prompts' images where those lie now."""
        for group, index in zip(self._pending, indices, strict=False):
            for rollout in group:
                rollout.image_spans = _image_spans(self.sampler, index)
        return self._pending

    def _begin_log(self) -> None:
        if self.log is not None and not self._has_begun:
            self._has_begun = True
            self.log.begin(self.sampler.state().global_step)

    def _deal(self, groups: list[list[Rollout]], plan: LoaderPlan) -> list[Share]:
        skips = self.sampler.runner().objective.skips_zero_advantages
        return deal(groups, plan.micro_batches * plan.ranks.dp_size, skips)

    def _sample(self, indices: Sequence[int], seed: int, plan: LoaderPlan) -> list[list[Rollout]]:
        scored = self.sampler.sample(indices, seed)
        advantages = scored.advantages(self.sampler.options.grpo_scale_rewards)
        groups = _rollouts(scored, indices, advantages, self.sampler)
        if self.sampler.is_outside and not all(math.isnan(x) for each in scored.episodes for x in each.logprobs):
            for rollout, episode in zip((each for group in groups for each in group), scored.episodes, strict=True):
                rollout.sampler_logp = episode.logprobs
            self._hold_against_model(self._deal(groups, plan), plan.ranks)
        self._tokens += scored.tokens()
        self.store_metrics(_statistics(scored, self.sampler) | {"num_tokens": (self._tokens, "max")}, "train", 1)
        if self.log is not None:
            self.log.write(self.sampler.state().global_step + 1, scored.groups[0], scored.names, advantages[0])
        if self.show is not None:
            self.show(scored.groups[0].texts[0])
        if reads_rewards(self.sampler.runner().objective):
            self._watch_signal(groups, has_advantages=bool(advantages.any()))
        return groups

    def _hold_against_model(self, shares: list[Share], ranks: Ranks) -> None:
        """Refuse a sampler with other weights. vLLM's importance weights go into the advantages, as a factor."""
        runner, options = self.sampler.runner(), self.sampler.options
        computed = [rollout for share in shares for rollout in share.computed]
        self._add_old_logp(shares, ranks)
        vllm, allowed = self.sampler.vllm, options.max_sampler_gap
        answers = vllm.fixed_answers(len(self.sampler.prompts.tokenizer)) if vllm and allowed is None else []
        metrics = self._check.judge(runner, partial(self._read, ranks), computed, answers, allowed)
        if computed and options.use_vllm and reads_rewards(runner.objective):
            weights = importance_weights(computed)
            for rollout, weight in zip(computed, weights.tolist(), strict=True):
                rollout.advantage *= weight
            for reduction in ("mean", "min", "max"):
                metrics[f"sampling/importance_sampling_ratio/{reduction}"] = torch.from_numpy(weights), reduction
        self.store_metrics(metrics, "train", 1)
        for rollout in computed if options.grpo_iterations == 1 else ():
            rollout.old_logp = None  # so that the ratio is exactly 1

    def _read(self, ranks: Ranks, rollouts: list[Rollout]) -> Floats:
        """The model's log-probabilities, as it is now. Neighbours stay together, since they share a prompt."""
        copies = [replace(rollout, old_logp=None) for rollout in rollouts]
        size = math.ceil(len(copies) / ranks.dp_size)
        self._add_old_logp([Share(copies[at * size : (at + 1) * size], []) for at in range(ranks.dp_size)], ranks)
        return end_to_end(each.old_logp for each in copies)

    def _watch_signal(self, groups: list[list[Rollout]], has_advantages: bool) -> None:
        teaches = any(rollout.advantage and not rollout.is_masked for group in groups for rollout in group)
        self._idle_sets = 0 if teaches else self._idle_sets + 1
        if self._idle_sets != _IDLE_SETS or not self.sampler.runner().ranks.is_first:
            return
        if has_advantages:
            cause = "mask_truncated_completions has left out all that differs. Raise max_completion_length"
        else:
            cause = (
                "each prompt's completions have had equal rewards. Read completions.jsonl to check the reward "
                "function. Easier prompts, partial credit, or a higher num_generations or rollout_temperature may help"
            )
        logger.warning("The last %d sets of rollouts had nothing to learn from: %s.", _IDLE_SETS, cause)

    def _add_old_logp(self, shares: list[Share], ranks: Ranks) -> None:
        """From a pass as training makes it. In half precision the sampler's own would differ by enough to clip."""
        runner, options, found = self.sampler.runner(), self.sampler.options, []
        for share in _own(shares, ranks):
            batch = runner.objective.model_inputs(collate(share, runner.objective, options, self.sampler.images))
            values = read_in_passes(runner, runner.model, batch, options.rollout_temperature)
            found.append(values[batch.targets != IGNORE].tolist())
        by_replica = dict(ranks.gather([(ranks.dp_rank, found)]))
        for replica, theirs in by_replica.items():
            for share, logprobs in zip(shares[replica :: ranks.dp_size], map(iter, theirs), strict=True):
                for rollout in share.computed:
                    rollout.old_logp = list(islice(logprobs, rollout.tokens))


@dataclass
class RolloutLoader:
    """It has a length, a `batch_sampler` and a `dataset`, so that epochs and resuming work as for any other data."""

    source: RolloutSource
    plan: LoaderPlan
    batch_sampler: PromptSets
    dataset: Rows

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Batch]:
        return self.source.batches(self.batch_sampler, self.plan)


@dataclass
class EvaluationRollouts:
    """The loader of an evaluation. All its prompts are one set, so its metrics do not depend on the batch size."""

    sampler: Sampler
    plan: LoaderPlan
    store_metrics: StoreMetrics

    @property
    def dataset(self) -> Rows:
        return self.sampler.prompts.dataset

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / (self.plan.batch_size * self.plan.ranks.dp_size))

    def __iter__(self) -> Iterator[Batch]:
        sampler, ranks, indices = self.sampler, self.plan.ranks, range(len(self.dataset))
        scored = sampler.sample(indices, mixed_seed(self.plan.seed, _EVALUATION))
        self.store_metrics(_statistics(scored, sampler), "eval", 1)
        groups = _rollouts(scored, indices, scored.advantages(sampler.options.grpo_scale_rewards), sampler)
        objective = sampler.runner().objective
        shares = deal(groups, len(self) * ranks.dp_size, objective.skips_zero_advantages)
        return (collate(share, objective, sampler.options, sampler.images) for share in _own(shares, ranks))


def _own(shares: list[Share], ranks: Ranks) -> list[Share]:
    return shares[ranks.dp_rank :: ranks.dp_size]


def _statistics(scored: ScoredGroups, sampler: Sampler) -> dict[str, object]:
    if not reads_rewards(sampler.runner().objective):
        return {**scored.statistics()}
    without_spread = scored.share_without_spread(sampler.options.grpo_scale_rewards)
    return {**scored.statistics(), "frac_reward_zero_std": without_spread}


def _image_spans(sampler: Sampler, index: int) -> list[dict[str, object]]:
    return [span._asdict() for span in sampler.prompts.spans[index]]


def _rollouts(
    scored: ScoredGroups, indices: Sequence[int], advantages: Floats, sampler: Sampler
) -> list[list[Rollout]]:
    masks = sampler.options.mask_truncated_completions
    spans = (_image_spans(sampler, index) for index in indices)
    return [
        [
            Rollout(episode.branches, advantage, is_masked=masks and not episode.finished, image_spans=images)
            for episode, advantage in zip(group.episodes, own, strict=True)
        ]
        for group, own, images in zip(scored.groups, advantages.tolist(), spans, strict=True)
    ]
