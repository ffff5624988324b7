"""How the packer's inner loops are compiled, and the array types they exchange."""

from collections.abc import Callable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Indices = NDArray[np.int32]
Integers = NDArray[np.integer[Any]]  # of any width
Lengths = NDArray[np.unsignedinteger[Any]]

# numba compiles a helper a second time for an argument that starts as a literal; `int64(0)` is not one.
int64 = cast(Callable[[int], int], np.int64)

_Function = TypeVar("_Function", bound=Callable[..., object])

# No fastmath and no threads: every machine must compute the same plan.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _QuickCache(FunctionCache):
    """numba's cache loads the whole compiler before it reads a file, which is a third of a warm start.

    These functions need only its memory allocator. If the file is missing, compiling loads the rest.
    """

    def load_overload(self, sig: object, target_context: object) -> object:
        rtsys.initialize(target_context)
        try:
            return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]
        except Exception:  # unpickling a file that a full disk or a power cut has damaged can raise anything
            with suppress(OSError):
                self.flush()  # type: ignore[no-untyped-call]
            return None

    def save_overload(self, sig: object, data: object) -> None:
        with suppress(OSError, EOFError, UnpicklingError):  # the code is compiled, whether or not it can be kept
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]


def compiled(function: _Function) -> _Function:
    """Compile on first call, and cache the machine code if any cache folder is writable.

    numba notices a change only in the function's own file, so compiled functions call no other file's.
    """
    dispatcher: Any = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # a read-only install and no writable home
        dispatcher._cache = _QuickCache(function)  # type: ignore[no-untyped-call]
    return cast(_Function, dispatcher)


def helper(function: _Function) -> _Function:
    """Compile a function that only compiled code calls. It is cached inside its callers."""
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
    return cast(_Function, numba.njit(**options)(function))
