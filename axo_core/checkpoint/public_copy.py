"""What is pushed to the Hub: a copy of a model or a checkpoint that says nothing of this machine's folders."""

import os
import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import ModelCard
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from axo_core.checkpoint import model_files
from axo_core.checkpoint.folders import file_of_run
from axo_core.checkpoint.manifest import MANIFEST, TRAINER_STATE, seal
from axo_core.checkpoint.records import read_json, read_record, write_json, write_record
from axo_core.checkpoint.reference import FILE_NAME as REFERENCE_SCORES

# The run's settings, which are full of paths. TensorBoard's files hold them too, and completions quote the data.
_NEVER_PUSHED = (model_files.RUN_CONFIG, "training_args.bin", "*tfevents*", "completions.jsonl", "completions.*.jsonl")
_NOT_OF_THE_MODEL = ("_*", "checkpoint-*", ".git", ".cache", REFERENCE_SCORES)
_MODEL = (
    *model_files.WEIGHTS,
    *model_files.ADAPTER_WEIGHTS,
    *model_files.OPTIONAL_TOKENIZER_FILES,
    model_files.TRAINED_PARTS,
    model_files.INIT_KWARGS,
    model_files.BASE_RECORD,
    *("*config.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
)
_MAY_HOLD_PATHS = (
    *model_files.CONFIGS,
    "tokenizer_config.json",
    "*processor_config.json",
    model_files.BASE_RECORD,
    TRAINER_STATE,
)
_PATH_KEYS = ("*name_or_path", "*_file", "best_model_checkpoint")
_NAME_KEYS = ("model", "output_dir")  # their readers need a string


def copy_output(output_dir: Path, copy: Path) -> None:
    """The finished model, with whatever else the user has put beside it."""
    _copy((path for path in output_dir.iterdir() if not _is_one_of(path.name, _NOT_OF_THE_MODEL)), copy)


def copy_model(checkpoint: Path, copy: Path) -> None:
    """The model alone, out of a checkpoint."""
    _copy((path for path in checkpoint.iterdir() if _is_one_of(path.name, _MODEL)), copy)


def copy_checkpoint(checkpoint: Path, copy: Path) -> None:
    """A checkpoint that can still be resumed."""
    _copy((path for path in checkpoint.iterdir() if path.name != MANIFEST), copy)
    _copy_defaults(file_of_run(checkpoint, model_files.RUN_CONFIG), copy)
    if (checkpoint / MANIFEST).exists():
        seal(copy)


def outdated_patterns(copy: Path) -> list[str]:
    """The files of an earlier push that would be read as a part of this model, unless it brings its own."""
    patterns = [model_files.TRAINED_PARTS, model_files.INIT_KWARGS, model_files.HEAD]
    if (copy / "tokenizer_config.json").exists():
        patterns += model_files.OPTIONAL_TOKENIZER_FILES
    if model_files.matching(copy, model_files.WEIGHTS):
        patterns += [*model_files.WEIGHTS, model_files.ADAPTER_CONFIG, *model_files.ADAPTER_WEIGHTS]
    return patterns


def _copy(paths: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        target = folder / path.name
        if _is_one_of(path.name, _NEVER_PUSHED):
            continue
        if path.is_dir():
            _copy(path.iterdir(), target)
        elif _is_one_of(path.name, _MAY_HOLD_PATHS):
            write_json(target, _without_paths(read_json(path)))
        elif path.name == "README.md":
            _copy_card(path, target)
        elif path.name == REFERENCE_SCORES:
            with safe_open(path, "numpy") as scores:
                about = scores.metadata()
            save_file(load_file(path), target, {key: str(_without_paths(text, key)) for key, text in about.items()})
        else:
            _link(path, target)


def _copy_defaults(run_config: Path, folder: Path) -> None:
    """The run's record without its settings. A checkpoint that has none is resumed with the defaults of 0.2."""
    if run_config.exists():
        write_record(folder / run_config.name, read_record(run_config) | {"settings": {}})


def _link(path: Path, target: Path) -> None:
    """A hard link takes no room, and outlasts the rotation of its checkpoint while the upload goes on."""
    try:
        os.link(path.resolve(), target)
    except OSError:
        shutil.copyfile(path, target)


def _copy_card(path: Path, target: Path) -> None:
    """peft names the base model in a card's metadata and in a tag, even if it is a folder."""
    card = ModelCard.load(path)
    if _is_local(card.data.get("base_model")):
        card.data["base_model"] = None
    if card.data.get("tags"):
        prefix, tags = "base_model:adapter:", card.data["tags"]
        card.data["tags"] = [tag for tag in tags if not (tag.startswith(prefix) and _is_local(tag[len(prefix) :]))]
    card.save(target)


def _without_paths(value: object, key: str = "") -> object:
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    if _is_one_of(key, _PATH_KEYS) and _is_local(value):
        return None  # the folder's name alone might be that of another model on the Hub
    if key in _NAME_KEYS and _is_local(value):
        return "a local folder"
    return value


def _is_local(value: object) -> bool:
    return isinstance(value, str) and (os.path.isabs(value) or os.path.exists(value))


def _is_one_of(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
