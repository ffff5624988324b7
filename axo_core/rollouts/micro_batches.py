"""From a step's rollouts to its micro-batches. Each is a tree, in which a prompt is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.collator import PackedCollator
from axo_core.batch.wrappers import WithCapacity
from axo_core.labels import IGNORE
from axo_core.rollouts.options import RolloutOptions


@dataclass
class Rollout:
    """One completion, with all that training needs of it. A checkpoint stores these fields.

    Attributes:
        is_masked: whether it is left out of the loss, and its tokens out of the count.
        old_logp: for each token, if the weights will have changed by the time that it is trained again.
    """

    prompt_ids: list[int]
    token_ids: list[int]
    advantage: float
    is_masked: bool
    old_logp: list[float] | None = None


@dataclass
class Share:
    """The rollouts of one micro-batch: those that it computes, and those that only count."""

    computed: list[Rollout]
    skipped: list[Rollout]


def deal(groups: Sequence[Sequence[Rollout]], count: int, skips_zero_advantages: bool) -> list[Share]:
    """Whole groups in `count` shares. The largest go first, in turn, so that the shares compute about as much."""

    def is_computed(rollout: Rollout) -> bool:
        return not rollout.is_masked and (rollout.advantage != 0 or not skips_zero_advantages)

    def computed_tokens(group: Sequence[Rollout]) -> int:
        return sum(len(rollout.token_ids) for rollout in group if is_computed(rollout))

    shares = [Share([], []) for _ in range(count)]
    for at, group in enumerate(sorted(groups, key=computed_tokens, reverse=True)):
        share = shares[at % count]
        for rollout in group:
            (share.computed if is_computed(rollout) else share.skipped).append(rollout)
    return shares


def collate(share: Share, options: RolloutOptions) -> Batch:
    """A sample for each computed rollout, so that passes can divide a group.

    A last sample, without a target, carries the counts of the skipped ones.
    """
    computed, skipped = share.computed, share.skipped
    sequences = [(rollout.prompt_ids, rollout.token_ids) for rollout in computed] + [([0], [0])]
    rows = [{"prompt_ids": prompt, "response_ids": [tokens], "scores": [0.0]} for prompt, tokens in sequences]
    batch = WithCapacity(PackedCollator(orpo_nll_on_prompt=False), capacity=0, trees=True)([rows])
    is_counter = batch["sample_ids"] == len(computed)
    batch["shift_labels"][is_counter] = batch["labels"][is_counter] = IGNORE

    skipped_tokens = sum(len(rollout.token_ids) for rollout in skipped if not rollout.is_masked)
    by_sample = {
        "advantage": [*(rollout.advantage for rollout in computed), 0.0],
        "counted_tokens": [*(len(rollout.token_ids) for rollout in computed), skipped_tokens],
        "counted_completions": [*(1 for _ in computed), len(skipped)],
    }
    for name, values in by_sample.items():
        batch = batch.with_column(name, torch.tensor(values), ColumnKind.SAMPLE)
    old = [value for rollout in computed for value in rollout.old_logp or ()]
    if old:
        laid_out = torch.zeros(batch.input_ids.shape).masked_scatter(batch.targets != IGNORE, torch.tensor(old))
        batch = batch.with_column("shift_old_logp", laid_out, ColumnKind.TARGET)
    settings = {name: getattr(options, name) for name in ("rollout_temperature", "max_completion_length")}
    return Batch(batch, **settings)
