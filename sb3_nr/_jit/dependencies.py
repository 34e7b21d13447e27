"""Finds what numba compiles into a kernel: the global constants that it reads, and the kernels that it calls."""

from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from numba.extending import is_jitted

_CONSTANT_TYPES = (int, float, str, tuple, np.ndarray, np.generic, np.dtype)


def find_dependencies(dispatcher: Any, visited: set[Any] | None = None) -> Iterator[Any]:
    """Yield a kernel, its default arguments and its constants, and the same for each kernel that it calls.

    :param dispatcher: The kernel.
    :param visited: The kernels that the recursion has already yielded.
    """
    visited = set() if visited is None else visited
    visited.add(dispatcher)
    function = dispatcher.py_func
    yield dispatcher
    yield function.__defaults__
    names = _list_names(function.__code__)
    namespaces = [function.__globals__]
    for namespace in namespaces:  # the list grows, since `module.name` is looked up in that module
        for value in (namespace[name] for name in names if name in namespace):
            if isinstance(value, _CONSTANT_TYPES):
                yield value
            elif isinstance(value, type) and hasattr(value, "_fields"):  # a NamedTuple that the kernel builds
                yield value._fields
            elif isinstance(value, ModuleType) and not any(vars(value) is listed for listed in namespaces):
                namespaces.append(vars(value))
            elif is_jitted(value) and value not in visited:
                yield from find_dependencies(value, visited)


def _list_names(code: CodeType) -> list[str]:
    """List the global and attribute names of a code object and of those nested in it."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _list_names(constant)
    return names
