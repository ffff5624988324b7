"""What the command reads from a dataclass of options: its fields, their types, and who declared them."""

import dataclasses
from inspect import get_annotations
from typing import get_type_hints

_LIBRARIES = ("axo_core", "transformers", "trl")


def settable_fields(options: type) -> list[dataclasses.Field[object]]:
    """The fields that the constructor takes."""
    return [field for field in dataclasses.fields(options) if field.init]


def field_types(options: type) -> dict[str, object]:
    return {field.name: _declared_type(options, field) for field in settable_fields(options)}


def declared_by_user(options: type, name: str) -> bool:
    """Whether a subclass of the user's adds the option `name`, or declares it anew.

    Such an option is shown in --help, and its default wins over the command's.
    """
    own = (base for base in options.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES)
    return any(name in get_annotations(base) or name in vars(base) for base in own)


def _declared_type(options: type, field: dataclasses.Field[object]) -> object:
    """Each field is resolved alone, because another's annotation may name what is imported only for type checking."""
    owner = next(base for base in options.__mro__ if field.name in get_annotations(base))
    nested = {name: value for name, value in vars(owner).items() if isinstance(value, type)}
    alone = type("Field", (), {"__annotations__": {"it": field.type}, "__module__": owner.__module__, **nested})
    try:
        return get_type_hints(alone)["it"]
    except NameError:
        return object
