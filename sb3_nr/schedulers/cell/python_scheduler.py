"""Runs a user's Python function as a slot scheduler."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.records import RecordArray, copy_records
from sb3_nr._utils.errors import InputError
from sb3_nr.mac.gnb_state import BITS_PER_MS_PER_MBPS, INVALID_INDEX, LATEST_REPORT, GnbState, compute_age_slots
from sb3_nr.mac.neighbours import estimate_interference, estimate_neighbour_loss
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.retransmission import allocate_all_retx
from sb3_nr.mac.transport_block import compute_mcs_and_tbs, set_explicit_mcs
from sb3_nr.nr import MCS_TABLES
from sb3_nr.schedulers.cell.average_rate import AverageRate, update_average_rate
from sb3_nr.schedulers.cell.offer import OccasionSnapshot, Offer, OfferCandidate, RunSnapshot
from sb3_nr.schedulers.cell.rbg_candidates import (
    RbgCandidates,
    allocate_and_advance,
    create_rbg_candidates,
    find_next_candidates,
)

_RATE_WINDOW_SLOTS = 200.0  # of `Offer.mean_rate_mbps`
_MIN_BITS_PER_SLOT = 1.0  # lets a user divide by `Offer.mean_rate_mbps`
# Actions other than the index of a candidate
_BEGIN_OCCASION = -2
_SKIP_RBG = -1


class PythonScheduler:
    """Allocates the pending retransmissions, and then calls a function with an `Offer` until no candidate is left.

    :param functions: The function of each cell.
    :param name: The scheduler's name in error messages.
    :param gnb: The gNB's state of the run.
    :param slice_names: The scenario's slice names.
    """

    def __init__(
        self, functions: Sequence[Callable[[Offer], Any]], name: str, gnb: GnbState, slice_names: Sequence[str]
    ) -> None:
        self._functions = functions
        self._name = name
        self._candidates = create_rbg_candidates(gnb)
        self._average_rates = AverageRate.zeros(len(gnb.flows))
        self._offer_candidates = OfferCandidate.zeros(len(gnb.flows))
        self._apply_action = BoundKernel(_apply_action)
        self._run_snapshot = RunSnapshot(
            flows=gnb.flows.copy(),
            slice_names=np.array(slice_names, object),
            ue_indices=gnb.links["ue_index"].copy(),
            reported_snrs=gnb.network.reported_snrs.copy(),
            slot_ms=float(gnb.config["slot_ms"][0]),
        )

    def __call__(self, gnb: GnbState, grants: SlotGrants) -> None:
        """Make the grants of one scheduling occasion.

        :param gnb: The gNB's state.
        :param grants: The grants so far, which hold the configured grants.
        """
        direction = int(gnb.occasion["direction"][0])
        occasion = OccasionSnapshot(
            run=self._run_snapshot,
            pxsch_slot=int(gnb.occasion["pxsch_slot"][0]),
            direction=direction,
            cell_index=int(gnb.occasion["cell_index"][0]),
            numerology=int(gnb.occasion["numerology"][0]),
            start_symbol=int(gnb.times["start_symbol"][gnb.occasion["first_time_index"][0]]),
            cqi=gnb.cqi[:, LATEST_REPORT].copy(),
            start_tick=int(gnb.occasion["start_tick"][0]),
            activity=copy_records(gnb.network.activity[direction]),
        )
        function = self._functions[occasion.cell_index]
        action = _BEGIN_OCCASION
        mcs = INVALID_INDEX
        while True:
            candidate_count = self._apply_action.call(
                gnb, grants, self._candidates, self._average_rates, self._offer_candidates, action, mcs
            )
            if candidate_count == 0:
                return
            rbg_index = int(self._candidates.cursor["rbg_index"][0])
            offer_candidates = copy_records(self._offer_candidates[:candidate_count])
            offer = Offer(occasion, rbg_index, offer_candidates, copy_records(grants.rbgs))
            action, mcs = self._parse_result(gnb, function(offer), candidate_count)

    def _parse_result(self, gnb: GnbState, result: Any, candidate_count: int) -> tuple[int, int]:
        """Validate what the user's function returned, and convert it to an action and an MCS or INVALID_INDEX."""
        if result is None:
            return _SKIP_RBG, INVALID_INDEX
        candidate_index = result
        mcs = None
        if isinstance(result, tuple) and len(result) == 2:
            candidate_index, mcs = result
        if not isinstance(candidate_index, int | np.integer) or not 0 <= candidate_index < candidate_count:
            raise InputError(
                f"scheduler {self._name!r} returned {result!r}; it must return an index into offer.ues "
                f"(here 0 to {candidate_count - 1}), a tuple of that index and an MCS, or None"
            )
        if mcs is None:
            return int(candidate_index), INVALID_INDEX
        link_index = self._offer_candidates["link_index"][candidate_index]
        mcs_count = len(MCS_TABLES[gnb.links["mcs_table"][link_index]])
        if not isinstance(mcs, int | np.integer) or not 0 <= mcs < mcs_count:
            raise InputError(
                f"scheduler {self._name!r} returned the MCS {mcs!r} for UE {gnb.links['ue_index'][link_index]}, "
                f"whose MCS table has 0 to {mcs_count - 1}"
            )
        return int(candidate_index), int(mcs)


@kernel
def _apply_action(
    gnb: GnbState,
    grants: SlotGrants,
    candidates: RbgCandidates,
    average_rates: RecordArray[AverageRate],
    offer_candidates: RecordArray[OfferCandidate],
    action: int,
    mcs: int,
) -> int:
    """Apply an action, write the next offer's candidates to `offer_candidates`, and return their number.

    This is one kernel because each call from Python costs more than the work itself.
    """
    occasion = gnb.occasion[0]
    if action == _BEGIN_OCCASION:
        for flow_index in gnb.active_flows[: occasion.active_flow_count]:
            granted_bits = gnb.flows[flow_index].granted_bits
            update_average_rate(average_rates[flow_index], granted_bits, occasion.pxsch_slot, _RATE_WINDOW_SLOTS)
        allocate_all_retx(gnb, grants)
    if action in (_BEGIN_OCCASION, _SKIP_RBG):
        step = 0 if action == _BEGIN_OCCASION else candidates.cursor[0].step + 1
        candidate_count = find_next_candidates(gnb, grants, candidates, step)
    else:
        flow_index = candidates.flow_indices[action]
        if mcs != INVALID_INDEX:
            set_explicit_mcs(gnb, grants, flow_index, mcs)
        candidate_count = allocate_and_advance(gnb, grants, candidates, flow_index)

    slot_ms = gnb.config[0].slot_ms
    rbg_index = candidates.cursor[0].rbg_index
    for candidate_index in range(candidate_count):
        flow_index = candidates.flow_indices[candidate_index]
        flow_grant = grants.flows[flow_index]
        link_index = gnb.flows[flow_index].link_index
        free_prbs = grants.rbgs[rbg_index].run_prbs
        efficiency_sum = free_prbs * grants.efficiency[link_index, rbg_index]
        bits_per_slot = max(average_rates[flow_index].bits_per_slot, _MIN_BITS_PER_SLOT)

        candidate = offer_candidates[candidate_index]
        candidate.flow_index = flow_index
        candidate.link_index = link_index
        candidate.ue_index = gnb.links[link_index].ue_index
        candidate.rbg_bits = compute_mcs_and_tbs(gnb, grants, link_index, free_prbs, efficiency_sum)[1]
        candidate.symbol_count = gnb.times[grants.links[link_index].time_index].symbol_count
        candidate.layers = gnb.links[link_index].layers
        candidate.pending_bits = flow_grant.pending_bits
        candidate.hol_bits = flow_grant.hol_bits
        candidate.hol_delay_ms = compute_age_slots(gnb, flow_grant.hol_arrival_ms) * slot_ms
        candidate.average_rate_mbps = bits_per_slot / (BITS_PER_MS_PER_MBPS * slot_ms)
        if gnb.config[0].cell_count > 1:
            re_count = free_prbs * gnb.times[grants.links[link_index].time_index].re_per_prb
            candidate.interference = estimate_interference(gnb, link_index, rbg_index)
            candidate.neighbour_loss_bits = re_count * estimate_neighbour_loss(gnb, link_index, rbg_index)
    return candidate_count
