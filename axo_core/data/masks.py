"""Applies the masks and sample boundaries of a tokenised row, in `prepare_dataset` and for rows that bypass it."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from axo_core.data.example import Ints, Row, Tokens
from axo_core.labels import IGNORE

LOSS_MASKS = ("completion_mask", "assistant_masks")
MASK_COLUMNS = (*LOSS_MASKS, "seq_lengths")


def with_masks_applied(row: Row, columns: Collection[str], boundaries: bool) -> Row:
    """`labels` under the masks among `columns`. With `boundaries`, `position_ids` that restart in each sample."""
    if row.get("input_ids") is None:
        return row
    given = [name for name in MASK_COLUMNS if name in columns and row.get(name) is not None]
    masks = [name for name in given if name in LOSS_MASKS]
    attention = np.asarray(1 if row.get("attention_mask") is None else row["attention_mask"])
    if masks:
        labels = row["input_ids"] if row.get("labels") is None else row["labels"]
        row = {**row, "labels": np.where(attention != 0, masked_labels(labels, row, masks), IGNORE).tolist()}
    if boundaries and attention.max(initial=0) > 1:  # it numbers the samples of a packed row
        starts = np.flatnonzero(np.diff(attention, prepend=-1))
        positions = restarting_positions(np.diff(starts, append=len(attention)), len(attention))
        return {"position_ids": positions.tolist(), **row, "attention_mask": (attention != 0).astype(int).tolist()}
    if boundaries and "seq_lengths" in given:
        return {"position_ids": restarting_positions(row["seq_lengths"], len(row["input_ids"])).tolist(), **row}
    return row


def masked_labels(labels: ArrayLike, row: Row, masks: Collection[str]) -> Tokens:
    """`labels` of only the tokens that each of these columns of `row` marks."""
    masked = np.asarray(labels)
    for name in masks:
        masked = np.where(per_token(row, name, len(masked)) != 0, masked, IGNORE)
    return masked


def restarting_positions(seq_lengths: ArrayLike, tokens: int) -> Ints:
    """Each token's position in its own sample, for samples of these lengths laid end to end."""
    lengths = np.asarray(seq_lengths)
    if lengths.sum() != tokens or lengths.min(initial=0) < 0:
        raise ValueError(f"seq_lengths adds up to {lengths.sum():,}, but there are {tokens:,} tokens.")
    starts: Ints = np.repeat(lengths.cumsum() - lengths, lengths)
    return np.arange(tokens, dtype=np.int64) - starts


def per_token(row: Row, name: str, tokens: int) -> Tokens:
    """A column that must have one value for each token."""
    if len(row[name]) != tokens:
        raise ValueError(f"{name} has {len(row[name]):,} values, but there are {tokens:,} tokens.")
    return np.asarray(row[name])
