"""The features of one action of NRSlice-v0 with `windows`. Saved models hold their names, so never change a meaning."""

import math

import numpy as np
from gymnasium import spaces

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Float32, Record
from sb3_nr._utils.model_metadata import label_space

FEATURE_LIMIT = 4.0
SINR_SCALE_DB = 10.0
SPREAD_SCALE_DB = 3.0
NINES_SCALE = 3.0
_MAX_LOG_RATIO = 2 * FEATURE_LIMIT


class ActionFeatures(Record):
    """One row of `candidates`. "log" is `compute_log_ratio`. Those marked * are 0 on a link without block errors."""

    # The flow
    own_load: Float32  # its missing PRBs at the reference size over the window's free PRBs, as x / (1 + x)
    waiting_load: Float32  # the same for the flows after it
    due_fraction: Float32  # the fraction of its bits that belongs to the due packets
    has_errors: Float32  # 1 if its transport blocks can fail
    reliability_nines: Float32  # * -log10(1 - reliability) / 3
    predicted_sinr: Float32  # * in units of 10 dB
    prediction_std: Float32  # * of that prediction's error, in units of 3 dB
    fading_std: Float32  # * of the reported SINRs over time and frequency, in units of 3 dB
    wideband_loss: Float32  # * the mean of the sub-band CQIs over the wideband CQI, in units of 3 dB

    # The slot
    free_rows: Float32  # its available rows, over the maximum of the allowed slots
    inverse_length: Float32  # the length of the shortest allowed slot, over its own
    is_late: Float32  # 1 if it ends after the deadline of the due packets
    is_last_tx: Float32  # * 1 if no retransmission would meet that deadline
    is_second_last_tx: Float32  # * 1 if exactly one would
    is_third_last_tx: Float32  # * 1 if exactly two would

    # The size
    prb_cost: Float32  # log of the TB's PRBs per bit, over those of a wide TB at the reference size
    missing_fraction: Float32  # the fraction of the flow's missing bits that the TB does not hold
    overflow_fraction: Float32  # the fraction that fits into no slot in time, if the next window is too late
    sinr_margin: Float32  # * the predicted SINR over that which the MCS requires, in units of 10 dB
    normalized_margin: Float32  # * that margin over `fading_std` + 1 dB, divided by 3
    tb_width: Float32  # * log of the TB's rows over 16, which gives frequency diversity
    tb_size: Float32  # * log of its bits over 2,000


FEATURES = tuple(ActionFeatures.__annotations__)
FEATURE_COUNT = len(FEATURES)


@inline_kernel
def compute_log_ratio(value: float, reference: float) -> float:
    """Return half the natural logarithm of a ratio, within +-FEATURE_LIMIT.

    :param value: A positive numerator.
    :param reference: A positive denominator.
    """
    return min(max(math.log(value / reference), -_MAX_LOG_RATIO), _MAX_LOG_RATIO) / 2


@inline_kernel
def clip_feature(value: float) -> float:
    """Return a value within +-FEATURE_LIMIT.

    :param value: The scaled value of a feature.
    """
    return min(max(value, -FEATURE_LIMIT), FEATURE_LIMIT)


def create_observation_space(action_count: int) -> spaces.Dict:
    """Create the space of an observation with one row for each action.

    :param action_count: The size of the action space.
    """
    candidate_space = spaces.Box(-FEATURE_LIMIT, FEATURE_LIMIT, (action_count, FEATURE_COUNT))
    return spaces.Dict(
        action_mask=spaces.MultiBinary(action_count), candidates=label_space(candidate_space, "NRSlice-v0", FEATURES)
    )


def view_as_matrix(rows: np.ndarray) -> np.ndarray:
    """Return the same memory as a float32 array, indexed by [row, feature].

    :param rows: An array of `ActionFeatures`.
    """
    return rows.view(np.float32).reshape(-1, FEATURE_COUNT)
