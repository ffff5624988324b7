"""Data for a classifier: a text or a conversation with its label, which is a name, a number or a `ClassLabel`."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from datasets import ClassLabel, Dataset

from axo_core.data.arrow import as_python
from axo_core.data.chat.messages import Chat, is_empty
from axo_core.data.chat.tools import read_tools
from axo_core.data.chat.turns import as_turns, read_messages
from axo_core.data.columns import COMPARING, Layout
from axo_core.data.drafts import Draft
from axo_core.data.encode import Encoder
from axo_core.data.example import NewRow, Row, Tokens
from axo_core.data.label_column import LABEL, LabelledColumns
from axo_core.data.marks import check_record, is_missing
from axo_core.data.media.turns import column_images
from axo_core.data.readers.features import ClassIndex
from axo_core.data.records import as_record, fields_of
from axo_core.data.shapes import read_document, read_prompt, with_context
from axo_core.data.summary import EMPTY_PROMPT, UnusableRow
from axo_core.data.token_labels import tokens_of
from axo_core.data.tokenised import read_tokens
from axo_core.data.values import as_structure
from axo_core.data.vocabulary import column_of

_NUMBERS = re.compile(r"\s*\[[\d\s.,]+\]\s*")


class ClassColumns(LabelledColumns):
    """A prompt needs no answer to be classified."""

    def _without_label(self, names: tuple[str, ...]) -> Layout:
        plain = self._plain
        if plain.has_shape(names) or not {"prompt", "input"} & plain._candidates(names).keys():
            return plain.layout(names)
        prompt = plain.prompt_layout(names)
        kept = {name: name for name in plain.keep if name in names}
        unused = tuple(name for name in names if name not in {*prompt.fields.values(), *kept})
        return replace(prompt, kept=kept, unused=unused)


class ClassEncoder(Encoder):
    """Makes rows of `input_ids` and `label`. The tokens are those of `tokenizer(text)`, or of the chat template."""

    columns_class = ClassColumns

    def _drafts(self, where: str, record: object) -> list[Draft]:
        record = as_record(record)
        layout = self.columns.layout(tuple(record))
        fields = fields_of(record, layout, self.columns.ignore)
        if fields.keys() & COMPARING:
            raise ValueError("it compares responses, but a classifier takes one text with its label.")
        if column_images(fields) and layout.fields["images"] not in layout.kept.values():
            raise ValueError(
                f"a classifier reads no images. Name the column {layout.fields['images']!r} in ignore_keys."
            )
        check_record(record, layout.unused, is_chat=layout.shape != "text")
        if layout.unused:
            self.summary.note(f"columns not used: {', '.join(map(str, layout.unused)):.200}", where)
        kept = {name: record[column] for name, column in layout.kept.items()}
        if LABEL in kept:
            kept[LABEL] = self._label(kept[LABEL])
        return [Draft(where, f"labelled {layout.shape}", kept, row={"input_ids": self._ids(layout.shape, fields)})]

    def _label(self, label: object) -> object:
        if isinstance(label, ClassIndex):
            if label.spelling not in self.summary.class_names:
                self.summary.class_names = list(dict.fromkeys([*self.summary.class_names, *label.names]))
            label = label.spelling
        if is_missing(label) or (isinstance(label, str) and not label.strip()):
            raise ValueError("the label is missing. Remove such rows.")
        if isinstance(label, str) and _NUMBERS.fullmatch(label):  # as a table holds several labels
            return as_structure(label, LABEL)
        return as_python(label)

    def _ids(self, shape: str, fields: Row) -> Tokens:
        if shape == "tokens":
            ids: Tokens = read_tokens(fields, train_all=True)[0]["input_ids"]
            return ids
        if shape == "text":
            return tokens_of(read_document(fields), self.tokenizer, add_special_tokens=True)
        is_chat = shape == "messages"
        turns = read_messages(fields["messages"], "messages") if is_chat else read_prompt(fields)
        if "completion" in fields and not (turns and turns[-1]["role"] == "assistant"):
            turns += as_turns(fields["completion"], "assistant", "completion")
        if all(map(is_empty, turns)):
            raise UnusableRow(EMPTY_PROMPT)
        chat = Chat(with_context(fields, turns), read_tools(fields.get("tools")), 0)
        text = self.renderer.template(chat).render(chat.messages, chat.tools)
        return tokens_of(text, self.tokenizer)

    def _check(self, row: Row, where: str) -> None:
        """No token is a target, so one token is text enough."""


def declared_classes(dataset: object) -> list[str] | None:
    """The names of the data's `ClassLabel`, if it has one."""
    feature = (getattr(dataset, "features", None) or {}).get(LABEL)
    return list(feature.names) if isinstance(feature, ClassLabel) else None


def labels_of(dataset: Any) -> list[object]:
    """Each row's label, with a `ClassLabel` as its name. Empty if they cannot be read ahead."""
    labels, names = column_of(dataset, LABEL), declared_classes(dataset)
    return labels if names is None else [_name(names, index) for index in labels]


def with_names_as_labels(dataset: Any) -> Any:
    """A `ClassLabel` numbers the classes in its own order, which need not be the model's."""
    names = declared_classes(dataset)
    if names is None:
        return dataset
    if isinstance(dataset, Dataset):
        return dataset.remove_columns(LABEL).add_column(LABEL, labels_of(dataset.with_format(None)))
    return dataset.map(partial(_with_name, names))


def with_class_label(dataset: Dataset, names: list[str]) -> Dataset:
    """`dataset`, whose labels are names, with a `ClassLabel` that begins with these."""
    labels = labels_of(dataset)
    if None in labels:
        raise ValueError("Some sources have a label and others have none. Prepare them apart.")
    feature = ClassLabel(names=names + sorted({*map(str, labels)} - {*names}))
    return dataset.remove_columns(LABEL).add_column(LABEL, feature.str2int(list(map(str, labels))), feature=feature)


def _with_name(names: list[str], row: Row) -> NewRow:
    return {LABEL: _name(names, row[LABEL])}


def _name(names: list[str], index: object) -> str | None:
    """-1 stands for no label."""
    return names[index] if isinstance(index, int) and index >= 0 else None
