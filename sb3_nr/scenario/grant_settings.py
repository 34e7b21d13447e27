"""The keys that shape a scenario's grants, with the defaults that depend on other keys."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sb3_nr import nr
from sb3_nr.nr.carrier import SUBCARRIERS_PER_PRB, SYMBOLS_PER_SLOT
from sb3_nr.nr.pdcch import MAX_CORESET_SYMBOLS, count_cces
from sb3_nr.scenario.ues import Slice

if TYPE_CHECKING:
    from sb3_nr.scenario.schema import Scenario

DEFAULT_UL_RE_PER_PRB = 144  # 14 symbols, less one for control and one for reference signals
_DEFAULT_CCE_COUNT = 16  # the default CORESET holds a DCI of the highest aggregation level
_DEFAULT_MINI_SLOT_SYMBOLS = (2, 4, 7, SYMBOLS_PER_SLOT)
_MAX_UM_LATENCY_MS = 50  # a shorter deadline leaves no time for an RLC retransmission
_LIVE_STREAMING_FIVE_QI = 7


@dataclass(frozen=True)
class GrantSettings:
    """Each field is the scenario's key of that name, or else its default."""

    coreset_symbols: int  # 0 with `window_ms`
    re_per_prb: tuple[int, int]  # of a whole slot, in the downlink and the uplink
    grant_symbols: tuple[int, ...]  # ascending
    processing_capability: int | None
    l2_headers: bool
    guard_prbs: int


def resolve_grant_settings(scenario: Scenario) -> GrantSettings:
    """Apply the defaults of the keys that a scenario leaves out.

    :param scenario: The scenario.
    """
    is_windowed = scenario.window_ms is not None
    has_mini_slots = scenario.pdcch_period_symbols < SYMBOLS_PER_SLOT
    coreset_symbols = 0 if is_windowed else scenario.coreset_symbols or _compute_default_coreset_symbols(scenario)
    default_grant_symbols = _DEFAULT_MINI_SLOT_SYMBOLS if has_mini_slots else (SYMBOLS_PER_SLOT,)
    capability = scenario.processing_capability
    if capability is None and has_mini_slots:
        capability = 2 if scenario.resolved_frequency_range == 1 else 1
    default_guard_prbs = 0 if is_windowed else 1
    return GrantSettings(
        coreset_symbols=coreset_symbols,
        re_per_prb=(
            scenario.re_per_prb or _compute_dl_re_per_prb(coreset_symbols),
            scenario.re_per_prb or DEFAULT_UL_RE_PER_PRB,
        ),
        grant_symbols=tuple(sorted(set(scenario.grant_symbols or default_grant_symbols))),
        processing_capability=capability,
        l2_headers=not is_windowed if scenario.l2_headers is None else scenario.l2_headers,
        guard_prbs=default_guard_prbs if scenario.guard_prbs is None else scenario.guard_prbs,
    )


def get_window_re_per_prb(scenario: Scenario, has_channel: bool) -> int:
    """Return the data resource elements of a PRB with `window_ms`. Only a UE with a `channel` pays for the CORESET.

    :param scenario: A scenario with `window_ms`.
    :param has_channel: Whether the UE has a `channel`.
    """
    coreset_symbols = _compute_default_coreset_symbols(scenario) if has_channel else 0
    return scenario.re_per_prb or _compute_dl_re_per_prb(coreset_symbols)


def is_acknowledged_mode(scenario: Scenario, sla: Slice) -> bool:
    """Return whether a slice's RLC entity retransmits what HARQ gives up (TS 38.322 4.2.1.3).

    :param scenario: The scenario.
    :param sla: A slice of one of its flows.
    """
    if sla.rlc is not None:
        return sla.rlc == "am"
    has_short_deadline = sla.latency_ms is not None and sla.latency_ms < _MAX_UM_LATENCY_MS
    is_real_time = (sla.qos is not None and sla.qos.is_gbr) or sla.five_qi == _LIVE_STREAMING_FIVE_QI
    return not (has_short_deadline or is_real_time or scenario.max_retransmissions == 0)


def get_default_re_per_prb(prb_count: int) -> tuple[int, int]:
    """Return `GrantSettings.re_per_prb` of a carrier whose scenario sets none of the keys of grants.

    :param prb_count: The size of the carrier.
    """
    return _compute_dl_re_per_prb(_select_coreset_symbols(prb_count, MAX_CORESET_SYMBOLS)), DEFAULT_UL_RE_PER_PRB


def _compute_dl_re_per_prb(coreset_symbols: int) -> int:
    return nr.MAX_RE_PER_PRB - SUBCARRIERS_PER_PRB * coreset_symbols


def _compute_default_coreset_symbols(scenario: Scenario) -> int:
    prb_count = scenario.frequency_unit_count >> scenario.allowed_numerologies[0]
    return _select_coreset_symbols(prb_count, min(MAX_CORESET_SYMBOLS, scenario.pdcch_period_symbols))


def _select_coreset_symbols(prb_count: int, max_symbols: int) -> int:
    for coreset_symbols in range(1, max_symbols):
        if count_cces(prb_count, coreset_symbols) >= _DEFAULT_CCE_COUNT:
            return coreset_symbols
    return max_symbols
