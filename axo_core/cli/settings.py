"""Combines a config and flags into checked values for a set of dataclasses, and reports all mistakes at once."""

import dataclasses
import os
import re
from collections.abc import Sequence
from inspect import get_annotations
from itertools import accumulate
from types import NoneType
from typing import Literal, TypeVar, Union

from axo_core.cli.config_file import Entry, option_name, parse_inline, read_config
from axo_core.cli.foreign_keys import advice, tool_of
from axo_core.cli.values import Bare, Typed, container, convert, field_types, is_null, members, settable_fields
from axo_core.names import plural
from axo_core.options import OptionValues
from axo_core.redaction import is_credential

_LIBRARIES = ("axo_core", "transformers", "trl")
_FLAGS = "command line"
# Options that transformers reads more widely than it declares them.
_WIDER = {
    "fsdp": bool | str | list[str] | None,
    "resume_from_checkpoint": bool | str | None,
}
_Options = TypeVar("_Options")


def option_types(classes: Sequence[type]) -> dict[str, object]:
    """Each option's type, as the command reads it."""
    types: dict[str, object] = {}
    for options in classes:
        hints = field_types(options)
        types |= {field.name: _accepted(field, hints[field.name]) for field in settable_fields(options)}
    return types


def _accepted(field: dataclasses.Field[object], declared: object) -> object:
    """The declared type, narrowed to the field's `choices` if it lists some."""
    kinds, choices = members(declared), field.metadata.get("choices")
    if choices and str in kinds:
        kinds = (Literal[tuple(choices)], *(kind for kind in kinds if kind is NoneType))
    if field.name == "optim":
        kinds += (Literal["muon"],)
    return _WIDER.get(field.name, Union[kinds])  # noqa: UP007


def declared_by_user(options: type, name: str) -> bool:
    """Whether a subclass of the user's adds the option `name`, or declares it anew.

    Such an option is shown in --help, and its default wins over the command's.
    """
    own = (base for base in options.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES)
    return any(name in get_annotations(base) or name in vars(base) for base in own)


def read_settings(argv: Sequence[str], classes: Sequence[type]) -> OptionValues:
    """The options that `[CONFIG] [--key value ...]` sets, by name. A flag wins over the config."""
    types = option_types(classes)
    config, flags = _split(argv, types)
    entries = flags if config is None else read_config(config) | flags
    settings, problems = {}, []
    for name, (typed, origin) in entries.items():
        if name not in types:
            problems.append(f"{origin}: unknown key {_shown(name)}: {advice(name, types)}")
        elif not _keeps_default(name, typed, types[name]):
            try:
                settings[name] = convert(typed, types[name])
            except ValueError as error:
                problems.append(f"{origin}: {name}: {error}")
    if not problems:
        return settings
    heading = [f"{len(problems)} settings need a change:"] if len(problems) > 1 else []
    tool = tool_of(entries.keys() - types.keys())
    way_out = f"\nThis looks like a config of {tool}. `axo convert CONFIG` prints its equivalent." if tool else ""
    raise ValueError("\n  ".join(heading + problems) + way_out)


def _shown(key: str) -> str:
    """An unknown key up to a credential's name, whose value may have run into it."""
    starts = accumulate(re.split(r"(?=[\W_])", key[:100]))
    return next((f"{start}..." for start in starts if is_credential(start) and start != key), key[:100])


def build(options: type[_Options], settings: OptionValues) -> _Options:
    """An instance of the dataclass `options`, from the settings that are its fields."""
    fields = settable_fields(options)
    for field in fields:
        if field.name not in settings and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{field.name} is not set. Add it to the config, or pass --{field.name}.")
    return options(**{field.name: settings[field.name] for field in fields if field.name in settings})


def _keeps_default(name: str, typed: Typed, hint: object) -> bool:
    """Whether what was typed is a way to leave the option unset."""
    takes_none = NoneType in members(hint) and name != "report_to"  # transformers would make that one [None]
    return (name == "bf16" and typed == "auto") or (is_null(typed) and not takes_none)


def _split(argv: Sequence[str], types: dict[str, object]) -> tuple[str | None, dict[str, Entry]]:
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
        flags[name] = Entry(_flag_value(name, words, types[name]) if name in types else "", _FLAGS)
    if len(loose) > 1 or any("=" in word and not os.path.exists(word) for word in loose):
        raise ValueError(
            f"Expected one config and then --key value flags, but found {plural(len(loose), 'word')} with no flag."
        )
    return (loose[0] if loose else None), flags


def _flag_value(name: str, words: list[str], hint: object) -> Typed:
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
