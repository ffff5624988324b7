"""`model_init_kwargs`: changes to a model's config. They are saved with a result, since an adapter has no config."""

import logging
from copy import deepcopy
from dataclasses import fields
from pathlib import Path

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig, modeling_rope_utils

from axo_core.checkpoint.model_files import INIT_KWARGS
from axo_core.checkpoint.records import read_record, write_record
from axo_core.checkpoint.writes import whole_file
from axo_core.options import OptionValues
from axo_core.redaction import is_secret, without_secrets

# Keywords of `from_pretrained` that the tokenizer, the precision or the record of the base must agree with.
_SET_ELSEWHERE = {
    "revision": "model_revision",
    "dtype": "dtype",
    "torch_dtype": "dtype",
    "attn_implementation": "attn_implementation",
    "trust_remote_code": "trust_remote_code",
    "quantization_config": "load_in_4bit or load_in_8bit",
    "token": "the variable HF_TOKEN",
    "cache_dir": "the variable HF_HOME",
    "local_files_only": "the variable HF_HUB_OFFLINE",
}
_ROPE = "rope_parameters"
_NOT_OF_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def check_init_kwargs(kwargs: OptionValues) -> None:
    """Refuse what has a setting of its own, and what must not be saved with a model."""
    for key in kwargs:
        if key in _SET_ELSEWHERE:
            raise ValueError(f"model_init_kwargs cannot hold {key}. Set {_SET_ELSEWHERE[key]} instead.")
    if _holds_secret(kwargs):
        raise ValueError("model_init_kwargs seems to hold a secret, which would be saved with the model. Remove it.")


def _holds_secret(value: object) -> bool:
    if isinstance(value, dict):
        return any(is_secret(str(key)) or _holds_secret(item) for key, item in value.items())
    if isinstance(value, list):
        return any(map(_holds_secret, value))
    return isinstance(value, str) and without_secrets(value) != value


def save_init_kwargs(folder: Path, kwargs: OptionValues | None) -> None:
    if kwargs:
        with whole_file(folder / INIT_KWARGS) as path:
            write_record(path, {"model_init_kwargs": kwargs})


def saved_init_kwargs(folder: Path) -> OptionValues:
    """Those of a result or a checkpoint."""
    if not (folder / INIT_KWARGS).exists():
        return {}
    kwargs: OptionValues = read_record(folder / INIT_KWARGS, model_init_kwargs=dict)["model_init_kwargs"]
    check_init_kwargs(kwargs)
    return kwargs


def changed_config(config: PreTrainedConfig, changes: OptionValues, prefix: str = "") -> PreTrainedConfig:
    """`config` made anew with `changes`, so that it is the very config that a saved model loads with."""
    settings, wanted = config.to_dict(), {}
    for given_key, value in deepcopy(changes).items():
        key = _ROPE if given_key == "rope_scaling" else config.attribute_map.get(given_key, given_key)
        name, present = prefix + given_key, getattr(config, key, None)
        if not _has_setting(config, key):
            raise _ignored(config, name, _where_else(config, key))
        if isinstance(present, PreTrainedConfig) and isinstance(value, dict):
            settings[key] = changed_config(present, value, f"{name}.").to_dict()
        elif key == _ROPE and isinstance(value, dict):
            settings[key] = _changed_rope(config, present or {}, value, name)
        else:
            settings[key] = wanted[key] = value
    try:
        changed = type(config).from_dict(settings)
    except (StrictDataclassError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"model_init_kwargs do not suit a {config.model_type} model: {error}") from None
    for key, value in wanted.items():
        found = getattr(changed, key)
        if (list(found) if isinstance(found, tuple) else found) != value:
            raise _ignored(config, prefix + key, f"With its other settings, that is always {found}.")
    for key in changes.keys() & {_ROPE, "rope_scaling"}:
        _check_rope(changed, changes[key] or {}, prefix + key)
    return changed


def _has_setting(config: PreTrainedConfig, key: str) -> bool:
    """A config keeps any key that its file has, but the models in transformers read those that it declares."""
    if type(config).__module__.startswith("transformers."):
        return key in {field.name for field in fields(config)}
    return key in vars(config)


def _where_else(config: PreTrainedConfig, key: str) -> str:
    if key in _NOT_OF_SCALING and _has_setting(config, _ROPE):
        return f"Put it under {_ROPE}."
    if _has_setting(config.get_text_config(), key):
        return "Put it under text_config."
    return "Only the settings of its config can be changed."


def _changed_rope(config: PreTrainedConfig, present: OptionValues, changes: OptionValues, name: str) -> OptionValues:
    """What is not named stays, such as `rope_theta`, except that another kind of scaling replaces the present one."""
    layer_types = [key for key, value in present.items() if isinstance(value, dict)]
    if layer_types:
        for key, value in changes.items():
            if key not in layer_types or not isinstance(value, dict):
                raise _ignored(config, f"{name}.{key}", f"Put it under {' or '.join(layer_types)}.")
        return present | {key: _changed_rope(config, present[key], changes[key], f"{name}.{key}") for key in changes}
    kind = changes.get("rope_type", changes.get("type", present.get("rope_type")))
    kinds = ["default", *modeling_rope_utils.ROPE_INIT_FUNCTIONS]
    if kind != present.get("rope_type"):
        if kind not in kinds:
            raise ValueError(f"model_init_kwargs: rope_type is {kind}, but must be one of {', '.join(kinds)}.")
        present = {key: value for key, value in present.items() if key in _NOT_OF_SCALING}
    return present | changes | {"rope_type": kind}


def _check_rope(config: PreTrainedConfig, changes: OptionValues, name: str) -> None:
    """transformers only logs the keys that a kind of scaling does not read."""
    messages: list[str] = []
    logger = logging.getLogger(modeling_rope_utils.__name__)

    def collect(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addFilter(collect)
    try:
        config.validate_rope()
    finally:
        logger.removeFilter(collect)
        logger.setLevel(level)
    unread = " ".join(message.rpartition(":")[2] for message in messages if message.startswith("Unrecognized keys"))
    for parameters in [value for value in changes.values() if isinstance(value, dict)] or [changes]:
        for key in parameters:
            if repr(key) in unread:
                raise _ignored(config, f"{name}.{key}", "Check its spelling, and rope_type.")


def _ignored(config: PreTrainedConfig, name: str, advice: str) -> ValueError:
    return ValueError(f"A {config.model_type} model would ignore {name} in model_init_kwargs. {advice}")
