"""Reads named sources as one stream, for a corpus that is too large to tokenise ahead."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np
from datasets import DatasetInfo
from torch.utils.data import IterableDataset

from axo_core.data.chat.corrections import described
from axo_core.data.chat.dates import TODAY
from axo_core.data.encode import Encoder
from axo_core.data.example import Row
from axo_core.data.lazy import as_lists
from axo_core.data.mixture import Part, find_parts
from axo_core.data.readers.text import known_encoding

_SHUFFLED = 4096  # samples
_OPENING = 256


class SourceStream(IterableDataset[Row]):
    """The sources take turns until each has ended. With a seed, files are shuffled, and samples within a window."""

    def __init__(self, source: object, encoder: Encoder, encoding: str | None, seed: int | None) -> None:
        self.parts = find_parts(source, encoder.columns, encoder.train_on, streaming=True)
        self.encoder, self.encoding, self.seed, self.epoch = encoder, encoding and known_encoding(encoding), seed, 0
        self.info = DatasetInfo(described(encoder.summary, encoder.template_variables.get(TODAY)))
        for part in self.parts:
            if part.options.repeat != 1:
                raise ValueError(f"{part.name} has a repeat, which needs its length. Remove that, or streaming.")

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def first(self) -> Row:
        return next(self._samples(self.parts[0], None))

    def starts_with_chats(self) -> bool:
        """Whether a chat template applies to the first records of any source."""
        for part in self.parts:
            encoder = replace(self.encoder, columns=part.columns, train_on=part.train_on)
            next(encoder.batches(part.files[0].records(part.columns, encoder.summary, self.encoding)))
            if encoder.summary.has_chats:
                return True
        return False

    def openings(self) -> Iterator[Row]:
        """The first samples of each source."""
        for part in self.parts:
            yield from islice(self._samples(part, None), _OPENING)

    def __iter__(self) -> Iterator[Row]:
        random = None if self.seed is None else np.random.default_rng([self.seed, self.epoch])
        streams = [self._samples(part, random) for part in self.parts]
        share = math.ceil(_SHUFFLED / len(streams))
        for window in iter(lambda: [row for stream in streams for row in islice(stream, share)], []):
            yield from window if random is None else (window[at] for at in random.permutation(len(window)))

    def _samples(self, part: Part, random: np.random.Generator | None) -> Iterator[Row]:
        encoder = replace(self.encoder, columns=part.columns, train_on=part.train_on)
        summary, limit = encoder.summary, part.options.max_rows
        files = (
            part.files if random is None or limit else [part.files[at] for at in random.permutation(len(part.files))]
        )
        records = chain.from_iterable(file.records(part.columns, summary, self.encoding) for file in files)
        for rows in encoder.batches(islice(records, limit)):
            summary.report_progress(part.name)
            yield from map(as_lists, rows)
        summary.require_samples(part.name)
