"""Collates bins of samples into a packed batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from axo_core.attention.segments import Segments
from axo_core.data.pairs import is_pair
from axo_core.data.pieces import Piece, Row, further_columns, padding_piece, pair_piece, sample_pieces
from axo_core.labels import IGNORE

_SHORTEST_ROW = 2  # one token would look like a decoding step to a model


class PackedCollator:
    """Lays each bin's samples end to end in one row, and pads the rows to the longest.

    Args:
        pad_token_id: fills padding, which no sample sees and nothing is trained on.
        orpo_nll_on_prompt: whether a preference pair's prompt has targets.
    """

    def __init__(self, pad_token_id: int = 0, *, orpo_nll_on_prompt: bool = True) -> None:
        self.pad_token_id = pad_token_id
        self.orpo_nll_on_prompt = orpo_nll_on_prompt

    def __call__(self, bins: Sequence[Sequence[Row]] | Sequence[Row]) -> dict[str, Any]:
        """Collate a list of bins. A plain list of samples counts as one bin."""
        groups: Sequence[Any] = [bins] if not bins or isinstance(bins[0], Mapping) else bins
        example = next((row for group in groups for row in group), getattr(groups[0], "example", None))
        pairs = example is not None and is_pair(example)
        rows = [[piece for row in group for piece in self._pieces(row, pairs)] for group in groups]
        width = max(_SHORTEST_ROW, *(sum(map(len, row)) for row in rows))
        # Padding comes in runs no longer than a sample, so that its positions are ones the model has.
        run = max([_SHORTEST_ROW, *(length for row in rows for piece in row for length in piece.lengths)])
        for row in rows:
            gap = width - sum(map(len, row))
            row += [padding_piece(min(run, gap - done), self.pad_token_id, pairs) for done in range(0, gap, run)]
        pieces = [piece for row in rows for piece in row]

        batch: dict[str, Any] = {
            name: torch.from_numpy(np.concatenate([piece.tokens[name] for piece in pieces])).view(len(rows), width)
            for name in pieces[0].tokens
        }
        batch["labels"] = torch.nn.functional.pad(batch["shift_labels"][:, :-1], (1, 0), value=IGNORE)
        real = np.array([piece.row is not None for piece in pieces])
        sample_ids = np.repeat(np.where(real, real.cumsum() - 1, -1), [len(piece) for piece in pieces])
        batch["sample_ids"] = torch.from_numpy(sample_ids).view(len(rows), width)
        columns, per_token = further_columns(pieces, len(rows), example)
        segments = _segments(pieces)
        segments.collated_targets = batch["shift_labels"].clone()
        segments.columns = {name: name in per_token for name in columns}
        return {**columns, **batch, **_stock_isolation(segments), "segments": segments}

    def _pieces(self, row: Row, pairs: bool) -> list[Piece]:
        if is_pair(row) != pairs:
            raise ValueError("The data mixes preference pairs, which have `rejected_input_ids`, with plain samples.")
        return [pair_piece(row, self.orpo_nll_on_prompt)] if pairs else sample_pieces(row)


def _segments(pieces: list[Piece]) -> Segments:
    lengths: list[int] = []
    parents: list[int] = []
    for piece in pieces:
        parents += [parent if parent < 0 else parent + len(lengths) for parent in piece.parents]
        lengths += piece.lengths
    real = [len(piece) for piece in pieces if piece.row is not None]
    return Segments(lengths, parents, samples=len(real), real_tokens=sum(real))


def _stock_isolation(segments: Segments) -> dict[str, Any]:
    """The keys with which a model that knows nothing of segments keeps samples apart."""
    bounds, longest = torch.tensor(segments.bounds, dtype=torch.int32), max(segments.lengths)
    return {
        "use_cache": False,
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }
