"""Check that a scenario with only one cause gets that cause, and that each suggested change raises its capacity.

    python scripts/check_remedies.py [CAUSE ...]

It takes about ten minutes on one core. tests/evaluation/test_causes.py runs the same cases with short runs.
"""

import argparse
import sys
from typing import Any, NamedTuple

from sb3_nr import capacity
from sb3_nr.cell.metrics.causes import CAUSES
from sb3_nr.link.specs import Channel, Traffic
from sb3_nr.scenario.ues import Slice

CHANNEL_KEYS = set(Channel.model_fields)
TRAFFIC_KEYS = set(Traffic.model_fields)
SLICE_KEYS = set(Slice.model_fields)
GROUP_KEYS = {"count", "count_per_cell", "layers"}
ARRAY = {"rows": 4, "columns": 8, "polarizations": 2, "port_rows": 2, "port_columns": 8}
SENSOR = {"packet_bytes": 50, "period_ms": 10, "latency_ms": 10, "snr_db": 25, "target_bler": 0.01}


def schedule_lowest_rbg(offer):
    """Serve the first candidate on the lowest RBG, and leave all other PRBs empty."""
    return 0 if offer.group == 0 else None


class Case(NamedTuple):
    """A scenario whose capacity has one cause."""

    cause: str  # a key of CAUSES
    keys: dict[str, Any]  # for `find_capacity`
    changes: dict[str, dict[str, Any]]  # the keys that carry out each suggestion. The tests apply only the first


CASES = {
    "full carrier": Case(
        "prbs",
        {"rate_mbps": 1, "latency_ms": 30, "snr_db": 20, "rx_antennas": 4, "tdd": "DDSUU"},
        {
            "more bandwidth_mhz": {"bandwidth_mhz": 20},
            "more slots of its direction in tdd": {"tdd": "DDDSU"},
            "a higher snr_db": {"snr_db": 26},
            "more layers": {"layers": 2},
        },
    ),
    "UE limit": Case(
        "ue_limit",
        SENSOR | {"max_ues_per_slot": 1},
        {"a higher max_ues_per_slot": {"max_ues_per_slot": 2}, "a configured_grant": {"configured_grant": True}},
    ),
    "small CORESET": Case(
        "pdcch",
        SENSOR | {"packet_bytes": 10, "period_ms": 5, "latency_ms": 5, "snr_db": 12, "coreset_symbols": 1},
        {
            "more coreset_symbols": {"coreset_symbols": 2},
            "a configured_grant": {"configured_grant": True},
            "more bandwidth_mhz": {"bandwidth_mhz": 20},
        },
    ),
    "quota": Case(
        "quota",
        {"rate_mbps": 1, "latency_ms": 30, "snr_db": 15, "quotas": {"data": {"max": 30}}},
        {"a higher max for it in quotas": {"quotas": {"data": {"max": 60}}}},
    ),
    "block errors": Case(
        "errors",
        SENSOR | {"packet_bytes": 200, "latency_ms": 2, "snr_db": 15, "reliability": 0.9, "target_bler": 0.4},
        {
            "a lower target_bler": {"target_bler": 0.001},
            "a latency_ms with time for one more retransmission": {"latency_ms": 8},
            "more repetitions": {"repetitions": 2},
        },
    ),
    "HARQ processes": Case(
        "harq_processes",
        {"rate_mbps": 1, "packet_bytes": 100, "latency_ms": 10, "cqi": 12, "target_bler": 0, "harq_delay_slots": 64},
        {"a lower harq_delay_slots": {"harq_delay_slots": 4}},
    ),
    "weak channel": Case(
        "coverage",
        {"rate_mbps": 0.5, "latency_ms": 30, "snr_db": -12},
        {"a higher snr_db": {"snr_db": 5}},
    ),
    "deep fades": Case(
        "coverage",
        {"rate_mbps": 0.1, "packet_bytes": 100, "latency_ms": 20, "snr_db": 0, "rx_antennas": 1, "delay_spread_ns": 10},
        {"more rx_antennas": {"rx_antennas": 8}},
    ),
    "large cell": Case(
        "coverage",
        {
            "rate_mbps": 0.5,
            "latency_ms": 50,
            "layout": {"model": "umi", "sites": 1, "sectors": 1, "site_distance_m": 300},
        },
        {
            "a higher power_dbm": {"layout": {"power_dbm": 75}},
            "a shorter site_distance_m": {"layout": {"site_distance_m": 60}},
            "a lower carrier_ghz": {"layout": {"carrier_ghz": 0.7}},
            "a gnb_array": {"gnb_array": ARRAY},
        },
    ),
    "dense hall": Case(
        "interference",
        {"rate_mbps": 2, "pattern": "xr", "latency_ms": 15, "layout": {"model": "inh", "sites": 4, "sectors": 1}},
        {
            "more rx_antennas": {"rx_antennas": 8},
            "a gnb_array": {"gnb_array": ARRAY},
            "more bandwidth_mhz": {"bandwidth_mhz": 20},
        },
    ),
    "idle scheduler": Case(
        "scheduler",
        {
            "rate_mbps": 0.1,
            "packet_bytes": 250,
            "latency_ms": 30,
            "snr_db": 15,
            "numerology": 0,
            "bandwidth_mhz": 5,
            "scheduler": schedule_lowest_rbg,
        },
        {"another scheduler": {"scheduler": "edf"}},
    ),
    "small buffer": Case(
        "buffer",
        {"rate_mbps": 2, "latency_ms": 30, "snr_db": 15, "buffer_bytes": 1500},
        {"a larger buffer_bytes": {"buffer_bytes": 100_000}},
    ),
    "sleep": Case(
        "sleep",
        SENSOR | {"dtx": {"period_ms": 40, "on_ms": 10}},
        {
            "a longer dtx.on_ms": {"dtx": {"period_ms": 40, "on_ms": 36}},
            "a shorter dtx.period_ms": {"dtx": {"period_ms": 14, "on_ms": 10}},
        },
    ),
    "scheduling request": Case(
        "timing",
        SENSOR | {"packet_bytes": 500, "direction": "up", "latency_ms": 8, "sr_period_slots": 40},
        {"a configured_grant": {"configured_grant": True}, "a shorter sr_period_slots": {"sr_period_slots": 2}},
    ),
    "long TDD pattern": Case(
        "timing",
        SENSOR | {"packet_bytes": 300, "latency_ms": 3, "tdd": "DDSUUUUUUU", "target_bler": 0},
        {"a shorter tdd pattern": {"tdd": "DSU"}},
    ),
}


def build_scenario(keys):
    """Return a scenario with one UE group and one slice, in which each key is at the level that it belongs to.

    :param keys: Keys of the scenario, its UE group, its channel, its slice and its traffic.
    """
    scenario = {"bandwidth_mhz": 10, "numerology": 1}
    group = {}
    channel = {}
    sla = {"name": "data"}
    traffic = {}
    levels = ((GROUP_KEYS, group), (CHANNEL_KEYS, channel), (TRAFFIC_KEYS, traffic), (SLICE_KEYS, sla))
    for key, value in keys.items():
        next((level for level_keys, level in levels if key in level_keys), scenario)[key] = value
    return scenario | {"ues": [group | {"channel": channel, "slices": [sla | {"traffic": traffic}]}]}


def find_capacity(case, change=None, **arguments):
    """Return the `Capacity` of a case under `edf`, unless its keys name a `scheduler`.

    :param case: The case.
    :param change: A value of `case.changes`. Its `layout` is merged into that of the case.
    :param arguments: For `capacity`.
    """
    keys = case.keys | (change or {})
    if "layout" in keys:
        keys["layout"] = case.keys["layout"] | keys["layout"]
    scheduler = keys.pop("scheduler", "edf")
    return capacity(build_scenario(keys), scheduler, **arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("causes", nargs="*", choices=CAUSES, help="default: all")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--duration-s", type=float)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    arguments = {"seeds": options.seeds, "duration_s": options.duration_s, "workers": options.workers}
    failure_count = 0
    for name, case in CASES.items():
        if options.causes and case.cause not in options.causes:
            continue
        result = find_capacity(case, **arguments)
        print(f"{name}: {result.describe_value()}. {result.limit}. Try {result.remedy}.", flush=True)
        for suggestion, change in case.changes.items():
            count = find_capacity(case, change, **arguments).count
            is_named = result.limit == f"data: {CAUSES[case.cause]}" and suggestion in result.remedy
            holds = is_named and count > result.count
            failure_count += not holds
            print(f"  {suggestion}: {count}{'' if holds else ', which FAILS the check'}", flush=True)
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
