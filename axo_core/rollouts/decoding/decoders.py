"""The ways to get each next token's logits from a model, fastest first. A probe chooses between them.

Each decoder makes exactly one call of the model to prefill and one a step, which keeps sharded ranks in lockstep.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from axo_core.attention.blocks import Rule
from axo_core.attention.dispatch import in_autocast_dtype
from axo_core.attention.segments import Segments
from axo_core.devices import to_device
from axo_core.model.patches.attention_function import PackedCall, PackingError, register
from axo_core.model.patches.attention_hooks import AttentionHooks
from axo_core.model.structure import base_model, device_of, text_config
from axo_core.rollouts.decoding.prefix_cache import PrefixCache
from axo_core.rollouts.decoding.prefix_tree import Indices, PrefixTree, Prompt

_LAST = slice(-1, None)


class Decoder(ABC):
    """Decodes one batch. Logits are [rows, vocabulary], with a row for each sequence that is still kept.

    Args:
        prompts: sorted. Unless the class `mixes_lengths`, they are of one length.
        owners: for each sequence, the index of its prompt. It never falls.
        steps: the most calls of `step` that will follow.
    """

    mixes_lengths: ClassVar[bool] = False
    shares_prefixes: ClassVar[bool] = False

    def __init__(self, model: nn.Module, prompts: Sequence[Prompt], owners: Indices, steps: int) -> None:
        self.model, self.device = model, device_of(model)
        self.prompts, self.owners, self.steps = prompts, owners, steps

    @abstractmethod
    def prefill(self) -> Tensor:
        """The logits after each sequence's prompt."""

    @abstractmethod
    def step(self, tokens: Tensor) -> Tensor:
        """The logits after these further `tokens` [rows]."""

    @abstractmethod
    def keep(self, rows: Indices) -> None:
        """Go on with only these rows, which are in rising order."""

    def _call(self, at: Tensor | slice, **inputs: object) -> tuple[Tensor, Any]:
        """The logits at these indices of each row, and the model's output. The head computes no others."""
        selected: list[bool] = []

        def select(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            if not args or args[0].ndim != 3:
                return args
            selected.append(True)
            index = at.to(args[0].device) if isinstance(at, Tensor) else at
            return (args[0][:, index], *args[1:])

        head = base_model(self.model).get_output_embeddings() or nn.Identity()
        with head.register_forward_pre_hook(select):
            outputs = self.model(**inputs, return_dict=True)
        logits = outputs["logits"].to(self.device)
        return (logits if selected else logits[:, at]).flatten(0, 1), outputs


@contextmanager
def attention_hooked(model: nn.Module) -> Iterator[None]:
    """Let a call of the model bring its own attention. A model that trains on packed batches already does."""
    register()
    hooks = None if AttentionHooks.on(model) else AttentionHooks(model)
    try:
        yield
    finally:
        if hooks is not None:
            hooks.remove(model)


class SharedPrefixDecoder(Decoder):
    """The model's layers around our attention, which holds each distinct prefix once. It needs `attention_hooked`."""

    mixes_lengths = shares_prefixes = True

    def prefill(self) -> Tensor:
        tree = PrefixTree(self.prompts)
        self.cache = PrefixCache(tree, self.owners, self.steps, self.device)
        token_ids, positions = (to_device([row], self.device) for row in (tree.token_ids, tree.positions))
        call = _Prefill(tree.segments, token_ids.shape, self.cache)
        logits = self._run(call, token_ids, positions, to_device(tree.last_tokens, self.device))
        if not self.cache.layers:
            raise PackingError("its attention does not go through transformers' registry")
        return logits.index_select(0, to_device(self.owners, self.device))

    def step(self, tokens: Tensor) -> Tensor:
        self.cache.begin_step()
        token_ids = tokens[:, None]
        call = _Step(Segments([len(tokens)]), token_ids.shape, self.cache)
        return self._run(call, token_ids, self.cache.positions, _LAST)

    def keep(self, rows: Indices) -> None:
        self.cache.keep(rows)

    def _run(self, call: PackedCall, token_ids: Tensor, positions: Tensor, at: Tensor | slice) -> Tensor:
        # Given no mask, transformers looks for packed samples in the positions, with a host sync.
        inputs = {"input_ids": token_ids, "position_ids": positions, "attention_mask": torch.ones_like(token_ids)}
        return self._call(at, **inputs, segments=call, use_cache=False)[0]


class _CachedCall(PackedCall):
    def __init__(self, segments: Segments, shape: torch.Size, cache: PrefixCache) -> None:
        super().__init__(segments, shape, None, frozenset())
        self.cache = cache
        self.finished_layers = 0


class _Prefill(_CachedCall):
    """A packed call that leaves each layer's keys and values in the cache."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule, sinks: Tensor | None) -> Tensor:
        query, key, value = in_autocast_dtype(query, key, value)
        self.cache.add_layer(key, value)
        return super().attend(query, key, value, rule, sinks)


class _Step(_CachedCall):
    """A call with one token a row, which attends to the cache."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule, sinks: Tensor | None) -> Tensor:
        query, key, value = in_autocast_dtype(query, key, value)
        self.finished_layers += 1
        return self.cache.attend(self.finished_layers - 1, query, key, value, rule, sinks)


class OwnCacheDecoder(Decoder):
    """The model's own cache. Each prompt is prefilled once, and its state is copied to its sequences."""

    mask: Tensor

    def prefill(self) -> Tensor:
        logits = self._begin(self.prompts)
        self.keep(self.owners)
        return logits.index_select(0, to_device(self.owners, self.device))

    def step(self, tokens: Tensor) -> Tensor:
        self.mask = nn.functional.pad(self.mask, (0, 1), value=1)
        return self._run(tokens[:, None])

    def keep(self, rows: Indices) -> None:
        index = to_device(rows, self.device)
        self.mask = self.mask.index_select(0, index)
        self.cache.reorder_cache(index)

    def _begin(self, prompts: Sequence[Prompt]) -> Tensor:
        lengths = np.array([len(prompt) for prompt in prompts])
        width = lengths.max()
        token_ids = to_device([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], self.device)
        is_real = np.arange(width) >= width - lengths[:, None]
        self.mask = to_device(is_real.astype(np.int64), self.device)
        base: Any = base_model(self.model)
        takes_cache = base._supports_default_dynamic_cache()
        self.cache: Any = DynamicCache(config=text_config(self.model)) if takes_cache else None
        return self._run(token_ids)

    def _run(self, token_ids: Tensor) -> Tensor:
        padding = {}
        if self.mixes_lengths:
            positions = (self.mask.cumsum(1) - 1).clamp(min=0)
            padding = {"attention_mask": self.mask, "position_ids": positions[:, -token_ids.shape[1] :]}
        logits, outputs = self._call(_LAST, input_ids=token_ids, **padding, cache=self.cache, use_cache=True)
        self.cache = outputs.get("cache", self.cache)
        return logits


class LeftPaddedDecoder(OwnCacheDecoder):
    """The model's own cache, for a model that left padding does not affect."""

    mixes_lengths = True


class FixedBatchDecoder(OwnCacheDecoder):
    """The model's own cache, where its rows cannot be copied or dropped. Every sequence runs from start to end."""

    def prefill(self) -> Tensor:
        self.kept = torch.arange(len(self.owners), device=self.device)
        return self._begin([self.prompts[owner] for owner in self.owners])

    def step(self, tokens: Tensor) -> Tensor:
        all_tokens = tokens.new_zeros(len(self.owners)).index_copy_(0, self.kept, tokens)
        return super().step(all_tokens).index_select(0, self.kept)

    def keep(self, rows: Indices) -> None:
        self.kept = self.kept.index_select(0, to_device(rows, self.device))


class UncachedDecoder(Decoder):
    """A full forward pass for each token."""

    def prefill(self) -> Tensor:
        self.token_ids = to_device(self.prompts, self.device)
        logits = self._run()
        self.keep(self.owners)
        return logits.index_select(0, to_device(self.owners, self.device))

    def step(self, tokens: Tensor) -> Tensor:
        self.token_ids = torch.cat([self.token_ids, tokens[:, None]], 1)
        return self._run()

    def keep(self, rows: Indices) -> None:
        self.token_ids = self.token_ids.index_select(0, to_device(rows, self.device))

    def _run(self) -> Tensor:
        mask = torch.ones_like(self.token_ids)
        return self._call(_LAST, input_ids=self.token_ids, attention_mask=mask, use_cache=False)[0]
