"""ORPO (Hong, Lee and Thorne, 2024): the chosen response's NLL, plus a penalty on the odds of the rejected one."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from axo_core.objectives.base import Metrics
from axo_core.objectives.sequence import GroupObjective, Responses
from axo_core.options import number, option

# A mean log-probability of exactly 0 has infinite odds. float32 resolves nothing between this and 0.
_NEAREST_TO_CERTAIN = -1e-10


@dataclass
class Orpo(GroupObjective):
    orpo_alpha: float | None = option(
        None, "Weight of the odds-ratio term. Setting it trains ORPO on preference pairs."
    )
    orpo_nll_on_prompt: bool = option(True, "Whether ORPO's NLL term covers the prompt.")
    setting = "orpo_alpha"
    pairs = True
    disables_dropout = False
    has_orpo_hooks = True

    def __post_init__(self) -> None:
        alpha = number("orpo_alpha", self.orpo_alpha)
        if alpha is None:
            raise ValueError("ORPO needs orpo_alpha, such as 0.1.")
        self.alpha, self.trains_prompt = alpha, self.orpo_nll_on_prompt

    def group_losses(self, responses: Responses) -> tuple[Tensor, Metrics]:
        chosen, rejected = (responses.logp / responses.num_tokens.clamp(min=1)).unbind(1)
        likelihood = chosen
        if self.trains_prompt and responses._prompt is not None:
            logp, tokens = responses._prompt
            likelihood = (logp + responses.logp[:, 0]) / (tokens + responses.num_tokens[:, 0]).clamp(min=1)
        return orpo_losses(chosen, rejected, -likelihood, self.alpha)


def orpo_losses(chosen: Tensor, rejected: Tensor, nll: Tensor, alpha: float) -> tuple[Tensor, Metrics]:
    """Each pair's loss and metrics, from the responses' mean log-probabilities and the chosen side's NLL: [pairs]."""
    chosen, rejected, nll = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (chosen, rejected, nll))
    log_odds = (chosen - rejected) - (_log_complement(chosen) - _log_complement(rejected))
    ratio = functional.logsigmoid(log_odds)
    metrics = {
        "chosen_geometric_mean": chosen,
        "rejected_geometric_mean": rejected,
        "log_odds": log_odds,
        "log_odds_ratio": ratio,
        "nll_loss": nll,
        "rewards/accuracies": (chosen > rejected).to(chosen.dtype),
        "rewards/margins": alpha * (chosen - rejected),
    }
    return nll - alpha * ratio, {name: values.detach() for name, values in metrics.items()}


def _log_complement(logprob: Tensor) -> Tensor:
    """log(1 - p), accurate as p nears 0 or 1."""
    return torch.log(-torch.expm1(logprob.clamp(max=_NEAREST_TO_CERTAIN)))
