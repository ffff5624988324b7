"""`axo train --help`: the common options, or all that match a word."""

import dataclasses
import shutil
import textwrap
from collections.abc import Sequence
from types import NoneType
from typing import Any

from transformers import TrainingArguments

from axo_core.cli.foreign_keys import ADVICE
from axo_core.cli.settings import option_types
from axo_core.cli.values import describe, members

_USAGE = """\
usage: axo train [CONFIG.yaml] [--key value ...]

Fine-tunes a causal language model. Every option is a key in the config and a flag, and the flag wins.

  axo train --model_name_or_path MODEL --dataset chat.jsonl --sample_packing --use_peft --output_dir out
  torchrun --nproc-per-node 4 -m axo_core train config.yaml --resume_from_checkpoint auto"""
_MORE = "These are the common options. `axo train --help WORD` searches all {count}; `--help all` lists them."
_COMMON = """
    dataset eval_dataset eval_fraction train_on columns chat_template
    model_name_or_path dtype use_peft lora_r lora_alpha lora_target_modules load_in_4bit adapter_path eos_token
    pad_token added_tokens
    output_dir num_train_epochs max_steps learning_rate lr_scheduler_type warmup_steps per_device_train_batch_size
    gradient_accumulation_steps activation_checkpointing bf16 logging_steps save_steps resume_from_checkpoint
    sample_packing max_seq_length excess_length_strategy orpo_alpha sequence_parallel_degree progress run_store
"""
# Where the command differs from the dataclass: its text, and its default.
_HERE = {
    "resume_from_checkpoint": ("auto: continue the run in output_dir, or start it. Or a checkpoint's folder.", None),
    "run_store": ("The SQLite file that records the run, or none.", "in your data folder"),
    "enable_jit_checkpoint": ("On SIGTERM or Ctrl-C, finish the step, save a checkpoint and stop.", True),
    "logging_steps": ("Steps between logs, or a fraction of the run.", 10),
    "eval_strategy": ("When to evaluate.", "epoch, if there is evaluation data"),
    "bf16": ("Compute in bfloat16.", "on a GPU that has it"),
    "use_cpu": ("Train on the CPU.", "where there is no accelerator"),
}


def help_text(groups: dict[str, type], words: Sequence[str]) -> str:
    """Help for the dataclasses in `groups`, by title. A subclass's own options always count as common."""
    types = option_types(list(groups.values()))
    query = "_".join(words).lower().replace("-", "_")
    parts = [] if query else [_USAGE]
    for title, options in groups.items():
        fields = [field for field in dataclasses.fields(options) if field.init and _wanted(field, options, query)]
        if fields:
            parts.append("\n".join([f"{title}:", *(_entry(field, types[field.name]) for field in fields)]))
    if query in ADVICE and query not in types:
        parts.append(f"{query} is not an option here: {ADVICE[query]}.")
    if not query:
        parts.append(_MORE.format(count=len(types)))
    return "\n\n".join(parts) or f"No option mentions {query!r}. `axo train --help all` lists them."


def _wanted(field: dataclasses.Field[Any], options: type, query: str) -> bool:
    if query:
        return query == "all" or query in f"{field.name} {_text(field)}".lower().replace(" ", "_").replace("-", "_")
    owner = next(base for base in options.__mro__ if field.name in getattr(base, "__annotations__", {}))
    is_own = issubclass(options, TrainingArguments) and not owner.__module__.startswith(("axo_core", "transformers"))
    return is_own or field.name in _COMMON.split()


def _text(field: dataclasses.Field[Any]) -> str:
    return _HERE[field.name][0] if field.name in _HERE else str(field.metadata.get("help", "")).replace("%%", "%")


def _entry(field: dataclasses.Field[Any], hint: Any) -> str:
    default = _HERE[field.name][1] if field.name in _HERE else getattr(field.default, "value", field.default)
    kinds = describe([kind for kind in members(hint) if kind is not NoneType])
    if "one of" in kinds:
        kinds = kinds.removesuffix(" or text")
    if default not in (None, "", dataclasses.MISSING):
        kinds += f"; default: {str(default).lower() if isinstance(default, bool) else default}"
    width = max(50, min(shutil.get_terminal_size().columns, 120))
    head = textwrap.fill(f"--{field.name}  ({kinds})", width, initial_indent="  ", subsequent_indent="      ")
    return f"{head}\n{textwrap.fill(_text(field), width, initial_indent='      ', subsequent_indent='      ')}".rstrip()
