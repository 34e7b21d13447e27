"""Heuristics for `NRQuota-v0` with `continuous=True`. They have a model's `predict`, so `as_scheduler` takes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_nr.envs import quota_ocudu
from sb3_nr.envs.quota_features import FEATURE_DTYPE

_MIN_WEIGHT = 1e-9  # avoids a division by 0 if all weights are 0
_DEMAND_HEADROOM = 1.1  # for the rounding to percentages and PRBs


class FixedSplit:
    """Sets the same split in every period.

    :param shares: The relative size of each slice's quota. If all are 0, no minimum quotas are set.
    """

    def __init__(self, shares: Sequence[float]) -> None:
        self._action = _convert_weights_to_action(np.array(shares, float))

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[np.ndarray, None]:
        """Return the action and, as the recurrent state, None. SB3's other arguments are ignored.

        :param observation: An observation or a batch of them.
        """
        return np.broadcast_to(self._action, observation["slices"].shape[:-1]), None


class SharesByDemand:
    """Splits in proportion to the PRBs that each slice with an SLA would need for its arrivals and its queues."""

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[np.ndarray, None]:
        """Return the action and, as the recurrent state, None. SB3's other arguments are ignored.

        :param observation: An observation or a batch of them.
        """
        features = np.ascontiguousarray(observation["slices"]).view(FEATURE_DTYPE)[..., 0]
        demands = np.where(features["sla_flow_fraction"] > 0, features["offered"] + features["buffer"], 0)
        return _convert_weights_to_action(demands), None


class FairSharesByDemand:
    """For `observation="ocudu"`: gives each slice its demand, and the rest in equal parts to those with a deadline.

    If the demands exceed the carrier, the greatest are cut to one level (max-min fairness). So a slice that floods the
    cell takes nothing from one that needs less than an equal share.
    """

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[np.ndarray, None]:
        """Return the action and, as the recurrent state, None. SB3's other arguments are ignored.

        :param observation: An observation or a batch of them.
        """
        features = np.ascontiguousarray(observation["slices"]).view(quota_ocudu.FEATURE_DTYPE)[..., 0]
        demands = _DEMAND_HEADROOM * features["demand"]
        # For each k, the level is what the other slices get if the k lowest demands are met. The highest one applies.
        sorted_demands = np.sort(demands, axis=-1)
        remainders = 1 - (sorted_demands.cumsum(axis=-1) - sorted_demands)
        level = (remainders / np.arange(demands.shape[-1], 0, -1)).max(axis=-1, keepdims=True)
        shares = np.minimum(demands, level)
        spare_weights = features["has_deadline"] + _MIN_WEIGHT  # equal if no slice has a deadline
        spare_fraction = np.maximum(1 - shares.sum(axis=-1, keepdims=True), 0)
        shares += spare_fraction * spare_weights / spare_weights.sum(axis=-1, keepdims=True)
        return _convert_weights_to_action(shares), None


def _convert_weights_to_action(weights: np.ndarray) -> np.ndarray:
    """Scale weights along the last axis so that 0 maps to -1 and the largest to 1."""
    return 2 * weights.astype(float) / np.maximum(weights.max(axis=-1, keepdims=True), _MIN_WEIGHT) - 1
