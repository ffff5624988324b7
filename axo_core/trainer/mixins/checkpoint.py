"""Connects Hugging Face's loop to a `Checkpointer`: safe saves, checked resumes, and a save on SIGTERM or Ctrl-C."""

import logging
import os
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from axo_core.checkpoint import model_files, nodes, trained_parts, trainer_state
from axo_core.checkpoint.adapters import saved_adapters
from axo_core.checkpoint.checkpointer import BetweenStepsError, Checkpointer, verify_on_all_ranks
from axo_core.checkpoint.final_save import staged_model
from axo_core.checkpoint.folders import STAGING
from axo_core.checkpoint.hyperparameters import is_stateless, load_schedule
from axo_core.checkpoint.manifest import TRAINER_STATE, has_optimizer, is_training_state
from axo_core.checkpoint.records import DamagedCheckpointError
from axo_core.checkpoint.serving import warn_if_it_needs_merging
from axo_core.checkpoint.settings import SettingsKeeper, innermost
from axo_core.checkpoint.signals import StopRequest, holding_signals, shield_workers
from axo_core.checkpoint.tensors import non_finite_weights
from axo_core.checkpoint.weights import weight_files
from axo_core.checkpoint.writes import FailedWriteError
from axo_core.overrides import is_overridden, shadowed
from axo_core.redaction import hide_credentials, pickled_without_secrets

logger = logging.getLogger(__name__)

Trial = Any  # of a hyperparameter search: a dictionary, or an object of the back end's own


class CheckpointMixin(Trainer):
    """Stages each checkpoint, and renames it once every rank has written its part. A resume is checked before it loads.

    With `enable_jit_checkpoint`, a signal to any rank makes all of them finish the step, save and return from
    `train()`, and `interrupted` is then True.
    """

    model: nn.Module
    interrupted = False
    _left_loop_early = False  # the loop has ended because of an interruption
    _stopped_early = False  # early stopping had ended the run that is resumed
    _checked_step = -1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        model_files.remember_use_cache(args[0] if args else kwargs.get("model"))
        super().__init__(*args, **kwargs)
        self._model_file_writers: list[Callable[[Path], None]] = []  # each adds to every model that is saved
        self._stop_request = StopRequest()
        self._settings_keeper = SettingsKeeper()
        self._checkpointer = Checkpointer()
        self._checkpointer.register("settings", self._settings_keeper)
        # The stock callback saves on each rank by itself, and in mid-step, from where no resume is exact.
        if self.pop_callback(JITCheckpointCallback) is not None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if on_sigterm is None else on_sigterm)

    # Starting and resuming, in the order of the calls.

    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        self.interrupted = self._left_loop_early = False
        run_dir = Path(self._get_output_dir(args[0] if args else kwargs.get("trial")))
        with (
            self._holding(run_dir),
            self._checkpointer.running(run_dir, self.args.should_save, self.args.save_on_each_node),
            self._one_writer(run_dir),
        ):
            return super().train(self._choose_checkpoint(resume_from_checkpoint), *args, **kwargs)

    @contextmanager
    def _holding(self, run_dir: Path) -> Iterator[None]:
        """Own the folder and listen for signals. Entered around `train()`, it covers the final save as well."""
        args = self.args
        may_save = args.save_strategy != "no" or args.enable_jit_checkpoint
        with ExitStack() as held:
            if may_save and not self._checkpointer.holds_folder:
                if self.is_fsdp_enabled and args.save_on_each_node:
                    nodes.refuse_fsdp_on_several(args.should_save)
                held.enter_context(self._checkpointer.holding(run_dir, args.should_save))
                if args.enable_jit_checkpoint:
                    held.enter_context(self._stop_request.listening())
            yield

    def _one_writer(self, folder: Path) -> AbstractContextManager[None]:
        """Turns `args.should_save` off on a node that leaves `folder` to another."""
        is_shared = self._checkpointer.is_left_to_another_node(folder)
        return shadowed(self.args, save_on_each_node=False) if is_shared else nullcontext()

    def _choose_checkpoint(self, asked: str | os.PathLike[str] | bool | None) -> str | None:
        if asked is None or asked is False:
            return None
        named = None if asked is True else Path(asked)
        folder = self._checkpointer.choose(Path(self.args.output_dir or "."), named, self.args.save_on_each_node)
        self._check_resume(folder)
        if not has_optimizer(folder) and self.is_world_process_zero():
            logger.warning("%s holds only the model, so the optimizer and the schedule start afresh.", folder)
        return str(folder)

    def _check_resume(self, folder: Path) -> None:
        """Refuse, before anything is loaded, a model that the checkpoint is not for."""
        self._settings_keeper.read(folder)
        if self.model_init is None:  # or the model is yet to be made, and the load itself checks it
            # Under FSDP only one rank may have the weights as yet.
            self._settings_keeper.check_model(self.model, folder, has_weights=not self.is_fsdp_enabled)
        if self._settings_keeper.is_stale(self.optimizer):
            self.optimizer = None

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader[object], resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader[object]]:
        resumed = None if resume_from_checkpoint is None else Path(resume_from_checkpoint)
        self._checked_step, self._stopped_early = self.state.global_step, False
        if self.args.enable_jit_checkpoint:
            shield_workers(train_dataloader)
        if resumed is not None:
            self._mend_resumed_state(resumed, max_steps)
        create_scheduler, makes_optimizer = self.create_scheduler, self.optimizer is None

        # This is the Trainer's last call before it, or DeepSpeed, loads the optimizer's state.
        def create_and_describe(*args: Any, **kwargs: Any) -> object:
            scheduler = create_scheduler(*args, **kwargs)
            # DeepSpeed also asks before the optimizer is prepared.
            if isinstance(self.optimizer, Optimizer) and hasattr(self.optimizer, "accelerator_state"):
                keeper = self._settings_keeper
                keeper.describe(self.model, self.args, self.optimizer, self.lr_scheduler, makes_optimizer)
                self._engine_started(resumed)
            return scheduler

        with shadowed(self, create_scheduler=create_and_describe):
            model, loader = cast(Any, super())._prepare_for_training(
                max_steps, train_dataloader, resume_from_checkpoint
            )
        if resumed is not None:
            self._checkpointer.restore(resumed)
        return model, loader

    def _mend_resumed_state(self, resumed: Path, max_steps: int) -> None:
        self.state.compute_steps(self.args, max_steps)  # or the checkpoint's logging, evaluation and save steps stay
        self._stopped_early = trainer_state.restore_callbacks(self.state, self.callback_handler.callbacks)
        if self.state.best_model_checkpoint is None:  # the run's folder may have moved
            trainer_state.locate_best(self.state, resumed)
        self._settings_keeper.mend_ranking(self.state, self.args, resumed.parent)

    def _engine_started(self, resumed: Path | None) -> None:
        """The model is wrapped and the optimizer made, and FSDP or DeepSpeed has yet to load the checkpoint."""
        if resumed is not None and has_optimizer(resumed):
            self._settings_keeper.check_model(self.model, resumed, has_weights=False)
            self._settings_keeper.check_optimizer(resumed)
        wrapper = getattr(self.accelerator, "deepspeed_engine_wrapped", None)
        if wrapper:
            nodes.use_own_disk(wrapper.engine, self._checkpointer.shares_disk)
            wrapper.engine.config = hide_credentials(wrapper.engine.config)  # read by now, and copied into each shard

    # Loading.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        stock_load = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self._load_model(Path(resume_from_checkpoint), model, "_load_from_checkpoint", stock_load)

    def _load_best_model(self) -> None:
        if self._is_winding_up_early():
            return
        folder = Path(str(self.state.best_model_checkpoint))
        self.accelerator.wait_for_everyone()
        try:
            verify_on_all_ranks(folder, self.args.save_on_each_node, lambda name: not is_training_state(name))
        except DamagedCheckpointError as damage:
            raise DamagedCheckpointError(
                f"Cannot load the best model: {damage}. The model keeps its last weights, and no checkpoint is deleted."
            ) from None
        self._load_model(folder, None, "_load_best_model", super()._load_best_model)

    def _load_model(self, folder: Path, model: nn.Module | None, hook: str, stock_load: Callable[[], None]) -> None:
        if self._engine_loads(folder, hook):
            stock_load()
            if not self.is_deepspeed_enabled:
                trained_parts.load_parts(self.model, folder)
        else:
            # A subclass that extends the hook may keep a file of its own for the parts.
            is_extended = is_overridden(self, CheckpointMixin, hook)
            trained_parts.load_model_and_parts(self.model if model is None else model, folder, is_extended)

    def _engine_loads(self, folder: Path, hook: str) -> bool:
        """Sharded weights are their engine's to load, and a trainer with its own format keeps its own loader."""
        is_stock = getattr(super(), hook).__func__ is getattr(Trainer, hook)
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled or self.is_distributed_loading_by_transformers
        return is_sharded or not is_stock or not (weight_files(folder) or saved_adapters(folder))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """FSDP2 cannot load an optimizer that has no state. All that such a one needs back is its learning rates."""
        if checkpoint is None or not (self.is_fsdp_enabled and is_stateless(innermost(self.optimizer))):
            super()._load_optimizer_and_scheduler(checkpoint)
        elif has_optimizer(Path(checkpoint)):
            load_schedule(self.optimizer, self.lr_scheduler, Path(checkpoint))

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None:  # a run that overflowed in fp16 may go on in another precision
            super()._load_scaler(checkpoint)

    # In the loop.

    def _run_epoch(self, *args: object, **kwargs: Any) -> None:
        self._before_epoch()
        # Resumed at its end, the Trainer would take one more step.
        if self.state.global_step >= self.state.max_steps or self._stopped_early:
            self.control.should_training_stop = True
        else:
            with self._saving_before_failure(kwargs["model"], kwargs["trial"]):
                cast(Any, super())._run_epoch(*args, **kwargs)
        self._left_loop_early = self.interrupted

    @contextmanager
    def _saving_before_failure(self, model: nn.Module, trial: Trial) -> Iterator[None]:
        try:
            yield
        except BetweenStepsError as error:
            step = self.state.global_step
            if not self._checkpointer.holds_folder or step == self._initial_global_step:
                raise
            self._save_before_leaving(model, trial)
            error.args = (f"{error} Step {step} is saved in {self.args.output_dir}: mend this, and resume.",)
            raise

    def _before_epoch(self) -> None:
        """The callbacks have begun the epoch. Unlike the public hooks of a step, no subclass replaces this."""

    def _is_winding_up_early(self) -> bool:
        """An interrupted run is not over. The Trainer would load the best model, and delete the last checkpoint."""
        return self._left_loop_early and self.is_in_train

    def evaluation_loop(self, dataloader: DataLoader[object], *args: Any, **kwargs: Any) -> EvalLoopOutput:
        if self.args.enable_jit_checkpoint and self.is_in_train:
            shield_workers(dataloader)
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def _maybe_log_save_evaluate(
        self,
        tr_loss: Tensor,
        grad_norm: Tensor | float | None,
        model: nn.Module,
        trial: Trial,
        epoch: float,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # The Trainer calls this after each step, and once more when an epoch ends or is left.
        follows_step = self.state.global_step != self._checked_step
        self._checked_step = self.state.global_step
        if self.interrupted:  # An epoch left in the middle gets none of what its end would bring.
            self.control.should_log = self.control.should_evaluate = self.control.should_save = False
        try:
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, *args, **kwargs)
        except KeyError as error:  # raised where the best model is chosen, or by a schedule that follows the metric
            if "`metric_for_best_model`" not in str(error):
                raise
            self._save_checkpoint(model, trial)
            raise trainer_state.unknown_metric(self.state, self.args) from None
        epoch_is_ending = follows_step and (self.state.epoch == epoch + 1 or self.control.should_epoch_stop)
        may_stop = self.args.enable_jit_checkpoint and not (self.control.should_training_stop or epoch_is_ending)
        if may_stop and self._stop_request.on_any_rank():
            self.interrupted = self.control.should_training_stop = True
            self._save_before_leaving(model, trial)

    def _determine_best_metric(self, metrics: dict[str, float], trial: Trial) -> bool:
        args, state = self.args, self.state
        is_best = super()._determine_best_metric(metrics, trial)
        # With more evaluations than saves, the best model might otherwise have no checkpoint.
        needs_checkpoint = is_best and args.load_best_model_at_end and args.save_strategy == "steps"
        if needs_checkpoint and state.global_step % state.save_steps and state.global_step < state.max_steps:
            self.control.should_save = True
        return is_best

    # Saving.

    def _save_checkpoint(self, model: nn.Module, trial: Trial) -> None:
        non_finite = non_finite_weights(self.model)
        if non_finite:
            self._refuse_non_finite(non_finite, trial)
            return
        run_dir, stock_save = Path(self._get_output_dir(trial)), super()._save_checkpoint

        def write(staged: Path) -> None:
            stock_save(model, trial)
            trainer_state.locate_best(self.state, run_dir / staged.name)  # the Trainer looked in the staging folder
            if self.args.should_save and self.state.best_global_step:
                self.state.save_to_json(str(staged / TRAINER_STATE))

        best = self.state.best_model_checkpoint
        try:
            saved = self._checkpointer.save(run_dir, self.state.global_step, write, self.args.should_save)
        except FailedWriteError:
            self.state.best_model_checkpoint = best
            raise
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(saved))
        self._checkpointer.rotate(saved, self.args.save_total_limit, self.state.best_model_checkpoint)

    def _save_before_leaving(self, model: nn.Module, trial: Trial) -> None:
        if self._checkpointer.saved_step != self.state.global_step:
            self._save_checkpoint(model, trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _refuse_non_finite(self, names: str, trial: Trial) -> None:
        """Called in place of a save, when the weights `names` hold a NaN or an infinity."""
        if self.is_world_process_zero():
            logger.warning(
                "Step %d is not saved, because these weights are not finite: %s.", self.state.global_step, names
            )

    def _get_output_dir(self, trial: Trial) -> str:
        """While the Trainer might write or delete a checkpoint by itself, it is shown the staging folder."""
        run_dir = super()._get_output_dir(trial)
        is_hidden = self._checkpointer.is_staging or self._is_winding_up_early()
        return os.path.join(run_dir, STAGING) if is_hidden else run_dir

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._checkpointer.is_staging:
            with self._pickling_no_secrets():
                super()._push_from_checkpoint(checkpoint_folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As `Trainer.save_model`. The model appears whole or not at all, and a signal waits until it has.

        Trained tensors that the Trainer would leave out go into a file of their own.
        """
        args = self.args
        folder = Path(output_dir or args.output_dir or ".")
        if self._checkpointer.is_staging:  # its checkpoint is staged as a whole
            self._write_model(folder, gathers_shards=False)
            return
        state = self.accelerator.state
        is_sharded = self.is_fsdp_enabled and "FULL_STATE" not in str(state.fsdp_plugin.state_dict_type)
        node = args.process_index - args.local_process_index if args.save_on_each_node else 0
        signals_held = nullcontext() if self._stop_request.is_listening else holding_signals("finishing the save")
        with signals_held, self._one_writer(folder), staged_model(folder, args.should_save, node) as staged:
            self._write_model(staged, gathers_shards=is_sharded)
        if self.is_world_process_zero() and not _internal_call:
            warn_if_it_needs_merging(folder)
        if args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=args.hub_revision)

    def _write_model(self, folder: Path, gathers_shards: bool) -> None:
        trained_parts.save_parts(self.model, folder, self.args.should_save)
        super().save_model(str(folder), _internal_call=True)
        if gathers_shards:  # the Trainer has written no weights
            self._save(str(folder), state_dict=self.accelerator.get_state_dict(self.model))
        if self.args.should_save and model_files.matching(folder, model_files.CONFIGS):
            model_files.restore_use_cache(self.model, folder)
            for write in self._model_file_writers:
                write(folder)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        is_first = self.is_world_process_zero()
        if self.is_deepspeed_enabled and not is_first and kwargs.get("state_dict", {}) is None:
            return  # ZeRO 3 gathers the weights on rank 0 alone, and this rank's own are empty.
        # `save_pretrained` writes on rank 0 alone, which would leave the other nodes' checkpoints without weights.
        saving_here: AbstractContextManager[None] = nullcontext()
        if self.args.should_save and not (is_first or self.is_distributed_loading_by_transformers):
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            saving_here = shadowed(model, should_save_on_this_rank=lambda is_main_process: is_main_process)
        with self._pickling_no_secrets(), saving_here, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")  # peft's, of what it rightly does
            super()._save(*args, **kwargs)

    def _pickling_no_secrets(self) -> AbstractContextManager[None]:
        """The Trainer pickles `self.args` into `training_args.bin`, both when it saves and when it pushes."""
        return shadowed(self, args=pickled_without_secrets(self.args))
