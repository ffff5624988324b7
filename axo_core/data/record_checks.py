"""Refuses a record that would be trained as something else than it says, or with a part of it left out."""

import re
from collections.abc import Iterable, Sequence

from axo_core.data.chat.messages import Chat
from axo_core.data.chat.template import Template
from axo_core.data.columns import Layout, plain_name
from axo_core.data.example import Row
from axo_core.data.marks import check_record, has_prompt, is_bad_answer, is_blank
from axo_core.data.media.spans import spans_of
from axo_core.data.media.turns import column_images
from axo_core.data.shapes import Side
from axo_core.data.summary import UnusableRow

_MEDIA = re.compile(r"(image|video|audio)s?(_(path|url|file)s?)?")
_PLACEHOLDER = re.compile(r"<\|?(image|video|audio|start_of_image)(_pad|_\d+)?\|?>|\[IMG\]")
_OTHER_MEDIA = 'Video and audio cannot be trained. Name a column of images as in columns={"images": "image_path"}.'
_ANSWERED = ("messages", "prompt and completion", "input and output")


def refuse_escaped_tokens(chat: Chat, template: Template) -> None:
    """A tokenizer that escapes control tokens in the data then gives no offsets to label by."""
    if first_spelled(chat, template.added):
        escaped = template.tokenizer.apply_chat_template(
            chat.messages, chat.tools, chat_template=template.text, return_dict=False, **template.variables
        )
        if escaped != template.tokenizer.encode(template.render(chat.messages, chat.tools), add_special_tokens=False):
            raise UnusableRow("the data spells a control token, which this tokenizer is set to escape")


def check_unused(record: Row, layout: Layout) -> None:
    """A column that is neither read nor kept must be one that makes no difference to training."""
    if spans_of(record):
        raise ValueError("it has been prepared with its images already. Give it to the trainer as it is.")
    if layout.shape in _ANSWERED:
        refuse_bad_answer(record, layout.unused, is_answer=True)
    elif layout.shape == "tokens" and layout.unused:
        refuse_bad_answer(record, layout.unused, has_prompt(record))
    check_record(record, layout.unused, is_chat=layout.shape != "text")


def refuse_other_media(record: Row, layout: Layout, sides: Sequence[Side]) -> None:
    for column in layout.unused:
        has_media = _MEDIA.fullmatch(plain_name(column)) and not is_blank(record[column])
        mark = has_media and first_spelled(sides, _PLACEHOLDER)
        if mark:
            raise ValueError(f"{mark} stands for an item of the column {column!r}. {_OTHER_MEDIA}")


def refuse_unread_images(record: Row, layout: Layout, has_others: bool) -> None:
    for column in () if has_others else layout.unused:
        if _MEDIA.fullmatch(plain_name(column)) and column_images({"images": record[column]}):
            raise ValueError(
                f"the column {column!r} would be left out. {_OTHER_MEDIA} Otherwise, name it in ignore_keys."
            )


def refuse_bad_answer(record: Row, unused: Iterable[str], is_answer: bool) -> None:
    for column in unused:
        if is_bad_answer(column, record[column], is_answer):
            raise ValueError(
                f"{column}={record[column]} marks this answer as a bad one, and it would be learned. For KTO, set "
                "objective: kto, or pass unpaired=True to prepare_dataset. Otherwise remove such "
                f"rows, or name {column!r} in keep_columns, for a loss of your own that reads it. If it means "
                "something else, name it in ignore_keys."
            )


def first_spelled(value: object, tokens: re.Pattern[str]) -> str | None:
    """The first of these tokens that the data spells."""
    if isinstance(value, str):
        match = tokens.search(value)
        return match.group() if match else None
    if isinstance(value, Chat):
        value = (value.messages, value.tools)
    elif isinstance(value, dict):
        value = list(value.values())
    found = (first_spelled(item, tokens) for item in value) if isinstance(value, list | tuple) else ()
    return next(filter(None, found), None)
