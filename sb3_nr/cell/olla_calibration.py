"""Moves the gNB's OLLAs to their steady state during the warm-up.

An OLLA settles within some tens of NACKs, which take minutes with a strict target BLER or sparse traffic. So the first
part of the warm-up records the scheduler's grants, and `sb3_nr.cell.olla_search` imitates them many times.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple, cast

import numpy as np

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.records import RecordArray
from sb3_nr.cell.olla_search import GrantTemplate, Olla, VirtualTransmissions, rank_grant_prbs, search_olla_offset
from sb3_nr.cell.phy import INTERFERENCE_WINDOW_SLOTS
from sb3_nr.cell.state import GrantLogEntry, SimState
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.grant import Grant
from sb3_nr.mac.link_adaptation import EFFICIENCY_STEPS
from sb3_nr.nr.tdd import DIRECTIONS
from sb3_nr.scenario import Scenario

MAX_RECORDED_SLOTS = 500
_MAX_OWN_TEMPLATES = 16  # the grants that are kept for each OLLA
_MAX_SHARED_TEMPLATES = 64
_MIN_OWN_TEMPLATES = 4  # an OLLA with fewer grants imitates those of its whole slice
_SETTLED_NACK_COUNT = 20  # an OLLA whose grants have this many NACKs at the target BLER settles by itself
# A search has as many samples as give this many NACKs at the target BLER for each of its OLLAs. A settled OLLA also
# follows only about its last ten NACKs, so more samples help only where several OLLAs share the error of one search.
_VIRTUAL_NACKS_PER_OLLA = 10
_MAX_VIRTUAL_NACK_COUNT = 32
# A sample takes some microseconds, so there is a limit for each search, and a lower one if there are many.
_MAX_SAMPLES = 32_768
_MAX_TOTAL_SAMPLES = 4 * _MAX_SAMPLES
_MIN_SAMPLE_LIMIT = 1024


class _Search(NamedTuple):
    """OLLAs that have the same steady state."""

    olla: RecordArray[Olla]  # the first of them
    flow_indices: np.ndarray  # a flow of each
    grant_indices: np.ndarray  # the recorded grants that they imitate


class GrantRecorder:
    """Receives an engine's grant log, and keeps each OLLA's latest first transmissions.

    An OLLA's index is that of the flow that holds it or, for a configured grant, the flow count plus the link's index.

    :param gnb: The gNB's state.
    """

    def __init__(self, gnb: GnbState) -> None:
        self._flow_count = len(gnb.flows)
        self.grants = Grant.zeros(0)
        """Sorted by OLLA."""
        self.grant_counts = np.zeros(len(gnb.flows) + len(gnb.links), np.int64)
        """By OLLA, including the grants that are not kept."""
        self.has_explicit_mcs = np.zeros(len(gnb.links), bool)
        """By link: whether the scheduler has selected the MCS of a grant itself."""

    def get_olla_indices(self, grants: RecordArray[Grant]) -> np.ndarray:
        """Return the index of each grant's OLLA, or INVALID_INDEX if it has none of the gNB's.

        :param grants: First transmissions.
        """
        return np.where(grants["is_configured"], self._flow_count + grants["link_index"], grants["olla_flow_index"])

    def write_grants(self, gnb: GnbState, entries: RecordArray[GrantLogEntry], grants: RecordArray[Grant]) -> None:
        """Record transmissions.

        :param gnb: The gNB's state, which is not used.
        :param entries: The valid part of the grant log.
        :param grants: The grant of each entry.
        """
        grants = grants[(entries["tx_count"] == 1) & (grants["is_error_free"] == 0)]
        olla_indices = self.get_olla_indices(grants)
        has_olla = olla_indices != INVALID_INDEX
        self.has_explicit_mcs[grants["link_index"][~has_olla]] = True
        np.add.at(self.grant_counts, olla_indices[has_olla], 1)

        grants = cast("RecordArray[Grant]", np.concatenate([self.grants, grants[has_olla]]))
        olla_indices = self.get_olla_indices(grants)
        order = olla_indices.argsort(kind="stable")
        end_indices = olla_indices[order].searchsorted(olla_indices[order], side="right")
        self.grants = grants[order[end_indices - np.arange(len(order)) <= _MAX_OWN_TEMPLATES]]


def calibrate_ollas(
    scenario: Scenario, sim: SimState, gnb: GnbState, recorder: GrantRecorder, packet_bits: Sequence[float]
) -> None:
    """Set the offset of each OLLA that is in use and has had too little feedback to settle.

    :param scenario: The scenario.
    :param sim: The simulator's state, whose `avg_interference` covers the recorded slots.
    :param gnb: The gNB's state.
    :param recorder: The grants of those slots.
    :param packet_bits: Each flow's mean packet size, for a slice that has had no grant yet.
    """
    searches = list(_plan_searches(scenario, sim, gnb, recorder))
    if not searches:
        return
    rbg_count = len(gnb.rbg_sizes)
    # Virtual CSI reports must not change the run's CQIs or their totals.
    scratch_sim = sim._replace(links=sim.links.copy())
    scratch_gnb = gnb._replace(links=gnb.links.copy(), cqi=gnb.cqi.copy())
    work = np.zeros(rbg_count, np.int64)
    all_templates = _create_templates(scenario, gnb, recorder.grants)
    all_template_prbs = np.zeros((len(recorder.grants), rbg_count), np.uint8)
    rank_grant_prbs(scratch_sim, scratch_gnb, recorder.grants, all_templates, all_template_prbs, work)
    interference = _recover_interference(sim, gnb)
    max_sample_count = np.clip(_MAX_TOTAL_SAMPLES // len(searches), _MIN_SAMPLE_LIMIT, _MAX_SAMPLES)
    search_offset = BoundKernel(search_olla_offset)

    for olla, flow_indices, grant_indices in searches:
        link_index = olla["link_index"][0]
        templates = all_templates[grant_indices]
        template_prbs = all_template_prbs[grant_indices]
        if len(templates) == 0:
            templates, template_prbs = _create_default_template(gnb, link_index, packet_bits[flow_indices[0]])
        nack_count = min(_VIRTUAL_NACKS_PER_OLLA * len(flow_indices), _MAX_VIRTUAL_NACK_COUNT)
        shape = (int(min(nack_count / olla["target_bler"][0], max_sample_count)), rbg_count)
        samples = VirtualTransmissions(
            templates=templates,
            template_prbs=template_prbs,
            rbg_prbs=np.zeros(shape, np.uint8),
            cqis=np.zeros(shape, np.uint8),
            sinrs=np.zeros(shape, np.float32),
            work=work,
        )
        scratch_gnb.links[link_index] = gnb.links[link_index]
        search_offset.call(scratch_sim, scratch_gnb, olla, samples, interference)
        offset_db = olla["offset_db"][0]
        if olla["is_configured"][0]:
            sim.configured_grants["olla_offset_db"][gnb.flows["link_index"][flow_indices]] = offset_db
        elif samples.rbg_prbs.any():  # else the link is never in coverage
            if olla["repetitions"][0] > 1:  # the limit of `apply_olla_feedback`
                offset_db = min(offset_db, 0.0)
            gnb.flows["olla_offset_db"][gnb.flows["olla_flow_index"][flow_indices]] = offset_db


def _plan_searches(scenario: Scenario, sim: SimState, gnb: GnbState, recorder: GrantRecorder) -> Iterator[_Search]:
    flows = gnb.flows
    link_indices = flows["link_index"]
    is_configured = sim.buffers["cg_bits"] > 0
    olla_indices = np.where(is_configured, len(flows) + link_indices, flows["olla_flow_index"])
    target_blers = np.where(is_configured, sim.configured_grants["target_bler"][link_indices], flows["target_bler"])
    offsets_db = np.where(
        is_configured,
        sim.configured_grants["olla_offset_db"][link_indices],
        flows["olla_offset_db"][flows["olla_flow_index"]],
    )
    expected_nacks = target_blers * recorder.grant_counts[olla_indices] / flows["repetitions"]
    _, first_flow_indices = np.unique(olla_indices, return_index=True)
    is_unsettled = (target_blers > 0) & (expected_nacks < _SETTLED_NACK_COUNT)
    if gnb.config["is_joint"][0]:  # a dynamic grant's MCS follows the plan, which no virtual transmission has
        is_unsettled &= is_configured
    slice_keys = flows["slice_index"] * len(DIRECTIONS) + gnb.links["direction"][link_indices]
    slices_with_explicit_mcs = set(slice_keys[recorder.has_explicit_mcs[link_indices]])
    recorded_olla_indices = recorder.get_olla_indices(recorder.grants)

    @cache
    def find_slice_grants(slice_key: int) -> np.ndarray:
        return np.flatnonzero(np.isin(recorded_olla_indices, olla_indices[slice_keys == slice_key]))

    for flow_indices in _group_equivalent_flows(
        scenario, sim, gnb, first_flow_indices[is_unsettled[first_flow_indices]]
    ):
        flow_index = flow_indices[0]
        start_indices = recorded_olla_indices.searchsorted(olla_indices[flow_indices])
        end_indices = recorded_olla_indices.searchsorted(olla_indices[flow_indices], side="right")
        grant_indices = np.concatenate(list(map(np.arange, start_indices, end_indices, strict=True)))
        if len(grant_indices) < _MIN_OWN_TEMPLATES:
            grant_indices = find_slice_grants(slice_keys[flow_index])
        if len(grant_indices) == 0 and slice_keys[flow_index] in slices_with_explicit_mcs:
            continue  # the scheduler does not use this OLLA
        olla = Olla.zeros(
            1,
            link_index=link_indices[flow_index],
            is_configured=is_configured[flow_index],
            repetitions=flows["repetitions"][flow_index],
            target_bler=target_blers[flow_index],
            offset_db=offsets_db[flow_index],
        )
        yield _Search(olla, flow_indices, grant_indices[:: len(grant_indices) // _MAX_SHARED_TEMPLATES + 1])


def _group_equivalent_flows(
    scenario: Scenario, sim: SimState, gnb: GnbState, flow_indices: np.ndarray
) -> list[np.ndarray]:
    """Group the flows of one slice of one UE group, if their channels have the same statistics over time."""
    groups: dict[tuple[float, ...], list[int]] = {}
    for flow_index in flow_indices.tolist():
        link_index = gnb.flows["link_index"][flow_index]
        channel = sim.channels.links[link_index]
        has_static_fading = channel["fading_antenna_count"] and not sim.channels.phase_steps_per_ms[link_index].any()
        key: tuple[float, ...] = (flow_index,)
        if not (scenario.layout or has_static_fading):
            key = (id(scenario.flows[gnb.flows["scenario_index"][flow_index]].sla), channel["trace_start_s"])
        groups.setdefault(key, []).append(flow_index)
    return [np.array(indices) for indices in groups.values()]


def _create_templates(scenario: Scenario, gnb: GnbState, grants: RecordArray[Grant]) -> RecordArray[GrantTemplate]:
    config = gnb.config[0]
    lead_ms = grants["start_tick"] / config["ticks_per_ms"] - grants["dci_ms"]
    return GrantTemplate.zeros(
        len(grants),
        data_bits=np.maximum(grants["allocated_bits"], 1),
        numerology=grants["numerology"],
        tdra_index=grants["tdra_index"],
        prb_count=grants["prb_count"],
        lead_slots=np.rint(lead_ms / config["slot_ms"]),
        is_aligned=bool(scenario.dtx or config["is_joint"]),
        dci_slot=np.floor(grants["dci_ms"] / config["slot_ms"]),
        report_slot=grants["csi_measurement_slot"] + scenario.cqi_delay_slots,
    )


def _create_default_template(
    gnb: GnbState, link_index: int, packet_bits: float
) -> tuple[RecordArray[GrantTemplate], np.ndarray]:
    """Return the template and the PRBs of one packet on a link's best run, in the longest time allocation."""
    link = gnb.links[link_index]
    time = gnb.times[gnb.times["re_per_prb"].argmax()]
    bits_per_prb = time["re_per_prb"] * link["layers"] * max(link["mean_efficiency"], 1) / EFFICIENCY_STEPS
    rbg_ends = gnb.bwps[link["numerology"]]["rbg_starts"][1 : len(gnb.rbg_sizes) + 1]
    prb_ends = np.minimum(rbg_ends, np.ceil(packet_bits / bits_per_prb))
    template = GrantTemplate.zeros(
        1, data_bits=packet_bits, numerology=link["numerology"], tdra_index=time["tdra_index"], prb_count=prb_ends[-1]
    )
    return template, np.diff(prb_ends, prepend=0).astype(np.uint8)[None]


def _recover_interference(sim: SimState, gnb: GnbState) -> np.ndarray:
    """Invert the moving average of every slot. A slot without data in a direction gets the previous one with data."""
    averages = sim.avg_interference
    previous_averages = np.roll(averages, 1, axis=0)
    interference = np.maximum(previous_averages + INTERFERENCE_WINDOW_SLOTS * (averages - previous_averages), 0)
    end_slot = sim.clock["step"][0]
    slots = np.arange(end_slot - len(averages), end_slot)
    for direction in range(len(DIRECTIONS)):
        is_data_slot = gnb.tdd_slots["re_per_prb"][slots % len(gnb.tdd_slots), direction] > 0
        data_slots = slots[1:][is_data_slot[1:]]  # the average before the oldest slot has been overwritten
        if len(data_slots):
            source_slots = data_slots[data_slots.searchsorted(slots, side="right") - 1]
            interference[slots % len(slots), direction] = interference[source_slots % len(slots), direction]
    return interference
