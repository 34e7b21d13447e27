"""The features of one row of NRQoS-v0 and `learned`, in the order of their columns.

`docs/architecture.md` explains how to add one. Saved models hold these names, so never rename a feature or change
its meaning.

In the descriptions, "log" is half the natural logarithm (`half_log`). Service times and laxities are in slots of the
whole carrier, and all slots are those of the UE's numerology. Each value is clipped to +-FEATURE_LIMIT.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Record

FEATURE_LIMIT = 4.0
LOG_BUDGET_OFFSET = 1.5  # subtracted in `delay_budget`
# The scales of the features that other code converts back to their units
SINR_SCALE_DB = 10
NEIGHBOUR_LOSS_SCALE = 2


def _feature(description: str) -> Any:
    """Declare a field of a `_FeatureRecord`. The result is untyped so that the field can be annotated as a float."""
    return description


class _FeatureRecord(Record):
    """A record of float32 fields, which follow those of its base class."""

    if TYPE_CHECKING:  # at run time, an annotation would declare a field
        descriptions: ClassVar[dict[str, str]]

    def __init_subclass__(cls) -> None:
        inherited = getattr(cls, "descriptions", {})
        cls.descriptions = inherited | {name: getattr(cls, name) for name in cls.__annotations__}
        cls.dtype = np.dtype([(name, np.float32) for name in cls.descriptions], align=True)


class OccasionFeatures(_FeatureRecord):
    """The features that are equal in all rows of a decision.

    `feature_extraction.write_occasion_features` computes them. They must not change between the flow decisions of one
    occasion, since rows are reused.
    """

    is_mcs: float = _feature("1 in an MCS decision, 0 in a flow decision")
    is_wideband: float = _feature("1 if CSI reports have no sub-band CQIs")
    is_uplink: float = _feature("1 in the uplink")
    has_neighbours: float = _feature("1 in a layout of several cells")
    discards_late: float = _feature("1 if late packets are discarded")
    backlog: float = _feature("log(1 + service time of all candidates with a due time), at the occasion's start")
    load: float = _feature("fraction of the PRBs that candidates with a due time took, over about 100 slots")
    contention: float = _feature("candidates / UEs that the PDCCH and `max_ues_per_slot` allow; at most 2")


class CandidateFeatures(OccasionFeatures):
    """The features that differ among the candidates of a flow decision, and among the lengths of an MCS decision.

    A candidate's row and score are cached within an occasion, until its `is_row_stale` is set.

    In `feature_extraction`, `write_link_features` and `write_deadline_features` compute those that both decisions have.
    `write_candidate_row` computes the others, which are 0 in an MCS decision, except for `max_demand_ratio`.
    """

    is_retx: float = _feature("1 for a retransmission")
    is_sr_only: float = _feature("1 if only a scheduling request has arrived, so the buffer size is unknown")
    has_due_time: float = _feature(
        "1 if a deadline or a guaranteed rate is due; otherwise 0, as is all up to `prb_usage`"
    )
    is_gbr: float = _feature("1 if the due time is that of a guaranteed rate")
    is_expired: float = _feature("1 if no packet can meet its deadline; else the due packet is the oldest that can")
    reliability_nines: float = _feature("-log10(1 - `reliability`) - 2")
    delay_budget: float = _feature("log(`latency_ms` in slots) - 1.5")
    age_fraction: float = _feature("fraction of the delay budget that has passed")
    laxity: float = _feature("log(1 + slots that the due packet can wait and still meet its deadline)")
    retx_fits: float = _feature("1 if a retransmission would meet the deadline")
    retx_laxity: float = _feature("`laxity`, if that retransmission must remain possible")
    second_retx_fits: float = _feature("1 if two retransmissions would meet the deadline")
    second_retx_laxity: float = _feature("`laxity`, if both retransmissions must remain possible")
    late_ratio: float = _feature("packets seen to be late / (1 + late packets that the SLA allows); at most 1")
    prb_usage: float = _feature("sqrt(its fraction of the PRBs so far * its cell's flows with a deadline); at most 2")
    demand_ratio: float = _feature("service time of all that is due by its due time / time until then; at most 2")
    max_demand_ratio: float = _feature("highest `demand_ratio` from its due time on; if none, or for an MCS, of all")
    hol_delay: float = _feature("log(head-of-line delay in slots / 16); at most 0, which a full buffer has")
    pf_metric: float = _feature("without a due time: log(its bits in a whole slot / its average bits per slot)")
    due_service_time: float = _feature("1 + log(service time up to the end of the due packet)")
    service_time: float = _feature("1 + log(service time of all its pending bits)")
    idle_prbs: float = _feature("if it can wait but takes the last UE grant: 2 * fraction of PRBs left idle; at most 1")
    allocated_prbs: float = _feature("fraction of the PRBs that its UE already has")
    is_multiplexed: float = _feature("1 if those PRBs carry another flow that has a deadline")
    predicted_sinr: float = _feature("predicted SINR of its best free PRBs, or of the transport block, in dB / 10, - 1")
    sinr_gain: float = _feature("the latest reported SINR of those PRBs - the link's mean SINR, in dB / 4")
    weighted_sinr_gain: float = _feature("`sinr_gain` * `csi_correlation`")
    wideband_sinr_gain: float = _feature("`weighted_sinr_gain` for the whole carrier")
    sinr_trend: float = _feature("(latest - previous reported SINR) * `csi_correlation`, in dB / 4")
    lowest_cqi_fraction: float = _feature("fraction of those PRBs at a report's lowest CQI, which can hide a fade")
    csi_correlation: float = _feature("estimated correlation between the latest report and the SINR in this slot")
    sinr_std: float = _feature("standard deviation of the prediction error, in dB / 2")
    csi_age: float = _feature("age of the latest report, in report periods")
    olla_offset: float = _feature("offset that HARQ feedback has added to the link's predicted SINR, in dB / 2")
    recent_nacks: float = _feature("the link's NACKs in about the last 12 slots / 2")
    expected_nacks: float = _feature("the NACKs that its SINR margins predicted for those slots / 2")
    # The NEIGHBOUR_FEATURES, which `muting` computes
    interference: float = _feature("rise of the noise in those PRBs by the other cells' grants so far, in dB / 10")
    neighbour_loss: float = _feature("bits per resource element that those grants would lose to this one, / 2")
    is_mute: float = _feature("1 for the action that leaves one RBG empty; its row is that of the first action there")


class FeatureRow(CandidateFeatures):
    """A whole row. It adds the features that differ in an MCS decision, and are 0 in a flow decision.

    `mcs_options.list_mcs_options` computes them.
    """

    sinr_margin: float = _feature("predicted SINR - the SINR at which the MCS has a BLER of 10%, in dB / 4")
    normalized_margin: float = _feature("that margin / (1.5 dB + the standard deviation of the prediction error)")
    prb_cost: float = _feature("ln(PRBs per bit / PRBs per bit without a margin)")
    tb_size: float = _feature("log(kilobits of data in the transport block)")
    diversity: float = _feature("log(RBGs that the transport block spans); an unequal pair counts less than 2")
    capacity_ratio: float = _feature("bits up to the due packet's end / bits that the MCS carries in time; at most 2")
    exceeds_capacity: float = _feature("1 if `capacity_ratio` is above 1")
    prb_demand: float = _feature("fraction of the slot that is then allocated or still required; at most 1.5")


ROW_FEATURES = FeatureRow.descriptions
"""The description of each feature by its name, in the order of a row in memory."""
NEIGHBOUR_FEATURES = {name: ROW_FEATURES[name] for name in ("interference", "neighbour_loss", "is_mute")}
"""The columns that the env's option `neighbours` appends."""
FEATURES = {name: description for name, description in ROW_FEATURES.items() if name not in NEIGHBOUR_FEATURES}
"""The other columns of the env's observations, in their order."""
FEATURE_COUNT = len(ROW_FEATURES)
FIRST_CANDIDATE_COLUMN = len(OccasionFeatures.descriptions)
FIRST_MCS_COLUMN = len(CandidateFeatures.descriptions)


def find_row_columns(feature_names: Iterable[str]) -> np.ndarray:
    """Return the index in a row of each of some features.

    :param feature_names: Keys of ROW_FEATURES.
    """
    return np.array([list(ROW_FEATURES).index(name) for name in feature_names])


@inline_kernel
def half_log(value: float) -> float:
    """Return half the natural logarithm, in the single precision of a feature.

    :param value: A positive number.
    """
    return 0.5 * math.log(np.float32(value))


@inline_kernel
def get_predicted_sinr_db(row: FeatureRow) -> float:
    """Convert a row's `predicted_sinr` back to dB.

    :param row: The row.
    """
    return SINR_SCALE_DB * (row.predicted_sinr + 1)


@inline_kernel
def get_laxity_slots(row: FeatureRow) -> float:
    """Convert a row's `laxity` back to slots.

    :param row: The row.
    """
    return math.expm1(2 * row.laxity)


@inline_kernel
def tolerates_two_nacks(row: FeatureRow) -> bool:
    """Return whether a transport block could fail twice without making a packet late that would have been in time.

    :param row: A row that describes the transport block.
    """
    return bool(row.second_retx_fits or row.is_expired or row.is_gbr or not row.has_due_time)
