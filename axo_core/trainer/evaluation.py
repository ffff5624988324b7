"""An evaluation loss that weights every target, or group, alike, whatever the batch size and the ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput, default_compute_objective

from axo_core.batch.micro_batch import MicroBatch, in_micro_batch
from axo_core.batch.padded import with_offered_keys
from axo_core.batch.targets import has_targets
from axo_core.data.layouts import has_length
from axo_core.labels import IGNORE
from axo_core.overrides import shadowed
from axo_core.trainer.loss import Loss
from axo_core.trainer.metrics import MetricBuffer
from axo_core.trainer.mixins.sequence_parallel import SequenceParallelMixin

_NO_SCORE = ("model_preparation_time", "num_input_tokens_seen")


class Evaluation(Loss, SequenceParallelMixin):
    _eval_loss: MetricBuffer | None = None
    _stored_eval_keys: frozenset[str] = frozenset()

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        losses, options = MetricBuffer(), (description, prediction_loss_only, ignore_keys, metric_key_prefix)
        with shadowed(self, _eval_loss=losses, _eval_loader=dataloader):
            output = super().evaluation_loop(dataloader, *options)
        assert output.metrics is not None
        output.metrics.update({f"{metric_key_prefix}_{name}": mean for name, mean in losses.drain().items()})
        output.metrics.update(stored := self._drain("eval", f"{metric_key_prefix}_"))
        self._stored_eval_keys |= set(stored)
        return output

    def hyperparameter_search(self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kw: Any) -> Any:
        """As `Trainer.hyperparameter_search`. Its default objective sums all metrics, so stored ones are left out."""
        return super().hyperparameter_search(hp_space, compute_objective or self._default_objective, *args, **kw)

    def _default_objective(self, metrics: dict[str, float]) -> float:
        kept = {name: value for name, value in metrics.items() if name not in self._stored_eval_keys}
        return default_compute_objective({name: value for name, value in kept.items() if not name.endswith(_NO_SCORE)})

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        self._check_model(model, inputs)
        if not self._counts(inputs):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        rows, fresh = self._fresh_rows(inputs, vars(self).get("_eval_loader"))
        if fresh < rows:  # a rank with none still runs one, because the others may wait for it in the model
            inputs = {name: x[: max(fresh, 1)] if has_length(x, rows) else x for name, x in inputs.items()}
        count = torch.as_tensor(self.count_items(with_offered_keys(inputs)), device=self.args.device)
        divisor = torch.where(count == 0, 1, count)
        loss: Tensor | None
        evaluated = MicroBatch({}, divisor, is_repeat=not fresh)
        for_loss = evaluated._replace(items=None) if self._returns_mean else evaluated
        with in_micro_batch(evaluated), self._around_compute_loss(for_loss):
            if prediction_loss_only:
                loss, logits, labels = self._loss_alone(model, self._shard(inputs), divisor), None, None
            else:
                loss, logits, labels = super().prediction_step(model, inputs, False, ignore_keys)
        if self._eval_loss is not None and loss is not None and fresh:
            # The ranks that share a row each hold a part of its sum.
            degree = self.get_cp_size() if prediction_loss_only and "segments" in inputs else 1
            whole = loss if self._returns_mean else loss * degree
            self._eval_loss.add({"loss": whole}, count / degree)
        if fresh < rows and not prediction_loss_only:
            logits, labels = recursively_apply(lambda x: _with_rows(x, rows), (logits, labels))
        return loss, logits, labels

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        return super().get_batch_samples(map(self._without_repeats, epoch_iterator), num_batches, device)

    def _without_repeats(self, batch: Any) -> Any:
        """A sample that only fills up an epoch's last padded step is not trained a second time."""
        loader = self.accelerator.gradient_state.active_dataloader
        if loader is None or not self._counts(batch) or "segments" in batch or not has_targets(batch):
            return batch
        order = getattr(getattr(loader.batch_sampler, "batch_sampler", None), "sampler", None)
        if order is not None and len(order) != loader.total_dataset_length:  # accelerate's remainder is the dataset's
            return batch
        rows, fresh = self._fresh_rows(batch, loader)
        if fresh == rows:
            return batch
        kept = {name: x[: max(fresh, 1)] if has_length(x, rows) else x for name, x in batch.items()}
        for name in () if fresh else kept.keys() & {"labels", "shift_labels"}:  # the others wait for it in the model
            kept[name] = torch.full_like(kept[name], IGNORE)
        if not fresh and "sample_ids" in kept:
            kept["sample_ids"] = torch.full_like(kept["sample_ids"], -1)
        return type(batch)(kept)

    def _shard(self, batch: Any) -> Any:
        return super()._shard(self._with_objectives_columns(batch) if isinstance(batch, Mapping) else batch)

    def _loss_alone(self, model: nn.Module, inputs: Any, divisor: Tensor) -> Tensor:
        """The stock step always asks for logits; this one does not, so the loss is fused."""
        inputs = self._prepare_inputs(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            loss: Any = self.compute_loss(model, inputs, num_items_in_batch=divisor)
        mean: Tensor = loss.detach().mean()
        return mean

    def _fresh_rows(self, batch: Mapping[str, Any], loader: Any) -> tuple[int, int]:
        """The batch's rows, and how many of them are not repeats with which accelerate fills up the last step."""
        rows = next((len(x) for x in batch.values() if isinstance(x, Tensor) and x.ndim), 1)
        state = self.accelerator.gradient_state
        mine = loader is not None and state.active_dataloader is loader
        if self.args.world_size == 1 or not mine or not state.end_of_dataloader or state.remainder <= 0:
            return rows, rows
        return rows, min(rows, max(0, state.remainder - self.args.process_index * rows))


def _with_rows(x: Tensor, rows: int) -> Tensor:
    """Ranks gather equal shapes, and the filling is cut off afterwards."""
    return x if x.ndim == 0 else torch.cat([x, x[:1].expand(max(0, rows - len(x)), *x.shape[1:])])
