"""Action masks: validation, bit packing, and the selection of valid actions.

A batch of masks is a boolean array (batch, actions), and `None` means that every action is valid. The replay buffer
and the networks use packed masks: action a is bit a % 64 of the 64-bit word a // 64. The mask of a MultiDiscrete
action is the concatenation of the masks of its dimensions, as in sb3-contrib's MaskablePPO.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_nr._jit.decorators import kernel
from sb3_nr._utils.errors import InputError

MASK_KEY = "action_mask"
WORD_BITS = 64
_WORD_DTYPE = "<u8"


class MaskError(InputError):
    """Raised when an action mask is missing, has the wrong size, or allows no action."""


class GreedyActions(NamedTuple):
    """The valid action of highest Q-value for each observation of a batch. Undefined where a mask is empty.

    :param actions: The action indices.
    :param values: The Q-values of `actions`.
    """

    actions: np.ndarray
    values: np.ndarray


def has_mask_entry(observation_space: spaces.Space) -> bool:
    """Return whether a space is a Dict with an `action_mask` entry.

    :param observation_space: Any observation space.
    """
    return isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces


def to_mask_batch(values: Any, batch_size: int, n_actions: int) -> np.ndarray:
    """Validate the masks of an env or a user, and copy them into a boolean array (batch, actions).

    :param values: An array-like, in which nonzero marks a valid action.
    :param batch_size: The expected number of masks.
    :param n_actions: The expected length of each mask.
    :raises MaskError: If the shape of `values` does not match.
    """
    masks = np.array(values, dtype=bool)
    is_batch_first = batch_size == 1 or masks.shape[-1:] == (n_actions,) or masks.shape[:1] == (batch_size,)
    if masks.size != batch_size * n_actions or not is_batch_first:
        raise MaskError(
            f"Expected {batch_size} action mask(s) of {n_actions} entries, one per action, but got shape {masks.shape}."
        )
    return masks.reshape(batch_size, n_actions)


def pack_masks(masks: np.ndarray | None) -> Any:
    """Pack a batch of masks into one bit per action.

    :param masks: An array (batch, actions), in which nonzero marks a valid action, or None.
    :return: A uint64 array (batch, ceil(actions / 64)), or None if `masks` is None.
    """
    if masks is None:
        return None
    action_count = masks.shape[-1]
    word_count = math.ceil(action_count / WORD_BITS)
    padded_masks = np.zeros((*masks.shape[:-1], word_count * WORD_BITS), dtype=bool)
    padded_masks[..., :action_count] = masks
    # Packing the flat array takes a fifth of the time of packing along an axis.
    return np.packbits(padded_masks, bitorder="little").view(_WORD_DTYPE).reshape(*masks.shape[:-1], word_count)


def unpack_masks(packed_masks: np.ndarray, n_actions: int) -> np.ndarray:
    """Unpack masks into a boolean array (batch, actions).

    :param packed_masks: The result of `pack_masks`.
    :param n_actions: The length of each mask.
    """
    return np.unpackbits(packed_masks.view(np.uint8), axis=-1, count=n_actions, bitorder="little").view(bool)


def sample_integers(upper_bounds: Any, size: int) -> np.ndarray:
    """Sample uniform integers from NumPy's global generator, which SB3 seeds.

    `np.random.randint` has a higher overhead per call.

    :param upper_bounds: The exclusive upper bound: one for all samples, or one for each. The lower bound is 0.
    :param size: The number of samples.
    """
    return (np.random.random(size) * upper_bounds).astype(np.int64)


def sample_valid_actions(masks: np.ndarray) -> np.ndarray:
    """Sample one action for each mask, uniformly over its valid actions.

    :param masks: A boolean array (batch, actions) without an empty mask.
    """
    actions = np.zeros(len(masks), np.int64)
    _select_valid_actions(np.ascontiguousarray(masks, dtype=bool), np.random.random(len(masks)), actions)
    return actions


@kernel
def _select_valid_actions(masks: np.ndarray, quantiles: np.ndarray, actions: np.ndarray) -> None:
    """Fill `actions` with the valid action at each quantile, which is in [0, 1)."""
    for sample_index, mask in enumerate(masks):
        valid_count = 0
        for action in range(len(mask)):
            valid_count += 1 if mask[action] else 0
        skip_count = int(quantiles[sample_index] * valid_count)
        for action in range(len(mask)):
            skip_count -= 1 if mask[action] else 0
            if skip_count < 0:
                actions[sample_index] = action
                break


def mask_q_values(q_values: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
    """Return the Q-values with minus infinity for each invalid action.

    :param q_values: A tensor (batch, actions).
    :param masks: A boolean tensor of the same shape, or None.
    """
    return q_values if masks is None else th.where(masks, q_values, -th.inf)


def select_greedy_actions(q_values: np.ndarray, packed_masks: np.ndarray | None) -> GreedyActions:
    """Select the valid action of highest Q-value for each observation. Ties go to the lowest index.

    :param q_values: An array (batch, actions).
    :param packed_masks: The result of `pack_masks`.
    """
    batch_indices = np.arange(len(q_values))
    if packed_masks is None:
        actions = q_values.argmax(axis=1)
    else:
        masks = unpack_masks(packed_masks, q_values.shape[1])
        # Clip to +inf (valid) or -inf (invalid). `np.where` branches, and is ten times slower on an irregular mask.
        upper_bounds = masks.astype(q_values.dtype)
        upper_bounds -= 0.5
        upper_bounds *= np.inf
        actions = np.fmin(q_values, upper_bounds, out=upper_bounds).argmax(axis=1)
        # If every valid Q-value is -inf, the argmax can be invalid: take the first valid action.
        actions = np.where(masks[batch_indices, actions], actions, masks.argmax(axis=1))
    return GreedyActions(actions, q_values[batch_indices, actions])
