"""`axo eval`: scores a model, an adapter, a checkpoint or a run, and trains nothing."""

import json
import math
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

from axo_core.cli.errors import printable
from axo_core.cli.run_config import read_run_config, trained_model
from axo_core.cli.settings import option_types, read_settings
from axo_core.options import OptionValues

_HELP = """\
usage: axo eval CONFIG_OR_RUN [--key value ...] [--json]

Prints the evaluation metrics of a run's result, a checkpoint, an adapter, a model, or a config's model.

  axo eval outputs/run                                on the run's own evaluation data, under its objective
  axo eval outputs/run --eval_dataset other.jsonl     on other data
  axo eval MODEL --dataset test.jsonl --reward_funcs math    also the mean reward of its greedy answers
  axo eval MODEL --dataset test.jsonl --json          one JSON object, and nothing else on standard output
  torchrun --nproc-per-node 4 -m axo_core eval outputs/run

Every option of `axo train` is accepted, and wins over the run's. Without evaluation data, all of dataset is scored."""
_DATA = ("dataset", "eval_dataset", "eval_fraction")
_NOT_FOR_EVALUATION = """
    resume_from_checkpoint deepspeed fsdp fsdp_config report_to push_to_hub load_best_model_at_end metric_for_best_model
    tracing eval_on_start eval_strategy eval_steps check_exactness sequence_parallel_degree sequence_parallel_scheme
    max_epochs optim optim_args embedding_lr embedding_lr_scale lr_groups loraplus_lr_ratio loraplus_lr_embedding
    save_strategy do_eval train_vision use_vllm vllm_mode vllm_server_base_url vllm_gpu_memory_utilization
    max_sampler_gap
"""
_OF_ROLLOUTS = ("grpo_", "rollout_", "num_generations", "mask_truncated_completions")  # how their names start
_OF_REWARDS = ("reward_funcs", "reward_weights", "max_completion_length")
_NO_START = "The objective needs the model that the run started from. Name it with --ref_model_name_or_path."
_ONLY_FOR_THE_START = ("adapter_path", "use_peft", "eos_token", "pad_token", "added_tokens", "use_rslora", "use_dora")


def run(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return
    words = [word for word in argv if word != "--json"]
    if not words:
        raise ValueError("Name a run, a model or a config. `axo eval --help` has examples.")
    is_config = words[0].startswith("--") or words[0].lower().endswith((".yaml", ".yml", ".json"))
    target = None if is_config else words.pop(0)
    model = {} if target is None else trained_model(target)
    with redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as scratch:
        metrics = _evaluate(words, Path(target).expanduser() if target else None, model, scratch)
    if metrics is not None and "--json" in argv:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()}))
    elif metrics is not None:
        print_metrics(metrics)


def print_metrics(metrics: Mapping[str, object]) -> None:
    for name, value in metrics.items():
        print(printable(f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}"))


def _evaluate(words: list[str], folder: Path | None, model: dict[str, str], scratch: str) -> dict[str, float] | None:
    """The metrics, on the main rank. `model` is the option that loads `folder`, whose run's settings `words` amend."""
    # Imported here, so that --help and a wrong path do not wait for torch.
    from axo_core.checkpoint.reference import FILE_NAME
    from axo_core.cli.job import OPTION_CLASSES, Job
    from axo_core.loading.adapters import read_adapter_config
    from axo_core.objectives import objective_of

    flags = read_settings(words, OPTION_CLASSES)
    saved = _saved(folder, option_types(OPTION_CLASSES)) if folder else {}
    if "reward_funcs" not in flags:
        saved = _without_code(saved)
    given = _settings_for_result(saved, flags, "adapter_path" in model) | model | flags
    if not (given.get("dataset") or given.get("eval_dataset")):
        raise ValueError(
            "There are no saved settings that name the data. Give --eval_dataset FILE or, for a run's own held-out "
            "rows, its --dataset and --eval_fraction. Add any --seed, --max_seq_length, --chat_template, --train_on, "
            "--objective or --orpo_alpha that it had; or name its config, with --adapter_path or --model_name_or_path."
        )
    if not given.get("eval_fraction"):  # so the training data is not prepared for nothing
        given["eval_dataset"] = given.get("eval_dataset") or given["dataset"]
        given["streaming"] = False
    typed = {word.lstrip("-").partition("=")[0] for word in words}
    given = {key: value for key, value in given.items() if key not in _NOT_FOR_EVALUATION.split() or key in typed}
    has_scores = folder and (folder / FILE_NAME).exists() and not flags.keys() & {*_DATA, "max_seq_length"}
    has_scores = has_scores and given.get("objective") != "grpo"  # its completions are new each time
    given |= {"do_train": False, "output_dir": scratch, "run_store": "none", "progress": "none"}
    lacks_reference = objective_of(SimpleNamespace(**given)).reference and not given.get("ref_model_name_or_path")
    parts: OptionValues = {}
    if lacks_reference and folder and not has_scores:
        if saved.keys() & {"model_name_or_path", "adapter_path"}:
            parts["ref_model"] = _starting_model(given, saved, folder)
        elif given.get("adapter_path"):
            given["ref_model_name_or_path"] = read_adapter_config(given["adapter_path"]).base_model_name_or_path
        else:
            raise ValueError(_NO_START)
    trainer = Job(given, evaluates_only=True).trainer(**parts)
    if lacks_reference and has_scores:
        trainer._get_reference().identify(trainer._runner, folder)
    metrics: dict[str, float] = trainer.evaluate()
    metrics.pop("epoch", None)  # this trainer's, which is 0, and not the run's
    return metrics if trainer.is_world_process_zero() else None


def _starting_model(given: OptionValues, saved: OptionValues, folder: Path) -> object:
    """The model as the run set it up: with its added tokens, its quantisation and the adapter that it continued."""
    from axo_core.checkpoint.reference import ReferenceScores, weight_digests
    from axo_core.cli.job import Job
    from axo_core.loading.options import ModelOptions

    model_options = option_types([ModelOptions])
    settings = {key: value for key, value in given.items() if key not in model_options}
    settings |= {key: value for key, value in saved.items() if key in model_options or key == "seed"}
    model = Job(settings, evaluates_only=True).trainer().model
    stored = ReferenceScores.load(folder)
    if stored is not None and not stored.has_weights_of(ReferenceScores("", *weight_digests(model))):
        raise ValueError(f"{stored.model} does not have the weights that it had when the run began. {_NO_START}")
    return model


def _saved(folder: Path, types: Mapping[str, object]) -> OptionValues:
    """The run's settings, without those that only its subclass had."""
    from axo_core.cli.lasting_defaults import of_saved_run
    from axo_core.loading.init_kwargs import saved_init_kwargs

    config = read_run_config(folder)
    if config is None:
        return {}
    if config["has_own_loss"]:
        print("axo: this run had a trainer or an objective of its own. These are the built-in objective's metrics.")
    settings = of_saved_run(folder, config["settings"], keeps_layout=False) | config["settings"]
    settings["model_init_kwargs"] = saved_init_kwargs(folder)  # also where a resume or an adapter supplied them
    has_own_policy_loss = config["has_own_loss"] and settings.get("objective") != "grpo"
    of_subclass = _OF_ROLLOUTS if has_own_policy_loss else ()
    return {key: value for key, value in settings.items() if key in types and not key.startswith(of_subclass)}


def _without_code(saved: OptionValues) -> OptionValues:
    """A run's folder may come from anyone, so a file that only it names is never run."""
    from axo_core.rollouts.rewards.sources import runs_a_file

    names = saved.get("reward_funcs") or []
    if not any(map(runs_a_file, names)):
        return saved
    shown = printable(" ".join(names))
    print(f"axo: this run's rewards are code, which runs only if you name it: --reward_funcs {shown}")
    return {key: value for key, value in saved.items() if key not in _OF_REWARDS}


def _settings_for_result(saved: OptionValues, flags: OptionValues, is_adapter: bool) -> OptionValues:
    """The run's settings, less those that its result has taken in and those that `flags` replace."""
    from axo_core.objectives import ObjectiveOptions

    dropped = {*_ONLY_FOR_THE_START, *(key for key in saved if key.startswith("lora_"))}
    dropped |= set() if is_adapter else {"model_revision"}
    if flags.keys() & set(_DATA[:2]):
        dropped |= set(_DATA)
    elif "eval_fraction" in flags:
        dropped.add("eval_dataset")
    if flags.keys() & {"objective", "orpo_alpha"} and flags.get("objective") != saved.get("objective", "unset"):
        dropped |= {key for key in saved if key.startswith(("ref_model", "teacher_model", *_OF_ROLLOUTS))}
        dropped |= option_types([ObjectiveOptions]).keys()
    if flags.get("reward_funcs", saved.get("reward_funcs")) != saved.get("reward_funcs"):
        dropped.add("reward_weights")
    return {key: value for key, value in saved.items() if key not in dropped}
