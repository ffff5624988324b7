"""`axo train`, and `axo_core.main`, which is the same command for a subclass."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from inspect import get_annotations
from pathlib import Path
from typing import Any, cast

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from axo_core.cli.datasets import DataOptions
from axo_core.cli.errors import exit_status, printable
from axo_core.cli.help import asked_about, help_text
from axo_core.cli.job import CheckOptions, Job
from axo_core.cli.output_folder import checkpoint_to_resume
from axo_core.cli.run_config import save_run_config
from axo_core.cli.settings import read_settings
from axo_core.loading.base_record import check_record, write_record
from axo_core.loading.options import ModelOptions
from axo_core.loading.towers import copy_processor_files
from axo_core.monitoring.otel import configure_from_environment
from axo_core.trainer.arguments import AxolotlTrainingArguments
from axo_core.trainer.trainer import AxolotlTrainer

INTERRUPTED = 75  # EX_TEMPFAIL: the same command can be run again


def run(argv: Sequence[str]) -> int:
    _train(argv, AxolotlTrainer, AxolotlTrainingArguments, (), None)
    return 0


def main(
    trainer_cls: type[Trainer] = AxolotlTrainer,
    args_cls: type[TrainingArguments] = AxolotlTrainingArguments,
    callbacks: Sequence[TrainerCallback | type[TrainerCallback]] | None = None,
    argv: Sequence[str] | None = None,
    objective: Any = None,
) -> Trainer:
    """Run `axo train` with your own trainer, arguments and callbacks, and return the trainer when it has finished.

    Every field of the dataclass `args_cls` is a config key and a flag. `argv` defaults to the process's arguments.
    `objective` is a function from `sequence_objective`.
    After --help, a mistake or an interruption, this exits with the command's message and status.
    """
    words = sys.argv[1:] if argv is None else [str(word) for word in argv]
    finished: list[Trainer] = []

    def command() -> int:
        finished.append(_train(words, trainer_cls, args_cls, callbacks or (), objective))
        return 0

    status = exit_status(command)
    if not finished:
        raise SystemExit(status)
    return finished[0]


def _train(
    argv: Sequence[str],
    trainer_cls: type[Trainer],
    args_cls: type[TrainingArguments],
    callbacks: Sequence[Any],
    function: Any,
) -> Trainer:
    groups: dict[str, type] = {"Checks": CheckOptions, "Data": DataOptions, "Model": ModelOptions, "Training": args_cls}
    if (query := asked_about(argv)) is not None:
        print(help_text(groups, query))
        raise SystemExit(0)
    if not argv:
        raise ValueError("Give a config, or --model_name_or_path and --dataset. `axo train --help` lists the options.")
    if get_annotations(args_cls) and "__dataclass_fields__" not in vars(args_cls):
        raise ValueError(f"{args_cls.__name__} needs the @dataclass decorator, or its fields cannot be set.")
    if "<locals>" in args_cls.__qualname__:
        raise ValueError(f"Define {args_cls.__name__} outside any function, or no checkpoint can pickle it.")
    given = read_settings(argv, list(groups.values()))
    checks = given.get("check_exactness")
    if checks:  # the loss does not depend on the engine, and the check needs whole weights
        given = {key: value for key, value in given.items() if key not in ("deepspeed", "fsdp", "fsdp_config")}
    job = Job(given, args_cls, function)
    args, options = job.args, job.options
    if checks:
        if not (trainer := job.trainer(trainer_cls, callbacks)).check_exactness():
            raise SystemExit(1)
        return cast(Trainer, trainer)
    output = str(args.output_dir)
    trains, checkpoint = given.get("do_train", True), None
    if trains or args.resume_from_checkpoint:
        checkpoint = checkpoint_to_resume(output, args.resume_from_checkpoint, args.save_on_each_node)
    if getattr(args, "tracing", False):
        configure_from_environment()
    trainer = job.trainer(trainer_cls, callbacks, checkpoint)
    if hasattr(trainer, "record_settings"):
        trainer.record_settings(asdict(job.data) | asdict(options))
    trainer.add_callback(_RecordConfig(given, function is not None or getattr(trainer, "_has_own_loss", True)))
    if options.use_peft:
        base = str(options.model_name_or_path), options.model_revision
        if checkpoint:
            check_record(Path(checkpoint), *base)
        trainer.add_callback(_RecordBase(*base))
    if not trains:
        _evaluate(trainer, checkpoint)
        return cast(Trainer, trainer)
    trainer.train(resume_from_checkpoint=checkpoint)
    if getattr(trainer, "interrupted", False):
        if args.should_save:
            print(
                f"axo: stopped at step {trainer.state.global_step}, with a checkpoint in {printable(output)}. "
                "To continue, run the same command with --resume_from_checkpoint auto",
                file=sys.stderr,
            )
        raise SystemExit(INTERRUPTED)
    _save(trainer, job.model, options)
    return cast(Trainer, trainer)


class _RecordConfig(TrainerCallback):
    def __init__(self, given: dict[str, Any], has_own_loss: bool) -> None:
        self.given, self.has_own_loss = given, has_own_loss

    def on_train_begin(self, args: TrainingArguments, *more: Any, **kwargs: Any) -> None:
        if args.should_save:
            save_run_config(Path(str(args.output_dir)), self.given, self.has_own_loss)


class _RecordBase(TrainerCallback):
    """Writes once the run owns its folder, and its checkpoint has been accepted."""

    def __init__(self, model: str, revision: str | None) -> None:
        self.model, self.revision = model, revision

    def on_train_begin(self, args: TrainingArguments, *more: Any, **kwargs: Any) -> None:
        if args.should_save:
            write_record(Path(str(args.output_dir)), self.model, self.revision)


def _evaluate(trainer: Trainer, checkpoint: str | None) -> None:
    if checkpoint is not None:
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise ValueError(
                "FSDP and DeepSpeed load a checkpoint only to train. To evaluate it, name it as model_name_or_path "
                "or adapter_path, and leave out resume_from_checkpoint."
            )
        trainer._load_from_checkpoint(checkpoint)
    metrics = trainer.evaluate()
    if trainer.is_world_process_zero():
        for name, value in metrics.items():
            print(printable(f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}"))


def _save(trainer: Trainer, model: Any, options: ModelOptions) -> None:
    args, adapter = trainer.args, options.use_peft
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")  # any other type saves nothing
    if adapter and args.should_save:
        model.generation_config.save_pretrained(args.output_dir)  # peft does not, and it holds the stop token
    trainer.save_model()
    if torch.distributed.is_initialized():
        trainer.accelerator.wait_for_everyone()
    if args.should_save:
        copy_processor_files(model, options, Path(str(args.output_dir)))
    if not trainer.is_world_process_zero():
        return
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    if losses and not args.load_best_model_at_end:
        print(f"Last evaluation loss: {losses[-1]:.4f}")
    where = printable(str(args.output_dir))
    print(
        f"The adapter is in {where}. `axo merge` makes a plain model of it." if adapter else f"The model is in {where}"
    )
