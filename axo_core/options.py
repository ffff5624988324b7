"""Tells our options from a user's own of the same name, which a program may have declared before we did."""

from inspect import get_annotations
from typing import Any

_LIBRARIES = ("axo_core", "transformers", "trl")


def declared_by_user(cls: type, name: str) -> bool:
    """Whether a subclass of the user's adds the option `name` to the dataclass `cls`, or declares it anew."""
    own = (base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES)
    return any(name in get_annotations(base) or name in vars(base) for base in own)


def own_option(args: Any, options: type, name: str) -> Any:
    """The value of a field of `options`; its default if the user has declared a field of that name."""
    theirs = declared_by_user(type(args), name) or name in getattr(args, "_declared_by_user", ())
    return getattr(options if theirs else args, name)
