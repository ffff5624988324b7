"""Puts our code around a module's own, and tells the user's hooks from those of the libraries and of this package."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from accelerate.hooks import AlignDevicesHook
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

Args = tuple[Tensor | None, ...]  # a model's positional arguments, `input_ids` first
Keywords = dict[str, Any]  # of a call of a model or a layer: each family has its own, of any type
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LIBRARIES = {"accelerate", "axo_core", "deepspeed", "kernels", "peft", "torch", "transformers"}
_LAYER_LIBRARIES = ("bitsandbytes.", "torchao.")


def wrap_forward(module: nn.Module, wrapper: Callable[..., object], name: str = "forward") -> None:
    """Have the module call `wrapper(own_forward, *args, **kwargs)`, unless it does already."""
    if not is_wrapped(getattr(module, name), wrapper):
        setattr(module, name, partial(wrapper, getattr(module, name)))


def own_forward_name(module: nn.Module) -> str:
    """The attribute that holds a module's own code. In a split model, accelerate's `forward` first moves the inputs."""
    hook = vars(module).get("_hf_hook")
    if not isinstance(hook, AlignDevicesHook) or hook.offload:
        return "forward"
    is_outermost = getattr(getattr(module.forward, "func", None), "__module__", None) == AlignDevicesHook.__module__
    return "_old_forward" if is_outermost else "forward"


def has_class_forward(module: nn.Module) -> bool:
    """Whether nothing has been put in place of the module's own code."""
    own = vars(module).get(own_forward_name(module))
    return own is None or getattr(own, "__func__", None) is type(module).forward


def is_wrapped(function: object, wrapper: object) -> bool:
    return isinstance(function, partial) and function.func == wrapper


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


def is_users_function(function: Callable[..., object]) -> bool:
    """Whether a function, such as a class's `forward`, is the user's. A library's decorator does not hide that."""
    inner = inspect.unwrap(function)
    is_quantised_layer = getattr(inner, "__module__", "").startswith(_LAYER_LIBRARIES)
    return not is_quantised_layer and any(map(_users_code, (function, inner)))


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
