"""The `axo` command. It imports only the verb asked for, so that help and `axo runs` start at once."""

import io
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module

from axo_core.cli.errors import exit_status
from axo_core.cli.overview import OVERVIEW, asked_about

VERBS = {
    "train": "fine-tune a model from a YAML config and flags",
    "eval": "score a run, a checkpoint, an adapter or a model",
    "chat": "talk to a run's result",
    "convert": "turn a config of Axolotl or TRL into one for axo train",
    "pack": "report a dataset's lengths and packing, and show what would be trained",
    "runs": "list, show, compare or delete recorded runs",
    "merge": "merge a LoRA adapter into its base, and write a plain model",
}
_VERB_LINES = "\n".join(f"  {verb:<9}{purpose}" for verb, purpose in VERBS.items())
_USAGE = f"usage: axo COMMAND ...\n\n{_VERB_LINES}\n\n`axo COMMAND --help` describes a command."


def run(argv: Sequence[str] | None = None) -> int:
    """Run `axo` with these arguments (by default the process's own), and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":  # its encoding may lack a character
        sys.stdout.reconfigure(errors="backslashreplace")
    return exit_status(lambda: _dispatch(words))


def _dispatch(words: list[str]) -> None:
    if not words:
        print(_USAGE, file=sys.stderr)
        raise SystemExit(2)
    first, *rest = words
    is_flag = first.startswith("--") and first not in ("--help", "--version")
    if is_flag or first.lower().endswith((".yaml", ".yml", ".json")):
        first, rest = "train", words  # `torchrun -m axo_core config.yaml`
    if first in ("-h", "--help", "help"):
        print(_USAGE)
    elif first == "--version":
        from importlib.metadata import version

        print(f"axo-core {version('axo-core')}")
    elif first not in VERBS:
        guess = "".join(f" Did you mean {verb!r}?" for verb in get_close_matches(first, VERBS, n=1))
        raise ValueError(f"{first!r} is not a command.{guess} The commands are {', '.join(VERBS)}.")
    elif first == "train" and asked_about(rest) == "":  # the verb's own module imports torch
        print(OVERVIEW)
    else:
        import_module(f"axo_core.cli.{first}").run(rest)
