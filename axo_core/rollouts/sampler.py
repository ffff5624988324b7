"""Makes each prompt's episodes with the current weights, and scores them. The ranks share the work and the result."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from transformers import TrainerState

from axo_core.batch.images import NO_PROCESSOR
from axo_core.batch.seeding import OwnGenerators, mixed_seed
from axo_core.data.chat.template import resolve_template, stop_token_ids
from axo_core.data.media.processor import ImageReader
from axo_core.data.media.spans import keyed_tokens
from axo_core.loss.runner import Runner
from axo_core.model.probes.tools import untouched
from axo_core.overrides import shadowed
from axo_core.parallel.ranks import failing_together, wait_without_limit
from axo_core.rollouts.agents.agent import PATIENCE, Agent
from axo_core.rollouts.decoding.generation import Completion, generate, own_stop_tokens, ranks_in_lockstep
from axo_core.rollouts.decoding.images import ImageEngine
from axo_core.rollouts.decoding.lockstep import Lockstep, PeerFailed, after_meeting_peers
from axo_core.rollouts.decoding.token_choice import Sampling
from axo_core.rollouts.engines import Engine, OwnEngine, Request
from axo_core.rollouts.episodes import Episode
from axo_core.rollouts.groups import Group, ScoredGroups
from axo_core.rollouts.options import RolloutOptions
from axo_core.rollouts.outside.rollout_func import read_rollouts
from axo_core.rollouts.outside.vllm_engine import VllmEngine
from axo_core.rollouts.prompts import Prompts
from axo_core.rollouts.rewards.functions import Rewards
from axo_core.rollouts.rewards.scoring import Sampled, score
from axo_core.rollouts.users_code import RolloutError, blaming

_MOST_WORKSPACES = 256  # on one rank at a time. Each has a thread, and perhaps an environment


@dataclass(frozen=True)
class Sampler:
    """`runner` and `state` give the run's as they are at the moment.

    Attributes:
        rollout_func: is given this rank's prompts, and samples in our place.
        waits_for_tools: whether all episodes wait for the slowest tool, so that no timing changes a batch.
    """

    prompts: Prompts
    rewards: Rewards
    options: RolloutOptions
    runner: Callable[[], Runner]
    state: Callable[[], TrainerState]
    rollout_func: Callable[[list[object]], object] | None = None
    vllm: VllmEngine | None = None
    waits_for_tools: bool = False
    _lockstep: Lockstep = field(default_factory=Lockstep)

    def __post_init__(self) -> None:
        if self.prompts.has_images and (self.is_outside or self.prompts.openings is not None):
            raise ValueError(
                f"{self.prompts.name} has images, which only the model's own sampler takes, and for one turn. "
                "Leave out use_vllm, rollout_func, tools and environment_factory."
            )
        if self.prompts.has_images and self.images is None:
            raise ValueError(NO_PROCESSOR)
        if self.rollout_func is None:  # which may return further columns
            further = (
                ["environments"] if self.prompts.openings and self.prompts.openings.toolbox.has_environments else []
            )
            self.rewards.check_columns([*self.prompts.columns, *further], self.prompts.name)

    @property
    def images(self) -> ImageReader | None:
        """The processor, if the prompts need it."""
        return self.runner().demands.images if self.prompts.has_images else None

    @property
    def is_outside(self) -> bool:
        """Whether something other than the model itself samples."""
        return self.rollout_func is not None or self.vllm is not None

    def sample(self, indices: Sequence[int], seed: int, greedy: bool = False) -> ScoredGroups:
        """All ranks must call this together. A prompt's episodes depend on `seed` and its index, not on its rank."""
        runner, scored = self.runner(), ScoredGroups([], self.rewards.names, [])
        ranks, size = runner.ranks, len(indices)
        if self.vllm is not None:
            self.vllm.update(runner.model, self.prompts.tokenizer, self._stops(), self.prompts.limit)
        if self.prompts.openings is not None:
            size = max(1, _MOST_WORKSPACES // self.options.num_generations) * ranks.size
        for start in range(0, len(indices), size):
            mine = np.array_split(np.asarray(indices[start : start + size], np.int64), ranks.size)[ranks.rank].tolist()
            for groups, metrics in ranks.gather([self._own_groups(mine, seed, greedy)]):
                scored.groups += groups
                scored.metrics += metrics
        return scored

    def _own_groups(self, indices: list[int], seed: int, greedy: bool) -> tuple[list[Group], list[tuple[str, float]]]:
        seeds = [mixed_seed(seed, index) for index in indices]
        if self.rollout_func is not None:
            sampled = self._from_function(self.rollout_func, indices, mixed_seed(seed, *indices))
        elif self.prompts.openings is not None:
            sampled = self._with_tools(indices, seeds)
        else:
            sampled = self._in_one_turn(indices, seeds, greedy)
        wait_without_limit()
        with failing_together(), OwnGenerators(mixed_seed(seed, *indices)):
            if sampled.refusal is not None:
                raise sampled.refusal
            self.prompts.check_sampled(branch.token_ids for each in sampled.episodes for branch in each.branches)
            rows = [self.prompts.row(index) for index in indices if sampled.episodes]
            tokenizer, weights = self.prompts.tokenizer, self.options.reward_weights
            return score(sampled, rows, self.rewards, weights, tokenizer, self.state()) if rows else ([], [])

    def _in_one_turn(self, indices: list[int], seeds: list[int], greedy: bool) -> Sampled:
        runner, options = self.runner(), self.options
        prompts = [tuple(self.prompts.ids[index].tolist()) for index in indices]
        copies, room = 1 if greedy else options.num_generations, options.max_completion_length
        if self.vllm is not None:
            requests = [Request(prompt, room, 0, 0) for prompt in prompts for _ in range(copies)]
            completions = [turn.completion for turn in self.vllm.complete(requests)]
        elif self.prompts.has_images:
            completions = [completion for group in self._with_images(indices, seeds, greedy) for completion in group]
        else:
            with runner.autocast():
                groups = generate(
                    runner.model,
                    prompts,
                    num_generations=copies,
                    max_new_tokens=room,
                    temperature=0.0 if greedy else options.rollout_temperature,
                    top_p=options.rollout_top_p,
                    top_k=options.rollout_top_k,
                    stop_token_ids=self._stops(),
                    seed=seeds,
                    ranks=runner.ranks,
                )
            completions = [completion for group in groups for completion in group]
        return Sampled([Episode.of(prompts[at // copies], each) for at, each in enumerate(completions)])

    def _with_images(self, indices: list[int], seeds: list[int], greedy: bool) -> list[list[Completion]]:
        runner, options, spans = self.runner(), self.options, [self.prompts.spans[index] for index in indices]
        keyed = map(keyed_tokens, (self.prompts.ids[index] for index in indices), spans)
        sampling = Sampling(
            0.0 if greedy else options.rollout_temperature, options.rollout_top_p, options.rollout_top_k
        )
        engine = ImageEngine(runner, sampling, self._stops(), options.max_completion_length)
        with runner.autocast():
            prompts = [tuple(ids.tolist()) for ids in keyed]
            return engine.complete(prompts, spans, seeds, 1 if greedy else options.num_generations)

    def _with_tools(self, indices: list[int], seeds: list[int]) -> Sampled:
        runner, options, openings = self.runner(), self.options, self.prompts.openings
        assert openings is not None
        refusal: ValueError | None = None
        try:
            plays = openings.begin([self.prompts.dataset[index] for index in indices], seeds, options.num_generations)
        except ValueError as error:  # the other ranks may need this one until they have finished
            plays, refusal = [], error
        sampling = Sampling(options.rollout_temperature, options.rollout_top_p, options.rollout_top_k)
        own = OwnEngine(runner.model, sampling, self._stops(), ranks_in_lockstep(runner.model, runner.ranks))
        engine: Engine = self.vllm or own
        with runner.autocast(), OwnGenerators(mixed_seed(0, *seeds)):
            self._agent.play(plays, engine)
        refusal = refusal or next((RolloutError(play.refusal) for play in plays if play.refusal), None)
        columns: dict[str, object] = {"prompts": [play.prompt for play in plays]}
        if openings.toolbox.has_environments:
            columns["environments"] = [play.workspace.environment for play in plays]
        return Sampled([play.episode for play in plays], columns, refusal=refusal)

    def _from_function(self, function: Callable[[list[object]], object], indices: list[int], seed: int) -> Sampled:
        runner, options = self.runner(), self.options
        has_server = self.vllm is not None and self.vllm.ranks.size > 1
        is_joint = has_server or ranks_in_lockstep(runner.model, runner.ranks).size > 1
        if not indices and not is_joint:
            return Sampled([])
        prompts = [deepcopy(self.prompts.row(index)["prompt"]) for index in indices]
        count, room = len(indices) * options.num_generations, options.max_completion_length
        try:
            with (
                self._in_lockstep(has_server, len(indices)) if is_joint else nullcontext(),
                blaming("rollout_func"),
                OwnGenerators(seed),
                untouched(runner.model),
                runner.autocast(),
            ):
                torch.manual_seed(seed)  # an accelerator's generator too, which `untouched` puts back
                output = function(prompts)
            episodes, completion_ids, columns = read_rollouts(output, count, self._stops(), room, self.prompts.limit)
        except RolloutError as error:
            return Sampled([], refusal=error)
        except PeerFailed:  # that rank's refusal will be raised on this one too
            return Sampled([])
        return Sampled(episodes, columns, completion_ids)

    @contextmanager
    def _in_lockstep(self, has_server: bool, prompts: int) -> Iterator[None]:
        most = max(self.runner().ranks.gather([prompts]))
        with self._lockstep.watching(most), ExitStack() as stack:
            if has_server and self.vllm is not None:
                adapter = self.vllm.adapter
                stack.enter_context(shadowed(adapter, generate=after_meeting_peers(adapter.generate)))
            yield

    @cached_property
    def _agent(self) -> Agent:
        assert self.prompts.openings is not None
        return Agent(self.prompts.openings.chat, self.options, math.inf if self.waits_for_tools else PATIENCE)

    def _stops(self) -> tuple[int, ...]:
        """The model's own, and the one that ends a turn under the chat template, which a base model's config lacks."""
        tokenizer, openings = self.prompts.tokenizer, self.prompts.openings
        template = resolve_template(tokenizer) if openings is None else openings.chat.template.text
        return tuple(sorted({*own_stop_tokens(self.runner().model), *stop_token_ids(tokenizer, template)}))
