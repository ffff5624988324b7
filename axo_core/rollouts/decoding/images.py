"""Samples completions of prompts that have images.

Such a prompt has image ids in the place of its images' tokens, so it is sorted, shared and seeded by their content.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from axo_core.data.media.images import Images
from axo_core.data.media.spans import ImageSpan
from axo_core.devices import to_device
from axo_core.loss.runner import Runner
from axo_core.model.patches.images import ImageHook
from axo_core.rollouts.decoding.batches import CACHED_TOKENS, plan_batches
from axo_core.rollouts.decoding.decoders import (
    Decoder,
    LeftPaddedDecoder,
    OwnCacheDecoder,
    SharedPrefixDecoder,
    UncachedDecoder,
)
from axo_core.rollouts.decoding.generation import (
    Completion,
    TokenLoop,
    check_logprobs,
    decoding,
    ranks_in_lockstep,
    sample_batch,
)
from axo_core.rollouts.decoding.prefix_tree import Indices, Prompt
from axo_core.rollouts.decoding.token_choice import Sampling


@dataclass(frozen=True)
class ImageEngine:
    """Samples as `generate` does, with at most `room` new tokens. Images are decoded a batch at a time."""

    runner: Runner
    sampling: Sampling
    stops: tuple[int, ...]
    room: int

    def complete(
        self, prompts: Sequence[Prompt], spans: Sequence[Sequence[ImageSpan]], seeds: list[int], copies: int
    ) -> list[list[Completion]]:
        model, reader = self.runner.model, self.runner.demands.images
        assert reader is not None
        ranks, packs = ranks_in_lockstep(model, self.runner.ranks), self.runner.packs_images()
        loop = TokenLoop(self.sampling, self.stops, frozenset([self.room]), ranks)
        groups: list[list[Completion]] = [[] for _ in prompts]
        with decoding(model, max(map(len, prompts), default=0) + self.room, ranks) as for_text:
            is_cached = for_text in _WITH_IMAGES and (packs or not for_text.shares_prefixes)
            kind = _WITH_IMAGES[for_text] if is_cached else _Uncached
            batches = plan_batches(prompts, copies, self.room, kind, CACHED_TOKENS)
            for batch in loop.in_lockstep(batches, model, partial(kind, images=Images({}))):
                files = {span.key: span.file for group in batch for span in spans[group.place]}
                decoder = partial(kind, images=Images({key: reader.inputs(x.pixels()) for key, x in files.items()}))
                for index, completion in sample_batch(model, decoder, loop, batch, seeds):
                    groups[index].append(completion)
        check_logprobs(model, chain.from_iterable(groups), ranks)
        return groups


class _WithImages(Decoder):
    """Gives the images to each call that has the prompts, and moves the later tokens' positions as M-RoPE does."""

    has_cache = True

    def __init__(
        self, model: nn.Module, prompts: Sequence[Prompt], owners: Indices, steps: int, images: Images
    ) -> None:
        super().__init__(model, prompts, owners, steps)
        hook = ImageHook.on(model)
        assert hook is not None
        self.images, self.hook, self.is_filled = images, hook, False
        self.positions = [self._positions_of(np.array(prompt)) for prompt in prompts]
        offsets = [int(each.max()) + 1 - each.shape[1] for each in self.positions]
        self.offsets = to_device(np.array(offsets)[owners, None], self.device)

    def _positions_of(self, keyed: Indices) -> Tensor:
        """[axes, tokens], with one axis for a prompt or a model that has no more."""
        positions = self.hook.positions_of(self.images, *self.images.split(keyed))
        return torch.arange(len(keyed))[None] if positions is None else positions

    def _call(self, at: Tensor | slice, **inputs: Any) -> tuple[Tensor, Any]:
        if self.is_filled:
            inputs["position_ids"] = inputs["position_ids"] + self.offsets
        else:
            keyed, is_real = inputs["input_ids"], inputs["attention_mask"]
            ids, image_ids = self.images.split((keyed * is_real).flatten().cpu().numpy())
            columns = {"input_ids": ids, "image_ids": image_ids}
            inputs |= {name: to_device(x, self.device).view(keyed.shape) for name, x in columns.items()}
            inputs["images"], self.is_filled = self.images, self.has_cache
        logits, outputs = super()._call(at, **inputs)
        # A completion with this token could not be trained, since no image would stand behind it.
        token = self.hook.tower.feature_token
        logits[:, token : token + 1] = -torch.inf
        return logits, outputs


class _Shared(_WithImages, SharedPrefixDecoder):
    def keep(self, rows: Indices) -> None:
        super().keep(rows)
        self.offsets = self.offsets.index_select(0, to_device(rows, self.device))


class _OwnCache(_WithImages, OwnCacheDecoder):
    def prefill(self) -> Tensor:
        logits = self._begin(self.prompts)
        super().keep(self.owners)
        return logits.index_select(0, to_device(self.owners, self.device))

    def keep(self, rows: Indices) -> None:
        super().keep(rows)
        self.offsets = self.offsets.index_select(0, to_device(rows, self.device))

    def _run(self, token_ids: Tensor) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -token_ids.shape[1] :]
        axes, width = max(map(len, self.positions)), self.mask.shape[1]
        if axes > 1 and not self.is_filled:
            rows = [nn.functional.pad(each.expand(axes, -1), (width - each.shape[1], 0)) for each in self.positions]
            positions = to_device(torch.stack(rows, 1), self.device)
        inputs = {"input_ids": token_ids, "attention_mask": self.mask, "position_ids": positions}
        logits, outputs = self._call(slice(-1, None), **inputs, cache=self.cache, use_cache=True)
        self.cache = outputs.get("cache", self.cache)
        return logits


class _LeftPadded(_OwnCache):
    mixes_lengths = True


class _Uncached(_WithImages, UncachedDecoder):
    has_cache = False


_WITH_IMAGES: dict[type[Decoder], type[_WithImages]] = {
    SharedPrefixDecoder: _Shared,
    LeftPaddedDecoder: _LeftPadded,
    OwnCacheDecoder: _OwnCache,
}
