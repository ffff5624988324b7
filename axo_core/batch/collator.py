"""Collates bins of samples into a packed batch."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from axo_core.attention.segments import VARLEN_KEYS, Segments
from axo_core.batch.batch import Batch, ColumnKind, Columns
from axo_core.data.example import Example, Row
from axo_core.data.layouts import COLUMNS, GROUP_COLUMNS, SUFFIX_COLUMNS, has_length, layout_of
from axo_core.labels import IGNORE

SHORTEST_ROW = 2  # one token would look like a decoding step to a model
OWN_COLUMNS = frozenset(
    {*COLUMNS, *SUFFIX_COLUMNS, "position_ids", "shift_labels", "sample_ids", "pair_roles", "use_cache"}
)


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
        return Batch({**columns, **batch, "use_cache": False, **varlen_keys(segments), "segments": segments})

    def _pad(self, rows: list[list[Example]]) -> int:
        """Fill the rows to one width, and return it."""
        width = max(SHORTEST_ROW, *(sum(map(len, row)) for row in rows))
        # Padding comes in runs no longer than a sample, so that its positions are ones the model has.
        run = max([SHORTEST_ROW, *(length for row in rows for example in row for length in example.segments()[0])])
        for row in rows:
            gap = width - sum(map(len, row))
            row += [Example.padding(min(run, gap - done), self.pad_token_id) for done in range(0, gap, run)]
        return width


def varlen_keys(segments: Segments) -> dict[str, torch.Tensor | int]:
    """With these, a stock model keeps samples apart too."""
    bounds, longest = torch.tensor(segments.bounds, dtype=torch.int32), max(segments.lengths)
    return dict(zip(VARLEN_KEYS, (bounds, bounds, longest, longest), strict=True))


def _forest(examples: list[Example]) -> tuple[list[int], list[int]]:
    """The lengths and the parents of all examples' segments."""
    lengths: list[int] = []
    parents: list[int] = []
    for own_lengths, own_parents in map(Example.segments, examples):
        parents += [parent if parent < 0 else parent + len(lengths) for parent in own_parents]
        lengths += own_lengths
    return lengths, parents


def further_columns(
    examples: Sequence[Example], rows: int, stand_in: Row | None, declared: Columns
) -> tuple[dict[str, Tensor | list[object]], Columns]:
    """The further columns, and their kinds as collated. Only a column that is not `declared` is known by its length.

    With no sample, `stand_in` supplies one value a column, so that indexing by `sample_ids` still works.
    """
    sources = [example.row for example in examples if example.row is not None] or ([stand_in] if stand_in else [])
    columns: dict[str, Tensor | list[object]] = {}
    kinds = {}
    for name in sources[0] if sources else ():
        if name in OWN_COLUMNS or (name in GROUP_COLUMNS and "input_ids" not in sources[0]):
            continue
        if any(name not in row for row in sources):
            raise ValueError(f"Some samples have the column {name!r} and others do not.")
        may_follow_tokens = declared.get(name, ColumnKind.TOKEN) in (ColumnKind.TOKEN, ColumnKind.TARGET)
        if may_follow_tokens and all(follows_tokens(row[name], row.get("input_ids", ())) for row in sources):
            like = np.asarray(sources[0][name])
            values = np.concatenate([_token_values(example, name, like) for example in examples])
            columns[name] = _tensor(values, sources[0][name]).unflatten(0, (rows, -1))
            kinds[name] = ColumnKind.TOKEN
        else:
            columns[name] = stacked([row[name] for row in sources])
            kinds[name] = ColumnKind.SAMPLE
    return columns, kinds


def stacked(values: list[object]) -> Tensor | list[object]:
    """One tensor if the values are numbers or arrays of one shape; else the list as it is."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        return values
    return _tensor(array, values[0]) if array.dtype.kind in "biuf" else values


def _tensor(array: NDArray[np.generic], original: object) -> Tensor:
    python_floats = array.dtype == np.float64 and not hasattr(original, "dtype")
    return torch.from_numpy(array).to(torch.get_default_dtype() if python_floats else None)


def follows_tokens(values: Any, ids: Sized) -> bool:
    return len(ids) > 0 and has_length(values, len(ids)) and not isinstance(values[0], str | dict | None)


def _token_values(example: Example, name: str, like: NDArray[np.generic]) -> NDArray[np.generic]:
    """The column follows the first sequence. Other responses, and padding, get zeros."""
    values = [np.zeros((len(sequence.ids), *like.shape[1:]), like.dtype) for sequence in example.sequences]
    if example.row is not None:
        values[0] = np.asarray(example.row[name])[example.sequences[0].kept]
    return example.lay_out(values)
