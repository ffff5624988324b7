"""The page of commands. It reads the parsers, because argparse's own help differs between versions of Python."""

import argparse
import io
from collections.abc import Iterator
from contextlib import redirect_stdout
from unittest.mock import patch

from axo_core.cli import entry
from axo_core.monitoring.store import default_store_path
from tools.reference.tables import table


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield "`python -m axo_core` is the same as `axo`. [Arguments](arguments.md) has every key of `axo train`."
    for verb in entry.VERBS:
        yield f"## axo {verb}"
        # Stands in for parsing, to get hold of the parser. A verb without one prints its help.
        printed = io.StringIO()
        with (
            patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
            redirect_stdout(printed),
        ):
            entry.run([verb, "--help"])
        yield from parser_parts(parse.call_args.args[0]) if parse.called else [f"```text\n{printed.getvalue()}```"]


def parser_parts(parser: argparse.ArgumentParser) -> Iterator[str]:
    rows, commands = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            commands = [(action.choices[each.dest], each.help) for each in action._choices_actions]
        elif action.dest != "help":
            choices = "{" + ",".join(action.choices) + "}" if action.choices else None
            value = "" if action.nargs == 0 else action.metavar or choices or action.dest.upper()
            usage = " ".join([*action.option_strings[:1], str(value), "..." * (action.nargs == "+")]).strip()
            text = (action.help or "").replace("%%", "%").replace(str(default_store_path()), "in your data folder")
            rows.append([f"`{usage}`", text])
    if parser.description:
        yield parser.description
    yield table(["option", "meaning"], rows)
    for command, purpose in commands:
        yield from (f"### {command.prog}", f"{purpose[0].upper()}{purpose[1:]}.", *parser_parts(command))
