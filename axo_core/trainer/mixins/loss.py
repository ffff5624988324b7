"""Every loss is a local sum over the step's global count, so the layout of a step never changes its gradient."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from axo_core.losses.tokens import IGNORE
from axo_core.model.scoring import Scorer, Scores, is_causal, targets_of
from axo_core.parallel.groups import sum_over_ranks
from axo_core.trainer.parts import TrainerParts, is_overridden, shadowed


@dataclass
class LossOptions:
    fused_loss: bool | None = field(
        default=None,
        metadata={
            "help": "Compute the loss without logits. Unset: wherever packing or ORPO is on and nothing needs them."
        },
    )


class LossMixin(TrainerParts):
    def count_items(self, batch: Mapping[str, Any]) -> int | float | Tensor:
        """What a micro-batch adds to `num_items_in_batch`: its targets. It sees whole rows, never a shard."""
        return (targets_of(batch) != IGNORE).sum()

    def token_logprobs(self, model: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
        """Each target's log-probability, shaped as `shift_labels` and 0 at -100, without building logits."""
        return self._score(model, inputs, reduce=False).values

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The micro-batch's summed token loss over `num_items_in_batch`, or its mean if that is None."""
        if not self._counts(inputs) or not _has_targets(inputs):
            return super().compute_loss(model, _without_extras(inputs), return_outputs, num_items_in_batch)
        targets = (targets_of(inputs) != IGNORE).sum()
        divisor = targets.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        own = "segments" in inputs or self._fuses
        if own and not (self.label_smoother or self.compute_loss_func) and self._scorer(model).has_plain_loss():
            scores = self._score(model, inputs, reduce=True, logits=return_outputs)
            total = scores.values if scores.auxiliary is None else scores.values + scores.auxiliary * targets
            loss, outputs = total / divisor, scores.outputs
            if return_outputs:
                outputs = type(outputs)(**{**outputs, "loss": loss})
        else:
            loss, outputs = self._stock_loss(model, inputs, targets, divisor)
        return (loss, outputs) if return_outputs else loss

    def _stock_loss(self, model: nn.Module, inputs: dict[str, Any], targets: Tensor, divisor: Any) -> tuple[Any, Any]:
        """The model's own loss, `compute_loss_func` or label smoothing, without the stock factor for ranks."""
        if "labels" not in inputs and self.label_smoother is not None:  # a shard has shifted labels only
            outputs = self._score(model, inputs, reduce=True, logits=True).outputs
            return self.label_smoother(outputs, inputs["shift_labels"], num_items_in_batch=divisor), outputs
        with shadowed(self.args, average_tokens_across_devices=False):
            loss, outputs = super().compute_loss(model, _without_extras(inputs), True, divisor)
        if not (self.model_accepts_loss_kwargs or self.label_smoother or self.compute_loss_func):
            loss = torch.where(targets > 0, loss * (targets / divisor), 0.0)  # such a model returns its mean
        return loss, outputs

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        self._check_model(model, inputs)
        if num_items_in_batch is None or not self._counts(inputs) or self.loss_is_scaled_for_ga is False:
            return super().training_step(model, inputs, num_items_in_batch)
        if "segments" in inputs:
            inputs["segments"].items_in_step = num_items_in_batch
        # Engines average gradients over ranks, where we want their sum. The factor goes around `compute_loss`, so that
        # an override cannot lose it.
        ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
        with shadowed(self, compute_loss=_times(ranks, self.compute_loss), loss_is_scaled_for_ga=True):
            return super().training_step(model, inputs, num_items_in_batch)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor | int | None:
        if not batch_samples or not self._counts(batch_samples[0]):
            return super()._get_num_items_in_batch(batch_samples, device)
        count = torch.as_tensor(sum(self.count_items(batch) for batch in batch_samples), device=device)
        if self.args.average_tokens_across_devices and self.args.world_size > 1:
            count = (sum_over_ranks(count) / self.get_cp_size()).float()
        return torch.where(count == 0, 1, count)

    def _counts(self, batch: Any) -> bool:
        """Whether this batch falls under the sum-over-count contract. Any other is the stock Trainer's business."""
        if not isinstance(batch, Mapping):
            return False
        if "segments" in batch:
            return True
        stock_parallel = (
            self.args.n_gpu > 1 or getattr(self.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
        )
        countable = _has_targets(batch) or is_overridden(self, LossMixin, "count_items")
        return countable and not stock_parallel and is_causal(self._scorer(self.model).model)

    @property
    def _fuses(self) -> bool:
        return bool(self.args.uses_segments if self.args.fused_loss is None else self.args.fused_loss)

    @cached_property
    def _scorers(self) -> dict[nn.Module, Scorer]:
        return {}

    def _scorer(self, model: nn.Module) -> Scorer:
        while type(model).__name__ in _WRAPPERS:
            model = getattr(model, _WRAPPERS[type(model).__name__])
        if model not in self._scorers:
            if self.model_init is not None and model is self.model:
                self._scorers.clear()  # each run has a new model, and the old one should be freed
            self._scorers[model] = Scorer(model)
        return self._scorers[model]

    def _check_model(self, model: nn.Module, batch: Any = None) -> None:
        """Put segment attention on the model if it is to get packed batches, or raise why it cannot have it."""
        scorer = self._scorer(model)
        if scorer.checked or not (self.args.uses_segments or (isinstance(batch, Mapping) and "segments" in batch)):
            return
        pairs, split = self.args.orpo_alpha is not None, self.get_cp_size() > 1
        if refusal := scorer.refusal(branches=pairs or split):
            if not pairs or split or self.args.sample_packing:
                raise refusal
            warnings.warn(f"ORPO runs this model on padded batches, because {refusal.__cause__}.", stacklevel=2)
        elif not (self.label_smoother or self.compute_loss_func):
            # The other probes run now too, so that all ranks make these passes together, outside any step.
            plain = pairs or scorer.has_plain_loss()
            if split and not plain:
                raise ValueError("sequence_parallel_degree needs a model whose loss is the plain cross-entropy.")
            if plain and self._fuses and scorer.can_fuse():
                scorer.refusal(branches=True)
        scorer.checked = True

    def _score(self, model: nn.Module, batch: Mapping[str, Any], reduce: bool, logits: bool = False) -> Scores:
        scorer = self._scorer(model)
        if "segments" in batch:
            branches = "pair_roles" in batch or batch["segments"].exchange is not None
            if refusal := scorer.refusal(branches):
                raise refusal
        fuse = not logits and self.args.fused_loss is not False and (self._fuses or not reduce)
        scores = scorer.score(model, batch, reduce=reduce, fuse=fuse)
        if scorer is self._scorer(self.model) and self.args.orpo_alpha is None:
            count = (targets_of(batch) != IGNORE).sum()
            nll = scores.values.detach() if reduce else -scores.values.detach().sum()
            means = {"mean_token_accuracy": scores.correct.to(count.device) / count, "log_perplexity": nll / count}
            self.store_metrics(means, "train" if self.model.training else "eval", count)
        return scores


# DDP, DeepSpeed and torch.compile, by class name so that none has to be imported.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
}


def _has_targets(batch: Mapping[str, Any]) -> bool:
    return isinstance(batch.get("shift_labels", batch.get("labels")), Tensor)


def _without_extras(inputs: Any) -> Any:
    """A batch of our collators' making without what no model reads: `sample_ids`, and columns of text."""
    if not isinstance(inputs, Mapping) or "sample_ids" not in inputs:
        return inputs
    return {name: value for name, value in inputs.items() if name != "sample_ids" and not isinstance(value, list)}


def _times(factor: int, compute_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return compute_loss if factor == 1 else lambda *args, **kwargs: compute_loss(*args, **kwargs) * factor
