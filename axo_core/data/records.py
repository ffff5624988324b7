"""Takes a record's fields and images out of its columns."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from axo_core.data.columns import Columns, Layout, plain_name
from axo_core.data.example import Row
from axo_core.data.media.encode import ImageEncoder
from axo_core.data.media.processor import NeedsProcessor
from axo_core.data.media.turns import HOLD_TURNS, RecordImages, column_images, has_images
from axo_core.data.readers.jsonfile import check_limits
from axo_core.data.summary import UnusableRow, excerpt
from axo_core.data.values import as_structure

_NEEDS_PROCESSOR = "To train on images, pass the model's processor in place of its tokenizer"
_TURN_OR_PART = {"role", "from", "parts", "human", "type", "text", "function"}


def as_record(record: object) -> Row:
    if not isinstance(record, Mapping):
        raise ValueError(f'a record must be an object, such as {{"text": ...}}, but this is {excerpt(record)}.')
    if not record:
        raise UnusableRow("the record is empty")
    check_limits(record)
    return record


def fields_of(record: Row, layout: Layout, ignore: Collection[str]) -> Row:
    """Their turns are without the keys to `ignore`."""
    fields = {name: record[column] for name, column in layout.fields.items()}
    if not ignore:
        return fields
    if "messages" in fields:
        fields["messages"] = as_structure(fields["messages"], "messages")
    return fields | {name: _without_keys(fields[name], ignore) for name in HOLD_TURNS if name in fields}


@contextmanager
def reading(
    record: Row, layout: Layout, columns: Columns, image_encoder: ImageEncoder | None
) -> Iterator[tuple[Row, RecordImages | None]]:
    """The record's fields and images. Without a processor, only turns that are refused are searched for any."""
    fields = fields_of(record, layout, columns.ignore)
    if image_encoder is not None:
        images = image_encoder.read(fields)
        yield images.fields, images
        return
    column = layout.fields.get("images")
    if column_images(fields) and plain_name(column) not in map(plain_name, columns.keep):
        raise NeedsProcessor(f"the column {column!r} would be left out. {_NEEDS_PROCESSOR}, or name it in ignore_keys.")
    try:
        yield fields, None
    except ValueError as error:
        if has_images({**fields, "images": None}):
            raise NeedsProcessor(f"{error} {_NEEDS_PROCESSOR}.") from None
        raise


def _without_keys(value: Any, keys: Collection[str]) -> Any:
    """A field's turns without these keys, nor their parts and calls. Text, arguments and results stay as they are."""
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return [_without_keys(item, keys) for item in value]
    if not isinstance(value, Mapping) or not _TURN_OR_PART & set(map(plain_name, value)):
        return value
    return {
        key: _without_keys(item, keys) if plain_name(key) in ("content", "value", "parts", "tool_calls") else item
        for key, item in value.items()
        if plain_name(key) not in keys
    }
