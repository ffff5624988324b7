"""Chooses the fastest decoder whose logits are those of a full forward pass, on the user's own model."""

import warnings

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import ALL_COMPRESSED_CACHES

from axo_core.devices import to_device
from axo_core.model.patches.attention_hooks import place_limit, rope_limit
from axo_core.model.probes.isolation import has_recurrent_layers
from axo_core.model.probes.tools import random_tokens, relative_error, tolerance
from axo_core.model.structure import device_of, model_name, routes_across_tokens, text_config
from axo_core.model.watch import ProbedState, settings_of
from axo_core.parallel.ranks import Ranks
from axo_core.rollouts.decoding.batches import MOST_PREFILL_TOKENS
from axo_core.rollouts.decoding.decoders import (
    Decoder,
    FixedBatchDecoder,
    LeftPaddedDecoder,
    OwnCacheDecoder,
    SharedPrefixDecoder,
    UncachedDecoder,
)
from axo_core.rollouts.decoding.prefix_tree import Prompt
from axo_core.rollouts.decoding.projections import direct_projections

_FASTEST_FIRST = (SharedPrefixDecoder, LeftPaddedDecoder, OwnCacheDecoder, FixedBatchDecoder, UncachedDecoder)
_STEPS = 4


class _Verdicts:
    """Why each decoder that has been tried on a model is wrong for it, or None if it is right."""

    def __init__(self) -> None:
        self.faults: dict[type[Decoder], str | None] = {}
        self.probed: ProbedState | None = None
        self.arithmetic: object = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Verdicts, ()  # a copy of the model has other modules


def choose_decoder(model: nn.Module, longest: int, ranks: Ranks) -> type[Decoder]:
    """The decoder for sequences of up to `longest` tokens. All `ranks` ask together, and get the same answer."""
    if routes_across_tokens(model):
        raise ValueError(f"{model_name(model)} cannot generate: its router mixes the tokens of a batch.")
    verdicts: _Verdicts = vars(model).setdefault("_axo_decoders", _Verdicts())
    weight = next(model.parameters())
    arithmetic = weight.dtype, weight.device, torch.is_autocast_enabled(device_of(model).type)
    has_changed = verdicts.probed is None or verdicts.arithmetic != arithmetic or bool(verdicts.probed.change())
    if ranks.any(has_changed):
        verdicts.faults.clear()

    fault = None
    for kind in _FASTEST_FIRST:
        obstacle = _obstacle(model, kind, longest)
        if ranks.any(obstacle is not None):
            fault = obstacle or "another rank's sequences are too long for that"
            continue
        if kind not in verdicts.faults:
            before = settings_of(list(model.modules()))
            found = _fault(model, kind, ranks)
            verdicts.faults[kind] = (found or "it fails on another rank") if ranks.any(found is not None) else None
            verdicts.probed, verdicts.arithmetic = ProbedState(model, before), arithmetic
        if verdicts.faults[kind] is None:
            if kind is UncachedDecoder:
                warnings.warn(f"{model_name(model)} generates without a cache, which is slow: {fault}.", stacklevel=3)
            return kind
        fault = verdicts.faults[kind]
    raise ValueError(f"{model_name(model)} cannot generate, even without a cache: {fault}.")


def require_numbers(model: nn.Module, are_numbers: bool, ranks: Ranks) -> None:
    """Raise on all ranks if the logits were NaN on any."""
    if ranks.any(not are_numbers):
        raise ValueError(
            f"{model_name(model)} gives logits that are NaN or infinite, so it cannot generate. Its weights may have "
            "diverged, or float16 may have overflowed: go back to an earlier checkpoint, or use bfloat16."
        )


def _obstacle(model: nn.Module, kind: type[Decoder], longest: int) -> str | None:
    """What rules a decoder out, and would not show on the probe's few tokens."""
    if kind is UncachedDecoder:
        return None
    config = text_config(model)
    if any(getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values()):
        return "activated LoRA looks for its invocation tokens in the whole sequence"
    limit = rope_limit(config)
    if limit is not None and longest > limit:
        return f"it changes the rotary frequencies of all tokens once a sequence passes {limit:,}"
    limit = place_limit(config)
    widest_row = max(longest, MOST_PREFILL_TOKENS) if kind.shares_prefixes else longest
    if limit is not None and kind.mixes_lengths and widest_row >= limit:
        return "it scales attention by a token's place in the row"
    if kind.shares_prefixes and _keeps_other_state(model):
        return "it has layers with a state other than keys and values"
    return None


def _keeps_other_state(model: nn.Module) -> bool:
    """A weak mixer may hide in the probe's tolerance, and sparse attention drops no key of a short sequence."""
    is_sparse = not ALL_COMPRESSED_CACHES.isdisjoint(getattr(text_config(model), "layer_types", None) or ())
    text_modules = getattr(model, "get_decoder", lambda: model)().modules()  # a tower for sound has convolutions too
    convolves = any(isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1 for module in text_modules)
    return is_sparse or convolves or has_recurrent_layers(model)


def _fault(model: nn.Module, kind: type[Decoder], ranks: Ranks) -> str | None:
    """Decode given tokens after prompts that share prefixes, while one sequence leaves the batch."""
    shared, *rests = (tuple(random_tokens(model, count)) for count in (5, 6, 7, 11))
    if kind.mixes_lengths:
        prompts = sorted([shared + rests[0], shared + rests[1][:3], rests[2][:2]])
    else:
        prompts = sorted([shared + rests[0], shared + rests[1][:6], rests[2]])
    owners = np.array([0, 0, 1, 2])
    continuations = np.reshape(random_tokens(model, len(owners) * _STEPS), (len(owners), _STEPS))
    kept = np.array([1, 2, 3])
    expected = [_full_pass(model, prompts[owners[row]], continuations[row].tolist()) for row in kept]
    require_numbers(model, not any(logits.isnan().any() for logits in expected), ranks)

    try:
        with direct_projections(model):
            decoder = kind(model, prompts, owners, _STEPS)
            tokens, rows = to_device(continuations, decoder.device), to_device(kept, decoder.device)
            steps = [decoder.prefill()[rows], decoder.step(tokens[:, 0])[rows]]
            decoder.keep(kept)
            steps += [decoder.step(tokens[rows, step]) for step in range(1, _STEPS)]
        found = torch.stack(steps, 1)
        error = max(relative_error(*pair) for pair in zip(found, expected, strict=True))
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # any of a model's own code may object to a layout
        return f"{type(failure).__name__}: {failure}"
    return None if error <= tolerance(model, expected[0]) else "its logits differ from those of a full forward pass"


def _full_pass(model: nn.Module, prompt: Prompt, continuation: list[int]) -> Tensor:
    """The logits after the prompt and after each further token, [tokens + 1, vocabulary]."""
    token_ids = to_device([[*prompt, *continuation]], device_of(model))
    outputs = model(input_ids=token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False, return_dict=True)
    logits: Tensor = outputs["logits"][0, -len(continuation) - 1 :]
    return logits.to(token_ids.device)
