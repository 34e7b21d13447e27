"""The layout of Discrete and MultiDiscrete actions in a flat vector of Q-values or mask entries."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.masks import (
    GreedyActions,
    MaskError,
    mask_q_values,
    pack_masks,
    sample_integers,
    sample_valid_actions,
    select_greedy_actions,
    unpack_masks,
)


class ActionLayout:
    """Map the dimensions of an action to slices of the Q-value vector. A Discrete action has one dimension.

    Inside the algorithm, actions are zero-based. A batch has the shape (batch,), or (batch, dimensions) if the space is
    MultiDiscrete. The Q-value of a MultiDiscrete action is the mean over its dimensions, so each dimension is
    maximized independently.

    Saved replay buffers pickle this class: its module, name and attribute names must not change.

    :param space: The action space of the env.
    """

    def __init__(self, space: Any) -> None:
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            raise InputError(f"Action masks need a Discrete or MultiDiscrete action space, but got {space}.")
        self.is_multi = isinstance(space, spaces.MultiDiscrete)
        # The number of actions in each dimension.
        self._sizes = np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)
        offsets = [0, *self._sizes.cumsum().tolist()]
        # The length of a Q-value vector or a mask.
        self.size: int = offsets[-1]
        # The shape of one action inside the algorithm.
        self.shape = (len(self._sizes),) if self.is_multi else ()
        # The offset of each dimension in the Q-value vector.
        self._firsts = np.array(offsets[:-1])
        # The slice of each dimension. That of a Discrete action is unbounded: some policies serve envs of other sizes.
        self._parts = [slice(*bounds) for bounds in pairwise(offsets)] if self.is_multi else [slice(None)]
        self._start = np.asarray(space.start, dtype=np.int64)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Convert actions to the shape and the `start` of the env's action space.

        :param actions: A batch of zero-based actions.
        """
        return actions.reshape(-1, *self._start.shape) + self._start

    def from_env(self, actions: Any) -> np.ndarray:
        """Convert actions to zero-based ones: the inverse of `to_env`.

        :param actions: A batch of actions of the env's action space.
        """
        return np.asarray(actions, dtype=np.int64).reshape(-1, *self.shape) - self._start.ravel()

    def has_valid_action(self, masks: np.ndarray) -> Any:
        """Return for each mask whether it has a valid action in every dimension.

        :param masks: A boolean array (batch, size).
        """
        if self.is_multi:
            return np.logical_or.reduceat(masks, self._firsts, axis=1).all(axis=1)
        return masks.any(axis=1)

    def require_valid_action(self, masks: np.ndarray) -> None:
        """Raise `MaskError` unless every mask has a valid action.

        :param masks: A boolean array (envs, size).
        """
        if self.is_multi or len(masks) > 1:
            is_valid = self.has_valid_action(masks).all()
        else:
            is_valid = np.count_nonzero(masks) > 0  # faster for a single mask
        if not is_valid:
            raise MaskError(
                f"The action mask of env {self.has_valid_action(masks).argmin()} allows no action. "
                "Only the last observation of a terminated episode may have an empty mask."
            )

    def get_mask_indices(self, actions: np.ndarray) -> np.ndarray:
        """Return the indices (batch, dimensions) of actions in their masks or Q-value vectors.

        :param actions: A batch of zero-based actions.
        """
        return actions.reshape(len(actions), -1) + self._firsts

    def sample_actions(self, batch_size: int, masks: np.ndarray | None) -> np.ndarray:
        """Sample zero-based actions uniformly over the valid ones.

        :param batch_size: The number of actions.
        :param masks: A boolean array (batch, size), or None if every action is valid.
        """
        if masks is None:
            samples = [sample_integers(size, batch_size) for size in self._sizes]
        else:
            samples = [sample_valid_actions(masks[:, dimension]) for dimension in self._parts]
        return np.stack(samples, axis=1) if self.is_multi else samples[0]

    def select_greedy_actions(self, q_values: np.ndarray, packed_masks: np.ndarray | None) -> GreedyActions:
        """Select the valid zero-based action of highest Q-value for each observation.

        :param q_values: An array (batch, size).
        :param packed_masks: The result of `pack_masks`.
        """
        if not self.is_multi:
            return select_greedy_actions(q_values, packed_masks)
        masks = None if packed_masks is None else unpack_masks(packed_masks, self.size)
        selections = []
        for dimension in self._parts:
            dimension_masks = None if masks is None else pack_masks(masks[:, dimension])
            selections.append(select_greedy_actions(q_values[:, dimension], dimension_masks))
        actions, values = zip(*selections, strict=True)
        return GreedyActions(np.stack(actions, axis=1), np.mean(values, axis=0))

    def gather_q_values(self, q_values: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Return the Q-value (batch,) of one action for each observation.

        :param q_values: A tensor (batch, size).
        :param actions: A batch of zero-based actions.
        """
        if not self.is_multi:
            return q_values.gather(1, actions.unsqueeze(1)).squeeze(1)
        return q_values.gather(1, actions + actions.new_tensor(self._firsts)).mean(dim=1)

    def compute_greedy_env_actions(self, q_values: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        """Compute the greedy valid actions with torch operations only, so that ONNX can export them.

        :param q_values: A tensor (batch, size).
        :param masks: A tensor of the same shape, in which nonzero marks a valid action, or None.
        :return: Actions of the env's action space, with `start - 1` in each dimension whose mask is empty.
        """
        masks = th.ones_like(q_values, dtype=th.bool) if masks is None else masks != 0
        q_values = mask_q_values(q_values, masks)
        dimension_actions = [
            th.where(masks[:, dimension].any(dim=1), q_values[:, dimension].argmax(dim=1), -1)
            for dimension in self._parts
        ]
        actions = th.stack(dimension_actions, dim=1)
        return actions.reshape(-1, *self._start.shape) + actions.new_tensor(self._start.tolist())
