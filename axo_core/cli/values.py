"""Reads what was typed, in a config or a flag, as the type that an option declares.

pydantic parses the booleans and the numbers. Each other rule here says what pydantic would do in its place. Those
rules apply at any depth of a value, so the walk through lists and mappings is ours too.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from inspect import get_annotations
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from pydantic import Field, TypeAdapter, ValidationError

Typed = str | list["Typed"] | dict[str, "Typed"]  # a value as it was typed, before its option gives it a meaning

_NULL = ("", "~", "null", "Null", "NULL", "None")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_NOUNS: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
}


class Bare(str):
    """A scalar typed without quotes: it may stand for null, a boolean or a number."""


class _MismatchError(ValueError):
    """The value is not of the type tried."""


def settable_fields(options: type) -> list[dataclasses.Field[object]]:
    """The fields that the constructor takes."""
    return [field for field in dataclasses.fields(options) if field.init]


def field_types(options: type) -> dict[str, object]:
    return {field.name: _declared_type(options, field) for field in settable_fields(options)}


def _declared_type(options: type, field: dataclasses.Field[object]) -> object:
    """Each field is resolved alone, because another's annotation may name what is imported only for type checking."""
    owner = next(base for base in options.__mro__ if field.name in get_annotations(base))
    nested = {name: value for name, value in vars(owner).items() if isinstance(value, type)}
    declared = get_annotations(owner)[field.name]  # transformers' argument parser overwrites `field.type`
    alone = type("Field", (), {"__annotations__": {"it": declared}, "__module__": owner.__module__, **nested})
    try:
        return get_type_hints(alone)["it"]
    except NameError:
        return object


def members(hint: object) -> tuple[object, ...]:
    """The alternatives of a union, or the one type."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def container(hint: object) -> type | None:
    """`list` or `dict` if values of this one type are written as such."""
    kind = get_origin(hint) or hint
    if not isinstance(kind, type) or issubclass(kind, str):
        return None
    if is_typeddict(kind) or dataclasses.is_dataclass(kind) or issubclass(kind, Mapping):
        return dict
    return list if issubclass(kind, Sequence | set | frozenset) else None


def is_null(value: Typed) -> bool:
    return isinstance(value, Bare) and value in _NULL


def convert(value: Typed, hint: object) -> object:
    """`value` as a `hint`. Raises a ValueError that says what was expected."""
    is_optional = NoneType in members(hint)
    if is_optional and is_null(value):  # pydantic refuses `null` for a number, and keeps it as text for a name
        return None
    kinds = [kind for kind in members(hint) if kind is not NoneType]
    if any(isinstance(kind, type) and issubclass(kind, Enum) for kind in kinds):
        # transformers writes `SomeEnum | str` for the enum's names. pydantic lets a misspelt one pass as text.
        kinds = [kind for kind in kinds if kind is not str]
    # Text accepts anything, and a lone value is a list of one only if nothing else fits. pydantic prefers text, and so
    # keeps the word "true" for a `bool | str`.
    for kind in sorted(kinds, key=lambda kind: (container(kind) is not None, kind is str)):
        with suppress(_MismatchError, ValidationError):
            return _as(value, kind)
    if is_optional and str(value).lower() == "none":
        return None
    raise ValueError(f"expected {describe(kinds)}, but found {_found(value, kinds)}")


def infer(value: Typed) -> object:
    """A value with no declared type, such as one in a DeepSpeed config. pydantic leaves its numbers as text."""
    if isinstance(value, list):
        return [infer(item) for item in value]
    if isinstance(value, dict):
        return {key: infer(item) for key, item in value.items()}
    if not isinstance(value, Bare):
        return value
    if _NUMBER.fullmatch(value):
        return _as_number(value, float)
    return None if is_null(value) else _BOOLEANS.get(value.lower(), str(value))


def describe(kinds: Sequence[object]) -> str:
    """The types in words."""
    return " or ".join(dict.fromkeys(map(_noun, kinds)))


def _noun(kind: object) -> str:
    if _choices(kind):
        return "one of " + ", ".join(_choices(kind))
    if container(kind):
        return "a list" if container(kind) is list else "a mapping"
    return _NOUNS.get(kind, "a value")


def _found(value: Typed, kinds: Sequence[object]) -> str:
    if not isinstance(value, str):
        shape = _noun(type(value))
        return f"{shape}. If it is text that starts with a bracket, put it in quotes" if str in kinds else shape
    if re.fullmatch(r"[\d., ]+%?", value) and {int, float} & set(kinds) and not _NUMBER.fullmatch(value):
        return f"{str(value)!r}. Write numbers as 2048 or 0.05, with no comma, space or %"
    # More than a word may be a mistyped setting that ran into this one, such as a credential.
    return repr(str(value)) if re.fullmatch(r"[\w.+-]{0,80}", value) else "other text"


def _choices(kind: object) -> dict[str, object]:
    """The values of a Literal or an Enum, by their names in lower case."""
    if isinstance(kind, type) and issubclass(kind, Enum):
        return {str(item.value).lower(): item.value if isinstance(item, str) else item for item in kind}
    return {str(choice).lower(): choice for choice in get_args(kind)} if get_origin(kind) is Literal else {}


def _as(value: Typed, kind: object) -> object:
    if container(kind):
        return _as_sequence(value, kind) if container(kind) is list else _as_mapping(value, kind)
    choices = _choices(kind)
    if kind not in _NOUNS and not choices:
        return infer(value)
    if not isinstance(value, str):
        raise _MismatchError
    if kind in (str, Path):  # pydantic keeps a leading ~, and refuses a file's name that is not valid UTF-8
        return str(value) if kind is str else Path(value).expanduser()
    word = value.strip().lower()
    if choices:
        return _as_choice(word, choices)
    if len(word) == 1 and word.isalpha():  # pydantic takes `n` or `f` for false, although it may name a folder
        raise _MismatchError
    return TypeAdapter(bool).validate_python(word) if kind is bool else _as_number(word, kind)


def _as_choice(word: str, choices: dict[str, object]) -> object:
    """pydantic refuses `Cosine`, a number among a Literal's choices, and the `false` that YAML tools make of `no`."""
    if word not in choices and _BOOLEANS.get(word) is False:
        word = "no"
    if word not in choices:
        raise _MismatchError
    return choices[word]


def _as_number(word: str, kind: object) -> object:
    if _INTEGER.fullmatch(word):  # pydantic makes a float of the step counts that transformers keeps in float options
        return int(word)
    if kind is int and _THOUSANDS.fullmatch(word):  # pydantic reads 2.000 as 2, which may have meant two thousand
        raise _MismatchError
    # Left alone, pydantic takes `nan` for a learning rate, and refuses YAML's `.inf` and 1e3 as a whole number.
    real = TypeAdapter[float](Annotated[float, Field(gt=-math.inf)]).validate_python(word.replace(".inf", "inf"))
    return TypeAdapter(int).validate_python(real) if kind is int else real


def _as_sequence(value: Typed, kind: object) -> object:
    shape, hints = get_origin(kind) or kind, get_args(kind) or (object,)
    if isinstance(value, dict) and dict not in map(container, members(hints[0])):
        raise _MismatchError
    items = value if isinstance(value, list) else [value]  # pydantic refuses a lone value for a list
    if shape is not tuple or len(hints) == 1 or hints[1] is Ellipsis:
        hints = hints[:1] * len(items)
    if len(items) != len(hints):
        raise ValueError(f"expected {len(hints)} values, but found {len(items)}")
    converted = list(map(convert, items, hints))
    return TypeAdapter(shape).validate_python(converted) if shape in (tuple, set, frozenset) else converted


def _as_mapping(value: Typed, kind: object) -> object:
    if not isinstance(value, dict):
        raise _MismatchError
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):  # pydantic drops a misspelt key without a word
        hints = field_types(kind)
        try:
            return kind(**{key: convert(item, hints.get(key, object)) for key, item in value.items()})
        except TypeError as error:
            raise ValueError(f"{error}; the keys are {', '.join(hints)}") from None
    key_hint, item_hint = get_args(kind) or (str, object)
    return {convert(key, key_hint): convert(item, item_hint) for key, item in value.items()}
