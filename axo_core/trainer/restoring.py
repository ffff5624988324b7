"""What a resume and `load_best_model_at_end` restore: weights, changed settings and callbacks' state."""

import logging
from pathlib import Path
from typing import Any, cast

from safetensors.torch import save_file
from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer_callback import ExportableState

from axo_core.checkpoint import adapters, best, settings, tensors
from axo_core.checkpoint.adapter_base import base_digests, check_base
from axo_core.checkpoint.choice import verify_on_all_ranks
from axo_core.checkpoint.manifest import has_optimizer, is_training_state
from axo_core.checkpoint.records import DamagedCheckpointError
from axo_core.checkpoint.settings import RunSettings
from axo_core.checkpoint.weights import load_weights, mismatch, read_tensors, weight_files
from axo_core.overrides import is_overridden, shadowed

logger = logging.getLogger(__name__)


class Restoring(Trainer):
    """The loading half of `CheckpointMixin`."""

    model: Any
    _run_settings: RunSettings | None = None
    _saved_settings = RunSettings()
    _described_optimizer: Any = None  # the one that `_run_settings` describes, as it was before its first step
    _made_optimizer = False
    _stopped_early = False

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """As `Trainer.save_model`. Trained tensors that it would leave out go into a file of their own."""
        path = Path(output_dir or self.args.output_dir or ".", adapters.TRAINED_PARTS)
        if names := adapters.unsaved_parts(self.model):
            parts = tensors.gather(self.model, names)
            if self.args.should_save:
                path.parent.mkdir(parents=True, exist_ok=True)
                save_file(parts, path, metadata={"format": "pt"})
        super().save_model(output_dir, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if self._engine_loads(folder, "_load_from_checkpoint"):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            self._load_sharded_parts(folder)
        else:
            self._load_weights(self.model if model is None else model, folder, "_load_from_checkpoint")

    def _load_best_model(self) -> None:
        folder = Path(str(self.state.best_model_checkpoint))
        self.accelerator.wait_for_everyone()
        try:
            verify_on_all_ranks(folder, self.args.save_on_each_node, lambda name: not is_training_state(name))
        except DamagedCheckpointError as damage:
            raise DamagedCheckpointError(
                f"Cannot load the best model: {damage}. The model keeps its last weights, and no checkpoint is deleted."
            ) from None
        if self._engine_loads(folder, "_load_best_model"):
            super()._load_best_model()
            self._load_sharded_parts(folder)
        else:
            self._load_weights(self.model, folder, "_load_best_model")

    def _engine_loads(self, folder: Path, hook: str) -> bool:
        """Sharded weights are their engine's to load, and a trainer with its own format keeps its own loader."""
        is_stock = getattr(super(), hook).__func__ is getattr(Trainer, hook)
        sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled or self.is_distributed_loading_by_transformers
        return sharded or not is_stock or not (weight_files(folder) or adapters.saved_adapters(folder))

    def _load_weights(self, model: Any, folder: Path, hook: str) -> None:
        model = getattr(model, "_orig_mod", model)
        parts = self._stored_parts(model, folder)
        may_lack = {*parts, *(getattr(model, "_keys_to_ignore_on_save", None) or ())}
        if is_overridden(self, Restoring, hook):  # the subclass may keep a file of its own for them
            may_lack.update(adapters.unsaved_parts(model))
        (load_weights if weight_files(folder) else adapters.load_adapters)(model, folder, may_lack)
        tensors.scatter(model, parts)

    def _load_sharded_parts(self, folder: Path) -> None:
        """Of a model with an adapter, FSDP's sharded format holds that adapter alone."""
        if self.is_deepspeed_enabled:
            return
        parts = self._stored_parts(self.model, folder)
        alone = any(folder.glob("pytorch_model_fsdp_*")) and adapters.adapter_configs(self.model)
        if alone and (missing := [name for name in adapters.unsaved_parts(self.model) if name not in parts]):
            raise mismatch(folder, missing)
        if parts:
            tensors.scatter(self.model, parts)

    def _stored_parts(self, model: Any, folder: Path) -> dict[str, Any]:
        path, own = folder / adapters.TRAINED_PARTS, tensors.named_tensors(model)
        parts = read_tensors(path) if path.exists() else {}
        left_over = [name for name in parts if name not in own]
        flat = type(model).__name__ == "FullyShardedDataParallel"
        reshaped = [name for name in parts if name in own and parts[name].shape != own[name].shape and not flat]
        if left_over or reshaped:
            raise mismatch(folder, left_over=left_over, reshaped=reshaped)
        return parts

    def _check_resume(self, folder: Path) -> None:
        """Refuse, before anything is loaded, a model that the checkpoint is not for."""
        self._saved_settings = RunSettings.load(folder)
        if self.model_init is None:  # or the model is yet to be made, and the load itself checks it
            settings.check_model(self.model, self._saved_settings, folder, same_trained=has_optimizer(folder))
            if not self.is_fsdp_enabled:  # there, only one rank may have the weights as yet
                check_base(self.model, self._saved_settings.base, folder)
        if self._made_optimizer and settings.innermost(self.optimizer) is self._described_optimizer:
            self.optimizer = None  # left by an earlier `train()`, with the arguments as they were then

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        create_scheduler, makes_optimizer = self.create_scheduler, self.optimizer is None
        folder = None if resume_from_checkpoint is None else Path(resume_from_checkpoint)

        # This is the Trainer's last call before it, or DeepSpeed, loads the optimizer's state.
        def create_and_describe(*args: Any, **kwargs: Any) -> Any:
            scheduler = create_scheduler(*args, **kwargs)
            if hasattr(self.optimizer, "accelerator_state"):  # DeepSpeed also asks before the optimizer is prepared
                self._describe_run(makes_optimizer, folder)
            return scheduler

        if folder is not None:
            self._mend_ranking(folder)
        with shadowed(self, create_scheduler=create_and_describe):
            prepared = cast(Any, super())._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if folder is not None and has_optimizer(folder) and self._run_settings is not None:
            scheduler = settings.innermost(self.lr_scheduler, "scheduler")
            changes = settings.apply_changes(
                self._run_settings, self._saved_settings, self.optimizer, scheduler, folder
            )
            if changes and self.is_world_process_zero():
                logger.warning("Resuming %s with other settings: %s.", folder.name, "; ".join(changes))
        return prepared

    def _mend_ranking(self, resumed: Path) -> None:
        """Rank the checkpoints if the saved run had not, or had done so the wrong way round, as 0.2 could."""
        saved, metric = self._saved_settings.fixed, self.args.metric_for_best_model
        greater_is_better = bool(self.args.greater_is_better)
        was_reversed = (
            best.is_better_when_lower(metric) and saved.get("greater_is_better", True) and not greater_is_better
        )
        if self.state.best_metric is None:
            saved.pop("metric_for_best_model", None)
        if metric is not None and (self.state.best_metric is None or was_reversed):
            saved.pop("greater_is_better", None)
            best.rank_again(self.state, metric, greater_is_better, resumed.parent)

    def _describe_run(self, made_optimizer: bool, resumed: Path | None) -> None:
        earlier, optimizer = self._run_settings, settings.innermost(self.optimizer)
        self._run_settings = now = RunSettings.of_model(self.model)
        now.base = base_digests(self.model)
        now.fixed = settings.fixed_settings(self.args, self.optimizer, self.lr_scheduler)
        if earlier is not None and optimizer is self._described_optimizer:
            now.groups = earlier.groups
        else:
            now.groups = settings.group_settings(self.model, self.optimizer)
            self._described_optimizer, self._made_optimizer = optimizer, made_optimizer
        if resumed is not None and has_optimizer(resumed):
            settings.check_model(self.model, self._saved_settings, resumed, same_trained=True)
            settings.check_optimizer(now, self._saved_settings, resumed)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None:  # a run that overflowed in fp16 may go on in another precision
            super()._load_scaler(checkpoint)

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        self._stopped_early = False
        place = super()._init_training_state(max_steps, *args, **kwargs)
        self.state.compute_steps(self.args, max_steps)  # or the checkpoint's logging, evaluation and save steps stay
        return place

    def _load_callback_state(self) -> None:
        """Each callback gets its saved attributes, and keeps the arguments that it was given now."""
        super()._load_callback_state()
        entries: Any = self.state.stateful_callbacks
        by_name: dict[str, list[Any]] = {}
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                by_name.setdefault(type(callback).__name__, []).append(callback)
        for name, callbacks in by_name.items():
            # With several of a kind, the Trainer appends to a list at each save. It expects an entry for a new one.
            saved = entries.setdefault(name, {} if len(callbacks) == 1 else [])
            states = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]
            for callback, state in zip(callbacks, states, strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)
                if isinstance(callback, EarlyStoppingCallback):
                    self._stopped_early |= callback.early_stopping_patience_counter >= max(
                        1, callback.early_stopping_patience
                    )

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed at its end, the Trainer would take one more step.
        if self.state.global_step >= self.state.max_steps or self._stopped_early:
            self.control.should_training_stop = True
        else:
            cast(Any, super())._run_epoch(*args, **kwargs)

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        is_best, state = super()._determine_best_metric(metrics, trial), self.state
        # With more evaluations than saves, the best model might otherwise have no checkpoint.
        by_steps = self.args.load_best_model_at_end and self.args.save_strategy == "steps"
        if is_best and by_steps and state.global_step % state.save_steps and state.global_step < state.max_steps:
            self.control.should_save = True
        return is_best
