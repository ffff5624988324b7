"""What a scalar head needs of its model's config. It is saved with the weights, since an adapter has no config."""

from pathlib import Path

from transformers import PreTrainedConfig

from axo_core.checkpoint.model_files import HEAD
from axo_core.checkpoint.records import Record, read_record, write_record
from axo_core.heads import class_names


def save_head(config: PreTrainedConfig, folder: Path) -> None:
    pad_token_id = getattr(config.get_text_config(), "pad_token_id", None)
    record = {"classes": class_names(config), "problem_type": config.problem_type, "pad_token_id": pad_token_id}
    write_record(folder / HEAD, record)


def saved_head(folder: Path) -> Record | None:
    if not (folder / HEAD).exists():
        return None
    return read_record(folder / HEAD, classes=list, problem_type=str | None, pad_token_id=int | None)


def check_same_classes(config: PreTrainedConfig, folder: Path) -> None:
    """The head's shape cannot show that its outputs have come to mean other classes."""
    saved = saved_head(folder)
    if saved is not None and saved["classes"] != class_names(config):
        raise ValueError(
            f"The classes are {class_names(config)!r:.200}, but {folder} was trained with {saved['classes']!r:.200}. "
            "Resume with those as class_names, or start a new run in another output_dir."
        )
