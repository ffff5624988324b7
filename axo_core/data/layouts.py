"""The column layouts of a tokenised row. Nothing else knows which columns hold an example's sequences."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, TypeGuard

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from axo_core.data.arrow import has_transform, list_lengths
from axo_core.data.example import Example, Ints, NewRow, Row, TokenSequence
from axo_core.labels import IGNORE

TOKEN_COLUMNS = ("input_ids", "labels", "rejected_input_ids", "rejected_labels")
COLUMNS = (*TOKEN_COLUMNS, "attention_mask", "rejected_attention_mask", "prompt_attention_mask")
GROUP_COLUMNS = ("prompt_ids", "response_ids", "scores")
# For a scalar head, if given: the tokens that each response ends with, and how many of its own last ones they replace.
SUFFIX_COLUMNS = SUFFIXES, REPLACED = "suffix_ids", "suffix_replaces"
LOSS_MASKS = ("completion_mask", "assistant_masks")
MASK_COLUMNS = (*LOSS_MASKS, "seq_lengths")
TEACHER_COLUMNS = ("teacher_token_ids", "teacher_logprobs")


class SampleLayout:
    """`input_ids`, with optional `labels`, `attention_mask`, and `position_ids` that restart if it arrived packed."""

    is_group = False
    prefixes: tuple[str, ...] = ("",)  # of each sequence's columns

    def examples(self, row: Row) -> list[Example]:
        """One, or one for each sample of a row that arrived packed."""
        (whole,) = self.sequences(row)
        given = row.get("position_ids")
        if given is None:
            return [Example([whole], row)]
        if len(given) != len(row["input_ids"]):
            raise ValueError(f"A sample has {len(row['input_ids']):,} tokens but {len(given):,} `position_ids`.")
        whole = whole._replace(positions=np.asarray(given, dtype=np.int64)[whole.kept])
        cuts = np.flatnonzero(np.diff(whole.positions) <= 0) + 1
        parts = zip(*(np.split(column, cuts) for column in whole), strict=True)
        return [Example([TokenSequence(*part)], row) for part in parts]

    def sequences(self, row: Row) -> list[TokenSequence]:
        """Each sequence without its padding. One without labels trains all its tokens."""
        return [_sequence(row, prefix) for prefix in self.prefixes]

    def packed_length(self, row: Row) -> int:
        """The tokens that the row takes in a bin."""
        mask = row.get("attention_mask")
        return len(row["input_ids"]) if mask is None else max(1, int(np.count_nonzero(np.asarray(mask))))

    def lengths(self, row: Row) -> list[int]:
        """Each sequence's tokens with its padding. `max_seq_length` limits these."""
        return [len(row.get(f"{prefix}input_ids", ())) for prefix in self.prefixes]

    def dataset_lengths(self, dataset: Dataset) -> Ints:
        """`lengths` of all rows, [sequences, rows], from Arrow's offsets and without loading the tokens."""
        if has_transform(dataset):
            return np.array([self.lengths(row) for row in dataset], np.int64).reshape(-1, len(self.prefixes)).T
        return np.stack([list_lengths(dataset, f"{prefix}input_ids") for prefix in self.prefixes])

    def count_targets(self, row: Row) -> list[int]:
        """Each sequence's labelled tokens that have a token before them to be predicted from."""
        counts = []
        for prefix in self.prefixes:
            targets = np.asarray(row.get(f"{prefix}labels", row.get(f"{prefix}input_ids", ())))[1:] != IGNORE
            for name in {f"{prefix}position_ids", f"{prefix}attention_mask"} & row.keys():
                targets &= np.asarray(row[name])[1:] != 0
            counts.append(int(np.count_nonzero(targets)))
        return counts

    def teaches(self, row: Row) -> bool:
        """Whether there is anything to learn from the row."""
        return all(self.count_targets(row))

    def tokens(self, row: Row) -> Any:
        """What a stream's checksum covers: a list, an array or a tensor, as the row has it."""
        return row["input_ids"]

    def per_token_columns(self, row: Row) -> list[str]:
        sizes = self.lengths(row)
        return [
            name for name, value in row.items() if has_length(value, sizes[-1 if name.startswith("rejected_") else 0])
        ]

    def cut(self, row: Row, start: int, stop: int) -> NewRow:
        """These tokens of each sequence, and of every column that has one value a token."""
        names = {*self.per_token_columns(row), *{"prompt_attention_mask"} & row.keys()}
        part = {name: value[start:stop] if name in names else value for name, value in row.items()}
        if row.get("seq_lengths") is not None:
            ends = np.unique(np.cumsum([0, *row["seq_lengths"]]).clip(start, stop))
            part["seq_lengths"] = np.diff(ends).tolist()
        if start and "position_ids" in part:  # the sample that the cut runs through starts again at 0
            positions = np.array(part["position_ids"], dtype=np.int32)
            restarts = np.flatnonzero(positions == 0)
            positions[: restarts[0] if len(restarts) else None] -= positions[0]
            part["position_ids"] = positions if isinstance(row["position_ids"], np.ndarray) else positions.tolist()
        return part

    def without_padding(self, row: Row) -> NewRow:
        """Without the positions that an attention mask leaves out, in every column that has one value a token."""
        bare = dict(row)
        for name in self.per_token_columns(row):
            mask = row.get("rejected_attention_mask" if name.startswith("rejected_") else "attention_mask")
            if mask is not None and name != "prompt_attention_mask":
                bare[name] = list(compress(row[name], mask))
        return bare


class PairLayout(SampleLayout):
    """The chosen sequence as a sample, and the rejected one under `rejected_`. Labels or a mask tell the prompt."""

    is_group = True
    prefixes = ("", "rejected_")

    def examples(self, row: Row) -> list[Example]:
        sequences, mask = self.sequences(row), row.get("prompt_attention_mask")
        if mask is None and (row.get("labels") is None or row.get("rejected_labels") is None):
            raise ValueError(
                "A preference pair needs `labels` and `rejected_labels`, or `prompt_attention_mask`, to tell the "
                f"prompt from the responses; its columns are {', '.join(row)}."
            )
        prompt = 1 if mask is None else max(1, int(np.count_nonzero(np.asarray(mask))))
        responses = [(each.labels != IGNORE) & (each.positions >= prompt) for each in sequences]
        if not all(response.any() for response in responses):
            raise ValueError(
                "A preference pair has a response with no trained token. Remove such pairs; "
                "axo_core.prepare_dataset drops and counts them."
            )
        limit = min(int(response.argmax()) for response in responses)
        shared = max(0, common_length(*(each.ids[:limit] for each in sequences)) - 1)
        sequences = [
            sequence._replace(labels=np.where(response, sequence.ids, IGNORE))
            for sequence, response in zip(sequences, responses, strict=True)
        ]
        return [Example(sequences, row, shared, scores=(1.0, 0.0))]

    def packed_length(self, row: Row) -> int:
        return len(self.examples(row)[0])

    def teaches(self, row: Row) -> bool:
        return super().teaches(row) and not np.array_equal(row["input_ids"], row["rejected_input_ids"])

    def cut(self, row: Row, start: int, stop: int) -> NewRow:
        return super().cut(row, start, stop) | self._cut_suffixes(row, stop)

    def _cut_suffixes(self, row: Row, stop: int) -> NewRow:
        if row.get(SUFFIXES) is None:
            return {}
        lengths = np.array(self.lengths(row))
        starts = lengths - np.asarray(0 if row.get(REPLACED) is None else row[REPLACED])
        suffixes = [suffix[: max(0, stop - at)] for suffix, at in zip(row[SUFFIXES], starts, strict=True)]
        return {SUFFIXES: suffixes, REPLACED: (lengths.clip(max=stop) - starts).clip(min=0).tolist()}


class GroupLayout(PairLayout):
    """`prompt_ids`, and a list of `response_ids` with one of `scores` each. Every token of a response is trained."""

    def examples(self, row: Row) -> list[Example]:
        sequences = self.sequences(row)
        return [Example(sequences, row, len(row["prompt_ids"]) - 1, checked_scores(row.get("scores"), len(sequences)))]

    def sequences(self, row: Row) -> list[TokenSequence]:
        prompt, responses = row.get("prompt_ids", ()), row["response_ids"]
        if not (len(prompt) and len(responses) and all(np.ndim(each) == 1 and len(each) for each in responses)):
            raise ValueError("A scored group needs `prompt_ids`, and as `response_ids` a list of lists, none empty.")
        untrained = np.full(len(prompt), IGNORE)
        return [
            _sequence({"input_ids": np.append(prompt, response), "labels": np.append(untrained, response)}, "")
            for response in responses
        ]

    def lengths(self, row: Row) -> list[int]:
        return [len(row.get("prompt_ids", ())) + len(each) for each in row["response_ids"]]

    def dataset_lengths(self, dataset: Dataset) -> Ints:
        """Each group's longest sequence: [1, rows]."""
        return np.array([[max(self.lengths(row), default=0) for row in dataset]], np.int64)

    def count_targets(self, row: Row) -> list[int]:
        return [len(each) for each in row["response_ids"]]

    def teaches(self, row: Row) -> bool:
        return all(self.count_targets(row))

    def per_token_columns(self, row: Row) -> list[str]:
        return []

    def cut(self, row: Row, start: int, stop: int) -> NewRow:
        room = max(0, stop - len(row["prompt_ids"]))
        return {**row, "response_ids": [each[:room] for each in row["response_ids"]], **self._cut_suffixes(row, stop)}

    def tokens(self, row: Row) -> Ints:
        return np.concatenate([row["prompt_ids"], *row["response_ids"]])

    def as_pair(self, row: Row) -> NewRow | None:
        """The best and the worst response, of which the first wins a tie. None if all scores are equal."""
        (example,) = self.examples(row)
        best, worst = int(np.argmax(example.scores)), int(np.argmin(example.scores))
        if best == worst:
            return None
        pair = {name: value for name, value in row.items() if name not in (*GROUP_COLUMNS, *SUFFIX_COLUMNS)}
        for prefix, number in zip(PAIR.prefixes, (best, worst), strict=True):
            sequence = example.sequences[number]
            pair |= {f"{prefix}input_ids": sequence.ids, f"{prefix}labels": sequence.labels}
        return pair | ({"length": PAIR.packed_length(pair)} if "length" in row else {})


SAMPLE, PAIR, GROUP = SampleLayout(), PairLayout(), GroupLayout()


def checked_scores(scores: object, responses: int) -> tuple[float, ...]:
    """A finite number for each response."""
    try:
        numbers = np.asarray(scores, np.float64)
    except (TypeError, ValueError):
        numbers = np.asarray(np.nan)
    if numbers.shape != (responses,) or not np.isfinite(numbers).all():
        raise ValueError(
            f"the group has {responses} responses and needs a number for each, but its scores are {scores!r:.80}."
        )
    return tuple(numbers.tolist())


def layout_of(row: Row) -> SampleLayout:
    """Whether the row is a sample, a pair or a scored group."""
    if row.get("input_ids") is None and row.get("response_ids") is not None:
        return GROUP
    return SAMPLE if row.get("rejected_input_ids") is None else PAIR


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether a column's value is a list, an array or a tensor. Text is one value."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def has_length(value: object, count: int) -> bool:
    return is_list(value) and len(value) == count


def common_length(a: Sequence[object] | NDArray[np.generic], b: Sequence[object] | NDArray[np.generic]) -> int:
    """The length of two sequences' common prefix. A token may be a number or a vector."""
    size = min(len(a), len(b))
    different = np.nonzero(np.asarray(a[:size]) != np.asarray(b[:size]))[0]
    return int(different[0]) if len(different) else size


def _sequence(row: Row, prefix: str) -> TokenSequence:
    if row.get(prefix + "input_ids") is None:
        raise ValueError(
            f"A sample has no `{prefix}input_ids`; its columns are {', '.join(row)}. "
            "Tokenise the data first, for example with axo_core.prepare_dataset."
        )
    ids = np.asarray(row[prefix + "input_ids"], dtype=np.int64)
    labels, mask = (row.get(prefix + name) for name in ("labels", "attention_mask"))
    if labels is None and not prefix and row.get("shift_labels") is not None:
        labels = np.append(IGNORE, np.asarray(row["shift_labels"])[:-1])
    for name, column in (("input_ids", ids), ("labels", labels), ("attention_mask", mask)):
        if column is not None and np.shape(column) != (ids.size,):
            raise ValueError(
                f"A sample has {ids.size:,} tokens, but its `{prefix}{name}` has the shape {np.shape(column)}. "
                "It needs one value a token; labels are unshifted, with -100 where a token is not trained."
            )
    kept = np.arange(len(ids)) if mask is None else np.flatnonzero(np.asarray(mask))
    if len(kept) == 0:
        raise ValueError(f"A sample's `{prefix}input_ids` has no tokens. Remove empty rows from the data.")
    labels = ids if labels is None else np.asarray(labels, dtype=np.int64)
    return TokenSequence(ids[kept], labels[kept], np.arange(len(kept)), kept)
