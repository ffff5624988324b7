"""What `axo train` saves with a model, beyond what the Trainer does."""

from pathlib import Path

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from axo_core.checkpoint.fingerprint import fingerprint
from axo_core.checkpoint.manifest import has_weights
from axo_core.cli.job import Job
from axo_core.cli.run_config import save_run_config
from axo_core.loading.base_record import BaseRecord
from axo_core.loading.init_kwargs import save_init_kwargs
from axo_core.loading.tokenizer import save_template_defaults, save_turn_end
from axo_core.loading.towers import copy_processor_files
from axo_core.trainer.mixins.checkpoint import CheckpointMixin


class ResultFiles(TrainerCallback):
    """`data` is the training data's fingerprint, and `base` is set for an adapter."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job, options = job, job.options
        self.has_own_loss = job.function is not None or getattr(trainer, "_has_own_loss", True)
        self.base = BaseRecord(str(options.model_name_or_path), options.model_revision) if options.use_peft else None
        self.completes_checkpoints = isinstance(trainer, CheckpointMixin)
        self.data = fingerprint(trainer.train_dataset)

    def on_train_begin(self, args: TrainingArguments, *more: object, **kwargs: object) -> None:
        """By now the run owns its folder, and its checkpoint has been accepted."""
        folder = Path(str(args.output_dir))
        if args.should_save and not has_weights(folder):  # a finished model keeps its own until it is replaced
            self._write_records(folder)

    def on_save(self, args: TrainingArguments, state: TrainerState, *more: object, **kwargs: object) -> None:
        """A trainer without our checkpoints does not call `write` for them, and a resume needs this file."""
        folder = Path(str(args.output_dir)) / f"checkpoint-{state.global_step}"
        if args.should_save and not self.completes_checkpoints and folder.is_dir():
            save_init_kwargs(folder, self.job.options.model_init_kwargs)

    def write(self, folder: Path) -> None:
        """Complete the model that was saved in `folder`."""
        job = self.job
        self._write_records(folder)
        save_init_kwargs(folder, job.options.model_init_kwargs)
        copy_processor_files(job.model, job.options, folder)
        if job.options.use_peft and not job.objective.has_scalar_head:
            job.model.generation_config.save_pretrained(folder)  # peft does not, and it holds the stop token
        if job.has_own_turn_end:
            save_turn_end(job.tokenizer, folder)
        save_template_defaults(folder, job.data.chat_template_kwargs or {})

    def _write_records(self, folder: Path) -> None:
        save_run_config(folder, self.job.given, self.job.lasting, self.has_own_loss, self.data)
        if self.base is not None:
            self.base.save(folder)
