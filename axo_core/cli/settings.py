"""Combines a config and flags into checked values for a set of dataclasses, and reports all mistakes at once."""

import dataclasses
import os
import re
from collections.abc import Sequence
from itertools import accumulate
from types import NoneType
from typing import Any, Literal

from axo_core.cli.config_file import Entry, config_text, option_name, parse_config, parse_inline
from axo_core.cli.foreign_keys import advice, tool_of
from axo_core.cli.values import Bare, container, convert, field_types, is_null, members
from axo_core.redaction import is_credential

_FLAGS = "command line"
# Options that transformers reads more widely than it declares them.
_WIDER = {"fsdp": bool | str | list[str] | None, "resume_from_checkpoint": bool | str | None}
_UNSET = object()


def option_types(classes: Sequence[type]) -> dict[str, Any]:
    """Each option's type, narrowed to its `choices` if its field lists some."""
    types: dict[str, Any] = {}
    for options in classes:
        hints = field_types(options)
        for field in dataclasses.fields(options):
            if field.init and (choices := field.metadata.get("choices")) and str in members(hints[field.name]):
                literal: Any = Literal[tuple(choices)]
                hints[field.name] = literal | None if NoneType in members(hints[field.name]) else literal
        types |= hints
    if "optim" in types:
        types["optim"] |= Literal["muon"]
    return types | {name: hint for name, hint in _WIDER.items() if name in types}


def read_settings(argv: Sequence[str], classes: Sequence[type]) -> dict[str, Any]:
    """The options that `[CONFIG] [--key value ...]` sets, by name. A flag wins over the config."""
    types = option_types(classes)
    config, flags = _split(argv, types)
    entries = {} if config is None else parse_config(config_text(config), config)
    return _checked(entries | flags, types)


def _checked(entries: dict[str, Entry], types: dict[str, Any]) -> dict[str, Any]:
    settings, problems = {}, []
    for name, (typed, origin) in entries.items():
        if name not in types:
            problems.append(f"{origin}: unknown key {_shown(name)}: {advice(name, types)}")
            continue
        try:
            value = _read(name, typed, types[name])
        except ValueError as error:
            problems.append(f"{origin}: {name}: {error}")
            continue
        if value is not _UNSET:
            settings[name] = value
    if (tool := tool_of(entries.keys() - types.keys())) and problems:
        problems[-1] += f"\nThis looks like a config of {tool}. `axo convert CONFIG` prints its equivalent."
    if len(problems) > 1:
        raise ValueError(f"{len(problems)} settings need a change:\n  " + "\n  ".join(problems))
    if problems:
        raise ValueError(problems[0])
    return settings


def _shown(key: str) -> str:
    """An unknown key up to a credential's name, whose value may have run into it."""
    starts = accumulate(re.split(r"(?=[\W_])", key[:100]))
    return next((f"{start}..." for start in starts if is_credential(start) and start != key), key[:100])


def build(options: type, settings: dict[str, Any]) -> Any:
    """An instance of the dataclass `options`, from the settings that are its fields."""
    fields = [field for field in dataclasses.fields(options) if field.init]
    for field in fields:
        if field.name not in settings and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{field.name} is not set. Add it to the config, or pass --{field.name}.")
    return options(**{field.name: settings[field.name] for field in fields if field.name in settings})


def _read(name: str, typed: Any, hint: Any) -> Any:
    if name == "bf16" and typed == "auto":
        return _UNSET
    if is_null(typed) and (NoneType not in members(hint) or name == "report_to"):  # transformers would make it [None]
        return _UNSET
    return convert(typed, hint)


def _split(argv: Sequence[str], types: dict[str, Any]) -> tuple[str | None, dict[str, Entry]]:
    """The config's path and the flags. The config may stand anywhere, or follow `--config`."""
    loose: list[str] = []
    groups: list[tuple[str, list[str]]] = []
    for word in argv:
        if re.match(r"--[A-Za-z]", word):
            key, equals, value = word.partition("=")
            groups.append((option_name(key), [value] if equals else []))
        else:
            (groups[-1][1] if groups else loose).append(word)
    flags = {}
    for name, words in groups:
        if name == "config":
            loose += words
            continue
        if name not in types and name.startswith("no_") and bool in members(types.get(name[3:])):
            name, words = name[3:], ["false", *words]
        needed = 0 if set(members(types.get(name))) <= {bool, NoneType} else 1
        if len(words) > needed and words[-1].lower().endswith((".yaml", ".yml")):
            loose.append(words.pop())
        flags[name] = Entry(_flag_value(name, words, types[name]) if name in types else None, _FLAGS)
    if len(loose) > 1 or any("=" in word and not os.path.exists(word) for word in loose):
        raise ValueError(f"Expected one config and then --key value flags, but {len(loose)} word(s) follow no flag.")
    return (loose[0] if loose else None), flags


def _flag_value(name: str, words: list[str], hint: Any) -> Any:
    shapes = {container(kind) for kind in members(hint)}
    if not words:
        if bool not in members(hint):
            raise ValueError(f"--{name} needs a value.")
        return Bare("true")
    if len(words) > 1:
        if list not in shapes:
            raise ValueError(f"--{name} takes one value, but got {len(words)}. Quote a value that has spaces.")
        return [Bare(word) for word in words]
    word = words[0]
    # `[PAD]` is a token and `[ab].json` a glob, so only brackets around quotes, braces or commas make a list.
    is_list = list in shapes and re.fullmatch(r"\[\s*(|[\"'{].*|.*,.*)\]", word, re.DOTALL)
    is_mapping = shapes & {list, dict} and re.fullmatch(r"\{\s*(|.*:.*)\}", word, re.DOTALL)
    return parse_inline(word, f"--{name}") if is_list or is_mapping else Bare(word)
