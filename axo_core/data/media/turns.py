"""Finds a record's images, in its turns and in its column, and marks where in the conversation each stands."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import pyarrow as pa

from axo_core.data.arrow import as_python
from axo_core.data.chat.dialects import plain_turns
from axo_core.data.chat.messages import UNTRAINED_TEXT, Chat, Message
from axo_core.data.columns import plain_name
from axo_core.data.example import NewRow, Row
from axo_core.data.marks import is_missing
from axo_core.data.media.files import ImageFile
from axo_core.data.media.marks import IMAGE_MARK, image_mark
from axo_core.data.summary import excerpt
from axo_core.data.values import as_structure
from axo_core.names import plural

HOLD_TURNS = ("messages", "history", "prompt", "input", "completion", "chosen", "rejected", "responses")
_TYPES = ("image", "image_url", "input_image")
_HOLD_IMAGE = ("image", "image_url", "url", "path", "source", "value")
_INERT = ("type", "index", "detail", "cache_control")
_UNFILLED = re.compile(f"<image>|{image_mark()}")


def column_images(fields: Row) -> list[object]:
    """What the column of images holds: one, a list, or in a table's cell a list as JSON."""
    value = fields.get("images")
    if isinstance(value, str):
        value = as_structure(value, "images") if value.lstrip().startswith("[") else value.strip() or None
    value = as_python(value)
    return [] if is_missing(value) else list(value) if isinstance(value, list | tuple) else [value]


def has_images(fields: Row) -> bool:
    found = column_images(fields)

    def note(part: Row) -> str:
        found.append(part)
        return ""

    _with_parts_replaced(fields, note)
    return bool(found)


def may_hold_images(schema: pa.Schema) -> bool:
    """False for a table whose types show that its turns are all text, so that no row need be read."""

    def is_text(kind: pa.DataType) -> bool:
        return kind in (pa.string(), pa.large_string())

    def has_text_turns(column: pa.Field) -> bool:
        turn = getattr(column.type, "value_type", None)
        if isinstance(turn, pa.StructType):
            return all(key.name in ("role", "content") and is_text(key.type) for key in turn)
        return is_text(column.type) and column.name != "messages"  # which may be JSON

    has_column = not {"image", "images"}.isdisjoint(schema.names)
    return has_column or not all(has_text_turns(column) for column in schema if column.name in HOLD_TURNS)


class RecordImages:
    """One record's.

    Attributes:
        fields: the record's, with a mark in the place of each image part.
        files: by their digests.
    """

    def __init__(self, fields: Row, as_file: Callable[[object], ImageFile]) -> None:
        self._as_file, self._has_column = as_file, "images" in fields
        self._column = [as_file(value) for value in column_images(fields)]
        self._indexed: set[int] = set()  # the column's images that a part names by their number
        self.files = {file.digest: file for file in self._column}
        self.fields = _with_parts_replaced(fields, self._mark_of)

    def placed_in(self, chat: Chat) -> Chat:
        """With the column's images at the placeholders or, if there is none, at the start of the first user's turn."""
        turns = list(chat.messages)
        for turn in turns:
            if turn["role"] == "assistant" and IMAGE_MARK.search(turn["content"]):
                raise ValueError("an assistant's turn has an image, which a model cannot write. Remove it.")
        marks = [image_mark(file.digest) for at, file in enumerate(self._column) if at not in self._indexed]
        placeholder = _UNFILLED if self._has_column else re.compile(image_mark())
        asked = [at for at, turn in enumerate(turns) if turn["role"] != "assistant"]
        wanted = sum(len(placeholder.findall(turns[at]["content"])) for at in asked)
        first = next((at for at in asked if turns[at]["role"] == "user"), None)
        held = [file.digest for file in self.files_in(turns)]
        if not wanted and held == [file.digest for file in self._column]:  # the column only repeats the parts
            return chat
        if not wanted and not held and first is not None:
            turns[first] = _with_content(turns[first], "".join(marks) + turns[first]["content"])
        elif wanted != len(marks):
            placeholders, images = plural(wanted, "image placeholder"), plural(len(marks), "image")
            raise ValueError(f"the turns have {placeholders}, but the row has {images}.")
        else:
            for at in asked:
                turns[at] = _with_content(turns[at], placeholder.sub(lambda _: marks.pop(0), turns[at]["content"]))
        return replace(chat, messages=turns)

    def files_in(self, turns: list[Message]) -> list[ImageFile]:
        digests = (digest for turn in turns for digest in IMAGE_MARK.findall(turn["content"]))
        return [self.files[digest] for digest in digests if digest in self.files]

    def _mark_of(self, part: Row) -> str:
        held = [part[key] for key in _HOLD_IMAGE if key in part]
        others = sorted(part.keys() - {*_HOLD_IMAGE, *_INERT})
        if others or len(held) > 1:
            raise ValueError(
                f"an image part has the keys {excerpt(sorted(part), 200)}, of which not all would be applied. Write it "
                'as {"type": "image", "image": ...}, or name the others in ignore_keys.'
            )
        index = part.get("index")
        if held:
            file = self._as_file(held[0])
            self.files.setdefault(file.digest, file)
            return image_mark(file.digest)
        if index is None:
            return image_mark()
        if not isinstance(index, int) or not 0 <= index < len(self._column):
            images = plural(len(self._column), "image")
            raise ValueError(f"an image part has the index {excerpt(index)}, but the row has {images}.")
        self._indexed.add(index)
        return image_mark(self._column[index].digest)


def _with_content(turn: Message, content: str) -> Message:
    if UNTRAINED_TEXT in turn and content != turn["content"]:
        raise ValueError("part of a turn is marked as untrained, so its images must be parts that hold their own path.")
    return {**turn, "content": content}


def _with_parts_replaced(fields: Row, text_of: Callable[[Row], str]) -> NewRow:
    """Only turns and their content are searched. A tool call's arguments stay as they are."""

    def replaced(value: object) -> object:
        value = as_python(value)
        if isinstance(value, list | tuple):
            return [replaced(each) for item in value for each in plain_turns(item)]
        if not isinstance(value, Mapping):
            return value
        named = {plain_name(key): item for key, item in value.items() if not (is_missing(item) or _is_empty_text(item))}
        if str(named.get("type")) in _TYPES or named.keys() == {"image"}:
            return {"type": "text", "text": text_of(named)}
        return {key: replaced(item) if plain_name(key) in ("content", "value") else item for key, item in value.items()}

    if "messages" in fields:
        fields = {**fields, "messages": as_structure(fields["messages"], "messages")}
    return {name: replaced(value) if name in HOLD_TURNS else value for name, value in fields.items()}


def _is_empty_text(value: object) -> bool:
    return isinstance(value, str) and not value
