"""N_RB of TS 38.101 (Table 5.3.2-1) limits each numerology together with the higher ones."""

import itertools

import gymnasium
import numpy as np
import pytest

import sb3_nr
from sb3_nr import InputError, check, nr
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.allocator import get_available_prbs, resize_tb
from sb3_nr.slicing.grid.slot_tree import get_node
from sb3_nr.slicing.grid.stacking import stack_transport_blocks

# By (bandwidth in MHz, frequency range), and then by numerology.
N_RB = {
    (10, 1): {0: 52, 1: 24, 2: 11},
    (20, 1): {0: 106, 1: 51, 2: 24},
    (100, 1): {1: 273, 2: 135},
    (50, 2): {2: 66, 3: 32},
}


def make_scenario(*ue_numerologies, carrier=(10, 1), rate_mbps=1, **overrides):
    """Return a scenario with one UE for each of `ue_numerologies`, which may use only that numerology."""
    bandwidth_mhz, frequency_range = carrier
    ues = [
        {"mcs": 16, "numerologies": [numerology], "slices": [{"rate_mbps": rate_mbps, "latency_ms": 1}]}
        for numerology in ue_numerologies
    ]
    document = {"bandwidth_mhz": bandwidth_mhz, "frequency_range": frequency_range, "window_ms": 1, "ues": ues}
    return sb3_nr.load_scenario(document | overrides)


def make_allocation(ue, numerology, row, prbs, slot=0):
    return {"ue": ue, "slice": 0, "numerology": numerology, "slot": slot, "row": row, "prbs": prbs}


@pytest.mark.parametrize(
    ("carrier", "numerology"), [(carrier, numerology) for carrier in N_RB for numerology in N_RB[carrier]]
)
def test_single_ue_headroom_and_bound_match_n_rb(carrier, numerology):
    scenario = make_scenario(numerology, carrier=carrier)
    prb_count = N_RB[carrier][numerology]
    for scheduler in ("edf", "learned", "optimal"):
        result = sb3_nr.headroom(scenario, scheduler)
        assert result.headroom == pytest.approx(result.upper_bound, rel=1e-3)
        assert result.upper_bound == pytest.approx(2**numerology * nr.compute_tbs(16, prb_count) / 1000)
    assert check(scenario, [make_allocation(0, numerology, 0, prb_count)]).valid
    assert not check(scenario, [make_allocation(0, numerology, 0, prb_count + 1)]).valid


def test_checker_counts_higher_numerologies_against_the_limit():
    scenario = make_scenario(0, 1, 2)
    at_limit = [make_allocation(0, 0, 0, 4), make_allocation(1, 1, 4, 2), make_allocation(2, 2, 8, 11)]
    assert check(scenario, at_limit).valid
    disjoint_in_time = [make_allocation(1, 1, 0, 3), make_allocation(2, 2, 8, 11, slot=2)]
    assert check(scenario, disjoint_in_time).valid
    over_limit = [make_allocation(0, 0, 0, 2), make_allocation(1, 1, 2, 3), make_allocation(2, 2, 8, 11, slot=1)]
    (violation,) = check(scenario, over_limit).violations
    assert violation.rule == "carrier-prbs"
    assert violation.allocations == [1, 2]
    assert "take 50 rows at 0.25 ms; TS 38.101 allows 48" in violation.message


@pytest.mark.parametrize(
    ("numerologies", "is_idealised", "expected_prbs"), [([0, 1, 2], False, 11), ([0, 1, 2, 3], True, 13)]
)
def test_idealised_grid_has_no_limit_and_is_reported(numerologies, is_idealised, expected_prbs):
    scenario = make_scenario(2, numerologies=numerologies)
    document = sb3_nr.schedule(scenario).to_dict()
    assert {allocation["prbs"] for allocation in document["allocations"]} == {expected_prbs}
    assert document["idealised_grid"] is is_idealised
    assert check(scenario, document).to_dict()["idealised_grid"] is is_idealised


@pytest.mark.parametrize("carrier", N_RB)
def test_available_prbs_equal_the_checker_limit(carrier):
    ue_numerologies = 3 * list(N_RB[carrier])
    scenario = make_scenario(*ue_numerologies, carrier=carrier)
    rng = np.random.default_rng(0)
    state = Grid(scenario).state
    for _ in range(150):
        flow_index = int(rng.integers(len(ue_numerologies)))
        flow_numerology = ue_numerologies[flow_index]
        node = get_node(flow_numerology, int(rng.integers(2**flow_numerology)))
        current_prbs = int(state.tb_prbs[flow_index, node])
        max_prbs = current_prbs + get_available_prbs(state, flow_index, node)
        for prb_count in (max_prbs + 1, max_prbs):
            state.tb_prbs[flow_index, node] = prb_count  # bypasses the allocator
            allocations = [
                make_allocation(ue, numerology, row, prbs, slot)
                for ue, _, numerology, slot, row, prbs in stack_transport_blocks(state).tolist()
            ]
            assert check(scenario, allocations).valid == (prb_count == max_prbs)
        state.tb_prbs[flow_index, node] = current_prbs
        resize_tb(state, flow_index, node, int(rng.integers(max_prbs + 1)))


def test_user_scheduler_cannot_exceed_the_limit():
    with pytest.raises(InputError, match="prbs=12: flow 0 has 11 available PRBs"):
        sb3_nr.schedule(make_scenario(2), lambda grid: grid.place(0, 2, 0, 12))


def test_mixed_numerology_optimum_equals_brute_force():
    scenario = make_scenario(1, 2, 2, window_ms=0.5)
    tbs_bits = [0, *nr.get_tbs_table(1, 1, 156)[16, 1:25].tolist()]
    best_bits = 0
    for long_slot_prbs in range(25):
        # The two UEs of numerology 2 share the remaining rows in each of its two slots.
        short_slot_prbs = min(11, (48 - 2 * long_slot_prbs) // 4)
        for first_prbs, second_prbs in itertools.product(range(short_slot_prbs + 1), repeat=2):
            bits_by_ue = (
                tbs_bits[long_slot_prbs],
                tbs_bits[first_prbs] + tbs_bits[second_prbs],
                tbs_bits[short_slot_prbs - first_prbs] + tbs_bits[short_slot_prbs - second_prbs],
            )
            best_bits = max(best_bits, min(bits_by_ue))
    result = sb3_nr.headroom(scenario, "optimal")
    assert result.optimal
    assert result.headroom == pytest.approx(best_bits / 500)


def test_miss_reason_names_the_limited_numerology():
    scenario = make_scenario(2, 2, rate_mbps=nr.compute_tbs(16, 6) / 250, window_ms=0.25)
    document = sb3_nr.schedule(scenario, "optimal").to_dict()
    assert document["slas_met"] == 1
    assert document["optimal"]
    (reason,) = (flow["reason"] for flow in document["flows"] if not flow["met"])
    assert "12 PRBs of numerology 2 or higher, and there are 11" in reason


@pytest.mark.parametrize("env_id", ["NRSlice-v0", "NRSlicePaper-v0", "NRSliceCandidates-v0"])
def test_action_masks_enforce_the_limit(env_id):
    env = gymnasium.make(env_id, scenario=make_scenario(2, 1, 2, rate_mbps=5.5)).unwrapped
    rng = np.random.default_rng(0)
    for seed in range(20):
        env.reset(seed=seed)
        while env.action_masks().any():
            env.step(rng.choice(np.flatnonzero(env.action_masks())))
        schedule = env.get_schedule()
        assert check(schedule.scenario, schedule).valid
