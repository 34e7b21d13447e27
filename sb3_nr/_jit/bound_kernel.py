"""Calls a kernel from Python many times, without numba's type dispatch."""

from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any

from numba import typeof

from sb3_nr._jit.numba_internals import get_entry_point
from sb3_nr._jit.state_tuple import pin_state


class BoundKernel:
    """A kernel bound to the argument types of its first call. Later calls of `call` must pass the same types.

    numba otherwise infers the type of every array in a state tuple at each call, which takes as long as a slot does.

    :param kernel: The kernel.
    """

    def __init__(self, kernel: Callable[..., Any]) -> None:
        self._kernel: Any = kernel
        self.call: Callable[..., Any] = self._call_and_bind
        self.arguments: tuple[Any, ...] = ()  # of the latest `call_pinned`
        self.repeat_call: Callable[[], Any] = kernel  # repeats that call, at the least overhead

    def call_pinned(self, *arguments: Any) -> Any:
        """Do what `call` does, but faster if the arguments are the same objects as in the previous call.

        :param arguments: The kernel's arguments.
        """
        if self.arguments and all(map(is_, arguments, self.arguments, strict=True)):
            return self.repeat_call()
        result = self.call(*arguments)
        self.arguments = arguments
        self.repeat_call = partial(self.call, *(arguments if self.call is self._kernel else map(pin_state, arguments)))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundKernel, (self._kernel,)

    def _call_and_bind(self, *arguments: Any) -> Any:
        result = self._kernel(*arguments)
        signatures = getattr(self._kernel, "signatures", [])  # a plain function has none, under NUMBA_DISABLE_JIT
        signature = signatures[0] if len(signatures) == 1 else tuple(map(typeof, arguments))
        self.call = get_entry_point(self._kernel, signature) if signature in signatures else self._kernel
        return result
