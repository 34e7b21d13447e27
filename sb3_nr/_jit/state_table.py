"""A table of independent states of one type, over which a single kernel call can loop.

A kernel's state is a tuple of arrays, which compiled code represents as a struct of addresses and shapes. The table
stores that struct for each state. So the states may differ in size, and use the same kernels as a single state does.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import kernel

_ITEM_BYTES = 8  # of `StateTable.state_buffer`, and so the alignment of a stored struct


class StateTable:
    """A kernel takes `state_buffer` and `template`, and gets a state with `load_state(state_buffer[index], template)`.

    :param states: Tuples of arrays, all of the same numba type.
    """

    def __init__(self, states: Iterable[Any]) -> None:
        self._states = list(states)  # keeps the arrays alive
        self.template = self._states[0]
        self.state_buffer = np.zeros((len(self._states), _count_buffer_items(self.template)), np.int64)
        for state_index, state in enumerate(self._states):
            self[state_index] = state

    def __setitem__(self, state_index: int, state: Any) -> None:
        _store_state(self.state_buffer[state_index], self.template, state)
        self._states[state_index] = state

    def __reduce__(self) -> tuple[Any, ...]:
        return StateTable, (self._states,)  # the arrays of a copy have other addresses


def _get_struct_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Cast the data pointer of the first argument to a pointer to the struct of the second argument's type."""
    buffer_row = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(buffer_row.data, context.get_data_type(signature.args[1]).as_pointer())


@intrinsic
def _load_struct(typing_context: Any, buffer_row: Any, template: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.unpack_value(builder, template, _get_struct_pointer(context, builder, signature, arguments))

    return template(buffer_row, template), generate_code


load_state: Any = _load_struct
"""In a kernel, `load_state(buffer_row, template)` returns the state that one row of `state_buffer` holds."""


@intrinsic
def _store_struct(typing_context: Any, buffer_row: Any, template: Any, state: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        context.pack_value(builder, state, arguments[2], _get_struct_pointer(context, builder, signature, arguments))

    if state != template:
        return None  # numba then raises a TypingError
    return types.void(buffer_row, template, state), generate_code


@intrinsic
def _get_struct_bytes(typing_context: Any, state: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(state)))

    return types.intp(state), generate_code


@kernel
def _store_state(buffer_row: np.ndarray, template: Any, state: Any) -> None:
    _store_struct(buffer_row, template, state)  # type: ignore[call-arg]


@kernel
def _count_buffer_items(state: Any) -> int:
    return ceil_div(_get_struct_bytes(state), _ITEM_BYTES)  # type: ignore[call-arg]
