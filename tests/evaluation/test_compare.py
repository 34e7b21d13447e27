"""`compare` and its command: statistics, failures, reports and stored files."""

import csv
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import sb3_nr
from sb3_nr._utils.errors import InputError
from sb3_nr.evaluation.comparison_results import Comparison

SCENARIO = """
kind: cell
bandwidth_mhz: 10
numerology: 1
ues:
  - {count: 3, channel: {snr_db: 12}, traffic: {rate_mbps: 3}}
  - {channel: {trace: drive.csv}, traffic: {rate_mbps: 2}}
"""
SCHEDULER_SOURCE = """
import numpy as np

call_count = 0

def choose_randomly(offer):
    global call_count
    call_count += 1
    print("scheduler output")
    return (call_count + np.random.randint(2)) % len(offer.ues)

def raise_error(offer):
    return 1 // 0
"""


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    """A working directory with a scenario, its trace, a model and a module of schedulers."""
    (tmp_path / "cells").mkdir()
    (tmp_path / "cells/town.yml").write_text(SCENARIO)
    (tmp_path / "cells/drive.csv").write_text("time_s,cqi\n0,9\n0.02,13\n1,11\n")
    (tmp_path / "mine.py").write_text(SCHEDULER_SOURCE)
    (tmp_path / "model.zip").write_bytes(sb3_nr.pretrained("NRQoS-v0").read_bytes())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


COMMAND = [sys.executable, "-P", "-c", "from sb3_nr.cli.main import main; main()", "compare"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def run_cli(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)


def compare_town(**options):
    schedulers = ["pf", "model.zip", "mine:choose_randomly", lambda offer: int(offer.queued_bits.argmax())]
    result = sb3_nr.compare("cells/town.yml", schedulers, seeds=3, loads=[1, 2], duration_s=0.05, **options)
    assert (len(result.runs), result.failures) == (24, [])
    return result.runs


def test_results_are_equal_on_one_worker_two_workers_ray_and_simulate(project_directory, ray_address):
    runs = compare_town(workers=1)
    assert compare_town(workers=2) == runs
    assert compare_town(ray_address=ray_address) == runs
    expected = sb3_nr.simulate("cells/town.yml", "pf", duration_s=0.05, seed=2, load=2).to_dict()
    (run,) = (run for run in runs if (run["scheduler"], run["seed"], run["load"]) == ("pf", 2, 2))
    assert run["hol_delay_ms"] == expected["hol_delay_ms"]


def test_static_slicing_scenario_is_evaluated_on_one_window_and_headroom():
    result = sb3_nr.compare("paper-1", {"candidate": "greedy", "baseline": "random"}, seeds=3, loads=[1, 3], workers=1)
    headrooms = [sb3_nr.headroom("paper-1", "greedy", seed=seed).headroom for seed in range(3)]
    low_load = result.summary["paper-1", 1, "candidate"]
    high_load = result.summary["paper-1", 3, "candidate"]
    assert low_load["headroom"].value.mean == pytest.approx(np.mean(headrooms))
    assert low_load["sla_met_share"].value.mean == 1 > high_load["sla_met_share"].value.mean
    assert result.summary["paper-1", 1, "baseline"]["throughput_mbps"].value.half_width > 0


def test_slicing_scenario_with_traffic_is_simulated():
    result = sb3_nr.compare("paper-traffic-1", ["greedy", "edf"], seeds=2, duration_s=0.02, workers=1)
    assert {"packet_delay_mean_ms", "sla_met_share"} <= result.summary["paper-traffic-1", 1, "edf"].keys()


def test_command_reports_failing_scheduler_and_keeps_other_results(project_directory):
    options = "cells/town.yml", "--seeds", "2", "--duration-s", "0.05", "--json"
    schedulers = "--scheduler", "mine:choose_randomly", "--scheduler", "mine:raise_error"
    process = run_cli(*options, *schedulers)
    document = json.loads(process.stdout)
    assert process.returncode == 1
    assert "mine:raise_error on cells/town.yml, load 1, seed 0 and 1 more failed: ZeroDivisionError" in process.stderr
    assert [run["scheduler"] for run in document["runs"]] == ["mine:choose_randomly"] * 2
    assert document["revision"]["source_digest"]
    assert os.getcwd() not in process.stdout
    trace = {"file": "drive.csv", "sha256": hashlib.sha256(Path("cells/drive.csv").read_bytes()).hexdigest()}
    assert document["scenarios"]["cells/town.yml"]["ues"][1]["channel"]["trace"] == trace
    assert json.loads(Path("results/compare/comparison.json").read_text()) == document
    assert "ZeroDivisionError" in Path("results/compare/report.md").read_text()

    Path("cells/drive.csv").write_text("time_s,cqi\n0,2\n1,2\n")
    assert json.loads(run_cli(*options, *schedulers[:2]).stdout)["runs"] != document["runs"]
    (archived,) = Path("results/compare/earlier").glob("*/comparison.json")
    assert json.loads(archived.read_text()) == document


def test_sigint_prints_resume_hint_and_keeps_user_files(project_directory):
    Path("out").mkdir()
    Path("out/notes.md").write_text("my notes")
    command = [*COMMAND, "cells/town.yml", "--scheduler", "pf", "--duration-s", "1e5", "--out", "out"]
    process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + 60
    while not list(Path("out").glob("jobs/*/output.log")):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    stderr = process.communicate(timeout=30)[1]
    assert process.returncode == 130
    assert "the same command runs the rest" in stderr and "Traceback" not in stderr
    assert Path("out/notes.md").read_text() == "my notes"


def test_output_directory_that_is_file_is_rejected(project_directory):
    with pytest.raises(InputError, match="is a file, not a directory"):
        sb3_nr.compare("cells/town.yml", ["pf"], out="mine.py")


def assert_summary_has_stored_values(comparison, stored_rows):
    for row, stored_row in zip(comparison.flatten_summary(comparison.summary), stored_rows, strict=True):
        assert {column: row[column] for column in stored_row} == pytest.approx(stored_row)


def test_format_1_comparison_reproduces_its_summary():
    path = FIXTURES / "v1/comparison.json"
    expected_rows = json.loads(path.read_text())["summary"]
    loaded = Comparison.load_json(path)
    assert_summary_has_stored_values(loaded, expected_rows)


@pytest.mark.parametrize(("text", "message"), [("[]", "not a comparison"), ('{"format_version": 3}', "up to 2")])
def test_load_json_rejects_other_documents(tmp_path, text, message):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(InputError, match=message):
        Comparison.load_json(tmp_path / "other.json")


def test_corrupt_model_is_input_error(project_directory):
    Path("model.zip").write_text("no zip")
    process = run_cli("cells/town.yml", "--scheduler", "model.zip", "--seeds", "3")
    assert process.returncode == 2
    assert process.stderr.count("sb3-nr:") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedulers": ["pf", "greedy"]}, "'greedy' is not a file"),
        ({"schedulers": []}, "schedulers"),
        ({"loads": [1, float("nan")]}, "a load"),
        ({"loads": [1, 5000]}, "a load must be from"),
        ({"duration_s": 0}, "duration_s"),
        ({"duration_s": 1e7}, "duration_s"),
        ({"tries": 5}, "tries: none of these"),
        ({"seeds": [1, 1]}, "each given once"),
        ({"seeds": 10**30}, "number of seeds"),
        ({"workers": 0}, "workers"),
    ],
)
def test_invalid_settings_are_rejected_before_running(options, message):
    with pytest.raises(InputError, match=message):
        sb3_nr.compare("busy-cell", **{"schedulers": ["pf"]} | options)


def create_comparison(samples, metric="hol_delay_ms"):
    runs = [
        {"scenario": "cell", "load": 1.0, "scheduler": name, "seed": seed, metric: value}
        for name, by_seed in samples.items()
        for seed, value in by_seed.items()
    ]
    settings = {"loads": [1.0], "seeds": [0], "duration_s": {"cell": 2}}
    return Comparison(runs, [], {"cell": next(iter(samples))}, [], settings, {"cell": {}}, {})


def test_paired_differences_match_scipy():
    rng = np.random.default_rng(0)
    first = rng.normal(50, 10, 8)
    second = first + rng.normal(1, 0.1, 8)
    summary = create_comparison({"a": dict(enumerate(first)), "b": dict(list(enumerate(second))[1:])}).summary
    mean, half_width = summary["cell", 1, "b"]["hol_delay_ms"].difference
    expected_interval = stats.ttest_rel(second[1:], first[1:]).confidence_interval()
    assert (mean - half_width, mean + half_width) == pytest.approx(tuple(expected_interval))


def test_intervals_on_shares_stay_within_zero_and_one():
    result = create_comparison({"a": {0: 1, 1: 1, 2: 0.7}, "b": {0: 0, 1: 0, 2: 0.3}}, "sla_met_share")
    first, second = result.to_dict()["summary"]
    half_width = stats.t.ppf(0.975, 2) * 0.1
    assert (first["low"], first["high"]) == (pytest.approx(0.9 - half_width), 1)
    assert (second["low"], second["high"]) == (0, pytest.approx(0.1 + half_width))
    assert second["difference_low"] == -1
    assert "0.90 (0.47 to 1.00)" in str(result)
    ((_, figure),) = result.create_figures("cell")
    (bars,) = figure.axes[0].collections
    assert (np.min(bars.get_segments(), axis=(0, 1))[0], np.max(bars.get_segments(), axis=(0, 1))[0]) == (0, 1)


def test_paired_differences_between_scenarios_match_scipy(tmp_path):
    slices = [{"name": name, "latency_ms": 5, "traffic": {"rate_mbps": 2}} for name in ("a", "b")]
    narrow = {"name": "narrow", "bandwidth_mhz": 10, "numerology": 0, "ues": [{"mcs": 10, "slices": slices}]}
    wide = narrow | {"name": "wide", "bandwidth_mhz": 20}
    sb3_nr.compare([narrow, wide], "pf", seeds=3, duration_s=0.1, warmup_s=0.05, paired=True, out=tmp_path, workers=1)
    result = Comparison.load_json(tmp_path / "comparison.json")

    delays_ms = [
        [
            sb3_nr.simulate(scenario, "pf", duration_s=0.1, warmup_s=0.05, seed=seed).cell["hol_delay_ms"]
            for seed in range(3)
        ]
        for scenario in (wide, narrow)
    ]
    expected_interval = tuple(stats.ttest_rel(*delays_ms).confidence_interval())
    assert result.paired_summary["wide", 1, "pf"]["hol_delay_ms"].difference.interval == pytest.approx(
        expected_interval
    )
    assert list(result.paired_slice_summary) == [("wide", 1, "pf", "a"), ("wide", 1, "pf", "b")]
    assert result.settings["warmup_s"] == {"narrow": 0.05, "wide": 0.05}
    assert "wide minus narrow: each slice" in (tmp_path / "report.md").read_text()
    with (tmp_path / "paired_summary.csv").open() as file:
        assert {(row["scenario"], row["baseline"]) for row in csv.DictReader(file)} == {("wide", "narrow")}


@pytest.mark.parametrize(
    ("scenarios", "options", "message"),
    [
        ("busy-cell", {"paired": True}, "paired: needs two or more scenarios"),
        (["busy-cell", "paper-1"], {"paired": True}, "paired: paper-1 is a single window"),
        ("paper-1", {"warmup_s": 1}, "warmup_s=1 needs a duration_s"),
    ],
)
def test_pairing_and_warmup_are_rejected_where_they_cannot_apply(scenarios, options, message):
    with pytest.raises(InputError, match=message):
        sb3_nr.compare(scenarios, **options)


def test_user_labels_are_escaped_in_reports_plots_and_csv_files(tmp_path):
    create_comparison({"=1+1": {0: 1.0}, r"a|b <i> $\no$": {0: 2.0}}).write(tmp_path)
    with (tmp_path / "runs.csv").open() as file:
        assert next(csv.DictReader(file))["scheduler"] == "'=1+1"
    assert r"a\|b \<i\> \$\\no\$" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "scenario-1.png").is_file()


def test_previous_report_is_archived_only_if_it_differs(tmp_path):
    def read_files(directory):
        return {path.name: path.read_bytes() for path in directory.glob("[!.]*.*")}

    create_comparison({"a": {0: 1.0}}).write(tmp_path)
    first_files = read_files(tmp_path)
    create_comparison({"a": {0: 1.0}}).write(tmp_path)
    assert not (tmp_path / "earlier").exists()
    (tmp_path / "notes.txt").write_text("mine")
    create_comparison({"a": {}}).write(tmp_path)  # as when every job fails: there is no plot
    (archived,) = (tmp_path / "earlier").iterdir()
    assert read_files(archived) == first_files
    assert read_files(tmp_path).keys() == first_files.keys() - {"scenario-1.png", "scenario-1.pdf"} | {"notes.txt"}


def test_load_above_flow_limit_is_rejected_before_running(tmp_path):
    ues = [{"channel": {"cqi": 5}, "traffic": {"rate_mbps": 1000}}]
    with pytest.raises(InputError, match="a load of 200"):
        sb3_nr.compare({"kind": "cell", "bandwidth_mhz": 5, "numerology": 0, "ues": ues}, loads=[200], out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_torch_generator_is_seeded_in_first_job_of_worker(project_directory):
    Path("mine.py").write_text("import torch\ndef sample_ue(offer): return int(torch.randint(len(offer.ues), ()))")
    (run,) = sb3_nr.compare("busy-cell", ["mine:sample_ue"], seeds=[3], duration_s=0.02, workers=1).runs
    expected = sb3_nr.simulate("busy-cell", "mine:sample_ue", duration_s=0.02, seed=3).cell
    assert (run["hol_delay_ms"], run["fairness"]) == (expected["hol_delay_ms"], expected["fairness"])


def test_seed_count_may_be_a_numpy_integer():
    result = sb3_nr.compare("paper-1", "edf", seeds=np.int64(2), workers=1)
    assert [run["seed"] for run in result.runs] == [0, 1]


def test_tries_are_passed_only_to_search_schedulers():
    result = sb3_nr.compare("paper-1", ["greedy", "edf"], seeds=1, tries=1, workers=1)
    assert (result.failures, result.settings["tries"]) == ([], 1)
    headrooms = [sb3_nr.headroom("paper-1", "greedy", tries=tries).headroom for tries in (1, None)]
    assert result.runs[0]["headroom"] == headrooms[0] != headrooms[1]


def test_count_sweep_reports_each_slice_and_writes_vector_plots(tmp_path):
    options = {"counts": [60, 20], "group": "robot", "seeds": 2, "duration_s": 0.1, "workers": 1}
    result = sb3_nr.compare("factory-tdd", ["pf", "tuned"], out=tmp_path, plot_format="svg", **options)
    scenario = sb3_nr.load_scenario("factory-tdd").with_count(0, 60)
    expected = [sb3_nr.simulate(scenario, "tuned", duration_s=0.1, seed=seed).slices[0] for seed in (0, 1)]
    control = result.slice_summary["factory-tdd", 60, "tuned", "control"]
    assert control["packet_delay_p99_ms"].value.mean == pytest.approx(
        sum(row["packet_delay_p99_ms"] for row in expected) / 2
    )
    assert [key[1] for key in result.summary] == [20, 20, 60, 60]
    assert "control" in str(result)
    assert {"scenario-1.svg", "scenario-1-slices.svg", "slice_runs.csv"} <= {path.name for path in tmp_path.iterdir()}
    assert Comparison.load_json(tmp_path / "comparison.json").slice_summary == result.slice_summary


def test_dtx_cycles_join_the_schedulers_and_give_a_power_plot(tmp_path):
    group = {"count_per_cell": 2, "channel": {"snr_db": 15}, "slices": [{"latency_ms": 20, "rate_mbps": 0.5}]}
    scenario = {"bandwidth_mhz": 10, "numerology": 1, "ues": [group]}
    cycle = {"period_ms": 40, "on_ms": 10}
    options = {"counts": [2, 3], "seeds": 1, "duration_s": 0.2, "workers": 1}
    result = sb3_nr.compare(scenario, ["pf"], dtx=[cycle], out=tmp_path, **options)
    expected = sb3_nr.simulate(scenario | {"dtx": cycle}, "pf", duration_s=0.2).cell
    figures = dict(result.create_figures("scenario"))
    _, dtx_curve = figures["-power"].axes[0].containers
    assert dtx_curve.get_label() == "pf, dtx 40:10"
    assert tuple(dtx_curve.lines[0].get_xydata()[0]) == (expected["late_share"], expected["relative_power"])
    (sla_axes,) = figures["-slas"].axes
    assert (sla_axes.get_xlabel(), sla_axes.get_ylabel()) == ("UE count per cell", "SLAs met (share)")
    assert b"/Type3" not in (tmp_path / "scenario-1-power.pdf").read_bytes()


@pytest.mark.parametrize(
    ("scenario", "cycle", "message"),
    [
        ("busy-cell", {"period_ms": 10, "on_ms": 20}, "on_ms must be at most period_ms=10"),
        ("busy-cell", {"period_ms": 40, "on_ms": 10.1}, "dtx.on_ms: must be a whole number of slots"),
        ("paper-1", {"period_ms": 30, "on_ms": 3}, "paper-1 needs a duration_s"),
    ],
)
def test_invalid_dtx_cycle_is_rejected_before_running(scenario, cycle, message):
    with pytest.raises(InputError, match=message):
        sb3_nr.compare(scenario, ["edf"], dtx=[cycle])


def test_user_file_with_report_name_is_rejected_before_running(tmp_path):
    (tmp_path / "runs.csv").write_text("mine")
    with pytest.raises(InputError, match=r"runs\.csv"):
        sb3_nr.compare("busy-cell", ["pf"], duration_s=1e5, out=tmp_path)


def test_format_1_sla_met_share_is_migrated():
    path = FIXTURES / "v1/comparison-of-windows.json"
    stored = json.loads(path.read_text())
    loaded = Comparison.load_json(path)
    for old_run, new_run in zip(stored["runs"], loaded.runs, strict=True):
        name = "window_sla_met_share" if old_run["scenario"] == "paper-traffic-2" else "sla_met_share"
        assert new_run == {name if key == "sla_met_share" else key: value for key, value in old_run.items()}


def test_format_2_sweep_loads_completely():
    path = FIXTURES / "v2/comparison.json"
    stored = json.loads(path.read_text())
    loaded = Comparison.load_json(path)
    assert (loaded.runs, loaded.slice_runs) == (stored["runs"], stored["slice_runs"])
    assert_summary_has_stored_values(loaded, stored["summary"])
