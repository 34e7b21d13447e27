"""The base class of the slot schedulers that run as one kernel."""

from collections.abc import Callable
from typing import Any

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.resource_grid import SlotGrants


class CompiledScheduler:
    """A slot scheduler that calls `kernel(gnb, grants, *state)` at each scheduling occasion.

    :param kernel: The function that makes the grants, declared with `@kernel`.
    :param state: Its further arguments: arrays, or tuples of arrays, in which it keeps state between occasions.
    """

    def __init__(self, kernel: Callable[..., None], *state: Any) -> None:
        self._kernel = kernel
        self._bound_kernel = BoundKernel(kernel)
        self._state = state

    def __call__(self, gnb: GnbState, grants: SlotGrants) -> None:
        """Make the grants of one scheduling occasion.

        :param gnb: The gNB's state.
        :param grants: The grants so far, which hold the configured grants.
        """
        bound_kernel = self._bound_kernel
        arguments = bound_kernel.arguments
        if arguments and gnb is arguments[0] and grants is arguments[1]:
            bound_kernel.repeat_call()
        else:
            bound_kernel.call_pinned(gnb, grants, *self._state)

    def get_kernel_and_state(self) -> tuple[Any, tuple[Any, ...]]:
        """Return the kernel and its state, for callers that compile it in advance or call it from compiled code."""
        return self._kernel, self._state
