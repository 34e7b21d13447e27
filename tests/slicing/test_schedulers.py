"""The window schedulers, through `schedule`, `headroom`, `capacity` and the CLI."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sb3_nr
from sb3_nr import InputError, check, headroom, nr, schedule
from sb3_nr.scenario.slicing_generator import generate_exact_fit_scenario, random_scenario
from sb3_nr.slicing.grid import Grid

NON_RANDOM_SCHEDULERS = ["round-robin", "edf", "greedy", "learned"]
HEURISTIC_SCHEDULERS = ["random", *NON_RANDOM_SCHEDULERS]
EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
PAPER_7_OPTIMUM = 1.364  # from `optimal`; the bound of the other schedulers is loose on this scenario


def make_scenario(*ues, **overrides):
    return {"bandwidth_mhz": 20, "window_ms": 1, "ues": list(ues)} | overrides


def make_ue(*slas, **overrides):
    """Return a UE group with one slice for each (rate in Mbit/s, latency in ms) in `slas`."""
    slices = [{"rate_mbps": rate_mbps, "latency_ms": latency_ms} for rate_mbps, latency_ms in slas]
    return {"mcs": 16, "slices": slices} | overrides


def generate_scenarios(count):
    """Yield scenarios with varied sizes, loads and windows."""
    for seed in range(count):
        if seed % 7 == 0:
            yield generate_exact_fit_scenario(seed)
        else:
            window_ms = [1, 2.6, 0.5][seed % 3] if seed % 5 else None
            yield random_scenario(seed, ues=(1, 60), load=[0.3, 0.9, 1.1, 4][seed % 4], window_ms=window_ms)


def run_cli(*arguments, **run_kwargs):
    command = [sys.executable, "-m", "sb3_nr", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **run_kwargs)


@pytest.mark.parametrize("scheduler", [*HEURISTIC_SCHEDULERS, "optimal"])
def test_schedules_are_valid_and_scores_match_the_checker(scheduler):
    options = {"time_limit_s": 0.1} if scheduler == "optimal" else {}
    scenario_count = 16 if scheduler == "optimal" else 70
    for seed, scenario in enumerate(generate_scenarios(scenario_count)):
        result = schedule(scenario, scheduler, seed=seed, **options)
        checked = check(scenario, result)
        assert checked.violations == []
        assert [flow.bits for flow in checked.flows] == result.bits.tolist()
        assert [flow.met for flow in checked.flows] == result.met.tolist()
        assert all(flow.latency_ratio == 1 for flow in checked.flows if flow.bits)


@pytest.mark.parametrize("scheduler", HEURISTIC_SCHEDULERS)
def test_headroom_is_achieved_by_its_allocations_and_within_the_bound(scheduler):
    for seed in range(12):
        scenario = random_scenario(seed, ues=(1, 20))
        result = headroom(scenario, scheduler)
        assert result.headroom <= result.upper_bound
        if result.headroom:
            assert check(scenario.scale_load(result.headroom), result).slas_met == len(scenario.flows)


def test_no_schedule_exceeds_the_bound():
    for scenario in generate_scenarios(40):
        min_ratio = (schedule(scenario, tries=20).bits / scenario.flow_table.demand_bits).min()
        assert min_ratio <= headroom(scenario, "greedy", tries=1).upper_bound * (1 + 1e-8)


@pytest.mark.parametrize("scheduler", HEURISTIC_SCHEDULERS)
def test_same_seed_gives_same_allocations(scheduler):
    scenario = random_scenario(1, ues=30, load=1)
    assert schedule(scenario, scheduler, seed=5).allocations == schedule(scenario, scheduler, seed=5).allocations


def test_no_flow_can_gain_bits_after_leftover_allocation():
    for scenario in generate_scenarios(30):
        grid = Grid(scenario)
        flow_indices = {(flow.ue, flow.slice): flow_index for flow_index, flow in enumerate(scenario.flows)}
        prbs_by_tb = {}
        for ue_index, slice_index, numerology, slot, _, prb_count in schedule(scenario).rectangles.tolist():
            flow_index = flow_indices[ue_index, slice_index]
            grid.place(flow_index, numerology, slot, prb_count)
            prbs_by_tb[flow_index, numerology, slot] = prb_count
        for flow_index, flow in enumerate(scenario.flows):
            tbs_bits = nr.get_tbs_table(flow.group.mcs_table, flow.group.layers)[flow.group.mcs]
            for numerology, slot, available_prbs in grid.options(flow_index):
                prb_count = prbs_by_tb.get((flow_index, numerology, slot), 0)
                assert tbs_bits[prb_count + available_prbs] == tbs_bits[prb_count]


@pytest.mark.parametrize("scheduler", ["greedy", "learned"])
def test_paper_scenarios_are_scheduled_close_to_the_bound(scheduler):
    for number in range(1, 9):
        result = headroom(f"paper-{number}", scheduler)
        assert result.headroom > 0.97 * (PAPER_7_OPTIMUM if number == 7 else result.upper_bound)


@pytest.mark.parametrize("scheduler", ["greedy", "learned"])
def test_overload_prefers_many_small_flows_to_one_large(scheduler):
    scenario = make_scenario(make_ue((40, 10)), make_ue((4, 10), count=10))
    assert schedule(scenario, scheduler).met.tolist() == [False] + [True] * 10


@pytest.mark.parametrize(
    ("infeasible_ue", "expected_reason"),
    [
        (make_ue((1, 0.125)), "no slot short enough"),
        (make_ue((500, 10)), "more than the UE can receive in 1 ms"),
        (make_ue((0.1, 0.25), (0.1, 0.25)), "beside its other slices"),
        (make_ue((25, 10), count=2), "the cell is full"),
        (make_ue((1, 10), mcs=None, cqi=0), "out of range"),
    ],
)
def test_missed_sla_has_a_reason_and_other_flows_are_met(infeasible_ue, expected_reason):
    feasible_flow, *other_flows = schedule(make_scenario(make_ue((1, 10)), infeasible_ue)).to_dict()["flows"]
    assert feasible_flow["met"]
    (missed_flow,) = (flow for flow in other_flows if not flow["met"])
    assert expected_reason in missed_flow["reason"]


def test_window_capacity_equals_the_count_that_fits():
    # The first 0.5 ms holds 51 PRBs of numerology 1, and each machine requires two of them.
    machine = make_ue((nr.compute_tbs(16, 2) / 1000, 0.5), name="machine")
    scenario = make_scenario(make_ue((1, 10)), machine, numerologies=[1])
    result = sb3_nr.capacity(scenario, group="machine", one_window=True)
    assert result.count == 25
    assert result.upper_bound == 25
    assert result.schedule.slas_met == 26
    assert "the cell is full" in result.limit
    assert sb3_nr.capacity(make_scenario(make_ue((1, 0.125))), one_window=True).count == 0
    with pytest.raises(InputError, match="machine"):
        sb3_nr.capacity(make_scenario(make_ue((1, 10)), machine), one_window=True)


def test_spare_capacity_raises_the_min_throughput_ratio():
    assert schedule("paper-3").throughput_ratios.min() > 1.35  # the upper bound is 1.484


@pytest.mark.parametrize("scheduler", NON_RANDOM_SCHEDULERS)
def test_leftovers_before_a_deadline_are_divided_evenly(scheduler):
    scenario = make_scenario(make_ue((1, 0.5), count=2), bandwidth_mhz=40, window_ms=2)
    ratios = schedule(scenario, scheduler).throughput_ratios
    assert ratios.min() > 0.85 * ratios.max()


@pytest.mark.parametrize("options", [{}, {"scheduler": "optimal", "time_limit_s": 0.1}])
def test_out_of_range_ue_does_not_reduce_other_throughput_ratios(options):
    in_range_ues = make_ue((0.5, 2), (0.5, 1), count=2, mcs=26)
    out_of_range_ue = make_ue((1, 10), mcs=None, cqi=0)
    baseline_headroom = headroom(make_scenario(in_range_ues, bandwidth_mhz=100)).headroom
    result = schedule(make_scenario(in_range_ues, out_of_range_ue, bandwidth_mhz=100), **options)
    assert result.throughput_ratios[:4].min() > 0.85 * baseline_headroom


def test_slas_that_exactly_partition_the_carrier_are_all_met():
    carrier_prbs = 106
    rng = np.random.default_rng(0)
    for _ in range(200):
        boundaries = np.sort(rng.choice(np.arange(1, carrier_prbs), rng.integers(1, 6), replace=False))
        prb_counts = np.diff([0, *boundaries, carrier_prbs]).tolist()
        mcs_values = rng.choice([5, 16, 26], len(prb_counts)).tolist()
        ues = [
            make_ue((nr.compute_tbs(mcs, prb_count) / 1000, 10), mcs=mcs)
            for mcs, prb_count in zip(mcs_values, prb_counts, strict=True)
        ]
        assert schedule(make_scenario(*ues)).met.all()


def test_placing_zero_prbs_has_no_effect():
    def place_then_place_nothing(grid):
        grid.place(flow=0, numerology=1, slot=0, prbs=5)
        grid.place(flow=0, numerology=2, slot=3, prbs=0)

    scenario = make_scenario(make_ue((1, 10)))
    assert check(scenario, schedule(scenario, place_then_place_nothing)).valid


@pytest.mark.parametrize("scheduler", [lambda grid, flows: None, lambda grid: [{"ue": 0}], object()])
def test_scheduler_with_wrong_interface_is_rejected(scheduler):
    with pytest.raises(InputError, match="scheduler"):
        schedule("paper-1", scheduler)


def test_corrupt_model_is_rejected(tmp_path):
    model_bytes = sb3_nr.pretrained("NRSliceCandidates-v0").read_bytes()
    path = tmp_path / "model.zip"
    path.write_bytes(model_bytes.replace(b"PK\1\2", b"PK\0\0"))  # the signature of a central directory entry
    with pytest.raises(InputError, match="damaged"):
        schedule("paper-1", path)


def test_headroom_just_below_one_is_not_rounded_up(tmp_path):
    path = tmp_path / "scenario.json"
    path.write_text(json.dumps(make_scenario(make_ue((42.017, 1)))))
    assert "met at 0.9999" in run_cli("headroom", path).stdout


def test_user_scheduler_cannot_place_concurrent_transport_blocks():
    def place_both_slices_in_one_slot(grid):
        grid.place(flow=0, numerology=1, slot=0, prbs=5)
        grid.place(flow=1, numerology=1, slot=0, prbs=5)

    with pytest.raises(InputError, match="flow 1 has 0 available PRBs"):
        schedule("paper-1", place_both_slices_in_one_slot)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((1, 0, 0, 1), "flow must be from 0 to 0, not 1"),
        ((0, 3, 0, 1), r"numerology must be one of \[0, 1, 2\], not 3"),
        ((0, 1, 2, 1), "slot 2 is outside the window's 2 slots of numerology 1"),
    ],
)
def test_place_rejects_unknown_flow_numerology_and_slot(arguments, expected_message):
    grid = Grid(sb3_nr.load_scenario(make_scenario(make_ue((1, 10)))))
    with pytest.raises(InputError, match=expected_message):
        grid.place(*arguments)


def test_example_scheduler_loads_by_name(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    result = schedule("paper-3", "slicing_scheduler:tightest_first")
    assert check("paper-3", result).slas_met == 20


@pytest.mark.parametrize(
    "options",
    [{"scheduler": "gredy"}, {"scheduler": "edf", "tries": 2}, {"tries": 0}, {"time_limit_s": 1}, {"seed": -1}],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(InputError):
        schedule("paper-1", **options)


def test_cli_schedule_output_is_accepted_by_cli_check(tmp_path):
    scheduled = run_cli("schedule", "paper-4", "--json", "--plot", tmp_path / "grid.png")
    document = json.loads(scheduled.stdout)
    assert document["scheduler"] == "learned"
    assert document["slas_met"] == 20
    assert (tmp_path / "grid.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "valid.json").write_text(scheduled.stdout)
    assert run_cli("check", "paper-4", tmp_path / "valid.json").returncode == 0
    (tmp_path / "invalid.json").write_text(json.dumps({"allocations": document["allocations"] * 2}))
    rejected = run_cli("check", "paper-4", tmp_path / "invalid.json")
    assert rejected.returncode == 1
    assert "overlap" in rejected.stdout


def test_cli_reports_missing_scenario_on_stderr():
    completed = run_cli("headroom", "missing.yml", "--json")
    assert completed.returncode == 2
    assert completed.stdout == ""
    assert "missing.yml" in completed.stderr


def test_markup_in_names_is_escaped_in_table_and_plot(tmp_path):
    name = r"[red]é[/x] $\oops{$"
    scenario = make_scenario({"name": name, "mcs": 9, "slices": [{"name": name, "rate_mbps": 1, "latency_ms": 0.5}]})
    (tmp_path / "scenario.json").write_text(json.dumps(scenario))
    completed = run_cli("schedule", "scenario.json", "--plot", "grid.svg", cwd=tmp_path, check=True)
    assert completed.stdout.count(name) == 2


def test_scheduling_does_not_import_torch():
    code = "import sys, sb3_nr; sb3_nr.schedule('paper-4'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_maximum_size_scenario_is_scheduled():
    document = make_scenario(make_ue((0.1, 100), (0.01, 5), count=2048), bandwidth_mhz=400, window_ms=20)
    scenario = sb3_nr.load_scenario(document)
    result = schedule(scenario)
    assert np.all(result.met)
    assert check(scenario, result).valid


def test_edf_preserves_ue_time_and_rows_for_long_slots():
    def make_sla(prb_count):
        return nr.compute_tbs(16, prb_count) / 1000, 1

    # Of the 106 rows, a full short slot would take those that the second UE requires. One long TB for the first UE's
    # first slice would leave no time for its second.
    two_slice_ue = make_ue(make_sla(12), make_sla(2))
    long_slot_ue = make_ue(make_sla(50), numerologies=[0])
    scenario = make_scenario(two_slice_ue, long_slot_ue, numerologies=[0, 1, 2, 3])
    assert schedule(scenario, "edf", leftovers=False).slas_met == 3


def test_edf_headroom_is_close_to_learned_on_random_scenarios():
    scenarios = [random_scenario(seed, "tune", ues=(1, 30)) for seed in range(20)]
    assert np.mean([headroom(scenario, "edf").headroom / headroom(scenario).headroom for scenario in scenarios]) > 0.95
