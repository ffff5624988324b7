"""The keys by which a record, a turn or a part says whether it is trained. Each is applied or refused.

Any other key is metadata, and is passed over.
"""

import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import datasets
import numpy as np
from numpy.typing import ArrayLike

from axo_core.data.columns import plain_name
from axo_core.data.example import Row
from axo_core.data.layouts import MASK_COLUMNS, is_list, layout_of
from axo_core.data.summary import UnusableRow, excerpt
from axo_core.labels import IGNORE

Span = tuple[int, int]

# 1 trains what the key stands on, and 0 does not.
_SWITCH = re.compile(
    r"train|training|trainable|weight|loss|(has|compute|calculate)_loss"
    r"|(step_)?loss_(weight|scale|mask)|(sample|example|train|turn|message|chosen|rejected)_(weight|mask)"
)
_INVERTED = ("masked", "ignore_loss", "no_loss")
_DETAIL = ("train_detail", "training_detail", "train_details")
# These change the tokens or the loss in another tool, in a way that we do not follow.
_NOT_FOLLOWED = re.compile(
    r"mask|train_on_\w+|roles_to_train|chat_template_kwargs|enable_thinking"
    r"|(loss|sample|token|labels?|target|train|response|completion|assistant|action)_(weight|scale|mask)s?"
)
_MEDIA = re.compile(r"(image|video|audio)s?")
_UNREAD_IN_A_TURN = re.compile(
    r"(image|video|audio)s?(_(path|url|file)s?)?|tools|functions|function_calls|tool_responses|thoughts?"
)
_VERDICTS = ("label", "kto_tag")
_BAD = ("false", "undesirable", "rejected", "bad")
_NUMBERS = {"true": 1.0, "false": 0.0}
logger = logging.getLogger(__name__)


def is_trained(fields: Row) -> bool | None:
    """What the keys of a turn, a part or a call say, or None if they say nothing. Any "no" decides."""
    answers = []
    for key, value in fields.items():
        kind = _kind(key)
        if kind == "switch" and not is_blank(value):
            if _number(value) not in (0, 1):
                raise ValueError(
                    f"the {key} must be 0 or 1, but is {excerpt(value)}. The loss weighs all trained tokens alike. "
                    + _advice(key)
                )
            answers.append(_number(value) == (plain_name(key) not in _INVERTED))
        elif kind == "not followed" and not is_blank(value):
            raise ValueError(f"{key}={excerpt(value)} would not be applied. Write train: true or false. {_advice(key)}")
    return all(answers) if answers else None


def check_nothing_is_unread(fields: Row) -> None:
    """Refuse a turn that holds content under a key that does not reach the template."""
    for key, value in fields.items():
        if _UNREAD_IN_A_TURN.fullmatch(plain_name(key)) and not is_blank(value):
            raise ValueError(f"what is under {key!r} would be left out of the conversation. {_advice(key)}")


def untrained_by_detail(fields: Row, text: str) -> list[Span] | None:
    """The characters that Axolotl's `train_detail`, if given, does not train. Its ranges include their `end_offset`."""
    key = next((key for key in _DETAIL if fields.get(key) is not None), None)
    if key is None or (is_blank(fields[key]) and is_trained(fields)):
        return None
    trained: list[Span] = []
    untrained: list[Span] = []
    for detail in fields[key] if np.iterable(fields[key]) else [fields[key]]:
        given = detail if isinstance(detail, Mapping) else {}
        first, last = _number(given.get("begin_offset")), _number(given.get("end_offset"))
        wanted = is_trained(given)
        if first is None or last is None or wanted is None or not 0 <= first <= min(last, len(text)):
            raise ValueError(
                f"each range of {key} needs train, and a begin_offset and an end_offset within the text's "
                f"{len(text):,} characters, but one is {excerpt(detail)}."
            )
        (trained if wanted else untrained).append((int(first), int(min(last + 1, len(text)))))
    return without([(0, len(text))], without(trained, untrained))


def without(spans: list[Span], gaps: list[Span]) -> list[Span]:
    """What is left of `spans` outside `gaps`."""
    for gap_start, gap_end in gaps:
        before = [(start, min(end, gap_start)) for start, end in spans]
        after = [(max(start, gap_end), end) for start, end in spans]
        spans = sorted((start, end) for start, end in before + after if start < end)
    return spans


def check_record(record: Row, unused: Collection[str], is_chat: bool) -> None:
    """Drop a record that one of its `unused` columns excludes, and refuse one that asks for more than that."""
    for column in unused:
        value = record[column]
        if is_chat and _MEDIA.fullmatch(plain_name(column)) and not is_blank(value):
            raise ValueError(
                f"the column {column!r} would be left out, since only text can be trained. {_advice(column)}"
            )
        if not _changes_loss(column, value) or _repeats_labels(record, value):
            continue
        if _kind(column) == "switch" and _number(value) in (0, 1):
            raise UnusableRow(f"its {column} marks it as not to be trained")
        way_out = "For a loss of your own, name it in keep_columns."
        if "input_ids" in record and isinstance(value, list | np.ndarray):
            way_out += f' If it is 1 on each trained token, pass columns={{"completion_mask": "{column}"}}.'
        raise ValueError(f"{column}={excerpt(value)} would not be applied. {way_out} {_advice(column)}")


def _changes_loss(column: str, value: object) -> bool:
    """Whether a record's column asks for anything but training that record in the usual way."""
    name, kind = plain_name(column), _kind(column)
    if kind is None or is_blank(value):
        return False
    if name == "loss" and str(value).lower() not in _NUMBERS:  # a loss that was measured
        return False
    if name == "mask" and str(value).lower() in ("user", "human"):  # NeMo's name for the usual labels
        return False
    return kind != "switch" or _number(value) != (name not in _INVERTED)


def _repeats_labels(row: Row, mask: ArrayLike) -> bool:
    """Whether `mask` is 1 on just the tokens that the row's labels train, so that it has been applied already."""
    labels = row.get("labels")
    return labels is not None and np.array_equal(mask, np.asarray(labels) != IGNORE)


def is_bad_answer(column: str, value: object, has_prompt: bool) -> bool:
    """Whether this is KTO's mark of an answer to avoid. Beside a text with no prompt, a 0 is taken for a class."""
    if plain_name(column) not in _VERDICTS or is_list(value):
        return False
    spelled = str(value.item() if hasattr(value, "item") else value).strip().lower()
    return spelled == "false" or (has_prompt and (spelled in _BAD or _number(spelled) in (0, -1)))


def has_prompt(row: Row) -> bool:
    """Whether a tokenised row leaves its start untrained, as an answer to a prompt does."""
    if row.get("completion_mask") is not None or row.get("assistant_masks") is not None:
        return True
    labels, real = row.get("labels"), row.get("attention_mask")
    if labels is None or np.ndim(labels) != 1:
        return False
    padding = 0 if real is None else int(np.argmax(np.asarray(real)))
    return len(labels) > padding and bool(labels[padding] == IGNORE)


def _advice(key: str) -> str:
    return f"To train without it, name {key!r} in ignore_keys."


@lru_cache(maxsize=1024)
def _kind(key: str) -> str | None:
    name = plain_name(key)
    if name in _INVERTED or _SWITCH.fullmatch(name):
        return "switch"
    return "not followed" if _NOT_FOLLOWED.fullmatch(name) else None


def _number(value: Any) -> float | None:
    """A table's cell holds a number or a truth value as text."""
    if isinstance(value, str) and value.strip().lower() in _NUMBERS:
        return _NUMBERS[value.strip().lower()]
    try:
        return None if getattr(value, "ndim", 0) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    if isinstance(value, Mapping) or is_list(value):
        return len(value) == 0
    return is_missing(value)


def is_missing(value: object) -> bool:
    """None, or what pandas puts for it: NaN, NA or NaT."""
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def check_unread_columns(dataset: datasets.Dataset | Sequence[Row], name: str) -> None:
    """Refuse tokenised rows that ask for what the built-in losses do not do. Reading them must run no user's code."""
    rows: Iterable[Row] = dataset
    if isinstance(dataset, datasets.Dataset):
        if not _marks(dataset.column_names):
            return
        dataset = dataset.with_format(None)
        rows = dataset.with_format(None, columns=_marks(dataset.column_names))  # tokens are slow to read
    has_weights = False
    for index, row in enumerate(rows):
        if any(_is_suspect(column, row[column]) for column in _marks(row)):
            checked_row(dataset[index], f"Sample {index:,} of {name}")
        has_weights = has_weights or _changes_loss("weight", row.get("weight"))
    if has_weights:  # no tool applies a column of this name by itself, and a baseline often runs on the same data
        logger.warning(
            "%s has a column `weight`, which the built-in loss does not read: all samples count alike.", name
        )


def checked_row(row: Row, where: str = "A sample") -> Row:
    """`row`, unless it marks a bad answer or asks for another loss."""
    for column in _marks(row):
        value = row[column]
        if not layout_of(row).is_group and is_bad_answer(column, value, has_prompt(row)):
            raise ValueError(
                f"{where} has {column}={value}, which marks its answer as a bad one, and the built-in loss would "
                "learn that answer. Train with objective='kto', remove such samples, or read the column in a loss of "
                "your own. If it means something else, remove the column, or in `axo train` name it in ignore_keys "
                "and not in keep_columns."
            )
        if column != "weight" and _changes_loss(column, value) and not _repeats_labels(row, value):
            raise ValueError(
                f"{where} has {column}={excerpt(value)}, which the built-in loss would not apply. Set the labels of "
                "untrained tokens to -100 and remove the column, or read it in a loss of your own."
            )
    return row


def _is_suspect(column: str, value: object) -> bool:
    return is_bad_answer(column, value, has_prompt=True) or (column != "weight" and _changes_loss(column, value))


def _marks(columns: Iterable[str]) -> list[str]:
    """The columns whose names can weigh a record or judge its answer, and that the trainer does not apply."""
    return [name for name in columns if (_kind(name) or plain_name(name) in _VERDICTS) and name not in MASK_COLUMNS]
