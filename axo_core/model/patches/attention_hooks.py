"""Switches a model to segment attention for the length of each packed call.

At all other times its config names its original attention, so padded batches, caches, `generate` and saving are not
touched. Attention layers switch for themselves too, because gradient checkpointing reruns them outside the model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel

from axo_core.attention.flash_attention import FlashAttention
from axo_core.attention.segments import VARLEN_KEYS, Segments
from axo_core.model.gradient_checkpointing import Function, bind_checkpointed_functions
from axo_core.model.hooks import Args, Keywords
from axo_core.model.patches.attention_function import NAME, PackedCall, PackingError, register
from axo_core.model.patches.mixers import Mixer
from axo_core.overrides import shadowed


class AttentionHooks:
    """The hooks on one model. They hold no weights, and are copied with the model.

    `call` is the packed call in progress, for mixers and for attention layers that keyword arguments do not reach.
    """

    def __init__(self, model: nn.Module) -> None:
        models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        if not models:
            raise PackingError("it is not a transformers model, so it has no attention function to replace")
        self.layers: dict[nn.Module, bool] = {}
        self.mixers: dict[nn.Module, Mixer] = {}
        self.call: PackedCall | None = None
        self.last_call: PackedCall | None = None
        self.trained_shape: torch.Size | None = None  # of the last call with a gradient, if it had several sequences
        self._handles: list[RemovableHandle] = []
        self._switched: list[tuple[PreTrainedConfig, str | None]] = []  # each config, with its original attention
        self._owner: nn.Module | None = None  # the module at whose end they are put back
        for module in models:
            self._hook(module, self._enter_model)

    @staticmethod
    def on(model: nn.Module) -> "AttentionHooks | None":
        marks = (vars(module).get("_axo_hooks") for module in model.modules())
        return next(filter(None, marks), None)

    @property
    def is_packing(self) -> bool:
        return self._owner is not None

    @property
    def is_unpacked(self) -> bool:
        """Whether this is inside `unpacked`, the only place where a switched config names its original attention."""
        return any(config._attn_implementation != NAME for config, _ in self._switched)

    def mark(self, model: nn.Module) -> None:
        """Let the model's layers find the call in progress, also those that have been put in since the last probe."""
        for module in model.modules():
            if hasattr(module, "config"):
                vars(module)["_axo_hooks"] = self

    def adopt(self, layers: Mapping[nn.Module, bool]) -> None:
        """Have these attention layers switch for themselves."""
        for layer in layers.keys() - self.layers.keys():
            self._hook(layer, self._enter_layer)
        self.layers.update(layers)

    def remove(self, model: nn.Module) -> None:
        self._finish()
        for handle in self._handles:
            handle.remove()
        for mixer in self.mixers.values():
            mixer.remove()
        for module in model.modules():
            vars(module).pop("_axo_hooks", None)

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """Inside a mixer, whose rows hold one sequence each, the model is its original self."""
        with ExitStack() as originals:
            for config, original in self._switched:
                originals.enter_context(shadowed(config, _attn_implementation_internal=original))
            yield

    def _hook(self, module: nn.Module, enter: Callable[..., Any]) -> None:
        self._handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
        self._handles.append(module.register_forward_hook(self._leave, always_call=True))

    def _enter_model(self, model: PreTrainedModel, args: Args, kwargs: Keywords) -> object:
        positions = kwargs.get("position_ids")
        if "segments" in kwargs or self._owner is not None or (positions is not None and positions.shape[-1] > 1):
            return self._enter_packed(model, args, kwargs)
        return None  # a decoding step, which `generate` may compile, passes without a break in its graph

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter_packed(self, model: PreTrainedModel, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
        segments, owner = kwargs.get("segments"), self._owner
        if isinstance(segments, PackedCall):
            self._switch(model, model.config, model.config.get_text_config())
        elif segments is not None or owner is None or owner is model or model not in owner.modules():
            self._finish()  # Ctrl-C skips the hook that would have done it
            if segments is None:
                segments = segments_from_positions(args, kwargs)
            elif _hides_real_tokens(kwargs):
                raise PackingError(
                    "A packed batch takes no attention_mask that is 4D or hides some of its tokens. Leave it out."
                )
            if segments is not None:
                kwargs = self._begin(model, segments, _tokens_of(args, kwargs).shape[:2], kwargs)
        return args, kwargs

    def _begin(self, model: PreTrainedModel, segments: Segments, shape: torch.Size, kwargs: Keywords) -> Keywords:
        if segments.shared is not None:
            raise PackingError(
                "Under tree_packing with sequence parallelism, a rank's tokens cannot go through the model as they "
                "are. Use self.token_logprobs or self.token_scores in compute_loss."
            )
        config = model.config.get_text_config()
        check_limits(config, segments)
        original = config._attn_implementation or ""
        flash = FlashAttention(original) if "flash" in original else None
        self.last_call = PackedCall(segments, shape, flash, frozenset(kwargs))
        register()
        self._start(self.last_call, model, [model.config, config])
        if torch.is_grad_enabled():
            self.trained_shape = shape if len(segments.blocks) > 1 else None
            keywords_suffice = not self.mixers and all(self.layers.values())
            if not keywords_suffice:
                bind_checkpointed_functions(model, self._bind_to_call)
        dropped = ("attention_mask", *(VARLEN_KEYS if self.mixers else ()))  # a mixer makes its own offsets
        kwargs = {key: value for key, value in kwargs.items() if key not in dropped}
        return {**kwargs, "segments": self.call, **({"use_cache": False} if self.mixers else {})}

    def _start(self, call: PackedCall, owner: nn.Module, configs: list[PreTrainedConfig]) -> None:
        self.call = call
        for mixer in self.mixers.values():
            mixer.install()
        self._switch(owner, *configs)

    def _bind_to_call(self, function: Function) -> Function:
        """Gradient checkpointing reruns `function` after the call has ended, and perhaps after other calls."""
        if self.call is None or self.is_unpacked:
            return function
        return partial(self._rerun, self.call, [config for config, _ in self._switched], function)

    def _rerun(
        self, call: PackedCall, configs: list[PreTrainedConfig], function: Function, /, *args: object, **kwargs: object
    ) -> object:
        if self.is_packing:  # the first run, inside the call itself
            return function(*args, **kwargs)
        self._start(call, nn.Module(), configs)
        try:
            return function(*args, **kwargs)
        finally:
            self._finish()

    def _enter_layer(self, layer: nn.Module, args: Args, kwargs: Keywords) -> None:
        if "segments" in kwargs and getattr(layer.config, "_attn_implementation", NAME) != NAME:
            self._switch(layer, cast(PreTrainedConfig, layer.config))

    def _switch(self, module: nn.Module, *configs: PreTrainedConfig) -> None:
        self._owner = module if self._owner is None else self._owner
        for config in configs:
            if config._attn_implementation != NAME:
                self._switched.append((config, config._attn_implementation))
                config._attn_implementation_internal = NAME  # the public setter would switch vision towers too

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        if self._owner is module:
            self._finish()

    def _finish(self) -> None:
        while self._switched:
            config, original = self._switched.pop()
            config._attn_implementation_internal = original
        self.call = self._owner = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "last_call": None}


def last_backends(model: nn.Module) -> list[str]:
    """Descriptions of the attention backends that the model's last packed call used."""
    hooks = AttentionHooks.on(model)
    if hooks is None or hooks.last_call is None:
        return []
    return sorted(hooks.last_call.segments.shared_blocks.backends)


def _tokens_of(args: Args, kwargs: Keywords) -> Tensor:
    names = ("input_ids", "inputs_embeds", "position_ids")
    return next(x for x in (*args[:1], *map(kwargs.get, names)) if x is not None)


def _hides_real_tokens(kwargs: Keywords) -> bool:
    mask = kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return mask is not None
    return bool(((mask == 0) & (kwargs.get("sample_ids", 0) >= 0)).any())


def segments_from_positions(args: Args, kwargs: Keywords) -> Segments | None:
    """The segments of a call whose `position_ids` restart, or None if it is an ordinary call."""
    positions, mask, cache = (kwargs.get(key) for key in ("position_ids", "attention_mask", "cache"))
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] < 2 or len(args) > 1:
        return None
    if (mask is not None and getattr(mask, "ndim", 0) != 2) or (cache is not None and cache.get_seq_length() > 0):
        return None
    positions = positions.expand(len(_tokens_of(args, kwargs)), -1)
    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask != 0
    restarts = positions[:, 1:] <= positions[:, :-1]
    if real.shape != positions.shape or not (restarts & real[:, 1:] & real[:, :-1]).any():
        return None
    resumes = real[:, 1:] & ~real[:, :-1]
    if (resumes & (positions[:, 1:] != 0)).any():
        raise PackingError("position_ids restart, as in a packed row, but attention_mask has a hole inside a sample.")
    starts = nn.functional.pad(restarts | (real[:, 1:] != real[:, :-1]), (1, 0), value=True).flatten()
    return Segments(torch.diff(starts.nonzero()[:, 0].cpu(), append=torch.tensor([len(starts)])).tolist())


def check_limits(config: PreTrainedConfig, segments: Segments) -> None:
    """Refuse a batch so long that the model would treat a sample differently than it does alone."""
    floor = place_limit(config)
    tokens = segments.tokens if segments.exchange is None else segments.bounds[-1]
    if floor and tokens >= floor:
        raise PackingError(
            f"This model scales attention by a token's place in the row from {floor:,} tokens on, and the packed batch "
            f"has {tokens:,}. Keep batch size × max_seq_length below {floor:,}, or train without packing."
        )
    limit = rope_limit(config)
    if limit is not None and (segments.samples > 1 or segments.exchange is not None):
        lengths = [block.key_count for block in Segments(segments.lengths, segments.parents).blocks]
        if max(lengths) > limit:
            raise PackingError(
                f"This model changes its rotary frequencies for a whole batch once a sample passes {limit:,} tokens, "
                f"and one has {max(lengths):,}. Set max_seq_length to at most {limit:,}, or train without packing "
                "and sequence parallelism."
            )


def place_limit(config: PreTrainedConfig) -> int | None:
    """The length of row from which a token's place in it scales its attention, as in Llama 4."""
    return getattr(config, "floor_scale", None) if getattr(config, "attn_temperature_tuning", False) else None


def rope_limit(config: PreTrainedConfig) -> int | None:
    """The length beyond which the rotary frequencies depend on the longest sequence."""
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, Mapping))]:
        if settings.get("rope_type") == "longrope":
            return int(settings.get("original_max_position_embeddings") or config.max_position_embeddings)
        if "dynamic" in str(settings.get("rope_type")):
            return int(config.max_position_embeddings)
    return None
