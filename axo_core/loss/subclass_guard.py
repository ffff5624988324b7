"""Watches a subclass's `compute_loss`: makes it exact where that is certain, and says what to write elsewhere."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from axo_core.batch.batch import Batch, MicroBatch, current_micro_batch, in_micro_batch
from axo_core.labels import IGNORE
from axo_core.loss.runner import refuse_padding
from axo_core.model.patches.direct_calls import watch_calls
from axo_core.model.patches.images import ImageHook
from axo_core.model.probes.isolation import install_segment_attention
from axo_core.model.structure import is_causal, unwrapped

_UNREAD_COUNT = (
    "compute_loss does not read num_items_in_batch, so each micro-batch and rank adds its whole loss to the step, and "
    "the gradient is too large by their number. Return `losses.sum() / num_items_in_batch`. For a mean of means, as in "
    "the stock Trainer, set `loss_is_scaled_for_ga = False` on the class. trainer.check_exactness() shows the error."
)


def guarded_loss(
    compute_loss: Callable[[Tensor | int | None], Tensor], model: nn.Module, step: MicroBatch, watches_count: bool
) -> Tensor:
    """Call a subclass's `compute_loss` with the step's count, and warn if that is watched and never read."""
    watch = CountWatch(model, step.items) if watches_count and isinstance(step.items, Tensor) else None
    count = step.items if watch is None else watch.count
    means: list[tuple[object, Tensor]] = []

    def note_mean(model: nn.Module, args: object, kwargs: dict[str, object], outputs: Any) -> None:
        """On a padded batch, a model that is not given the count returns its mean over these targets."""
        given = Batch(kwargs)
        if given.get("num_items_in_batch") is None and given.has_targets:
            mean = outputs.get("loss") if isinstance(outputs, Mapping) else outputs[0]
            means.append((mean, (given.targets != IGNORE).sum()))

    guard = OtherModels(model) if step.inputs.is_packed else model.register_forward_hook(note_mean, with_kwargs=True)
    of_images = register_module_forward_pre_hook(_refuse_blind_model) if step.inputs.has_images else nullcontext()
    with in_micro_batch(step._replace(items=count)), watch or nullcontext(), guard, of_images:
        loss = compute_loss(count)
    targets = next((targets for mean, targets in means if mean is loss), None)
    if targets is not None and step.items is not None:
        return torch.where(targets > 0, loss * targets, 0.0) / step.items
    if watch is not None and not watch.is_used_by(loss):
        warnings.warn(_UNREAD_COUNT, stacklevel=2)
    return loss


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_blind_model(module: nn.Module, args: object) -> None:
    """A model that the trainer does not know would take `images` for a keyword to pass on, and see none."""
    is_blind = isinstance(module, PreTrainedModel) and hasattr(module, "get_image_features") and is_causal(module)
    if is_blind and current_micro_batch() is not None and ImageHook.on(module) is None:
        raise ValueError(
            f"compute_loss calls a {type(module).__name__} that cannot read a batch's images. Score it with "
            "self.token_logprobs or self.token_scores."
        )


def refusing_padded_calls(model: nn.Module) -> AbstractContextManager[object]:
    """For `padding_free=True`: a subclass's own call of the model gets the padded rows that it passes."""

    def refuse(model: nn.Module, args: object, kwargs: dict[str, object]) -> None:
        if torch.is_grad_enabled() and "segments" not in kwargs:
            refuse_padding(
                "compute_loss needs the logits of padded rows, which self.token_logprobs and self.token_scores do not"
            )

    return model.register_forward_pre_hook(refuse, with_kwargs=True)


class WatchedCount(Tensor):
    """`num_items_in_batch`, which notes whether anything is computed from it."""

    was_read = False

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        def plain(count: WatchedCount) -> Tensor:
            count.was_read = True
            return count.as_subclass(Tensor)

        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(WatchedCount, plain, (args, kwargs or {}))
        return function(*args, **kwargs)


class CountWatch(ExitStack):
    """Whether a loss depends on the count. The model's own loss reads it, which matters only if that loss is used."""

    def __init__(self, model: nn.Module, count: Tensor) -> None:
        super().__init__()
        self.count, self._own_losses, self._was_read = count.as_subclass(WatchedCount), set[object](), False
        self.enter_context(model.register_forward_pre_hook(self._before))
        self.enter_context(model.register_forward_hook(self._after))

    def _before(self, *_: object) -> None:
        self._was_read = self.count.was_read

    def _after(self, model: nn.Module, args: object, outputs: object) -> None:
        if self.count.was_read and isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
            self._own_losses.add(outputs["loss"].grad_fn)
            self.count.was_read = self._was_read

    def is_used_by(self, loss: Tensor) -> bool:
        seen, waiting = {loss.grad_fn}, [loss.grad_fn]
        while waiting and not self.count.was_read and not seen & self._own_losses:
            found = {node for node, _ in getattr(waiting.pop(), "next_functions", ())} - seen - {None}
            seen |= found
            waiting += found
        return self.count.was_read or bool(seen & self._own_losses)


class OtherModels(ExitStack):
    """Lets any transformers model that is called on a packed batch, such as a teacher, keep its samples apart.

    Only a hook on all modules can find it. That hook is off while the trained model runs.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._own, self._handle = (model, unwrapped(model)), register_module_forward_pre_hook(self._look)
        self.enter_context(model.register_forward_hook(self._resume))
        self.enter_context(self._own[1].register_forward_hook(self._resume))
        self.callback(lambda: self._handle.remove())

    def _resume(self, *_: object) -> None:
        self._handle.remove()
        self._handle = register_module_forward_pre_hook(self._look)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look(self, module: nn.Module, args: object) -> None:
        if module in self._own:
            self._handle.remove()
        elif isinstance(module, PreTrainedModel) and current_micro_batch() is not None:
            if vars(module).keys() & {"_axo_hooks", "_axo_leak"}:
                return
            reason: str | None = "it is not a causal language model"
            with suppress(TypeError, AttributeError, KeyError):  # it needs other inputs than the probes have
                reason = install_segment_attention(module).leak if _is_decoder(module) else reason
            if reason is not None:
                watch_calls(module, leak=reason)
            if sum(isinstance(each, PreTrainedModel) for each in module.modules()) == 1:
                _call_again(module)


def _call_again(model: nn.Module) -> None:
    """torch has listed this call's pre-hooks already, and there is no inner model to complete it."""

    def again(model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], _: object) -> object:
        handle.remove()
        return model(*args, **kwargs)

    handle = model.register_forward_hook(again, with_kwargs=True)


def _is_decoder(model: nn.Module) -> bool:
    return is_causal(model) or any(getattr(each, "is_causal", False) is True for each in model.modules())
