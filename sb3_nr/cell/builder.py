"""Builds the initial state of a run from a scenario and a seed."""

import math
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import RecordArray
from sb3_nr.cell.array_builder import build_array_state
from sb3_nr.cell.cg_builder import build_configured_grants
from sb3_nr.cell.channel_builder import build_channels, build_geometry, build_link_budget
from sb3_nr.cell.gnb_builder import build_gnb_state, get_implementation_loss_db, get_processing_ms
from sb3_nr.cell.network_builder import configure_network
from sb3_nr.cell.power_state import CellEnergy, create_cell_sleeps
from sb3_nr.cell.queues import Queues
from sb3_nr.cell.seeds import RunSeeds
from sb3_nr.cell.state import (
    WAIT_REASON_COUNT,
    CellState,
    Clock,
    DirectionState,
    EventList,
    FlowBuffer,
    FlowCounters,
    GrantLogEntry,
    HarqProcess,
    LostRange,
    SduSegment,
    SimConfig,
    SimState,
    StepLogEntry,
    UeCount,
    UeLink,
)
from sb3_nr.link.error_model import get_error_model
from sb3_nr.link.layouts.geometry import Geometry
from sb3_nr.link.timing import RunTiming
from sb3_nr.link.traffic import TrafficGenerator
from sb3_nr.mac.gnb_state import HARQ_PROCESS_COUNT, INVALID_INDEX, GnbState
from sb3_nr.mac.grant import Grant
from sb3_nr.mac.numerology_sharing import NumerologyDemand
from sb3_nr.mac.occasion_table import OccasionTable, build_occasion_table
from sb3_nr.mac.window_occasion_table import build_window_occasion_table
from sb3_nr.nr import NUMEROLOGIES
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.nr.csi import get_subband_size
from sb3_nr.nr.layer2 import AM_HEADERS, NO_HEADERS, UM_HEADERS
from sb3_nr.nr.tdd import DIRECTIONS, DL
from sb3_nr.scenario import Scenario
from sb3_nr.scenario.grant_settings import is_acknowledged_mode

_MAX_LOST_RANGES = 64  # per flow. What HARQ gives up beyond them is dropped
_UE_COUNT_SLOTS = 16  # more than the slots for which the uplink grants of one monitoring occasion differ


class InitialState(NamedTuple):
    """A run before its first step."""

    sim: SimState
    gnb: GnbState
    traffic: TrafficGenerator
    geometry: Geometry | None  # None without a layout


def build_initial_state(scenario: Scenario, seed: int, load: float, timing: RunTiming) -> InitialState:
    """Build a run with empty queues. Its random numbers depend on the scenario and the seed, and not on the scheduler.

    :param scenario: The scenario.
    :param seed: Determines the arrivals, the channels, the decoding errors and the UE positions.
    :param load: A factor on all traffic.
    :param timing: The run's warm-up and trace segments. The random numbers after the warm-up do not depend on it.
    """
    seeds = RunSeeds(scenario, seed)
    warmup_slots = round(timing.warmup_ms / scenario.slot_ms)
    geometry = build_geometry(scenario, seeds)
    serving_cells = geometry.serving_cell if geometry else np.zeros(len(scenario.ue_groups), int)
    occasion_table = build_window_occasion_table(scenario) if scenario.window_ms else build_occasion_table(scenario)
    gnb = build_gnb_state(scenario, occasion_table, serving_cells)
    budget = build_link_budget(scenario, gnb, geometry)
    if geometry and budget:
        configure_network(scenario, gnb, geometry, budget, seeds)

    flows = [scenario.flows[scenario_index] for scenario_index in gnb.flows["scenario_index"]]
    # The UEs of a group share their SLA objects, so the traffic of each SLA is scaled once.
    spec_by_sla = {
        id(flow.sla): scenario.get_traffic(flow.sla).scale_load(load) for flow in flows if flow.index_in_group == 0
    }
    traffic = TrafficGenerator(
        [
            (spec_by_sla[id(flow.sla)], flow.index_in_group, seeds.derive_ue_seed("traffic", flow.ue, flow.slice))
            for flow in flows
        ],
        timing,
    )
    acknowledged_flags = [is_acknowledged_mode(scenario, flow.sla) for flow in flows]
    headers = [AM_HEADERS if is_acknowledged else UM_HEADERS for is_acknowledged in acknowledged_flags]
    if not scenario.grant_settings.l2_headers:
        headers = [NO_HEADERS] * len(flows)
    queues = Queues.create(
        len(flows),
        packet_header_bits=[sizes.packet_bits for sizes in headers],
        segment_header_bits=[sizes.segment_bits for sizes in headers],
        processing_ms=[get_processing_ms(scenario, scenario.get_bwp_numerology(flow.group)) for flow in flows],
        buffer_bits=[spec_by_sla[id(flow.sla)].buffer_bits for flow in flows],
        latency_ms=gnb.flows["latency_ms"].tolist(),
        is_full_buffer=gnb.flows["is_full_buffer"].tolist(),
    )

    buffers = FlowBuffer.zeros(
        len(flows), last_granted_slot=-1, listed_start_bit=-1, is_acknowledged_mode=acknowledged_flags
    )
    configured_grants = build_configured_grants(
        scenario, gnb, occasion_table, queues.flows, buffers, traffic.sources, seeds.stagger_indices, timing.warmup_ms
    )

    cell_count = int(gnb.config["cell_count"][0])
    link_count = len(gnb.links)
    rbg_count = len(gnb.rbg_sizes)
    channels, coupling = build_channels(scenario, gnb, geometry, budget, seeds, timing)
    avg_interference = _create_avg_interference(scenario, gnb)
    has_short_grants = scenario.pdcch_period_symbols < SYMBOLS_PER_SLOT
    has_short_grants |= scenario.grant_settings.grant_symbols != (SYMBOLS_PER_SLOT,)
    symbol_row_count = SYMBOLS_PER_SLOT + 1 if has_short_grants and cell_count > 1 else 0
    has_configured_grants = buffers["cg_bits"].any()
    can_overlap_cgs = has_configured_grants and (has_short_grants or gnb.flows["repetitions"].max() > 1)
    step_ticks = occasion_table.period_ticks if scenario.window_ms else gnb.config["ticks_per_slot"][0]
    sim = SimState(
        config=SimConfig.zeros(
            1,
            decode_index_offset=round(timing.warmup_ms / scenario.step_ms) * step_ticks,
            cqi_delay_slots=scenario.cqi_delay_slots,
            sr_period_slots=scenario.sr_period_slots,
            rbgs_per_subband=_compute_rbgs_per_subband(gnb),
            pdcch_period_symbols=scenario.pdcch_period_symbols,
            period_ticks=occasion_table.period_ticks,
            carrier_units=_count_carrier_units(scenario, gnb),
            has_sleep=scenario.dtx is not None,
            has_configured_grants=has_configured_grants,
            has_reservations=can_overlap_cgs or gnb.config["has_mixed_numerologies"][0],
        ),
        clock=Clock.zeros(1, arrival_tick=-1),
        occasion_table=occasion_table.entries,
        directions=DirectionState.zeros(len(DIRECTIONS)),
        cells=CellState.zeros(cell_count, monitoring_tick=-1),
        sleeps=create_cell_sleeps(scenario, timing.warmup_ms),
        energies=CellEnergy.zeros(cell_count),
        ue_counts=UeCount.zeros((len(DIRECTIONS), cell_count, _UE_COUNT_SLOTS)),
        numerology_demands=NumerologyDemand.zeros((len(DIRECTIONS), len(NUMEROLOGIES))),
        first_link_indices=_find_first_link_indices(gnb),
        links=_create_ue_links(scenario, gnb, seeds, warmup_slots),
        buffers=buffers,
        queues=queues,
        lost_ranges=LostRange.zeros((len(flows), _MAX_LOST_RANGES if any(acknowledged_flags) else 0)),
        configured_grants=configured_grants,
        cg_grants=Grant.zeros(link_count),
        harq_grants=Grant.zeros((link_count, HARQ_PROCESS_COUNT)),
        harq_processes=HarqProcess.zeros((link_count, HARQ_PROCESS_COUNT)),
        harq_rbg_prbs=np.zeros((link_count, HARQ_PROCESS_COUNT, rbg_count), np.uint8),
        sdu_segments=SduSegment.zeros((len(flows), HARQ_PROCESS_COUNT)),
        events=_create_event_lists(occasion_table),
        bookings=np.zeros(link_count * HARQ_PROCESS_COUNT, np.int64),
        channels=channels,
        array=build_array_state(
            scenario, gnb, geometry, budget, avg_interference, min(symbol_row_count, SYMBOLS_PER_SLOT)
        ),
        error_model=get_error_model(get_implementation_loss_db(scenario)),
        coupling=coupling,
        interference=np.zeros_like(avg_interference[0]),
        symbol_interference=np.zeros((symbol_row_count, *avg_interference.shape[1:]), np.float32),
        avg_interference=avg_interference,
        sinr_per_rbg=np.zeros(rbg_count, np.float32),
        counters=create_flow_counters(len(flows)),
        wait_counts=np.zeros((len(flows), WAIT_REASON_COUNT), np.int64),
        step_log=StepLogEntry.zeros(0),
        grant_log=GrantLogEntry.zeros(0),
        logged_grants=Grant.zeros(0),
    )
    return InitialState(sim=sim, gnb=gnb, traffic=traffic, geometry=geometry)


def create_flow_counters(flow_count: int) -> RecordArray[FlowCounters]:
    """Create the counters with which a run, and its measurement after the warm-up, start.

    :param flow_count: The number of flows.
    """
    return FlowCounters.zeros(flow_count, throughput_ratio_min=math.inf, latency_ratio_min=math.inf)


def _count_carrier_units(scenario: Scenario, gnb: GnbState) -> float:
    if scenario.window_ms:
        return scenario.frequency_unit_count
    return gnb.tdd_slots["capacity_prbs"].max() * 2 ** scenario.allowed_numerologies[0]


def _compute_rbgs_per_subband(gnb: GnbState) -> int:
    if gnb.config["is_wideband_cqi"][0]:
        return len(gnb.rbg_sizes)
    prb_count = int(gnb.config["prb_count"][0])
    subband_prbs = get_subband_size(prb_count)
    if subband_prbs >= prb_count:
        return len(gnb.rbg_sizes)
    return max(subband_prbs // int(gnb.rbg_sizes[0]), 1)


def _find_first_link_indices(gnb: GnbState) -> np.ndarray:
    """Find where each pair of direction and cell starts in `gnb.links`, which is sorted by those two."""
    cell_count = int(gnb.config["cell_count"][0])
    link_keys = gnb.links["direction"] * cell_count + gnb.links["cell_index"]
    return link_keys.searchsorted(np.arange(len(DIRECTIONS))[:, None] * cell_count + np.arange(cell_count + 1))


def _create_ue_links(scenario: Scenario, gnb: GnbState, seeds: RunSeeds, warmup_slots: int) -> RecordArray[UeLink]:
    """Stagger the UEs' CSI reports and SR opportunities. Every UE has a report due in slot 0."""
    phase_slots = warmup_slots + seeds.stagger_indices[gnb.links["ue_index"]]
    decode_seeds = [seeds.derive_ue_seed("decoding", *key) for key in gnb.links[["ue_index", "direction"]].tolist()]
    return UeLink.zeros(
        len(gnb.links),
        decode_seed=[seed.generate_state(1, np.uint64).view(np.int64)[0] for seed in decode_seeds],
        next_csi_report_slot=-(-phase_slots % scenario.cqi_period_slots),  # in (-period, 0], congruent to the phase
        next_sr_slot=phase_slots % scenario.sr_period_slots,
    )


def _create_event_lists(occasion_table: OccasionTable) -> RecordArray[EventList]:
    """Create a timing wheel that reaches further ahead than any event is scheduled."""
    times = occasion_table.times
    max_ticks = max(
        occasion_table.entries["lead_ticks"].max(initial=0),
        times["feedback_ticks"].max(),
        times["repetition_ticks"].max(),
    )
    return EventList.zeros(2 << int(max_ticks).bit_length(), first_process_index=INVALID_INDEX)


def _create_avg_interference(scenario: Scenario, gnb: GnbState) -> np.ndarray:
    """Create a ring buffer that reaches back to the measurement of a CSI report. A single cell needs no history."""
    cell_count = int(gnb.config["cell_count"][0])
    ring_length = scenario.cqi_delay_slots + 2 if cell_count > 1 else 1
    avg_interference = np.zeros((ring_length, len(DIRECTIONS), cell_count, len(gnb.rbg_sizes)), np.float32)
    avg_interference[:, DL] = gnb.network.dl_power  # the first reports assume that the other cells are fully loaded
    return avg_interference
