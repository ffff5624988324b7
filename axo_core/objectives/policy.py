"""Policy losses: objectives with a term for each token of the completions that the model itself has sampled."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.host import on_host
from axo_core.batch.sums import sample_sums
from axo_core.devices import forked_rng, to_device
from axo_core.labels import IGNORE
from axo_core.objectives.base import Metrics, Objective, Scores, Statistic, Unit, losses_and_metrics
from axo_kernels.soft import ENTROPY, LOGPROB, Head, Terms

MEANS = ("tokens", "completions", "max_length")


@dataclass(frozen=True)
class Tokens:
    """A micro-batch's completion tokens, end to end. Each field is [tokens], and at the temperature of the rollouts.

    Attributes:
        logp, ref_logp: the token's log-probability under the model, and under the reference.
        old_logp: under the weights that sampled it. In the first iteration that is `logp` without its gradient.
        advantage: that of its completion.
        entropy: of the distribution that predicts it, with a gradient.
        completion_mean: gives each token the mean of some [tokens] values over its completion.
    """

    logp: Tensor
    old_logp: Tensor
    advantage: Tensor
    completion_mean: Callable[[Tensor], Tensor] = field(repr=False)
    _ref_logp: Tensor | None = field(default=None, repr=False)
    _entropy: Tensor | None = field(default=None, repr=False)

    @property
    def ref_logp(self) -> Tensor:
        if self._ref_logp is None:
            raise ValueError("The objective reads ref_logp. Declare it with @token_objective(reference=True).")
        return self._ref_logp

    @property
    def entropy(self) -> Tensor:
        if self._entropy is None:
            raise ValueError("The objective reads entropy. Declare it with @token_objective(entropy=True).")
        return self._entropy


class PolicyObjective(Objective):
    """Each sample of its batches is a prompt with one completion, as rollouts/micro_batches.py lays them out.

    Attributes:
        entropy: whether it reads `Tokens.entropy`.
        mean_over: what the step's summed loss is divided by. `tokens`: all its completions' tokens. `completions`:
            their number, once each completion's sum is a mean. `max_length`: their number times the longest allowed.
    """

    unit = Unit.RESPONSE
    is_online = True
    entropy = False
    mean_over = "tokens"
    columns = {  # noqa: RUF012 - as the base class declares it
        "advantage": ColumnKind.SAMPLE,
        "counted_tokens": ColumnKind.SAMPLE,
        "counted_completions": ColumnKind.SAMPLE,
        "old_logp": ColumnKind.TARGET,
        "ref_logp": ColumnKind.TARGET,
        "rollout_temperature": ColumnKind.MEDIA,
        "max_completion_length": ColumnKind.MEDIA,
    }

    @abstractmethod
    def token_losses(self, tokens: Tokens) -> tuple[Tensor, Metrics]:
        """Each token's loss and metrics: [tokens]."""

    def count(self, batch: Batch) -> Tensor:
        tokens, completions = counted(batch)
        if self.mean_over == "tokens":
            return tokens.sum()
        each: int = batch["max_completion_length"] if self.mean_over == "max_length" else 1
        return completions.sum() * each

    def terms(self, batch: Batch, teacher: Head | None) -> Terms:
        return Terms(batch["rollout_temperature"], entropy=True, tempers_all=True, trains_logprob_only=not self.entropy)

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, dict[str, Statistic]]:
        lengths, _ = counted(batch)
        targets = _Targets(batch, scores.targets)
        logp, entropy = targets.of(scores.values[..., LOGPROB]), targets.of(scores.values[..., ENTROPY])
        tokens = Tokens(
            logp=logp,
            old_logp=targets.of(batch["shift_old_logp"]) if "shift_old_logp" in batch else logp.detach(),
            advantage=batch["advantage"].to(logp.dtype)[targets.owners],
            completion_mean=lambda values: (targets.sums(values) / lengths.clamp(min=1))[targets.owners],
            _ref_logp=targets.of(batch["shift_ref_logp"]) if self.reference else None,
            _entropy=entropy if self.entropy else None,
        )
        losses, metrics = self.token_losses(tokens)
        sums = targets.sums(losses)
        total = (sums / lengths.clamp(min=1) if self.mean_over == "completions" else sums).sum()

        metric_sums = {name: targets.sums(values.detach().to(logp.dtype)) for name, values in metrics.items()}
        mean_entropy = mean(targets.sums(entropy.detach()), targets.sums(torch.ones_like(entropy)))
        return total, {"entropy": mean_entropy, **self.summarise(metric_sums, batch)}

    def summarise(self, sums: Metrics, batch: Batch) -> dict[str, Statistic]:
        """What to log, from each sample's sums of the metrics. A token that was not computed counts as 0."""
        lengths, _ = counted(batch)
        return {name: mean(each, lengths) for name, each in sums.items()}


def counted(batch: Batch) -> tuple[Tensor, Tensor]:
    """The tokens and the completions that each sample counts as: [samples]. One stands for all that are left out."""
    samples = batch.segments.samples
    return batch["counted_tokens"][:samples], batch["counted_completions"][:samples]


def mean(sums: Tensor, counts: Tensor) -> Statistic:
    return Statistic(sums.sum() / counts.sum(), counts.sum())


class _Targets:
    """Goes between a batch's layout, its [tokens] targets, and its samples. It causes no host sync."""

    def __init__(self, batch: Batch, targets: Tensor) -> None:
        self.batch, self.shape = batch, targets.shape
        self.indices = to_device((on_host(batch).targets.flatten() != IGNORE).nonzero()[:, 0], targets.device)
        self.owners = self.of(batch["sample_ids"])

    def of(self, laid_out: Tensor) -> Tensor:
        return laid_out.flatten().index_select(0, self.indices)

    def sums(self, values: Tensor) -> Tensor:
        """Over each sample, also where other ranks hold part of it."""
        laid_out = values.new_zeros(self.shape.numel()).index_copy(0, self.indices, values)
        return sample_sums(laid_out.view(self.shape), self.batch)


TokenLoss = Callable[[Tokens], Tensor | tuple[Tensor, Metrics]]


@dataclass(frozen=True)
class TokenObjective(PolicyObjective):
    """A function of the user's as an objective. It can still be called as that function."""

    function: TokenLoss
    reference: bool = False
    entropy: bool = False
    mean_over: str = "tokens"
    skips_zero_advantages: bool = False

    def __post_init__(self) -> None:
        if self.mean_over not in MEANS:
            raise ValueError(f"mean_over must be one of {', '.join(MEANS)}; got {self.mean_over!r}.")

    def __call__(self, tokens: Tokens) -> Tensor | tuple[Tensor, Metrics]:
        return self.function(tokens)

    def token_losses(self, tokens: Tokens) -> tuple[Tensor, Metrics]:
        return losses_and_metrics(self.function(tokens), len(tokens.logp), "token")

    def check(self, device: torch.device) -> None:
        """Try the function on a made-up completion, so that a mistake shows before any work."""
        logp = -torch.arange(1.0, 6.0, device=device)
        tokens = Tokens(
            logp=logp,
            old_logp=logp * 1.1,
            advantage=torch.zeros_like(logp),
            completion_mean=lambda values: values.mean().expand_as(values),
            _ref_logp=logp / 2 if self.reference else None,
            _entropy=-logp if self.entropy else None,
        )
        with forked_rng(device):
            losses, _ = self.token_losses(tokens)
        if self.skips_zero_advantages and losses.any():
            raise ValueError("The objective has a loss where the advantage is 0. Remove skip_zero_advantages=True.")


def token_objective(
    function: TokenLoss | None = None,
    *,
    reference: bool = False,
    entropy: bool = False,
    mean_over: str = "tokens",
    skip_zero_advantages: bool = False,
) -> Any:
    """Make a policy loss of a function from `Tokens` to [tokens] losses, or to those and a dict of such metrics.

    Args:
        reference: whether it reads `ref_logp`.
        entropy: whether it reads `entropy`.
        mean_over: `tokens` for the mean over the step's tokens, `completions` for the mean of each completion's mean,
            or `max_length` for the sum over completions × `max_completion_length`.
        skip_zero_advantages: whether its loss is 0 where the advantage is, so that those completions need no pass.
    """

    def make(function: TokenLoss) -> TokenObjective:
        return TokenObjective(function, reference, entropy, mean_over, skip_zero_advantages)

    return make if function is None else make(function)
