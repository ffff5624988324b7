"""Reads a YAML config without guessing types.

A YAML loader makes `1e-4` a string and `no` a boolean, and lets a repeated key replace the first. Here scalars stay as
they were typed, and `values.convert` reads each one as the type of the option that it sets.
"""

import re
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from axo_core.cli.values import Bare
from axo_core.data.readers.text import read_text
from axo_core.redaction import without_typed_secrets

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 100_000  # aliases let a short file stand for a huge one; every 64 characters of text count as a value
_BLOCK_SCALAR = re.compile(r"[:-][ \t]+[|>][-+\d]*[ \t]*$", re.MULTILINE)


class Entry(NamedTuple):
    """One setting as typed, and where: `config.yaml:12` or `command line`."""

    value: Any
    origin: str


def option_name(key: str) -> str:
    """The option that `key` spells: case, dashes and spaces do not matter."""
    return re.sub(r"[-\s]+", "_", key.strip().lstrip("-").lower())


def config_text(name: str) -> str:
    path = Path(name).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"The config {name} does not exist (the working folder is {Path.cwd()}).")
    if path.is_dir():
        raise ValueError(f"{name} is a folder. Name a YAML config, or give settings as --key value.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{name} is over {MAX_BYTES // 1024} KiB, too large for a config. Data goes in --dataset.")
    return read_text(path, MAX_BYTES)


def parse_config(text: str, name: str) -> dict[str, Entry]:
    """The top-level settings of a YAML or JSON file, by option name."""
    root = _compose(_mend_white_space(text, name), name)
    if root is None:
        raise ValueError(f"{name} is empty. A config needs at least model_name_or_path and dataset.")
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{name} must hold `key: value` lines, with a space after each colon.")
    return _entries(root, name, count(), depth=0)


def parse_inline(text: str, where: str) -> Any:
    """A flag's value in YAML or JSON, such as `{prompt: q, completion: a}`."""
    root = _compose(text, where)
    return Bare("") if root is None else _value(root, where, count(), depth=1)


def _compose(text: str, where: str) -> yaml.Node | None:
    try:
        documents = [node for node in yaml.compose_all(text, Loader=yaml.SafeLoader) if node.value != ""]
    except RecursionError:
        raise ValueError(f"{where} nests deeper than {MAX_DEPTH} levels.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{where}:{line}: control character {chr(error.character)!r}. Is this a text file?") from None
    except yaml.MarkedYAMLError as error:
        lines = without_typed_secrets(text, text).split("\n")  # before a line is cut, which could leave part of one
        marks = sorted({mark.line for mark in (error.context_mark, error.problem_mark) if mark and mark.index})
        shown = "".join(f"\n  {n + 1} | {lines[n][:100]}" for n in marks if n < len(lines) and lines[n].strip())
        raise ValueError(
            f"{where}:{marks[-1] + 1 if marks else 1}: not valid YAML: {error.problem}.{shown}\n"
            "Write `key: value` with a space after the colon, indent with spaces, and put single quotes around a "
            "value that holds `: `, a backslash, or starts with a bracket or a symbol."
        ) from None
    if len(documents) > 1:
        raise ValueError(f"{where}:{documents[1].start_mark.line + 1}: a second YAML document. Remove the `---`.")
    return documents[0] if documents else None


def _mend_white_space(text: str, where: str) -> str:
    """Turn the tabs and no-break spaces that lay out a file into spaces, where that can mean only one thing."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL):  # pasted from a page or a chat
        text = fenced[1] + fenced[2]
    lines, block_indent = [], None
    for line in text.split("\n"):
        indent = len(line) - len(line.lstrip(" "))
        if block_indent is not None and (indent > block_indent or not line.strip()):
            lines.append(line)  # inside a block of text, where white space is content
            continue
        block_indent = indent if _BLOCK_SCALAR.search(line) else None
        line = re.sub(r"^\s*(-\s+)*([\w\"'.-]+:\s+)?", lambda m: m[0].replace("\xa0", " "), line.rstrip())
        line = re.sub(r"^(\s*)-\t+", r"\1- ", line)
        line = re.sub(r"^([^:'\"]*:|\s*\"[^\"]*\":) *\t\s*", r"\1 ", line)
        lines.append(re.sub(r"(?<=[^\t])\t+#", " #", line))
    content = [(n, line) for n, line in enumerate(lines, 1) if line.strip() and not line.lstrip().startswith("#")]
    tabbed = [n for n, line in content if line.startswith("\t")]
    spaced = [n for n, line in content if line.startswith(" ")]
    if tabbed and not text.lstrip().startswith("{") and (spaced or _BLOCK_SCALAR.search(text)):
        other = f"line {spaced[0]} is indented with spaces" if spaced else "the file has a block of text"
        raise ValueError(f"{where}:{tabbed[0]}: indented with a tab, but {other}. Indent with spaces throughout.")
    return "\n".join(re.sub(r"^\t+", lambda m: "    " * len(m[0]), line) for line in lines)


def _entries(node: yaml.MappingNode, where: str, visited: Iterator[int], depth: int) -> dict[str, Entry]:
    merged: dict[str, Entry] = {}
    entries: dict[str, Entry] = {}
    for key_node, value_node in node.value:
        origin = f"{where}:{key_node.start_mark.line + 1}"
        if not isinstance(key_node, yaml.ScalarNode):
            raise ValueError(f"{origin}: a key must be a name. If this is text in braces, put it in quotes.")
        value = _value(value_node, where, visited, depth + 1)
        if key_node.value == "<<":
            for source in reversed(value if isinstance(value, list) else [value]):
                if not isinstance(source, dict):
                    raise ValueError(f"{origin}: `<<` must merge a mapping.")
                merged |= {k if depth else option_name(k): Entry(v, origin) for k, v in source.items()}
            continue
        key = key_node.value if depth else option_name(key_node.value)
        if key in entries and entries[key].value != value:
            raise ValueError(f"{origin}: {key} is set again, to another value than at {entries[key].origin}. Keep one.")
        entries[key] = Entry(value, origin)
    return merged | entries


def _value(node: yaml.Node, where: str, visited: Iterator[int], depth: int) -> Any:
    origin = f"{where}:{node.start_mark.line + 1}"
    size = len(node.value) // 64 if isinstance(node, yaml.ScalarNode) else 0
    if depth > MAX_DEPTH or next(islice(visited, size, None)) > MAX_VALUES:
        raise ValueError(f"{origin}: nests deeper than {MAX_DEPTH} levels, or expands to over {MAX_VALUES:,} values.")
    if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
        raise ValueError(f"{origin}: the tag {node.tag} is not supported. Write the value itself; quote a leading `!`.")
    if isinstance(node, yaml.MappingNode):
        return {key: entry.value for key, entry in _entries(node, where, visited, depth).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, where, visited, depth + 1) for item in node.value]
    assert isinstance(node, yaml.ScalarNode)
    if node.style:
        try:  # JSON spells an emoji as two escapes, which the YAML scanner leaves apart
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise ValueError(f"{origin}: {node.value[:80]!r} holds half of an escaped character.") from None
    if re.fullmatch("[“„‘].*[”“’]", node.value):
        raise ValueError(f"{origin}: {node.value} is in typographic quotes, which YAML keeps as text. Use ' or \".")
    return Bare(node.value)
