"""Scores a dataset's groups before the first step. The ranks share the work, and a stopped run keeps what is done."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from axo_core.batch.batch import Batch
from axo_core.batch.dataset import Bin, Rows
from axo_core.batch.padded import group_keys
from axo_core.batch.seeding import OwnGenerators
from axo_core.batch.wrappers import Collator
from axo_core.checkpoint.reference import FILE_NAME, ReferenceScores
from axo_core.checkpoint.signals import StopRequest
from axo_core.checkpoint.writes import explaining_failed_write
from axo_core.packing import pack
from axo_core.parallel.ranks import Ranks, failing_together, wait_without_limit

SAME = 1e-5  # the relative difference up to which a score is reused. A larger one only costs scoring anew.
_SAVE_SECONDS = 30.0
GroupScores = dict[int, NDArray[np.float32]]  # by a group's key, each response's summed log-probability
Score = Callable[[Batch], GroupScores]


class ScoringStopped(Exception):
    """A signal came before the first step. The scores so far have been saved."""


class Group(NamedTuple):
    row: int
    key: int
    tokens: int


@dataclass(frozen=True)
class ScoringSet:
    """A dataset to score. A run that ends in its first epoch has only `met` some rows, by its sampler's `plan`."""

    dataset: Rows
    collate: Collator
    plan: str | None = None
    met: Sequence[int] | None = None

    def batch(self, rows: Sequence[int]) -> Batch:
        with OwnGenerators(0):
            return Batch.of(self.collate([Bin((self.dataset[row] for row in rows), example=self.dataset[0])]))


@dataclass(frozen=True)
class Prescoring:
    """What a run has to have scored, and how.

    Attributes:
        has_stream: whether it also has data whose groups can only be scored as they come.
        trains_on_stream: whether those are met only once, and so are not worth storing.
        groups_a_bin, tokens_a_group: a bin holds their product. None stands for the data's mean.
        folder: where a killed run's scores are, and with `saves` where these go.
    """

    sets: Sequence[ScoringSet]
    has_stream: bool = False
    trains_on_stream: bool = False
    groups_a_bin: int = 1
    tokens_a_group: int | None = None
    folder: Path | None = None
    saves: bool = False
    shows_progress: bool = False
    stop: StopRequest = field(default_factory=StopRequest)
    ranks: Ranks = field(default_factory=Ranks)

    def bins(self, data: ScoringSet, rows: Sequence[int]) -> list[list[Group]]:
        """The distinct groups. Bins do not depend on what is known already, so a restart gives the same bits."""
        mine = []
        for row in takewhile(lambda _: not self.stop.received, rows[self.ranks.rank :: self.ranks.size]):
            batch = data.batch([row])
            mine.append(Group(row, group_keys(batch)[0], batch.segments.tokens))
        wait_without_limit()
        if self.ranks.any(bool(self.stop.received)):
            raise ScoringStopped
        groups = list({group.key: group for group in sorted(self.ranks.gather(mine))}.values())
        lengths = np.array([group.tokens for group in groups])
        capacity = self.groups_a_bin * (self.tokens_a_group or math.ceil(lengths.mean()))
        return [[groups[at] for at in each] for each in pack(lengths.clip(max=capacity), capacity, effort="fast")]

    def confirms(self, offered: GroupScores, data: ScoringSet, bins: list[list[Group]], score: Score) -> bool | None:
        """Whether the bin with the longest of the `offered` groups scores the same again. None: it has none of them."""
        known = ([group for group in each if group.key in offered] for each in bins)
        longest = max(known, key=lambda each: max((group.tokens for group in each), default=0))
        if not longest:
            return None
        found = score(data.batch([group.row for group in longest]))
        return not self.ranks.any(not all(np.allclose(found[key], offered[key], SAME, 0) for key in found))

    def complete(self, stored: ReferenceScores, data: ScoringSet, bins: list[list[Group]], score: Score) -> None:
        """Add the groups that `stored` lacks."""
        missing = ([group.row for group in each if group.key not in stored.scores] for each in bins)
        wanted, ranks, saved_at = list(filter(None, missing)), self.ranks, time.monotonic()
        hidden = not (wanted and ranks.is_first and self.shows_progress)
        with tqdm(
            desc="Scoring the reference", total=sum(map(len, wanted)), unit=" groups", disable=hidden
        ) as progress:
            for first in range(0, len(wanted), ranks.size):
                mine = wanted[first + ranks.rank] if first + ranks.rank < len(wanted) else []
                found = dict(ranks.gather(list(score(data.batch(mine)).items())))
                stored.scores |= found
                progress.update(len(found))
                stops = ranks.any(bool(self.stop.received))
                is_due = stops or first + ranks.size >= len(wanted) or time.monotonic() - saved_at > _SAVE_SECONDS
                with failing_together():
                    if is_due and self.saves and self.folder is not None:
                        advice = "No step has been taken. Make room, and start again."
                        with explaining_failed_write(self.folder / FILE_NAME, advice):
                            stored.save(self.folder)
                        saved_at = time.monotonic()
                if stops:
                    raise ScoringStopped
