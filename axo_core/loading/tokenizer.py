"""Loads a run's tokenizer, and keeps the model's embeddings and stop tokens in step with it."""

import json
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from axo_core.checkpoint.records import read_json, write_json
from axo_core.data.chat.template import TODAY, resolve_template, stop_token_ids
from axo_core.loading.options import ModelOptions

# In a saved tokenizer whose EOS token is the end of a turn: the one that it had in training, which ends a document.
_EOS_IN_TRAINING = "eos_in_training"


def load_tokenizer(options: ModelOptions) -> tuple[PreTrainedTokenizerBase, list[int]]:
    """The tokenizer with the options' tokens, and the ids whose embeddings must be trained even under LoRA."""
    source, revision = options.model_name_or_path, options.model_revision
    if options.adapter_path and (Path(options.adapter_path) / "tokenizer_config.json").exists():
        source, revision = options.adapter_path, None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=options.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load a tokenizer from {source}: {error}") from error
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):  # transformers builds an empty one where files are missing
        raise FileNotFoundError(f"{source} has no tokenizer. Save the model's tokenizer there with save_pretrained.")

    if _EOS_IN_TRAINING in tokenizer.init_kwargs:
        tokenizer.eos_token = tokenizer.init_kwargs[_EOS_IN_TRAINING]
    if options.eos_token not in (None, tokenizer.eos_token):
        tokenizer.init_kwargs.pop(_EOS_IN_TRAINING, None)
    known, end = tokenizer.get_vocab(), tokenizer.eos_token
    named = {"eos_token": options.eos_token, "pad_token": options.pad_token}
    tokenizer.add_special_tokens({role: token for role, token in named.items() if token is not None})
    added = list(dict.fromkeys(options.added_tokens or ()))
    whole = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added if token not in whole])
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token

    # A token that the model has but has never ended on, such as a reserved one, needs training as much as a new one.
    if options.eos_token not in (None, end):
        added.append(tokenizer.eos_token)
    if options.pad_token is not None and options.pad_token not in known:
        added.append(options.pad_token)
    return tokenizer, sorted({tokenizer.convert_tokens_to_ids(token) for token in added})


def adopt_template(tokenizer: PreTrainedTokenizerBase, chat_template: str | None, has_chats: bool) -> list[int]:
    """Store the run's template in the tokenizer. Returns its end-of-turn token if the model never ended on that.

    Without `has_chats`, the model never sees the template that stands in where the tokenizer has none.
    """
    earlier = _turn_ends(tokenizer)
    if chat_template is not None or (has_chats and not tokenizer.chat_template and tokenizer.eos_token is not None):
        tokenizer.chat_template = resolve_template(tokenizer, chat_template)
    return [token for token in _turn_ends(tokenizer) if token not in (*earlier, tokenizer.eos_token_id)]


def fit_embeddings(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Give every token an embedding, and return the ids of the new rows. Spare rows are left in place."""
    rows = model.config.get_text_config().vocab_size
    if len(tokenizer) > rows:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=not model.get_input_embeddings().weight.is_meta)
    return list(range(rows, len(tokenizer)))


def set_stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make `generate` stop at the token that ends a turn in the tokenizer's template, as well as where it did."""
    config = model.generation_config
    wanted = [*_turn_ends(tokenizer), tokenizer.eos_token_id, *stop_tokens_of(config)]
    stops = [token for token in dict.fromkeys(wanted) if token is not None]
    config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    if tokenizer.pad_token_id is not None:
        config.pad_token_id = tokenizer.pad_token_id
    if tokenizer.eos_token_id is not None:
        text_config = model.config.get_text_config()
        text_config.eos_token_id = _with_stop(getattr(text_config, "eos_token_id", None), tokenizer.eos_token_id)


def stop_tokens_of(config: object) -> list[int | None]:
    """The `eos_token_id` of a model's config or a generation config, which may be one or several."""
    declared = getattr(config, "eos_token_id", None)
    return declared if isinstance(declared, list) else [declared]


def has_own_turn_end(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, has_chats: bool) -> bool:
    """Whether this run or an earlier one teaches an end of turn that the base model's `config` does not stop at."""
    if _EOS_IN_TRAINING in tokenizer.init_kwargs:
        return True
    stops = {*stop_tokens_of(config), *stop_tokens_of(config.get_text_config())}
    if tokenizer.eos_token_id not in stops:  # the run's own EOS token takes the place of the base's
        stops = set()
    return has_chats and not stops.issuperset(_turn_ends(tokenizer)[:1])


def save_turn_end(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Make the end of a turn the EOS token of the tokenizer and the config in `folder`, as llama.cpp needs."""
    turn_end = next(iter(_turn_ends(tokenizer)), tokenizer.eos_token_id)
    if turn_end == tokenizer.eos_token_id:
        return
    saved: Any = deepcopy(tokenizer)
    saved.eos_token = tokenizer.convert_ids_to_tokens(turn_end)
    saved.init_kwargs[_EOS_IN_TRAINING] = tokenizer.eos_token
    templates = saved.chat_template
    if isinstance(templates, dict):
        saved.chat_template = {name: _with_fixed_eos(text, tokenizer.eos_token) for name, text in templates.items()}
    else:
        saved.chat_template = _with_fixed_eos(templates, tokenizer.eos_token)
    saved.save_pretrained(folder)
    if (folder / "config.json").exists():
        config = read_json(folder / "config.json")
        for section in (config, config.get("text_config") or {}):
            if "eos_token_id" in section:
                section["eos_token_id"] = _with_stop(section["eos_token_id"], turn_end)
        write_json(folder / "config.json", config)


def save_template_defaults(folder: Path, variables: Mapping[str, object]) -> None:
    """Make the run's `chat_template_kwargs` the defaults of the templates in `folder`, since no engine knows them."""
    for path in (*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")):
        template = path.read_text(encoding="utf-8")
        settings = "".join(
            f"{{% set {name} = {name} if {name} is defined and {name} is not none else {value!r} %}}\n"
            for name, value in variables.items()
            if name != TODAY
        )
        if not template.startswith(settings):
            path.write_text(settings + template, encoding="utf-8")


def _with_fixed_eos(template: str, eos_token: str | None) -> str:
    """The template must go on writing what it wrote in training."""
    setting = "{% set eos_token = " + json.dumps(eos_token or "", ensure_ascii=False) + " %}\n"
    return setting + template if "eos_token" in template and setting not in template else template


def _with_stop(declared: int | list[int] | None, token: int) -> int | list[int]:
    """A config's `eos_token_id`. Some families take only one."""
    if not isinstance(declared, list):
        return token
    return declared if token in declared else [token, *declared]


def _turn_ends(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    try:
        return stop_token_ids(tokenizer, resolve_template(tokenizer, None))
    except ValueError:  # no usable template, which plain text does not need; with conversations, it was reported
        return []
