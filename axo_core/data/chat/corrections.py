"""Lets a checkpoint of an earlier release recognise its data, although the labels have since been corrected.

axo-core 0.1 did not train what a template writes between the generation prompt and an answer, nor a stop token that
the template leaves to the next turn. 0.2 trained most of what the data marks as untrained. A preparation notes both in
its dataset's description.
"""

import json
from collections.abc import Iterator

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from axo_core.data.example import Ints, Row
from axo_core.data.layouts import common_length, layout_of
from axo_core.data.summary import Summary
from axo_core.labels import IGNORE

Corrections = dict[str, list[list[int]]]  # `leads`, `insertions`, `handoffs` and `ends`, each a list of token ids
_TITLE = "Tokens that axo-core 0.1 did not train: "

_DATED = "The date in the chat template: "
MASKED = "the data marks turns or parts as not to be trained"
PRESENT_RULES = "Labelled by the rules of axo-core 0.3"


def described(summary: Summary, day: object) -> str:
    """`day` is the date that the chat template writes, if it writes one."""
    lines = [PRESENT_RULES]
    if day is not None:
        lines.append(f"{_DATED}{day}")
    if MASKED in summary.notes:
        lines.append(MASKED)
    if summary.corrections:
        lines.append(_TITLE + json.dumps(summary.corrections))
    return "\n".join(lines)


def description_of(dataset: object) -> list[str]:
    return str(getattr(getattr(dataset, "info", None), "description", "")).splitlines()


def day_of(dataset: object) -> str | None:
    return next((line.removeprefix(_DATED) for line in description_of(dataset) if line.startswith(_DATED)), None)


def uncorrected_rows(dataset: Dataset) -> Iterator[Row] | None:
    """None if the dataset's preparation corrected nothing."""
    lines = description_of(dataset)
    found = [json.loads(line.removeprefix(_TITLE)) for line in lines if line.startswith(_TITLE)]
    names = ("leads", "insertions", "handoffs", "ends")
    merged = {name: sorted((ids for each in found for ids in each.get(name, ())), key=len)[::-1] for name in names}
    return (_uncorrected(row, merged) for row in dataset.with_format(None)) if found else None


def _uncorrected(row: Row, corrections: Corrections) -> Row:
    prefixes = layout_of(row).prefixes
    sides = [_sequence(row[f"{prefix}input_ids"], row[f"{prefix}labels"], corrections) for prefix in prefixes]
    if len(sides) == 2:  # both responses start where the first of them does
        starts = [int(trained.argmax()) for _, trained in sides]
        for (_, trained), start in zip(sides, starts, strict=True):
            trained[min(*starts, common_length(sides[0][0], sides[1][0])) : start] = True
    uncorrected: dict[str, Ints] = {}
    for prefix, (ids, trained) in zip(prefixes, sides, strict=True):
        uncorrected |= {f"{prefix}input_ids": ids, f"{prefix}labels": np.where(trained, ids, IGNORE)}
    return uncorrected


def _sequence(ids: list[int], labels: list[int], corrections: Corrections) -> tuple[Ints, NDArray[np.bool_]]:
    """The tokens that the earlier release had, and which of them it trained."""
    trained, kept = np.array(labels) != IGNORE, np.ones(len(ids), bool)
    runs = np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2).tolist()

    def before(name: str, at: int) -> slice:
        return slice(at - next((len(x) for x in corrections[name] if ids[at - len(x) : at] == x), 0), at)

    for start, end in runs:
        lead = next((len(x) for x in corrections["leads"] if ids[start : start + len(x)] == x), 0)
        trained[start : start + lead] = trained[before("ends", end)] = False
    kept[before("handoffs", len(ids))] = kept[before("insertions", runs[-1][0] if runs else 0)] = False
    return np.array(ids)[kept], trained[kept]
