"""The page of public names. Types and docstrings come from the source, so that no library's version shows in it."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import axo_core
import axo_kernels

ROOT = Path(__file__).resolve().parents[2]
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
# What the manual shows is kept in later releases. These members serve only the trainer, and are left out.
INTERNAL = {
    "AxolotlTrainingArguments": "trains_on_groups trains_on_segments uses_segments",
    "Batch": "keyed_ids with_declared",
    "Objective": """
        arranged as_objective check check_columns complete_row encoder for_model forecast has_orpo_hooks
        is_cross_entropy model_inputs prepare_run setting terms
    """,
}


def api_page() -> Iterator[str]:
    yield "# Python API"
    yield (
        "These are the public names. Import them from `axo_core`, and the kernels from `axo_kernels`. Anything that "
        "the manual does not show may change in any release."
    )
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
    internal = INTERNAL.get(cls.__name__, "").split()
    yield docstring(cls, internal)
    if cls.__name__.endswith(("Options", "Arguments")):
        yield "[Arguments](arguments.md) describes its fields."
    for name in (name for name in members(cls) if name not in internal):
        member = getattr(cls, name)
        yield f"#### {cls.__name__}.{name}"
        yield from (
            [docstring(member.fget)] if isinstance(member, property) else [signature(member, name), docstring(member)]
        )


def members(cls: type) -> list[str]:
    """The trainer's hooks are those that the tests pin. Of another class, the public members that have a docstring."""
    if cls is axo_core.AxolotlTrainer:
        hooks = re.findall(r"^AxolotlTrainer\.(\w+)\(", (ROOT / "tests" / "public_api.txt").read_text(), re.MULTILINE)
        return sorted(hooks, key=lambda name: (name.startswith("_"), name))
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


def docstring(thing: Any, left_out: Collection[str] = ()) -> str:
    """As Markdown. The entries of `Args:`, `Attributes:` and `Raises:` become a list."""
    text = ast.get_docstring(source(thing))
    if not text:
        raise ValueError(f"{thing.__module__}.{thing.__qualname__} is public, and needs a docstring.")
    paragraphs = []
    for paragraph in text.split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title in ("Args", "Attributes", "Raises"):
            entries = (" ".join(each.split()).partition(": ") for each in re.split(r"\n(?=    \S)", body))
            items = (f"- {listed(name)}: {meaning}" for name, _, meaning in entries if name not in left_out)
            paragraph = "\n".join([f"{title}:\n", *items])
        elif title == "Returns":
            paragraph = f"Returns: {' '.join(body.split())}"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def listed(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split(", "))
