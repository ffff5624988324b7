"""Turns a call's `images` and `image_ids` into the model's own inputs.

Padded rows get the processor's pixel values, and the model does the rest. Samples in one row get what the model would
work out for each of them alone: features, positions on several axes, and blocks for tokens that attend both ways.
"""

import inspect
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from axo_core.attention.blocks import Block
from axo_core.attention.segments import Segments
from axo_core.batch.batch import current_micro_batch
from axo_core.batch.host import on_host
from axo_core.data.example import Ints
from axo_core.data.media.images import Images, Placement
from axo_core.data.media.processor import ImageInputs, joined_pixels
from axo_core.devices import to_device
from axo_core.model.hooks import Args, Keywords
from axo_core.model.patches.attention_function import TWO_WAY, PackingError
from axo_core.model.patches.image_features import Features, Tower
from axo_core.model.structure import model_name

NO_FEATURES = "it does not take its images' features apart from their pixels"
_NO_TOKENS = np.empty(0, np.int64)


class ImageHook:
    """A pre-hook on a model, and on those inside it that take images.

    Attributes:
        blank: an image for a call that has none, where the tower must run all the same.
        has_two_way_layers: whether any attention layer is marked to let an image's tokens see each other.
        wrong_in_one_row, wrong_when_padded: why the probe has refused that layout.
        takes_blank: false if the model cannot be given features that no token takes.
    """

    def __init__(self, model: nn.Module, blank: ImageInputs) -> None:
        self.tower, self.blank, self.name = Tower(model), blank, model_name(model)
        self.has_two_way_layers, self.takes_blank = False, True
        self.wrong_in_one_row: str | None = None
        self.wrong_when_padded: str | None = None
        models = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
        self._reads = {name for each in models for name in inspect.signature(type(each).forward).parameters}
        self._positioner: Any = next((each for each in models if hasattr(each, "get_rope_index")), None)
        for module in model.modules():
            for key in [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, ImageHook)]:
                del module._forward_pre_hooks[key]
            vars(module).pop(TWO_WAY, None)
            if module is model or (module in models and hasattr(module, "get_image_features")):
                module.register_forward_pre_hook(self, with_kwargs=True)

    @staticmethod
    def on(module: nn.Module) -> "ImageHook | None":
        return next((hook for hook in module._forward_pre_hooks.values() if isinstance(hook, ImageHook)), None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: nn.Module, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
        ids = next(iter(args), kwargs.get("input_ids"))
        kwargs = dict(kwargs) if isinstance(kwargs.get("images"), Images) else self._completed(ids, kwargs)
        if not isinstance(kwargs.get("images"), Images):
            return args, kwargs
        images, image_ids = kwargs.pop("images"), kwargs.pop("image_ids", None)
        if ids is None or image_ids is None or image_ids.shape != ids.shape:
            raise ValueError("A call with a batch's `images` needs `input_ids`, and `image_ids` of the same shape.")
        host = on_host({"input_ids": ids, "image_ids": image_ids})
        tokens, image_ids = host.input_ids.numpy().ravel(), host["image_ids"].numpy().ravel()
        call = kwargs.get("segments")
        if not image_ids.any():
            return args, kwargs | self._without_image(ids.device)
        self._check_sharded_inputs(images)
        if call is None:
            added = self._padded(images, image_ids, ids)
            if self._positioner is not None and not self.tower.joins_images and kwargs.get("position_ids") is None:
                is_real = kwargs.get("attention_mask", torch.ones_like(ids))
                added["position_ids"] = self._row_positions(images, tokens, image_ids, is_real)
            return args, kwargs | added
        segments = call if isinstance(call, Segments) else call.segments
        added = self._in_one_row(images, image_ids, ids, segments)
        if self._positioner is not None:
            added["position_ids"] = self._positions(images, tokens, image_ids, segments, kwargs["position_ids"])
        return args, kwargs | added

    def _completed(self, ids: Tensor | None, kwargs: Keywords) -> Keywords:
        """A subclass that was written for text passes on only some keys, and the images would be lost."""
        step = current_micro_batch()
        has_own = any(kwargs.get(name) is not None for name in ("mm_encoder_outputs", "cache", *self.blank.pixels))
        if step is None or not step.inputs.has_images or has_own:
            return kwargs
        batch = step.inputs
        if ids is not None and ids.shape == batch.input_ids.shape and torch.equal(ids, batch.input_ids.to(ids.device)):
            return {**kwargs, "images": batch["images"], "image_ids": batch["image_ids"]}
        if batch["image_ids"].any() if ids is None else (ids == self.tower.feature_token).any():
            raise ValueError(
                "The model is called on image tokens without their images. Pass it `input_ids` with the batch's "
                "`images`, and its `image_ids` laid out as those tokens are."
            )
        return kwargs

    def _without_image(self, device: torch.device) -> Keywords:
        """Ranks that share or train the tower all run it. One process does too, so that its optimizer steps alike."""
        needs_blank = self.tower.is_sharded or self.tower.is_trained
        return self.with_blank(device) if needs_blank and self.takes_blank else {}

    def with_blank(self, device: torch.device) -> Keywords:
        if self.tower.owner is None:
            raise PackingError(NO_FEATURES)
        return self._features([Placement(self.blank, _NO_TOKENS, _NO_TOKENS)], device)

    def _features(self, placements: list[Placement], device: torch.device) -> Keywords:
        return {"mm_encoder_outputs": {"image": Features(self.tower, placements, device)}}

    def _check_sharded_inputs(self, images: Images) -> None:
        if self.tower.is_sharded and any(x.pixels.keys() != self.blank.pixels.keys() for x in images.by_key.values()):
            raise ValueError(
                f"The tower of {self.name} has other inputs for some images than for others, so ranks that share its "
                "weights would not run it alike. Train it without FSDP or ZeRO 3."
            )

    def _padded(self, images: Images, image_ids: Ints, like: Tensor) -> Keywords:
        if self.wrong_when_padded:
            raise ValueError(f"{self.name} cannot take padded batches with images: {self.wrong_when_padded}.")
        types = self._token_types(images, image_ids, like)
        if not self.tower.joins_images:
            return self._features(images.placements(image_ids), like.device) | types
        return self.tower.on_device(joined_pixels(images.in_order(image_ids)), like.device) | types

    def _in_one_row(self, images: Images, image_ids: Ints, like: Tensor, segments: Segments) -> Keywords:
        if self.wrong_in_one_row:
            raise PackingError(
                f"{self.name} cannot take images in a packed row: {self.wrong_in_one_row}. Set sample_packing=False, "
                "or use self.token_logprobs, which then pads."
            )
        added = self._features(images.placements(image_ids), like.device)
        if not self.has_two_way_layers:
            return added | self._token_types(images, image_ids, like)
        # Without the types, the model asks for its masks for text, from which each layer has its window.
        is_two_way = typed_tokens(images.token_types(image_ids).values())
        segments.once(TWO_WAY, lambda: segments.changed(blocks=two_way_blocks(segments.blocks, is_two_way)))
        return added

    def _token_types(self, images: Images, image_ids: Ints, like: Tensor) -> Keywords:
        types = images.token_types(image_ids)
        return {name: to_device(types[name], like.device).view(like.shape) for name in types.keys() & self._reads}

    def _positions(self, images: Images, ids: Ints, image_ids: Ints, segments: Segments, plain: Tensor) -> Tensor:
        """[axes, rows, tokens], from the whole sequence of each block."""
        sequences = ((np.concatenate([np.arange(*span) for span in x.keys]), x.queries) for x in segments.blocks)
        return self._moved(images, ids, image_ids, sequences, plain)

    def _row_positions(self, images: Images, ids: Ints, image_ids: Ints, is_real: Tensor) -> Tensor:
        """[axes, rows, tokens], from each padded row alone."""
        rows, tokens = is_real.cpu().numpy().nonzero()
        flat = rows * is_real.shape[1] + tokens
        sequences = [(flat[rows == row], int((rows == row).sum())) for row in np.unique(rows)]
        return self._moved(images, ids, image_ids, sequences, (is_real.long().cumsum(1) - 1).clamp(min=0))

    def _moved(
        self, images: Images, ids: Ints, image_ids: Ints, sequences: Iterable[tuple[Ints, int]], plain: Tensor
    ) -> Tensor:
        """`plain` on each axis, but for so many last tokens of each sequence that has an image."""
        indices, values = [], []
        for sequence, last in sequences:
            positions = self.positions_of(images, ids[sequence], image_ids[sequence])
            if positions is not None:
                indices.append(sequence[-last:])
                values.append(positions[:, -last:])
        found, at = to_device(torch.cat(values, 1), plain.device), to_device(np.concatenate(indices), plain.device)
        return plain.flatten().to(found.dtype).repeat(len(found), 1).index_copy(1, at, found).view(-1, *plain.shape)

    def positions_of(self, images: Images, ids: Ints, image_ids: Ints) -> Tensor | None:
        """One sequence's by the model's own function, [axes, tokens] on the host. None if they only count up."""
        own = images.in_order(image_ids)
        if self._positioner is None or not own:
            return None
        names = inspect.signature(self._positioner.get_rope_index).parameters
        columns = {"input_ids": ids, "attention_mask": np.ones_like(ids), **images.token_types(image_ids)}
        inputs = {name: torch.from_numpy(columns[name][None]) for name in columns.keys() & names}
        positions: Tensor = self._positioner.get_rope_index(**inputs, **joined_pixels(own, names))[0]
        return positions[:, 0]


def typed_tokens(types: Iterable[Ints]) -> NDArray[np.bool_]:
    """The tokens to which the processor gives a type other than text's."""
    is_typed: NDArray[np.bool_] = np.any([values != 0 for values in types], axis=0)
    return is_typed


def two_way_blocks(blocks: list[Block], is_two_way: NDArray[np.bool_]) -> list[Block]:
    """Each run of such tokens becomes a block in which all see each other, and all that comes before."""
    parts, start = [], 0
    for block in blocks:
        own = is_two_way[start : start + block.queries]
        start += block.queries
        cuts = [0, *(np.flatnonzero(np.diff(own)) + 1).tolist(), len(own)]
        parts += [block.part(first, last)._replace(causal=not own[first]) for first, last in pairwise(cuts)]
    return parts
