"""Generators of random slot-by-slot cells whose slices have SLAs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_nr import nr
from sb3_nr.nr import tdd
from sb3_nr.nr.layer2 import MTU_BITS, UM_HEADERS
from sb3_nr.scenario.cell_generator import estimate_spectral_efficiency
from sb3_nr.scenario.grant_settings import DEFAULT_UL_RE_PER_PRB, get_default_re_per_prb
from sb3_nr.scenario.sampling import Split, get_split_index, sample_choice, sample_keys
from sb3_nr.scenario.schema import DEFAULT_SPECIAL_SLOT, Scenario

_Keys = dict[str, Any]  # the keys of a scenario or of one of its entries, before validation

# The last word of each generator's seed. `cell_generator` uses 1, and `training_generator` 4.
_QOS_STREAM = 2
_SHIFTING_STREAM = 3
_LAYOUT_STREAM = 5

# A choice that is listed several times is proportionally more likely.
_CARRIERS = ((10, 0), (20, 1), (20, 1), (40, 1), (40, 1), (100, 1), (40, 2))  # (bandwidth in MHz, numerology)
_TDD_PATTERNS = (None, None, "DDDSU", "DDDSU", "DDSUU", "DDDDDDDSUU")
_SPEEDS_KMH = (3, 3, 3, 10, 30, 60)
_SERVICES = ("control", "video", "interactive")
_CELL_KEYS: dict[str, tuple[Any, ...]] = {
    "cqi_period_slots": (5, 10, 10, 10, 20),
    "cqi_report": ("group", "group", "group", "wideband"),
    "discard_late": (False, True),
}
_UPLINK_PROBABILITY = 0.3  # for each slice
_MULTI_SLICE_PROBABILITY = 0.25  # that every UE has every slice; otherwise each UE has one
_BEST_EFFORT_PROBABILITY = 0.5
_BEST_EFFORT_UE_COUNT = 2
_BEST_EFFORT_SNR_DB = 15
_LAYOUT_SITE_COUNT = 3
_LAYOUT_BITS_PER_RE = 3.0  # the sum over the three cells, each of which achieves about 1
_MIN_HARQ_RTT_SLOTS = 4
_UL_ACCESS_RTTS = 3  # the allowance for the scheduling request and the grant, in HARQ round-trip times
_MIN_CONTROL_INTERVAL_MS = 1.0  # between two packets of a control flow
_MAX_CONTROL_INTERVAL_MS = 20.0

# The choices of `random_layout`
_LAYOUTS = (
    {"model": "inh", "sectors": 1, "sites": 8},
    {"model": "inh", "sectors": 1, "sites": 12},
    {"model": "inf-sh", "sites": 8},
    {"model": "inf-sh", "sites": 12},
    {"model": "inf-dh", "sites": 8},
    {"model": "inf-dh", "sites": 12},
    {"model": "umi", "sites": 3},
    {"model": "umi", "sites": 7},
    {"model": "uma", "sites": 3},
    {"model": "uma", "sites": 3, "site_distance_m": 200.0},
)
_LAYOUT_CARRIER_GHZ = 3.5
_LAYOUT_CARRIERS = ((20, 1), (40, 1), (100, 1), (100, 1))
_LAYOUT_SERVICES = (
    ("video",),
    ("video",),
    ("video",),
    ("interactive",),
    ("video", "interactive"),
    ("video", "control"),
)
_LAYOUT_SPEEDS_KMH = (3, 3, 3, 10, 30)
_LAYOUT_UE_COUNTS = (3, 8)  # of a cell, both included
_LAYOUT_LOAD_BITS_PER_RE = 0.4  # what a cell offers in each direction that it uses
_LAYOUT_CONTROL_WEIGHT = 0.1  # of a control slice in that load, where another slice has 1
_LAYOUT_BEST_EFFORT_PROBABILITY = 0.2

# The slices of `generate_shifting_cell` with their delay budgets. Broadband has a guaranteed rate instead.
_SHIFTING_LATENCIES_MS = {"interactive": 50, "video": 150, "broadband": None}
SHIFTING_SLICES = tuple(_SHIFTING_LATENCIES_MS)


def random_qos_cell(
    seed: int,
    split: Split = "test",
    *,
    ues: tuple[int, int] = (8, 40),
    loads: tuple[float, float] = (0.2, 0.6),
    mean_snrs_db: tuple[float, float] = (11, 20),
    carriers: tuple[tuple[int, int], ...] = _CARRIERS,
    layout: bool = False,
) -> Scenario:
    """Generate a cell with a random carrier, UEs with different channels, and one to three slices.

    The slices carry control, video or interactive traffic.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    :param ues: The range of the number of UEs with an SLA, which is sampled log-uniformly. Half of the cells have two
        more UEs with a full buffer.
    :param loads: The range of the load: the fraction of each direction that the slices' traffic would need with
        every UE at its mean SNR.
    :param mean_snrs_db: The range of the cell's mean SNR. Its UEs deviate from that by up to 6 dB.
    :param carriers: The possible carriers, as (bandwidth in MHz, numerology).
    :param layout: Whether to drop the UEs in an indoor factory with three interfering cells.
    """
    rng = np.random.default_rng([get_split_index(split), seed, _QOS_STREAM])
    bandwidth_mhz, numerology = sample_choice(rng, carriers)
    tdd_pattern = sample_choice(rng, _TDD_PATTERNS)
    symbol_counts = tdd.get_slot_symbol_counts(tdd_pattern, DEFAULT_SPECIAL_SLOT)
    harq_rtt_ms = _estimate_harq_rtt_ms(numerology, symbol_counts)

    services = rng.permutation(list(_SERVICES))[: rng.integers(1, len(_SERVICES) + 1)]
    slices = [_sample_slice(rng, str(service), harq_rtt_ms) for service in services]
    ue_count = round(np.exp(rng.uniform(*np.log(ues))))
    speed_kmh = sample_choice(rng, _SPEEDS_KMH)
    mean_snr_db = rng.uniform(*mean_snrs_db)
    max_deviation_db = rng.uniform(0, 6)
    snrs_db = mean_snr_db + max_deviation_db * rng.uniform(-1, 1, ue_count)
    efficiencies = np.full(ue_count, _LAYOUT_BITS_PER_RE) if layout else estimate_spectral_efficiency(snrs_db)
    if rng.random() < _MULTI_SLICE_PROBABILITY:
        ues_by_slice = [np.arange(ue_count) for _ in slices]
    else:
        ues_by_slice = [np.arange(slice_index, ue_count, len(slices)) for slice_index in range(len(slices))]

    # The slices of a direction divide its load by their weights, and all UEs of a slice have the same rate.
    weights = rng.uniform(0.3, 1, len(slices))
    load = rng.uniform(*loads)
    directions = [tdd.DIRECTIONS.index(sla["direction"]) for sla in slices]
    total_weights = np.bincount(directions, weights)
    re_per_us = compute_re_per_us(bandwidth_mhz, numerology, symbol_counts)
    for sla, direction, weight, ue_indices in zip(slices, directions, weights, ues_by_slice, strict=True):
        slice_load = load * weight / total_weights[direction]
        _set_traffic_rate(sla, float(slice_load * re_per_us[direction] / (1 / efficiencies[ue_indices]).sum()))

    def build_channel(snr_db: float) -> _Keys:
        if layout:
            return {"speed_kmh": speed_kmh}
        return {"speed_kmh": speed_kmh, "snr_db": float(snr_db)}

    groups: list[_Keys] = []
    for ue_index, snr_db in enumerate(snrs_db):
        ue_slices = [sla for sla, ue_indices in zip(slices, ues_by_slice, strict=True) if ue_index in ue_indices]
        groups.append({"channel": build_channel(snr_db), "slices": ue_slices})
    if rng.random() < _BEST_EFFORT_PROBABILITY:
        groups.append(
            {
                "name": "best-effort",
                "count": _BEST_EFFORT_UE_COUNT,
                "channel": build_channel(_BEST_EFFORT_SNR_DB),
                "traffic": {"pattern": "full-buffer"},
            }
        )
    layout_keys = {"model": sample_choice(rng, ("inf-sh", "inf-dh")), "sites": _LAYOUT_SITE_COUNT} if layout else None
    return Scenario.model_validate(
        {
            "bandwidth_mhz": bandwidth_mhz,
            "numerology": numerology,
            "tdd": tdd_pattern,
            "layout": layout_keys,
            "ues": groups,
            **sample_keys(rng, _CELL_KEYS),
        }
    )


def random_layout(seed: int, split: Split = "test") -> Scenario:
    """Generate an indoor or outdoor layout of 8 to 21 cells, with one or two slices that have a deadline.

    The slices are those of `random_qos_cell`, most often video. One layout in five also has a full buffer in each cell.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    """
    rng = np.random.default_rng([get_split_index(split), seed, _LAYOUT_STREAM])
    bandwidth_mhz, numerology = sample_choice(rng, _LAYOUT_CARRIERS)
    tdd_pattern = sample_choice(rng, _TDD_PATTERNS)
    symbol_counts = tdd.get_slot_symbol_counts(tdd_pattern, DEFAULT_SPECIAL_SLOT)
    slices = [
        _sample_slice(rng, service, _estimate_harq_rtt_ms(numerology, symbol_counts))
        for service in sample_choice(rng, _LAYOUT_SERVICES)
    ]
    count_per_cell = math.ceil(rng.integers(*_LAYOUT_UE_COUNTS, endpoint=True) / len(slices))
    re_per_us = compute_re_per_us(bandwidth_mhz, numerology, symbol_counts)
    directions = [tdd.DIRECTIONS.index(sla["direction"]) for sla in slices]
    weights = [_LAYOUT_CONTROL_WEIGHT if sla["name"] == "control" else 1.0 for sla in slices]
    total_weights = np.maximum(np.bincount(directions, weights), 1)
    for sla, direction, weight in zip(slices, directions, weights, strict=True):
        cell_mbps = _LAYOUT_LOAD_BITS_PER_RE * re_per_us[direction] * weight / total_weights[direction]
        _set_traffic_rate(sla, float(cell_mbps / count_per_cell))

    channel = {"speed_kmh": sample_choice(rng, _LAYOUT_SPEEDS_KMH)}
    groups: list[_Keys] = [{"count_per_cell": count_per_cell, "channel": channel, "slices": [sla]} for sla in slices]
    if rng.random() < _LAYOUT_BEST_EFFORT_PROBABILITY:
        groups.append(
            {"name": "best-effort", "count_per_cell": 1, "channel": channel, "traffic": {"pattern": "full-buffer"}}
        )
    return Scenario.model_validate(
        {
            "bandwidth_mhz": bandwidth_mhz,
            "numerology": numerology,
            "tdd": tdd_pattern,
            "layout": sample_choice(rng, _LAYOUTS) | {"carrier_ghz": _LAYOUT_CARRIER_GHZ},
            "ues": groups,
            **sample_keys(rng, _CELL_KEYS),
        }
    )


def _estimate_harq_rtt_ms(numerology: int, symbol_counts: list[tuple[int, int]]) -> float:
    return nr.get_slot_duration_ms(numerology) * max(len(symbol_counts), _MIN_HARQ_RTT_SLOTS)


def compute_re_per_us(bandwidth_mhz: int, numerology: int, symbol_counts: list[tuple[int, int]]) -> np.ndarray:
    """Compute the data resource elements per microsecond in each direction, averaged over the TDD period.

    :param bandwidth_mhz: The carrier's bandwidth.
    :param numerology: Its numerology.
    :param symbol_counts: The downlink and uplink symbols of each slot of the period.
    """
    prb_count = nr.get_carrier_prb_count(bandwidth_mhz, numerology)
    re_per_prb_by_slot = [
        list(map(tdd.compute_data_re_per_prb, get_default_re_per_prb(prb_count), slot_symbol_counts, strict=True))
        for slot_symbol_counts in symbol_counts
    ]
    return np.mean(re_per_prb_by_slot, axis=0) * prb_count / nr.get_slot_duration_ms(numerology) / 1000


def _sample_slice(rng: np.random.Generator, service: str, harq_rtt_ms: float) -> _Keys:
    """Sample a slice without its rate. Its delay budget covers uplink access and, in most cases, a retransmission."""
    is_uplink = rng.random() < _UPLINK_PROBABILITY
    sla: _Keys = {"name": service, "direction": "up" if is_uplink else "down"}
    ul_access_ms = _UL_ACCESS_RTTS * harq_rtt_ms if is_uplink else 0.0
    if service == "control":
        pattern = "periodic" if is_uplink else sample_choice(rng, ("periodic", "poisson"))
        sla["latency_ms"] = harq_rtt_ms * sample_choice(rng, (1.25, 2, 2, 4))
        sla["reliability"] = sample_choice(rng, (0.99, 0.999, 0.999, 0.9999))
        sla["configured_grant"] = is_uplink  # which avoids the access delay
        sla["traffic"] = {"pattern": pattern, "packet_bytes": sample_choice(rng, (32, 64, 200))}
    elif service == "video":
        sla["latency_ms"] = max(sample_choice(rng, (10, 15, 30)), 2 * harq_rtt_ms) + ul_access_ms
        sla["traffic"] = {"pattern": "xr"}
    else:
        sla["latency_ms"] = sample_choice(rng, (20, 30, 50)) + ul_access_ms
        sla["reliability"] = sample_choice(rng, (0.99, 0.999))
        sla["traffic"] = {"packet_bytes": sample_choice(rng, (200, 500, 1400))}
    return sla


def _set_traffic_rate(sla: _Keys, rate_mbps: float) -> None:
    """Set a slice's traffic to a rate that includes the headers.

    Control traffic gets a lower rate or smaller packets if its interval requires it.
    """
    traffic = sla["traffic"]
    packet_bits = 8 * traffic["packet_bytes"] if "packet_bytes" in traffic else MTU_BITS
    rate_mbps *= packet_bits / (packet_bits + UM_HEADERS.packet_bits)
    if sla["name"] == "control":
        kbit_per_byte = 8e-3  # kbit / ms is Mbit/s
        rate_mbps = min(rate_mbps, kbit_per_byte * traffic["packet_bytes"] / _MIN_CONTROL_INTERVAL_MS)
        max_packet_bytes = round(rate_mbps * _MAX_CONTROL_INTERVAL_MS / kbit_per_byte)
        traffic["packet_bytes"] = max(min(traffic["packet_bytes"], max_packet_bytes), 1)
    traffic["rate_mbps"] = rate_mbps


def override_keys(
    scenario: Scenario,
    cell_keys: _Keys,
    channel_keys: _Keys,
    ue_keys: _Keys,
    transform_slice: Callable[[_Keys], _Keys] = dict,
) -> Scenario:
    """Return a copy of a generated scenario with some keys overridden.

    :param scenario: A scenario in which every entry of `ues` has a `channel`.
    :param cell_keys: The overrides at the top level.
    :param channel_keys: The overrides in every `channel`.
    :param ue_keys: The overrides in every entry of `ues`.
    :param transform_slice: Maps the keys of each slice to its new keys. The default leaves them unchanged.
    """
    document = scenario.model_dump(exclude_unset=True) | cell_keys
    for group in document["ues"]:
        group |= ue_keys | {"channel": group["channel"] | channel_keys}
        if "slices" in group:
            group["slices"] = [transform_slice(sla) for sla in group["slices"]]
    return Scenario.model_validate(document)


def generate_shifting_cell(seed: int, split: Split = "test") -> Scenario:
    """Generate a cell in which the load shifts between the SHIFTING_SLICES, on a time scale of seconds.

    The interactive and video slices have on-off traffic and delay budgets. The broadband slice has full buffers and a
    guaranteed rate.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    """
    rng = np.random.default_rng([get_split_index(split), seed, _SHIFTING_STREAM])
    bandwidth_mhz = int(rng.choice((10, 20)))
    numerology = 0  # a slot lasts 1000 us
    re_per_us = DEFAULT_UL_RE_PER_PRB * nr.get_carrier_prb_count(bandwidth_mhz, numerology) / 1000
    total_load = rng.uniform(0.5, 0.8)
    slice_loads = total_load * rng.dirichlet((6, 6, 3))  # on average 40%, 40% and 20% of the total
    groups = []
    for (name, latency_ms), slice_load in zip(_SHIFTING_LATENCIES_MS.items(), slice_loads, strict=True):
        ue_count = int(rng.integers(3, 6))
        snr_db = float(rng.uniform(9, 18))
        rate_mbps = float(slice_load * re_per_us * estimate_spectral_efficiency(snr_db) / ue_count)
        if latency_ms is None:
            sla: _Keys = {"name": name, "rate_mbps": rate_mbps, "traffic": {"pattern": "full-buffer"}}
        else:
            traffic = {"rate_mbps": rate_mbps, "pattern": "bursty", "on_ms": 1500, "off_ms": 2500}
            sla = {"name": name, "latency_ms": latency_ms, "reliability": 0.95, "traffic": traffic}
        groups.append({"count": ue_count, "channel": {"snr_db": snr_db}, "slices": [sla]})
    return Scenario.model_validate(
        {"bandwidth_mhz": bandwidth_mhz, "numerology": numerology, "discard_late": True, "ues": groups}
    )
