"""ORPO: on a packed batch, where each prompt is computed once, or on padded logits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from axo_core.data.pairs import CHOSEN, REJECTED, padded_sides, prompt_mask
from axo_core.labels import IGNORE, shift
from axo_core.losses.orpo import orpo_losses, pair_sums
from axo_core.losses.tokens import target_logprobs
from axo_core.model.step import auxiliary_loss
from axo_core.overrides import is_overridden
from axo_core.trainer.parts import TrainerParts

_PADDED_HELPERS = ("orpo_concatenate_inputs", "orpo_compute_custom_loss", "orpo_compute_logps")
# The mean log-probabilities of the chosen and the rejected responses, the NLL, a balancing loss, the model's outputs.
_Means = tuple[Tensor, Tensor, Tensor, Tensor | None, Any]


@dataclass
class OrpoOptions:
    orpo_alpha: float | None = field(
        default=None, metadata={"help": "Weight of the odds-ratio term. Setting it trains ORPO on preference pairs."}
    )
    orpo_nll_on_prompt: bool = field(default=True, metadata={"help": "Whether ORPO's NLL term covers the prompt."})


class OrpoMixin(TrainerParts):
    def count_items(self, batch: Mapping[str, Any]) -> int | float | Tensor:
        """What a micro-batch adds to `num_items_in_batch`: its targets, or under ORPO its pairs."""
        return super().count_items(batch) if self.args.orpo_alpha is None else _pairs(batch)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        compute = super().compute_loss if self.args.orpo_alpha is None else self.orpo_compute_loss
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
        packed = "segments" in inputs and not self._orpo_is_padded() and self._scorer(model).refusal(True) is None
        means = self._packed_means(model, inputs, return_outputs) if packed else self._padded_means(model, inputs)
        chosen, rejected, nll, auxiliary, outputs = means
        losses, metrics = orpo_losses(chosen, rejected, nll, self.args.orpo_alpha)
        pairs = _pairs(inputs)  # a batch without one has a filler in its place
        self.store_metrics(metrics, "train" if self.model.training else "eval", pairs)
        total = losses[:pairs].sum() if auxiliary is None else losses[:pairs].sum() + auxiliary * pairs
        if packed and inputs["segments"].exchange is not None:
            total = total / self.get_cp_size()  # every rank of the group holds the same sum
        loss = total / self._divisor(num_items_in_batch, max(pairs, 1))
        return (loss, outputs) if return_outputs else loss

    def _orpo_is_padded(self) -> bool:
        return any(is_overridden(self, OrpoMixin, name) for name in _PADDED_HELPERS)

    def _packed_means(self, model: nn.Module, batch: dict[str, Any], logits: bool) -> _Means:
        roles, trained = batch["pair_roles"].flatten(), batch["shift_labels"].flatten() != IGNORE
        in_nll = roles != REJECTED if self.args.orpo_nll_on_prompt else roles == CHOSEN
        members = torch.stack([roles == CHOSEN, roles == REJECTED, in_nll]) & trained
        whole_rows = batch["segments"].exchange is None

        def means(logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            sums = pair_sums(logprobs.flatten(), members, batch["sample_ids"].flatten(), max(_pairs(batch), 1))
            totals, counts = sums if whole_rows else self._sum_over_row(sums)
            chosen, rejected, likelihood = totals / counts.clamp(min=1)
            return chosen, rejected, -likelihood

        def loss(logprobs: Tensor) -> Tensor:
            return orpo_losses(*means(logprobs), self.args.orpo_alpha)[0].sum()

        scores = self._score(model, batch, reduce=False, logits=logits, loss=loss if whole_rows else None)
        return *means(scores.values), scores.auxiliary, scores.outputs

    def _padded_means(self, model: nn.Module, batch: dict[str, Any]) -> _Means:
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
        auxiliary = auxiliary_loss(self._scorer(model).model, outputs)
        return chosen.flatten(), rejected.flatten(), nll.flatten(), auxiliary, type(outputs)(logits=logits[:pairs])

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
        """Each row's mean NLL. `logits` is [rows, tokens, words]; `labels` is unshifted."""
        return -_mean_logprob(logits, labels)

    def orpo_compute_logps(
        self, prompt_attention_mask: Tensor, chosen_inputs: Tensor, chosen_attention_mask: Tensor, logits: Tensor
    ) -> Tensor:
        """Each row's mean log-probability over the tokens that are attended to and not in the prompt."""
        response = (chosen_attention_mask != 0) & (prompt_attention_mask == 0)
        return _mean_logprob(logits, torch.where(response, chosen_inputs, IGNORE))


def _pairs(batch: Mapping[str, Any]) -> int:
    return int(batch["segments"].samples) if "segments" in batch else len(batch["input_ids"])


def _mean_logprob(logits: Tensor, labels: Tensor) -> Tensor:
    targets = shift(labels).to(logits.device)
    return target_logprobs(logits, targets).sum(-1) / (targets != IGNORE).sum(-1).clamp(min=1)
