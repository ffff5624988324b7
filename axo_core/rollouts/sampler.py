"""Completes prompts with the current weights, and scores the completions. The ranks share the work and the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn
from transformers import PreTrainedTokenizerBase, TrainerState

from axo_core.batch.seeding import OwnGenerators, mixed_seed
from axo_core.data.chat.template import resolve_template, stop_token_ids
from axo_core.loss.runner import Runner
from axo_core.parallel.ranks import failing_together, wait_without_limit
from axo_core.rollouts.decoding import Completion, generate, own_stop_tokens
from axo_core.rollouts.groups import Group, ScoredGroups
from axo_core.rollouts.options import RolloutOptions
from axo_core.rollouts.prompts import Prompts
from axo_core.rollouts.rewards import Notes, Rewards

_Share = tuple[list[Group], list[tuple[str, float]]]  # one rank's groups, and the metrics that scoring them has logged


@dataclass(frozen=True)
class Sampler:
    """`runner` and `state` give the run's as they are at the moment."""

    prompts: Prompts
    rewards: Rewards
    options: RolloutOptions
    runner: Callable[[], Runner]
    state: Callable[[], TrainerState]

    def __post_init__(self) -> None:
        self.rewards.check_columns(self.prompts.columns, self.prompts.name)

    def sample(self, indices: Sequence[int], seed: int, greedy: bool = False) -> ScoredGroups:
        """All ranks must call this together. A prompt's completions depend on `seed` and its index, not on its rank."""
        ranks = self.runner().ranks
        mine = np.array_split(np.asarray(indices, np.int64), ranks.size)[ranks.rank].tolist()
        completions = self._complete(mine, seed, greedy)
        wait_without_limit()
        share: _Share = [], []
        with failing_together(), OwnGenerators(mixed_seed(seed, *mine)):
            if mine:
                share = self._score(mine, completions)
        shares = ranks.gather([share])
        groups = [group for theirs, _ in shares for group in theirs]
        return ScoredGroups(groups, self.rewards.names, [metric for _, theirs in shares for metric in theirs])

    def _complete(self, indices: list[int], seed: int, greedy: bool) -> list[list[Completion]]:
        runner, options = self.runner(), self.options
        with runner.autocast():
            return generate(
                runner.model,
                [self.prompts.ids[index].tolist() for index in indices],
                num_generations=1 if greedy else options.num_generations,
                max_new_tokens=options.max_completion_length,
                temperature=0.0 if greedy else options.rollout_temperature,
                top_p=options.rollout_top_p,
                top_k=options.rollout_top_k,
                stop_token_ids=_stop_tokens(runner.model, self.prompts.tokenizer),
                seed=[mixed_seed(seed, index) for index in indices],
                ranks=runner.ranks,
            )

    def _score(self, indices: list[int], completions: list[list[Completion]]) -> _Share:
        size, notes = len(completions[0]), Notes()
        rows = [self.prompts.row(index) for index in indices]
        columns = {name: [row[name] for row in rows for _ in range(size)] for name in rows[0]}
        prompts = columns.pop("prompt")
        ids = [list(completion.token_ids) for group in completions for completion in group]
        texts = self.prompts.tokenizer.batch_decode(ids, skip_special_tokens=True)
        answers = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        keywords = {
            **columns,
            "prompts": prompts,
            "completions": answers,
            "completion_ids": ids,
            "trainer_state": self.state(),
            "log_metric": notes.log_metric,
            "log_extra": notes.log_extra,
        }
        scores = self.rewards.score(keywords, len(ids))
        weights = 1.0 if self.options.reward_weights is None else np.asarray(self.options.reward_weights)
        rewards = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * weights, 1))

        groups = []
        for number, (index, own) in enumerate(zip(indices, completions, strict=True)):
            part = slice(number * size, (number + 1) * size)
            group = Group(
                prompt=rows[number]["prompt"],
                prompt_ids=self.prompts.ids[index].tolist(),
                texts=texts[part],
                completion_ids=[list(completion.token_ids) for completion in own],
                finished=[completion.finished for completion in own],
                scores=scores[part],
                rewards=rewards[part],
                extras={name: values[part] for name, values in notes.columns.items() if len(values) == len(ids)},
            )
            groups.append(group)
        return groups, notes.metrics


def _stop_tokens(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The model's own, and the one that ends a turn under the chat template, which a base model's config lacks."""
    return sorted({*own_stop_tokens(model), *stop_token_ids(tokenizer, resolve_template(tokenizer))})
