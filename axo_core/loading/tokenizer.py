"""Loads a run's tokenizer, and keeps the model's embeddings and stop tokens in step with it."""

from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase

from axo_core.data.chat.template import resolve_template, stop_token_ids
from axo_core.loading.options import ModelOptions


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


def adopt_template(tokenizer: PreTrainedTokenizerBase, chat_template: str | None) -> list[int]:
    """Store the run's template in the tokenizer. Returns its end-of-turn token if the model never ended on that."""
    earlier = _turn_ends(tokenizer)
    if chat_template is not None or (not tokenizer.chat_template and tokenizer.eos_token is not None):
        tokenizer.chat_template = resolve_template(tokenizer, chat_template)
    return [token for token in _turn_ends(tokenizer) if token not in (*earlier, tokenizer.eos_token_id)]


def fit_embeddings(model: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Give every token an embedding, and return the ids of the new rows. Spare rows are left in place."""
    rows = model.config.get_text_config().vocab_size
    if len(tokenizer) > rows:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=not model.get_input_embeddings().weight.is_meta)
    return list(range(rows, len(tokenizer)))


def set_stop_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make `generate` stop at the token that ends a turn in the tokenizer's template, as well as where it did."""
    config = model.generation_config
    earlier = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    wanted = [*_turn_ends(tokenizer), tokenizer.eos_token_id, *earlier]
    stops = [token for token in dict.fromkeys(wanted) if token is not None]
    config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    for holder, name in ((config, "pad"), (model.config.get_text_config(), "eos")):
        token = getattr(tokenizer, f"{name}_token_id")
        if token is not None and not isinstance(getattr(holder, f"{name}_token_id", None), list):
            setattr(holder, f"{name}_token_id", token)


def _turn_ends(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    try:
        return stop_token_ids(tokenizer, resolve_template(tokenizer, None))
    except ValueError:  # no usable template, which plain text does not need; with conversations, it was reported
        return []
