"""What a row of data becomes: a prefix and its continuations. A plain sample has one, and a preference pair two."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from axo_core.labels import IGNORE

Ints = NDArray[np.int64]
Tokens = NDArray[np.int32]  # as they are stored
Row = Mapping[str, Any]
NewRow = dict[str, Any]  # one that its maker may still change


class TokenSequence(NamedTuple):
    """One continuation with its prefix, each [tokens]. `kept` are the tokens' indices in the row's own columns."""

    ids: Ints
    labels: Ints
    positions: Ints
    kept: Ints


@dataclass(frozen=True)
class Example:
    """In a packed row, an example is its first sequence, followed by each other one without the shared prefix.

    Attributes:
        row: where it came from, for the further columns. Padding has none.
        shared: the leading tokens that are computed once. A prompt's last token is not among them: its target differs
            between the responses, so each starts with its own copy.
        scores: one for each response of a group; empty for a plain sample.
    """

    sequences: list[TokenSequence]
    row: Row | None = None
    shared: int = 0
    scores: tuple[float, ...] = ()

    @classmethod
    def padding(cls, length: int, token: int) -> "Example":
        """Filler with no targets, which brings a row to its length."""
        indices = np.arange(length)
        return cls([TokenSequence(np.full(length, token), np.full(length, IGNORE), indices, indices)])

    def __len__(self) -> int:
        return self.shared + sum(len(sequence.ids) - self.shared for sequence in self.sequences)

    def segments(self) -> tuple[list[int], list[int]]:
        """Each segment's length, and its parent among them or -1."""
        own = [len(sequence.ids) - self.shared for sequence in self.sequences]
        return ([self.shared, *own], [-1] + [0] * len(own)) if self.shared else (own, [-1] * len(own))

    def lay_out(self, values: Iterable[NDArray[Any]]) -> NDArray[Any]:
        """Per-token values of each sequence, in the order of the packed row."""
        first, *others = values
        return np.concatenate([first, *(other[self.shared :] for other in others)])

    def tokens(self, prompt_has_targets: bool) -> dict[str, Ints]:
        """The per-token columns of a batch. With `prompt_has_targets`, all of a group's first sequence has targets."""
        targets = [np.append(sequence.labels[1:], IGNORE) for sequence in self.sequences]
        roles = [number * (each != IGNORE) for number, each in enumerate(targets, 1)]
        if prompt_has_targets and self.scores:
            targets[0] = np.append(self.sequences[0].ids[1:], IGNORE)
        return {
            "input_ids": self.lay_out(sequence.ids for sequence in self.sequences),
            "position_ids": self.lay_out(sequence.positions for sequence in self.sequences),
            "shift_labels": self.lay_out(targets),
            **({"pair_roles": self.lay_out(roles)} if self.scores or self.row is None else {}),
        }
