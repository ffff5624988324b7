"""Unpaired preference data: each row is a prompt with one completion, which is desirable or not."""

import numpy as np
from datasets import Dataset

from axo_core.data.arrow import column_values
from axo_core.data.columns import COMPARING
from axo_core.data.derived import derived_dataset, remade
from axo_core.data.drafts import Draft
from axo_core.data.encode import Encoder
from axo_core.data.example import NewRow, Row, TokenSequence
from axo_core.data.label_column import LABEL, LabelledColumns, spelled
from axo_core.data.layouts import COLUMNS, GROUP_COLUMNS, MASK_COLUMNS, SUFFIX_COLUMNS, layout_of
from axo_core.data.records import as_record
from axo_core.data.summary import Summary, excerpt
from axo_core.data.tokenised import read_group, with_masks_applied
from axo_core.labels import IGNORE

MISMATCHED = "mismatched_ids"  # the completion of the row before
_VERDICTS = {"true": 1.0, "1": 1.0, "false": 0.0, "0": 0.0}
_REMADE = {*COLUMNS, *GROUP_COLUMNS, *MASK_COLUMNS, *SUFFIX_COLUMNS, LABEL, "position_ids", "shift_labels", "length"}
_NUMBER = "_axo_response"


class UnpairedEncoder(Encoder):
    """Makes a scored group of one from a record with a label. Pairs and scored groups stay as they are."""

    columns_class = LabelledColumns

    def _drafts(self, where: str, record: object) -> list[Draft]:
        record = as_record(record)
        if self.trl is not None:
            (draft,) = super()._drafts(where, record)
            if draft.row is not None and LABEL in draft.row:
                draft.row = read_group(single_responses(draft.row)[0])
            return [draft]
        layout = self.columns.layout(tuple(record))
        if layout.fields.keys() & COMPARING:
            drafts = self._read(where, record, layout, self.train_on)
            drafts[0].kept.pop(LABEL, None)
            return drafts
        if LABEL not in layout.kept or layout.shape == "text":
            raise ValueError(
                "it needs a prompt, a completion and a `label` that is true or false, or else a chosen and a rejected "
                f"response. Its columns are {excerpt(list(record), 200)}."
            )
        if self.train_on in ("all", "each_turn"):
            raise ValueError(f"train_on={self.train_on!r} does not apply to a label, which judges the last turn.")
        (draft,) = self._read(where, record, layout, "last")
        score = verdict(draft.kept.pop(LABEL))
        draft.shape, draft.scores = "labelled completion", [score]
        if draft.row is not None:
            (single,) = single_responses(draft.row | {LABEL: score})
            draft.row = read_group(single)
        return [draft]


def verdict(label: object) -> float:
    """1 for a desirable completion, and 0 for an undesirable one."""
    found = _VERDICTS.get(spelled(label).strip().lower())
    if found is None:
        raise ValueError(
            f"a completion's label or score must be true or false, or 1 or 0, but is {spelled(label):.60}."
        )
    return found


def single_responses(row: Row) -> list[NewRow]:
    """A group of one for each response of a tokenised row. A sample's is its last run of trained tokens."""
    layout = layout_of(row)
    example, *others = layout.examples(with_masks_applied(row, MASK_COLUMNS, boundaries=True))
    if others or not (layout.is_group or LABEL in row):
        raise ValueError(
            "it is neither one sample with a `label`, nor a pair or a scored group. Prepare the data with "
            "prepare_dataset(..., unpaired=True)."
        )
    further = {name: value for name, value in row.items() if name not in _REMADE}
    scores = example.scores or [row[LABEL]]
    return [
        {**further, **_prompt_and_response(sequence, layout.is_group), "scores": [verdict(score)]}
        for sequence, score in zip(example.sequences, scores, strict=True)
    ]


def _prompt_and_response(sequence: TokenSequence, is_whole: bool) -> NewRow:
    trained = np.flatnonzero(sequence.labels != IGNORE)
    starts = trained[np.diff(trained, prepend=-2) > 1]
    if not len(starts) or starts[-1] == 0:
        raise ValueError("its labels do not tell a prompt from a completion. Give the prompt's tokens the label -100.")
    if is_whole and len(starts) > 1:
        raise ValueError("a response has several turns, but a completion is one. Move the earlier ones to the prompt.")
    prompt, response = sequence.ids[: starts[-1]], sequence.ids[starts[-1] : trained[-1] + 1]
    return {"prompt_ids": prompt.tolist(), "response_ids": [response.tolist()]}


def responses_at(row: Row, where: str) -> list[NewRow]:
    """`single_responses`, with the row's place in any error."""
    try:
        return single_responses(row)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def unpaired(dataset: Dataset, name: str) -> Dataset:
    """A row for each response: all first ones, then all second ones, so that neighbours have different prompts."""

    def numbered(index: int, row: Row) -> list[NewRow]:
        return [each | {_NUMBER: number} for number, each in enumerate(responses_at(row, f"row {index} of {name}"))]

    rows, _ = derived_dataset(dataset, ["unpaired"], remade(dataset, numbered), Summary(read=len(dataset)), name)
    order = np.argsort(column_values(rows, _NUMBER), kind="stable")
    return rows.remove_columns(_NUMBER).select(order, keep_in_memory=True)


def with_mismatches(dataset: Dataset, name: str, limit: int, batch_size: int | None = None) -> Dataset:
    """Each row with as much of the completion before it as fits within `limit`.

    The first takes the last row's. With a `batch_size`, that holds within each batch, as in TRL.
    """
    indices, size = np.arange(len(dataset)), batch_size or len(dataset)
    earlier = np.where(indices % size, indices, np.minimum(indices + size, len(dataset))) - 1
    earlier_rows = iter(dataset.select(earlier, keep_in_memory=True))

    def with_mismatch(_: int, row: NewRow) -> list[NewRow]:
        prompt, (response,) = row["prompt_ids"], row["response_ids"]
        mismatched = next(earlier_rows)["response_ids"][0][: limit - len(prompt)]
        return [row | {MISMATCHED: mismatched, "length": len(prompt) + len(response) + len(mismatched) + 1}]

    batches, summary = remade(dataset, with_mismatch), Summary(read=len(dataset))
    return derived_dataset(dataset, ["mismatched", limit, size], batches, summary, name)[0]
