"""Turns a batch of records into rows of tokens and labels, with one call to the tokenizer."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, compress, pairwise
from typing import ClassVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from axo_core.data.axolotl_images import with_axolotls_image
from axo_core.data.chat.dialects import listed
from axo_core.data.chat.messages import Chat
from axo_core.data.chat.template import any_of, start_ids
from axo_core.data.columns import Columns, Layout
from axo_core.data.drafts import Draft, Renderer
from axo_core.data.example import NewRow, Row, Tokens
from axo_core.data.layouts import SUFFIX_COLUMNS, has_length, layout_of
from axo_core.data.length_limit import USUAL_LENGTH, fit_row, sample_limit
from axo_core.data.margins import with_numeric_margin
from axo_core.data.media.encode import ImageEncoder, with_images
from axo_core.data.media.files import ImageFile
from axo_core.data.media.processor import NeedsProcessor
from axo_core.data.media.spans import spans_of
from axo_core.data.media.turns import RecordImages
from axo_core.data.nested import with_nested_fields
from axo_core.data.record_checks import check_unused, first_spelled, refuse_other_media, refuse_unread_images
from axo_core.data.records import as_record, reading
from axo_core.data.shapes import is_scored, read_sides
from axo_core.data.suffixes import read_suffixes
from axo_core.data.summary import Summary, UnusableRow, excerpt
from axo_core.data.token_labels import Tokenised, TokenLabeller
from axo_core.data.tokenised import read_group, read_tokens
from axo_core.data.trl_tokens import TrlTokenizer
from axo_core.data.vendors import plain_record

OPENS_RECORD = "axo_opens_record"  # false on the later turns of a conversation under each_turn
TARGETS = "axo_targets"  # how many of a row's tokens are trained
BOOKKEEPING = [OPENS_RECORD, TARGETS]  # columns that the user does not get
_BATCH_ROWS = 256
_BATCH_CHARACTERS = 1 << 20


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
            self.renderer = Renderer(tokenizer, self.chat_template, self.template_variables, self.images, self.summary)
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
        """Dropped records count towards a batch too, or an endless stream of them would never give one."""
        drafts, characters, start = [], 0, self.summary.read
        for where, record in records:
            self.summary.read += 1
            with self._at(where):
                made = self._drafts(where, self._plain(where, record, self.summary))
                drafts += made
                characters += sum(len(side.text) for draft in made for side in draft.sides)
                self.summary.read += len(made) - 1  # each turn is kept or dropped on its own
            if self.summary.read - start >= _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
                yield drafts
                drafts, characters, start = [], 0, self.summary.read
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
            limit = sample_limit(self.max_seq_length, self.context)
            row = self.trl.tokenize(record, self.columns, self.summary, where, limit)
            return [Draft(where, "tokens", {}, row=row)]
        return self._read(where, record, self.columns.layout(tuple(record)), self.train_on)

    def _read(self, where: str, record: Row, layout: Layout, train_on: str) -> list[Draft]:
        check_unused(record, layout)
        if layout.unused:
            self.summary.note(f"columns not used: {excerpt(list(layout.unused), 200)}", where)
        with reading(record, layout, self.columns, self.images) as (fields, images):
            return self._laid_out(where, record, layout, fields, images, train_on)

    def files_named_by(self, record: object) -> list[ImageFile]:
        """A record's images, which are part of its source's content. One with a mistake has none."""
        with suppress(ValueError, FileNotFoundError, UnusableRow):
            row = as_record(self._plain("", record, Summary()))
            layout = self.columns.prompt_layout if self.columns.prompts_only else self.columns.layout
            with reading(row, layout(tuple(row)), self.columns, self.images) as (_, images):
                return list(images.files.values()) if images else []
        return []

    def _laid_out(
        self, where: str, record: Row, layout: Layout, fields: Row, images: RecordImages | None, train_on: str
    ) -> list[Draft]:
        draft = Draft(where, layout.shape, {name: record[column] for name, column in layout.kept.items()})
        if train_on == "all" and ("rejected" in fields or "rejected_input_ids" in fields):
            raise ValueError('train_on="all" does not apply to preference pairs. Use orpo_nll_on_prompt.')
        if layout.shape == "scored tokens":
            draft.row = read_group(fields)
            draft.row |= read_suffixes(fields, draft.row)
            return [draft]
        if is_scored(layout.shape, fields):
            if train_on == "all":
                raise ValueError('train_on="all" does not apply to scored groups, whose responses are compared.')
            draft.shape, draft.scores = "scored group", fields["scores"]
        if layout.shape == "tokens":
            draft.row, real = read_tokens(fields, train_on == "all")
            draft.row |= read_suffixes(fields, draft.row)
            for name, value in draft.kept.items():
                if not real.all() and has_length(value, len(real)):
                    draft.kept[name] = list(compress(listed(value), real))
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
        return self.renderer.drafts(draft, sides, train_on, images)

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
        different = (set(row) ^ self._first[1]) - {*SUFFIX_COLUMNS, "margin"}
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
