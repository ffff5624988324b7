"""The keywords `objective`, `ref_model` and `teacher_model`, and the moments at which the reference acts."""

import inspect
import math
import warnings
from pathlib import Path
from typing import Any, cast

from transformers.trainer_utils import TrainOutput

from axo_core.batch.dataset import is_stream
from axo_core.model.dropout import Rates, dropout_rates, zeroed
from axo_core.model.frozen import frozen
from axo_core.model.trained_weights import frozen_additions, upcast_trained_weights
from axo_core.model.watch import Snapshot
from axo_core.objectives.distill import Distill
from axo_core.objectives.sequence import SequenceObjective, as_objective
from axo_core.trainer.evaluation import Evaluation
from axo_core.trainer.reference import Reference, ScoringStopped


class ObjectiveSetup(Evaluation):
    _axo_reference: Reference | None = None
    _is_identified = False
    _dropout: tuple[Any, Snapshot, Rates] | None = None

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

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model, self._axo_reference = super().call_model_init(*args, **kwargs), None
        if getattr(self, "is_in_train", False):
            self._prepare_weights(model)
        return model

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.model_init is None:
            self._prepare_weights(self.model)
        self._is_identified = False
        try:
            return super().train(*args, **kwargs)
        except ScoringStopped:
            self.interrupted, self.is_in_train = True, False
            return TrainOutput(self.state.global_step, math.nan, {})

    def _prepare_weights(self, model: Any) -> None:
        if not self.args.keep_half_precision_weights:
            has_engine = self.is_deepspeed_enabled or self.is_fsdp_enabled
            upcast_trained_weights(model, self.accelerator.mixed_precision != "no", has_engine)
        if added := frozen_additions(model):
            warnings.warn(
                f"{', '.join(added)} will not be trained: get_peft_model has frozen it. Add it to the model after that "
                "call, name it in the adapter's modules_to_save, or call requires_grad_(True) on it.",
                stacklevel=3,
            )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._axo_reference is not None:
            self._axo_reference.before_step()
        self._check_model(model, inputs)
        disabled = self.args.disable_dropout
        if not (self._get_objective().disables_dropout if disabled is None else disabled):
            return super().training_step(model, inputs, num_items_in_batch)
        if self._dropout is None or self._dropout[0] is not self.model or not self._dropout[1].is_current():
            self._dropout = self.model, Snapshot(self.model.modules()), dropout_rates(self.model)
        with zeroed(self._dropout[2]):
            return super().training_step(model, inputs, num_items_in_batch)

    def _get_reference(self) -> Reference | None:
        if self._axo_reference is None and self._get_objective().reference:
            self._axo_reference = Reference(self, self._axo_ref_model)
            cast(Any, self)._checkpointer.register("reference", _StoredScores(self._axo_reference))
        return self._axo_reference

    def _with_objectives_columns(self, batch: Any) -> Any:
        batch = super()._with_objectives_columns(batch)
        if "segments" not in batch or "ref_logp" in batch or (reference := self._get_reference()) is None:
            return batch
        return reference.add_to(batch, remember=not is_stream(self.train_dataset) or self.train_dataset is None)

    def _check_resume(self, folder: Path) -> None:
        cast(Any, super())._check_resume(folder)
        if self._runs_before_loading and (reference := self._get_reference()) is not None:
            reference.identify(folder)
            reference.before_training(resumes=True)
            self._is_identified = True

    def _inner_training_loop(
        self, batch_size: Any = None, args: Any = None, resume_from_checkpoint: Any = None, *more: Any, **kwargs: Any
    ) -> Any:
        if not self._is_identified and (reference := self._get_reference()) is not None:
            reference.identify(None if resume_from_checkpoint is None else Path(resume_from_checkpoint))
            self._is_identified = True
        return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, *more, **kwargs)

    def _engine_started(self, resumed: Path | None) -> None:
        cast(Any, super())._engine_started(resumed)
        if (resumed is None or not self._runs_before_loading) and (reference := self._get_reference()) is not None:
            reference.before_training(resumes=resumed is not None)

    @property
    def _runs_before_loading(self) -> bool:
        """An engine must start before its model can run, and loads a checkpoint's weights only after that."""
        return not (self.is_fsdp_enabled or self.is_deepspeed_enabled or self.model_init)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._axo_reference is not None:
            self._axo_reference.before_epoch()
        cast(Any, super())._run_epoch(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self._axo_reference is not None:
            self._axo_reference.before_evaluation()
        return super().evaluation_loop(*args, **kwargs)


class _StoredScores:
    def __init__(self, reference: Reference) -> None:
        self.reference = reference

    def save(self, folder: Path) -> None:
        self.reference.stored.save(folder)

    def restore(self, folder: Path) -> None:
        """`Reference.identify` has read them, before the weights were loaded."""
