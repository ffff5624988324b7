"""Turns rows into pieces, the units that a collator lays end to end, and collates their further columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from axo_core.data.pairs import NEITHER, PAIR_COLUMNS, Pair
from axo_core.data.rows import Ints, has_length, shifted, unpadded
from axo_core.labels import IGNORE

Row = Mapping[str, Any]
# Columns that a collator reads or writes itself.
OWN_COLUMNS = frozenset({*PAIR_COLUMNS, "position_ids", "shift_labels", "sample_ids", "pair_roles", "use_cache"})


@dataclass
class Piece:
    """A sample, a pair or padding.

    Attributes:
        tokens: the batch's per-token columns.
        lengths, parents: its segments; a parent is counted within the piece.
        row, kept, pair: where it came from, for the further columns. Padding has no row.
    """

    tokens: dict[str, Ints]
    lengths: list[int]
    parents: list[int] = field(default_factory=lambda: [-1])
    row: Row | None = None
    kept: Ints | None = None
    pair: Pair | None = None

    def __len__(self) -> int:
        return len(self.tokens["input_ids"])


def sample_pieces(row: Row) -> list[Piece]:
    """A row's samples: one, or several if it arrived packed, with positions that restart."""
    ids, labels, kept = unpadded(row)
    given = row.get("position_ids")
    if given is not None and len(given) != len(row["input_ids"]):
        raise ValueError(f"A sample has {len(row['input_ids']):,} tokens but {len(given):,} `position_ids`.")
    positions = np.arange(len(ids)) if given is None else np.asarray(given, dtype=np.int64)[kept]
    cuts = np.flatnonzero(positions[1:] <= positions[:-1]) + 1
    return [
        Piece({"input_ids": i, "position_ids": p, "shift_labels": shifted(t)}, [len(i)], row=row, kept=k)
        for i, p, t, k in zip(*(np.split(x, cuts) for x in (ids, positions, labels, kept)), strict=True)
    ]


def pair_piece(row: Row, nll_on_prompt: bool) -> Piece:
    pair = Pair(row)
    targets, roles = pair.targets(nll_on_prompt)
    tokens = {
        "input_ids": pair.lay_out(*pair.ids),
        "position_ids": pair.lay_out(*(np.arange(len(side)) for side in pair.ids)),
        "shift_labels": targets,
        "pair_roles": roles,
    }
    children = [len(side) - pair.shared for side in pair.ids]
    lengths, parents = ([pair.shared, *children], [-1, 0, 0]) if pair.shared else (children, [-1, -1])
    return Piece(tokens, lengths, parents, row, pair.kept[0], pair)


def padding_piece(length: int, pad_token_id: int, pairs: bool) -> Piece:
    fills = {"input_ids": pad_token_id, "shift_labels": IGNORE, **({"pair_roles": NEITHER} if pairs else {})}
    tokens = {name: np.full(length, fill, dtype=np.int64) for name, fill in fills.items()}
    return Piece({**tokens, "position_ids": np.arange(length)}, [length])


def further_columns(pieces: Sequence[Piece], rows: int, example: Row | None) -> tuple[dict[str, Any], list[str]]:
    """The columns that are not the collator's own, and the names of those that are laid out as the tokens.

    With no sample, `example` supplies one value a column, so that indexing by `sample_ids` still works.
    """
    sources = [piece.row for piece in pieces if piece.row is not None] or ([example] if example else [])
    columns, per_token = {}, []
    for name in sources[0] if sources else ():
        if name in OWN_COLUMNS:
            continue
        if any(name not in row for row in sources):
            raise ValueError(f"Some samples have the column {name!r} and others do not.")
        if all(follows_tokens(row[name], row["input_ids"]) for row in sources):
            like = np.asarray(sources[0][name])
            values = np.concatenate([_token_values(piece, name, like) for piece in pieces])
            columns[name] = _tensor(values, sources[0][name]).unflatten(0, (rows, -1))
            per_token.append(name)
        else:
            columns[name] = stacked([row[name] for row in sources])
    return columns, per_token


def stacked(values: list[Any]) -> Any:
    """One tensor if the values are numbers or arrays of one shape; else the list as it is."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        return values
    return _tensor(array, values[0]) if array.dtype.kind in "biuf" else values


def _tensor(array: Any, original: Any) -> torch.Tensor:
    python_floats = array.dtype == np.float64 and not hasattr(original, "dtype")
    return torch.from_numpy(array).to(torch.get_default_dtype() if python_floats else None)


def follows_tokens(values: Any, ids: Any) -> bool:
    return has_length(values, len(ids)) and not isinstance(values[0], str | dict | None)


def _token_values(piece: Piece, name: str, like: Any) -> Any:
    if piece.row is None:
        return np.zeros((len(piece), *like.shape[1:]), like.dtype)
    values = np.asarray(piece.row[name])[piece.kept]
    if piece.pair is None:
        return values
    # The column follows the chosen side; the rejected response gets zeros.
    return piece.pair.lay_out(values, np.zeros((len(piece.pair.ids[1]), *like.shape[1:]), like.dtype))
