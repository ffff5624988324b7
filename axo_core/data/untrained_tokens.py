"""Finds special tokens that the data asks a model to write, but that the model was never trained on.

Such a token's output row is nearly that of the other unused tokens. Whatever LoRA does to the layers below, the model
cannot then prefer it to them, so a model whose stop token is one never stops.
"""

from collections.abc import Collection, Iterable
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from axo_core.data.arrow import arrow_parts
from axo_core.data.example import Row

_TARGET_COLUMNS = ("labels", "rejected_labels", "response_ids")
_ROWS_AT_ONCE = 8192
# The distance to the nearest row, over the median distance. In SmolLM2-135M it is 0.016 for <|im_end|>, 0.15 for the
# same token after instruction tuning, and above 0.3 for ordinary tokens.
_TWIN_DISTANCE = 0.1


def targets_among(tokens: Collection[int], rows: Iterable[Row]) -> list[int]:
    """Those of `tokens` that some row is trained to write."""
    found: set[int] = set()
    if isinstance(rows, datasets.Dataset):
        for part in arrow_parts(rows, _target_columns(rows.column_names)):
            for column in (each for each in part.columns if pa.types.is_nested(each.type)):
                found.update(pc.unique(pc.list_flatten(column, recursive=True)).to_pylist())
    else:
        for row in rows:
            for name in _target_columns([name for name in row if row[name] is not None]):
                for ids in row[name] if name == "response_ids" else [row[name]]:
                    found.update(np.unique(np.asarray(ids)).tolist())
    return sorted(found.intersection(tokens))


@torch.no_grad()
def with_twin_rows(tokens: Collection[int], matrix: Any, rows: int) -> list[int]:
    """Those of `tokens` whose row is nearly another one's. `matrix` is [rows, hidden], and may be in a file."""
    tokens = [token for token in tokens if token < rows]
    if not tokens:
        return []
    own = torch.cat([matrix[token : token + 1] for token in tokens]).float()
    slices = (matrix[at : min(at + _ROWS_AT_ONCE, rows)] for at in range(0, rows, _ROWS_AT_ONCE))
    distances = torch.cat([torch.cdist(own, part.float()) for part in slices], dim=1)  # [tokens, rows]
    usual = distances.median(1).values
    distances[range(len(tokens)), tokens] = torch.inf
    has_twin = distances.amin(1) < _TWIN_DISTANCE * usual
    return [token for token, found in zip(tokens, has_twin.tolist(), strict=True) if found]


def _target_columns(columns: Collection[str]) -> list[str]:
    return [name for name in _TARGET_COLUMNS if name in columns] or [name for name in columns if name == "input_ids"]
