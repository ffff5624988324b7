"""Every loss is a local sum over the step's global count, so the layout of a step never changes its gradient."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from axo_core.labels import IGNORE
from axo_core.model.neftune import SampleNoise
from axo_core.model.scoring import SampleLoss, Scorer, Scores, is_causal
from axo_core.model.step import auxiliary_loss, computing_loss_of, keep_router_gradients
from axo_core.model.targets import has_targets, targets_of
from axo_core.overrides import is_overridden, shadowed
from axo_core.parallel.groups import sum_over_ranks
from axo_core.trainer.parts import TrainerParts


@dataclass
class LossOptions:
    fused_loss: bool | None = field(
        default=None,
        metadata={
            "help": "Compute the loss without logits. Unset: wherever packing or ORPO is on and nothing needs them."
        },
    )


class LossMixin(TrainerParts):
    _items_in_step: Tensor | int | None = None
    _noise: SampleNoise | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._model_takes_count = self.model_accepts_loss_kwargs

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
        """The micro-batch's summed token loss over `num_items_in_batch`. Outside a step, None gives its mean."""
        if not self._counts(inputs) or not has_targets(inputs):
            return super().compute_loss(model, _without_extras(inputs), return_outputs, num_items_in_batch)
        targets = (targets_of(inputs) != IGNORE).sum()
        divisor = self._divisor(num_items_in_batch, targets.clamp(min=1))
        scorer = self._scorer(model)
        own = ("segments" in inputs or self._fuses) and not (self.label_smoother or self.compute_loss_func)
        if own and scorer.has_plain_loss() and not scorer.may_read_columns(inputs):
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
        if self.label_smoother is not None and self.compute_loss_func is None:
            # The stock Trainer shifts the labels only for a class name that it knows, and FSDP changes the name.
            outputs = model(**{k: v for k, v in _without_extras(inputs).items() if k not in ("labels", "shift_labels")})
            shifted = targets_of(inputs)
            logits = {"logits": outputs["logits"][:, -shifted.shape[1] :]}
            loss = self.label_smoother(logits, shifted, num_items_in_batch=divisor)
            auxiliary = auxiliary_loss(self._scorer(model).model, outputs)
            return loss if auxiliary is None else loss + auxiliary * (targets / divisor), outputs
        returns_mean = not (self.model_accepts_loss_kwargs or self.compute_loss_func)
        unscaled = shadowed(inputs["segments"], items_in_step=None) if "segments" in inputs else nullcontext()
        with shadowed(self.args, average_tokens_across_devices=False), unscaled:
            loss, outputs = super().compute_loss(model, _without_extras(inputs), True, divisor)
        if returns_mean:
            return torch.where(targets > 0, loss * (targets / divisor), 0.0), outputs
        # The model has added its whole balancing loss. On a packed batch, its hook has weighted that already.
        whole = self.compute_loss_func is None and "segments" not in inputs and isinstance(outputs, Mapping)
        if whole and (auxiliary := auxiliary_loss(self._scorer(model).model, outputs)) is not None:
            loss = loss + auxiliary * (targets / divisor - 1)
        return loss, outputs

    def _divisor(self, given: Tensor | int | None, local: Tensor | int) -> Tensor | int:
        """An override that does not pass the count on still gets a loss that is scaled for its step."""
        return next(count for count in (given, self._items_in_step, local) if count is not None)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        keep_router_gradients(self.model)
        if self.neftune_noise_alpha is not None and is_causal(self.model):
            self.neftune_hook_handle.remove()
            self._noise = SampleNoise()
            self.neftune_hook_handle = self.model.get_input_embeddings().register_forward_hook(self._noise)
        return cast(Any, super())._prepare_for_training(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        self._check_model(model, inputs)
        if self._noise is not None:
            self._noise.batch = inputs
        scaled = num_items_in_batch is not None and self._counts(inputs) and not self._returns_mean
        # Engines average gradients over ranks, where we want their sum. The factor goes around `compute_loss`, so that
        # an override cannot lose it.
        ranks = self.args.world_size if scaled and self.args.average_tokens_across_devices else 1
        compute_loss = self._loss_of_step(num_items_in_batch if scaled else None, ranks)
        with shadowed(self, compute_loss=compute_loss, **({"loss_is_scaled_for_ga": True} if scaled else {})):
            return super().training_step(model, inputs, num_items_in_batch)

    def _loss_of_step(self, items: Tensor | int | None, factor: int = 1) -> Callable[..., Any]:
        """`compute_loss`, with the batch and the step's count known to whatever it calls."""
        compute_loss = self.compute_loss

        def wrapped(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(inputs, Mapping) and "segments" in inputs:
                inputs["segments"].items_in_step = items
            with shadowed(self, _items_in_step=items), computing_loss_of(inputs):
                loss = compute_loss(model, inputs, *args, **kwargs)
            return loss if factor == 1 else loss * factor

        return wrapped

    @property
    def _returns_mean(self) -> bool:
        """Whether a subclass says, in either of the stock Trainer's two ways, that its loss is a plain mean."""
        if self.loss_is_scaled_for_ga is not None:
            return not self.loss_is_scaled_for_ga
        return bool(self._model_takes_count and not self.model_accepts_loss_kwargs and not self.compute_loss_func)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor | int | None:
        if not batch_samples or not self._counts(batch_samples[0]):
            return super()._get_num_items_in_batch(batch_samples, device)
        if self._returns_mean and not self.model_accepts_loss_kwargs:
            return None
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
        countable = has_targets(batch) or is_overridden(self, LossMixin, "count_items")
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

    def _score(
        self,
        model: nn.Module,
        batch: Mapping[str, Any],
        reduce: bool,
        logits: bool = False,
        loss: SampleLoss | None = None,
    ) -> Scores:
        scorer = self._scorer(model)
        if "segments" in batch:
            branches = "pair_roles" in batch or batch["segments"].exchange is not None
            if refusal := scorer.refusal(branches):
                raise refusal
        fuse = not logits and self.args.fused_loss is not False and (self._fuses or not reduce)
        scores = scorer.score(model, batch, reduce=reduce, fuse=fuse, loss=loss)
        if scorer is self._scorer(self.model) and self.args.orpo_alpha is None:
            count = (scores.targets != IGNORE).sum()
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


def _without_extras(inputs: Any) -> Any:
    """A batch of our collators' making without what no model reads: `sample_ids`, and columns of text."""
    if not isinstance(inputs, Mapping) or "sample_ids" not in inputs:
        return inputs
    return {name: value for name, value in inputs.items() if name != "sample_ids" and not isinstance(value, list)}
