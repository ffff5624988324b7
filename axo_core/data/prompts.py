"""Reads a record of any shape as a prompt alone, for the model to complete. Its other columns stay as they are."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

import numpy as np

from axo_core.data.chat.messages import Chat, Message, is_empty, unmarked
from axo_core.data.chat.template import Template
from axo_core.data.chat.tools import read_tools
from axo_core.data.chat.trained_text import Rendered
from axo_core.data.chat.turns import as_turns, read_messages
from axo_core.data.columns import Layout
from axo_core.data.drafts import Draft
from axo_core.data.encode import OPENS_RECORD, TARGETS, Encoder
from axo_core.data.example import NewRow, Row, Tokens
from axo_core.data.layouts import COLUMNS, MASK_COLUMNS, SAMPLE, SUFFIX_COLUMNS
from axo_core.data.length_limit import drop_reason
from axo_core.data.media.encode import with_images
from axo_core.data.media.marks import IMAGE_MARK
from axo_core.data.media.spans import spans_of
from axo_core.data.media.turns import RecordImages, has_images
from axo_core.data.records import as_record, reading
from axo_core.data.shapes import read_prompt, with_context
from axo_core.data.summary import EMPTY_PROMPT, UnusableRow
from axo_core.data.token_labels import tokens_of
from axo_core.data.tokenised import integers, read_tokens
from axo_core.labels import IGNORE

_OF_TOKENS = {*COLUMNS, *MASK_COLUMNS, "position_ids", "shift_labels", "response_ids", *SUFFIX_COLUMNS}


class PromptEncoder(Encoder):
    """Makes rows with `prompt` (turns), `prompt_ids`, `length` and the source's own columns."""

    def _drafts(self, where: str, record: object) -> list[Draft]:
        record = as_record(record)
        row = (
            _prompt_row(self, record)
            if self.trl is None
            else self.trl.tokenize(record, self.columns, self.summary, where)
        )
        return [Draft(where, "prompt", {}, row=row)]

    def _rows(self, drafts: list[Draft], sequences: Iterator[tuple[Tokens, object]]) -> list[NewRow]:
        rows = []
        for draft in drafts:
            assert draft.row is not None
            length = len(draft.row["prompt_ids"])
            if self.max_seq_length is not None and length > self.max_seq_length:
                self._leave_out(draft.where, length, self.max_seq_length)
                continue
            rows.append({**draft.row, "length": length, TARGETS: 0, OPENS_RECORD: True})
            self.summary.shapes[draft.shape] += 1
            self.summary.tokens += length
            self.summary.count_images([span.stop - span.start for span in spans_of(draft.row)])
        return rows

    def _leave_out(self, where: str, length: int, limit: int) -> None:
        if self.strategy not in (None, "drop"):
            raise ValueError(
                f"{where}: the prompt has {length:,} tokens, more than the {limit:,} that it has room for, and a "
                "prompt cannot be cut. Raise max_seq_length, or set excess_length_strategy to drop."
            )
        self.summary.drop(drop_reason(limit), where, length)


class AnswerEncoder(Encoder):
    """Makes the usual rows, each with its record's prompt and columns besides, so that an answer can be scored."""

    def _drafts(self, where: str, record: object) -> list[Draft]:
        drafts = super()._drafts(where, record)
        beside = _prompt_row(self, as_record(record))
        return [replace(draft, kept=beside | draft.kept) for draft in drafts]


def _prompt_row(encoder: Encoder, record: Row) -> NewRow:
    layout = encoder.columns.prompt_layout(tuple(record))
    kept = {name: record[column] for name, column in layout.kept.items() if name not in _OF_TOKENS}
    with reading(record, layout, encoder.columns, encoder.images) as (fields, images):
        if images is None:
            return _text_row(encoder, layout, fields, kept)
        if "tokens" in layout.shape:
            return with_images(_text_row(encoder, layout, fields, kept), [])
        holders = [
            column for name, column in layout.fields.items() if name == "images" or has_images({name: record[column]})
        ]
        kept = {name: value for name, value in kept.items() if name not in holders}  # the cache holds no pixels
        return {**kept, **_row_with_images(encoder, images.placed_in(_chat(layout, fields)), images)}


def _text_row(encoder: Encoder, layout: Layout, fields: Row, kept: Row) -> NewRow:
    if layout.shape == "prompt tokens":
        ids = integers(fields["prompt_ids"], "prompt_ids")
        if not len(ids):
            raise UnusableRow(EMPTY_PROMPT)
        return {**kept, "prompt_ids": ids}
    if layout.shape == "tokens":
        return {**kept, "prompt_ids": ids_before_answer(read_tokens(fields, train_all=False)[0])}
    chat = _chat(layout, fields)
    ids = prompt_ids(chat, encoder.renderer.labeller(chat, "last").template)
    return {**kept, "prompt": [unmarked(turn) for turn in chat.messages], "prompt_ids": ids}


def _row_with_images(encoder: Encoder, chat: Chat, images: RecordImages) -> NewRow:
    """In the `prompt` that reward functions get, each image is the text <image>."""
    assert encoder.images is not None
    text = _asking(chat, encoder.renderer.labeller(chat, "last").template)
    rendered, placed = encoder.images.expanded(Rendered(text, []), images.files_in(chat.messages))
    turns = [unmarked(turn) | {"content": IMAGE_MARK.sub("<image>", turn["content"])} for turn in chat.messages]
    return with_images({"prompt": turns, "prompt_ids": tokens_of(rendered.text, encoder.tokenizer)}, placed)


def _chat(layout: Layout, fields: Row) -> Chat:
    turns = _turns(layout, fields)
    if all(map(is_empty, turns)):
        raise UnusableRow(EMPTY_PROMPT)
    return Chat(with_context(fields, turns), read_tools(fields.get("tools")), 0)


def _turns(layout: Layout, fields: Row) -> list[Message]:
    """A conversation's are those before its last answer, and a pair's those that its two sides start with."""
    if layout.shape == "prompt":
        return read_prompt(fields)
    if layout.shape == "messages":
        turns = read_messages(fields["messages"], "messages")
    else:
        sides = (as_turns(fields[side], "assistant", f"{side} response") for side in ("chosen", "rejected"))
        turns = [one for one, _ in takewhile(lambda both: both[0] == both[1], zip(*sides, strict=False))]
        if not turns:
            raise ValueError('the pair has no prompt. Name its column, as in columns={"prompt": "my_question"}.')
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    return turns


def prompt_ids(chat: Chat, template: Template) -> Tokens:
    """The tokens of a conversation that asks for the assistant's next turn."""
    return tokens_of(_asking(chat, template), template.tokenizer)


def _asking(chat: Chat, template: Template) -> str:
    if chat.messages[-1]["role"] == "assistant":
        raise ValueError("the prompt ends with the assistant's turn. Remove that, so that the model writes it.")
    return template.render(chat.messages, chat.tools, prompt=True)


def ids_before_answer(row: Row) -> Tokens:
    """A tokenised sample's tokens before its last run of trained ones. A pair's are those of its chosen side."""
    (sequence,) = SAMPLE.sequences(row)
    is_trained = sequence.labels != IGNORE
    starts = np.flatnonzero(is_trained[1:] & ~is_trained[:-1]) + 1
    if not len(starts):
        raise ValueError("its labels do not tell a prompt from an answer. Give it `prompt` or `prompt_ids`.")
    return sequence.ids[: starts[-1]].astype(np.int32)
