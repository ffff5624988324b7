"""Switches a model to segment attention for the length of each packed call.

At all other times its config names its original attention, so padded batches, caches, `generate` and saving are not
touched. Attention layers switch for themselves too, because gradient checkpointing reruns them outside the model.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from axo_core.attention.segments import Segments
from axo_core.attention.varlen import TORCH_KERNEL, flash_kernel
from axo_core.model.patches.attention_function import NAME, PackedCall, PackingError, register


class AttentionHooks:
    """The hooks on one model. They hold no weights, and are copied with the model."""

    def __init__(self, model: nn.Module) -> None:
        self.models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        if not self.models:
            raise PackingError("it is not a transformers model, so it has no attention function to replace")
        self.layers: list[nn.Module] = []
        self.last_call: PackedCall | None = None
        self._handles: list[Any] = []
        self._active: list[tuple[nn.Module, Any, str]] = []  # (the module that switched, its config, the original)
        for module in self.models:
            self._hook(module, self._enter_model)

    def adopt(self, layers: list[nn.Module]) -> None:
        """Have these attention layers switch for themselves."""
        for layer in layers:
            if layer not in self.layers:
                self.layers.append(layer)
                self._hook(layer, self._enter_layer)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _hook(self, module: nn.Module, enter: Any) -> None:
        self._handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
        self._handles.append(module.register_forward_hook(self._leave, always_call=True))

    def _enter_model(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        positions = kwargs.get("position_ids")
        if "segments" in kwargs or self._active or (positions is not None and positions.shape[-1] > 1):
            return self._enter_packed(model, args, kwargs)
        return None  # a decoding step, which `generate` may compile, passes without a break in its graph

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter_packed(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        segments = kwargs.get("segments")
        if not isinstance(segments, PackedCall):
            self._restore(lambda _: True)  # Ctrl-C skips the hooks that would have done it
            if segments is None:
                segments = _segments_from_positions(args, kwargs)
            elif _hides_real_tokens(kwargs):
                raise PackingError("A packed batch takes no attention_mask that hides some of its tokens.")
            if segments is None:
                return args, kwargs
            config: Any = model.config
            text_config = config.get_text_config()
            _check_limits(text_config, segments)
            original = text_config._attn_implementation or ""
            kernel = flash_kernel(original) if "flash" in original else TORCH_KERNEL
            self.last_call = PackedCall(segments, kernel, frozenset(kwargs))
            kwargs = {**kwargs, "segments": self.last_call}
            kwargs.pop("attention_mask", None)
            register()
        self._switch(model)
        return args, kwargs

    def _enter_layer(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if "segments" in kwargs and getattr(layer.config, "_attn_implementation", NAME) != NAME:
            self._switch(layer)

    def _switch(self, module: nn.Module) -> None:
        config: Any = module.config
        if config._attn_implementation != NAME:
            self._active.append((module, config, config._attn_implementation))
            config._attn_implementation_internal = NAME  # the public setter would switch vision towers too

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._active and self._active[-1][0] is module:
            self._restore(lambda owner: owner is module)

    def _restore(self, chosen: Any) -> None:
        while self._active and chosen(self._active[-1][0]):
            _, config, original = self._active.pop()
            config._attn_implementation_internal = original

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "last_call": None}


def _hides_real_tokens(kwargs: dict[str, Any]) -> bool:
    mask = kwargs.get("attention_mask")
    if mask is None:
        return False
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return True
    return bool(((mask == 0) & (kwargs.get("sample_ids", 0) >= 0)).any())


def _segments_from_positions(args: Any, kwargs: dict[str, Any]) -> Segments | None:
    """The segments of a call whose `position_ids` restart, or None if it is an ordinary call."""
    positions, mask, cache = (kwargs.get(key) for key in ("position_ids", "attention_mask", "cache"))
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] < 2 or len(args) > 1:
        return None
    if (mask is not None and getattr(mask, "ndim", 0) != 2) or (cache is not None and cache.get_seq_length() > 0):
        return None
    tokens = next(x for x in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"), positions) if x is not None)
    positions = positions.expand(len(tokens), -1)
    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask != 0
    restarts = positions[:, 1:] <= positions[:, :-1]
    if real.shape != positions.shape or not (restarts & real[:, 1:] & real[:, :-1]).any():
        return None
    resumes = real[:, 1:] & ~real[:, :-1]
    if (resumes & (positions[:, 1:] != 0)).any():
        raise PackingError("position_ids restart, as in a packed row, but attention_mask has a hole inside a sample.")
    starts = nn.functional.pad(restarts | (real[:, 1:] != real[:, :-1]), (1, 0), value=True).flatten()
    return Segments(torch.diff(starts.nonzero()[:, 0].cpu(), append=torch.tensor([len(starts)])).tolist())


def _check_limits(config: Any, segments: Segments) -> None:
    """Refuse a batch so long that the model would treat a sample differently than it does alone."""
    floor = getattr(config, "floor_scale", None) if getattr(config, "attn_temperature_tuning", False) else None
    if floor and segments.bounds[-1] >= floor:
        raise PackingError(
            f"This model scales attention by a token's place in the row from {floor:,} tokens on, and the packed batch "
            f"has {segments.bounds[-1]:,}. Keep batch size × max_seq_length below {floor:,}, or train without packing."
        )
    limit = _rope_limit(config)
    if limit is not None and (segments.samples > 1 or segments.exchange is not None):
        lengths = [block.key_count for block in Segments(segments.lengths, segments.parents).blocks]
        if max(lengths) > limit:
            raise PackingError(
                f"This model changes its rotary frequencies for a whole batch once a sample passes {limit:,} tokens, "
                f"and one has {max(lengths):,}. Set max_seq_length to at most {limit:,}, or train without packing "
                "and sequence parallelism."
            )


def _rope_limit(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, Mapping))]:
        if settings.get("rope_type") == "longrope":
            return int(settings.get("original_max_position_embeddings") or config.max_position_embeddings)
        if "dynamic" in str(settings.get("rope_type")):
            return int(config.max_position_embeddings)
    return None
