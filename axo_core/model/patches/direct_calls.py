"""Completes a subclass's own call of the model on a packed batch, so that it is isolated and scaled."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import nn

from axo_core.attention.segments import Segments
from axo_core.batch.micro_batch import current_micro_batch
from axo_core.batch.targets import has_targets, targets_of
from axo_core.labels import IGNORE
from axo_core.model.moe import auxiliary_loss
from axo_core.model.patches.attention_function import PackingError
from axo_core.model.structure import base_model


def watch_calls(model: nn.Module) -> None:
    """Hook the outermost model, whose hooks run even under PEFT."""
    if _complete_inputs not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_complete_inputs, with_kwargs=True, prepend=True)
        model.register_forward_hook(_scale_auxiliary_loss, with_kwargs=True, prepend=True)


def without_unread_columns(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """A model hands unknown keywords down to its attention and its loss, where a column named `source` would clash."""
    named = _parameters(type(base_model(model)).forward)
    return {key: value for key, value in batch.items() if key in named or key not in batch["segments"].columns}


@cache
def _parameters(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters) | {"token_type_ids"}


def _complete_inputs(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if "segments" not in kwargs:
        kwargs = _with_layout(args, kwargs)
    segments = kwargs.get("segments")
    if not isinstance(segments, Segments):
        return args, kwargs
    kwargs = without_unread_columns(model, kwargs)
    if has_targets(kwargs):
        kwargs["shift_labels"] = targets_of(kwargs)
        if segments.exchange is not None:  # a model computes no loss without labels, though it prefers shift_labels
            kwargs.setdefault("labels", kwargs["shift_labels"])
        if (step := current_micro_batch()) and step.items is not None and segments == step.inputs.get("segments"):
            kwargs.setdefault("num_items_in_batch", step.items)
    return args, kwargs


def _with_layout(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Subclasses written for padded batches pass on only `input_ids` and a mask, and samples would see each other."""
    tokens = next((x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None)
    if tokens is None or tokens.shape[1:2] == (1,) or (step := current_micro_batch()) is None:
        return kwargs
    batch = step.inputs
    if "segments" not in batch or tokens.shape[:2] != batch["input_ids"].shape or kwargs.get("cache") is not None:
        return kwargs
    if tokens is not batch["input_ids"] and kwargs.get("position_ids") is not batch["position_ids"]:
        if kwargs.get("attention_mask") is not None or kwargs.get("position_ids") is not None:
            return kwargs  # it has a layout of its own
        raise PackingError(
            "compute_loss calls the model on tokens shaped as its packed batch, but without its `segments` and "
            "`position_ids`, so samples would see each other. Call model(**{**inputs, 'input_ids': your_tokens})."
        )
    layout = {name: batch[name] for name in ("segments", "position_ids", "use_cache") if kwargs.get(name) is None}
    return {**kwargs, **layout}


def _scale_auxiliary_loss(model: nn.Module, args: Any, kwargs: dict[str, Any], outputs: Any) -> None:
    """A model adds its whole load-balancing loss, even to a loss that is divided by the step's count."""
    items = kwargs.get("num_items_in_batch")
    if items is None or "segments" not in kwargs or not isinstance(outputs, Mapping) or outputs.get("loss") is None:
        return
    if (auxiliary := auxiliary_loss(model, outputs)) is not None:
        share = (kwargs["shift_labels"] != IGNORE).sum() / items
        outputs["loss"] = outputs["loss"] + auxiliary * (share - 1)  # type: ignore[index]
