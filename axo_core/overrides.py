"""Helpers for working inside other libraries' classes without patching them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_ABSENT = object()


@contextmanager
def shadowed(owner: object, **values: Any) -> Iterator[None]:
    """Give one object other attributes for a while. Its class, and so `super()`, is untouched."""
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value


@contextmanager
def carrying(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Take `value` across a library's or a subclass's code, whose signatures have no place for it."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_overridden(trainer: object, base: type, name: str) -> bool:
    """Whether a subclass or the instance has replaced the method that `base` defines."""
    return name in vars(trainer) or getattr(type(trainer), name) is not getattr(base, name)
