"""Writes the pages of docs/reference that come from the code: `make reference`.

Types and docstrings are read from the source, and nothing is formatted by argparse, so that the text is the same on
every version of Python and torch.
"""

import argparse
import ast
import dataclasses
import inspect
import io
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import axo_core
import axo_kernels
from axo_core.cli import entry, help, lasting_defaults
from axo_core.cli.datasets import DataOptions
from axo_core.cli.job import CheckOptions
from axo_core.cli.settings import option_types
from axo_core.loading.options import ModelOptions
from axo_core.monitoring.store import default_store_path
from axo_core.objectives import OBJECTIVES
from axo_core.trainer import arguments

ROOT = Path(__file__).resolve().parents[1]
NOTICE = (
    "<!-- `make reference` writes this page from the code. Edit the help texts and docstrings, and not this file. -->"
)
TRAINING_SECTIONS = {
    "Packing": [arguments.PackingOptions],
    "Objectives": [arguments.ObjectiveOptions],
    "Rollouts and rewards": [arguments.RolloutOptions],
    "Speed and memory": [arguments.LossOptions, arguments.AcceleratorOptions, arguments.SequenceParallelOptions],
    "Optimization": [arguments.OptimizerOptions, arguments.SchedulerOptions, arguments.NonFiniteOptions],
    "Monitoring": [arguments.MonitoringOptions],
}
COMMAND_SECTIONS = {"Data": [DataOptions], "Model": [ModelOptions], "Checks": [CheckOptions]}
# A public name goes under the first title that names its module, or a package above it.
API_SECTIONS = {
    "Training": ("axo_core.trainer.trainer", "axo_core.trainer.arguments", "axo_core.cli", "axo_core.checkpoint"),
    "Data and batches": ("axo_core.data", "axo_core.batch"),
    "Objectives": ("axo_core.objectives",),
    "Generation": ("axo_core.rollouts",),
    "Packing": ("axo_core.packing", "axo_core.model"),
    "Callbacks": ("axo_core.monitoring", "axo_core.trainer.bench"),
    "Mixins": ("axo_core.trainer.mixins",),
    "Kernels": ("axo_kernels",),
}


def pages() -> dict[Path, str]:
    parts = {"arguments": arguments_page(), "commands": commands_page(), "api": api_page()}
    folder = ROOT / "docs" / "reference"
    return {folder / f"{name}.md": "\n\n".join([next(page), NOTICE, *page]) + "\n" for name, page in parts.items()}


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def arguments_page() -> Iterator[str]:
    yield "# Arguments"
    yield (
        "`AxolotlTrainingArguments` has every field of transformers' `TrainingArguments`, and adds those below.\n"
        "Each is also a config key and a flag of `axo train`, which has [further keys](#keys-of-axo-train) for the\n"
        "data and the model. *Unset* means None. `axo train --help WORD` searches them all, and transformers' too."
    )
    for title, classes in TRAINING_SECTIONS.items():
        yield from (f"## {title}", option_table(classes))
    yield "## Keys of axo train"
    for title, classes in COMMAND_SECTIONS.items():
        yield from (f"### {title}", option_table(classes))
    yield "### Defaults that the command changes"
    changed = help.IN_THE_COMMAND.items()
    yield table(["key", "default", "meaning"], ([f"`{key}`", shown(value), text] for key, (text, value) in changed))
    yield "The default `learning_rate` depends on the objective:"
    yield table(["objective", "all weights", "LoRA"], ([f"`{name}`", *learning_rates(name)] for name in OBJECTIVES))


def option_table(classes: Sequence[type]) -> str:
    types, rows = option_types(classes), []
    for options in classes:
        for field in dataclasses.fields(options):
            is_trls = options is ModelOptions and field.name not in inspect.get_annotations(options)
            text = "As in TRL's `ModelConfig`." if is_trls else field.metadata["help"]
            rows.append([f"`{field.name}`", shown(field.default), f"{text} *({help.in_words(types[field.name])})*"])
    return table(["name", "default", "meaning"], rows)


def shown(default: object) -> str:
    if default is None:
        return "unset"
    return default if isinstance(default, str) and " " in default else f"`{default}`"


def learning_rates(objective: str) -> list[str]:
    settings = ({"objective": objective, "use_peft": lora} for lora in (False, True))
    rates = (lasting_defaults.for_new_run(given, object)["learning_rate"] for given in settings)
    return [f"{rate:.0e}".replace("e-0", "e-") for rate in rates]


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


def api_page() -> Iterator[str]:
    yield "# Python API"
    yield "These are the public names. Import them from `axo_core`, and the kernels from `axo_kernels`."
    sections: dict[str, list[Any]] = {title: [] for title in API_SECTIONS}
    for package in (axo_core, axo_kernels):
        for thing in (getattr(package, name) for name in package.__all__):
            title = next(title for title, homes in API_SECTIONS.items() if thing.__module__.startswith(homes))
            sections[title].append(thing)
    for title, things in sections.items():
        yield f"## {title}"
        for thing in things:
            yield f"### {thing.__name__}"
            yield from class_parts(thing) if inspect.isclass(thing) else [signature(thing), docstring(thing)]


def class_parts(cls: type) -> Iterator[str]:
    takes_arguments = (
        "__init__" in vars(cls) and not dataclasses.is_dataclass(cls) and not cls.__name__.endswith("Mixin")
    )
    if takes_arguments:
        yield signature(vars(cls)["__init__"], cls.__name__)
    yield docstring(cls)
    if cls.__name__.endswith(("Options", "Arguments")):
        yield "[Arguments](arguments.md) describes its fields."
    for name in members(cls):
        member = getattr(cls, name)
        yield f"#### {cls.__name__}.{name}"
        yield from (
            [docstring(member.fget)] if isinstance(member, property) else [signature(member, name), docstring(member)]
        )


def members(cls: type) -> list[str]:
    """The trainer's hooks are those that the tests pin. Of another class, the public members that have a docstring."""
    if cls is axo_core.AxolotlTrainer:
        return re.findall(r"^AxolotlTrainer\.(\w+)\(", (ROOT / "tests" / "public_api.txt").read_text(), re.MULTILINE)
    methods = (node for node in source(cls).body if isinstance(node, ast.FunctionDef))
    return [node.name for node in methods if ast.get_docstring(node) and not node.name.startswith("_")]


def source(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def signature(function: Callable[..., object], name: str | None = None) -> str:
    node, words = source(function), []
    types = {each.arg: each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    for each in inspect.signature(function).parameters.values():
        if each.name == "self":
            continue
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f" = {getattr(each.default, '__name__', repr(each.default))}"
        words.append(f"{stars}{each.name}: {ast.unparse(types[each.name])}{default}")
    name, returns = name or node.name, "" if node.name == "__init__" else f" -> {ast.unparse(node.returns)}"
    text = f"{name}({', '.join(words)}){returns}"
    if len(text) > 80:
        text = "\n".join([f"{name}(", *(f"    {word}," for word in words), f"){returns}"])
    return f"```python\n{text}\n```"


def docstring(thing: Any) -> str:
    """As Markdown. The entries of `Args:`, `Attributes:` and `Raises:` become a list."""
    text = ast.get_docstring(source(thing))
    if not text:
        raise ValueError(f"{thing.__module__}.{thing.__qualname__} is public, and needs a docstring.")
    paragraphs = []
    for paragraph in text.split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title in ("Args", "Attributes", "Raises"):
            entries = (" ".join(each.split()).partition(": ") for each in re.split(r"\n(?=    \S)", body))
            paragraph = "\n".join([f"{title}:\n", *(f"- `{name}`: {meaning}" for name, _, meaning in entries)])
        elif title == "Returns":
            paragraph = f"Returns: {' '.join(body.split())}"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
