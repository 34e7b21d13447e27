"""The `info` values that are neither numbers nor arrays, and their conversion by Gymnasium's array wrappers.

`NumpyToTorch` and the other array wrappers convert the whole `info`, and raise on a type that is not registered with
`array_conversion`. Importing this module registers the types here.
"""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np


class LazyImage(partial[np.ndarray]):
    """The value of `info["grid_image"]`: a function that renders an RGB image. Array wrappers leave it unchanged."""


class UnstackedArrays(Mapping[str, np.ndarray]):
    """The base class for a mapping of read-only arrays. Array wrappers convert it to a dict.

    It is not a dict, because Gymnasium's vector envs would try to stack arrays whose lengths differ between envs.
    """


def _register_conversions() -> None:
    from gymnasium.wrappers.array_conversion import array_conversion

    convert_array = array_conversion.dispatch(np.ndarray)

    @array_conversion.register(LazyImage)
    def keep_image(image: LazyImage, xp: Any, device: Any = None) -> LazyImage:
        return image

    @array_conversion.register(UnstackedArrays)
    def convert_mapping(arrays: UnstackedArrays, xp: Any, device: Any = None) -> dict[str, Any]:
        # The copy is writable and contiguous, as DLPack consumers require.
        return {key: array_conversion(array.copy(), xp, device) for key, array in arrays.items()}

    @array_conversion.register(np.ndarray)
    def convert_vector_info(values: np.ndarray, xp: Any, device: Any = None) -> Any:
        # A vector env keeps these types in an object array, which no other array library can represent.
        if values.dtype == object and any(isinstance(value, LazyImage | UnstackedArrays) for value in values):
            return np.fromiter((array_conversion(value, xp, device) for value in values), object)
        return convert_array(values, xp, device)


if find_spec("array_api_compat") is not None:  # Gymnasium's array wrappers require this optional package.
    _register_conversions()
