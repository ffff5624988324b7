"""The column of a prepared row that says which of its tokens stand for which image."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from axo_core.data.example import Ints, NewRow, Row
from axo_core.data.media.files import ImageFile

SPANS = "image_spans"


class ImageSpan(NamedTuple):
    """The tokens from `start` to `stop`. In a pair or a group they lie in the prompt."""

    path: str
    digest: str
    start: int
    stop: int

    @property
    def file(self) -> ImageFile:
        return ImageFile(self.path, self.digest)

    @property
    def key(self) -> int:
        """The image id of its first token, from which those of the others count up. No token id is as large."""
        return 2**62 + int(self.digest[:15], 16)


def spans_of(row: Row) -> list[ImageSpan]:
    stored = row.get(SPANS)
    return [
        ImageSpan(str(span["path"]), str(span["digest"]), int(span["start"]), int(span["stop"]))
        for span in (() if stored is None else stored)
    ]


def with_spans(row: Row, spans: Iterable[ImageSpan]) -> NewRow:
    return {**row, SPANS: [span._asdict() for span in spans]}


def find_spans(ids: ArrayLike, images: Iterable[tuple[ImageFile, Ints]]) -> list[ImageSpan]:
    """Where each image's own tokens stand in `ids`, one after the other."""
    tokens, spans, stop = np.asarray(ids), [], 0
    for file, own in images:
        rest = tokens[stop:]
        windows = sliding_window_view(rest, len(own)) if len(rest) >= len(own) else np.empty((0, len(own)))
        matches = (int(at) for at in np.flatnonzero(windows[:, 0] == own[0]) if np.array_equal(windows[at], own))
        offset = next(matches, None)
        if offset is None:
            raise ValueError("the processor gives an image other tokens in a sample than it does alone.")
        spans.append(ImageSpan(*file, stop + offset, stop + offset + len(own)))
        stop = spans[-1].stop
    return spans


def keyed_tokens(ids: ArrayLike, spans: Iterable[ImageSpan]) -> Ints:
    """`ids` with image ids in the place of images' tokens, so that only equal images make a common prefix."""
    keyed = np.array(ids, np.int64)
    for span in spans:
        keyed[span.start : span.stop] = span.key + np.arange(span.stop - span.start)
    return keyed


def within_limit(row: Row, limit: int) -> tuple[NewRow, int]:
    """The row with the images that end within `limit` tokens, and a limit that cuts through none of the others."""
    spans = spans_of(row)
    lost = (span.start for span in spans if span.stop > limit)
    return with_spans(row, (span for span in spans if span.stop <= limit)), min([limit, *lost])


def between_special_tokens(ids: Ints, special: Collection[int]) -> slice:
    """An image's own tokens among those that its placeholder becomes. Text around them may merge with a sample's."""
    found = np.flatnonzero(np.isin(ids, list(special)))
    if not len(found):
        raise ValueError("the processor writes no special token for an image. Load it with the model's own tokenizer.")
    return slice(int(found[0]), int(found[-1]) + 1)
