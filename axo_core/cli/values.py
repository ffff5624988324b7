"""Reads what was typed, in a config or a flag, as the type that an option declares.

pydantic's lax mode would give wrong values here: it refuses 1e3 as a whole number, takes `nan` for a learning rate,
makes a float of the step counts that transformers keeps in float options, and cannot tell `null` from `"null"`.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

_NULL = ("", "~", "null", "Null", "NULL", "None")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


class Bare(str):
    """A scalar typed without quotes: it may stand for null, a boolean or a number."""


class _MismatchError(ValueError):
    """The value is not of the type tried."""


def members(hint: Any) -> tuple[Any, ...]:
    """The alternatives of a union, or the one type."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def container(hint: Any) -> type | None:
    """`list` or `dict` if values of this one type are written as such."""
    kind = get_origin(hint) or hint
    if not isinstance(kind, type) or issubclass(kind, str):
        return None
    if is_typeddict(kind) or dataclasses.is_dataclass(kind) or issubclass(kind, Mapping):
        return dict
    return list if issubclass(kind, Sequence | set | frozenset) else None


def is_null(value: Any) -> bool:
    return isinstance(value, Bare) and value in _NULL


def convert(value: Any, hint: Any) -> Any:
    """`value` (text, or lists and dicts of it) as a `hint`. Raises a ValueError that says what was expected."""
    kinds = [kind for kind in members(hint) if kind is not NoneType]
    if len(kinds) < len(members(hint)) and is_null(value):
        return None
    if any(_choices(kind) and isinstance(kind, type) for kind in kinds):
        kinds = [kind for kind in kinds if kind is not str]  # transformers writes `SomeEnum | str` for the enum's names
    # Text accepts anything, and a lone value is a list of one only if nothing else fits.
    for kind in sorted(kinds, key=lambda kind: (container(kind) is not None, kind is str)):
        try:
            return _as(value, kind)
        except _MismatchError:
            continue
    if NoneType in members(hint) and isinstance(value, str) and value.lower() == "none":
        return None
    raise ValueError(f"expected {describe(kinds)}, but found {_found(value, kinds)}")


def describe(kinds: Sequence[Any]) -> str:
    """The types in words."""
    words = []
    for kind in kinds:
        if choices := _choices(kind):
            words.append("one of " + ", ".join(choices))
        elif shape := container(kind):
            words.append("a list" if shape is list else "a mapping")
        else:
            words.append(_NOUNS.get(kind, "a value"))
    return " or ".join(dict.fromkeys(words))


def _found(value: Any, kinds: Sequence[Any]) -> str:
    if not isinstance(value, str):
        shape = "a list" if isinstance(value, list) else "a mapping"
        return f"{shape}. If it is text that starts with a bracket, put it in quotes" if str in kinds else shape
    if re.fullmatch(r"[\d., ]+%?", value) and {int, float} & set(kinds) and not _NUMBER.fullmatch(value):
        return f"{str(value)!r}. Write numbers as 2048 or 0.05, with no comma, space or %"
    # More than a word may be a mistyped setting that ran into this one, such as a credential.
    return repr(str(value)) if re.fullmatch(r"[\w.+-]{0,80}", value) else "other text"


def _choices(kind: Any) -> dict[str, Any]:
    if get_origin(kind) is Literal:
        return {str(choice).lower(): choice for choice in get_args(kind)}
    if isinstance(kind, type) and issubclass(kind, Enum):
        return {str(item.value).lower(): item.value if isinstance(item, str) else item for item in kind}
    return {}


def _as(value: Any, kind: Any) -> Any:
    if container(kind) is list:
        return _as_sequence(value, kind)
    if container(kind) is dict:
        return _as_mapping(value, kind)
    choices = _choices(kind)
    if kind not in _NOUNS and not choices:
        return _infer(value)
    if not isinstance(value, str):
        raise _MismatchError
    word = value.strip().lower()
    if choices:
        word = "no" if word not in choices and _BOOLEANS.get(word) is False else word
        if word in choices:
            return choices[word]
    elif kind is str:
        return str(value)
    elif kind is Path:
        return Path(value).expanduser()
    elif kind is bool:
        if word in _BOOLEANS or word in ("0", "1"):
            return _BOOLEANS.get(word, word == "1")
    elif _INTEGER.fullmatch(word):
        return int(word)  # also for a float: transformers counts steps in its float options
    elif _NUMBER.fullmatch(word) and (kind is float or float(word).is_integer()):
        return kind(float(word))
    elif kind is float and word in ("inf", ".inf"):
        return float("inf")
    raise _MismatchError


def _as_sequence(value: Any, kind: Any) -> Any:
    if isinstance(value, dict) and not any(container(m) is dict for a in get_args(kind) for m in members(a)):
        raise _MismatchError
    items = value if isinstance(value, list) else [value]
    shape, hints = get_origin(kind) or kind, get_args(kind) or (Any,)
    if shape is tuple and len(hints) > 1 and hints[1] is not Ellipsis:
        if len(items) != len(hints):
            raise ValueError(f"expected {len(hints)} values, but found {len(items)}")
        return tuple(map(convert, items, hints))
    converted = [convert(item, hints[0]) for item in items]
    return shape(converted) if shape in (tuple, set, frozenset) else converted


def _as_mapping(value: Any, kind: Any) -> Any:
    if not isinstance(value, dict):
        raise _MismatchError
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = field_types(kind)
        try:
            return kind(**{key: convert(item, hints.get(key, Any)) for key, item in value.items()})
        except TypeError as error:
            raise ValueError(f"{error}; the keys are {', '.join(hints)}") from None
    key_hint, item_hint = get_args(kind) or (str, Any)
    return {convert(key, key_hint): convert(item, item_hint) for key, item in value.items()}


def _infer(value: Any) -> Any:
    """For a value with no declared type, such as one in a DeepSpeed config."""
    if isinstance(value, list):
        return [_infer(item) for item in value]
    if isinstance(value, dict):
        return {key: _infer(item) for key, item in value.items()}
    if not isinstance(value, Bare):
        return value
    if is_null(value):
        return None
    if _NUMBER.fullmatch(value):
        return int(value) if _INTEGER.fullmatch(value) else float(value)
    return _BOOLEANS.get(value.lower(), str(value))


def field_types(options: type) -> dict[str, Any]:
    """The declared type of each field that a dataclass's constructor takes."""
    fields = [field for field in dataclasses.fields(options) if field.init]
    try:
        hints = get_type_hints(options)
    except NameError:  # an annotation names something that is imported only for type checking
        hints = {field.name: _resolved(options, field) for field in fields}
    return {field.name: hints[field.name] for field in fields}


def _resolved(options: type, field: dataclasses.Field[Any]) -> Any:
    owner = next(base for base in options.__mro__ if field.name in getattr(base, "__annotations__", {}))
    alone = type("Field", (), {"__annotations__": {"it": field.type}, "__module__": owner.__module__})
    try:
        return get_type_hints(alone)["it"]
    except NameError:
        return Any
