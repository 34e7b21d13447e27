"""`simulate` and its command: output, interruption, memory and stored files."""

import csv
import json
import os
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from sb3_nr import load_scenario, simulate
from sb3_nr._utils.errors import InputError
from sb3_nr.cli.main import app
from sb3_nr.evaluation.simulation_plot import plot_simulation
from sb3_nr.evaluation.simulation_result import Simulation

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
MARKUP_NAME = "=1+$\\frac{$ [bold]"


def run_cli(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False)


def interrupt_at_slot_700(offer):
    print("scheduler output")
    if offer.slot >= 700:
        raise KeyboardInterrupt
    return 0


@pytest.mark.parametrize("scenario", ["mixed-cell", "paper-traffic-2"])
def test_json_has_documented_keys_and_rows_sum_to_cell(scenario):
    document = json.loads(run_cli(scenario, "--scheduler", "round-robin", "--duration-s", 0.3, "--json").stdout)
    for key in ("hol_delay_ms", "packet_delay_mean_ms", "packet_delay_p99_ms", "throughput_mbps", "fairness"):
        assert document[key] > 0
    assert 0 <= document["drop_share"] < 1
    for rows in (document["slices"], document["ues"]):
        assert sum(row["throughput_mbps"] for row in rows) == pytest.approx(document["throughput_mbps"])
    rates = [ue["throughput_mbps"] for ue in document["ues"]]
    assert document["fairness"] == pytest.approx(sum(rates) ** 2 / (len(rates) * sum(rate**2 for rate in rates)))


def test_output_files_escape_names_and_archive_previous_run(tmp_path):
    ues = [{"name": name, "channel": {"snr_db": 9}, "traffic": {"rate_mbps": 3}} for name in (MARKUP_NAME, "plain")]
    (tmp_path / "cell.json").write_text(json.dumps({"kind": "cell", "bandwidth_mhz": 10, "numerology": 0, "ues": ues}))
    output_directory = tmp_path / "out"
    assert (
        "[bold]"
        in run_cli(tmp_path / "cell.json", "--scheduler", "pf", "--duration-s", 0.2, "--out", output_directory).stdout
    )
    first_result = (output_directory / "result.json").read_text()
    with (output_directory / "ues.csv").open() as file:
        assert next(csv.DictReader(file))["name"] == f"'{MARKUP_NAME}"
    assert len((output_directory / "timeline.csv").read_text().splitlines()) == 201
    run_cli(tmp_path / "cell.json", "--scheduler", "pf", "--duration-s", 0.1, "--out", output_directory)
    assert next(output_directory.glob("earlier/*/result.json")).read_text() == first_result
    assert Simulation.load_json(output_directory / "result.json").duration_s == 0.1


def test_invalid_plot_suffix_is_rejected_before_running(tmp_path):
    with pytest.raises(InputError, match="must end in"):
        run_cli(
            "busy-cell", "--scheduler", f"{__name__}:interrupt_at_slot_700", "--load", 1e9, "--plot", tmp_path / "a.doc"
        )


def test_interrupted_run_returns_partial_result(tmp_path):
    low_load_arguments = ["busy-cell", "--load", 0.1, "--warmup-s", 0.1, "--json"]
    invocation = run_cli(
        *low_load_arguments, "--scheduler", f"{__name__}:interrupt_at_slot_700", "--duration-s", 1000, "--out", tmp_path
    )
    document = json.loads(invocation.stdout)
    assert (invocation.exit_code, document["interrupted"]) == (130, True)
    assert document["duration_s"] == pytest.approx(0.25, abs=0.005)
    expected = simulate("busy-cell", lambda offer: 0, duration_s=document["duration_s"], warmup_s=0.1, load=0.1)
    saved = Simulation.load_json(tmp_path / "result.json")
    assert saved.cell["delivered_bits"] == expected.cell["delivered_bits"]
    assert saved.timeline["throughput_mbps"].tolist() == expected.timeline["throughput_mbps"].tolist()


@pytest.mark.parametrize(("scenario", "scheduler"), [("busy-cell", "pf"), ("paper-traffic-2", "greedy")])
def test_memory_is_bounded_with_logs(scenario, scheduler, tmp_path):
    peak_bytes = []
    for step_count in (10, 1100, 4400):
        tracemalloc.start()
        duration_s = step_count * load_scenario(scenario).step_ms / 1000
        simulate(scenario, scheduler, duration_s=duration_s, logs=tmp_path / str(step_count))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.25 * peak_bytes[1]


def test_overloaded_cell_output_fits_screen_and_lists_missed_slas():
    lines = run_cli("factory-tdd", "--scheduler", "max-cqi", "--load", 3, "--duration-s", 0.1).stdout.splitlines()
    assert len(lines) < 45
    assert any(line.startswith("control: too few packets") for line in lines)
    assert any("flows miss their SLA" in line for line in lines)
    assert sum(" NO " in line for line in lines) == 5


def test_command_writes_logs_beside_report_and_keeps_user_files(tmp_path):
    arguments = "xr-office", "--duration-s", 0.05, "--out", tmp_path, "--logs"
    run_cli(*arguments)
    run_cli(*arguments, "--seed", 1)
    with (tmp_path / "packets.csv").open() as file:
        assert len(list(csv.DictReader(file))) == Simulation.load_json(tmp_path / "result.json").cell["packets"] > 0
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["earlier"]
    assert len(list(tmp_path.glob("earlier/*/grants.csv"))) == 1
    (tmp_path / "cell.csv").write_text("time,cqi")
    with pytest.raises(InputError, match=r"cell\.csv"):
        run_cli(*arguments, "--duration-s", 1e5)
    with pytest.raises(InputError, match="--out"):
        run_cli("xr-office", "--logs")


def test_layout_result_has_positions_and_reloads(tmp_path):
    simulate("uma-7", "pf", duration_s=0.02).save(tmp_path)
    stored = Simulation.load_json(tmp_path / "result.json")
    assert len(stored.cells) == 21
    assert {"cell", "coupling_loss_db", "geometry_sinr_db"} <= stored.ues[0].keys()
    assert len(plot_simulation(stored).axes) == 5


def test_format_1_sla_met_share_is_migrated():
    stored = json.loads((FIXTURES / "slicing-result.json").read_text())
    loaded = Simulation.load_json(FIXTURES / "slicing-result.json")
    row_pairs = [(stored, loaded.cell), (stored["slices"][1], loaded.slices[1]), (stored["ues"][0], loaded.ues[0])]
    for old_row, new_row in row_pairs:
        assert new_row["window_sla_met_share"] == old_row["sla_met_share"]
        assert "sla_met_share" not in new_row
    assert loaded.build_tables()
    plot_simulation(loaded).canvas.draw()


def test_format_2_files_load():
    stored = json.loads((FIXTURES.with_name("v2") / "result.json").read_text())
    loaded = Simulation.load_json(FIXTURES.with_name("v2") / "result.json")
    assert loaded.to_dict().items() <= (stored | {"warmup_s": 0}).items()
    assert len(load_scenario(FIXTURES.with_name("v2") / "scenario.yml").flows) == len(stored["flows"])


def test_run_without_packets_has_result_and_plot():
    ues = [{"channel": {"cqi": 5}, "traffic": {"rate_mbps": 0}}]
    result = simulate({"kind": "cell", "bandwidth_mhz": 5, "numerology": 0, "ues": ues}, "pf", duration_s=1e-6)
    assert (result.duration_s, result.cell["packet_delay_mean_ms"], result.cell["drop_share"]) == (0.001, None, 0)
    plot_simulation(result).canvas.draw()


@pytest.mark.parametrize(
    "arguments",
    [
        {"duration_s": 0},
        {"duration_s": float("nan")},
        {"load": -1},
        {"seed": -1},
        {"scheduler": "greedy"},
        {"tries": 2},
    ],
)
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        simulate("busy-cell", **arguments)


def test_load_above_flow_limit_is_rejected():
    ues = [{"channel": {"cqi": 5}, "traffic": {"rate_mbps": 1000}}]
    with pytest.raises(InputError, match="a load of 200 makes a flow's rate_mbps 200,000"):
        simulate({"kind": "cell", "bandwidth_mhz": 5, "numerology": 0, "ues": ues}, load=200)


def test_learned_runs_without_torch_or_pandas():
    code = (
        "import sys, sb3_nr; sb3_nr.simulate('busy-cell', duration_s=0.01); print({'torch', 'pandas'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_format_1_files_load():
    stored = Simulation.load_json(FIXTURES / "cell-result.json")
    current = simulate(FIXTURES / "cell.yml", stored.scheduler, duration_s=stored.duration_s, seed=stored.seed)
    assert stored.to_dict().keys() <= current.to_dict().keys()
    assert stored.ues[2]["arrived_bits"] == current.ues[2]["arrived_bits"] > 0  # a replayed capture
    assert stored.timeline["time_ms"].tolist() == current.timeline["time_ms"].tolist()
    plot_simulation(stored).canvas.draw()


def test_files_are_saved_when_stdout_is_closed(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", "from sb3_nr.cli.main import main; main()", "simulate", "busy-cell"]
    options = ["--scheduler", "pf", "--duration-s", "0.01", "--out", tmp_path, "--plot", tmp_path / "plot.png"]
    subprocess.run([*command, *options], stdout=writer)
    os.close(writer)
    assert {"result.json", "report.md", "plot.png"} <= {path.name for path in tmp_path.iterdir()}


def test_seed_controls_global_generators_and_restores_caller_state():
    def get_first_samples(seed, caller_seed):
        samples = []

        def record_samples(offer):
            samples.append((random.random(), np.random.rand()))
            return 0

        random.seed(caller_seed)
        np.random.seed(caller_seed)
        simulate("busy-cell", record_samples, duration_s=0.005, seed=seed)
        assert random.random() == random.Random(caller_seed).random()
        assert np.random.rand() == np.random.RandomState(caller_seed).rand()
        return samples[0]

    samples = get_first_samples(1, caller_seed=7)
    assert get_first_samples(1, caller_seed=8) == samples
    assert get_first_samples(2, caller_seed=7) != samples


def test_tries_and_time_limit_reach_window_scheduler():
    options = "factory", "--scheduler", "greedy", "--duration-s", 0.02, "--load", 2, "--json"
    single_try = json.loads(run_cli(*options, "--tries", 1).stdout)
    many_tries = json.loads(run_cli(*options, "--tries", 100).stdout)
    assert (single_try["tries"], many_tries["tries"]) == (1, 100)
    assert single_try["ues"] != many_tries["ues"]
    with pytest.raises(InputError, match="applies only to optimal"):
        run_cli(*options, "--time-limit-s", 1)
