"""ORPO on stacked, padded sides with full logits, which is what Axolotl's three helpers expect."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.utils.generic import ModelOutput

from axo_core.batch.batch import Batch, MicroBatch, target_logprobs
from axo_core.batch.padded import padded_sides, prompt_mask
from axo_core.labels import IGNORE, shift
from axo_core.loss.engine import LossEngine
from axo_core.model.structure import auxiliary_loss, unwrapped
from axo_core.objectives.orpo import Orpo, orpo_losses


def orpo_loss(
    engine: LossEngine,
    model: nn.Module,
    micro_batch: MicroBatch,
    both: Mapping[str, Tensor],
    compute_logps: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    compute_nll: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, ModelOutput]:
    """The loss, and the chosen side's logits. `both` is what `concatenate_inputs` gives."""
    objective = cast(Orpo, engine.objective)
    ids, real, prompt = both["input_ids"], both["attention_mask"], both["prompt_attention_mask"]
    outputs = model(input_ids=ids, attention_mask=real, use_cache=False, return_dict=True)
    logits, pairs = outputs["logits"][:, -ids.shape[1] :], len(prompt)
    responses = (both["labels"] != IGNORE) & (real != 0) & (prompt.repeat(2, 1) == 0)
    chosen, rejected = (
        compute_logps(prompt, ids[side], (responses[side] | (prompt != 0)).long(), logits[side]).flatten()
        for side in (slice(pairs), slice(pairs, None))
    )
    trained = real != 0 if objective.trains_prompt else responses
    nll = compute_nll(logits[:pairs], torch.where(trained, ids, IGNORE)[:pairs])
    losses, metrics = orpo_losses(chosen, rejected, nll.flatten(), objective.alpha)
    items = objective.count(micro_batch.inputs)
    engine.record(model, metrics, items)
    total = losses[:items].sum()  # a batch without a pair has a filler in its place
    auxiliary = auxiliary_loss(unwrapped(model), outputs)
    if auxiliary is not None:
        total = total + auxiliary * items
    return total / micro_batch.divisor(items), type(outputs)(logits=logits[:pairs])


def concatenate_inputs(
    inputs: Mapping[str, object], label_pad_token: int = IGNORE, pad_token: int = 0, device: torch.device | None = None
) -> dict[str, Tensor]:
    """Pad both sides to one length and stack chosen over rejected. `prompt_attention_mask` has one row a pair."""
    batch = Batch.of(inputs)
    sides: Mapping[str, Tensor] = padded_sides(batch, pad_token) if batch.is_packed else batch
    width = max(sides[name].shape[1] for name in ("input_ids", "rejected_input_ids"))

    def widened(values: Tensor, fill: int) -> Tensor:
        return functional.pad(values, (0, width - values.shape[1]), value=fill).to(device)

    def stacked(name: str, fill: int) -> Tensor:
        columns = (sides.get(side + name, torch.ones_like(sides[side + "input_ids"])) for side in ("", "rejected_"))
        return torch.cat([widened(column, fill) for column in columns])

    prompt = sides.get("prompt_attention_mask")
    if prompt is None:
        prompt = prompt_mask(sides["labels"], sides["rejected_labels"])
    return {
        "input_ids": stacked("input_ids", pad_token),
        "labels": stacked("labels", label_pad_token),
        "attention_mask": stacked("attention_mask", 0),
        "prompt_attention_mask": widened(prompt, 0),
    }


def mean_logprob(logits: Tensor, labels: Tensor) -> Tensor:
    """[rows], of `logits` [rows, tokens, vocab_size] and unshifted `labels`."""
    targets = shift(labels).to(logits.device)
    return target_logprobs(logits, targets).sum(-1) / (targets != IGNORE).sum(-1).clamp(min=1)
