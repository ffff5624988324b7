"""Gives a rendered conversation its images' tokens, and its row the spans that they take."""

import re
from bisect import bisect_right
from functools import partial
from itertools import accumulate
from pathlib import Path

from axo_core.data.cache import cache_folder
from axo_core.data.chat.template import ADVICE
from axo_core.data.chat.trained_text import Rendered
from axo_core.data.example import NewRow, Row
from axo_core.data.media.files import ImageFile, image_file
from axo_core.data.media.processor import OWN_COLLATOR, Expansion, ImageReader
from axo_core.data.media.spans import find_spans, with_spans
from axo_core.data.media.turns import RecordImages
from axo_core.data.tokenised import first_label
from axo_core.labels import IGNORE
from axo_core.names import plural

_REMEMBERED = 512
SampleImages = list[tuple[ImageFile, Expansion]]


class ImageEncoder:
    """One preparation's. Every image is decoded, so that a damaged one shows now, and no pixels are kept.

    Attributes:
        folder: what the paths of the source in hand are relative to. None for a stream.
    """

    def __init__(self, reader: ImageReader) -> None:
        self.reader = reader
        self.folder: Path | None = None
        self._store = cache_folder() / "images"
        self._by_digest: dict[str, Expansion] = {}
        self._by_size: dict[tuple[int, int], Expansion] = {}
        self._checked_counts: set[int] = set()

    def read(self, fields: Row) -> RecordImages:
        return RecordImages(fields, partial(self._file, self.folder))

    def expanded(self, rendered: Rendered, files: list[ImageFile]) -> tuple[Rendered, SampleImages]:
        """`rendered` with what the processor writes in the place of each placeholder."""
        placeholder = self.reader.placeholder
        ends = [found.end() for found in re.finditer(re.escape(placeholder), rendered.text)]
        if len(ends) != len(files):
            advice = "Remove it from the text." if len(ends) > len(files) else ADVICE
            raise ValueError(
                f"the sample has {plural(len(files), 'image')}, but under the chat template it has the placeholder "
                f"{placeholder} {plural(len(ends), 'time')}. {advice}"
            )
        if not files:
            return rendered, []
        expansions = [self._expansion(file) for file in files]
        first, *texts = rendered.text.split(placeholder)
        text = first + "".join(each.text + after for each, after in zip(expansions, texts, strict=True))
        self._check_against_processor(rendered.text, files)
        growth = list(accumulate((len(each.text) - len(placeholder) for each in expansions), initial=0))
        moved = rendered.moved(text, lambda at: at + growth[bisect_right(ends, at)])
        return moved, list(zip(files, expansions, strict=True))

    def _file(self, folder: Path | None, value: object) -> ImageFile:
        if folder is None:
            raise ValueError("images cannot be streamed, since all are checked ahead. Give files or a Dataset.")
        return image_file(value, folder, self._store)

    def _expansion(self, file: ImageFile) -> Expansion:
        """An image's tokens follow from its size. The collator, which has the processor see each one, checks that."""
        if file.digest not in self._by_digest:
            image = file.pixels()
            for known in (self._by_digest, self._by_size):
                if len(known) >= _REMEMBERED:
                    known.clear()
            if image.size not in self._by_size:
                self._by_size[image.size] = self.reader.expansion(image)
            self._by_digest[file.digest] = self._by_size[image.size]
        return self._by_digest[file.digest]

    def _check_against_processor(self, text: str, files: list[ImageFile]) -> None:
        if len(files) in self._checked_counts:
            return
        if not self.reader.only_replaces(text, [file.pixels() for file in files]):
            sample = f"{len(files)} images" if len(files) > 1 else "an image"
            raise ValueError(
                f"{type(self.reader.processor).__name__} does more to a sample with {sample} than replace each "
                f"placeholder. {OWN_COLLATOR}"
            )
        self._checked_counts.add(len(files))


def with_images(row: NewRow, images: SampleImages) -> NewRow:
    """A row of tokens with its images' spans, in which nothing is a target."""
    ids = row["input_ids"] if "input_ids" in row else row["prompt_ids"]
    spans = find_spans(ids, [(file, expansion.ids) for file, expansion in images])
    if spans and "rejected_labels" in row and spans[-1].stop > first_label(row["labels"]):
        raise ValueError("the two sides of the pair part before an image. A pair's images must be in its prompt.")
    for span in spans if "labels" in row else ():
        row["labels"][span.start : span.stop] = IGNORE
    return with_spans(row, spans)
