"""A conversation with images, as Axolotl reads it under `processor_type`."""

from collections.abc import Mapping

from axo_core.data.columns import Columns
from axo_core.data.example import Row
from axo_core.data.media.turns import column_images
from axo_core.data.summary import Summary
from axo_core.data.values import as_structure


def with_axolotls_image(record: Row, columns: Columns, summary: Summary, where: str) -> Row:
    """Only roles and contents are read. With no placeholder, a column's first image ends the first user's turn."""
    column = columns.mapping.get("messages", "messages")
    given = as_structure(record.get(column) or record.get("conversations"), "messages")
    if not isinstance(given, list) or not given or not all(isinstance(turn, Mapping) for turn in given):
        return record  # which is refused, with the cause
    turns = [
        {"role": turn.get("role") or turn.get("from"), "content": turn.get("content") or turn.get("value") or ""}
        for turn in given
    ]
    images = column_images({"images": record.get("images", record.get("image"))})
    plain = {name: record[name] for name in columns.keep if name in record} | {column: turns}
    parts = [part for turn in turns if isinstance(turn["content"], list) for part in turn["content"]]
    if any(_is_placeholder(part) for part in parts if isinstance(part, Mapping)):
        return plain | {"images": images}
    if len(images) > 1:
        summary.note("as in Axolotl, only the first image is used where the turns have no placeholder", where)
    if images:
        turn = next((turn for turn in turns if turn["role"] in ("user", "human")), turns[0])
        before = turn["content"] if isinstance(turn["content"], list) else [{"type": "text", "text": turn["content"]}]
        turn["content"] = [*before, {"type": "image", "image": images[0]}]
    return plain


def _is_placeholder(part: Row) -> bool:
    return part.get("type") == "image" and all(part.get(key) is None for key in ("image", "url", "path", "base64"))
