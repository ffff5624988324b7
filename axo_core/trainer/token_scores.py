"""What a subclass's own `compute_loss` is built from: scores of tokens, and their sums over samples."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from axo_core.batch.micro_batch import current_micro_batch
from axo_core.batch.sums import response_sums, sample_sums
from axo_core.batch.targets import targets_of
from axo_core.model.structure import unwrapped
from axo_core.objectives.sft import Sft
from axo_core.options import number
from axo_core.parallel.collectives import shared_sum
from axo_core.trainer.scorers import Scorers
from axo_kernels.soft import ENTROPY, LOGPROB, SELECTED, Terms


class TokenScores(NamedTuple):
    """Each is laid out as `shift_labels`, is 0 where there is no target, and is None unless it was asked for."""

    logprobs: Tensor
    entropy: Tensor | None
    selected: Tensor | None
    hidden_states: Tensor | None


class TokenScoring(Scorers):
    def token_logprobs(self, model: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
        """Each target's log-probability, shaped as `shift_labels` and 0 at -100, without building logits."""
        return self._token_values(model, inputs)

    def token_scores(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        temperature: float = 1.0,
        entropy: bool = False,
        token_ids: Tensor | None = None,
        hidden_states: bool = False,
    ) -> TokenScores:
        """More of each target than `token_logprobs` gives, at this temperature, from one fused, differentiable pass."""
        number("temperature", temperature, positive=True)
        shape, targets = None if token_ids is None else token_ids.shape, targets_of(inputs)
        if shape is not None and (len(shape) != 3 or shape[:2] != targets.shape):
            raise ValueError(f"token_ids is {tuple(shape)}, but must be [rows, tokens, k] for {tuple(targets.shape)}.")
        terms = Terms(temperature, entropy, None if token_ids is None else token_ids.long(), tempers_all=True)
        values = self._token_values(model, inputs, terms=terms, hidden_states=hidden_states)
        end = SELECTED + (0 if shape is None else shape[2])
        return TokenScores(
            values[..., LOGPROB],
            values[..., ENTROPY] if entropy else None,
            None if shape is None else values[..., SELECTED:end],
            values[..., end:] if hidden_states else None,
        )

    def _token_values(self, model: nn.Module, inputs: Mapping[str, Any], **wishes: Any) -> Tensor:
        scores = self._scorer(model, inputs).score(model, inputs, fuse=self.args.fused_loss is not False, **wishes)
        if isinstance(objective := self._get_objective(), Sft):
            logprobs = scores.values[..., LOGPROB] if wishes else scores.values
            self._record(model, objective.loss(inputs, scores._replace(values=logprobs))[1], objective.count(inputs))
        return scores.values

    def sample_sums(self, values: Tensor, inputs: Mapping[str, Any], by: str = "sample") -> Tensor:
        """Each sample's sum of `values`, [samples]; or each response's, [groups, k]. A sum covers the whole sample."""
        if values.shape != inputs["input_ids"].shape:
            raise ValueError(f"sample_sums takes a tensor shaped as `shift_labels`, but got {tuple(values.shape)}.")
        if by not in ("sample", "response") or (by == "response" and "pair_roles" not in inputs):
            raise ValueError(f'by is "sample", or "response" for a packed batch of groups; got {by!r}.')
        values = values if values.is_floating_point() else values.float()
        if by == "sample":
            sums = sample_sums(values, inputs, shared_sum)
        else:
            sums = response_sums(values, inputs, shared_sum)[: inputs["segments"].samples, 1:]
        step = current_micro_batch()
        if step and step.shared_sums is not None and getattr(inputs.get("segments"), "exchange", None):
            step.shared_sums.append(sums.detach())
        return sums

    def _record(self, model: nn.Module, metrics: Mapping[str, Tensor], items: Tensor | int) -> None:
        if unwrapped(model) is unwrapped(self.model):  # and not a subclass's teacher
            self.store_metrics(metrics, "train" if self.model.training else "eval", items)
