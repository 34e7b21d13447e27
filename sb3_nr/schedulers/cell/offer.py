"""`Offer`: the argument of a user's Python scheduler."""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import Record, RecordArray
from sb3_nr.mac.gnb_state import INVALID_INDEX, FlowState
from sb3_nr.mac.resource_grid import RbgUsage
from sb3_nr.nr.tdd import DIRECTIONS


class OfferCandidate(Record):
    """One flow that can use the offered PRBs. The properties of `Offer` describe these fields."""

    flow_index: int
    link_index: int
    ue_index: int
    rbg_bits: int
    symbol_count: int
    layers: int
    pending_bits: int
    hol_bits: int
    hol_delay_ms: float
    average_rate_mbps: float
    interference: float  # linear, relative to the noise
    neighbour_loss_bits: float


class RunSnapshot(NamedTuple):
    """A copy of the gNB's state that is constant during a run."""

    flows: RecordArray[FlowState]
    slice_names: np.ndarray
    ue_indices: np.ndarray  # [link]
    reported_snrs: np.ndarray  # [link, cell], linear
    slot_ms: float


class OccasionSnapshot(NamedTuple):
    """A copy of the gNB's state that is constant during a scheduling occasion."""

    run: RunSnapshot
    pxsch_slot: int
    direction: int
    cell_index: int
    numerology: int
    start_symbol: int
    cqi: np.ndarray  # [link, RBG]
    start_tick: int
    activity: np.ndarray  # [cell, RBG] of RbgActivity


class Offer:
    """The free PRBs of one resource block group (RBG), and the candidate flows whose grants can legally take them.

    An array has one entry for each candidate, unless its description says otherwise. Queues and delays count only the
    bits that no grant of this slot holds yet. An offer holds only copies, so it stays valid after the call, and
    writing to it does not affect the run.

    A scheduler returns an index into `ues`, or a tuple of that index and an MCS for the UE's transport block, or None
    to leave the PRBs empty.

    :param occasion: The scheduling occasion.
    :param rbg_index: The offered RBG, which becomes the attribute `group`.
    :param candidates: The candidates.
    :param rbgs: The usage of all RBGs so far.
    """

    def __init__(
        self,
        occasion: OccasionSnapshot,
        rbg_index: int,
        candidates: RecordArray[OfferCandidate],
        rbgs: RecordArray[RbgUsage],
    ) -> None:
        self.group = rbg_index
        self._occasion = occasion
        self._candidates = candidates
        self._rbgs = rbgs

    @property
    def ues(self) -> np.ndarray:
        """Each candidate's UE, numbered after `count` is expanded. A UE appears once for each of its candidates."""
        return self._candidates["ue_index"]

    @property
    def flows(self) -> np.ndarray:
        """Each candidate's index in `scenario.flows` and in a result's `flows`."""
        return self._get_flow_field("scenario_index")

    @property
    def slices(self) -> np.ndarray:
        """The name of each candidate's slice."""
        return self._occasion.run.slice_names[self._get_flow_field("slice_index")]

    @property
    def latency_ms(self) -> np.ndarray:
        """The packet delay budget, which is infinite for a flow without a deadline."""
        return self._get_flow_field("latency_ms")

    @property
    def reliability(self) -> np.ndarray:
        """The fraction of packets that must meet the deadline."""
        return self._get_flow_field("reliability")

    @property
    def rate_mbps(self) -> np.ndarray:
        """The guaranteed rate, or 0."""
        return self._get_flow_field("rate_mbps")

    @property
    def priority(self) -> np.ndarray:
        """The priority level. A lower value is more important."""
        return self._get_flow_field("priority")

    @property
    def group_bits(self) -> np.ndarray:
        """The size of a transport block that has only the offered PRBs."""
        return self._candidates["rbg_bits"]

    @property
    def symbol_counts(self) -> np.ndarray:
        """The length of each candidate's grant: the longest that leaves time for a retransmission, or the shortest."""
        return self._candidates["symbol_count"]

    @property
    def layers(self) -> np.ndarray:
        """The rank of each candidate's grant. With `layers: auto` it is that of the latest CSI report."""
        return self._candidates["layers"]

    @property
    def queued_bits(self) -> np.ndarray:
        """The bits that wait for a grant."""
        return self._candidates["pending_bits"]

    @property
    def head_bits(self) -> np.ndarray:
        """The remaining bits of the head-of-line packet."""
        return self._candidates["hol_bits"]

    @property
    def hol_delay_ms(self) -> np.ndarray:
        """The age of the head-of-line packet in whole slots, including the slot that is being filled."""
        return self._candidates["hol_delay_ms"]

    @property
    def mean_rate_mbps(self) -> np.ndarray:
        """The exponential moving average of the granted rate, with a time constant of 200 slots. It is never 0."""
        return self._candidates["average_rate_mbps"]

    @property
    def cqi(self) -> np.ndarray:
        """The latest CSI reports, by [candidate, RBG]. A CQI is that of one layer."""
        return self._occasion.cqi[self._candidates["link_index"]].astype(np.int64)

    @property
    def cell_snr_db(self) -> np.ndarray:
        """By [candidate, cell]: the mean SNR from that cell or, in the uplink, at it, as RSRP reports give it."""
        with np.errstate(divide="ignore"):  # without a layout there are no reports
            return 10 * np.log10(self._occasion.run.reported_snrs[self._candidates["link_index"]])

    @property
    def interference_db(self) -> np.ndarray:
        """By how much the other cells' grants so far would raise the noise in the offered RBG."""
        return 10 * np.log10(1 + self._candidates["interference"])

    @property
    def neighbour_loss_bits(self) -> np.ndarray:
        """The bits that the other cells' grants so far would lose if the candidate took the offered PRBs."""
        return self._candidates["neighbour_loss_bits"]

    @property
    def cell_usage(self) -> np.ndarray:
        """By [cell, RBG]: the fraction of the PRBs that the grants of earlier occasions have at this time."""
        activity = self._occasion.activity
        return np.where(activity["end_tick"] > self._occasion.start_tick, activity["prb_fraction"], 0.0)

    @property
    def owners(self) -> np.ndarray:
        """For each RBG, the UE that took its last PRB in this slot, or -1 while it has free PRBs."""
        link_indices = self._rbgs["owner_link_index"]
        return np.where(link_indices == INVALID_INDEX, INVALID_INDEX, self._occasion.run.ue_indices[link_indices])

    @property
    def free_prbs(self) -> np.ndarray:
        """For each RBG, its free PRBs."""
        return self._rbgs["free_prbs"]

    @property
    def group_prbs(self) -> np.ndarray:
        """For each RBG, its size in PRBs."""
        return self._rbgs["end_prb"] - self._rbgs["first_prb"]

    @property
    def slot(self) -> int:
        """The slot that is being filled. In the uplink it is K2 slots after the current one."""
        return self._occasion.pxsch_slot

    @property
    def start_symbol(self) -> int:
        """The first symbol of the grants, within a slot of their numerology."""
        return self._occasion.start_symbol

    @property
    def numerology(self) -> int:
        """The numerology of the candidates, and of all PRB counts."""
        return self._occasion.numerology

    @property
    def direction(self) -> str:
        """The direction of the grant: "down" or "up"."""
        return DIRECTIONS[self._occasion.direction]

    @property
    def cell(self) -> int:
        """The index of the cell in its layout."""
        return self._occasion.cell_index

    @property
    def slot_ms(self) -> float:
        """The duration of a slot."""
        return self._occasion.run.slot_ms

    @property
    def ue_count(self) -> int:
        """The number of UEs in the scenario, including those that are not candidates."""
        return int(self._occasion.run.ue_indices.max()) + 1

    def _get_flow_field(self, field_name: str) -> np.ndarray:
        return self._occasion.run.flows[field_name][self._candidates["flow_index"]]
