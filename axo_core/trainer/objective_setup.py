"""The keywords `objective`, `ref_model` and `teacher_model`, and the moments at which the reference acts."""

import inspect
from pathlib import Path
from typing import Any, cast

from axo_core.batch.dataset import is_stream
from axo_core.model.dropout import without_dropout
from axo_core.model.frozen import frozen
from axo_core.objectives.distill import Distill
from axo_core.objectives.sequence import SequenceObjective, as_objective
from axo_core.trainer.evaluation import Evaluation
from axo_core.trainer.reference import Reference


class ObjectiveSetup(Evaluation):
    _axo_reference: Reference | None = None

    def __init__(self, *args: Any, objective: Any = None, **kwargs: Any) -> None:
        self._axo_objective = None if objective is None else as_objective(objective)
        # A trainer that is mixed in behind this one may have its own use for these names.
        behind = type(self).__mro__[type(self).__mro__.index(ObjectiveSetup) + 1 :]
        taken = {name for cls in behind for name in inspect.signature(cls.__init__).parameters}  # type: ignore[misc]
        ref_model, teacher = (
            None if name in taken else kwargs.pop(name, None) for name in ("ref_model", "teacher_model")
        )
        super().__init__(*args, **kwargs)
        chosen = self._get_objective()
        if objective is not None:
            self.args._check_objective(chosen)
        if isinstance(chosen, SequenceObjective):
            chosen.check(self.args.device)
        if ref_model is not None and not chosen.reference:
            raise ValueError("ref_model would have no effect: only dpo, or a function with reference=True, reads it.")
        if teacher is not None and not isinstance(chosen, Distill):
            raise ValueError("teacher_model would have no effect without objective='distill'.")
        self._axo_ref_model = (
            None if ref_model is None else frozen(ref_model, self.model, self.args.device, "ref_model")
        )
        self._axo_teacher = None if teacher is None else frozen(teacher, self.model, self.args.device, "teacher_model")
        self._drop_dropout(self.model)

    def _drop_dropout(self, model: Any) -> None:
        disabled = self.args.disable_dropout
        if self._get_objective().disables_dropout if disabled is None else disabled:
            without_dropout(model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model, self._axo_reference = super().call_model_init(*args, **kwargs), None
        self._drop_dropout(model)
        return model

    def _get_reference(self) -> Reference | None:
        """It takes its digest of the model when it is first asked for, so before any step or load."""
        if self._axo_reference is None and self._get_objective().reference:
            self._axo_reference = Reference(self, self._axo_ref_model)
        return self._axo_reference

    def _with_objectives_columns(self, batch: Any) -> Any:
        batch = super()._with_objectives_columns(batch)
        if "segments" not in batch or "ref_logp" in batch or (reference := self._get_reference()) is None:
            return batch
        return reference.add_to(batch, remember=not is_stream(self.train_dataset) or self.train_dataset is None)

    def _check_resume(self, folder: Path) -> None:
        cast(Any, super())._check_resume(folder)
        if self._runs_before_loading:
            self._score_reference(folder)

    def _describe_run(self, made_optimizer: bool, resumed: Path | None) -> None:
        cast(Any, super())._describe_run(made_optimizer, resumed)
        if resumed is None or not self._runs_before_loading:
            self._score_reference(resumed)

    @property
    def _runs_before_loading(self) -> bool:
        """An engine must start before its model can run, and loads a checkpoint's weights only after that."""
        return not (self.is_fsdp_enabled or self.is_deepspeed_enabled or self.model_init)

    def _score_reference(self, resumed: Path | None) -> None:
        if (reference := self._get_reference()) is not None:
            if resumed is not None:
                reference.resume(resumed)
            reference.before_training(resumes=resumed is not None)

    def get_train_dataloader(self) -> Any:
        self._get_reference()
        return super().get_train_dataloader()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._get_reference()
        return super().evaluation_loop(*args, **kwargs)

    def _save_checkpoint_state(self, folder: Path) -> None:
        cast(Any, super())._save_checkpoint_state(folder)
        if self._axo_reference is not None:
            self._axo_reference.stored.save(folder)
