"""`axo train`, and `axo_core.main`, which is the same command for a subclass.

The cheap checks come first: settings, output folder, model config, tokenizer and data. The weights load last.
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from inspect import get_annotations
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from axo_core.cli.datasets import DataOptions, load_data
from axo_core.cli.defaults import make_arguments
from axo_core.cli.errors import exit_status, printable
from axo_core.cli.help import asked_about, help_text
from axo_core.cli.output_folder import checkpoint_to_resume
from axo_core.cli.settings import build, read_settings
from axo_core.loading.adapters import adopt_adapter
from axo_core.loading.base_record import check_record, write_record
from axo_core.loading.companions import check_companion, load_companion
from axo_core.loading.fsdp_broadcast import prefer_one_loader
from axo_core.loading.lora_targets import describe_training
from axo_core.loading.model import load_model, load_model_config
from axo_core.loading.options import ModelOptions
from axo_core.loading.precision import describe_precision
from axo_core.loading.tokenizer import adopt_template, load_tokenizer
from axo_core.loading.towers import copy_processor_files
from axo_core.monitoring.otel import configure_from_environment
from axo_core.objectives import objective_of
from axo_core.objectives.base import Objective
from axo_core.objectives.sequence import as_objective
from axo_core.options import declared_by_user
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
    groups: dict[str, type] = {"Data": DataOptions, "Model": ModelOptions, "Training": args_cls}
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
    options: ModelOptions = build(ModelOptions, given)
    options.refuse_ineffective(given)
    data: DataOptions = build(DataOptions, given)
    data.keep(given.get("keep_together"))
    args = make_arguments(args_cls, given, data)
    objective = objective_of(args) if function is None else as_objective(function)
    companions = _companions(options, args_cls, objective)
    if args.n_gpu > 1 and (getattr(args, "uses_segments", False) or function or options.quantised):
        raise ValueError(
            f"Packing, pairs and quantised models need one process for each of the {args.n_gpu} GPUs. Launch with "
            f"`torchrun --nproc-per-node {args.n_gpu} -m axo_core train ...` (or with your script in place of "
            "`-m axo_core train`), or choose one GPU with CUDA_VISIBLE_DEVICES=0."
        )
    output = str(args.output_dir)
    trains, checkpoint = given.get("do_train", True), None
    if trains or args.resume_from_checkpoint:
        checkpoint = checkpoint_to_resume(output, args.resume_from_checkpoint, args.save_on_each_node)
    if getattr(args, "tracing", False):
        configure_from_environment()

    if options.adapter_path:
        adopt_adapter(options, given)
    config = load_model_config(options)
    tokenizer, tokens = load_tokenizer(options)
    others = {key: check_companion(name, f"{key}_name_or_path", options, tokenizer) for key, name in companions.items()}
    strategy = given.get("excess_length_strategy")
    train_data, eval_data = load_data(data, args, tokenizer, strategy, objective, "teacher_model" in others)
    turn_end = adopt_template(tokenizer, data.chat_template)
    if not options.adapter_path:
        tokens += turn_end

    # A subclass's constructor may read or copy the weights, so there every rank has them unless it is told otherwise.
    if trainer_cls.__init__ is AxolotlTrainer.__init__:
        prefer_one_loader(args, options, config, tokens)
    model = load_model(options, config, args, tokenizer, tokens, checkpoint)
    if args.process_index == 0:
        print(describe_precision(args, model), describe_training(model), sep="\n", file=sys.stderr)
    trainer = trainer_cls(
        model=model,
        args=args,
        train_dataset=train_data,
        eval_dataset=eval_data,
        processing_class=tokenizer,
        callbacks=list(callbacks),
        **{key: load_companion(each, args) for key, each in others.items()},
        **({} if function is None else {"objective": function}),
    )
    if hasattr(trainer, "record_settings"):
        trainer.record_settings(asdict(data) | asdict(options))
    if options.use_peft:
        base = str(options.model_name_or_path), options.model_revision
        if checkpoint:
            check_record(Path(checkpoint), *base)
        trainer.add_callback(_RecordBase(*base))
    if not trains:
        _evaluate(trainer, checkpoint)
        return trainer
    trainer.train(resume_from_checkpoint=checkpoint)
    if getattr(trainer, "interrupted", False):
        if args.should_save:
            print(
                f"axo: stopped at step {trainer.state.global_step}, with a checkpoint in {printable(output)}. "
                "To continue, run the same command with --resume_from_checkpoint auto",
                file=sys.stderr,
            )
        raise SystemExit(INTERRUPTED)
    _save(trainer, model, options)
    return trainer


def _companions(options: ModelOptions, args_cls: type, objective: Objective) -> dict[str, str]:
    """The trainer's keyword for each further model that is named. A key that `args_cls` declares is not ours."""
    found = {}
    for key, is_read, needs in (
        ("ref_model", objective.reference, "dpo"),
        ("teacher_model", objective.columns, "distill"),
    ):
        if (name := getattr(options, option := f"{key}_name_or_path")) and not declared_by_user(args_cls, option):
            if not is_read:
                raise ValueError(f"{option} would have no effect without objective: {needs}.")
            found[key] = name
    return found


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
    if not args.should_save:
        return
    copy_processor_files(model, options, Path(str(args.output_dir)))
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    if losses and not args.load_best_model_at_end:
        print(f"Last evaluation loss: {losses[-1]:.4f}")
    where = printable(str(args.output_dir))
    print(
        f"The adapter is in {where}. `axo merge` makes a plain model of it." if adapter else f"The model is in {where}"
    )
