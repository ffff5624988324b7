"""The files that make a folder a model, and which of them a new model in that folder outdates."""

from collections.abc import Iterable
from pathlib import Path

from torch import nn

from axo_core.checkpoint.records import read_json, write_json

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
CONFIGS = (CONFIG, ADAPTER_CONFIG)  # a folder without either does not load
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TRAINED_PARTS = "trained_parts.safetensors"
INIT_KWARGS = "model_init_kwargs.json"
HEAD = "head_config.json"
BASE_RECORD = "base_model.json"
RUN_CONFIG = "run_config.json"
# A tokenizer writes these only if it has their content, and reads them wherever it finds them.
OPTIONAL_TOKENIZER_FILES = (
    "chat_template.jinja",
    "additional_chat_templates",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
)
_RECORDS = (BASE_RECORD, RUN_CONFIG, INIT_KWARGS, HEAD)
_USE_CACHE = "_use_cache_as_loaded"


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def outdated_files(folder: Path, new: Path) -> tuple[list[Path], list[Path]]:
    """What in `folder` would be mistaken for a part of the model in `new`.

    First come the weights that the new ones replace under other names. The rest has no successor.
    """
    is_adapter = bool(matching(new, ADAPTER_WEIGHTS))
    if not is_adapter and not matching(new, WEIGHTS):
        return [], []
    orphaned = [TRAINED_PARTS, *_RECORDS]
    if is_adapter and _is_base_of(new, folder):
        orphaned = [TRAINED_PARTS]
    elif matching(folder, (*WEIGHTS, *ADAPTER_WEIGHTS)):
        if not is_adapter:
            orphaned += [ADAPTER_CONFIG, *ADAPTER_WEIGHTS]
        elif matching(folder, WEIGHTS):
            orphaned += [CONFIG, "generation_config.json", *WEIGHTS]
        if (new / "tokenizer_config.json").exists():
            orphaned += OPTIONAL_TOKENIZER_FILES

    def not_renewed(patterns: Iterable[str]) -> list[Path]:
        return [path for path in matching(folder, patterns) if not (new / path.name).exists()]

    return not_renewed(ADAPTER_WEIGHTS if is_adapter else WEIGHTS), not_renewed(orphaned)


def _is_base_of(adapter: Path, folder: Path) -> bool:
    base = read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
    return bool(base) and Path(str(base)).resolve() == folder.resolve()


def remember_use_cache(model: object) -> None:
    """Note the config's `use_cache` before a Trainer turns it off. The note outlasts that Trainer, for the next."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(module, "save_pretrained") and hasattr(module, "config"):
            vars(module).setdefault(_USE_CACHE, getattr(module.config, "use_cache", None))


def restore_use_cache(model: nn.Module, folder: Path) -> None:
    """Give the config that was saved in `folder` the value that `remember_use_cache` found."""
    noted = [vars(module)[_USE_CACHE] for module in model.modules() if _USE_CACHE in vars(module)]
    if not noted or not (folder / CONFIG).exists():
        return
    config = read_json(folder / CONFIG)
    config["use_cache"] = noted[0]
    if noted[0] is None:  # as in a model with towers, whose text config has it
        del config["use_cache"]
    write_json(folder / CONFIG, config)
