"""DPO (Rafailov et al., 2023), with the hinge loss of SLiC and the squared loss of IPO."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid

from axo_core.objectives.base import Metrics
from axo_core.objectives.sequence import Responses, preference_metrics, sequence_objective
from axo_core.options import check_numbers, option

_LOSS_TYPES = ["sigmoid", "hinge", "ipo"]


@dataclass
class Dpo:
    dpo_beta: float = option(0.1, "DPO's scale of the log-ratios: higher keeps the model nearer its reference.")
    dpo_loss_type: str = option("sigmoid", "DPO's loss on the margin.", choices=_LOSS_TYPES)
    dpo_label_smoothing: float = option(0.0, "The share of preferences that DPO's sigmoid loss takes to be flipped.")
    dpo_nll_weight: float = option(0.0, "Weight of the chosen response's mean NLL in DPO's loss.")
    setting = "objective='dpo'"

    def __post_init__(self) -> None:
        check_numbers(self, "dpo_beta", positive=True)
        check_numbers(self, "dpo_label_smoothing", at_most=0.5)
        check_numbers(self, "dpo_nll_weight")
        if self.dpo_loss_type not in _LOSS_TYPES:
            raise ValueError(f"dpo_loss_type must be one of {', '.join(_LOSS_TYPES)}; got {self.dpo_loss_type!r}.")
        if self.dpo_label_smoothing and self.dpo_loss_type != "sigmoid":
            raise ValueError(f"dpo_label_smoothing would have no effect with dpo_loss_type={self.dpo_loss_type!r}.")

    def objective(self) -> Any:
        return sequence_objective(self.losses, reference=True, pairs=True)

    def losses(self, r: Responses) -> tuple[Tensor, Metrics]:
        beta, flipped, tokens = self.dpo_beta, self.dpo_label_smoothing, r.num_tokens.clamp(min=1)
        ratios = r.logp - r.ref_logp
        chosen, rejected = (ratios / tokens if self.dpo_loss_type == "ipo" else ratios).unbind(1)
        margin = chosen - rejected
        if self.dpo_loss_type == "ipo":
            losses = (margin - 1 / (2 * beta)).square()
        elif self.dpo_loss_type == "hinge":
            losses = (1 - beta * margin).relu()
        else:
            losses = -(1 - flipped) * logsigmoid(beta * margin) - flipped * logsigmoid(-beta * margin)
        return losses - self.dpo_nll_weight * (r.logp / tokens)[:, 0], preference_metrics(beta * ratios, r.logp)
