"""Makes the training arguments, with the defaults that suit a command but not a library."""

import re
import warnings
from typing import Any, cast

import torch
from transformers import TrainingArguments
from transformers.integrations.integration_utils import get_available_reporting_integrations
from transformers.trainer_pt_utils import AcceleratorConfig

from axo_core.cli.datasets import DataOptions
from axo_core.cli.settings import build, declared_by_user
from axo_core.extras import MissingExtraError, install_command, require_extra
from axo_core.loading.precision import default_precision
from axo_core.monitoring.store import default_store_path
from axo_core.objectives import objective_of
from axo_core.options import OptionValues

_POSITIVE = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "max_seq_length",
)
_NOT_NEGATIVE = ("learning_rate", "weight_decay", "max_grad_norm", "logging_steps", "eval_steps", "save_steps", "seed")
BITSANDBYTES_OPTIMIZER = re.compile(r"paged_|lion|ademamix|adamw_8bit|\w+_bnb")
_TRACKERS = ("tensorboard", "wandb", "mlflow", "trackio", "comet_ml", "clearml", "dvclive", "swanlab")  # as on PyPI


def make_arguments(
    args_cls: type[TrainingArguments], given: OptionValues, data: DataOptions, lasting: OptionValues
) -> TrainingArguments:
    """`args_cls` from the settings `given` and the run's `lasting` defaults. A subclass's own default wins."""
    _check_ranges(given)
    ours = _defaults(given, data) | default_precision(given, lasting.get("bf16_on_cpu", False)) | lasting
    defaults = {key: value for key, value in ours.items() if not declared_by_user(args_cls, key)}
    settings = defaults | given
    if str(settings.get("run_store")).lower() in ("none", "false", "no", "off"):
        settings["run_store"] = None
    if not settings.get("sample_packing") and not objective_of(_as_arguments(args_cls, settings)).counts_groups:
        settings.pop("excess_length_strategy", None)  # the trainer would call it idle, but data preparation applies it
    if "gradient_checkpointing" in settings and "activation_checkpointing" not in settings:
        settings["activation_checkpointing"] = settings.pop("gradient_checkpointing")
    if settings.get("deepspeed"):
        require_extra("deepspeed", "deepspeed", "The option deepspeed")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`gradient_checkpointing", FutureWarning)
        args = build(args_cls, settings)
    _check_installed(args)
    if not data.evaluates and (args.eval_strategy != "no" or args.eval_on_start):
        raise ValueError("Evaluation is asked for, but there is no data for it. Set eval_dataset or eval_fraction.")
    if data.streaming and args.max_steps <= 0 and given.get("do_train", True):
        raise ValueError("streaming needs max_steps, because a stream has no length.")
    if data.streaming:
        # Each further worker would give every row again, and one that is kept would not learn of a new epoch.
        args.dataloader_num_workers, args.dataloader_persistent_workers = min(args.dataloader_num_workers, 1), False
    if data.streaming and not given.get("sample_packing"):
        accelerator = cast(AcceleratorConfig, args.accelerator_config)
        if accelerator.dispatch_batches is None:
            accelerator.dispatch_batches = False  # it could not join batches of unequal widths
    if given.get("do_train") is False and not (data.evaluates and given.get("do_eval", True)):
        raise ValueError(
            "do_train is false, which leaves only evaluation. Set eval_dataset or eval_fraction, and do_eval."
        )
    plugin = getattr(args, "deepspeed_plugin", None)
    if plugin is not None and plugin.zero_stage == 3:
        # Without this, the run would end with shards and no model.
        plugin.deepspeed_config["zero_optimization"].setdefault("stage3_gather_16bit_weights_on_model_save", True)
        if args.use_cpu and torch.distributed.is_initialized():
            import deepspeed

            deepspeed.init_distributed("gloo")  # accelerate does so on GPUs only, and ZeRO-3 needs it to load a model
    return args


def _as_arguments(args_cls: type, settings: OptionValues) -> Any:
    """An unchecked `args_cls`, which sets up no device."""
    args: Any = object.__new__(args_cls)
    vars(args).update(settings)
    return args


def _defaults(given: OptionValues, data: DataOptions) -> OptionValues:
    defaults: OptionValues = {
        "enable_jit_checkpoint": True,
        "run_store": str(default_store_path()),
        "logging_steps": 10,
    }
    if (data.evaluates and given.get("do_eval", True)) or given.get("eval_steps"):
        defaults["eval_strategy"] = "steps" if given.get("eval_steps") else "epoch"
        if given.get("load_best_model_at_end") and not given.keys() & {"eval_strategy", "save_steps"}:
            defaults["save_strategy"] = defaults["eval_strategy"]
    if given.get("dtype") in ("bfloat16", "float16"):
        defaults["keep_half_precision_weights"] = True
    if data.keep_columns:
        defaults["remove_unused_columns"] = False
    if not torch.accelerator.is_available():
        defaults["use_cpu"] = True  # without it, each rank of a CPU job would train alone
    return defaults


def _check_installed(args: TrainingArguments) -> None:
    """The trainer would find these missing only once the weights are loaded."""
    if getattr(args, "fp8", False):
        require_extra("torchao", "fp8", "fp8")
    optimizer = str(getattr(args.optim, "value", args.optim))
    if BITSANDBYTES_OPTIMIZER.match(optimizer):
        require_extra("bitsandbytes", "bitsandbytes", f"optim: {optimizer}")
    for name in args.report_to or ():
        if name in _TRACKERS and name not in get_available_reporting_integrations():
            raise MissingExtraError(f"report_to needs {name}, which is not installed. Run: {install_command(name)}")


def _check_ranges(given: OptionValues) -> None:
    """transformers accepts these, and fails much later or trains nothing."""
    if given.get("max_steps") == 0:
        raise ValueError("max_steps is 0, so nothing would be trained. Remove it to train for num_train_epochs.")
    for key, value in given.items():
        if value is not None and key in _POSITIVE and value <= 0:
            raise ValueError(f"{key} is {value}, but must be positive.")
        if value is not None and key in _NOT_NEGATIVE and value < 0:
            raise ValueError(f"{key} is {value}, but cannot be negative.")
