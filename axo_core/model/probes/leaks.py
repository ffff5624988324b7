"""Finds the modules through which one packed sample affects another.

The same sample runs twice at the same place, between other neighbours. A module leaks if the sample's inputs to it are
the same and its outputs are not. Those are then put right, so each module is judged alone, and nothing adds up from
layer to layer. With equal shapes, that needs almost no tolerance, also in bf16.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from axo_core.model.hooks import Keywords
from axo_core.model.patches.attention_function import MaskSpec
from axo_core.model.probes.tools import random_tokens, tolerance

_BEFORE, _OWN, _AFTER = 9, 7, 7
_TOKENS = _BEFORE + _OWN + _AFTER  # a prime, which few other dimensions are
_SAMPLE = slice(_BEFORE, _BEFORE + _OWN)


@dataclass
class _Frame:
    """A module's call that has begun and not yet ended."""

    module: nn.Module
    inputs: list[Tensor]
    has_mask: bool
    mixes: bool = False  # something inside it was given changed inputs


class LeakSearch:
    """One search, whose results are there after `run`.

    Attributes:
        leaks: the modules through which a neighbour affects the sample.
        per_token: the modules that have an input and an output for each token.
        stack: if the model has raised an error, the calls that were then in progress.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.stack: list[_Frame] = []
        self.leaks: list[nn.Module] = []
        self.per_token: set[nn.Module] = set()
        self._calls: Counter[nn.Module] = Counter()
        self._first: dict[tuple[nn.Module, int], tuple[list[Tensor], list[Tensor]]] = {}

    def run(self, forward: Callable[[list[dict[str, list[int]]]], object]) -> None:
        """`forward` calls the model on a bin of samples."""
        tokens = random_tokens(self.model, 2 * _TOKENS)
        for leave, others in ((self._record, tokens[:_TOKENS]), (self._compare, tokens[_TOKENS:])):
            self._calls.clear()
            with ExitStack() as hooks:
                for module in self.model.modules():
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave))
                forward([{"input_ids": ids} for ids in (others[:_BEFORE], tokens[_SAMPLE], others[-_AFTER:])])

    def _enter(self, module: nn.Module, args: tuple[object, ...], kwargs: Keywords) -> None:
        given = [*args, *kwargs.values()]
        inputs = [x.clone() for x in _sample_views(given)]
        has_mask = kwargs.get("attention_mask") is not None or any(isinstance(x, MaskSpec) for x in given)
        self.stack.append(_Frame(module, inputs, has_mask))

    def _record(self, module: nn.Module, args: object, output: object) -> None:
        self._calls[module] += 1
        inputs, outputs = self.stack.pop().inputs, [x.clone() for x in _sample_views(output)]
        self._first[module, self._calls[module]] = inputs, outputs
        if inputs and outputs:
            self.per_token.add(module)

    def _compare(self, module: nn.Module, args: object, output: object) -> None:
        self._calls[module] += 1
        frame, outputs = self.stack.pop(), list(_sample_views(output))
        inputs, expected = self._first.get((module, self._calls[module]), ([], []))
        rounds = _rounds_by_row(module)
        mixes = frame.mixes and not rounds
        shapes, first_shapes = ([x.shape for x in each] for each in (frame.inputs + outputs, inputs + expected))
        is_comparable = bool(inputs and expected) and shapes == first_shapes
        # A module that cannot be judged leaves what it has seen to the module around it.
        changed = any(map(_differs, frame.inputs, inputs)) if is_comparable else mixes
        if changed and self.stack:
            self.stack[-1].mixes = True
        if changed or not is_comparable:
            return
        allowed = tolerance(module, outputs[0].float()) if rounds else None
        if mixes or any(map(partial(_differs, allowed=allowed), outputs, expected)):
            self.leaks.append(module)
        for found, first in zip(outputs, expected, strict=True):
            if not torch.equal(found, first):
                found.copy_(first)


def _sample_views(value: object) -> Iterator[Tensor]:
    """The sample's part of each per-token tensor in `value`, as a view."""
    if isinstance(value, Tensor):
        if value.shape[:2] == (1, _TOKENS):
            yield value[0, _SAMPLE]
        elif value.ndim == 2 and len(value) == _TOKENS:
            yield value[_SAMPLE]
    elif hasattr(value, "to_tuple"):
        yield from _sample_views(value.to_tuple())
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _sample_views(each)


def _rounds_by_row(module: nn.Module) -> bool:
    """The neighbours decide the shapes of a MoE's matmuls, and the scales of some quantised layers."""
    name = type(module).__name__
    if "Linear" in name and "Attention" not in name:
        return type(module) is not nn.Linear
    parts = [name, *(type(child).__name__ for child in module.children()), *dict(module.named_children())]
    is_layer = isinstance(module, GradientCheckpointingLayer)
    return not is_layer and any("expert" in part.lower() for part in parts)


def _differs(found: Tensor, expected: Tensor, allowed: float | None = None) -> bool:
    if torch.equal(found, expected):
        return False
    if not found.is_floating_point():
        return True
    allowed = max(1e-6, torch.finfo(found.dtype).eps / 16) if allowed is None else allowed
    found, expected = (x.float().nan_to_num(0, 0, 0).reshape(len(x), -1) for x in (found, expected))
    if not expected.numel():
        return False
    # Not over the norm: a sample's first token has a few massive activations, which would hide a leak in the others.
    scale = expected.abs() + expected.abs().median(1, keepdim=True).values + 1e-30
    return bool((((found - expected) / scale).square().mean(1).sqrt() > allowed).any())
