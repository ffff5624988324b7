"""DPO (Rafailov et al., 2023), with the hinge loss of SLiC and the squared loss of IPO."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from axo_core.objectives.base import Metrics
from axo_core.objectives.sequence import GroupObjective, Responses, preference_metrics
from axo_core.options import check_choice, check_numbers, option

_LOSS_TYPES = ["sigmoid", "hinge", "ipo"]


@dataclass
class Dpo(GroupObjective):
    dpo_beta: float = option(0.1, "DPO's scale of the log-ratios: higher keeps the model nearer its reference.")
    dpo_loss_type: str = option("sigmoid", "DPO's loss on the margin.", choices=_LOSS_TYPES)
    dpo_label_smoothing: float = option(0.0, "The share of preferences that DPO's sigmoid loss takes to be flipped.")
    dpo_nll_weight: float = option(0.0, "Weight of the chosen response's mean NLL in DPO's loss.")
    setting = "objective='dpo'"
    learning_rates = (1e-6, 1e-5)
    pairs = True
    reference = True

    def __post_init__(self) -> None:
        check_numbers(self, "dpo_beta", positive=True)
        check_numbers(self, "dpo_label_smoothing", at_most=0.5)
        check_numbers(self, "dpo_nll_weight")
        check_choice(self, "dpo_loss_type", _LOSS_TYPES)
        if self.dpo_label_smoothing and self.dpo_loss_type != "sigmoid":
            raise ValueError(f"dpo_label_smoothing would have no effect with dpo_loss_type={self.dpo_loss_type!r}.")

    def group_losses(self, responses: Responses) -> tuple[Tensor, Metrics]:
        beta, flipped, tokens = self.dpo_beta, self.dpo_label_smoothing, responses.num_tokens.clamp(min=1)
        ratios = responses.logp - responses.ref_logp
        chosen, rejected = (ratios / tokens if self.dpo_loss_type == "ipo" else ratios).unbind(1)
        margin = chosen - rejected
        if self.dpo_loss_type == "ipo":
            losses = (margin - 1 / (2 * beta)).square()
        elif self.dpo_loss_type == "hinge":
            losses = (1 - beta * margin).relu()
        else:
            losses = -(1 - flipped) * logsigmoid(beta * margin) - flipped * logsigmoid(-beta * margin)
        chosen_nll = -(responses.logp / tokens)[:, 0]
        return losses + self.dpo_nll_weight * chosen_nll, preference_metrics(beta * ratios, responses.logp)
