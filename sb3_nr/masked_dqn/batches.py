"""The batch of a gradient step, and conversions to it."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch as th

from sb3_nr.masked_dqn.actions import ActionLayout
from sb3_nr.masked_dqn.masks import MASK_KEY, pack_masks


class TransitionBatch(NamedTuple):
    """The input of a gradient step. Its TD target is `returns + discounts * max Q(next_observations, allowed)`.

    It holds NumPy arrays, which the fast path reads directly. Observations from a custom `sample` are tensors.
    """

    observations: Any
    actions: Any  # Zero-based
    returns: np.ndarray  # The discounted sums of up to `n_steps` rewards
    discounts: np.ndarray  # 0 after a termination
    next_observations: Any
    next_masks: np.ndarray | None  # Packed
    indices: np.ndarray | None = None  # In the buffer's columns
    weights: np.ndarray | None = None  # The importance-sampling weights of prioritized replay

    def to_tensors(self, device: th.device) -> Self:
        """Return the batch with the inputs of the networks as tensors.

        :param device: The device of the tensors
        """
        return convert_fields(self, ("observations", "actions", "next_observations"), device)


def convert_samples(samples: Any, layout: ActionLayout, gamma: float) -> TransitionBatch:
    """Convert the result of any replay buffer's `sample` to a batch.

    :param samples: SB3's `ReplayBufferSamples` or `DictReplayBufferSamples`
    :param layout: The layout of the actions
    :param gamma: The discount factor, for samples without `discounts`
    :return: The batch. Its `next_masks` is None if the samples contain no masks.
    """
    masks = getattr(samples, "next_action_masks", None)
    if masks is None and isinstance(samples.next_observations, dict):
        masks = samples.next_observations.get(MASK_KEY)
    discounts: Any = getattr(samples, "discounts", None)
    if discounts is None:
        discounts = gamma
    return TransitionBatch(
        observations=samples.observations,
        actions=layout.from_env(samples.actions.cpu().numpy()),
        returns=samples.rewards.flatten().cpu().numpy(),
        discounts=((1 - samples.dones) * discounts).flatten().cpu().numpy(),
        next_observations=samples.next_observations,
        next_masks=None if masks is None else pack_masks(masks.bool().cpu().numpy()),
    )


def convert_fields(batch: Any, field_names: tuple[str, ...], device: th.device) -> Any:
    """Return a copy of a named tuple in which `to_tensors` has converted some fields.

    :param batch: The named tuple
    :param field_names: The fields to convert
    :param device: The device of the tensors
    """
    return batch._replace(**{name: to_tensors(getattr(batch, name), device) for name in field_names})


def to_tensors(values: Any, device: th.device) -> Any:
    """Convert an array, or a dict of arrays, to tensors. On the CPU, they share the arrays' memory.

    :param values: The array or the dict
    :param device: The device of the tensors
    """
    if isinstance(values, dict):
        return {key: to_tensors(value, device) for key, value in values.items()}
    return th.as_tensor(values, device=device)
