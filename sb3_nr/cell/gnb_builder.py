"""Builds the initial `GnbState` of a scenario."""

import math
from itertools import groupby

import numpy as np

from sb3_nr import nr
from sb3_nr._jit.records import RecordArray, RecordMatrix
from sb3_nr._utils.errors import InputError
from sb3_nr.link.error_model import DEFAULT_IMPLEMENTATION_LOSS_DB
from sb3_nr.link.traffic import create_traffic_source
from sb3_nr.mac.gnb_state import (
    HARQ_PROCESS_COUNT,
    INVALID_INDEX,
    MAX_LISTED_PACKETS,
    CellConfig,
    FlowState,
    GnbState,
    LinkState,
    QueuedPacket,
    QuotaLimits,
    SchedulingOccasion,
)
from sb3_nr.mac.grant import BUNDLE_PRBS, BandwidthPart
from sb3_nr.mac.link_adaptation import build_link_tables, compute_initial_olla_offset_db
from sb3_nr.mac.network_state import create_network_state
from sb3_nr.mac.occasion_table import OccasionTable, get_preparation_symbols
from sb3_nr.mac.tdd import build_tdd_slots
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.nr.pdcch import AGGREGATION_LEVELS, count_cces
from sb3_nr.nr.tdd import DIRECTIONS, DL, UL
from sb3_nr.scenario import Scenario
from sb3_nr.scenario.ues import NO_MCS, Flow

_WINDOW_BAND_COUNT = 16  # a run by windows has no RBGs, and evaluates the channel in this many frequency bands
# The hop offset is this fraction of the carrier: far enough for independent fading, and near enough that hopping grants
# at one edge leave a long run free.
_HOP_OFFSET_FRACTION = 0.25
_LOW_LATENCY_TX_COUNT = 3  # a flow that has time for fewer transmissions of whole slots is a low-latency flow
_MAX_OFFERED_RATIO = 1.1  # a flow that offers more than this multiple of its guaranteed rate exceeds its contract
_ROUNDING = 1e-9  # keeps a value that is exactly at a limit from falling on its wrong side


def build_gnb_state(scenario: Scenario, occasion_table: OccasionTable, serving_cells: np.ndarray) -> GnbState:
    """Build the gNB's state before the first CSI report. No UE is power-limited in it.

    :param scenario: The scenario.
    :param occasion_table: Its occasion table.
    :param serving_cells: The index of each UE's cell.
    """

    def get_link_key(scenario_index: int) -> tuple[int, int, int]:
        flow = scenario.flows[scenario_index]
        return DIRECTIONS.index(flow.sla.direction), int(serving_cells[flow.ue]), flow.ue

    def get_flow_key(scenario_index: int) -> tuple[tuple[int, int, int], int]:
        return get_link_key(scenario_index), scenario.flows[scenario_index].sla.priority

    _require_occasions(scenario, occasion_table)
    scenario_indices = sorted(range(len(scenario.flows)), key=get_flow_key)
    flow_count_by_link = {key: len(list(indices)) for key, indices in groupby(scenario_indices, get_link_key)}
    profiles = tuple(
        sorted({(group.mcs_table, layers) for group in scenario.ues for layers in scenario.get_ranks(group, DL)})
    )
    flows = _build_flows(scenario, occasion_table, scenario_indices)
    links = _build_links(flow_count_by_link)
    for link_index, link in enumerate(links):
        link_flows = flows[link["first_flow_index"] : link["end_flow_index"]]
        link_flows["link_index"] = link_index
        link["has_mixed_quotas"] = bool(scenario.window_ms) or len(set(link_flows["quota_index"].tolist())) > 1
        _configure_link_adaptation(scenario, profiles, link, link_flows)

    prb_count = scenario.frequency_unit_count >> scenario.allowed_numerologies[0]
    rbg_sizes = _compute_rbg_sizes(scenario, prb_count)
    carrier_numerology = scenario.allowed_numerologies[0]
    numerologies = {numerology for numerology, _ in occasion_table.recurrences}
    bwps = _build_bwps(scenario, numerologies | {carrier_numerology}, prb_count, rbg_sizes)
    max_units = max(bwps["prb_count"][numerology] << numerology for numerology in numerologies)
    tdd_slots = build_tdd_slots(scenario, occasion_table, max_units / 2**carrier_numerology)
    ul_entries = occasion_table.entries[occasion_table.entries["direction"] == UL]
    config = CellConfig.zeros(
        1,
        cell_count=scenario.cell_count,
        prb_count=prb_count,
        cce_count=bwps["cce_count"][carrier_numerology],
        coreset_symbols=scenario.grant_settings.coreset_symbols,
        guard_prbs=scenario.grant_settings.guard_prbs,
        has_array=scenario.gnb_array is not None,
        has_preemption=scenario.preemption,
        has_mixed_numerologies=len(numerologies) > 1,
        ticks_per_ms=occasion_table.ticks_per_ms,
        ticks_per_slot=occasion_table.ticks_per_ms >> carrier_numerology,
        sr_tdra_index=occasion_table.times["tdra_index"][ul_entries["end_time_index"] - 1].max(initial=0),
        max_ues_per_slot=scenario.max_ues_per_slot,
        max_retransmissions=scenario.max_retransmissions,
        cqi_period_slots=scenario.cqi_period_slots,
        is_wideband_cqi=scenario.cqi_report == "wideband" or scenario.window_ms is not None,
        discard_late=scenario.discard_late,
        slot_ms=scenario.slot_ms,
        olla_step_db=scenario.outer_loop_step_db,
    )
    return GnbState(
        config=config,
        occasion=SchedulingOccasion.zeros(1),
        tdd_slots=tdd_slots,
        times=occasion_table.times,
        bwps=bwps,
        rbg_sizes=rbg_sizes,
        tables=build_link_tables(profiles, occasion_table.re_per_prb_by_tdra, get_implementation_loss_db(scenario)),
        network=create_network_state(scenario.cell_count, len(links), rbg_sizes),
        links=links,
        cqi=np.zeros((len(links), 2, len(rbg_sizes)), np.uint8),
        flows=flows,
        packets=QueuedPacket.zeros((len(flows), MAX_LISTED_PACKETS)),
        quotas=_build_quotas(scenario, prb_count),
        active_flows=np.zeros(len(flows), np.int64),
        retx_links=np.zeros(len(links), np.int64),
    )


def get_implementation_loss_db(scenario: Scenario) -> float:
    """Return the receiver's implementation loss that a scenario sets, or else the default.

    :param scenario: The scenario.
    """
    if scenario.implementation_loss_db is None:
        return DEFAULT_IMPLEMENTATION_LOSS_DB
    return scenario.implementation_loss_db


def get_processing_ms(scenario: Scenario, numerology: int) -> float:
    """Return the time that a sender needs to prepare a packet, or 0.

    :param scenario: The scenario.
    :param numerology: The numerology of the link.
    """
    capability = scenario.grant_settings.processing_capability
    return get_preparation_symbols(capability, numerology) / (SYMBOLS_PER_SLOT << numerology)


def _require_occasions(scenario: Scenario, occasion_table: OccasionTable) -> None:
    settings = scenario.grant_settings
    for (numerology, direction), recurrences in occasion_table.recurrences.items():
        if not recurrences:
            raise InputError(
                f"no {DIRECTIONS[direction]}link grant of numerology {numerology} can carry data with "
                f"tdd={scenario.tdd}, special_slot={scenario.special_slot}, "
                f"grant_symbols={list(settings.grant_symbols)}, coreset_symbols={settings.coreset_symbols} and "
                f"pdcch_period_symbols={scenario.pdcch_period_symbols}"
            )


def _build_bwps(
    scenario: Scenario, numerologies: set[int], carrier_prbs: int, rbg_sizes: np.ndarray
) -> RecordArray[BandwidthPart]:
    """Create the bandwidth part of each numerology in use. Each spans the carrier."""
    bwps = BandwidthPart.zeros(len(nr.NUMEROLOGIES), rbg_count=len(rbg_sizes))
    carrier_numerology = scenario.allowed_numerologies[0]
    coreset_symbols = scenario.grant_settings.coreset_symbols
    inner_start_units = rbg_sizes[:-1].cumsum(dtype=int) << (0 if scenario.window_ms else carrier_numerology)
    for numerology in numerologies:
        bwp = bwps[numerology]
        is_carrier = numerology == carrier_numerology
        prb_count = carrier_prbs if is_carrier else _count_bwp_prbs(scenario, numerology)
        bwp["prb_count"] = prb_count
        bwp["cce_count"] = count_cces(min(prb_count, carrier_prbs), coreset_symbols)
        bwp["max_aggregation_level"] = max(
            (level for level in AGGREGATION_LEVELS if level <= bwp["cce_count"]), default=0
        )
        bwp["allows_type0"] = is_carrier and scenario.resource_allocation == "dynamic"
        bwp["interleaver_prbs"] = math.ceil(prb_count / BUNDLE_PRBS) // 2 * BUNDLE_PRBS
        bwp["hop_offset_prbs"] = int(_HOP_OFFSET_FRACTION * prb_count)
        rbg_starts = np.concatenate([[0], np.minimum(inner_start_units >> numerology, prb_count), [prb_count]])
        bwp["rbg_starts"][: len(rbg_starts)] = rbg_starts
        bwp["rbg_indices"][:prb_count] = np.repeat(np.arange(len(rbg_sizes)), np.diff(rbg_starts))
    return bwps


def _count_bwp_prbs(scenario: Scenario, numerology: int) -> int:
    """On a window's idealised grid, for which the standard lists no sizes, a numerology may fill the whole carrier."""
    if not scenario.window_ms:
        return scenario.get_prb_count(numerology)
    numerologies = scenario.allowed_numerologies
    prb_counts = nr.get_mixed_carrier_prb_counts(scenario.bandwidth_mhz, numerologies, scenario.frequency_range)
    return prb_counts.get(numerology, scenario.frequency_unit_count >> numerology)


def _is_low_latency(scenario: Scenario, occasion_table: OccasionTable, flow: Flow) -> bool:
    if scenario.window_ms or flow.latency_ms == math.inf:
        return False
    numerology = scenario.get_bwp_numerology(flow.group)
    # It may also have to wait for the end of a slot of the lowest numerology.
    min_numerology = min(other_numerology for other_numerology, _ in occasion_table.recurrences)
    budget_ms = flow.latency_ms - get_processing_ms(scenario, numerology) - (2.0**-min_numerology - 2.0**-numerology)
    longest_recurrence = occasion_table.recurrences[numerology, DIRECTIONS.index(flow.sla.direction)][-1]
    return longest_recurrence.count_transmissions(budget_ms) < _LOW_LATENCY_TX_COUNT


def _build_flows(
    scenario: Scenario, occasion_table: OccasionTable, scenario_indices: list[int]
) -> RecordArray[FlowState]:
    flows = [scenario.flows[scenario_index] for scenario_index in scenario_indices]
    slice_indices = {name: slice_index for slice_index, name in enumerate(scenario.slice_names)}
    quota_indices = {name: quota_index for quota_index, name in enumerate(scenario.quotas, 1)}
    # The UEs of a group share their SLA objects, so the traffic of each SLA is examined once.
    is_over_contract = {id(flow.sla): _is_over_contract(flow) for flow in flows if flow.index_in_group == 0}
    is_low_latency = {
        (id(flow.group), id(flow.sla)): _is_low_latency(scenario, occasion_table, flow)
        for flow in flows
        if flow.index_in_group == 0
    }
    return FlowState.zeros(
        len(flows),
        scenario_index=scenario_indices,
        slice_index=[slice_indices[flow.slice_name] for flow in flows],
        quota_index=[quota_indices.get(flow.slice_name, 0) for flow in flows],
        priority=[flow.sla.priority for flow in flows],
        is_delay_critical=[flow.sla.is_delay_critical for flow in flows],
        is_over_contract=[is_over_contract[id(flow.sla)] for flow in flows],
        is_full_buffer=[bool(flow.sla.traffic and flow.sla.traffic.is_full_buffer) for flow in flows],
        is_low_latency=[is_low_latency[id(flow.group), id(flow.sla)] for flow in flows],
        repetitions=[flow.sla.repetitions for flow in flows],
        latency_ms=[flow.latency_ms for flow in flows],
        reliability=[flow.sla.reliability for flow in flows],
        rate_mbps=[flow.rate_mbps for flow in flows],
        target_bler=[scenario.target_bler if flow.sla.target_bler is None else flow.sla.target_bler for flow in flows],
    )


def _is_over_contract(flow: Flow) -> bool:
    traffic = flow.sla.traffic
    if not flow.rate_mbps or traffic is None:
        return False
    if traffic.is_full_buffer:
        return True
    offered_mbps = create_traffic_source(traffic, 0, np.random.default_rng(0)).mean_mbps
    return offered_mbps > _MAX_OFFERED_RATIO * flow.rate_mbps * (1 + _ROUNDING)


def _build_links(flow_count_by_link: dict[tuple[int, int, int], int]) -> RecordArray[LinkState]:
    """Create a link for each key of direction, cell index and UE index."""
    directions, cell_indices, ue_indices = zip(*flow_count_by_link, strict=True)
    flow_counts = np.array(list(flow_count_by_link.values()))
    downlink_indices = {ue_index: index for index, ue_index in enumerate(ue_indices) if directions[index] == DL}
    return LinkState.zeros(
        len(flow_counts),
        direction=directions,
        cell_index=cell_indices,
        ue_index=ue_indices,
        first_flow_index=flow_counts.cumsum() - flow_counts,
        end_flow_index=flow_counts.cumsum(),
        pdcch_link_index=[downlink_indices.get(ue_index, index) for index, ue_index in enumerate(ue_indices)],
        last_dynamic_slot=-1,
        free_harq_count=HARQ_PROCESS_COUNT,
        full_power_prbs=math.inf,
    )


def _configure_link_adaptation(
    scenario: Scenario, profiles: tuple[tuple[int, int], ...], link: LinkState, link_flows: RecordArray[FlowState]
) -> None:
    """Set a link's MCS table and layers, and give its flows one OLLA for each target BLER."""
    ue_group = scenario.ue_groups[link["ue_index"]]
    link["numerology"] = scenario.get_bwp_numerology(ue_group)
    link["mcs_table"] = ue_group.mcs_table
    link["layers"] = ue_group.min_layers
    link["profile_index"] = profiles.index((ue_group.mcs_table, ue_group.min_layers))
    link["fixed_mcs"] = INVALID_INDEX
    if ue_group.channel is None and ue_group.fixed_mcs not in (None, NO_MCS):
        link["fixed_mcs"] = ue_group.fixed_mcs
        link_flows["target_bler"] = 0.0
    target_blers = link_flows["target_bler"].tolist()
    olla_keys = link_flows[["target_bler", "repetitions"]].tolist()
    link_flows["olla_flow_index"] = [link["first_flow_index"] + olla_keys.index(key) for key in olla_keys]
    link_flows["olla_offset_db"] = [compute_initial_olla_offset_db(ue_group.mcs_table, bler) for bler in target_blers]


def _compute_rbg_sizes(scenario: Scenario, prb_count: int) -> np.ndarray:
    """Return the size of each RBG in PRBs or, in a run by windows, of each band in frequency units."""
    if scenario.window_ms:
        band_edges = np.linspace(0, scenario.frequency_unit_count, _WINDOW_BAND_COUNT + 1).astype(int)
        return np.diff(band_edges).astype(np.uint8)
    return np.array(nr.compute_rbg_sizes(prb_count, scenario.rbg_configuration), np.uint8)


def _build_quotas(scenario: Scenario, prb_count: int) -> RecordMatrix[QuotaLimits]:
    """Convert the percentages to PRBs, rounding down. A quota applies in each direction that its slice uses."""
    all_limits = QuotaLimits.zeros((len(DIRECTIONS), 1 + len(scenario.quotas)), max_prbs=prb_count)
    used_directions = {(flow.slice_name, flow.sla.direction) for flow in scenario.flows}
    for quota_index, (slice_name, quota) in enumerate(scenario.quotas.items(), 1):
        for direction, direction_name in enumerate(DIRECTIONS):
            if (slice_name, direction_name) in used_directions:
                limits = all_limits[direction, quota_index]
                limits["dedicated_prbs"] = math.floor(prb_count * quota.dedicated / 100 + _ROUNDING)
                limits["min_prbs"] = math.floor(prb_count * quota.guaranteed / 100 + _ROUNDING)
                limits["max_prbs"] = math.floor(prb_count * quota.max / 100 + _ROUNDING)
    return all_limits
