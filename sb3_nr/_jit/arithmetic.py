"""Integer arithmetic for kernels and for Python code."""

import numpy as np
from numba.extending import register_jitable

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.numba_internals import NO_RUNTIME_OPTIONS


@register_jitable(forceinline=True, **NO_RUNTIME_OPTIONS)
def ceil_div(numerator: int, denominator: int) -> int:
    """Divide two integers and round up.

    :param numerator: Any integer.
    :param denominator: A positive integer.
    """
    return -(-numerator // denominator)


@inline_kernel
def sum_integers(values: np.ndarray) -> int:
    """Sum an array in a kernel. numba's own `sum` compiles its handling of axes too, which delays a first run.

    :param values: A one-dimensional array of integers.
    """
    total = 0
    for value in values:
        total += value
    return total
