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

OWN_COLLATOR = "Train such samples with a data_collator of your own, on padded batches."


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
        token = getattr(self.processor, "image_placeholder_token", getattr(self.processor, "image_token", None))
        if token is None:
            raise ValueError(f"{type(self.processor).__name__} has no token for an image in a text. {OWN_COLLATOR}")
        return str(token)

    @property
    def framed_placeholder(self) -> str:
        """With the start and end tokens that the chat template puts around it, which count among the image's own."""
        start, end = (getattr(self.processor, f"image_{side}_token", None) for side in ("start", "end"))
        template = str(self.template or self.processor.tokenizer.chat_template)
        return f"{start}{self.placeholder}{end}" if start and end and start in template else self.placeholder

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

    def sample(self, text: str, images: Sequence["Image"], **options: object) -> BatchFeature:
        """The model's inputs for a text with a placeholder for each image."""
        given = [list(images)] if len(images) > 1 else list(images)  # not all take a list for each sample
        options |= {"add_special_tokens": False, "return_tensors": "pt"}
        made: BatchFeature = self.processor(text=[text], images=given, **options)
        return made

    def inputs(self, image: "Image") -> ImageInputs:
        made = dict(self.sample(self.framed_placeholder, [image]))
        ids = made.pop("input_ids")[0].numpy()
        own = self._own_tokens(ids)
        made.pop("attention_mask", None)
        types = {name: made.pop(name)[0, own].numpy() for name in list(made) if name.endswith("token_type_ids")}
        return ImageInputs(ids[own], types, {name: torch.as_tensor(value) for name, value in made.items()})

    def expansion(self, image: "Image") -> Expansion:
        replaces = type(self.processor).replace_image_token is not ProcessorMixin.replace_image_token
        text = self.framed_placeholder
        made = self.sample(text, [image], return_text_replacement_offsets=True) if replaces else BatchFeature()
        replaced = made.get("text_replacement_offsets")
        if not replaced or len(replaced[0]) != 1:
            name = type(self.processor).__name__
            raise ValueError(f"{name} does not say which text takes an image's place. {OWN_COLLATOR}")
        ids = made["input_ids"][0].numpy()
        return Expansion(replaced[0][0]["replacement"], ids[self._own_tokens(ids)])

    def only_replaces(self, text: str, images: Sequence["Image"]) -> bool:
        """Whether the processor does no more to this sample than give each image the tokens that it has alone.

        Some number a sample's images, tile one only if it is alone, add text, or give a type to other tokens too.
        """
        made, (first, *texts) = self.sample(text, images), text.split(self.placeholder)
        expanded = first + "".join(self.expansion(x).text + after for x, after in zip(images, texts, strict=True))
        ours = self.processor.tokenizer.encode(expanded, add_special_tokens=False, verbose=False)
        if made["input_ids"][0].tolist() != ours:
            return False
        types = [self.inputs(image).token_types for image in images]
        return all(made[name].count_nonzero() == sum(np.count_nonzero(x[name]) for x in types) for name in types[0])

    def _own_tokens(self, ids: Ints) -> slice:
        return between_special_tokens(ids, self.processor.tokenizer.added_tokens_decoder)


def joined_pixels(images: Sequence[ImageInputs], names: Collection[str] | None = None) -> dict[str, Tensor]:
    """Several images' inputs, or those with these names, as one call's. Smaller ones are padded with zeros."""
    parts: dict[str, list[Tensor]] = {}
    for image in images:  # a small one may lack an input, such as its tiles
        for name, values in image.pixels.items():
            parts.setdefault(name, []).append(values)
    return {name: _joined(each) for name, each in parts.items() if names is None or name in names}


def _joined(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    sizes = [max(each) for each in zip(*(part.shape[1:] for part in parts), strict=True)]
    whole = parts[0].new_zeros(sum(map(len, parts)), *sizes)
    for part, place in zip(parts, whole.split([len(part) for part in parts]), strict=True):
        place[tuple(map(slice, part.shape))] = part
    return whole
