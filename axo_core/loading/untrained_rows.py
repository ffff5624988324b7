"""Chooses the tokens whose embeddings a new LoRA adapter must train because the base model never did.

The rows are read from the model's files, since the choice decides how the model is loaded and sharded.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from accelerate.utils import broadcast_object_list
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TrainingArguments
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from axo_core.checkpoint.adapters import saved_configs
from axo_core.data.example import Row
from axo_core.data.summary import announce
from axo_core.data.untrained_tokens import targets_among, with_twin_rows
from axo_core.loading.adapters import last_names, trained_rows
from axo_core.loading.options import ModelOptions
from axo_core.parallel.ranks import wait_without_limit

_OUTPUT_LAYER = re.compile(r"head|out")


def untrained_targets(
    options: ModelOptions,
    config: PreTrainedConfig,
    args: TrainingArguments,
    tokenizer: PreTrainedTokenizerBase,
    rows: Iterable[Row],
    checkpoint: str | None,
) -> list[int]:
    """The added tokens that `rows` train and the base model did not. A resume keeps its checkpoint's choice."""
    found: list[int] = []
    if args.process_index == 0:  # the other ranks may never read the weights
        added = list(tokenizer.added_tokens_decoder)
        candidates = targets_among(added, rows) if checkpoint is None else _trained_by(checkpoint, options, added)
        found = _untrained_in_files(candidates, options, config.get_text_config()) if candidates else []
        if found and checkpoint is None:
            names = ", ".join(tokenizer.convert_ids_to_tokens(found))
            announce(f"The base model was never trained on {names}, so the adapter trains these embeddings too.")
    wait_without_limit()
    return list(broadcast_object_list([found])[0]) if args.world_size > 1 else found


def _trained_by(checkpoint: str, options: ModelOptions, added: list[int]) -> list[int]:
    """The tokens whose embeddings the checkpoint's adapter trains although no option names those layers."""
    saved = next(iter(saved_configs(Path(checkpoint)).values()), {})
    rows = trained_rows(saved.get("trainable_token_indices"))
    unnamed = last_names(saved.get("modules_to_save")) - last_names(options.lora_modules_to_save)
    if isinstance(options.lora_target_modules, list):
        unnamed |= last_names(saved.get("target_modules")) - last_names(options.lora_target_modules)
    return added if unnamed and not rows else sorted(rows)


def _untrained_in_files(tokens: Collection[int], options: ModelOptions, text_config: PreTrainedConfig) -> list[int]:
    """Embeddings are known by their shape. Of several, the output layer's decide what the model can write.

    A token that only ever ended a sample, as SmolVLM's stop token did, has a trained row there and nowhere else.
    """
    twins: dict[str, list[int]] = {}
    rows, widest = text_config.vocab_size, getattr(text_config, "hidden_size", float("inf"))
    try:
        for path in _weight_files(options):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118, since it is no mapping
                    matrix = file.get_slice(name)
                    shape = matrix.get_shape()
                    if len(shape) == 2 and shape[0] == rows and 1 < shape[1] <= widest and "F" in matrix.get_dtype():
                        twins[name] = with_twin_rows(tokens, matrix, rows)
    except (OSError, ValueError, KeyError, SafetensorError):
        return []  # loading reports a damaged file; with weights in another format, the trainer's own check warns
    outputs = [name for name in twins if _OUTPUT_LAYER.search(name)]
    return sorted({token for name in outputs or twins for token in twins[name]})


def _weight_files(options: ModelOptions) -> list[str]:
    name, revision = str(options.model_name_or_path), options.model_revision
    try:
        return [str(cached_file(name, SAFE_WEIGHTS_NAME, revision=revision))]
    except OSError:
        index = cached_file(name, SAFE_WEIGHTS_INDEX_NAME, revision=revision)
        return list(get_checkpoint_shard_files(name, index, revision=revision)[0])
