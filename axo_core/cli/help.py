"""`axo train --help`: the common options, or all that match a word. It imports no torch."""

import dataclasses
import shutil
import textwrap
from collections.abc import Sequence
from types import NoneType

from axo_core.cli.fields import declared_by_user, settable_fields
from axo_core.cli.foreign_keys import ADVICE
from axo_core.cli.settings import option_types
from axo_core.cli.values import describe, members

# Written out, because reading it from the dataclasses means importing torch. A test holds it to their defaults.
OVERVIEW = """\
usage: axo train [CONFIG.yaml] [--key value ...]

Fine-tunes a causal language model. Every option is a key in the config and a flag, and the flag wins.

  axo train --model_name_or_path MODEL --dataset chat.jsonl --sample_packing --use_peft --output_dir out
  torchrun --nproc-per-node 4 -m axo_core train config.yaml --resume_from_checkpoint auto

Data:
  --dataset                      files, folders, globs or Hub names (name:config@split)
  --eval_dataset                 evaluation data, or a mapping of named sets
  --eval_fraction                or the share of dataset to hold out
  --train_on                     auto, assistant, last, each_turn or all [auto]
  --columns                      your names for the usual columns: '{prompt: q, completion: a}'
  --chat_template                Jinja text, a file, chatml, plain or none
  --max_seq_length               the longest sample, in tokens [2048]
  --excess_length_strategy       drop, truncate, split or raise; unset, text is split and the rest dropped

Model:
  --model_name_or_path           a folder or a Hub name
  --dtype                        the weights' type; auto trains in float32 [auto]
  --use_peft                     train a LoRA adapter [false]
  --lora_r                       its rank [16]
  --lora_alpha                   its scale, over the rank [32]
  --lora_target_modules          names, or one regex; unset, all linear layers
  --load_in_4bit                 QLoRA [false]
  --adapter_path                 an adapter to continue
  --eos_token                    the end token, added if it is new
  --added_tokens                 further tokens to add and train

Training:
  --output_dir                   where checkpoints and the result go
  --resume_from_checkpoint       auto (continue or start), or a checkpoint's folder
  --sample_packing               fill each row with several samples [false]
  --tree_packing                 also compute each shared prefix once [false]
  --objective                    sft, orpo, dpo, simpo or distill
  --orpo_alpha                   train ORPO on preference pairs, with this weight (such as 0.1)
  --teacher_model_name_or_path   the teacher for distill
  --num_train_epochs             passes over the data [3]
  --max_steps                    or a number of optimizer steps
  --learning_rate                the peak rate [5e-05]
  --lr_scheduler_type            linear, cosine, constant and others [linear]
  --warmup_steps                 a count, or a fraction of the run [0]
  --per_device_train_batch_size  samples; with packing, multiples of max_seq_length [8]
  --gradient_accumulation_steps  micro-batches in a step [1]
  --activation_checkpointing     recompute activations to save memory [false]
  --bf16                         compute in bfloat16; unset, on a GPU that has it; others get fp16
  --sequence_parallel_degree     ranks that share each row [1]
  --logging_steps                steps between logs [10]
  --save_steps                   steps between checkpoints [500]
  --check_exactness              only compare the gradient in several layouts [false]
  --progress                     auto, panel, bar, plain or none [auto]

These are the common options, with [defaults]. `axo train --help WORD` searches all; `--help all` lists them."""
# Where the command differs from the dataclass: its text, and its default.
_HERE = {
    "resume_from_checkpoint": ("auto: continue the run in output_dir, or start it. Or a checkpoint's folder.", None),
    "run_store": ("The SQLite file that records the run, or none.", "in your data folder"),
    "enable_jit_checkpoint": ("On SIGTERM or Ctrl-C, finish the step, save a checkpoint and stop.", True),
    "logging_steps": ("Steps between logs, or a fraction of the run.", 10),
    "eval_strategy": ("When to evaluate.", "epoch, if there is evaluation data"),
    "bf16": ("Compute in bfloat16.", "on a GPU that has it"),
    "fp16": ("Compute in float16, with a loss scale.", "on a GPU without bfloat16"),
    "do_train": ("False only evaluates.", True),
    "excess_length_strategy": ("For a long sample: drop, truncate, split or raise.", "split for plain text, else drop"),
    "use_cpu": ("Train on the CPU.", "where there is no accelerator"),
}


def asked_about(argv: Sequence[str]) -> str | None:
    """The word after --help, which is empty if there is none. None if there is no --help."""
    for word, following in zip(argv, [*argv[1:], ""], strict=False):
        if word in ("-h", "--help"):
            return following.lstrip("-").lower().replace("-", "_")
    return None


def help_text(groups: dict[str, type], query: str) -> str:
    """The options in `groups`, by title, that mention `query`. Without one, the overview and a subclass's own."""
    types = option_types(list(groups.values()))
    parts = [] if query else [OVERVIEW]
    for title, options in groups.items():
        fields = [field for field in settable_fields(options) if _wanted(field, options, query)]
        if fields:
            entries = (_entry(field, options, types[field.name]) for field in fields)
            parts.append("\n".join([f"{title if query else options.__name__}:", *entries]))
    if query in ADVICE and query not in types:
        parts.append(f"{query} is not an option here: {ADVICE[query]}.")
    return "\n\n".join(parts) or f"No option mentions {query!r}. `axo train --help all` lists them."


def _wanted(field: dataclasses.Field[object], options: type, query: str) -> bool:
    if not query:
        return declared_by_user(options, field.name)
    return query == "all" or query in f"{field.name} {_text(field)}".lower().replace(" ", "_").replace("-", "_")


def _text(field: dataclasses.Field[object]) -> str:
    return _HERE[field.name][0] if field.name in _HERE else str(field.metadata.get("help", "")).replace("%%", "%")


def _entry(field: dataclasses.Field[object], options: type, hint: object) -> str:
    default = getattr(field.default, "value", field.default)
    if field.name in _HERE and not declared_by_user(options, field.name):
        default = _HERE[field.name][1]
    kinds = describe([kind for kind in members(hint) if kind is not NoneType])
    if "one of" in kinds:
        kinds = kinds.removesuffix(" or text")
    if default not in (None, "", dataclasses.MISSING):
        kinds += f"; default: {str(default).lower() if isinstance(default, bool) else default}"
    width = max(50, min(shutil.get_terminal_size().columns, 120))
    head = textwrap.fill(f"--{field.name}  ({kinds})", width, initial_indent="  ", subsequent_indent="      ")
    return f"{head}\n{textwrap.fill(_text(field), width, initial_indent='      ', subsequent_indent='      ')}".rstrip()
