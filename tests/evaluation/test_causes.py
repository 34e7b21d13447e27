"""Each cause on a scenario that has only that one, and remedies that fit the scenario."""

import pytest
from check_remedies import CASES, build_scenario, find_capacity

from sb3_nr import load_scenario, simulate
from sb3_nr.cell.metrics.causes import CAUSES
from sb3_nr.cell.metrics.remedies import describe_remedy

SHORT_RUNS = {"seeds": 2, "satisfied": 0.8, "duration_s": 0.3, "warmup_s": 0.1, "workers": 1}
VIDEO = {"rate_mbps": 1, "latency_ms": 20}
LAYOUT = {"model": "umi", "sites": 1}


def describe_all_remedies(keys):
    scenario = load_scenario(build_scenario(keys))
    return " ".join(describe_remedy(cause, scenario, scenario.flows[0], uses_target_bler=True) for cause in CAUSES)


def test_every_cause_has_a_case():
    assert {case.cause for case in CASES.values()} == set(CAUSES)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_single_cause_is_named_and_its_remedy_raises_capacity(case):
    result = find_capacity(case, **SHORT_RUNS)
    assert result.limit == f"data: {CAUSES[case.cause]}"
    assert all(suggestion in result.remedy for suggestion in case.changes)
    assert find_capacity(case, next(iter(case.changes.values())), **SHORT_RUNS).count > result.count


def test_simulate_names_interference_when_most_prbs_are_free():
    keys = {"bandwidth_mhz": 100, "tdd": "DDDSU", "layout": {"model": "inh", "sectors": 1}, "count": 12}
    scenario = build_scenario(keys | {"latency_ms": 10, "rate_mbps": 30, "pattern": "xr"})
    result = simulate(scenario, "pf", duration_s=0.3)
    (row,) = result.slices
    assert row["prb_share"] < 0.7
    assert row["cause"] == CAUSES["interference"]
    assert f"{row['cause']}. Try {row['remedy']}." in result.notes[0]


def test_layout_that_would_be_full_without_interference_has_a_full_carrier():
    scenario = build_scenario({"layout": LAYOUT | {"indoor_share": 0}, "count": 60, "rate_mbps": 5, "latency_ms": 20})
    assert simulate(scenario, "pf", duration_s=0.3).slices[0]["cause"] == CAUSES["prbs"]


def test_waits_that_leave_no_time_for_a_retransmission_are_the_cause():
    keys = {"count": 16, "packet_bytes": 50, "period_ms": 2, "latency_ms": 5, "reliability": 0.999, "snr_db": 20}
    keys |= {"bandwidth_mhz": 40, "target_bler": 0.05}
    limited, unlimited = (
        simulate(build_scenario(keys | {"max_ues_per_slot": ue_count}), "edf", duration_s=0.5).slices[0]
        for ue_count in (2, 16)
    )
    assert limited["cause"] == CAUSES["ue_limit"]
    assert unlimited["late_packets"] < limited["late_packets"] / 5


def test_overflow_of_an_overloaded_flow_is_not_blamed_on_its_buffer():
    scenario = build_scenario({"snr_db": 15, "rate_mbps": 100, "latency_ms": 500, "buffer_bytes": 20_000})
    assert simulate(scenario, "pf", duration_s=0.3).slices[0]["cause"] == CAUSES["prbs"]


@pytest.mark.parametrize(
    ("phrase", "applicable_keys", "inapplicable_keys"),
    [
        ("tdd", {"snr_db": 5, "tdd": "DDDSU"}, {"snr_db": 5}),
        ("snr_db", {"snr_db": 5}, {"layout": LAYOUT}),
        ("snr_db", {"snr_db": 5}, {"cqi": 5}),
        ("power_dbm", {"layout": LAYOUT}, {"snr_db": 5}),
        ("power_dbm", {"layout": LAYOUT}, {"layout": LAYOUT, "direction": "up"}),
        ("rx_antennas", {"snr_db": 5}, {"cqi": 5}),
        ("rx_antennas", {"snr_db": -3}, {"snr_db": -12}),
        ("rx_antennas", {"snr_db": 5}, {"snr_db": 5, "rx_antennas": 16}),
        ("more layers", {"snr_db": 25}, {"snr_db": 25, "layers": 2}),
        ("more layers", {"snr_db": 25}, {"snr_db": 5}),
        ("more layers", {"snr_db": 25}, {"snr_db": 25, "uplink_snr_db": 5, "direction": "up"}),
        ("bandwidth_mhz", {"snr_db": 5}, {"snr_db": 5, "bandwidth_mhz": 100}),
        ("bandwidth_mhz", {"snr_db": 5}, {"snr_db": 5, "bandwidth_mhz": 50, "numerology": 0}),
        ("higher numerology", {"snr_db": 5}, {"snr_db": 5, "numerology": 2}),
        ("sr_period_slots", {"snr_db": 5, "direction": "up"}, {"snr_db": 5}),
        ("coreset_symbols", {"snr_db": 5, "coreset_symbols": 2}, {"snr_db": 5, "coreset_symbols": 3}),
        ("harq_delay_slots", {"snr_db": 5}, {"snr_db": 5, "processing_capability": 1}),
        ("preemption", {"snr_db": 5, "pdcch_period_symbols": 2}, {"snr_db": 5}),
        ("mini-slots", {"snr_db": 5}, {"snr_db": 5, "pdcch_period_symbols": 2}),
        (
            "configured_grant",
            {"snr_db": 5, "pattern": "periodic"},
            {"snr_db": 5, "pattern": "periodic", "configured_grant": True, "direction": "up"},
        ),
    ],
)
def test_suggestion_appears_only_where_it_applies(phrase, applicable_keys, inapplicable_keys):
    assert phrase in describe_all_remedies(VIDEO | applicable_keys)
    assert phrase not in describe_all_remedies(VIDEO | inapplicable_keys)


def test_target_bler_is_not_suggested_to_a_scheduler_that_sets_the_mcs():
    scenario = build_scenario(CASES["block errors"].keys | {"count": 4, "snr_db": 8, "doppler_hz": 300})
    for scheduler, is_expected in (("edf", True), (lambda offer: (0, 20), False)):
        (row,) = simulate(scenario, scheduler, duration_s=0.3).slices
        assert row["cause"] == CAUSES["errors"]
        assert ("target_bler" in row["remedy"]) == is_expected
