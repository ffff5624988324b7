"""Every loss is a local sum over the step's global count, so the layout of a step never changes its gradient."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from axo_core.batch.collator import PackedCollator
from axo_core.batch.host import remember_host_copies
from axo_core.batch.micro_batch import MicroBatch, current_micro_batch, in_micro_batch
from axo_core.batch.padded import with_offered_keys
from axo_core.batch.targets import has_targets, labels_are_tokens, targets_of
from axo_core.batch.wrappers import rows_of
from axo_core.devices import to_device
from axo_core.labels import IGNORE
from axo_core.model.gradient_checkpointing import use_non_reentrant_checkpointing
from axo_core.model.moe import auxiliary_loss
from axo_core.model.patches.neftune import add_noise
from axo_core.model.patches.right_padding import allow_right_padding
from axo_core.model.probes.tools import untouched
from axo_core.model.structure import is_causal, may_not_shift_labels, model_name, unwrapped
from axo_core.objectives.base import Objective
from axo_core.objectives.sft import Sft
from axo_core.overrides import is_overridden, shadowed
from axo_core.parallel.groups import sum_over_ranks
from axo_core.quantised import keep_trainable
from axo_core.trainer.subclass_guard import UNREAD_COUNT, CountWatch, OtherModels, OwnLosses
from axo_core.trainer.token_scores import TokenScoring
from axo_kernels.soft import Head


class Loss(TokenScoring):
    """From a micro-batch to its loss: the scorer runs the model, and the objective sums what that gives."""

    _watches_count = True
    current_gradient_accumulation_steps = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._model_takes_count = self.model_accepts_loss_kwargs
        keep_trainable(self.model)
        allow_right_padding(self.model)

    def count_items(self, batch: Mapping[str, Any]) -> int | float | Tensor:
        """What a micro-batch adds to `num_items_in_batch`: its targets, or its groups. It never sees a shard."""
        return self._get_objective().count(batch)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The micro-batch's summed loss over `num_items_in_batch`. Outside a step, None gives its mean."""
        if not self._counts(inputs) or not has_targets(inputs):
            return super().compute_loss(model, _without_extras(inputs), return_outputs, num_items_in_batch)
        objective, micro_batch = self._get_objective(), self._micro_batch(inputs, num_items_in_batch)
        if isinstance(objective, Sft) and self._needs_stock_loss(model, inputs):
            loss, outputs = self._stock_loss(model, micro_batch)
        else:
            loss, outputs = self._objective_loss(model, objective, micro_batch, return_outputs)
        return (loss, outputs) if return_outputs else loss

    def _micro_batch(self, inputs: Mapping[str, Any], count: Tensor | int | None) -> MicroBatch:
        """An override that does not pass the count on still gets a loss that is scaled for its step."""
        step = current_micro_batch()
        return MicroBatch(inputs, step.items if count is None and step else count)

    def _objective_loss(
        self, model: nn.Module, objective: Objective, micro_batch: MicroBatch, logits: bool
    ) -> tuple[Tensor, Any]:
        batch, scorer = micro_batch.inputs, self._scorer(model, micro_batch.inputs)
        padded = objective.counts_groups and "segments" not in batch  # pairs, as `predict` has them
        if padded:
            batch = send_to_device(PackedCollator()(rows_of(send_to_device(batch, "cpu"))), self.args.device)
        batch, items = self._with_objectives_columns(batch), objective.count(batch)
        wishes = {"loss": objective.forecast(batch), "terms": objective.terms(batch, self._teachers_head(batch))}
        fuse = self._fuses and not logits
        scores = scorer.score(
            model, batch, padded=padded, reduce=not objective.counts_groups, fuse=fuse, logits=logits, **wishes
        )
        if padded and logits:
            scores.outputs["logits"] = scores.outputs["logits"][:items]
        total, metrics = objective.loss(batch, scores)
        self._record(model, metrics, items)
        if scores.auxiliary is not None:
            total = total + scores.auxiliary * items
        if objective.counts_groups and batch["segments"].exchange is not None:
            total = total / self.get_cp_size()  # every rank that shares the row holds the same sum
        loss = total / micro_batch.divisor(items)
        return loss, type(scores.outputs)(**{**scores.outputs, "loss": loss}) if logits else None

    def _with_objectives_columns(self, batch: Any) -> Any:
        return self._get_objective().before_sharding(batch)

    def _teachers_head(self, batch: Mapping[str, Any]) -> Head | None:
        if self._axo_teacher is None:
            return None
        with untouched(self._axo_teacher), self.accelerator.autocast():
            return self._scorer(self._axo_teacher, batch).head_for(batch, self._fuses)

    def _needs_stock_loss(self, model: nn.Module, inputs: Mapping[str, Any]) -> bool:
        # The model's own loss comes without these metrics.
        is_ranked = (self.args.metric_for_best_model or "").endswith(("perplexity", "mean_token_accuracy"))
        wanted = "segments" in inputs or self._fuses or (is_ranked and not self.model.training)
        if self.label_smoother or self.compute_loss_func or not (wanted or may_not_shift_labels(unwrapped(model))):
            return True
        scorer = self._scorer(model, inputs)
        able = scorer.capabilities
        if able.shifts_labels or not labels_are_tokens(inputs):
            return not (wanted and able.plain_loss) or scorer.may_read_columns(inputs)
        if not able.causal and "perm_mask" not in inputs:  # with that, XLNet is trained on its own objective
            raise ValueError(f"{model_name(scorer.model)} cannot learn the next token: {able.causal.reason}.")
        return not able.causal  # its own loss would teach it to copy its input

    def _stock_loss(self, model: nn.Module, micro_batch: MicroBatch) -> tuple[Any, Any]:
        """The model's own loss, `compute_loss_func` or label smoothing, without the stock factor for ranks."""
        inputs = _without_extras(micro_batch.inputs)
        targets = (targets_of(inputs) != IGNORE).sum()
        divisor = micro_batch.divisor(targets)
        if self.label_smoother is not None and self.compute_loss_func is None:
            # The stock Trainer shifts the labels only for a class name that it knows, and FSDP changes the name.
            outputs = model(**{name: value for name, value in inputs.items() if name not in ("labels", "shift_labels")})
            shifted = targets_of(inputs)
            logits = {"logits": outputs["logits"][:, -shifted.shape[1] :]}
            loss = self.label_smoother(logits, shifted, num_items_in_batch=divisor)
            auxiliary = auxiliary_loss(unwrapped(model), outputs)
            return loss if auxiliary is None else loss + auxiliary * (targets / divisor), outputs
        with shadowed(self.args, average_tokens_across_devices=False), in_micro_batch(MicroBatch(dict(inputs))):
            loss, outputs = super().compute_loss(model, inputs, True, divisor)
        if not (self.model_accepts_loss_kwargs or self.compute_loss_func):  # so it is a mean
            return torch.where(targets > 0, loss * (targets / divisor), 0.0), outputs
        # The model has added its whole load-balancing loss. On a packed batch, its hook has weighted that already.
        whole = self.compute_loss_func is None and "segments" not in inputs and isinstance(outputs, Mapping)
        if whole and (auxiliary := auxiliary_loss(unwrapped(model), outputs)) is not None:
            loss = loss + auxiliary * (targets / divisor - 1)
        return loss, outputs

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        use_non_reentrant_checkpointing(self.model)
        allow_right_padding(self.model)  # model_init makes a new one for each run
        if self.neftune_noise_alpha is not None and is_causal(self.model):
            self.neftune_hook_handle.remove()
            self.neftune_hook_handle = self.model.get_input_embeddings().register_forward_hook(add_noise)
        return cast(Any, super())._prepare_for_training(*args, **kwargs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        moved = inputs
        if type(inputs) is dict and "segments" in inputs:  # the stock Trainer's copies would each be a host sync
            moved = {name: to_device(x, self.args.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        remember_host_copies(inputs, prepared := super()._prepare_inputs(moved))
        return prepared

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        scaled = num_items_in_batch is not None and self._counts(inputs) and not self._returns_mean
        # Engines average gradients over ranks, where we want their sum.
        ranks = self.args.world_size if scaled and self.args.average_tokens_across_devices else 1
        with (
            self._around_compute_loss(MicroBatch(inputs, num_items_in_batch if scaled else None), ranks),
            shadowed(self, **({"loss_is_scaled_for_ga": True} if scaled else {})),
        ):
            return super().training_step(model, inputs, num_items_in_batch)

    @contextmanager
    def _around_compute_loss(self, micro_batch: MicroBatch, factor: int = 1) -> Iterator[None]:
        """The stock step has no hook before or after `compute_loss`, and an override must not lose the factor."""
        compute_loss, is_users = self.compute_loss, self._has_own_loss

        def wrapped(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            # These inputs are on the device. They are copied, since a subclass may pop keys.
            step = micro_batch._replace(inputs=dict(inputs) if isinstance(inputs, Mapping) else {}, shared_sums=[])
            if is_users and self._counts(inputs):
                loss = self._users_loss(compute_loss, step, model, with_offered_keys(inputs), *args, **kwargs)
            else:
                with in_micro_batch(step):
                    loss = compute_loss(model, inputs, *args, **kwargs)
            if step.shared_sums:  # each rank has the gradient of its own tokens, but the value of the whole row
                loss = loss - loss.detach() * (1 - 1 / self.get_cp_size())
            return loss if factor == 1 else loss * factor

        with shadowed(self, compute_loss=wrapped):
            yield

    def _users_loss(
        self, compute_loss: Any, step: MicroBatch, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The count is watched until the first micro-batch that is only part of its step."""
        items, watch = step.items, None
        is_part = self.model.training and (self.args.world_size > 1 or self.current_gradient_accumulation_steps > 1)
        counts_itself = self._is_users("training_step", "get_batch_samples", "_get_num_items_in_batch")
        if self._watches_count and is_part and isinstance(items, Tensor) and not counts_itself:
            watch, self._watches_count = CountWatch(model, items), False
            step, kwargs["num_items_in_batch"] = step._replace(items=watch.count), watch.count
        guard = OtherModels(model) if "segments" in inputs else OwnLosses(model)
        with in_micro_batch(step), watch or nullcontext(), guard:
            loss = compute_loss(model, inputs, *args, **kwargs)
        if isinstance(guard, OwnLosses) and items is not None and (total := guard.as_sum(loss)) is not None:
            return total / items
        if watch is not None and not watch.is_used_by(loss):
            warnings.warn(UNREAD_COUNT, stacklevel=2)
        return loss

    @property
    def _returns_mean(self) -> bool:
        """Whether a subclass says, in either of the stock Trainer's two ways, that its loss is a plain mean."""
        if self.loss_is_scaled_for_ga is not None:
            return not self.loss_is_scaled_for_ga
        return bool(self._model_takes_count and not self.model_accepts_loss_kwargs and not self.compute_loss_func)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor | int | None:
        if not batch_samples or not self._counts(batch_samples[0]):
            return super()._get_num_items_in_batch(batch_samples, device)
        if (evaluated := current_micro_batch()) is not None:  # it is divided by its own count, on each rank alone
            return evaluated.items
        if self._returns_mean and not self.model_accepts_loss_kwargs:
            return None
        count = torch.as_tensor(sum(self.count_items(with_offered_keys(batch)) for batch in batch_samples))
        count = to_device(count, device)
        if self.args.average_tokens_across_devices and self.args.world_size > 1:
            count = (sum_over_ranks(count) / self.get_cp_size()).float()
        return torch.where(count == 0, 1, count)

    def _counts(self, batch: Any) -> bool:
        """Whether this batch falls under the sum-over-count contract. Any other is the stock Trainer's business."""
        if not isinstance(batch, Mapping):
            return False
        if "segments" in batch:
            return True
        stock_parallel = getattr(self.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
        countable = has_targets(batch) or is_overridden(self, Loss, "count_items")
        return countable and self.args.n_gpu <= 1 and not stock_parallel and is_causal(unwrapped(self.model))


def _without_extras(inputs: Any) -> Any:
    """A batch of our collators' making without what no model reads: `sample_ids`, and columns of text."""
    if not isinstance(inputs, Mapping) or "sample_ids" not in inputs:
        return inputs
    kept = {name: value for name, value in inputs.items() if name != "sample_ids" and not isinstance(value, list)}
    return (
        kept | {"shift_labels": targets_of(inputs)} if getattr(inputs, "collated_targets", None) is not None else kept
    )
