"""A batch's images, and where their tokens stand."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from axo_core.data.example import Ints
from axo_core.data.media.processor import ImageInputs


class Placement(NamedTuple):
    """All tokens of one image, however often it occurs: their indices in a row, and among the image's own."""

    image: ImageInputs
    tokens: Ints
    offsets: Ints


class Images:
    """The distinct images of a batch, on the host.

    The batch's `image_ids` is 0 on text, and on an image counts up from its key. So it follows the tokens into any
    layout, and this object stays as it is. It is no container, since DDP, FSDP and accelerate would take that apart.
    """

    def __init__(self, by_key: Mapping[int, ImageInputs]) -> None:
        self.by_key = dict(by_key)

    def placements(self, image_ids: Ints) -> list[Placement]:
        """Of the images that occur in `image_ids`, [tokens]."""
        found = []
        for key, image in self.by_key.items():
            tokens = np.flatnonzero((image_ids >= key) & (image_ids < key + len(image.ids)))
            if len(tokens):
                found.append(Placement(image, tokens, image_ids[tokens] - key))
        return found

    def in_order(self, image_ids: Ints) -> list[ImageInputs]:
        """An image for each time that one begins in `image_ids`."""
        return [self.by_key[key] for key in image_ids[np.isin(image_ids, list(self.by_key))].tolist()]

    def split(self, keyed: Ints) -> tuple[Ints, Ints]:
        """The token ids and the image ids of a sequence that has the latter in the place of images' tokens."""
        ids, image_ids = keyed.copy(), np.zeros_like(keyed)
        for image, tokens, offsets in self.placements(keyed):
            ids[tokens], image_ids[tokens] = image.ids[offsets], keyed[tokens]
        return ids, image_ids

    def token_types(self, image_ids: Ints) -> dict[str, Ints]:
        """Each is [tokens]."""
        columns: dict[str, Ints] = {}
        for image, tokens, offsets in self.placements(image_ids):
            for name, values in image.token_types.items():
                columns.setdefault(name, np.zeros_like(image_ids))[tokens] = values[offsets]
        return columns

    def __repr__(self) -> str:
        return f"Images({len(self.by_key)})"
