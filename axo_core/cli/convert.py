"""`axo convert`: prints the config for `axo train` that means what a config of Axolotl or TRL means."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from axo_core.cli.config_file import parse_inline, read_config
from axo_core.cli.conversion.ledger import Ledger
from axo_core.cli.errors import printable
from axo_core.cli.foreign_keys import tool_of
from axo_core.cli.settings import option_types
from axo_core.cli.values import Bare, Typed, convert, infer
from axo_core.redaction import is_credential

_TEXT_KEYS = re.compile(r"(^|_)(name|path|dir|model|revision|token|id|project|config|split|field)(_|$)")
_SCRIPTS = ("sft", "dpo", "orpo", "simpo", "kto", "reward", "grpo")
_FIRST = ("model_name_or_path", "dataset", "eval_dataset", "eval_fraction", "output_dir")


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="axo convert",
        description="Print the config for `axo train` that means what a config of Axolotl or TRL means. Keys that are "
        "left out are listed on standard error. The status is 2 if one of them would change training or privacy.",
    )
    parser.add_argument("config", metavar="CONFIG", help="the other tool's config")
    parser.add_argument("--objective", choices=_SCRIPTS, help="which of TRL's scripts it is for; unset, a guess")
    parser.add_argument(
        "--templates",
        type=Path,
        metavar="FOLDER",
        help="axolotl/utils/chat_templates/templates, for those not known here",
    )
    flags = parser.parse_args(argv)
    if flags.templates and not any(flags.templates.glob("*.jinja")):
        raise FileNotFoundError(f"--templates names {flags.templates}, which has no .jinja file.")
    entries = read_config(flags.config)
    given = {key: _value(key, entry.value) for key, entry in entries.items()}
    try:
        ledger = _converted(given, flags)
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"{flags.config} has a value of another kind than its key takes ({error}).") from None
    result = {key: ledger.result[key] for key in (*_FIRST, *ledger.result) if key in ledger.result}
    is_utf8 = "utf" in (sys.stdout.encoding or "utf").lower()
    print(yaml.safe_dump(result, sort_keys=False, allow_unicode=is_utf8, width=120), end="")
    for title, lines in (("Notes:", ledger.notes), ("Not converted, and the run would differ:", ledger.losses)):
        if lines:
            print(printable("\n  ".join([title, *lines])), file=sys.stderr)
    raise SystemExit(2 if ledger.losses else 0)


def _value(key: str, given: Typed) -> object:
    """Both tools read a quoted number as a number, where the key takes one."""
    is_number = isinstance(given, str) and re.fullmatch(r"[-+\d.e]+", given) and not _TEXT_KEYS.search(key)
    return infer(Bare(given) if is_number else given)


def _converted(given: dict[str, object], flags: argparse.Namespace) -> Ledger:
    # Imported here, so that --help and a wrong path do not wait for torch.
    from axo_core.cli.conversion import axolotl, trl
    from axo_core.cli.job import OPTION_CLASSES

    types, ledger = option_types(OPTION_CLASSES), Ledger(given, flags.templates)
    ledger.ignore(*filter(is_credential, given), because="it is a secret; set it in the environment")
    tool = tool_of(given)
    if tool is None:
        raise ValueError(f"{flags.config} has neither Axolotl's base_model nor TRL's dataset_name or datasets.")
    if tool == "Axolotl":
        axolotl.convert(ledger, types)
    else:
        trl.convert(ledger, types, flags.objective or trl.guess_objective(ledger, flags.config))
    for key, value in list(ledger.result.items()):
        try:
            convert(parse_inline(yaml.safe_dump(value), key), types[key])
        except ValueError as error:
            ledger.lose(key, str(error))
            del ledger.result[key]
    return ledger
