"""Encodes each distinct image of a row once, and gives the model one feature for each image token that the row has."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from axo_core.data.media.images import Placement
from axo_core.data.media.processor import ImageInputs, joined_pixels
from axo_core.devices import to_device
from axo_core.model.patches.direct_calls import parameters_of
from axo_core.model.patches.frozen_on_cpu import FrozenOnCpu
from axo_core.model.structure import base_model, is_sharded

# Of pixels in one call of the tower: about four images of 512 × 512. Some towers attend over all of a call at once.
_VALUES_A_CALL = 2**22
# One such image fills a CPU's matmuls. The activations of more are so large that glibc maps each of them anew.
_VALUES_A_CPU_CALL = 2**20
Rows = Tensor | Sequence[Tensor]  # features, whole or an image at a time


class _Encoded(NamedTuple):
    """What the language model reads of one call of the tower, under the tower's own names."""

    pooler_output: Rows
    deepstack_features: Sequence[Any]  # for each later layer: rows, or the layer's number and rows
    visual_indicator_features: Tensor | None  # of the tokens around an image, and the same for any


class Tower:
    """The part of a model that turns pixels into features, as `generate` finds it.

    Attributes:
        joins_images: false once the probe has found that the model takes several images otherwise than stacked.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = base = base_model(model)
        models = [each for each in base.modules() if isinstance(each, PreTrainedModel)]
        takers = (each for each in reversed(models) if "mm_encoder_outputs" in parameters_of(type(each).forward))
        self.owner: Any = next((each for each in takers if hasattr(each, "get_image_features")), None)
        ends = (base.get_decoder(), base.get_input_embeddings(), base.get_output_embeddings())
        text = {module for end in ends if end is not None and end is not base for module in end.modules()}
        self._modules = {module for module in base.modules() if module._parameters and module not in text}
        self.is_sharded, self.joins_images = is_sharded(model), True

    @property
    def feature_token(self) -> int:
        """The token whose place a feature takes."""
        return int(self.model.config.image_token_id)

    @property
    def has_trained_weights(self) -> bool:
        """The projector's are among them."""
        return any(weight.requires_grad for module in self._modules for weight in module.parameters(recurse=False))

    @property
    def is_trained(self) -> bool:
        """Whether the call in progress needs a gradient for any of it."""
        return torch.is_grad_enabled() and self.has_trained_weights

    def on_device(self, pixels: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        dtype = next(self.model.get_input_embeddings().parameters()).dtype
        moved = {name: to_device(values, device) for name, values in pixels.items()}
        return {name: values.to(dtype) if values.is_floating_point() else values for name, values in moved.items()}

    def encode(self, images: Sequence[ImageInputs], device: torch.device) -> list[_Encoded]:
        names, is_trained = inspect.signature(self.owner.get_image_features).parameters, self.is_trained
        is_plain = device.type == "cpu" and not (is_trained or torch.is_autocast_enabled("cpu"))
        found = []
        with (
            torch.set_grad_enabled(is_trained),
            FrozenOnCpu() if is_plain else nullcontext(),
            self.model.get_input_embeddings().register_forward_pre_hook(self._include),
        ):
            for call in self._calls(images, device):
                inputs = self.on_device(joined_pixels(call, names), device)
                outputs = self.owner.get_image_features(**inputs, return_dict=True)
                found.append(_Encoded._make(getattr(outputs, name, None) for name in _Encoded._fields))
        return found

    def _include(self, embeddings: nn.Module, args: object) -> None:
        """A tower that makes tokens of an image looks them up in the text's embeddings. The probe's call shows that."""
        self._modules.update(embeddings.modules())

    def _calls(self, images: Sequence[ImageInputs], device: torch.device) -> list[list[ImageInputs]]:
        if self.is_sharded:  # ranks that share weights make equally many calls
            return [list(images)]
        calls: list[list[ImageInputs]] = []
        room = 0
        for image in images:
            values = sum(each.numel() for each in image.pixels.values())
            if values > room or not self.joins_images:
                calls.append([])
                room = _VALUES_A_CPU_CALL if device.type == "cpu" else _VALUES_A_CALL
            calls[-1].append(image)
            room -= values
        return calls


class Features:
    """Stands in for the tower's output, and runs the tower when the model first reads it.

    That is inside the model's forward pass, where autocast, DDP, FSDP and ZeRO see it. An image that is placed on no
    token is encoded too, and gives the tower a gradient of 0.
    """

    router_logits = None  # a model only passes these on

    def __init__(self, tower: Tower, placements: Sequence[Placement], device: torch.device) -> None:
        self._tower, self._placements, self._device = tower, placements, device

    @property
    def pooler_output(self) -> Rows:
        return self._for_tokens([call.pooler_output for call in self._outputs])

    @property
    def deepstack_features(self) -> list[Rows | tuple[int, Rows]]:
        layers = zip(*(call.deepstack_features or () for call in self._outputs), strict=True)
        return [self._for_layer(calls) for calls in layers]

    @property
    def visual_indicator_features(self) -> Tensor | None:
        return self._outputs[0].visual_indicator_features

    def to_tuple(self) -> tuple[()]:
        """A model's output holds this object, and asks for that whenever it is indexed."""
        return ()

    @cached_property
    def _outputs(self) -> list[_Encoded]:
        return self._tower.encode([placement.image for placement in self._placements], self._device)

    @cached_property
    def _indices(self) -> tuple[Tensor, int]:
        """For each of the row's image tokens, which feature it takes; and the features of all images."""
        tokens, features, count = [], [], 0
        for placement in self._placements:
            takes_feature = placement.image.ids == self._tower.feature_token
            chosen = takes_feature[placement.offsets]
            tokens.append(placement.tokens[chosen])
            features.append(count + takes_feature.cumsum()[placement.offsets[chosen]] - 1)
            count += int(takes_feature.sum())
        return to_device(np.concatenate(features)[np.concatenate(tokens).argsort()], self._device), count

    def _for_layer(self, calls: Sequence[Any]) -> Rows | tuple[int, Rows]:
        if isinstance(calls[0][0], int):
            return calls[0][0], self._for_tokens([rows for _, rows in calls])
        return self._for_tokens(calls)

    def _for_tokens(self, calls: Sequence[Rows]) -> Rows:
        """In the form that the tower has, but as if the row had one image."""
        parts = [part for call in calls for part in ([call] if isinstance(call, Tensor) else call)]
        features, (indices, count) = torch.cat([part.flatten(0, -2) for part in parts]), self._indices
        if len(features) != count:
            raise ValueError(f"its tower gives {len(features):,} features for images that have {count:,} tokens")
        picked = nn.functional.embedding(indices.to(features.device), features)  # whose gradient is deterministic
        picked = picked.view(*[1] * (parts[0].ndim - 2), *picked.shape)
        return picked if isinstance(calls[0], Tensor) else [picked]
