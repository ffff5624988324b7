"""Reads a YAML config without guessing types.

A YAML loader makes `1e-4` a string and `no` a boolean, and lets a repeated key replace the first. Here scalars stay as
they were typed, and `values.convert` reads each one as the type of the option that it sets.

A mistyped line may hold a credential, so a message gives the place of a value and does not quote it.
"""

import re
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import yaml

from axo_core.cli.values import Bare, Typed
from axo_core.data.readers.text import read_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 100_000  # aliases let a short file stand for a huge one; every 64 characters of text count as a value
_FENCED = re.compile(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", re.DOTALL)  # as it is pasted from a page or a chat


class Entry(NamedTuple):
    """One setting as typed, and where: `config.yaml:12` or `command line`."""

    value: Typed
    origin: str


class _Loader(yaml.SafeLoader):
    """Takes a tab or a no-break space for a space, but in quotes and in a block of text.

    PyYAML refuses most tabs, even where YAML and JSON allow them, and makes a no-break space part of a key.
    """

    def __init__(self, text: str) -> None:
        self._text, self._is_verbatim = text, False
        self._indented_with: set[str] = set()
        super().__init__(text)

    def peek(self, index: int = 0) -> str:
        """The scanner decides by this alone. It copies a value's characters from the text as they are."""
        character: str = super().peek(index)
        return " " if character in "\t\xa0" and not self._is_verbatim else character

    def scan_to_next_token(self) -> None:
        self._is_verbatim = False
        super().scan_to_next_token()
        self._is_verbatim = self.peek() in "|>'\""
        indentation = self._text[self.index - self.column : self.index] if not self.flow_level else ""
        if indentation.isspace() and self.peek() != "\0":
            self._indented_with.update(indentation.rstrip(" ") or " ")  # spaces after tabs only line up a list's keys
        if "\t" in self._indented_with and len(self._indented_with) > 1:  # the nesting would depend on a tab's width
            raise yaml.MarkedYAMLError(problem="tabs are mixed with spaces", problem_mark=self.get_mark())


def option_name(key: str) -> str:
    """The option that `key` spells: case, dashes and spaces do not matter."""
    return re.sub(r"[-\s]+", "_", key.strip().lstrip("-").lower())


def read_config(name: str) -> dict[str, Entry]:
    """The top-level settings of a YAML or JSON file, by option name."""
    path = Path(name).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"The config {name} does not exist (the working folder is {Path.cwd()}).")
    if path.is_dir():
        raise ValueError(f"{name} is a folder. Name a YAML config, or give settings as --key value.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{name} is over {MAX_BYTES // 1024} KiB, too large for a config. Data goes in --dataset.")
    text = read_text(path, MAX_BYTES)
    root = _compose(_FENCED.sub(r"\1\2", text), name)
    if root is None:
        raise ValueError(f"{name} is empty. A config needs at least model_name_or_path and dataset.")
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{name} must hold `key: value` lines, with a space after each colon.")
    return _entries(root, name, count(), depth=0)


def parse_inline(text: str, where: str) -> Typed:
    """A flag's value in YAML or JSON, such as `{prompt: q, completion: a}`."""
    root = _compose(text, where)
    return Bare("") if root is None else _value(root, where, count(), depth=1)


def _compose(text: str, where: str) -> yaml.Node | None:
    try:
        documents = [node for node in yaml.compose_all(text, Loader=_Loader) if node.value != ""]
    except RecursionError:
        raise ValueError(f"{where} nests deeper than {MAX_DEPTH} levels.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{where}:{line}: control character {chr(error.character)!r}. Is this a text file?") from None
    except yaml.MarkedYAMLError as error:
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark and mark.index]
        lines = sorted({mark.line + 1 for mark in marks}) or [1]
        begun = f" in what starts on line {lines[0]}" if len(lines) > 1 else ""
        problem = re.sub(r" '[\w!-]{2,}'", "", str(error.problem))  # the name of an alias or a tag is typed text
        raise ValueError(
            f"{where}:{lines[-1]}: not valid YAML{begun}: {problem}.\n"
            "Write `key: value` with a space after the colon, indent with spaces and not tabs, and put single quotes "
            "around a value that holds `: `, a backslash, or starts with a bracket or a symbol."
        ) from None
    if len(documents) > 1:
        raise ValueError(f"{where}:{documents[1].start_mark.line + 1}: a second YAML document. Remove the `---`.")
    return documents[0] if documents else None


def _entries(node: yaml.MappingNode, where: str, visited: Iterator[int], depth: int) -> dict[str, Entry]:
    """A mapping's entries. `visited` counts the values of the whole file, and the keys at `depth` 0 are options."""
    merged: dict[str, Entry] = {}
    entries: dict[str, Entry] = {}
    for key_node, value_node in node.value:
        origin = f"{where}:{key_node.start_mark.line + 1}"
        if not isinstance(key_node, yaml.ScalarNode):
            raise ValueError(f"{origin}: a key must be a name. If this is text in braces, put it in quotes.")
        key = str(_value(key_node, where, visited, depth))
        value = _value(value_node, where, visited, depth + 1)
        if key == "<<":
            for source in reversed(value if isinstance(value, list) else [value]):
                if not isinstance(source, dict):
                    raise ValueError(f"{origin}: `<<` must merge a mapping.")
                merged |= {k if depth else option_name(k): Entry(v, origin) for k, v in source.items()}
            continue
        key = key if depth else option_name(key)
        if key in entries and entries[key].value != value:
            raise ValueError(f"{origin}: {key} is set again, to another value than at {entries[key].origin}. Keep one.")
        entries[key] = Entry(value, origin)
    return merged | entries


def _value(node: yaml.Node, where: str, visited: Iterator[int], depth: int) -> Typed:
    origin = f"{where}:{node.start_mark.line + 1}"
    size = len(node.value) // 64 if isinstance(node, yaml.ScalarNode) else 0
    if depth > MAX_DEPTH or next(islice(visited, size, None)) > MAX_VALUES:
        raise ValueError(f"{origin}: nests deeper than {MAX_DEPTH} levels, or expands to over {MAX_VALUES:,} values.")
    if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
        raise ValueError(f"{origin}: a tag is not supported. Write the value itself; quote a leading `!`.")
    if isinstance(node, yaml.MappingNode):
        return {key: entry.value for key, entry in _entries(node, where, visited, depth).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, where, visited, depth + 1) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and node.style:
        try:  # JSON spells an emoji as two escapes, which the YAML scanner leaves apart
            return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise ValueError(f"{origin}: the value holds half of an escaped character.") from None
    if re.fullmatch("[“„‘].*[”“’]", node.value):
        raise ValueError(f"{origin}: there are typographic quotes, which YAML keeps as text. Use ' or \".")
    return Bare(node.value)
