"""What the two halves of AxolotlTrainer, its loaders and its loss, both build on."""

from typing import Any

from transformers import Trainer

from axo_core.objectives import objective_of
from axo_core.objectives.base import Objective


class TrainerBase(Trainer):
    args: Any
    model: Any

    def _get_objective(self) -> Objective:
        """Made anew from the arguments, which a callback may change during a run."""
        return objective_of(self.args)
