"""Every loss is a local sum over the step's global count, so the layout of a step never changes its gradient."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils.generic import ModelOutput

from axo_core.batch.batch import Batch, MicroBatch
from axo_core.batch.collator import PackedCollator
from axo_core.batch.last_tokens import with_last_tokens
from axo_core.batch.sharding import shard_batch
from axo_core.batch.sums import response_sums
from axo_core.batch.wrappers import rows_of
from axo_core.devices import to_device
from axo_core.loss.metrics import MetricBuffers
from axo_core.loss.providers import ScoreProvider
from axo_core.loss.reading import read_in_passes
from axo_core.loss.runner import Runner
from axo_core.model.forward import ScoreRequest
from axo_core.model.structure import text_config, unwrapped
from axo_core.objectives.base import Objective, Statistic
from axo_core.parallel.ranks import Ranks
from axo_kernels.soft import ENTROPY, LOGPROB, SELECTED, Terms

StoreMetrics = Callable[[Mapping[str, object], str, Tensor | int], None]


class TokenScores(NamedTuple):
    """Each is laid out as `shift_labels`, is 0 where there is no target, and is None unless it was asked for."""

    logprobs: Tensor
    entropy: Tensor | None
    selected: Tensor | None
    hidden_states: Tensor | None


@dataclass(frozen=True)
class LossEngine:
    """From a step's batches to its loss: `count` them, `prepare` them, and take the `loss` of each."""

    runner: Runner
    providers: Sequence[ScoreProvider] = ()
    store_metrics: StoreMetrics = field(default_factory=lambda: MetricBuffers().store)

    @property
    def objective(self) -> Objective:
        return self.runner.objective

    def count(self, items: Iterable[float | Tensor], over_ranks: bool = True) -> Tensor:
        """What a step's summed losses are divided by, from the items of each of this replica's micro-batches."""
        total = to_device(torch.as_tensor(sum(items)), self.runner.device)
        if over_ranks and self.runner.ranks.size > 1:
            total = self.runner.ranks.sum(total).float()
        return torch.where(total == 0, 1, total)

    def prepare(self, batches: list[Batch]) -> list[Batch]:
        """A step's batches with all that needs whole rows, and then cut to this rank's share."""
        return [shard_batch(batch, self.runner.ranks) for batch in self.as_step(batches, self.runner.ranks)]

    def as_step(self, batches: Iterable[Batch], ranks: Ranks) -> list[Batch]:
        """Whole rows, with what the providers and the objective add to the batches that `ranks` have in one step."""

        def logprobs(batch: Batch) -> Tensor:
            inputs = send_to_device(self.objective.model_inputs(batch), self.runner.device)
            return read_in_passes(self.runner, self.runner.model, inputs)

        return self.objective.annotate_step([self._annotated(batch) for batch in batches], logprobs, ranks)

    def loss(
        self, model: nn.Module, micro_batch: MicroBatch, logits: bool = False
    ) -> tuple[Tensor, ModelOutput | None]:
        """The objective's sum over the step's count. With `logits`, also the model's outputs, laid out as the batch."""
        objective, runner, batch = self.objective, self.runner, micro_batch.inputs
        has_padded_pairs = objective.counts_groups and not batch.is_packed  # as `predict` has them
        batch = self._annotated(self._packed(batch) if has_padded_pairs else batch)  # if `prepare` has not seen it
        if objective.sees_whole_step:
            (batch,) = self.as_step([batch], Ranks())
        inputs, items = self.objective.model_inputs(batch), objective.count(batch)
        heads = (provider.head(inputs, runner) for provider in self.providers)
        request = ScoreRequest(
            fuse=runner.fuses and not logits,
            reduce=objective.is_cross_entropy,
            loss=objective.forecast(batch),
            terms=objective.terms(batch, next(filter(None, heads), None)),
            logits=logits,
            padded=has_padded_pairs,
        )
        scores = runner.score(model, inputs, request)
        if objective.has_scalar_head:
            scores = scores._replace(values=_of_responses(scores.values, batch))
        total, metrics = objective.loss(batch, scores)
        self.record(model, metrics, items)
        if scores.auxiliary is not None:
            total = total + scores.auxiliary * items
        if objective.counts_groups and batch.is_shard:
            total = total / runner.ranks.sequence_degree  # every rank that shares the row holds the same sum
        loss = total / micro_batch.divisor(items)
        if logits and objective.has_scalar_head:
            return loss, SequenceClassifierOutput(loss=loss, logits=scores.values.flatten(1))
        if not logits or scores.outputs is None:
            return loss, None
        outputs = {**scores.outputs, "loss": loss}
        if has_padded_pairs:
            outputs["logits"] = outputs["logits"][: batch.segments.samples]
        return loss, type(scores.outputs)(**outputs)

    def predictions(self, model: nn.Module, batch: Batch) -> Tensor:
        """A scalar head's results for a padded batch that has no labels: [samples, labels]."""
        batch = self._annotated(self._packed(batch))
        return _of_responses(self.runner.score(model, batch, ScoreRequest(False)).values, batch).flatten(1)

    def token_scores(self, model: nn.Module, batch: Batch, terms: Terms, hidden_states: bool) -> TokenScores:
        ids, targets = terms.token_ids, batch.targets
        if ids is not None and (ids.ndim != 3 or ids.shape[:2] != targets.shape):
            shapes = f"{tuple(ids.shape)}, but must be [rows, tokens, k] for {tuple(targets.shape)}"
            raise ValueError(f"token_ids is {shapes}.")
        values = self.token_values(model, batch, terms, hidden_states)
        end = SELECTED + (0 if ids is None else ids.shape[2])
        return TokenScores(
            logprobs=values[..., LOGPROB],
            entropy=values[..., ENTROPY] if terms.entropy else None,
            selected=None if ids is None else values[..., SELECTED:end],
            hidden_states=values[..., end:] if hidden_states else None,
        )

    def record(self, model: nn.Module, metrics: Mapping[str, Tensor | Statistic], items: Tensor | int) -> None:
        if unwrapped(model) is not self.runner.model:  # a subclass's teacher
            return
        kind = "train" if self.runner.model.training else "eval"
        self.store_metrics({name: x for name, x in metrics.items() if not isinstance(x, Statistic)}, kind, items)
        for name, statistic in metrics.items():
            if isinstance(statistic, Statistic):
                self.store_metrics({name: (statistic.value, statistic.reduction)}, kind, statistic.weight)

    def token_values(
        self, model: nn.Module, batch: Batch, terms: Terms | None = None, hidden_states: bool = False
    ) -> Tensor:
        """Log-probabilities, or `terms`, for a subclass's own loss. The cross-entropy's metrics are logged too."""
        if self.objective.has_scalar_head:
            raise ValueError(
                "A scalar head gives no log-probabilities. Pass an Objective with `head = HeadKind.SCALAR`."
            )
        request = ScoreRequest(self.runner.demands.fused_loss is not False, terms=terms, hidden_states=hidden_states)
        scores = self.runner.score(model, self.objective.model_inputs(batch), request)
        if self.objective.is_cross_entropy:
            logprobs = scores.values if terms is None else scores.values[..., LOGPROB]
            _, metrics = self.objective.loss(batch, scores._replace(values=logprobs))
            self.record(model, metrics, self.objective.count(batch))
        return scores.values

    def _packed(self, batch: Batch) -> Batch:
        rows = rows_of(send_to_device(batch, "cpu"))
        packed: Batch = send_to_device(PackedCollator(columns=self.objective.columns)(rows), self.runner.device)
        return packed

    def _annotated(self, batch: Batch) -> Batch:
        if batch.is_shard:
            return batch
        batch = batch.with_declared(self.objective.columns)
        if self.objective.has_scalar_head and batch.is_packed:
            batch = with_last_tokens(batch, getattr(text_config(self.runner.model), "pad_token_id", None))
        for provider in self.providers:
            batch = provider.annotate(batch, self.runner)
        return batch


def _of_responses(values: Tensor, batch: Batch) -> Tensor:
    """[groups, k, labels], from a scalar head's [rows, tokens, labels]."""
    return response_sums(values, batch)[: batch.segments.samples, 1:]


@dataclass
class AsOneStep:
    """An evaluation's loader, whose batches the objective first sees together. Their size then makes no difference."""

    loader: DataLoader[Batch]
    engine: LossEngine

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.engine.as_step(map(Batch.of, self.loader), self.engine.runner.ranks))

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def dataset(self) -> object:
        return self.loader.dataset
