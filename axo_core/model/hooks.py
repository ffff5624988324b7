"""Tells the user's hooks on a module from those that torch, transformers, the engines and this package put there."""

from collections.abc import Iterator
from functools import partial

from torch import nn
from torch.nn.modules import module as torch_module

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LIBRARIES = {"accelerate", "axo_core", "deepspeed", "kernels", "peft", "torch", "transformers"}


def users_hooks(module: nn.Module, tables: tuple[str, ...] = HOOK_TABLES) -> Iterator[object]:
    """The code of each hook of the user's, and of a `forward` that the user has put on this instance."""
    installed = [hook for table in tables for hook in getattr(module, table).values()]
    if "forward" in vars(module):
        installed.append(module.forward)
    return filter(None, map(_users_code, installed))


def users_global_hooks() -> Iterator[object]:
    """As `users_hooks`, for those that torch runs around every module."""
    tables = (getattr(torch_module, f"_global{table}") for table in HOOK_TABLES)
    return filter(None, (_users_code(hook) for table in tables for hook in table.values()))


def _users_code(function: object) -> object | None:
    """Closures that are made anew for each step share their code, and so count as one hook."""
    while isinstance(function, partial):
        function = function.func
    function = getattr(function, "__func__", function)
    # `functools.wraps` copies `__module__` from the wrapped function, but not the globals.
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    if home.partition(".")[0] in _LIBRARIES:
        return None
    return getattr(function, "__code__", type(function))
