"""The changes to a scenario that address each cause of a missed SLA. Each is offered only where it can be made."""

from collections.abc import Callable, Iterator

from sb3_nr import nr
from sb3_nr.link.specs import MAX_ANTENNAS
from sb3_nr.nr.carrier import CARRIERS, SYMBOLS_PER_SLOT
from sb3_nr.nr.mcs import MAX_CQI
from sb3_nr.nr.pdcch import MAX_CORESET_SYMBOLS
from sb3_nr.nr.tbs import MAX_LAYERS
from sb3_nr.scenario import Scenario
from sb3_nr.scenario.ues import MAX_REPETITIONS, Flow

_MAX_SUGGESTION_COUNT = 4  # each function below yields the most effective first
_MIN_MULTIPLEXING_SNR_DB = 15  # on a weaker channel, a further layer may cost more in diversity than it adds
# `snr_db` is the mean over the combined antennas, so more of them only remove fades. Below this, CQI 1 needs the peaks.
_MIN_DIVERSITY_SNR_DB = -5
_MIN_TDD_PERIOD_SLOTS = 2  # one slot for each direction


def describe_remedy(cause: str, scenario: Scenario, flow: Flow, uses_target_bler: bool) -> str:
    """Return the changes that may help, as the object of a sentence that starts with "Try".

    :param cause: A key of `sb3_nr.cell.metrics.causes.CAUSES`.
    :param scenario: The scenario.
    :param flow: The flow that misses its SLA.
    :param uses_target_bler: Whether the OLLA sets the flow's MCS, rather than the scheduler.
    """
    suggestions = list(_SUGGESTERS[cause](scenario, flow))
    if cause == "errors" and uses_target_bler:
        suggestions.insert(0, "a lower target_bler")
    elif cause == "errors":  # the OLLA would turn a better channel into a higher MCS at the same BLER
        suggestions.extend(_suggest_diversity(scenario, flow))
    *first_suggestions, last_suggestion = suggestions[:_MAX_SUGGESTION_COUNT] or ["less traffic"]
    if not first_suggestions:
        return last_suggestion
    return f"{', '.join(first_suggestions)}, or {last_suggestion}"


def _suggest_for_prbs(scenario: Scenario, flow: Flow) -> Iterator[str]:
    yield from _suggest_bandwidth(scenario)
    other_slot_type = "U" if flow.sla.direction == "down" else "D"
    if scenario.tdd and scenario.tdd.count(other_slot_type) + scenario.tdd.count("S") > 1:
        yield "more slots of its direction in tdd"
    yield from _suggest_channel_level(flow)
    yield from _suggest_layers(scenario, flow)
    if scenario.layout and scenario.layout.model and flow.group.count_per_cell is None:
        yield "more sites"


def _suggest_for_ue_limit(scenario: Scenario, flow: Flow) -> Iterator[str]:
    yield "a higher max_ues_per_slot"
    yield from _suggest_configured_grant(scenario, flow)


def _suggest_for_pdcch(scenario: Scenario, flow: Flow) -> Iterator[str]:
    if scenario.grant_settings.coreset_symbols < min(MAX_CORESET_SYMBOLS, scenario.pdcch_period_symbols):
        yield "more coreset_symbols"
    yield from _suggest_configured_grant(scenario, flow)
    yield from _suggest_bandwidth(scenario)


def _suggest_for_quota(scenario: Scenario, flow: Flow) -> Iterator[str]:
    if flow.slice_name in scenario.quotas and scenario.quotas[flow.slice_name].max < 100:
        yield "a higher max for it in quotas"
    if any(quota.guaranteed for name, quota in scenario.quotas.items() if name != flow.slice_name):
        yield "a lower min or dedicated for the other slices in quotas"


def _suggest_for_errors(scenario: Scenario, flow: Flow) -> Iterator[str]:
    if scenario.max_retransmissions == 0:
        yield "max_retransmissions above 0"
    elif flow.sla.latency_ms:
        yield "a latency_ms with time for one more retransmission"
    yield from _suggest_repetitions(scenario, flow)
    yield from _suggest_shorter_tdd(scenario)


def _suggest_for_harq_processes(scenario: Scenario, flow: Flow) -> Iterator[str]:
    if not scenario.grant_settings.processing_capability:
        if scenario.harq_delay_slots > 1:
            yield "a lower harq_delay_slots"
        yield from _suggest_lower_k2(scenario, flow)
    yield from _suggest_faster_processing(scenario)
    yield from _suggest_shorter_tdd(scenario)


def _suggest_for_coverage(scenario: Scenario, flow: Flow) -> Iterator[str]:
    yield from _suggest_channel_level(flow)
    layout = scenario.layout
    if layout and flow.sla.direction == "down":
        yield "a higher power_dbm"
    if layout and layout.model and not flow.group.positions_m:
        if layout.site_positions_m is None:
            yield "a shorter site_distance_m"
        yield "a lower carrier_ghz"
    yield from _suggest_diversity(scenario, flow)
    if flow.group.channel and flow.group.channel.trace:
        yield "a trace with a stronger channel"


def _suggest_for_interference(scenario: Scenario, flow: Flow) -> Iterator[str]:
    yield from _suggest_diversity(scenario, flow)
    yield from _suggest_bandwidth(scenario)
    yield "less traffic in the other cells"


def _suggest_for_sleep(scenario: Scenario, flow: Flow) -> Iterator[str]:
    if scenario.dtx:
        yield "a longer dtx.on_ms"
        yield "a shorter dtx.period_ms"
    else:
        yield "a policy that wakes the cell earlier"


def _suggest_for_timing(scenario: Scenario, flow: Flow) -> Iterator[str]:
    if scenario.window_ms:
        yield "a shorter window_ms"
        return
    if flow.sla.direction == "up" and not flow.sla.configured_grant:
        yield from _suggest_configured_grant(scenario, flow)
        if scenario.sr_period_slots > 1:
            yield "a shorter sr_period_slots"
    yield from _suggest_shorter_tdd(scenario)
    carrier_numerologies = nr.get_carrier_numerologies(scenario.bandwidth_mhz, scenario.frequency_range)
    if scenario.get_bwp_numerology(flow.group) < max(carrier_numerologies):
        yield "a higher numerology"
    if scenario.pdcch_period_symbols == SYMBOLS_PER_SLOT:
        yield "mini-slots with pdcch_period_symbols"
    else:
        if flow.sla.direction == "down" and not scenario.preemption:
            yield "preemption"
        if scenario.pdcch_period_symbols > 1:
            yield "a shorter pdcch_period_symbols"
    yield from _suggest_faster_processing(scenario)
    yield "a longer latency_ms"


def _suggest_bandwidth(scenario: Scenario) -> Iterator[str]:
    frequency_range = scenario.resolved_frequency_range
    for bandwidth_mhz, carrier_range in CARRIERS:
        is_wider = carrier_range == frequency_range and bandwidth_mhz > scenario.bandwidth_mhz
        if is_wider and set(scenario.allowed_numerologies) & set(
            nr.get_carrier_numerologies(bandwidth_mhz, carrier_range)
        ):
            yield "more bandwidth_mhz"
            return


def _suggest_channel_level(flow: Flow) -> Iterator[str]:
    """Yield the key that sets the level of the flow's channel, if it has one. In a layout, none does."""
    group = flow.group
    channel = group.channel
    cqi = channel.cqi if channel and channel.cqi is not None else group.cqi
    if channel and channel.uplink_snr_db is not None and flow.sla.direction == "up":
        yield "a higher uplink_snr_db"
    elif channel and channel.snr_db is not None:
        yield "a higher snr_db"
    elif cqi is not None and cqi < MAX_CQI:
        yield "a higher cqi"
    elif group.mcs is not None and group.mcs < len(nr.MCS_TABLES[group.mcs_table]) - 1:
        yield "a higher mcs"


def _suggest_layers(scenario: Scenario, flow: Flow) -> Iterator[str]:
    group = flow.group
    if scenario.gnb_array:
        if group.layers != "auto":
            yield "`layers: auto`"
        return
    snr_db = _get_snr_db(flow)
    is_strong = bool(group.fixed_mcs) or (snr_db is not None and snr_db >= _MIN_MULTIPLEXING_SNR_DB)
    if is_strong and group.min_layers < min(MAX_LAYERS, group.rx_antenna_count):
        yield "more layers"


def _suggest_diversity(scenario: Scenario, flow: Flow) -> Iterator[str]:
    """Yield the changes to the antennas, which have an effect only in a layout or on a fading channel."""
    group = flow.group
    if scenario.layout and scenario.layout.model and not scenario.gnb_array:
        yield "a gnb_array"
    if scenario.layout or (group.channel and group.channel.has_fading):
        snr_db = _get_snr_db(flow)
        if group.rx_antenna_count < MAX_ANTENNAS and (snr_db is None or snr_db >= _MIN_DIVERSITY_SNR_DB):
            yield "more rx_antennas"
        if group.min_layers > 1:
            yield "fewer layers"


def _get_snr_db(flow: Flow) -> float | None:
    """Return the mean SNR that the scenario sets for the flow's direction, if it sets one."""
    channel = flow.group.channel
    if channel and channel.uplink_snr_db is not None and flow.sla.direction == "up":
        return channel.uplink_snr_db
    return channel.snr_db if channel else None


def _suggest_configured_grant(scenario: Scenario, flow: Flow) -> Iterator[str]:
    if not flow.sla.configured_grant and scenario.get_traffic(flow.sla).pattern == "periodic":
        yield "a configured_grant"


def _suggest_repetitions(scenario: Scenario, flow: Flow) -> Iterator[str]:
    if not scenario.window_ms and flow.sla.repetitions < MAX_REPETITIONS:
        yield "more repetitions"


def _suggest_shorter_tdd(scenario: Scenario) -> Iterator[str]:
    if len(scenario.tdd or "") > _MIN_TDD_PERIOD_SLOTS:
        yield "a shorter tdd pattern"


def _suggest_lower_k2(scenario: Scenario, flow: Flow) -> Iterator[str]:
    if flow.sla.direction == "up" and scenario.k2_slots > 0:
        yield "a lower k2_slots"


def _suggest_faster_processing(scenario: Scenario) -> Iterator[str]:
    if scenario.grant_settings.processing_capability == 1 and scenario.resolved_frequency_range == 1:
        yield "a processing_capability of 2"


_SUGGESTERS: dict[str, Callable[[Scenario, Flow], Iterator[str]]] = {
    "prbs": _suggest_for_prbs,
    "ue_limit": _suggest_for_ue_limit,
    "pdcch": _suggest_for_pdcch,
    "quota": _suggest_for_quota,
    "errors": _suggest_for_errors,
    "harq_processes": _suggest_for_harq_processes,
    "coverage": _suggest_for_coverage,
    "interference": _suggest_for_interference,
    "scheduler": lambda scenario, flow: iter(["another scheduler"]),
    "buffer": lambda scenario, flow: iter(["a larger buffer_bytes"]),
    "sleep": _suggest_for_sleep,
    "timing": _suggest_for_timing,
}
