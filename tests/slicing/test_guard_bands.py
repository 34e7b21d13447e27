"""`guard_prbs` in the checker, the allocator and the schedulers, and retransmissions that are booked in a grid."""

import itertools

import gymnasium
import numpy as np
import pytest

import sb3_nr
from sb3_nr import check, nr
from sb3_nr.schedulers.registry import WINDOW_SCHEDULERS
from sb3_nr.schedulers.slicing import make_scheduler
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.allocator import book_retx, get_available_prbs, resize_tb
from sb3_nr.slicing.grid.leftovers import finalize_grid
from sb3_nr.slicing.grid.slot_tree import get_node
from sb3_nr.slicing.grid.stacking import ALLOCATION_FIELDS, stack_transport_blocks
from sb3_nr.slicing.optimum.program import WindowProgram


def make_scenario(*ue_numerologies, rate_mbps=1, **overrides):
    """Return a 10 MHz cell of 52 rows, with one UE for each of `ue_numerologies`, which may use only that one."""
    ues = [
        {"mcs": 16, "numerologies": [numerology], "slices": [{"rate_mbps": rate_mbps, "latency_ms": 1}]}
        for numerology in ue_numerologies
    ]
    return sb3_nr.load_scenario({"bandwidth_mhz": 10, "window_ms": 1, "guard_prbs": 1, "ues": ues} | overrides)


def make_allocation(ue, numerology, row, prbs, slot=0):
    return {"ue": ue, "slice": 0, "numerology": numerology, "slot": slot, "row": row, "prbs": prbs}


def test_checker_needs_guard_prbs_of_the_wider_spacing_on_both_sides():
    scenario = make_scenario(0, 2, 2, guard_prbs=2)
    wide_blocks = [make_allocation(1, 2, 16, 1, slot=3), make_allocation(2, 2, 20, 1, slot=3)]
    assert check(scenario, [*wide_blocks, make_allocation(0, 0, 0, 8), make_allocation(0, 0, 32, 1)]).valid
    for row, expected_indices in ((8, [0, 2]), (31, [1, 2])):
        (violation,) = check(scenario, [*wide_blocks, make_allocation(0, 0, row, 1)]).violations
        assert (violation.rule, violation.allocations) == ("guard-band", expected_indices)
        assert "7 rows apart at 0.75 ms, and guard_prbs=2 needs 8" in violation.message


@pytest.mark.parametrize("guard_prbs", [1, 3])
def test_available_prbs_equal_the_checker_limit_and_start_at_prb_boundaries(guard_prbs):
    ue_numerologies = 2 * list(nr.NUMEROLOGIES)
    scenario = make_scenario(*ue_numerologies, bandwidth_mhz=20, numerologies=[0, 1, 2, 3], guard_prbs=guard_prbs)
    rng = np.random.default_rng(0)
    state = Grid(scenario).state
    for _ in range(200):
        flow_index = int(rng.integers(len(ue_numerologies)))
        node = get_node(ue_numerologies[flow_index], int(rng.integers(2 ** ue_numerologies[flow_index])))
        current_prbs = int(state.tb_prbs[flow_index, node])
        max_prbs = current_prbs + get_available_prbs(state, flow_index, node)
        for prb_count in (max_prbs + 1, max_prbs):
            state.tb_prbs[flow_index, node] = prb_count  # bypasses the allocator
            rows = stack_transport_blocks(state).tolist()
            allocations = [dict(zip(ALLOCATION_FIELDS, row, strict=True)) for row in rows]
            assert check(scenario, allocations).valid == (prb_count == max_prbs)
        assert all(allocation["row"] % 2 ** allocation["numerology"] == 0 for allocation in allocations)
        state.tb_prbs[flow_index, node] = current_prbs
        resize_tb(state, flow_index, node, int(rng.integers(2)) * int(rng.integers(max_prbs + 1)))


@pytest.mark.parametrize("scheduler", WINDOW_SCHEDULERS.builtin)
def test_scheduler_keeps_the_guard_bands(scheduler):
    scenario = make_scenario(0, 1, 2, 2, rate_mbps=3)
    result = sb3_nr.schedule(scenario, scheduler, **({"time_limit_s": 0.2} if scheduler == "optimal" else {}))
    assert len({allocation["numerology"] for allocation in result.allocations}) > 1
    assert check(scenario, result).valid


def test_paper_env_keeps_the_guard_bands():
    env = gymnasium.make("NRSlicePaper-v0", scenario=make_scenario(0, 1, 2, rate_mbps=5)).unwrapped
    rng = np.random.default_rng(0)
    for seed in range(5):
        env.reset(seed=seed)
        while env.action_masks().any():
            env.step(rng.choice(np.flatnonzero(env.action_masks())))
        assert check(env.scenario, env.get_schedule()).valid


def test_program_with_guard_bands_equals_brute_force():
    scenario = make_scenario(0, 1)
    tbs_bits = nr.get_tbs_table(1, 1, 156)[16].tolist()
    best_bits = max(
        min(tbs_bits[52 - 2 - 2 * max(first_prbs, second_prbs)], tbs_bits[first_prbs] + tbs_bits[second_prbs])
        for first_prbs, second_prbs in itertools.product(range(25), repeat=2)
    )
    program = WindowProgram(Grid(scenario).state, np.full(2, 20_000), exact=True)
    solution = program.maximize_load_factor(20.0, time_limit_s=30, seed=0)
    assert solution.bound == pytest.approx(best_bits / 1000, rel=1e-3)


@pytest.mark.parametrize("scheduler", WINDOW_SCHEDULERS.builtin)
def test_scheduler_plans_around_a_retransmission(scheduler):
    ues = [{"count": 2, "mcs": 16, "slices": [{"rate_mbps": 4, "latency_ms": 1}]}]
    grid = Grid(sb3_nr.load_scenario({"bandwidth_mhz": 10, "window_ms": 1, "ues": ues}), max_retx_count=1)
    book_retx(grid.state, 0, 0, get_node(1, 0), 20)
    make_scheduler(scheduler, **({"time_limit_s": 0.2} if scheduler == "optimal" else {}))(grid)
    allocations = [dict(zip(ALLOCATION_FIELDS, row, strict=True)) for row in finalize_grid(grid.state).tolist()]
    assert [(block["numerology"], block["slot"]) for block in allocations if block["ue"] == 0] == [(1, 1)]
    for tick in range(4):
        blocks = [block for block in allocations if block["slot"] == tick >> (3 - block["numerology"])]
        assert sum(block["prbs"] << block["numerology"] for block in blocks) <= 52 - 40
