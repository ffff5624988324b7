"""How the packer's inner loops are compiled, and the array types they exchange."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Indices = NDArray[np.int32]
Lengths = NDArray[np.unsignedinteger[Any]]

# numba compiles a helper a second time for an argument that starts as a literal; `int64(0)` is not one.
int64 = cast(Callable[[int], int], np.int64)

_Function = TypeVar("_Function", bound=Callable[..., Any])

# No fastmath and no threads: every machine must compute the same plan.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: _Function) -> _Function:
    """Compile on first call, and cache the machine code if any cache folder is writable.

    numba notices a change only in the function's own file, so compiled functions call no other file's.
    """
    try:
        return cast(_Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # a read-only install and no writable home
        return cast(_Function, numba.njit(**_OPTIONS)(function))


def helper(function: _Function) -> _Function:
    """Compile a function that only compiled code calls. It is cached inside its callers."""
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
    return cast(_Function, numba.njit(**options)(function))
