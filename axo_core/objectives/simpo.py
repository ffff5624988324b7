"""SimPO (Meng, Xia and Chen, 2024): a margin between mean log-probabilities, with no reference."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from axo_core.objectives.base import Metrics
from axo_core.objectives.sequence import GroupObjective, Responses, preference_metrics
from axo_core.options import check_numbers, option


@dataclass
class Simpo(GroupObjective):
    simpo_beta: float = option(2.0, "SimPO's scale of the mean log-probabilities.")
    simpo_gamma: float = option(0.5, "The margin that SimPO asks for between the scaled rewards.")
    setting = "objective='simpo'"
    learning_rates = (1e-6, 1e-5)
    pairs = True

    def __post_init__(self) -> None:
        check_numbers(self, "simpo_beta", positive=True)
        check_numbers(self, "simpo_gamma")

    def group_losses(self, responses: Responses) -> tuple[Tensor, Metrics]:
        means = responses.logp / responses.num_tokens.clamp(min=1)
        rewards = self.simpo_beta * means
        margin = rewards[:, 0] - rewards[:, 1]
        return -logsigmoid(margin - self.simpo_gamma), preference_metrics(rewards, means)
