"""Turns a batch of records into rows of tokens and labels, with one call to the tokenizer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, compress, pairwise
from typing import ClassVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from axo_core.data.axolotl_images import with_axolotls_image
from axo_core.data.chat.corrections import MASKED
from axo_core.data.chat.gaps import for_training_on, is_masked
from axo_core.data.chat.label_cache import Labeller
from axo_core.data.chat.messages import Chat, as_structure, without_keys
from axo_core.data.chat.template import Template, any_of, resolve_template, start_ids
from axo_core.data.chat.trained_text import Rendered
from axo_core.data.columns import Columns, Layout, plain_name
from axo_core.data.example import NewRow, Row, Tokens
from axo_core.data.layouts import SUFFIX_COLUMNS, layout_of
from axo_core.data.length_limit import USUAL_LENGTH, fit_row, sample_limit
from axo_core.data.margins import with_numeric_margin
from axo_core.data.marks import has_prompt
from axo_core.data.media.encode import ImageEncoder, SampleImages, with_images
from axo_core.data.media.files import ImageFile
from axo_core.data.media.processor import NeedsProcessor
from axo_core.data.media.spans import spans_of
from axo_core.data.media.turns import HOLD_TURNS, RecordImages, column_images, has_images
from axo_core.data.nested import with_nested_fields
from axo_core.data.readers.jsonfile import check_limits
from axo_core.data.record_checks import (
    check_unused,
    first_spelled,
    refuse_bad_answer,
    refuse_escaped_tokens,
    refuse_other_media,
    refuse_unread_images,
)
from axo_core.data.shapes import Side, each_turn, is_scored, read_sides
from axo_core.data.suffixes import read_suffixes
from axo_core.data.summary import Summary, UnusableRow, excerpt
from axo_core.data.token_labels import Tokenised, TokenLabeller
from axo_core.data.tokenised import read_group, read_tokens
from axo_core.data.trl_tokens import TrlTokenizer
from axo_core.data.vendors import plain_record

OPENS_RECORD = "axo_opens_record"  # false on the later turns of a conversation under each_turn
TARGETS = "axo_targets"  # how many of a row's tokens are trained
BOOKKEEPING = [OPENS_RECORD, TARGETS]  # columns that the user does not get
_LOST_REASONING = "the chat template leaves out the reasoning of earlier turns"
_NEEDS_PROCESSOR = "To train on images, pass the model's processor in place of its tokenizer"
_BATCH_ROWS = 256
_BATCH_CHARACTERS = 1 << 20


@dataclass
class Draft:
    """A record that is ready to be tokenised."""

    where: str
    shape: str
    kept: NewRow
    sides: list[Rendered] = field(default_factory=list)
    documents: bool = False  # the sides are bare text, with no template
    scores: object = None  # if it is a scored group
    row: NewRow | None = None  # if it arrived tokenised
    is_turn: bool = False  # one of the samples that a conversation gives, a turn each
    images: SampleImages = field(default_factory=list)


@dataclass
class Encoder:
    """Holds the options of one preparation, and its summary. `columns` and `train_on` may change between sources."""

    tokenizer: PreTrainedTokenizerBase
    columns: Columns
    chat_template: str | None
    template_variables: dict[str, object]
    train_on: str
    max_seq_length: int | None
    strategy: str | None
    context: int | None = None  # the model's, if it is known
    trl: TrlTokenizer | None = None  # tokenises in our place
    images: ImageEncoder | None = None  # if a processor was given
    axolotl_images: bool = False
    columns_class: ClassVar[type[Columns]] = Columns

    def __post_init__(self) -> None:
        self.summary = Summary()
        self._tokenizer_state: object = None
        self._last_place = ""
        self._first: tuple[str, set[str]] | None = None

    def _follow_tokenizer(self) -> None:
        """A stream is prepared long after it was made, and the tokenizer may have gained tokens or a template."""
        tokenizer, added = self.tokenizer, self.tokenizer.added_tokens_decoder
        state = (str(tokenizer.chat_template), tokenizer.special_tokens_map, len(added), start_ids(tokenizer))
        if state != self._tokenizer_state:
            self._tokenizer_state = state
            self._labellers: dict[tuple[bool, str], Labeller] = {}
            self._tokens = TokenLabeller(tokenizer)
            self._special = any_of(token.content for token in added.values() if token.special)

    def batches(self, records: Iterable[tuple[str, object]], overlap: bool = False) -> Iterator[list[NewRow]]:
        """The rows for these records, each of which comes after its place. An error names that place.

        A batch is bounded in rows and in text, so that memory does not grow with the data.

        With `overlap`, a thread tokenises each batch while the next is read and rendered. Reading must then run none
        of the user's code, which could turn on the tokenizer's truncation meanwhile.
        """
        self._follow_tokenizer()
        drafted = self._drafted(records)
        if not overlap or self.images:  # a processor calls the tokenizer too
            yield from (self._rows(drafts, self._tokenise(drafts)) for drafts in drafted)
            return
        with ThreadPoolExecutor(1) as thread:
            started = ((drafts, thread.submit(self._tokenise, drafts)) for drafts in drafted)
            for (drafts, sequences), _ in pairwise(chain(started, [([], Future())])):  # one batch ahead
                yield self._rows(drafts, sequences.result())

    def _drafted(self, records: Iterable[tuple[str, object]]) -> Iterator[list[Draft]]:
        drafts, characters = [], 0
        for where, record in records:
            self.summary.read += 1
            with self._at(where):
                made = self._drafts(where, self._plain(where, record, self.summary))
                drafts += made
                characters += sum(len(side.text) for draft in made for side in draft.sides)
                self.summary.read += len(made) - 1  # each turn is kept or dropped on its own
            if len(drafts) >= _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
                yield drafts
                drafts, characters = [], 0
        yield drafts

    def _plain(self, where: str, record: object, summary: Summary) -> object:
        """With nested fields as columns, and a vendor's columns as ours."""
        if self.trl is not None or not isinstance(record, Mapping):
            return record
        if self.axolotl_images:
            return with_axolotls_image(record, self.columns, summary, where)
        return plain_record(with_nested_fields(record, self.columns, summary, where), self.columns)

    def _rows(self, drafts: list[Draft], sequences: Iterator[tuple[Tokens, object]]) -> list[NewRow]:
        usable = []
        for draft in drafts:
            with self._at(draft.where):
                sides = [Tokenised(side, *next(sequences)) for side in draft.sides]
                row = draft.row or self._tokens.row(sides, draft.documents, draft.scores, self.summary)
                row = with_images(row, draft.images) if self.images else row
                self._check(row, draft.where)
                usable.append((draft, row))
        return [piece for draft, row in usable for piece in self._fit(draft, row)]

    @contextmanager
    def _at(self, where: str) -> Iterator[None]:
        """Counts a record that holds nothing to learn, and names the place of one that is malformed."""
        try:
            yield
        except UnusableRow as reason:
            self.summary.drop(str(reason), where)
        except (NeedsProcessor, FileNotFoundError) as error:
            raise type(error)(f"{where}: {error}") from None
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None

    def _drafts(self, where: str, record: object) -> list[Draft]:
        """One, or one for each turn of a conversation that is trained a turn at a time."""
        record = as_record(record)
        if self.trl is not None:
            record = self.trl.renamed(record, self.columns.mapping)
            self.summary.has_chats |= self.trl.uses_template(record)
            if self.trl.options["trainer"] == "sft" and "text" not in record:
                named = {*map(plain_name, self.columns.keep), *self.columns.ignore}
                unnamed = [column for column in record if plain_name(column) not in named]
                refuse_bad_answer(record, unnamed, "input_ids" not in record or has_prompt(record))
            row = self.trl.tokenize(record, self.columns.keep, sample_limit(self.max_seq_length, self.context))
            return [Draft(where, "tokens", {}, row=row)]
        layout = self.columns.layout(tuple(record))
        check_unused(record, layout)
        if layout.unused:
            self.summary.note(f"columns not used: {excerpt(list(layout.unused), 200)}", where)
        with self.reading(record, layout) as (fields, images):
            return self._laid_out(where, record, layout, fields, images)

    @contextmanager
    def reading(self, record: Row, layout: Layout) -> Iterator[tuple[Row, RecordImages | None]]:
        """The record's fields and images. Without a processor, only turns that are refused are searched for any."""
        fields = {name: record[column] for name, column in layout.fields.items()}
        if self.columns.ignore:
            if "messages" in fields:
                fields["messages"] = as_structure(fields["messages"], "messages")
            fields |= {name: without_keys(fields[name], self.columns.ignore) for name in HOLD_TURNS if name in fields}
        if self.images is not None:
            images = self.images.read(fields)
            yield images.fields, images
            return
        column = layout.fields.get("images")
        if column_images(fields) and plain_name(column) not in map(plain_name, self.columns.keep):
            raise NeedsProcessor(
                f"the column {column!r} would be left out. {_NEEDS_PROCESSOR}, or name it in ignore_keys."
            )
        try:
            yield fields, None
        except ValueError as error:
            if has_images({**fields, "images": None}):
                raise NeedsProcessor(f"{error} {_NEEDS_PROCESSOR}.") from None
            raise

    def files_named_by(self, record: object) -> list[ImageFile]:
        """A record's images, which are part of its source's content. One with a mistake has none."""
        with suppress(ValueError, FileNotFoundError, UnusableRow):
            row = as_record(self._plain("", record, Summary()))
            layout = self.columns.prompt_layout if self.columns.prompts_only else self.columns.layout
            with self.reading(row, layout(tuple(row))) as (_, images):
                return list(images.files.values()) if images else []
        return []

    def _laid_out(
        self, where: str, record: Row, layout: Layout, fields: Row, images: RecordImages | None
    ) -> list[Draft]:
        draft = Draft(where, layout.shape, {name: record[column] for name, column in layout.kept.items()})
        if self.train_on == "all" and ("rejected" in fields or "rejected_input_ids" in fields):
            raise ValueError('train_on="all" does not apply to preference pairs. Use orpo_nll_on_prompt.')
        if layout.shape == "scored tokens":
            draft.row = read_group(fields)
            draft.row |= read_suffixes(fields, draft.row)
            return [draft]
        if is_scored(layout.shape, fields):
            if self.train_on == "all":
                raise ValueError('train_on="all" does not apply to scored groups, whose responses are compared.')
            draft.shape, draft.scores = "scored group", fields["scores"]
        if layout.shape == "tokens":
            draft.row, real = read_tokens(fields, self.train_on == "all")
            draft.row |= read_suffixes(fields, draft.row)
            for name, value in draft.kept.items():
                if not real.all() and isinstance(value, list) and len(value) == len(real):
                    draft.kept[name] = list(compress(value, real))
            return [draft]
        sides = read_sides(layout.shape, fields)
        refuse_other_media(record, layout, sides)
        if images is not None:
            refuse_unread_images(record, layout, bool(images.files))
            sides = tuple(images.placed_in(side) if isinstance(side, Chat) else side for side in sides)
        spelled = first_spelled(sides, self._special)
        if spelled:
            self.summary.note(f"the data spells {spelled}, which is read as that special token", where)
        draft.documents = isinstance(sides[0], str)
        return self._rendered(draft, sides, images)

    def _rendered(self, draft: Draft, sides: tuple[Side, ...], images: RecordImages | None) -> list[Draft]:
        """`draft` with its text, or a draft for each turn where the turns cannot be trained in one sample."""
        chats = [replace(x, messages=for_training_on(x.messages, self.train_on)) for x in sides if isinstance(x, Chat)]
        if any(is_masked(message) for chat in chats for message in chat.messages):
            self.summary.note(MASKED, draft.where)
        can_split = len(chats) == 1 and draft.scores is None
        if not (can_split and self.train_on == "each_turn"):
            draft = self._with_sides(draft, chats or sides, self.train_on, images)
            if not any(side.lost_reasoning for side in draft.sides):
                return [draft]
            if not (can_split and self.train_on == "auto"):
                self.summary.note(_LOST_REASONING, draft.where)
                return [draft]
            self.summary.note(f"{_LOST_REASONING}, so each turn is a sample", draft.where)
        return [self._with_sides(replace(draft, is_turn=True), [turn], "last", images) for turn in each_turn(chats[0])]

    def _with_sides(self, draft: Draft, sides: Sequence[Side], train_on: str, images: RecordImages | None) -> Draft:
        draft.sides = [self._render(side, train_on) for side in sides]
        if self.images is None or images is None:
            return draft
        chats = [side for side in sides if isinstance(side, Chat)]
        is_compared = len(sides) > 1 or draft.scores is not None
        if is_compared and any(images.files_in(chat.messages[chat.prompt_turns :]) for chat in chats):
            raise ValueError(
                "a response has an image. Responses that are compared may have images only in their prompt."
            )
        files = images.files_in(chats[0].messages) if chats else []
        if images.files and not chats:
            raise ValueError("the images have no turn to stand in. Give the record a prompt, or whole conversations.")
        for number, side in enumerate(draft.sides):
            draft.sides[number], draft.images = self.images.expanded(side, files)
        return draft

    def _render(self, side: Side, train_on: str) -> Rendered:
        rendered = Rendered(side, []) if isinstance(side, str) else self.labeller(side, train_on).render(side)
        if isinstance(side, Chat) and getattr(self.tokenizer, "sanitize_control_tokens", False):
            refuse_escaped_tokens(side, self.labeller(side, train_on).template)
        try:
            rendered.text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text has half of a character ({rendered.text[error.start]!a}), as when an emoji is cut in two. "
                "Remove it."
            ) from None
        return rendered

    def labeller(self, chat: Chat, train_on: str) -> Labeller:
        key = (bool(chat.tools), train_on)
        if key not in self._labellers:
            text = resolve_template(self.tokenizer, self.chat_template, tools=key[0])
            template = Template(self.tokenizer, text, self.template_variables)
            if self.chat_template is None and not self.tokenizer.chat_template:
                self.summary.remark('the tokenizer has no chat template, so the "plain" format was used')
            self._note_endings(template, train_on)
            self.summary.has_chats = True
            self._labellers[key] = Labeller(template, train_on)
        return self._labellers[key]

    def _note_endings(self, template: Template, train_on: str) -> None:
        if template.missing_stop:
            stop = template.missing_stop
            self.summary.remark(f"the chat template has no stop token, so {stop} ends each sample of a language model")
        elif not template.ends_with_token:
            self.summary.remark("the chat template ends an answer with no special token to stop generation at")
        for end in {template.closing, template.handoffs[1]} - {template.handoffs[0]} if train_on != "all" else ():
            self.summary.correct("ends", self.tokenizer.encode(end, add_special_tokens=False))

    def _tokenise(self, drafts: list[Draft]) -> Iterator[tuple[Tokens, object]]:
        """Each side's ids, and its encoding if the tokenizer tracks offsets."""
        texts = [side.text for draft in drafts for side in draft.sides]
        if not texts:
            return iter(())
        batch = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )
        arrays = (np.array(ids, dtype=np.int32) for ids in batch["input_ids"])
        return zip(arrays, batch.encodings or [None] * len(texts), strict=True)

    def _check(self, row: Row, where: str) -> None:
        if not all(layout_of(row).count_targets(row)):
            raise UnusableRow("there is no trainable token")
        self._first = self._first or (where, set(row))
        different = (set(row) ^ self._first[1]) - {*SUFFIX_COLUMNS}
        if different:
            what = "preference pairs" if "rejected_labels" in different else "rows with position_ids"
            what = "scored groups" if "response_ids" in different else what
            raise ValueError(f"{what} are mixed with other rows (compare {self._first[0]}). Prepare them apart.")

    def _fit(self, draft: Draft, row: Row) -> list[NewRow]:
        strategy = self.strategy or ("split" if draft.shape == "text" else "drop")
        limit = sample_limit(self.max_seq_length, self.context)
        if self.max_seq_length is None and draft.shape == "text" and strategy == "split":
            limit = USUAL_LENGTH
        whole = {**draft.kept, **row}
        if "margin" not in self.columns.keep:
            whole = with_numeric_margin(whole, self.summary, draft.where)
        rows = fit_row(whole, limit, strategy, self.summary, draft.where, self.trl is not None)
        for piece in rows:
            piece["length"] = layout_of(piece).packed_length(piece)
            piece[TARGETS] = sum(layout_of(piece).count_targets(piece))
            piece[OPENS_RECORD] = not draft.is_turn or draft.where is not self._last_place
            self._last_place = draft.where
            self.summary.shapes[draft.shape] += 1
            self.summary.tokens += piece["length"]
            self.summary.trained_tokens += piece[TARGETS]
            self.summary.count_images([span.stop - span.start for span in spans_of(piece)])
        return rows


def as_record(record: object) -> Row:
    if not isinstance(record, Mapping):
        raise ValueError(f'a record must be an object, such as {{"text": ...}}, but this is {excerpt(record)}.')
    if not record:
        raise UnusableRow("the record is empty")
    check_limits(record)
    return record
