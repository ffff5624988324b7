"""Checkpoints that appear whole or not at all, the choice of one to resume, and a save on SIGTERM or Ctrl-C."""

import logging
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

from accelerate.utils import gather_object
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from axo_core.checkpoint import folders, model_files, nodes
from axo_core.checkpoint.checkpointer import Checkpointer
from axo_core.checkpoint.choice import newest_on_all_ranks, verify_on_all_ranks
from axo_core.checkpoint.final_save import finish_saves, staged_model
from axo_core.checkpoint.lock import owning
from axo_core.checkpoint.manifest import MANIFEST, TRAINER_STATE, has_optimizer, seal
from axo_core.checkpoint.records import DamagedCheckpointError
from axo_core.checkpoint.signals import StopRequest, holding_signals, shield_workers
from axo_core.checkpoint.tensors import listed, non_finite_weights
from axo_core.checkpoint.writes import FailedWriteError, explaining_failed_write
from axo_core.overrides import shadowed
from axo_core.redaction import hide_credentials, pickled_without_secrets
from axo_core.trainer.restoring import Restoring

logger = logging.getLogger(__name__)


class CheckpointMixin(Restoring):
    """Stages each checkpoint, and renames it once every rank has written its part.

    With `enable_jit_checkpoint`, a signal to any rank makes all of them finish the step, save and return from
    `train()`, and `interrupted` is then True.
    """

    interrupted = False
    _staging = False
    _holds_folder = False
    _saved_step = -1
    _checked_step = -1
    _earlier_files: Set[folders.Stamp] = frozenset()
    _left_to_another_node: Path | None = None  # the output folder, if this node shares it with one that saves

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        model_files.remember_use_cache(args[0] if args else kwargs.get("model"))
        super().__init__(*args, **kwargs)
        self._model_file_writers: list[Callable[[Path], None]] = []  # each adds to every model that is saved
        self._stop_request = StopRequest()
        self._checkpointer = Checkpointer()
        # The stock callback saves on each rank by itself, and in mid-step, from where no resume is exact.
        if self.pop_callback(JITCheckpointCallback) is not None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if on_sigterm is None else on_sigterm)

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, *args: Any, **kw: Any) -> Any:
        self.interrupted, self._saved_step = False, -1
        run_dir = Path(self._get_output_dir(args[0] if args else kw.get("trial")))
        with self._holding(run_dir):
            shares = self.args.save_on_each_node and nodes.another_node_writes(run_dir)
            self._left_to_another_node = run_dir.resolve() if shares else None
            with self._one_writer(run_dir):
                looks_after_folder = self._holds_folder and self.args.should_save
                if looks_after_folder:
                    finish_saves(run_dir)
                if self.is_local_process_zero():
                    self._earlier_files = folders.existing_files(run_dir)
                output = super().train(self._choose_checkpoint(resume_from_checkpoint), *args, **kw)
                if looks_after_folder:  # a run that saved no checkpoint has not yet cleared what a killed one left
                    folders.tidy(run_dir)
                return output

    @contextmanager
    def _holding(self, run_dir: Path) -> Iterator[None]:
        """Own the folder and listen for signals. Entered around `train()`, it covers the final save as well."""
        if self._holds_folder or (self.args.save_strategy == "no" and not self.args.enable_jit_checkpoint):
            yield
            return
        self._check_storage()
        listening = self._stop_request.listening() if self.args.enable_jit_checkpoint else nullcontext()
        with owning(run_dir, self.args.should_save), listening:
            self._holds_folder = True
            try:
                yield
            finally:
                self._holds_folder = False

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As `Trainer.save_model`. The model appears whole or not at all, and a signal waits until it has."""
        folder = Path(output_dir or self.args.output_dir or ".")
        if self._staging:  # its checkpoint is staged as a whole
            super().save_model(output_dir, _internal_call=True)
            self._complete_model(folder)
            return
        node = self.args.process_index - self.args.local_process_index if self.args.save_on_each_node else 0
        held = nullcontext() if self._stop_request.is_listening else holding_signals("finishing the save")
        with held, self._one_writer(folder), staged_model(folder, self.args.should_save, node) as staged:
            super().save_model(str(staged), _internal_call=True)
            if self.is_fsdp_enabled and "FULL_STATE" not in str(self.accelerator.state.fsdp_plugin.state_dict_type):
                self._save(str(staged), state_dict=self.accelerator.get_state_dict(self.model))  # the Trainer did not
            self._complete_model(staged)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _complete_model(self, folder: Path) -> None:
        if self.args.should_save and model_files.matching(folder, model_files.CONFIGS):
            model_files.restore_use_cache(self.model, folder)
            for write in self._model_file_writers:
                write(folder)

    def _one_writer(self, folder: Path) -> AbstractContextManager[None]:
        shared = self._left_to_another_node is not None and folder.resolve().is_relative_to(self._left_to_another_node)
        return shadowed(self.args, save_on_each_node=False) if shared else nullcontext()

    def _check_storage(self) -> None:
        if self.is_fsdp_enabled and self.args.save_on_each_node and sum(gather_object([self.args.should_save])) > 1:
            raise ValueError(
                "save_on_each_node cannot go with FSDP on several nodes: no node would hold a checkpoint that it can "
                "resume. Put output_dir on a shared disk and leave the option out, or use DeepSpeed."
            )

    def _choose_checkpoint(self, asked: str | os.PathLike[str] | bool | None) -> str | None:
        if asked is None or asked is False:
            return None
        folder = self._newest() if asked is True else self._verified(Path(asked))
        self._check_resume(folder)
        if not has_optimizer(folder) and self.is_world_process_zero():
            logger.warning("%s holds only the model, so the optimizer and the schedule start afresh.", folder)
        return str(folder)

    def _newest(self) -> Path:
        run_dir = Path(self.args.output_dir or ".")
        if (folder := newest_on_all_ranks(run_dir, self.args.save_on_each_node)) is None:
            raise ValueError(
                f"There is no whole checkpoint in {run_dir}. Leave out resume_from_checkpoint to start anew."
            )
        return folder

    def _verified(self, folder: Path) -> Path:
        try:
            verify_on_all_ranks(folder, self.args.save_on_each_node)
        except DamagedCheckpointError as damage:
            raise DamagedCheckpointError(
                f"Cannot resume from {folder}: {damage}. Name another checkpoint, or pass "
                "resume_from_checkpoint=True (to axo train, auto) for the newest whole one."
            ) from None
        return folder

    def _get_output_dir(self, trial: Any) -> str:
        run_dir = super()._get_output_dir(trial)
        return os.path.join(run_dir, folders.STAGING) if self._staging else run_dir

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._staging:
            with shadowed(self, args=pickled_without_secrets(self.args)):
                super()._push_from_checkpoint(checkpoint_folder)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        if self.is_deepspeed_enabled and not self.is_world_process_zero() and kwargs.get("state_dict", {}) is None:
            return  # ZeRO 3 gathers the weights on rank 0 alone, and this rank's own are empty.
        with ExitStack() as stack:
            stack.enter_context(shadowed(self, args=pickled_without_secrets(self.args)))
            # `save_pretrained` writes on rank 0 alone, which would leave the other nodes' checkpoints without weights.
            if self.args.should_save and not (
                self.is_world_process_zero() or self.is_distributed_loading_by_transformers
            ):
                model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
                stack.enter_context(shadowed(model, should_save_on_this_rank=lambda is_main_process: is_main_process))
            super()._save(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run_dir = Path(self._get_output_dir(trial))
        target = run_dir / f"checkpoint-{self.state.global_step}"
        if names := gather_object(non_finite_weights(self.model)):
            self._refuse_non_finite(listed(dict.fromkeys(names)), trial)
            return
        best = self.state.best_model_checkpoint
        try:
            with explaining_failed_write(target, lambda: _after_failed_checkpoint(run_dir)):
                publishes = self._stage_and_publish(model, trial, target)
        except FailedWriteError:
            # The other ranks may be inside any collective of the save, so this one cannot tell them. Its exit does.
            self.state.best_model_checkpoint = best
            shutil.rmtree(run_dir / folders.STAGING, ignore_errors=True)
            raise
        self._saved_step = self.state.global_step
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(target))
        if publishes:
            folders.rotate(target, self.args.save_total_limit, self.state.best_model_checkpoint)
            folders.tidy(run_dir)
        self.accelerator.wait_for_everyone()

    def _refuse_non_finite(self, names: str, trial: Any) -> None:
        if self.is_world_process_zero():
            logger.warning(
                "Step %d is not saved, because these weights are not finite: %s.", self.state.global_step, names
            )

    def _stage_and_publish(self, model: Any, trial: Any, target: Path) -> bool:
        """Returns whether this rank looks after its disk's copy of the output folder."""
        staged = target.parent / folders.STAGING / target.name
        first, first_on_node = self.is_world_process_zero(), self.is_local_process_zero()
        nodes.on_each_node(lambda: folders.tidy(target.parent))
        with shadowed(self, _staging=True):
            super()._save_checkpoint(model, trial)
        if self.args.should_save:
            if self._run_settings is not None:
                self._run_settings.save(staged)
            self._checkpointer.save_registered(staged)
        self._mend_best_path(target)
        self.accelerator.wait_for_everyone()
        if first:
            self._seal(staged, target)
        self.accelerator.wait_for_everyone()
        shares = self._left_to_another_node is not None
        own_disk = first_on_node and not shares and staged.is_dir() and not (staged / MANIFEST).exists()
        if own_disk:
            self._seal(staged, target)
        self.accelerator.wait_for_everyone()
        if first or own_disk:
            folders.publish(staged, target)
        self.accelerator.wait_for_everyone()
        return first or own_disk

    def _mend_best_path(self, target: Path) -> None:
        """The Trainer looked for the best checkpoint in the staging folder."""
        if self.state.best_global_step:
            best = target.with_name(f"checkpoint-{self.state.best_global_step}")
            if best == target or best.is_dir():
                self.state.best_model_checkpoint = str(best)

    def _seal(self, staged: Path, target: Path) -> None:
        if self.args.should_save and self.state.best_global_step:
            self.state.save_to_json(str(staged / TRAINER_STATE))
        folders.adopt_early_files(staged, target, self._earlier_files)
        seal(staged, supersedes=folders.beyond(target.parent, self.state.global_step))

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if self.args.enable_jit_checkpoint:
            shield_workers(train_dataloader)
        self._checked_step = self.state.global_step
        if resume_from_checkpoint is not None and self.state.best_model_checkpoint is None:
            self._mend_best_path(Path(resume_from_checkpoint))  # the run's folder has moved
        prepared = cast(Any, super())._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if resume_from_checkpoint is not None:
            self._checkpointer.restore(Path(resume_from_checkpoint))
        return prepared

    def _describe_run(self, made_optimizer: bool, resumed: Path | None) -> None:
        super()._describe_run(made_optimizer, resumed)
        self._engine_started(resumed)

    def _engine_started(self, resumed: Path | None) -> None:
        """The model is wrapped and the optimizer made, and FSDP or DeepSpeed has yet to load the checkpoint."""
        if wrapper := getattr(self.accelerator, "deepspeed_engine_wrapped", None):  # it has yet to load a checkpoint
            nodes.use_own_disk(wrapper.engine, self._left_to_another_node is not None)
            wrapper.engine.config = hide_credentials(wrapper.engine.config)  # read by now, and copied into each shard

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self.args.enable_jit_checkpoint and self.is_in_train:
            shield_workers(dataloader)
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, epoch: float, *args: Any, **kwargs: Any
    ) -> None:
        # The Trainer calls this after each step, and once more when an epoch ends or is left.
        control = self.control
        after_step, self._checked_step = self.state.global_step != self._checked_step, self.state.global_step
        if self.interrupted:  # An epoch left in the middle gets none of what its end would bring.
            control.should_log = control.should_evaluate = control.should_save = False
        try:
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, *args, **kwargs)
        except KeyError as error:
            if "`metric_for_best_model`" not in str(error):
                raise
            self._save_checkpoint(model, trial)
            raise ValueError(self._unknown_metric()) from None
        epoch_is_ending = after_step and (self.state.epoch == epoch + 1 or self.control.should_epoch_stop)
        if self.control.should_training_stop or epoch_is_ending or not self._any_rank_was_signalled():
            return
        self.interrupted = self.control.should_training_stop = True
        if self._saved_step != self.state.global_step:
            self._save_checkpoint(model, trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _unknown_metric(self) -> str:
        step = self.state.global_step
        logged = (name for entry in self.state.log_history if entry["step"] == step for name in entry)
        known = ", ".join(name.removeprefix("eval_") for name in logged if name.startswith("eval_"))
        return (
            f"metric_for_best_model is {self.args.metric_for_best_model!r}, but the evaluation gave only {known}. "
            f"Name one of those, and resume: step {step} has been saved in {self.args.output_dir}."
        )

    def _any_rank_was_signalled(self) -> bool:
        return self.args.enable_jit_checkpoint and self._stop_request.on_any_rank()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        # An interrupted run is not over. The Trainer would load the best model, and might delete the last checkpoint.
        with shadowed(self.state, best_model_checkpoint=None) if self.interrupted else nullcontext():
            return cast(Any, super())._finalize_training(*args, **kwargs)


def _after_failed_checkpoint(run_dir: Path) -> str:
    previous = next(folders.whole_checkpoints(run_dir, warn=False), None)
    way_out = f"resume from {previous[1]}, which is intact" if previous else "start again"
    return f"Make room, counting one checkpoint more than save_total_limit, and {way_out}."
