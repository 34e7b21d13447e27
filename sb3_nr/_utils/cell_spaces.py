"""Splits the observations of an env with several cells into those of each cell."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import get_space_label, label_space


def get_cell_observation_space(space: Any, cell_count: int) -> spaces.Dict:
    """Return the observation space of one cell.

    :param space: A Dict whose entries are a Box with the cells on its first axis, or a MultiBinary of all cells' bits.
    :param cell_count: The number of cells.
    """
    if not isinstance(space, spaces.Dict):
        raise InputError(f"the observation space of {cell_count} cells must be a Dict, not {space}")
    cell_spaces: dict[str, spaces.Space] = {}
    for key, subspace in space.items():
        if isinstance(subspace, spaces.MultiBinary):
            cell_spaces[key] = spaces.MultiBinary(subspace.shape[0] // cell_count)
            continue
        if not (isinstance(subspace, spaces.Box) and subspace.shape[:1] == (cell_count,)):
            raise InputError(f"the observation's entry {key!r} must be a Box with {cell_count} rows, not {subspace}")
        box = spaces.Box(subspace.low[0], subspace.high[0], dtype=subspace.dtype.type)
        env_id, feature_names = get_space_label(subspace)
        cell_spaces[key] = label_space(box, env_id, feature_names) if env_id and feature_names else box
    return spaces.Dict(cell_spaces)


def split_observation(observation: Any, cell_space: Any) -> dict[str, np.ndarray]:
    """Return the observation of one env or of a batch with a first axis that has all their cells.

    :param observation: A dict of arrays.
    :param cell_space: The result of `get_cell_observation_space`.
    """
    return {key: values.reshape(-1, *cell_space[key].shape) for key, values in observation.items()}
