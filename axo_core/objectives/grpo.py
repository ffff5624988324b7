"""GRPO (Shao et al., 2024), with the means of DAPO and Dr. GRPO, the ratio of GSPO and the loss of CISPO."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from axo_core.batch.batch import Batch
from axo_core.objectives.base import Metrics, Statistic
from axo_core.objectives.policy import PolicyObjective, Tokens, counted, mean
from axo_core.options import check_choice, check_numbers, number, option

_MEAN_OVER = {"dapo": "tokens", "grpo": "completions", "dr_grpo": "max_length", "cispo": "tokens"}
_LEVELS = ["token", "sequence"]
_LOW, _HIGH = "clip_ratio/low_mean", "clip_ratio/high_mean"


@dataclass
class Grpo(PolicyObjective):
    grpo_loss_type: str = option("dapo", "GRPO's loss, and what it is a mean over.", choices=list(_MEAN_OVER))
    grpo_epsilon: float = option(0.2, "GRPO's probability ratio is clipped below at 1 minus this.")
    grpo_epsilon_high: float | None = option(
        None, "The ratio is clipped above at 1 plus this, and under cispo at this itself. Unset: grpo_epsilon."
    )
    grpo_importance_sampling_level: str = option(
        "token", "One ratio for each token, or for each completion as in GSPO.", choices=_LEVELS
    )
    grpo_beta: float = option(0.0, "Weight of the KL divergence from the reference in GRPO's loss.")
    setting = "objective='grpo'"
    learning_rates = (1e-6, 1e-5)

    def __post_init__(self) -> None:
        check_choice(self, "grpo_loss_type", _MEAN_OVER)
        check_choice(self, "grpo_importance_sampling_level", _LEVELS)
        check_numbers(self, "grpo_epsilon", at_most=1)
        check_numbers(self, "grpo_beta")
        high = number("grpo_epsilon_high", self.grpo_epsilon_high)
        self._high = self.grpo_epsilon if high is None else high
        self.mean_over = _MEAN_OVER[self.grpo_loss_type]
        self.reference = self.grpo_beta > 0
        self.skips_zero_advantages = not self.reference

    def token_losses(self, tokens: Tokens) -> tuple[Tensor, Metrics]:
        log_ratio, advantage = tokens.logp - tokens.old_logp, tokens.advantage
        is_by_sequence = self.grpo_importance_sampling_level == "sequence"
        ratio = (tokens.completion_mean(log_ratio) if is_by_sequence else log_ratio).exp()
        if self.grpo_loss_type == "cispo":
            losses = -ratio.clamp(max=self._high).detach() * advantage * tokens.logp
            metrics = {"cispo_clip_ratio": (ratio > self._high) & (advantage > 0)}
        else:
            least, most = 1 - self.grpo_epsilon, 1 + self._high
            losses = -torch.minimum(ratio * advantage, ratio.clamp(least, most) * advantage)
            is_low, is_high = (ratio < least) & (advantage < 0), (ratio > most) & (advantage > 0)
            metrics = {_LOW: is_low, _HIGH: is_high, "clip_ratio/region_mean": is_low | is_high}
        if not self.reference:
            return losses, metrics
        # Schulman's k3 estimate. Weighted by the token's ratio, its gradient is that of the reverse KL divergence.
        gap = tokens.ref_logp - tokens.logp
        kl = (gap.expm1() - gap) * log_ratio.exp()
        return losses + self.grpo_beta * kl, metrics | {"kl": kl}

    def summarise(self, sums: Metrics, batch: Batch) -> dict[str, Statistic]:
        """TRL's keys. With one ratio for each completion, it is completions that are clipped and counted."""
        lengths, completions = counted(batch)
        summary = super().summarise(sums, batch)
        clipped_shares = {name: each / lengths.clamp(min=1) for name, each in sums.items() if name != "kl"}
        if self.grpo_importance_sampling_level == "sequence":
            summary |= {name: mean(shares, completions) for name, shares in clipped_shares.items()}
        if _LOW in sums:  # a batch may have no completion, so each extreme starts from the other end
            lows = pad(clipped_shares[_LOW].where(completions > 0, 1), (0, 1), value=1)
            summary["clip_ratio/low_min"] = Statistic(lows, reduction="min")
            summary["clip_ratio/high_max"] = Statistic(pad(clipped_shares[_HIGH], (0, 1)), reduction="max")
        return summary
