"""Sorting inside kernels, which cannot use NumPy's sorts because those allocate."""

import numpy as np

from sb3_nr._jit.decorators import kernel

_SHELL_SORT_GAPS = (1750, 701, 301, 132, 57, 23, 10, 4, 1)  # Ciura's sequence


@kernel
def sort_indices(indices: np.ndarray, keys: np.ndarray) -> None:
    """Sort indices in place by ascending key, and by index among equal keys.

    :param indices: Indices into `keys`.
    :param keys: The sort key of each index.
    """
    for gap in _SHELL_SORT_GAPS:
        for source in range(gap, len(indices)):
            index = indices[source]
            target = source
            while target >= gap and (keys[indices[target - gap]], indices[target - gap]) > (keys[index], index):
                indices[target] = indices[target - gap]
                target -= gap
            indices[target] = index
