"""The schedule checker: each constraint, the scores, and the parsing of schedule files."""

import json

import pytest

from sb3_nr import InputError, check, nr

SLICES = [{"rate_mbps": 1, "latency_ms": 0.5}, {"rate_mbps": 1, "latency_ms": 10}]
SCENARIO = {
    "bandwidth_mhz": 100,
    "window_ms": 1,
    "numerologies": [0, 1, 2, 3],
    "ues": [{"mcs": 16, "slices": SLICES}, {"mcs": 16, "numerologies": [0, 1], "slices": SLICES}],
}
DEFAULT_ALLOCATION = {"ue": 0, "slice": 0, "numerology": 1, "slot": 0, "row": 0, "prbs": 4}


def make_allocations(*overrides):
    """Return DEFAULT_ALLOCATION once for each mapping in `overrides`, updated by that mapping."""
    return [DEFAULT_ALLOCATION | fields for fields in overrides]


@pytest.mark.parametrize(
    ("overrides", "expected_rule", "expected_indices"),
    [
        ([{"ue": 2}], "unknown-flow", [0]),
        ([{"ue": -1}], "unknown-flow", [0]),
        ([{"slice": 2}], "unknown-flow", [0]),
        ([{"ue": 1, "numerology": 2}], "numerology", [0]),
        ([{"numerology": 10**6}], "numerology", [0]),
        ([{"prbs": 0}], "block-size", [0]),
        ([{"numerology": 0, "prbs": 200}, {"numerology": 0, "row": 200, "prbs": 76}], "block-size", [0, 1]),
        ([{"slot": 2}], "outside-window", [0]),
        ([{"slot": -1}], "outside-window", [0]),
        ([{"slot": 10**400}], "outside-window", [0]),
        ([{"row": 539}], "outside-carrier", [0]),
        ([{"row": -1}], "outside-carrier", [0]),
        ([{}, {}], "overlap", [0, 1]),
        ([{"row": 100}, {"slot": 1}, {"ue": 1, "numerology": 0, "row": 7, "prbs": 1}], "overlap", [1, 2]),
        ([{}, {"slice": 1, "row": 50}], "one-block-at-a-time", [0, 1]),
        ([{}, {"numerology": 2, "slot": 2}], "one-numerology", [0, 1]),
    ],
)
def test_violation_names_the_rule_and_the_allocations(overrides, expected_rule, expected_indices):
    (violation,) = check(SCENARIO, make_allocations(*overrides)).violations
    assert violation.rule == expected_rule
    assert violation.allocations == expected_indices


def test_switching_allows_two_numerologies_but_not_concurrent_transport_blocks():
    scenario = SCENARIO | {"numerology_switching": True}
    assert check(scenario, make_allocations({}, {"numerology": 2, "slot": 2})).valid
    assert not check(scenario, make_allocations({}, {"numerology": 2, "slot": 1, "row": 50})).valid


def test_rectangles_may_touch_each_other_and_the_grid_edges():
    assert check(SCENARIO, make_allocations({}, {"ue": 1, "numerology": 0, "row": 8}, {"slot": 1, "row": 538})).valid


def test_rectangles_in_one_slot_form_one_transport_block():
    allocations = make_allocations(*({"numerology": 0, "slice": 1, "row": row, "prbs": 1} for row in range(106)))
    assert check(SCENARIO, allocations).flows[1].bits == nr.compute_tbs(16, 106) < 106 * nr.compute_tbs(16, 1)


def test_late_slot_misses_the_sla_without_a_violation():
    result = check(SCENARIO, make_allocations({"prbs": 30}, {"slot": 1, "prbs": 10}))
    late_flow, unserved_flow, *_ = result.flows
    assert result.valid
    assert late_flow.latency_ratio == 0.75
    assert not late_flow.met
    assert unserved_flow.latency_ratio == 0
    assert unserved_flow.throughput_ratio == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_with_extra_keys_and_another_encoding_is_read(tmp_path, encoding):
    document = {"made_by": "matlab", "allocations": make_allocations({"prbs": 4.0, "color": "red"})}
    path = tmp_path / "schedule.txt"
    path.write_text(json.dumps(document), encoding)
    assert check(SCENARIO, path).flows[0].bits == nr.compute_tbs(16, 4)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "not valid JSON"),
        ("{}", "allocations: is required"),
        ("3", "mapping"),
        (json.dumps({"allocations": make_allocations({"prbs": 1.5})}), r"allocations\[0\].prbs"),
        (json.dumps({"allocations": make_allocations({"ue": True})}), r"allocations\[0\].ue"),
        (json.dumps({"format_version": 2, "allocations": []}), "format_version"),
    ],
)
def test_malformed_schedule_file_is_rejected(tmp_path, text, expected_message):
    path = tmp_path / "schedule.json"
    path.write_text(text)
    with pytest.raises(InputError, match=f"schedule.json.*{expected_message}"):
        check(SCENARIO, path)


def test_ue_without_a_fixed_mcs_is_rejected():
    with pytest.raises(InputError, match="mcs or cqi"):
        check(SCENARIO | {"ues": [{"channel": {"snr_db": 20}, "slices": SLICES}]}, [DEFAULT_ALLOCATION])
