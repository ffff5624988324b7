"""The model's own loss, label smoothing or `compute_loss_func` in place of ours, as a sum over the count."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_pt_utils import LabelSmoother
from transformers.utils.generic import ModelOutput

from axo_core.batch.batch import Batch, MicroBatch, in_micro_batch, labels_are_tokens
from axo_core.labels import IGNORE
from axo_core.loss.runner import Runner, refuse_padding
from axo_core.model.structure import auxiliary_loss, may_not_shift_labels, model_name, unwrapped
from axo_core.model.unpadding import PaddedRows, other_inputs, why_batch_stays_padded, why_rows_stay_padded

# The stock Trainer's loss and outputs, from the inputs and the count.
StockLoss = Callable[[dict[str, Any], Tensor | int], tuple[Tensor, ModelOutput]]


def needs_own_loss(runner: Runner, model: nn.Module, batch: Batch, wants_metrics: bool, wants_logits: bool) -> bool:
    """Whether the cross-entropy is left to the model. With `wants_metrics` it is ours, for its perplexity."""
    is_own = _needs_own_loss(runner, model, batch, wants_metrics, wants_logits)
    if is_own and runner.demands.padding_free and not (batch.is_packed or wants_logits):
        refuse_padding(runner.why_padded(batch) or "the model computes its own loss")
    return is_own


def _is_ours_by_default(runner: Runner, model: nn.Module, batch: Batch) -> bool:
    """The probes vouch for text alone. A loss that is written by hand may also read the mask."""
    if runner.why_plain(model) or other_inputs(model, batch):
        return False
    if not may_not_shift_labels(unwrapped(model)):
        return True
    return not (why_batch_stays_padded(unwrapped(model), batch) or why_rows_stay_padded(PaddedRows.of(batch)))


def _needs_own_loss(runner: Runner, model: nn.Module, batch: Batch, wants_metrics: bool, wants_logits: bool) -> bool:
    is_asked = batch.is_packed or runner.asks_for_fusion or wants_metrics
    prefers_ours = is_asked or (not wants_logits and _is_ours_by_default(runner, model, batch))
    if runner.demands.needs_logits or not (prefers_ours or may_not_shift_labels(unwrapped(model))):
        return True
    scorer = runner.scorer(model, batch.is_packed)
    capabilities = scorer.capabilities
    if capabilities.shifts_labels or not labels_are_tokens(batch):
        return not (prefers_ours and capabilities.plain_loss) or scorer.may_read_columns(batch)
    if not capabilities.causal and "perm_mask" not in batch:  # with that, XLNet is trained on its own objective
        raise ValueError(f"{model_name(scorer.model)} cannot learn the next token: {capabilities.causal.reason}.")
    return not capabilities.causal  # its own loss would teach it to copy its input


def smoothed_loss(model: nn.Module, micro_batch: MicroBatch, smoother: LabelSmoother) -> tuple[Tensor, ModelOutput]:
    """The stock Trainer shifts the labels only for a class name that it knows, and FSDP changes the name."""
    inputs = for_stock_trainer(micro_batch.inputs)
    targets = inputs.targets
    count = (targets != IGNORE).sum()
    divisor = micro_batch.divisor(count)
    outputs = model(**inputs.without(["labels", "shift_labels"]))
    loss = smoother({"logits": outputs["logits"][:, -targets.shape[1] :]}, targets, num_items_in_batch=divisor)
    auxiliary = auxiliary_loss(unwrapped(model), outputs)
    return loss if auxiliary is None else loss + auxiliary * (count / divisor), outputs


def own_loss(
    model: nn.Module, micro_batch: MicroBatch, stock_loss: StockLoss, takes_count: bool, is_models: bool
) -> tuple[Tensor, ModelOutput]:
    """Without `takes_count`, `stock_loss` is a mean. Without `is_models`, it comes from `compute_loss_func`."""
    inputs = for_stock_trainer(micro_batch.inputs)
    count = (inputs.targets != IGNORE).sum()
    divisor = micro_batch.divisor(count)
    with in_micro_batch(MicroBatch(Batch(inputs))):
        loss, outputs = stock_loss(inputs, divisor)
    if not takes_count:
        return torch.where(count > 0, loss * (count / divisor), 0.0), outputs
    # The model has added its whole load-balancing loss. On a packed batch, its hook has weighted that already.
    if is_models and not inputs.is_packed and isinstance(outputs, Mapping):
        auxiliary = auxiliary_loss(unwrapped(model), outputs)
        if auxiliary is not None:
            loss = loss + auxiliary * (count / divisor - 1)
    return loss, outputs


def for_stock_trainer(batch: Batch) -> Batch:
    """A batch of our collators' making without what no model reads: `sample_ids`, and columns of text."""
    if "sample_ids" not in batch:
        return batch
    unread = ["sample_ids", *(name for name, values in batch.items() if isinstance(values, list))]
    edits = {} if batch.collated_targets is None else {"shift_labels": batch.targets}
    return Batch(batch.without(unread), **edits)
