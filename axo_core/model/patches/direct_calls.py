"""Completes a subclass's own call of the model on a packed batch, so that it is isolated and scaled."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import nn
from transformers import PreTrainedModel

from axo_core.attention.segments import Segments
from axo_core.batch.batch import Batch, ColumnKind, current_micro_batch
from axo_core.labels import IGNORE
from axo_core.model.hooks import Args, Keywords
from axo_core.model.patches.attention_function import PackingError
from axo_core.model.structure import auxiliary_loss, base_model, model_name

_ABOUT_THE_CALL = {"position_ids", "attention_mask", "cache_position", "logits_to_keep", "num_items_in_batch"}


def watch_calls(model: nn.Module, leak: str | None = None) -> None:
    """Hook the outermost model, whose hooks run even under PEFT, and those inside it, which a subclass may call.

    With `leak`, the reason why the model cannot be packed, a call on a packed batch is an error.
    """
    for inner in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
        if leak is not None:
            vars(inner)["_axo_leak"] = leak
        if inner is not model and _complete_inner_inputs not in inner._forward_pre_hooks.values():
            inner.register_forward_pre_hook(_complete_inner_inputs, with_kwargs=True, prepend=True)
    if _complete_inputs not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_complete_inputs, with_kwargs=True, prepend=True)
        model.register_forward_hook(_scale_auxiliary_loss, with_kwargs=True, prepend=True)


def without_unread_columns(model: nn.Module, batch: Keywords) -> Keywords:
    """A model hands unknown keywords down to its attention and its loss, where a column named `source` would clash."""
    named = parameters_of(type(base_model(model)).forward)
    return {key: value for key, value in batch.items() if key in named or key not in batch["segments"].columns}


def refuse_media(model: nn.Module, batch: Batch) -> None:
    """An input such as `pixel_values` has its own place in a sample's positions and mask, which packing would lose."""
    forwards = (vars(cls)["forward"] for cls in type(base_model(model)).__mro__ if "forward" in vars(cls))
    stock = next((each for each in forwards if each.__module__.startswith("transformers.")), None)
    for name in () if stock is None else sorted(parameters_of(stock) & batch.keys() - _ABOUT_THE_CALL):
        if isinstance(batch[name], torch.Tensor | list) and batch.kind_of(name) is not ColumnKind.TOKEN:
            raise PackingError(
                f"The batch has `{name}`, which {model_name(model)} reads and which has no value for each token, so it "
                "cannot be packed. Train on padded batches, with sample_packing=False and the objective sft."
            )


@cache
def parameters_of(forward: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters) | {"token_type_ids"}


def _complete_inputs(model: nn.Module, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
    if "_axo_leak" in vars(model) and "_axo_hooks" not in vars(model):
        return _unpacked(model, args, kwargs)
    if "segments" not in kwargs:
        kwargs = _with_layout(args, kwargs)
    segments = kwargs.get("segments")
    if not isinstance(segments, Segments):
        return args, kwargs
    refuse_media(model, Batch(kwargs))
    kwargs = without_unread_columns(model, kwargs)
    if Batch(kwargs).has_targets:
        kwargs["shift_labels"] = Batch(kwargs).targets
        if segments.exchange is not None:  # a model computes no loss without labels, though it prefers shift_labels
            kwargs.setdefault("labels", kwargs["shift_labels"])
        step = current_micro_batch()
        if step and step.items is not None and segments == step.inputs.get("segments"):
            kwargs.setdefault("num_items_in_batch", step.items)
    return args, kwargs


def _complete_inner_inputs(model: nn.Module, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
    hooks = vars(model).get("_axo_hooks")
    if hooks is None:
        return _unpacked(model, args, kwargs)
    return args, kwargs if hooks.is_packing or "segments" in kwargs else _with_layout(args, kwargs)


def _unpacked(model: nn.Module, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
    step, ids = current_micro_batch(), next(iter(args), kwargs.get("input_ids"))
    batch = step.inputs if step else Batch()
    is_packed_row = batch.is_packed and getattr(ids, "shape", None) == batch.input_ids.shape
    if is_packed_row and (batch.has_groups or batch.segments.samples > len(batch.input_ids)):
        raise PackingError(
            f"compute_loss calls a {type(model).__name__} on a packed row, in which its samples would see each other: "
            f"{vars(model).get('_axo_leak')}. Give it one padded row a sample, by `sample_ids`, or set "
            "sample_packing=False."
        )
    return args, kwargs


def _with_layout(args: Args, kwargs: Keywords) -> Keywords:
    """Subclasses written for padded batches pass on only `input_ids` and a mask, and samples would see each other."""
    tokens = next((x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None)
    step = current_micro_batch()
    if tokens is None or tokens.shape[1:2] == (1,) or step is None or kwargs.get("cache") is not None:
        return kwargs
    batch, positions, mask = step.inputs, kwargs.get("position_ids"), kwargs.get("attention_mask")
    if not batch.is_packed or tokens.shape[:2] != batch.input_ids.shape:
        return kwargs
    if tokens is not batch.input_ids and positions is not batch["position_ids"]:
        masks_something = mask is not None and not _hides_nothing(mask)
        if masks_something or (positions is not None and mask is None):
            return kwargs  # it has a layout of its own
        if not (tokens.ndim == 2 and torch.equal(tokens, batch.input_ids.to(tokens.device))):
            if positions is not None:
                return kwargs
            raise PackingError(
                "compute_loss calls the model on tokens shaped as its packed batch, but without its `segments` and "
                "`position_ids`, so samples would see each other. Call model(**{**inputs, 'input_ids': your_tokens})."
            )
    layout = {name: batch[name] for name in ("segments", "position_ids", "use_cache") if kwargs.get(name) is None}
    return {**kwargs, **layout}


def _hides_nothing(mask: object) -> bool:
    """A mask of one value throughout cannot keep samples apart."""
    return isinstance(mask, torch.Tensor) and bool((mask == mask.flatten()[0]).all())


def _scale_auxiliary_loss(model: nn.Module, args: Args, kwargs: Keywords, outputs: object) -> None:
    """A model adds its whole load-balancing loss, even to a loss that is divided by the step's count."""
    items = kwargs.get("num_items_in_batch")
    if items is None or "segments" not in kwargs or not isinstance(outputs, Mapping) or outputs.get("loss") is None:
        return
    auxiliary = auxiliary_loss(model, outputs)
    if auxiliary is not None:
        share = (kwargs["shift_labels"] != IGNORE).sum() / items
        outputs["loss"] = outputs["loss"] + auxiliary * (share - 1)  # type: ignore[index]
