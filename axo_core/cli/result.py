"""What `axo train` saves with a model, beyond what the Trainer does."""

from pathlib import Path

from transformers import Trainer, TrainerCallback, TrainingArguments

from axo_core.checkpoint.fingerprint import fingerprint
from axo_core.checkpoint.manifest import has_weights
from axo_core.cli.job import Job
from axo_core.cli.run_config import save_run_config
from axo_core.loading.base_record import BaseRecord
from axo_core.loading.tokenizer import save_turn_end
from axo_core.loading.towers import copy_processor_files


class ResultFiles(TrainerCallback):
    """`data` is the training data's fingerprint, and `base` is set for an adapter."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job, options = job, job.options
        self.has_own_loss = job.function is not None or getattr(trainer, "_has_own_loss", True)
        self.base = BaseRecord(str(options.model_name_or_path), options.model_revision) if options.use_peft else None
        self.data = fingerprint(trainer.train_dataset)

    def on_train_begin(self, args: TrainingArguments, *more: object, **kwargs: object) -> None:
        """By now the run owns its folder, and its checkpoint has been accepted."""
        folder = Path(str(args.output_dir))
        if args.should_save and not has_weights(folder):  # a finished model keeps its own until it is replaced
            self._write_records(folder)

    def write(self, folder: Path) -> None:
        """Complete the model that was saved in `folder`."""
        job = self.job
        self._write_records(folder)
        copy_processor_files(job.model, job.options, folder)
        if job.options.use_peft:
            job.model.generation_config.save_pretrained(folder)  # peft does not, and it holds the stop token
        if job.has_own_turn_end:
            save_turn_end(job.tokenizer, folder)

    def _write_records(self, folder: Path) -> None:
        save_run_config(folder, self.job.given, self.job.lasting, self.has_own_loss, self.data)
        if self.base is not None:
            self.base.save(folder)
