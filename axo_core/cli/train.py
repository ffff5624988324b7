"""`axo train`, and `axo_core.main`, which is the same command for a subclass."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from inspect import get_annotations
from pathlib import Path

from transformers import Trainer, TrainingArguments

from axo_core.checkpoint.serving import warn_if_it_needs_merging
from axo_core.cli import output_folder
from axo_core.cli.attention_line import AttentionLine
from axo_core.cli.datasets import DataOptions
from axo_core.cli.errors import exit_status, printable
from axo_core.cli.eval import print_metrics
from axo_core.cli.help import help_text
from axo_core.cli.job import Callbacks, CheckOptions, Job, OwnObjective
from axo_core.cli.outline import Outline
from axo_core.cli.overview import asked_about
from axo_core.cli.result import ResultFiles
from axo_core.cli.run_config import RunConfig
from axo_core.cli.settings import read_settings
from axo_core.loading.base_record import check_record
from axo_core.loading.options import ModelOptions
from axo_core.monitoring.otel import configure_from_environment
from axo_core.objectives.base import Objective
from axo_core.objectives.sequence import GroupLoss
from axo_core.parallel.ranks import wait_without_limit
from axo_core.trainer.arguments import AxolotlTrainingArguments
from axo_core.trainer.mixins.checkpoint import CheckpointMixin
from axo_core.trainer.trainer import AxolotlTrainer

INTERRUPTED = 75  # EX_TEMPFAIL: the same command can be run again
# peft asks the Hub whether the vocabulary has grown. Our adapters hold every new row, so the answer does not matter.
_PEFT_OFFLINE = r"Could not find a config file in|Unable to fetch remote file"


def run(argv: Sequence[str]) -> None:
    _train(argv, AxolotlTrainer, AxolotlTrainingArguments, (), None)


def main(
    trainer_cls: type[Trainer] = AxolotlTrainer,
    args_cls: type[TrainingArguments] = AxolotlTrainingArguments,
    callbacks: Callbacks | None = None,
    argv: Sequence[str] | None = None,
    objective: Objective | GroupLoss | None = None,
) -> Trainer:
    """Run `axo train` with your own trainer, arguments and callbacks, and return the trainer when it has finished.

    Every field of the dataclass `args_cls` is a config key and a flag. `argv` defaults to the process's arguments.
    `objective` is a function from `sequence_objective` or `token_objective`.
    After --help, a mistake or an interruption, this exits with the command's message and status.
    """
    words = sys.argv[1:] if argv is None else [str(word) for word in argv]
    finished: list[Trainer] = []
    status = exit_status(lambda: finished.append(_train(words, trainer_cls, args_cls, callbacks or (), objective)))
    if not finished:
        raise SystemExit(status)
    return finished[0]


def _train(
    argv: Sequence[str],
    trainer_cls: type[Trainer],
    args_cls: type[TrainingArguments],
    callbacks: Callbacks,
    function: OwnObjective,
) -> Trainer:
    groups: dict[str, type] = {"Checks": CheckOptions, "Data": DataOptions, "Model": ModelOptions, "Training": args_cls}
    query = asked_about(argv)
    if query is not None:
        print(help_text(groups, query))
        raise SystemExit(0)
    if not argv:
        raise ValueError("Give a config, or --model_name_or_path and --dataset. `axo train --help` lists the options.")
    if get_annotations(args_cls) and "__dataclass_fields__" not in vars(args_cls):
        raise ValueError(f"{args_cls.__name__} needs the @dataclass decorator, or its fields cannot be set.")
    if "<locals>" in args_cls.__qualname__:
        raise ValueError(f"Define {args_cls.__name__} outside any function, or no checkpoint can pickle it.")
    given = read_settings(argv, list(groups.values()))
    if given.get("check_exactness"):  # the loss does not depend on the engine, and the check needs whole weights
        given = {key: value for key, value in given.items() if key not in ("deepspeed", "fsdp", "fsdp_config")}
        trainer: AxolotlTrainer = Job(given, args_cls, function).trainer(trainer_cls, callbacks)
        if not trainer.check_exactness():
            raise SystemExit(1)
        return trainer
    return _run_job(Job(given, args_cls, function), trainer_cls, callbacks)


def _run_job(job: Job, trainer_cls: type[Trainer], callbacks: Callbacks) -> Trainer:
    """Train, resume or only evaluate, as the settings and the output folder say."""
    args, output = job.args, str(job.args.output_dir)
    trains, checkpoint, finished = job.given.get("do_train", True), None, None
    if trains or args.resume_from_checkpoint:
        output_folder.claim(output)
        finished = output_folder.finished_run(output, job.given) if trains else None
        if finished is None:
            checkpoint = output_folder.checkpoint_to_resume(output, args.resume_from_checkpoint, args.save_on_each_node)
    if checkpoint is not None:
        job = job.resuming(checkpoint)
    elif finished is not None:
        job = job.resuming(output)
    options = job.options
    if getattr(args, "tracing", False):
        configure_from_environment()
    trainer: Trainer = job.trainer(trainer_cls, callbacks, checkpoint)
    if hasattr(trainer, "record_settings"):
        trainer.record_settings(asdict(job.data) | asdict(options))
    if options.use_peft and checkpoint:
        check_record(Path(checkpoint), str(options.model_name_or_path), options.model_revision)
    if not trains:
        _evaluate(trainer, checkpoint)
        return trainer
    files = ResultFiles(job, trainer)
    if finished is not None:
        _end_finished_run(trainer, finished, files)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _PEFT_OFFLINE, module="peft")
        _train_and_save(trainer, checkpoint, files)
    if trainer.is_world_process_zero():
        _report(trainer, options.use_peft)
    return trainer


def _end_finished_run(trainer: Trainer, record: RunConfig, files: ResultFiles) -> None:
    """Exit with status 0 if the folder's model was trained on this very data."""
    output = str(trainer.args.output_dir)
    if not files.data or record.get("data") != files.data:  # a stream has no fingerprint
        raise output_folder.holds_a_model(output)
    if trainer.is_world_process_zero():
        print(f"A run with these settings and data has finished in {printable(output)}. Nothing was trained.")
    raise SystemExit(0)


def _train_and_save(trainer: Trainer, checkpoint: str | None, files: ResultFiles) -> None:
    args, output = trainer.args, Path(str(trainer.args.output_dir))
    trainer.add_callback(files)
    if isinstance(trainer, AxolotlTrainer):
        trainer.add_callback(Outline(trainer))
        trainer.add_callback(AttentionLine(trainer.model))
    if not isinstance(trainer, CheckpointMixin):
        trainer.train(resume_from_checkpoint=checkpoint)
        if trainer.is_fsdp_enabled:
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")  # any other saves nothing
        trainer.save_model()
        if args.should_save:
            files.write(output)
            warn_if_it_needs_merging(output)
        return
    trainer._model_file_writers.append(files.write)
    with trainer._holding(output):
        trainer.train(resume_from_checkpoint=checkpoint)
        if not trainer.interrupted:
            trainer.save_model()
            wait_without_limit()  # for an upload, too
            return
    if args.should_save:
        print(
            f"axo: stopped at step {trainer.state.global_step}, with a checkpoint in {printable(str(output))}. "
            "To continue, run the same command with --resume_from_checkpoint auto",
            file=sys.stderr,
        )
    raise SystemExit(INTERRUPTED)


def _evaluate(trainer: Trainer, checkpoint: str | None) -> None:
    if checkpoint is not None:
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise ValueError(
                "FSDP and DeepSpeed load a checkpoint only to train. To evaluate it, name it as model_name_or_path "
                "or adapter_path, and leave out resume_from_checkpoint."
            )
        getattr(trainer, "_load_for_evaluation", trainer._load_from_checkpoint)(checkpoint)
    metrics = trainer.evaluate()
    if trainer.is_world_process_zero():
        print_metrics(metrics)


def _report(trainer: Trainer, adapter: bool) -> None:
    args = trainer.args
    for name in () if args.load_best_model_at_end else ("loss", "reward"):
        values = [entry[f"eval_{name}"] for entry in trainer.state.log_history if f"eval_{name}" in entry]
        if values:
            print(f"Last evaluation {name}: {values[-1]:.4f}")
    where = printable(str(args.output_dir))
    print(
        f"The adapter is in {where}. `axo merge` makes a plain model of it." if adapter else f"The model is in {where}"
    )
