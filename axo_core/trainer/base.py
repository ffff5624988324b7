"""What the two halves of AxolotlTrainer, its loaders and its loss, both build on."""

from typing import Any

from transformers import Trainer

from axo_core.objectives import objective_of
from axo_core.objectives.base import Objective

_OURS = ("axo_core.", "transformers.")


class TrainerBase(Trainer):
    args: Any
    model: Any
    # Private, and named as ours: a subclass may use `objective` and `teacher_model` for its own ends.
    _axo_objective: Objective | None = None
    _axo_teacher: Any = None
    _axo_ref_model: Any = None

    def _get_objective(self) -> Objective:
        """Made anew from the arguments, which a callback may change during a run."""
        return self._axo_objective or objective_of(self.args)

    def _is_users(self, *methods: str) -> bool:
        """Whether a subclass or the instance has replaced one of these methods."""
        owners = (getattr(getattr(self, name, self._is_users), "__module__", None) or "" for name in methods)
        return not all(owner.startswith(_OURS) for owner in owners)

    @property
    def _has_own_loss(self) -> bool:
        own = any("compute_loss" in vars(cls) for cls in type(self).__mro__ if not cls.__module__.startswith(_OURS))
        return own or self._is_users("compute_loss", "orpo_compute_loss")

    @property
    def _trains_on_segments(self) -> bool:
        return self._axo_objective is not None or self.args.trains_on_segments

    @property
    def _uses_segments(self) -> bool:
        return self._axo_objective is not None or self.args.uses_segments
