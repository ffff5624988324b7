"""A fingerprint of a dataset's content. It does not depend on file names, caches or how the rows are stored."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sized

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike
from transformers.trainer_utils import has_length

from axo_core.checkpoint.records import Record
from axo_core.data.arrow import arrow_parts, as_python
from axo_core.data.chat.corrections import MASKED, PRESENT_RULES, day_of, description_of, uncorrected_rows
from axo_core.data.chat.template import TODAY
from axo_core.data.example import Row
from axo_core.data.layouts import GROUP, GROUP_COLUMNS, TOKEN_COLUMNS, layout_of
from axo_core.data.length_limit import EARLIER_LIMIT
from axo_core.data.media.spans import SPANS, spans_of
from axo_core.data.vocabulary import column_of

_ROWS_SAMPLED = 256
_RULES = "label_rules"  # recorded for prepared data since axo-core 0.3
DAY = "template_date"  # explains a difference in the tokens, and is not one itself
# These decide the targets or the attention as much as the tokens do.
_MASKS = (
    "shift_labels",
    "attention_mask",
    "completion_mask",
    "assistant_masks",
    "position_ids",
    "seq_lengths",
    "rejected_attention_mask",
    "prompt_attention_mask",
)
_OF_SAMPLES = ("label", "margin")  # the targets of a scalar head
_Part = tuple[ArrayLike, ArrayLike]  # the lengths of some rows, and their values end to end


def fingerprint(dataset: object, lengths: ArrayLike | None = None) -> Record:
    """What can be learnt without running the dataset's own code, which may be slow or random.

    `lengths` are the samples', if they are known. They serve where the tokens cannot be read.
    """
    found: Record = {"rows": len(dataset)} if isinstance(dataset, Sized) and has_length(dataset) else {}
    day = day_of(dataset)
    if day is not None:
        found[DAY] = day
    if not found.get("rows"):
        return found
    if isinstance(dataset, datasets.Dataset):
        found |= _arrow_digests(dataset)
    elif isinstance(dataset, list | tuple) and all(isinstance(row, Mapping) for row in dataset):
        for name in (*TOKEN_COLUMNS, *_MASKS):
            if all(np.ndim(row.get(name)) == 1 for row in dataset):
                found[name] = _column_digest(dataset, name)
        if SPANS in dataset[0]:
            found["images"] = _images_digest(dataset)
        if layout_of(dataset[0]) is GROUP:
            found["groups"] = _group_digest(dataset)
        elif "input_ids" not in found and dataset[0].keys() & {"prompt", "prompt_ids"}:
            prompts = [[as_python(row.get(name)) for name in ("prompt", "prompt_ids")] for row in dataset]
            found["prompts"] = hashlib.sha256(repr(prompts).encode()).hexdigest()[:32]
    for name in _OF_SAMPLES if found.keys() & {"input_ids", "groups"} else ():
        values = column_of(dataset, name)
        if values:
            found[name] = hashlib.sha256(repr(values).encode()).hexdigest()[:32]
    if lengths is not None and "input_ids" not in found:
        found["lengths"] = _digest([(lengths, ())])
    return found


def _arrow_digests(dataset: datasets.Dataset) -> Record:
    table = dataset.with_format("arrow")
    found: Record = {_RULES: 3} if PRESENT_RULES in description_of(dataset) else {}
    for name in (*TOKEN_COLUMNS, *_MASKS):
        if name in dataset.column_names and _holds_tokens(table[:1][name].type):
            found[name] = _digest(_arrow_parts(dataset, name))
    if SPANS in dataset.column_names:
        found["images"] = _images_digest(row for part in arrow_parts(dataset, [SPANS]) for row in part.to_pylist())
    if "input_ids" in found:
        return found
    if set(GROUP_COLUMNS) <= set(dataset.column_names):
        return found | {"groups": _group_digest(dataset.with_format(None))}
    if "prompt_ids" in dataset.column_names and _holds_tokens(table[:1]["prompt_ids"].type):
        found["prompt_ids"] = _digest(_arrow_parts(dataset, "prompt_ids"))
    # Text or images may be large, so evenly spaced rows stand for them.
    indices = np.unique(np.linspace(0, len(dataset) - 1, _ROWS_SAMPLED).astype(int))
    rows = table[indices.tolist()]
    for name in (name for name in dataset.column_names if name != SPANS):
        found[f"some {name}"] = hashlib.sha256(repr(rows[name].to_pylist()).encode()).hexdigest()[:32]
    return found


def difference(saved: Record, now: Record) -> str | None:
    """How two fingerprints disagree, in words, or None."""
    for name in saved:
        if name != DAY and name in now and saved[name] != now[name]:
            if name == "rows":
                return f"it had {saved[name]:,} samples and has {now[name]:,}"
            return f"the samples differ in their {name.removeprefix('some ')}"
    return None


def resume_advice(saved: Record, dataset: object) -> str:
    """What to pass if the data may differ only because it is another day, or an earlier release read it otherwise."""
    advice = "" if _RULES in saved else f" {EARLIER_LIMIT}"
    if day_of(dataset) not in (None, saved.get(DAY)):
        first_day = saved.get(DAY, "YYYY-MM-DD")
        advice += (
            " The chat template writes the date. If only that has changed, give it the run's first day: "
            f'chat_template_kwargs={{"{TODAY}": "{first_day}"}}.'
        )
    if _RULES not in saved and PRESENT_RULES in description_of(dataset):
        advice += (
            " The checkpoint is from before axo-core 0.3, which reads some data differently (see CHANGELOG.md). If you "
            'changed nothing and the summary above says that "each turn is a sample", set train_on="assistant" to go '
            "on as before. Otherwise ignore_data_skip=True goes on with the corrected samples."
        )
    return advice


def matches_before_corrections(saved: Record, dataset: datasets.Dataset) -> bool:
    """Whether `saved` is the fingerprint that `dataset` had under the labels of an earlier release."""
    if _RULES in saved:
        return False
    if MASKED in description_of(dataset) and "input_ids" in saved:  # the samples are the same, with fewer targets
        unlabelled = {name: value for name, value in saved.items() if not name.endswith("labels")}
        if difference(unlabelled, fingerprint(dataset)) is None:
            return True
    if uncorrected_rows(dataset) is None or saved.get("rows") != len(dataset) or "labels" not in saved:
        return False
    names = [name for name in TOKEN_COLUMNS if name in saved]
    has_same_columns = names == [name for name in TOKEN_COLUMNS if name in dataset.column_names]
    return has_same_columns and all(
        saved[name] == _column_digest(uncorrected_rows(dataset) or (), name) for name in names
    )


def _holds_tokens(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_type") and bool(pa.types.is_integer(kind.value_type))


def _arrow_parts(dataset: datasets.Dataset, name: str) -> Iterator[_Part]:
    for part in arrow_parts(dataset, [name]):
        lengths, values = pc.list_value_length(part[name]), pc.list_flatten(part[name])
        yield lengths.fill_null(0).to_numpy(), values.fill_null(0).to_numpy()


def _column_digest(rows: Iterable[Row], name: str) -> str:
    return _digest(([len(row[name])], row[name]) for row in rows)


def _images_digest(rows: Iterable[Row]) -> str:
    """Of their content, wherever their files lie."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(repr([span.digest for span in spans_of(row)]).encode())
    return digest.hexdigest()[:32]


def _group_digest(rows: Iterable[Row]) -> str:
    def part(row: Row) -> _Part:
        score_bits = np.asarray(row["scores"], "<f4").view("<i4")
        return [*GROUP.lengths(row), *score_bits], GROUP.tokens(row)

    return _digest(map(part, rows))


def _digest(parts: Iterable[_Part]) -> str:
    """Lengths and values are hashed apart, so that it makes no difference how the rows are cut into parts."""
    hashes = hashlib.sha256(), hashlib.sha256()
    for part in parts:
        for running, numbers in zip(hashes, part, strict=True):
            running.update(np.asarray(numbers).astype("<i4", order="C", copy=False).data)
    return hashlib.sha256(hashes[0].digest() + hashes[1].digest()).hexdigest()[:32]
