"""ORPO (Hong, Lee and Thorne, 2024): the chosen response's NLL, plus a penalty on the odds of the rejected one."""

import torch
from torch import Tensor
from torch.nn import functional

# A mean log-probability of exactly 0 has infinite odds. float32 resolves nothing between this and 0.
_NEAREST_TO_CERTAIN = -1e-10


def pair_sums(logprobs: Tensor, members: Tensor, owners: Tensor, pairs: int) -> Tensor:
    """For each pair and each set of targets, their log-probabilities' sum and their number: [2, sets, pairs].

    Args:
        logprobs: [tokens].
        members: [sets, tokens], whether a token's target is in the set.
        owners: [tokens], each token's pair; any value where it is in no set.
    """
    # A dense product, because index_add is not deterministic on CUDA.
    one_hot = (owners[:, None] == torch.arange(pairs, device=owners.device)).to(logprobs.dtype)
    values = torch.stack([torch.where(members, logprobs, 0), members.to(logprobs.dtype)])
    return (values.unsqueeze(-1) * one_hot).sum(-2)


def orpo_losses(chosen: Tensor, rejected: Tensor, nll: Tensor, alpha: float) -> tuple[Tensor, dict[str, Tensor]]:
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
