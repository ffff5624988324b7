"""From the trained characters of a rendered text to the labels of its tokens."""

from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from axo_core.data.chat.template import ADVICE, start_ids
from axo_core.data.chat.trained_text import Rendered
from axo_core.data.example import NewRow, Tokens
from axo_core.data.layouts import common_length
from axo_core.data.marks import without
from axo_core.data.suffixes import suffix_columns
from axo_core.data.summary import Summary
from axo_core.data.tokenised import first_label, group_row, pair_row
from axo_core.labels import IGNORE


class Tokenised(NamedTuple):
    """`encoding` has the tokens' offsets, if the tokenizer tracks them."""

    rendered: Rendered
    ids: Tokens
    encoding: Any


class TokenLabeller:
    """Makes rows of the texts that one tokenizer has tokenised."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self._start = tokenizer, start_ids(tokenizer)

    def row(self, sides: list[Tokenised], documents: bool, scores: object, summary: Summary) -> NewRow:
        """A sample, a pair or, with `scores`, a scored group. `documents` are bare text, all of which is trained."""
        ids = [self._document(side.ids) if documents else side.ids for side in sides]
        labels = [each.copy() for each in ids] if documents else [self._labels(side, summary) for side in sides]
        if len(ids) == 1 and scores is None:
            return {"input_ids": ids[0], "labels": labels[0]}
        prompt = min(common_length(ids[0], each) for each in ids)
        if documents:
            prompt = prompt if prompt > len(self._start) else 0
        else:
            prompt = min(prompt, *map(first_label, labels))
            texts = [side.rendered for side in sides]
            if not all(other.text.startswith(one.text[: one.prompt_end].rstrip()) for one in texts for other in texts):
                raise ValueError(f"the chat template renders the prompt differently on the two sides. {ADVICE}")
        plain = [self._plain(side, documents) for side in sides]
        if scores is None:
            row = pair_row(ids[0], labels[0], ids[1], labels[1], prompt)
            return row if all(map(np.array_equal, ids, plain)) else row | suffix_columns(ids, plain)
        responses = [_response(*each, prompt) for each in zip(ids, labels, strict=True)]
        trained = [whole[: prompt + len(response)] for whole, response in zip(ids, responses, strict=True)]
        return group_row(ids[0][:prompt], responses, scores) | suffix_columns(trained, plain)

    def _plain(self, side: Tokenised, is_document: bool) -> Tokens:
        """What transformers makes of it, with nothing added for a model that generates."""
        text = side.rendered.without_additions()
        if text == side.rendered.text and not is_document:
            return side.ids
        return tokens_of(text, self.tokenizer, add_special_tokens=is_document)

    def _document(self, ids: Tokens) -> Tokens:
        """Bare text between one start token, if the tokenizer uses one, and one end token."""
        eos = self.tokenizer.eos_token_id
        start = [] if ids[:1].tolist() == self._start else self._start
        end = [] if eos is None or ids[-1:].tolist() == [eos] else [eos]
        return np.concatenate([start, ids, end]).astype(np.int32)

    def _labels(self, side: Tokenised, summary: Summary) -> Tokens:
        labels = np.full_like(side.ids, IGNORE)
        rendered = side.rendered
        for span in without(rendered.spans, rendered.gaps):
            covered = self._covering(side, *span)
            labels[covered] = side.ids[covered]
        for start, end in rendered.gaps:  # a token that straddles a gap's edge is trained only if it takes white space
            core = rendered.text[start:end].strip()
            if core:
                first = rendered.text.index(core, start)
                labels[self._covering(side, first, first + len(core))] = IGNORE
        self._note_corrections(side, summary)
        return labels

    def _note_corrections(self, side: Tokenised, summary: Summary) -> None:
        rendered, size = side.rendered, len(side.rendered.text)

        def tokens(start: int, end: int) -> list[int]:
            first, last = (self._covering(side, at, size).start for at in (start, end))
            return list(side.ids[first:last].tolist())

        for lead in rendered.leads:
            summary.correct("leads", tokens(*lead))
        at, inserted = rendered.insertion
        if inserted:
            summary.correct("insertions", tokens(at - len(inserted), at))
            summary.remark(f"the last turn gets the {inserted!r} that the generation prompt ends in")
        if rendered.handoff:
            summary.correct("handoffs", tokens(size - len(rendered.handoff), size))

    def _covering(self, side: Tokenised, start: int, end: int) -> slice:
        """The tokens that hold any of text[start:end]."""
        text, ids, encoding = side.rendered.text, side.ids, side.encoding
        if end - start == len(text):
            return slice(0, len(ids))
        if encoding is None:
            before, through = (self.tokenizer.encode(text[:at], add_special_tokens=False) for at in (start, end))
            shared = common_length(through, ids)
            return slice(common_length(before, ids), shared + (shared < len(through)))
        positions = range(len(ids))
        first = bisect_right(positions, start, key=lambda token: encoding.token_to_chars(token)[1])
        if first < len(ids):
            left, right = encoding.token_to_chars(first)
            if text[left:start].strip() and not text[start:right].strip():
                first += 1  # the header's last token, which swallowed the white space after it
        return slice(first, bisect_left(positions, end, key=lambda token: encoding.token_to_chars(token)[0]))


def check_characters(text: str) -> None:
    """A tokenizer would fail with a TypeError that names nothing."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the text has half of a character ({text[error.start]!a}), as when an emoji is cut in two. Remove it."
        ) from None


def tokens_of(text: str, tokenizer: PreTrainedTokenizerBase, add_special_tokens: bool = False) -> Tokens:
    check_characters(text)
    return np.array(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False), np.int32)


def _response(ids: Tokens, labels: Tokens, prompt: int) -> Tokens:
    """Through the last trained token, so without the white space that a template puts after a turn."""
    trained = np.flatnonzero(labels != IGNORE)
    if len(trained) and trained[-1] - trained[0] >= len(trained):
        raise ValueError("a response has several turns, but a scored group takes one for each. Use a preference pair.")
    return ids[prompt : trained[-1] + 1 if len(trained) else 0]
