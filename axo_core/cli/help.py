"""`axo train --help WORD`: the options that match a word, and a subclass's own."""

import dataclasses
import shutil
import textwrap
from types import NoneType

from axo_core.cli.foreign_keys import ADVICE
from axo_core.cli.overview import OVERVIEW
from axo_core.cli.settings import declared_by_user, option_types
from axo_core.cli.values import describe, members, settable_fields

# Where the command differs from the dataclass: its text, and its default.
IN_THE_COMMAND = {
    "resume_from_checkpoint": ("auto: continue the run in output_dir, or start it. Or a checkpoint's folder.", None),
    "run_store": ("The SQLite file that records the run, or none.", "in your data folder"),
    "enable_jit_checkpoint": ("On SIGTERM or Ctrl-C, finish the step, save a checkpoint and stop.", True),
    "logging_steps": ("Steps between logs, or a fraction of the run.", 10),
    "eval_strategy": ("When to evaluate.", "epoch, if there is evaluation data"),
    "bf16": ("Compute in bfloat16.", "on a GPU or CPU that has it"),
    "fp16": ("Compute in float16, with a loss scale.", "on a GPU without bfloat16"),
    "do_train": ("False only evaluates.", True),
    "excess_length_strategy": ("For a long sample: drop, truncate, split or raise.", "split for plain text, else drop"),
    "use_cpu": ("Train on the CPU.", "where there is no accelerator"),
}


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
    if field.name in IN_THE_COMMAND:
        return IN_THE_COMMAND[field.name][0]
    return str(field.metadata.get("help", "")).replace("%%", "%")


def in_words(hint: object) -> str:
    """What an option of this type takes."""
    kinds = describe([kind for kind in members(hint) if kind is not NoneType])
    return kinds.removesuffix(" or text") if "one of" in kinds else kinds


def _entry(field: dataclasses.Field[object], options: type, hint: object) -> str:
    default = getattr(field.default, "value", field.default)
    if field.name in IN_THE_COMMAND and not declared_by_user(options, field.name):
        default = IN_THE_COMMAND[field.name][1]
    kinds = in_words(hint)
    if default not in (None, "", dataclasses.MISSING):
        kinds += f"; default: {str(default).lower() if isinstance(default, bool) else default}"
    width = max(50, min(shutil.get_terminal_size().columns, 120))
    head = textwrap.fill(f"--{field.name}  ({kinds})", width, initial_indent="  ", subsequent_indent="      ")
    return f"{head}\n{textwrap.fill(_text(field), width, initial_indent='      ', subsequent_indent='      ')}".rstrip()
