"""ORPO's hooks from Axolotl. A subclass that overrides one of the three helpers gets the padded logits they expect."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from axo_core.batch.groups import padded_sides, prompt_mask
from axo_core.batch.micro_batch import MicroBatch
from axo_core.batch.targets import target_logprobs
from axo_core.labels import IGNORE, shift
from axo_core.model.moe import auxiliary_loss
from axo_core.model.structure import unwrapped
from axo_core.objectives.orpo import Orpo, orpo_losses
from axo_core.overrides import is_overridden
from axo_core.trainer.loss import Loss

_PADDED_HELPERS = ("orpo_concatenate_inputs", "orpo_compute_custom_loss", "orpo_compute_logps")


class OrpoHooks(Loss):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self._get_objective(), Orpo) and self.get_cp_size() > 1 and self._orpo_is_padded():
            raise ValueError(
                "This trainer overrides one of ORPO's helpers for padded logits, which need whole rows, so it cannot "
                "go with sequence_parallel_degree. Override orpo_compute_loss instead."
            )

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        compute = self.orpo_compute_loss if isinstance(self._get_objective(), Orpo) else super().compute_loss
        return compute(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)

    def orpo_compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The sum of the pairs' losses over `num_items_in_batch`, or their mean if that is None."""
        if "pair_roles" not in inputs and "rejected_input_ids" not in inputs:
            raise ValueError("orpo_alpha is set, but the batch holds no preference pairs (`rejected_input_ids`).")
        objective, micro_batch = self._get_objective(), self._micro_batch(inputs, num_items_in_batch)
        compute = self._objective_loss if "segments" in inputs and not self._orpo_is_padded() else self._orpo_padded
        loss, outputs = compute(model, objective, micro_batch, return_outputs)
        return (loss, outputs) if return_outputs else loss

    def _orpo_is_padded(self) -> bool:
        return any(is_overridden(self, OrpoHooks, name) for name in _PADDED_HELPERS)

    def _orpo_padded(self, model: nn.Module, objective: Any, micro_batch: MicroBatch, _: bool) -> tuple[Tensor, Any]:
        batch = micro_batch.inputs
        pad_token = getattr(self.processing_class, "pad_token_id", None) or 0
        both = self.orpo_concatenate_inputs(batch, label_pad_token=IGNORE, pad_token=pad_token, device=self.args.device)
        ids, real, prompt = both["input_ids"], both["attention_mask"], both["prompt_attention_mask"]
        outputs = model(input_ids=ids, attention_mask=real, use_cache=False, return_dict=True)
        logits = outputs["logits"][:, -ids.shape[1] :]
        pairs = len(prompt)
        responses = (both["labels"] != IGNORE) & (real != 0) & (prompt.repeat(2, 1) == 0)
        chosen, rejected = (
            self.orpo_compute_logps(prompt, side_ids, (response | (prompt != 0)).long(), side_logits)
            for side_ids, response, side_logits in zip(*(x.split(pairs) for x in (ids, responses, logits)), strict=True)
        )
        trained = real != 0 if self.args.orpo_nll_on_prompt else responses
        nll = self.orpo_compute_custom_loss(logits[:pairs], torch.where(trained, ids, IGNORE)[:pairs])
        losses, metrics = orpo_losses(chosen.flatten(), rejected.flatten(), nll.flatten(), objective.alpha)
        self._record(model, metrics, items := objective.count(batch))
        total = losses[:items].sum()  # a batch without a pair has a filler in its place
        if (auxiliary := auxiliary_loss(unwrapped(model), outputs)) is not None:
            total = total + auxiliary * items
        return total / micro_batch.divisor(items), type(outputs)(logits=logits[:pairs])

    @staticmethod
    def orpo_concatenate_inputs(
        inputs: Mapping[str, Any], label_pad_token: int = IGNORE, pad_token: int = 0, device: Any = None
    ) -> dict[str, Tensor]:
        """Pad both sides to one length and stack chosen over rejected. `prompt_attention_mask` has one row a pair."""
        sides = padded_sides(inputs, pad_token) if "segments" in inputs else inputs
        width = max(sides[name].shape[1] for name in ("input_ids", "rejected_input_ids"))

        def widened(values: Tensor, fill: int) -> Tensor:
            return functional.pad(values, (0, width - values.shape[1]), value=fill).to(device)

        def stacked(name: str, fill: int) -> Tensor:
            given = [sides.get(prefix + name) for prefix in ("", "rejected_")]
            ones = [torch.ones_like(sides[prefix + "input_ids"]) for prefix in ("", "rejected_")]
            return torch.cat([widened(one if x is None else x, fill) for x, one in zip(given, ones, strict=True)])

        prompt = sides.get("prompt_attention_mask")
        return {
            "input_ids": stacked("input_ids", pad_token),
            "labels": torch.cat([widened(sides[name], label_pad_token) for name in ("labels", "rejected_labels")]),
            "attention_mask": stacked("attention_mask", 0),
            "prompt_attention_mask": widened(
                prompt_mask(sides["labels"], sides["rejected_labels"]) if prompt is None else prompt, 0
            ),
        }

    def orpo_compute_custom_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each row's mean NLL. `logits` is [rows, tokens, vocab_size]; `labels` is unshifted."""
        return -_mean_logprob(logits, labels)

    def orpo_compute_logps(
        self, prompt_attention_mask: Tensor, chosen_inputs: Tensor, chosen_attention_mask: Tensor, logits: Tensor
    ) -> Tensor:
        """Each row's mean log-probability over the tokens that are attended to and not in the prompt."""
        response = (chosen_attention_mask != 0) & (prompt_attention_mask == 0)
        return _mean_logprob(logits, torch.where(response, chosen_inputs, IGNORE))


def _mean_logprob(logits: Tensor, labels: Tensor) -> Tensor:
    targets = shift(labels).to(logits.device)
    return target_logprobs(logits, targets).sum(-1) / (targets != IGNORE).sum(-1).clamp(min=1)
