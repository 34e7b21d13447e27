"""The constraints between the keys of a scenario. Each error message starts with the key at fault, where one is."""

from typing import TYPE_CHECKING

import numpy as np

from sb3_nr import nr
from sb3_nr.link.layouts.spec import Layout
from sb3_nr.link.specs import Channel
from sb3_nr.nr import tdd
from sb3_nr.nr.carrier import CYCLIC_PREFIX_NS, SYMBOLS_PER_SLOT
from sb3_nr.scenario.dtx import validate_dtx
from sb3_nr.scenario.frequency import validate_carrier_frequency
from sb3_nr.scenario.ues import MAX_FLOWS, UEGroup

if TYPE_CHECKING:
    from sb3_nr.scenario.schema import Scenario

MAX_UES = 1024  # of a scenario that is scheduled slot by slot
MAX_LISTED_NAMES = 20  # in an error message

_WINDOW_ONLY_KEYS = ("numerologies", "numerology_switching")
_SLOT_ONLY_KEYS = (
    "numerology",
    "tdd",
    "special_slot",
    "layout",
    "gnb_array",
    "frequency_reuse",
    "quotas",
    "rbg_configuration",
    "cqi_report",
    "max_ues_per_slot",
    "sr_period_slots",
    "k2_slots",
    "resource_allocation",
    "coreset_symbols",
    "pdcch_period_symbols",
    "grant_symbols",
    "preemption",
    "processing_capability",
)
_PDCCH_PERIODS_SYMBOLS = (1, 2, 4, 7, SYMBOLS_PER_SLOT)
_CONTROL_SIGNALING = {"down": "grants", "up": "feedback"}  # what each direction carries, even without data
# A slot has at most four DMRS occasions (TS 38.211 Table 7.4.1.1.2-3). By the sampling theorem, they can track a
# channel whose Doppler shift is at most half their rate.
_MAX_DOPPLER_CYCLES_PER_SLOT = 2
# The error model has no inter-symbol interference. At this RMS delay spread, 61% of the power arrives after the prefix.
_MAX_DELAY_SPREAD_CYCLIC_PREFIXES = 2


def validate_scenario(scenario: Scenario) -> None:
    """Raise `ValueError` if keys contradict each other or exceed a limit.

    :param scenario: A scenario whose individual keys are valid.
    """
    flow_count = sum(scenario.count_ues(group) * group.flows_per_ue for group in scenario.ues)
    if flow_count > MAX_FLOWS:
        raise ValueError(f"ues: {flow_count:,} flows (count x slices) are more than the limit of {MAX_FLOWS:,}")
    if scenario.window_ms is None:
        _validate_slot_keys(scenario)
    else:
        _validate_window_keys(scenario)
    if scenario.dtx:
        validate_dtx(scenario, scenario.dtx)
    for group_index, group in enumerate(scenario.ues):
        try:
            _validate_group_channel(scenario, group)
            _validate_group_antennas(scenario, group)
            if scenario.window_ms is None:
                _validate_slot_group(scenario, group)
            else:
                _validate_window_group(scenario, group)
            _validate_fading(scenario, group)
        except ValueError as error:
            raise ValueError(f"ues[{group_index}].{error}") from None


def _validate_window_keys(scenario: Scenario) -> None:
    if scenario.kind == "cell":
        raise ValueError("window_ms: does not apply to `kind: cell`, which is scheduled slot by slot")
    scenario.require_defaults(
        _SLOT_ONLY_KEYS, "does not apply together with window_ms: it is for slot-by-slot scheduling"
    )
    _ = scenario.frequency_unit_count  # raises unless the standard lists the carrier with one of the numerologies
    if scenario.column_count == 0:
        min_slot_ms = nr.get_slot_duration_ms(scenario.allowed_numerologies[-1])
        raise ValueError(f"window_ms: must be at least the shortest slot, {min_slot_ms}, not {scenario.window_ms}")


def _validate_slot_keys(scenario: Scenario) -> None:
    if scenario.kind == "slicing":
        raise ValueError("window_ms: is required for `kind: slicing`")
    if scenario.numerology is None:
        raise ValueError("give numerology to schedule slot by slot, or window_ms to plan window by window")
    scenario.require_defaults(_WINDOW_ONLY_KEYS, "needs window_ms: slot by slot, give each UE its `numerology`")
    validate_carrier_frequency(scenario)
    prb_count = scenario.get_prb_count(scenario.numerology)
    ue_count = sum(scenario.count_ues(group) for group in scenario.ues)
    if ue_count > MAX_UES:
        raise ValueError(f"ues: a total count of {ue_count:,} UEs is more than the limit of {MAX_UES:,}")
    if scenario.layout is None:
        scenario.require_defaults(("gnb_array",), "needs a layout, from whose geometry the paths follow")
    _validate_frequency_reuse(scenario, prb_count)
    _validate_grant_keys(scenario)
    _validate_tdd(scenario)
    _validate_quotas(scenario, prb_count)


def _validate_frequency_reuse(scenario: Scenario, prb_count: int) -> None:
    reuse = scenario.frequency_reuse
    if reuse is None:
        return
    if scenario.cell_count == 1:
        raise ValueError("frequency_reuse: needs a layout of at least 2 cells")
    rbg_sizes = nr.compute_rbg_sizes(prb_count, scenario.rbg_configuration)
    if reuse.factor * max(rbg_sizes) > prb_count:
        raise ValueError(
            f"frequency_reuse.factor: a band needs a whole RBG, so {prb_count} PRBs in RBGs of {max(rbg_sizes)} allow "
            f"at most {prb_count // max(rbg_sizes)} bands, not {reuse.factor}"
        )


def _validate_grant_keys(scenario: Scenario) -> None:
    period_symbols = scenario.pdcch_period_symbols
    if period_symbols not in _PDCCH_PERIODS_SYMBOLS:
        raise ValueError(f"pdcch_period_symbols: must be one of {list(_PDCCH_PERIODS_SYMBOLS)}, not {period_symbols}")
    if (scenario.coreset_symbols or 1) > period_symbols:
        raise ValueError(
            f"coreset_symbols: must be at most pdcch_period_symbols={period_symbols}, not {scenario.coreset_symbols}"
        )
    if period_symbols == SYMBOLS_PER_SLOT:
        scenario.require_defaults(("preemption",), "needs mini-slots: set pdcch_period_symbols to 1, 2, 4 or 7")
    if scenario.processing_capability == 2 and scenario.resolved_frequency_range == 2:
        raise ValueError("processing_capability: frequency range 2 has only capability 1 (TS 38.214 5.3)")
    if scenario.grant_settings.processing_capability:
        scenario.require_defaults(
            ("harq_delay_slots", "k2_slots"),
            "does not apply with mini-slots or a processing_capability, whose N1 and N2 set the timing",
        )


def _validate_slot_group(scenario: Scenario, group: UEGroup) -> None:
    group.require_defaults(("numerologies",), "needs window_ms; slot by slot, give one `numerology`")
    numerology = scenario.get_bwp_numerology(group)
    if scenario.layout and numerology != scenario.numerology:
        raise ValueError(f"numerology: in a layout all UEs have the carrier's, {scenario.numerology}, not {numerology}")
    scenario.get_prb_count(numerology)  # raises unless the standard lists the carrier with this numerology


def _validate_tdd(scenario: Scenario) -> None:
    pattern = scenario.tdd
    if pattern is not None and (not pattern or set(pattern) - set("DSU")):
        raise ValueError(f"tdd: must be made of the letters D, S and U, such as DDDSU, not {pattern!r}")
    if pattern is None or "S" not in pattern:
        scenario.require_defaults(("special_slot",), "needs a `tdd` pattern with an S")
    if sum(scenario.special_slot) != SYMBOLS_PER_SLOT:
        raise ValueError(
            f"special_slot: its downlink, guard and uplink symbols must add up to {SYMBOLS_PER_SLOT}, "
            f"not {sum(scenario.special_slot)}"
        )
    dl_symbol_count, guard_symbol_count, ul_symbol_count = scenario.special_slot
    if dl_symbol_count and ul_symbol_count and not guard_symbol_count:
        raise ValueError(
            f"special_slot: {scenario.special_slot} needs a guard symbol, in which a UE switches from receiving to "
            "transmitting (TS 38.211 4.3.2)"
        )
    data_directions = {flow.sla.direction for flow in scenario.flows}
    max_symbol_counts = np.max(tdd.get_slot_symbol_counts(pattern, scenario.special_slot), axis=0)
    full_slot_re_counts = scenario.grant_settings.re_per_prb
    for direction, symbol_count, re_per_prb in zip(tdd.DIRECTIONS, max_symbol_counts, full_slot_re_counts, strict=True):
        if symbol_count == 0:
            raise ValueError(
                f"tdd: {pattern} has no {direction}link symbols, which the {_CONTROL_SIGNALING[direction]} would need"
            )
        if direction in data_directions and tdd.compute_data_re_per_prb(re_per_prb, symbol_count) == 0:
            raise ValueError(
                f"tdd: no slot of {pattern} has resource elements for the data of a slice with `direction: {direction}`"
            )


def _validate_quotas(scenario: Scenario, prb_count: int) -> None:
    for name in scenario.quotas:
        if name not in scenario.slice_names:
            slice_names = ", ".join(scenario.slice_names[:MAX_LISTED_NAMES])
            raise ValueError(f"quotas.{name}: no slice has this name; there are {slice_names}")
    # The comparisons with 100% allow for floating-point error.
    for name, quota in scenario.quotas.items():
        if 0 < quota.max * prb_count < 100 - 1e-7:
            raise ValueError(
                f"quotas.{name}.max: is in per cent, and {quota.max:g}% of {prb_count} PRBs is less than one PRB"
            )
    for direction in tdd.DIRECTIONS:
        names_in_direction = {flow.slice_name for flow in scenario.flows if flow.sla.direction == direction}
        total_percent = sum(quota.guaranteed for name, quota in scenario.quotas.items() if name in names_in_direction)
        if total_percent > 100 + 1e-9:
            raise ValueError(
                f"quotas: the min and dedicated ratios of the {direction}link add up to {total_percent:g}%, "
                "which is more than 100%"
            )


def _validate_group_channel(scenario: Scenario, group: UEGroup) -> None:
    """Check that exactly one of the layout and the UE group determines the channel level."""
    if scenario.layout:
        group.require_defaults(("mcs", "cqi"), "does not apply in a layout, whose geometry sets the SNR")
        if group.channel and (group.channel.has_level or group.channel.uplink_snr_db is not None):
            raise ValueError("channel: in a layout the geometry sets the SNR, so give no snr_db, cqi or trace")
        _validate_positions(scenario.layout, group)
        return
    group.require_defaults(("positions_m",), "needs a layout")
    has_level = group.channel.has_level if group.channel else group.fixed_mcs is not None
    if not has_level:
        raise ValueError("channel: needs exactly one of snr_db, cqi and trace; without a channel, give mcs or cqi")


def _validate_group_antennas(scenario: Scenario, group: UEGroup) -> None:
    array = scenario.gnb_array
    if array is None:
        if group.layers == "auto":
            raise ValueError("layers: `auto` needs a gnb_array; without one, give a number from 1 to 4")
        return
    if group.min_layers > array.port_count:
        raise ValueError(f"layers: must be at most the {array.port_count} ports of gnb_array, not {group.layers}")
    if group.channel and group.channel.delay_spread_ns != Channel.model_fields["delay_spread_ns"].default:
        raise ValueError("channel.delay_spread_ns: does not apply with gnb_array, since the layout's model sets it")


def _validate_positions(layout: Layout, group: UEGroup) -> None:
    if layout.coupling_loss is not None:
        group.require_defaults(("positions_m",), "does not apply with coupling_loss, from whose rows UEs are drawn")
    positions_m = group.positions_m or []
    if len(positions_m) > group.count:
        raise ValueError(f"positions_m: lists {len(positions_m)} positions, more than its count of {group.count}")
    layout.require_in_hall("positions_m", positions_m)
    for _, _, *height_m in positions_m:
        if height_m and height_m[0] < 0:
            raise ValueError(f"positions_m: a height must be at least 0, not {height_m[0]:g}")


def _validate_fading(scenario: Scenario, group: UEGroup) -> None:
    """Check that a receiver can follow the fading on at least one of the UE group's numerologies."""
    channel = group.channel
    if channel is None or not channel.has_fading:
        return
    numerologies = scenario.get_numerologies(group) if scenario.window_ms else (scenario.get_bwp_numerology(group),)
    doppler_hz = channel.compute_max_doppler_hz(scenario.carrier_ghz)
    max_doppler_hz = 1000 * _MAX_DOPPLER_CYCLES_PER_SLOT / nr.get_slot_duration_ms(numerologies[-1])
    if doppler_hz > max_doppler_hz:
        key = "doppler_hz" if channel.speed_kmh is None else "speed_kmh"
        raise ValueError(
            f"channel.{key}: the reference signals of numerology {numerologies[-1]} can track a Doppler shift of at "
            f"most {max_doppler_hz:,.0f} Hz, not {doppler_hz:,.0f} Hz"
        )
    max_spread_ns = int(_MAX_DELAY_SPREAD_CYCLIC_PREFIXES * CYCLIC_PREFIX_NS / 2 ** numerologies[0])
    if channel.delay_spread_ns > max_spread_ns:
        raise ValueError(
            f"channel.delay_spread_ns: must be at most {max_spread_ns:,}, {_MAX_DELAY_SPREAD_CYCLIC_PREFIXES} cyclic "
            f"prefixes of numerology {numerologies[0]}, not {channel.delay_spread_ns:,g}"
        )


def _validate_window_group(scenario: Scenario, group: UEGroup) -> None:
    if not scenario.get_numerologies(group):
        raise ValueError(
            f"numerologies: must include one of the cell's, {list(scenario.allowed_numerologies)}, "
            f"not only {group.numerologies}"
        )
    group.require_defaults(("traffic",), "does not apply together with window_ms: give slices")
    group.require_defaults(("numerology",), "does not apply together with window_ms: give `numerologies`")
    for slice_index, sla in enumerate(group.slices):
        if sla.configured_grant or sla.repetitions > 1:
            raise ValueError(
                f"slices[{slice_index}]: configured_grant and repetitions do not apply together with window_ms"
            )
        if sla.direction == "up":
            raise ValueError(f"slices[{slice_index}].direction: the uplink cannot be planned with window_ms")
        for key in ("rate_mbps", "latency_ms"):
            if getattr(sla, key) is None:
                raise ValueError(f"slices[{slice_index}].{key}: is required together with window_ms")
