"""The decorators that compile kernels with numba.

A kernel runs without numba's runtime, so it can neither allocate nor return an array: its caller passes all state and
scratch space. Kernels call each other with positional arguments.
`NUMBA_DISABLE_JIT=1` leaves them as Python functions, of which only those that read no record can run.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, cast

from numba import config

from sb3_nr._jit.numba_internals import create_dispatcher

_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy"}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function on its first call.

    :param function: A function that neither allocates nor returns an array.
    """
    return _compile_lazily(function)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small kernel that is inlined into its callers, which saves passing a state tuple field by field.

    :param function: As for `kernel`.
    """
    return _compile_lazily(function, forceinline=True)


def vectorized_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel whose floating-point sums may be reordered, so that they run on SIMD vectors.

    :param function: As for `kernel`.
    """
    return _compile_lazily(function, fastmath={"reassoc", "contract", "nsz"})


@cache
def specialize_kernel[Function: Callable[..., Any]](template: Function, global_name: str, callee: Any) -> Function:
    """Compile a copy of a function in which one global name refers to a given kernel.

    Passing that kernel as an argument would prevent numba from caching the result.

    :param template: A plain Python function, written as a kernel.
    :param global_name: The global name that `template` calls.
    :param callee: The kernel to bind to that name.
    """
    function = FunctionType(template.__code__, template.__globals__ | {global_name: callee})
    function.__qualname__ = f"{template.__name__}.{callee.__module__}.{callee.__name__}"  # names its cache files
    return kernel(cast(Function, function))


def _compile_lazily[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    if config.DISABLE_JIT:  # type: ignore[attr-defined]
        return function
    return create_dispatcher(function, _OPTIONS | options)
