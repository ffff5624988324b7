"""From a step's rollouts to its micro-batches. Each is a tree, in which every shared token is computed once."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad

from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.collator import PackedCollator
from axo_core.batch.images import WithImages
from axo_core.batch.wrappers import WithCapacity
from axo_core.data.example import Row
from axo_core.data.layouts import common_length
from axo_core.data.media.processor import ImageReader
from axo_core.data.media.spans import SPANS
from axo_core.labels import IGNORE
from axo_core.objectives.base import Objective
from axo_core.rollouts.episodes import Branch
from axo_core.rollouts.options import RolloutOptions, reads_rewards

_COUNTER = [Branch([0, 0], [False, False])]


@dataclass
class Rollout:
    """One episode, with all that training needs of it. A checkpoint stores these fields.

    Attributes:
        is_masked: whether it is left out of the loss, and its tokens out of the count.
        old_logp: the model's for each sampled token, if the weights will have changed before it is trained again.
        sampler_logp: an outside sampler's own.
        image_spans: its prompt's, as a row has them.
    """

    branches: list[Branch]
    advantage: float
    is_masked: bool
    old_logp: list[float] | None = None
    sampler_logp: list[float] | None = None
    image_spans: list[dict[str, object]] = field(default_factory=list)

    def stored(self) -> dict[str, object]:
        """Without `image_spans`, which name local files."""
        return {name: value for name, value in asdict(self).items() if name != "image_spans"}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Rollout":
        return cls(**{**stored, "branches": [Branch(**branch) for branch in stored["branches"]]})

    @property
    def tokens(self) -> int:
        """The sampled ones."""
        return sum(sum(branch.is_sampled) for branch in self.branches)


@dataclass
class Share:
    """The rollouts of one micro-batch: those that it computes, and those that only count."""

    computed: list[Rollout]
    skipped: list[Rollout]


def deal(groups: Sequence[Sequence[Rollout]], count: int, skips_zero_advantages: bool) -> list[Share]:
    """Whole groups in `count` shares. The largest go first, in turn, so that the shares compute about as much."""

    def is_computed(rollout: Rollout) -> bool:
        has_loss = rollout.advantage != 0 or not skips_zero_advantages
        return has_loss and not rollout.is_masked and rollout.tokens > 0

    def computed_tokens(group: Sequence[Rollout]) -> int:
        return sum(rollout.tokens for rollout in group if is_computed(rollout))

    shares = [Share([], []) for _ in range(count)]
    for at, group in enumerate(sorted(groups, key=computed_tokens, reverse=True)):
        share = shares[at % count]
        for rollout in group:
            (share.computed if is_computed(rollout) else share.skipped).append(rollout)
    return shares


def collate(share: Share, objective: Objective, options: RolloutOptions, images: ImageReader | None = None) -> Batch:
    """A sample for each computed rollout, so that passes can divide a group. Only its sampled tokens are targets.

    A last sample, without a target, carries the counts of the skipped ones.
    """
    computed, skipped = share.computed, share.skipped
    rows, masks = zip(*map(_laid_out, [*(rollout.branches for rollout in computed), _COUNTER]), strict=True)
    if images is not None:
        spans = [*(rollout.image_spans for rollout in computed), []]
        rows = tuple({**row, SPANS: own} for row, own in zip(rows, spans, strict=True))
    packer = WithImages(PackedCollator(orpo_nll_on_prompt=False), images)
    batch = WithCapacity(packer, capacity=0, trees=True)([list(rows)])
    is_target = torch.tensor([[flag for mask in masks for flag in mask]])
    batch["shift_labels"] = batch["shift_labels"].where(is_target, IGNORE)
    batch["labels"] = pad(batch["shift_labels"][:, :-1], (1, 0), value=IGNORE)
    if not reads_rewards(objective):
        return batch

    skipped_tokens = sum(rollout.tokens for rollout in skipped if not rollout.is_masked)
    by_sample = {
        "advantage": [*(rollout.advantage for rollout in computed), 0.0],
        "counted_tokens": [*(rollout.tokens for rollout in computed), skipped_tokens],
        "counted_completions": [*(1 for _ in computed), len(skipped)],
    }
    for name, values in by_sample.items():
        batch = batch.with_column(name, torch.tensor(values), ColumnKind.SAMPLE)
    old = [value for rollout in computed for value in rollout.old_logp or ()]
    if old:
        laid_out = torch.zeros(batch.input_ids.shape).masked_scatter(is_target, torch.tensor(old))
        batch = batch.with_column("shift_old_logp", laid_out, ColumnKind.TARGET)
    settings = {name: getattr(options, name) for name in ("rollout_temperature", "max_completion_length")}
    return Batch(batch, **settings)


def _laid_out(branches: Sequence[Branch]) -> tuple[Row, list[bool]]:
    """An episode as a group with a response for each branch, and which of its positions predict a sampled token."""
    first = branches[0].token_ids
    ends = ([*each.is_sampled[:-1], True].index(True) for each in branches)
    prompt = min(*ends, *(common_length(first, each.token_ids) for each in branches))
    responses = [each.token_ids[prompt:] for each in branches]
    row = {"prompt_ids": first[:prompt], "response_ids": responses, "scores": [0.0] * len(branches)}
    # Each response starts with its own copy of the prompt's last token, and its own last one predicts nothing.
    return row, [False] * (prompt - 1) + [flag for each in branches for flag in (*each.is_sampled[prompt:], False)]
