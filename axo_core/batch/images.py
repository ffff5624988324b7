"""Adds their images to the batches of any collator. This is where they are decoded, so in a loader's workers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from axo_core.batch.batch import Batch
from axo_core.batch.wrappers import Collator, RowMap
from axo_core.data.example import Row
from axo_core.data.media.images import Images
from axo_core.data.media.processor import ImageInputs, ImageReader
from axo_core.data.media.spans import SPANS, ImageSpan, spans_of
from axo_core.labels import IGNORE

NO_PROCESSOR = "The data has images. Give the trainer the processor that prepared it, as processing_class."


class WithImages:
    """Every batch of data that has `image_spans` gets `images` and `image_ids`, so that all ranks take one path."""

    def __init__(self, collator: Collator, reader: ImageReader | None) -> None:
        self.collator, self.reader = collator, reader

    def __call__(self, items: Sequence[Any]) -> Batch:
        rows = [row for item in items for row in (item if isinstance(item, list) else [item])]
        seen = rows or [getattr(item, "example", None) for item in items[:1]]
        has_column = [isinstance(row, Mapping) and SPANS in row for row in seen]
        if not any(has_column):
            return self.collator(items)
        if not all(has_column):
            raise ValueError(f"Some samples have the column {SPANS!r} and others do not. Give those an empty list.")
        if self.reader is None:
            raise ValueError(NO_PROCESSOR)
        spans = [spans_of(row) for row in rows]
        files = {span.key: span.file for each in spans for span in each}
        inputs = {key: self.reader.inputs(file.pixels()) for key, file in files.items()}
        return with_images(Batch.of(RowMap(self.collator, _without_spans)(items)), spans, inputs)


def with_images(batch: Batch, spans: Sequence[Sequence[ImageSpan]], inputs: Mapping[int, ImageInputs]) -> Batch:
    """`spans` are each sample's, and `inputs` each image's by its key. No token of an image stays a target."""
    if "rejected_input_ids" in batch:
        raise ValueError("predict and compute_metrics cannot take preference pairs with images.")
    ids, owners = batch.input_ids.numpy().ravel(), batch["sample_ids"].numpy()
    positions = (batch["position_ids"].numpy() if batch.is_packed else (owners >= 0).cumsum(1) - 1).ravel()
    image_ids, precedes_image = np.zeros(len(ids), np.int64), np.zeros(len(ids), bool)
    for sample, own_spans in enumerate(spans):
        own = np.flatnonzero(owners == sample)
        for span in own_spans:
            tokens, expected = own[(positions[own] >= span.start) & (positions[own] < span.stop)], inputs[span.key].ids
            offsets = positions[tokens] - span.start
            is_whole = len(expected) == span.stop - span.start <= len(tokens)
            if not (is_whole and np.array_equal(ids[tokens], expected[offsets])):
                raise ValueError(
                    f"The processor gives the image {span.path} other tokens than its sample has. Prepare the data "
                    "with the processor that the trainer has, and do not move or cut a sample's tokens afterwards."
                )
            image_ids[tokens] = span.key + offsets
            precedes_image[own[(positions[own] >= span.start - 1) & (positions[own] < span.stop - 1)]] = True

    shape = batch.input_ids.shape
    batch["image_ids"], batch["images"] = torch.from_numpy(image_ids).view(shape), Images(inputs)
    masks = {"labels": batch["image_ids"] != 0, "shift_labels": torch.from_numpy(precedes_image).view(shape)}
    for name in masks.keys() & batch.keys():
        batch[name] = batch[name].masked_fill(masks[name], IGNORE)
    if batch.is_packed and batch.segments.collated_targets is not None:
        batch.segments.collated_targets = batch.segments.collated_targets.masked_fill(masks["shift_labels"], IGNORE)
    return batch


def _without_spans(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != SPANS}
