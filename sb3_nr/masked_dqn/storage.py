"""The storage of the replay buffer: columns that grow on demand, exposed under the names of SB3's arrays."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_nr.masked_dqn.actions import ActionLayout
from sb3_nr.masked_dqn.masks import MASK_KEY, WORD_BITS, pack_masks, unpack_masks

# A column grows in few, large steps: unwritten pages take no memory, while each reallocation copies the written ones.
INITIAL_COLUMN_BYTES = 2**28
_GROWTH_FACTOR = 16

# The columns of observations are named "<prefix>/<key>". Saved replay buffers contain these names.
CURRENT = "now"  # The prefix for the observation before a transition
NEXT = "next"  # The prefix for the observation after it
NON_DICT_KEY = ""  # The key of an observation that is not a Dict
CURRENT_MASK_COLUMN = f"{CURRENT}/{MASK_KEY}"
NEXT_MASK_COLUMN = f"{NEXT}/{MASK_KEY}"


def _create_column_property(name: str, get_shape: Callable[[Any], tuple[int, ...]] = lambda _: ()) -> Any:
    """Expose a column as SB3's array of shape (buffer_size, n_envs, *get_shape(buffer))."""

    def get_array(storage: TransitionStorage) -> np.ndarray:
        return storage._get_column_view(name, get_shape(storage))

    def set_array(storage: TransitionStorage, array: np.ndarray) -> None:
        storage._replace_column(name, array)

    return property(get_array, set_array)


def _create_observations_property(prefix: str) -> Any:
    """Expose the observation columns with this prefix as SB3's array, or as its dict of arrays."""

    def get_arrays(storage: TransitionStorage) -> Any:
        obs_shape: Any = storage.obs_shape
        if NON_DICT_KEY in storage.keys:
            return storage._get_column_view(f"{prefix}/{NON_DICT_KEY}", obs_shape)
        views: dict[str, Any] = {}
        for key in storage.keys:
            if key != MASK_KEY:
                views[key] = storage._get_column_view(f"{prefix}/{key}", obs_shape[key])
        if MASK_KEY in storage.keys:
            packed_masks = storage._get_column_view(f"{prefix}/{MASK_KEY}")
            views[MASK_KEY] = MaskView(packed_masks, storage._get_entry_spaces()[MASK_KEY])
        return views

    def set_arrays(storage: TransitionStorage, arrays: Any) -> None:
        if not isinstance(arrays, dict):
            arrays = {NON_DICT_KEY: arrays}
        for key, array in arrays.items():
            if key == MASK_KEY:
                array = pack_masks(np.reshape(array, (-1, storage.n_actions)) != 0)
            storage._replace_column(f"{prefix}/{key}", array)

    return property(get_arrays, set_arrays)


class TransitionStorage(ReplayBuffer):
    """A ring buffer of transitions, with one array per field in `columns`.

    The transition of env `env_index` at ring position `pos` has the index `pos * n_envs + env_index` in each column.
    SB3's arrays, such as `rewards`, are writable views of the columns, of shape (buffer_size, n_envs, ...).

    :param buffer_size: The maximum number of transitions, over all envs
    :param observation_space: The observation space of the env
    :param action_space: The action space of the env
    :param device: The device of sampled tensors
    :param n_envs: The number of parallel envs
    :param optimize_memory_usage: Whether to omit the columns of the next observations
    """

    observations = _create_observations_property(CURRENT)
    next_observations = _create_observations_property(NEXT)
    actions = _create_column_property("action", lambda storage: (storage.action_dim,))
    rewards = _create_column_property("reward")
    dones = _create_column_property("done")
    timeouts = _create_column_property("timeout")
    may_be_edited = False  # Whether one of these views has been accessed

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: Any,
        n_envs: int,
        optimize_memory_usage: bool,
    ) -> None:
        # SB3 requires `ReplayBuffer` as a base class, but its constructor would allocate the full capacity.
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.set_spaces(observation_space, action_space)
        self._declare_columns()

    def _declare_columns(self) -> None:
        self.columns: dict[str, np.ndarray] = {}
        self.declare_column("action", self.layout.shape, np.int64)
        self.declare_column("age", (), np.int32)  # The number of earlier steps in the episode
        for name in ("reward", "done", "timeout"):
            self.declare_column(name, (), np.float32)
        for key in self._get_stored_keys():
            space = self._get_entry_spaces()[key]
            self.declare_column(f"{CURRENT}/{key}", space.shape, space.dtype)
            if not self.optimize_memory_usage:
                self.declare_column(f"{NEXT}/{key}", space.shape, space.dtype)
        if MASK_KEY in self.keys:
            word_count = math.ceil(self.n_actions / WORD_BITS)
            for name in (CURRENT_MASK_COLUMN, NEXT_MASK_COLUMN):
                self.declare_column(name, (word_count,), np.uint64)

    def set_spaces(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Set the spaces of the transitions that are added next.

        :param observation_space: The observation space of the env
        :param action_space: The action space of the env
        """
        self.observation_space = observation_space
        self.action_space = action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.layout = ActionLayout(action_space)
        self.n_actions = self.layout.size
        self.keys = list(self._get_entry_spaces())

    def declare_column(self, name: str, shape: Any, dtype: Any) -> None:
        """Add an empty column. A transition that has no value for it stores 0.

        :param name: The key in `columns`
        :param shape: The shape of one transition's value
        :param dtype: The data type of the values
        """
        self.columns[name] = np.zeros((0, *shape), dtype)

    @property
    def transition_count(self) -> int:
        """The number of stored transitions, over all envs."""
        return self.size() * self.n_envs

    @property
    def nbytes(self) -> int:
        """The memory that the stored transitions occupy, in bytes."""
        return sum(column[: self.transition_count].nbytes for column in self.columns.values())

    def _get_entry_spaces(self) -> dict[str, Any]:
        space = self.observation_space
        return space.spaces if isinstance(space, spaces.Dict) else {NON_DICT_KEY: space}

    def _get_stored_keys(self) -> list[str]:
        """Return the keys of the observation entries that are stored without encoding."""
        return [key for key in self.keys if key != MASK_KEY]

    def _write_transitions(self, values: dict[str, np.ndarray]) -> None:
        """Store one transition per env, given as one array per column, and advance `pos`."""
        start_index = self.pos * self.n_envs
        end_index = start_index + self.n_envs
        for name in values.keys() - self.columns.keys():
            self.declare_column(name, values[name].shape[1:], values[name].dtype)
        for name, column in self.columns.items():
            if len(column) < end_index:
                length = max(_GROWTH_FACTOR * end_index, _get_initial_length(column), self.transition_count)
                column = self._grow_column(name, length)
            column[start_index:end_index] = values.get(name, 0)
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos = 0
            self.full = True

    def _grow_column(self, name: str, length: int) -> np.ndarray:
        """Extend a column to `length` transitions, up to the capacity, and return it."""
        column = self.columns[name]
        length = min(length, self.buffer_size * self.n_envs)
        if len(column) < length:
            # The operating system commits zeroed pages only when they are first written.
            self.columns[name] = np.zeros((length, *column.shape[1:]), dtype=column.dtype)
            self.columns[name][: len(column)] = column
        return self.columns[name]

    def _get_column_view(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Return a column with the shape (buffer_size, n_envs, *shape). The columns first grow to their capacity."""
        if name not in self.columns:
            raise AttributeError(f"{type(self).__name__} stores no array {name!r}. Use `sample` to read transitions.")
        self.may_be_edited = True
        with suppress(MemoryError):  # If the capacity cannot be allocated, the view covers the allocated part.
            for column_name in self.columns:
                self._grow_column(column_name, self.buffer_size * self.n_envs)
        column = self.columns[name]
        step_count = len(column) // self.n_envs
        return column[: step_count * self.n_envs].reshape(step_count, self.n_envs, *(shape or column.shape[1:]))

    def _replace_column(self, name: str, array: np.ndarray) -> None:
        view = self._get_column_view(name)
        self.columns[name] = np.asarray(array, dtype=view.dtype).reshape(-1, *view.shape[2:])

    def __getstate__(self) -> dict[str, Any]:
        columns = {name: column[: self.transition_count] for name, column in self.columns.items()}
        return vars(self) | {"columns": columns}


def _get_initial_length(column: np.ndarray) -> int:
    """Return the number of transitions that a column holds after its first allocation."""
    transition_bytes = max(math.prod(column.shape[1:]), 1) * column.itemsize
    return INITIAL_COLUMN_BYTES // transition_bytes


class MaskView:
    """Makes packed masks readable and writable as SB3's array of shape (buffer_size, n_envs, actions).

    :param packed_masks: The masks, of shape (buffer_size, n_envs, words)
    :param mask_space: The space of the observation's mask entry
    """

    def __init__(self, packed_masks: np.ndarray, mask_space: Any) -> None:
        self._packed_masks = packed_masks
        self.dtype = mask_space.dtype
        self.shape = (*packed_masks.shape[:2], *mask_space.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[:].astype(dtype or self.dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        transition_index, action_index = _split_index(index)
        masks = unpack_masks(self._packed_masks[transition_index], self.shape[-1])
        return masks.astype(self.dtype)[..., action_index]

    def __setitem__(self, index: Any, values: Any) -> None:
        transition_index, action_index = _split_index(index)
        masks = unpack_masks(self._packed_masks[transition_index], self.shape[-1])
        masks[..., action_index] = values
        self._packed_masks[transition_index] = pack_masks(masks)


def _split_index(index: Any) -> tuple[Any, Any]:
    """Split an index of a `MaskView` into that of the first two axes and that of the action axis."""
    if not isinstance(index, tuple):
        index = (index,)
    has_action_index = len(index) == 3 or (len(index) == 2 and index[0] is ...)
    if not has_action_index or index[-1] is ...:
        return index, slice(None)
    return index[:-1], index[-1]
