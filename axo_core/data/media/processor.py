"""Asks a model's processor for an image's tokens and pixel values."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from axo_core.data.example import Ints
from axo_core.data.media.spans import between_special_tokens
from axo_core.extras import require_extra

if TYPE_CHECKING:
    from PIL.Image import Image


class NeedsProcessor(ValueError):
    """The data has images, and is read with a tokenizer."""


class ImageInputs(NamedTuple):
    """What the processor makes of one image.

    Attributes:
        ids: its tokens, [tokens].
        token_types: the model's inputs that have a value for each of those, and are 0 on text.
        pixels: all others, such as `pixel_values` and `image_grid_thw`.
    """

    ids: Ints
    token_types: dict[str, Ints]
    pixels: dict[str, Tensor]


class Expansion(NamedTuple):
    """The text that takes the place of an image's placeholder, and the image's own tokens in it."""

    text: str
    ids: Ints


@dataclass(frozen=True)
class ImageReader:
    processor: Any  # each family's has attributes of its own

    @classmethod
    def of(cls, processing_class: object) -> "ImageReader | None":
        """None for a tokenizer."""
        reads_images = isinstance(processing_class, ProcessorMixin) and hasattr(processing_class, "image_processor")
        return cls(processing_class) if reads_images else None

    @property
    def placeholder(self) -> str:
        token = getattr(self.processor, "image_token", None)
        if token is None:
            raise ValueError(f"{type(self.processor).__name__} has no image_token, so it cannot put images in a text.")
        return str(token)

    @property
    def template(self) -> str | None:
        own = self.processor.chat_template
        template: str | None = own.get("default") if isinstance(own, dict) else own
        return template

    def settings(self) -> list[object]:
        """All that decides an image's tokens, for the cache's key."""
        require_extra("PIL", "vision", "Training on images")
        processor = self.processor
        plain = {name: value for name, value in vars(processor).items() if isinstance(value, str | int | float | dict)}
        classes = type(processor).__name__, type(processor.image_processor).__name__
        return [classes, plain, processor.image_processor.to_dict(), version("pillow")]

    def sample(self, text: str, images: Sequence["Image"]) -> BatchFeature:
        """The model's inputs for a text with a placeholder for each image."""
        return self._call(text, images, return_tensors="pt")

    def inputs(self, image: "Image") -> ImageInputs:
        made = dict(self.sample(self.placeholder, [image]))
        ids = made.pop("input_ids")[0].numpy()
        own = self._own_tokens(ids)
        made.pop("attention_mask", None)
        types = {name: made.pop(name)[0, own].numpy() for name in list(made) if name.endswith("token_type_ids")}
        return ImageInputs(ids[own], types, {name: torch.as_tensor(value) for name, value in made.items()})

    def expansion(self, image: "Image") -> Expansion:
        made = self._call(self.placeholder, [image], return_text_replacement_offsets=True)
        replaced = made.get("text_replacement_offsets")
        if not replaced or len(replaced[0]) != 1:
            raise ValueError(f"{type(self.processor).__name__} does not say which text takes an image's place.")
        ids = np.asarray(made["input_ids"][0], np.int64)
        return Expansion(replaced[0][0]["replacement"], ids[self._own_tokens(ids)])

    def _own_tokens(self, ids: Ints) -> slice:
        return between_special_tokens(ids, self.processor.tokenizer.added_tokens_decoder)

    def _call(self, text: str, images: Sequence["Image"], **options: object) -> BatchFeature:
        made: BatchFeature = self.processor(text=[text], images=[list(images)], add_special_tokens=False, **options)
        return made


def joined_pixels(images: Sequence[ImageInputs], names: Collection[str] | None = None) -> dict[str, Tensor]:
    """Several images' inputs, or those with these names, as one call's. Smaller ones are padded with zeros."""
    wanted = (name for name in images[0].pixels if names is None or name in names)
    return {name: _joined([image.pixels[name] for image in images]) for name in wanted}


def _joined(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    sizes = [max(each) for each in zip(*(part.shape[1:] for part in parts), strict=True)]
    whole = parts[0].new_zeros(sum(map(len, parts)), *sizes)
    for part, place in zip(parts, whole.split([len(part) for part in parts]), strict=True):
        place[tuple(map(slice, part.shape))] = part
    return whole
