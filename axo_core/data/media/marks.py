"""While a conversation is read and labelled, each image stands in its turn's text as a mark."""

import re
from typing import Any

# Unicode keeps these two characters for a program's own use, so no text has them.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
IMAGE_MARK = re.compile(f"{_OPEN}([0-9a-f]*){_CLOSE}")  # the image's digest, or none for the next of a column


def image_mark(digest: str = "") -> str:
    return f"{_OPEN}{digest}{_CLOSE}"


def with_parts(turn: dict[str, Any], always: bool = False) -> dict[str, Any]:
    """The turn as a processor's template takes it. Without `always`, the content of one without images stays text."""
    content = turn.get("content")
    if not isinstance(content, str) or not (always or _OPEN in content):
        return turn
    parts: list[dict[str, str]] = []
    for number, text in enumerate(IMAGE_MARK.split(content)[::2]):
        if number:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return {**turn, "content": parts}
