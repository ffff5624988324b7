"""Checks rows that arrive tokenised, and applies their masks, in `prepare_dataset` and where they bypass it."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from axo_core.data.example import Ints, NewRow, Row, Tokens
from axo_core.data.layouts import LOSS_MASKS, MASK_COLUMNS, SUFFIX_COLUMNS, checked_scores, common_length
from axo_core.data.summary import EMPTY_PROMPT, EMPTY_RESPONSE, IDENTICAL, UnusableRow, excerpt
from axo_core.data.values import as_structure
from axo_core.labels import IGNORE


def read_tokens(fields: Row, train_all: bool) -> tuple[NewRow, NDArray[np.bool_]]:
    """A row without its padding, and which of the given positions that leaves."""
    given = {name: integers(x, name) for name, x in fields.items() if x is not None and name not in SUFFIX_COLUMNS}
    if not len(given.get("input_ids", ())):
        raise UnusableRow("there are no tokens")
    ids, labels, real = _side(given, "", train_all)
    if "rejected_input_ids" in given:
        other_ids, other_labels, _ = _side(given, "rejected_", train_all)
        shared = common_length(ids, other_ids)
        if "prompt_attention_mask" in given:
            prompt = min(int(np.count_nonzero(given["prompt_attention_mask"])), shared)
        else:
            prompt = min(first_label(labels), first_label(other_labels), shared) or shared
        return pair_row(ids, labels, other_ids, other_labels, prompt), real
    row = {"input_ids": ids, "labels": labels}
    if "position_ids" in given:
        row["position_ids"] = _per_token(given, "position_ids", len(real))[real]
    elif "seq_lengths" in given:
        row["position_ids"] = _restarting_positions(given["seq_lengths"], len(ids)).astype(np.int32)
    return row, real


def pair_row(ids: Tokens, labels: Tokens, other_ids: Tokens, other_labels: Tokens, prompt: int) -> NewRow:
    """A pair whose sides share their first `prompt` tokens, and whose labels both start just after them."""
    if np.array_equal(ids, other_ids):
        raise UnusableRow(IDENTICAL)
    if prompt < 1:
        raise UnusableRow("the chosen and the rejected text share no prompt")
    for tokens, targets in ((ids, labels), (other_ids, other_labels)):
        targets[:prompt] = IGNORE
        first = first_label(targets)
        if first == len(targets):
            raise UnusableRow(EMPTY_RESPONSE)
        targets[prompt:first] = tokens[prompt:first]
    return {"input_ids": ids, "labels": labels, "rejected_input_ids": other_ids, "rejected_labels": other_labels}


def read_group(fields: Row) -> NewRow:
    """A scored group that arrives as `prompt_ids`, `response_ids` and `scores`."""
    responses = as_structure(fields["response_ids"], "response_ids")
    if not isinstance(responses, list | tuple):
        raise ValueError(f"response_ids must be a list of lists, but is {excerpt(responses)}.")
    prompt = integers(fields["prompt_ids"], "prompt_ids")
    return group_row(prompt, [integers(response, "a response") for response in responses], fields["scores"])


def group_row(prompt: Tokens, responses: list[Tokens], scores: object) -> NewRow:
    numbers = checked_scores(as_structure(scores, "scores"), len(responses))
    if not len(prompt):
        raise UnusableRow(EMPTY_PROMPT)
    if not responses or not all(map(len, responses)):
        raise UnusableRow(EMPTY_RESPONSE)
    return {"prompt_ids": prompt, "response_ids": [each.tolist() for each in responses], "scores": list(numbers)}


def first_label(labels: ArrayLike) -> int:
    """How many tokens come before the first label."""
    is_labelled = np.asarray(labels) != IGNORE
    return int(is_labelled.argmax()) if is_labelled.any() else len(is_labelled)


def _side(given: Mapping[str, Tokens], side: str, train_all: bool) -> tuple[Tokens, Tokens, NDArray[np.bool_]]:
    ids = given[f"{side}input_ids"]
    if ids.min(initial=0) < 0:
        raise ValueError(f"{side}input_ids has the negative id {ids.min()}. Only labels use -100.")
    labels = ids if train_all else _labels(given, side)
    mask = f"{side}attention_mask"
    attention = _per_token(given, mask, len(ids)) if mask in given else np.ones_like(ids)
    if attention.max(initial=0) > 1:
        raise ValueError("attention_mask numbers packed samples. Give position_ids that restart in each instead.")
    real = attention != 0
    return ids[real], labels[real], real


def _labels(given: Mapping[str, Tokens], side: str) -> Tokens:
    """Unshifted, and under the masks. A row without labels trains all its tokens."""
    ids = labels = given[f"{side}input_ids"]
    if f"{side}labels" in given:
        labels = _per_token(given, f"{side}labels", len(ids))
        _check_labels(ids, labels, side)
    elif not side and "shift_labels" in given:
        labels = np.append(np.int32(IGNORE), _per_token(given, "shift_labels", len(ids))[:-1])
        _check_labels(ids, labels, "shift_")
    return _masked_labels(labels, given, [side + mask for mask in LOSS_MASKS if side + mask in given])


def _check_labels(ids: Tokens, labels: Tokens, side: str) -> None:
    trained = labels != IGNORE
    if (labels[trained] < 0).any():
        raise ValueError(f"{side}labels has {labels[trained & (labels < 0)][0]}. Mark untrained tokens with -100.")
    early = trained[:-1]
    if (labels != ids)[trained].any() and early.any() and (labels[:-1] == ids[1:])[early].all():
        raise ValueError(
            f"{side}labels is already shifted: each label is the next token. The trainer shifts labels itself, "
            "so give each position its own token, or -100."
        )


def integers(value: object, name: str) -> Tokens:
    value = as_structure(value, name)
    try:
        array = np.asarray([] if value is None else value)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "iubf" or not ((array % 1 == 0) & (abs(array) < 2**31)).all():
        raise ValueError(f"{name} must be a flat list of whole numbers, but is {excerpt(value)}.")
    return array.astype(np.int32)


def with_masks_applied(row: Row, columns: Collection[str], boundaries: bool) -> Row:
    """`labels` under the masks among `columns`. With `boundaries`, `position_ids` that restart in each sample."""
    if row.get("input_ids") is None:
        return row
    given = [name for name in MASK_COLUMNS if name in columns and row.get(name) is not None]
    masks = [name for name in given if name in LOSS_MASKS]
    attention = np.asarray(1 if row.get("attention_mask") is None else row["attention_mask"])
    if masks:
        labels = row["input_ids"] if row.get("labels") is None else row["labels"]
        row = {**row, "labels": np.where(attention != 0, _masked_labels(labels, row, masks), IGNORE).tolist()}
    if boundaries and attention.max(initial=0) > 1:  # it numbers the samples of a packed row
        starts = np.flatnonzero(np.diff(attention, prepend=-1))
        positions = _restarting_positions(np.diff(starts, append=len(attention)), len(attention))
        return {"position_ids": positions.tolist(), **row, "attention_mask": (attention != 0).astype(int).tolist()}
    if boundaries and "seq_lengths" in given:
        return {"position_ids": _restarting_positions(row["seq_lengths"], len(row["input_ids"])).tolist(), **row}
    return row


def _masked_labels(labels: ArrayLike, row: Row, masks: Collection[str]) -> Tokens:
    """`labels` of only the tokens that each of these columns of `row` marks."""
    masked = np.asarray(labels)
    for name in masks:
        masked = np.where(_per_token(row, name, len(masked)) != 0, masked, IGNORE)
    return masked


def _restarting_positions(seq_lengths: ArrayLike, tokens: int) -> Ints:
    """Each token's position in its own sample, for samples of these lengths laid end to end."""
    lengths = np.asarray(seq_lengths)
    if lengths.sum() != tokens or lengths.min(initial=0) < 0:
        raise ValueError(f"seq_lengths adds up to {lengths.sum():,}, but there are {tokens:,} tokens.")
    starts: Ints = np.repeat(lengths.cumsum() - lengths, lengths)
    return np.arange(tokens, dtype=np.int64) - starts


def _per_token(row: Row, name: str, tokens: int) -> Tokens:
    """A column that must have one value for each token."""
    if len(row[name]) != tokens:
        raise ValueError(f"{name} has {len(row[name]):,} values, but there are {tokens:,} tokens.")
    return np.asarray(row[name])
