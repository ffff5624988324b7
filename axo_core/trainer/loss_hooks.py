"""The documented hooks around the loss and evaluation, as adapters to the `LossEngine`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput, default_compute_objective
from transformers.utils.generic import ModelOutput

from axo_core.batch import repeats
from axo_core.batch.batch import Batch, MicroBatch, current_micro_batch, in_micro_batch
from axo_core.batch.sources import reading_together
from axo_core.batch.sums import response_sums, sample_sums
from axo_core.devices import to_device
from axo_core.labels import IGNORE
from axo_core.loss import models_own, orpo_on_logits
from axo_core.loss.engine import AsOneStep, TokenScores
from axo_core.loss.metrics import MetricBuffer
from axo_core.loss.subclass_guard import guarded_loss, refusing_padded_calls
from axo_core.options import number
from axo_core.overrides import shadowed
from axo_core.parallel.collectives import shared_sum
from axo_core.trainer.parts import TrainerParts
from axo_kernels.soft import Terms

Inputs = Mapping[str, Any]  # a batch as a subclass passes it on
_NO_SCORE = ("model_preparation_time", "num_input_tokens_seen")


class LossHooks(TrainerParts):
    """docs/reference/hooks.md describes the public methods."""

    _watches_count = True  # until the first micro-batch that is only part of its step
    _model_takes_count = False  # as the Trainer found it, before a subclass could say otherwise
    current_gradient_accumulation_steps = 1
    _eval_loss: MetricBuffer
    _stored_eval_keys: frozenset[str] = frozenset()

    def count_items(self, batch: Inputs) -> int | float | Tensor:
        """What a micro-batch adds to `num_items_in_batch`: its targets, or its groups. It never sees a shard."""
        return self._get_objective().count(Batch.of(batch))

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor | int | None:
        if not batch_samples or not self._counts(batch_samples[0]):
            return super()._get_num_items_in_batch(batch_samples, device)
        evaluated = current_micro_batch()
        if evaluated is not None:  # it is divided by its own count, on each rank alone
            return evaluated.items
        if self._returns_mean and not self.model_accepts_loss_kwargs:
            return None
        items = (self.count_items(Batch.of(batch)) for batch in batch_samples)
        return self._loss_engine.count(items, over_ranks=self.args.average_tokens_across_devices)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The micro-batch's summed loss over `num_items_in_batch`. Outside a step, None gives its mean."""
        engine = self._loss_engine
        if engine.objective.has_orpo_hooks:
            return self.orpo_compute_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )
        if not self._counts(inputs) or not Batch.of(inputs).has_targets:
            if isinstance(inputs, Mapping) and "sample_ids" in inputs:
                inputs = models_own.for_stock_trainer(Batch.of(inputs))
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

        micro_batch = _micro_batch(inputs, num_items_in_batch)
        ranks_by_ours = (self.args.metric_for_best_model or "").endswith(("perplexity", "mean_token_accuracy"))
        wants_metrics = ranks_by_ours and not self.model.training
        if not engine.objective.is_cross_entropy or not models_own.needs_own_loss(
            engine.runner, model, micro_batch.inputs, wants_metrics, return_outputs
        ):
            loss, outputs = engine.loss(model, micro_batch, logits=return_outputs)
        elif self.label_smoother is not None and self.compute_loss_func is None:
            loss, outputs = models_own.smoothed_loss(model, micro_batch, self.label_smoother)
        else:
            loss, outputs = self._models_own_loss(model, micro_batch)
        return (loss, outputs) if return_outputs else loss

    def token_logprobs(self, model: nn.Module, inputs: Inputs) -> Tensor:
        """Each target's log-probability, shaped as `shift_labels` and 0 at -100, without building logits."""
        return self._loss_engine.token_values(model, Batch.of(inputs))

    def token_scores(
        self,
        model: nn.Module,
        inputs: Inputs,
        temperature: float = 1.0,
        entropy: bool = False,
        token_ids: Tensor | None = None,
        hidden_states: bool = False,
    ) -> TokenScores:
        """Each target's log-probability at this temperature, from one fused, differentiable pass.

        On request the result also has the entropy, the log-probabilities of `token_ids`, and the last hidden states.
        """
        number("temperature", temperature, positive=True)
        terms = Terms(temperature, entropy, None if token_ids is None else token_ids.long(), tempers_all=True)
        return self._loss_engine.token_scores(model, Batch.of(inputs), terms, hidden_states)

    def sample_sums(self, values: Tensor, inputs: Inputs, by: str = "sample") -> Tensor:
        """Each sample's sum of `values`, [samples]; or each response's, [groups, k]. A sum covers the whole sample."""
        batch = Batch.of(inputs)
        if values.shape != batch.input_ids.shape:
            raise ValueError(f"sample_sums takes a tensor shaped as `shift_labels`, but got {tuple(values.shape)}.")
        if by not in ("sample", "response") or (by == "response" and not batch.has_groups):
            raise ValueError(f'by is "sample", or "response" for a packed batch of groups; got {by!r}.')
        values = values if values.is_floating_point() else values.float()
        if by == "sample":
            sums = sample_sums(values, batch, shared_sum)
        else:
            sums = response_sums(values, batch, shared_sum)[: batch.segments.samples, 1:]
        step = current_micro_batch()
        if batch.is_shard and step is not None and step.shared_sums is not None:
            step.shared_sums.append(sums.detach())
        return sums

    def store_metrics(
        self,
        metrics: Mapping[str, object],
        train_eval: str = "train",
        weight: float | Tensor | str = 1,
        reduction: str = "mean",
    ) -> None:
        """Buffer numbers or tensors. The next log of that kind gets each key's reduction over batches and ranks.

        A mean is weighted. A value may be `(value, reduction)`, and as in Axolotl the reduction may come third.
        """
        if isinstance(weight, str):
            self._metric_buffers.store(metrics, train_eval, reduction=weight)
        else:
            self._metric_buffers.store(metrics, train_eval, weight, reduction)

    def orpo_compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The sum of the pairs' losses over `num_items_in_batch`, or their mean if that is None."""
        micro_batch, engine = _micro_batch(inputs, num_items_in_batch), self._loss_engine
        if not micro_batch.inputs.has_groups and "rejected_input_ids" not in inputs:
            raise ValueError("orpo_alpha is set, but the batch holds no preference pairs (`rejected_input_ids`).")
        if micro_batch.inputs.is_packed and not self._overrides_orpo_helpers:
            loss, outputs = engine.loss(model, micro_batch, logits=return_outputs)
        else:
            pad_token = getattr(self.processing_class, "pad_token_id", None) or 0
            both = self.orpo_concatenate_inputs(
                inputs, label_pad_token=IGNORE, pad_token=pad_token, device=self.args.device
            )
            helpers = self.orpo_compute_logps, self.orpo_compute_custom_loss
            loss, outputs = orpo_on_logits.orpo_loss(engine, model, micro_batch, both, *helpers)
        return (loss, outputs) if return_outputs else loss

    # Axolotl's three helpers. A subclass that overrides one gets the padded logits that they expect.
    orpo_concatenate_inputs = staticmethod(orpo_on_logits.concatenate_inputs)

    def orpo_compute_custom_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each row's mean NLL. `logits` is [rows, tokens, vocab_size]; `labels` is unshifted."""
        return -orpo_on_logits.mean_logprob(logits, labels)

    def orpo_compute_logps(
        self, prompt_attention_mask: Tensor, chosen_inputs: Tensor, chosen_attention_mask: Tensor, logits: Tensor
    ) -> Tensor:
        """Each row's mean log-probability over the tokens that are attended to and not in the prompt."""
        response = (chosen_attention_mask != 0) & (prompt_attention_mask == 0)
        return orpo_on_logits.mean_logprob(logits, chosen_inputs.where(response, IGNORE))

    def evaluation_loop(
        self,
        dataloader: DataLoader[Batch],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Its loss weights every target, or group, alike, whatever the batch size and the ranks."""
        self._eval_loss, prefix = MetricBuffer(), f"{metric_key_prefix}_"
        if self._axo_reference is not None:
            self._axo_reference.before_evaluation()
        is_one_step = self._get_objective().sees_whole_step
        batches: Any = AsOneStep(dataloader, self._loss_engine) if is_one_step else dataloader
        with reading_together():
            output: EvalLoopOutput = super().evaluation_loop(
                batches, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        assert output.metrics is not None
        output.metrics.update({prefix + name: mean for name, mean in self._eval_loss.drain().items()})
        if self._axo_rewards and description == "Evaluation" and not self._get_objective().is_online:
            dataset = self.eval_dataset if self._evaluated is None else self._evaluated
            sampler = self._sampler_of(dataset, "eval_dataset")
            self.store_metrics(sampler.sample(range(len(sampler.prompts)), seed=0, greedy=True).statistics(), "eval")
        stored = self._metric_buffers.drain("eval", prefix)
        output.metrics.update(stored)
        self._stored_eval_keys |= stored.keys()
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        engine = self._loss_engine
        engine.runner.refresh(inputs)
        if not self._counts(inputs):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        batch, objective = Batch.of(inputs), engine.objective
        if objective.has_scalar_head and not (batch.is_packed or batch.keys() >= {*objective.required_columns}):
            with torch.no_grad():
                return None, engine.predictions(model, batch), None
        rows = repeats.count_rows(batch)
        fresh = repeats.fresh_rows(batch, self.callback_handler.eval_dataloader, self._ranks)
        if fresh < rows:
            batch = repeats.first_rows(batch, fresh)
        count = torch.as_tensor(self.count_items(batch), device=self.args.device)
        evaluated = MicroBatch(Batch(), torch.where(count == 0, 1, count), is_repeat=not fresh)
        returns_mean, degree, logits, labels = self._returns_mean, 1, None, None
        loss: Tensor | None
        with (
            in_micro_batch(evaluated),
            self._around_compute_loss(evaluated._replace(items=None) if returns_mean else evaluated),
        ):
            if prediction_loss_only:  # the stock step always asks for logits; this one does not, so the loss is fused
                (batch,) = engine.prepare([batch])
                degree = self.get_cp_size() if batch.is_shard else 1  # each of these ranks holds a part of the sum
                with torch.no_grad(), self.compute_loss_context_manager():
                    loss = self.compute_loss(
                        model, self._prepare_inputs(batch), num_items_in_batch=evaluated.items
                    ).mean()
            else:
                if batch.has_images:  # the tower's output has no row for each sample
                    usual = getattr(self.model.config, "keys_to_ignore_at_inference", ["cache"])
                    ignore_keys = [*(usual if ignore_keys is None else ignore_keys), "image_outputs"]
                loss, logits, labels = super().prediction_step(model, batch, False, ignore_keys)
                if objective.has_scalar_head and logits is not None:  # a pair's label is its chosen side's number
                    labels = to_device(batch.get("label", [0] * len(logits)), logits.device)
        if loss is not None and fresh:
            self._eval_loss.add({"loss": loss if returns_mean else loss * degree}, count / degree)
        if fresh < rows and not prediction_loss_only:
            logits, labels = recursively_apply(repeats.filled, (logits, labels), rows)
        return loss, logits, labels

    def hyperparameter_search(
        self,
        hp_space: Any = None,
        compute_objective: Callable[[dict[str, float]], float] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As `Trainer.hyperparameter_search`. Its default objective sums all metrics, so stored ones are left out."""
        return super().hyperparameter_search(hp_space, compute_objective or self._default_objective, *args, **kwargs)

    def _default_objective(self, metrics: dict[str, float]) -> float:
        kept = {name: value for name, value in metrics.items() if name not in self._stored_eval_keys}
        return default_compute_objective({name: value for name, value in kept.items() if not name.endswith(_NO_SCORE)})

    @property
    def _overrides_orpo_helpers(self) -> bool:
        return self._is_users("orpo_concatenate_inputs", "orpo_compute_custom_loss", "orpo_compute_logps")

    def _models_own_loss(self, model: nn.Module, micro_batch: MicroBatch) -> tuple[Tensor, ModelOutput]:
        takes_count = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        compute_loss = super().compute_loss

        def without_factor_for_ranks(inputs: dict[str, Any], count: Tensor | int) -> tuple[Tensor, ModelOutput]:
            loss, outputs = compute_loss(model, inputs, True, count)
            has_factor = takes_count and self.args.average_tokens_across_devices
            factor = self.accelerator.num_processes // self.get_tp_size() if has_factor else 1
            return loss if factor == 1 else loss / factor, outputs

        is_models = self.compute_loss_func is None
        return models_own.own_loss(model, micro_batch, without_factor_for_ranks, takes_count, is_models)

    def _around_compute_loss(self, micro_batch: MicroBatch, factor: int = 1) -> AbstractContextManager[None]:
        """The stock step has no hook before or after `compute_loss`, and an override must not lose the factor."""
        compute_loss, is_users = self.compute_loss, self._has_own_loss

        def wrapped(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            # These inputs are on the device. They are copied, since a subclass may pop keys.
            step = micro_batch._replace(inputs=Batch(inputs if isinstance(inputs, Mapping) else {}), shared_sums=[])

            def with_count(count: Tensor | int | None) -> Any:
                watched: dict[str, Any] = {} if count is step.items else {"num_items_in_batch": count}
                return compute_loss(model, Batch.of(inputs), *args, **kwargs | watched)

            if is_users and self._counts(inputs):
                must_unpad = self.args.padding_free and not step.inputs.is_packed
                with refusing_padded_calls(model) if must_unpad else nullcontext():
                    loss = guarded_loss(with_count, model, step, self._starts_watching_count(step))
            else:
                with in_micro_batch(step):
                    loss = compute_loss(model, inputs, *args, **kwargs)
            if step.shared_sums:  # each rank has the gradient of its own tokens, but the value of the whole row
                loss = loss - loss.detach() * (1 - 1 / self._ranks.sequence_degree)
            return loss if factor == 1 else loss * factor

        is_scaled = {} if micro_batch.items is None else {"loss_is_scaled_for_ga": True}
        return shadowed(self, compute_loss=wrapped, **is_scaled)

    def _starts_watching_count(self, step: MicroBatch) -> bool:
        is_part = self.model.training and (self.args.world_size > 1 or self.current_gradient_accumulation_steps > 1)
        counts_itself = self._is_users("training_step", "get_batch_samples", "_get_num_items_in_batch")
        watches = self._watches_count and is_part and isinstance(step.items, Tensor) and not counts_itself
        self._watches_count &= not watches
        return bool(watches)

    @property
    def _returns_mean(self) -> bool:
        """Whether a subclass says, in either of the stock Trainer's two ways, that its loss is a plain mean."""
        if self.loss_is_scaled_for_ga is not None:
            return not self.loss_is_scaled_for_ga
        return bool(self._model_takes_count and not self.model_accepts_loss_kwargs and not self.compute_loss_func)

    @property
    def _adds_up(self) -> bool:
        """Whether the losses of a micro-batch's parts add up to its own. An edit of a shard would not reach them."""
        may_edit_shards = self.args.sequence_parallel_degree > 1 and self._is_users("training_step")
        return self._counts({"labels": torch.empty(0)}) and not self._returns_mean and not may_edit_shards

    def _counts(self, inputs: object) -> bool:
        """Whether this batch falls under the sum-over-count contract. Any other is the stock Trainer's business."""
        if not isinstance(inputs, Mapping):
            return False
        batch = Batch.of(inputs)
        stock_parallel = getattr(self.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
        countable = batch.has_targets or self._is_users("count_items")
        is_ours = countable and self.args.n_gpu <= 1 and not stock_parallel and self._trains_a_decoder
        return batch.is_packed or is_ours


def _micro_batch(inputs: Inputs, count: Tensor | int | None) -> MicroBatch:
    """An override that does not pass the count on still gets a loss that is scaled for its step."""
    step = current_micro_batch()
    return MicroBatch(Batch.of(inputs), step.items if count is None and step else count)
