"""Collates bins of samples into a packed batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from axo_core.attention.segments import VARLEN_KEYS, Segments
from axo_core.batch.batch import Batch, Columns
from axo_core.batch.columns import further_columns
from axo_core.data.example import Example, Row
from axo_core.data.layouts import layout_of
from axo_core.labels import IGNORE

_SHORTEST_ROW = 2  # one token would look like a decoding step to a model


class PackedCollator:
    """Lays each bin's samples end to end in one row, and pads the rows to the longest.

    Args:
        pad_token_id: fills padding, which no sample sees and nothing is trained on.
        orpo_nll_on_prompt: whether a preference pair's prompt has targets.
        columns: the kinds of further columns. Any other is laid out as the tokens if it has a value for each.
    """

    _columns: Columns = {}  # noqa: RUF012 - for a subclass that does not call `__init__`

    def __init__(
        self, pad_token_id: int = 0, *, orpo_nll_on_prompt: bool = True, columns: Columns | None = None
    ) -> None:
        self.pad_token_id = pad_token_id
        self.orpo_nll_on_prompt = orpo_nll_on_prompt
        self._columns = dict(columns or {})

    def __call__(self, bins: Sequence[Sequence[Row]] | Sequence[Row]) -> Batch:
        """Collate a list of bins. A plain list of samples counts as one bin."""
        lists: Sequence[Any] = [bins] if not bins or isinstance(bins[0], Mapping) else bins
        first = next((row for each in lists for row in each), getattr(lists[0], "example", None))
        layout = layout_of(first or {})
        if any(layout_of(row) is not layout for each in lists for row in each):
            raise ValueError("The data mixes preference pairs, scored groups or plain samples. Keep them apart.")
        rows = [[example for row in each for example in layout.examples(row)] for each in lists]
        width = self._pad(rows)
        examples = [example for row in rows for example in row]

        tokens = [example.tokens(self.orpo_nll_on_prompt) for example in examples]
        batch = {
            name: torch.from_numpy(np.concatenate([each[name] for each in tokens])).view(len(rows), width)
            for name in tokens[0]
            if layout.is_group or name != "pair_roles"
        }
        batch["labels"] = torch.nn.functional.pad(batch["shift_labels"][:, :-1], (1, 0), value=IGNORE)
        real = np.array([example.row is not None for example in examples])
        sample_ids = np.repeat(np.where(real, real.cumsum() - 1, -1), [len(example) for example in examples])
        batch["sample_ids"] = torch.from_numpy(sample_ids).view(len(rows), width)
        columns, kinds = further_columns(examples, len(rows), first, self._columns)
        segments = Segments(
            *_forest(examples),
            samples=int(real.sum()),
            real_tokens=int((sample_ids >= 0).sum()),
            columns=kinds,
            collated_targets=batch["shift_labels"].clone(),
            scores=[example.scores for example in examples if example.scores],
        )
        bounds, longest = torch.tensor(segments.bounds, dtype=torch.int32), max(segments.lengths)
        varlen = dict(zip(VARLEN_KEYS, (bounds, bounds, longest, longest), strict=True))
        return Batch({**columns, **batch, "use_cache": False, **varlen, "segments": segments})

    def _pad(self, rows: list[list[Example]]) -> int:
        """Fill the rows to one width, and return it."""
        width = max(_SHORTEST_ROW, *(sum(map(len, row)) for row in rows))
        # Padding comes in runs no longer than a sample, so that its positions are ones the model has.
        run = max([_SHORTEST_ROW, *(length for row in rows for example in row for length in example.segments()[0])])
        for row in rows:
            gap = width - sum(map(len, row))
            row += [Example.padding(min(run, gap - done), self.pad_token_id) for done in range(0, gap, run)]
        return width


def _forest(examples: list[Example]) -> tuple[list[int], list[int]]:
    """The lengths and the parents of all examples' segments."""
    lengths: list[int] = []
    parents: list[int] = []
    for own_lengths, own_parents in map(Example.segments, examples):
        parents += [parent if parent < 0 else parent + len(lengths) for parent in own_parents]
        lengths += own_lengths
    return lengths, parents
