"""`capacity` by simulation, against a closed form and against independent seeds."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from sb3_nr import InputError, capacity, load_scenario, nr, simulate
from sb3_nr.cli.main import app
from sb3_nr.evaluation.capacity_result import Capacity

SHORT_RUNS = {"seeds": 2, "duration_s": 0.3, "warmup_s": 0.1, "workers": 1}
IDEAL_LINK = {"target_bler": 0, "re_per_prb": 144, "l2_headers": False}
SLOT_US = 500
TBS_BITS = nr.compute_tbs(15, 51, re_per_prb=144)


def create_scenario(sla, channel=None, **settings):
    ues = [{"name": "sensor", "count": 3, "channel": channel or {"snr_db": 12}, "slices": [{"name": "data", **sla}]}]
    return {"bandwidth_mhz": 20, "numerology": 1, "ues": ues, **settings}


def test_one_ue_per_slot_carries_one_periodic_flow_per_slot_of_period():
    traffic = {"rate_mbps": 0.08, "packet_bytes": 100, "pattern": "periodic"}
    scenario = create_scenario({"latency_ms": 10, "traffic": traffic}, {"cqi": 9})
    result = capacity(scenario | {"max_ues_per_slot": 1, "target_bler": 0}, "edf", satisfied=1, **SHORT_RUNS)
    assert 19 <= result.count <= 20
    assert (result.upper_bound, result.limit) == (None, "data: more UEs wait than max_ues_per_slot allows")
    assert result.remedy.startswith("a higher max_ues_per_slot")
    two_ue_result = capacity(scenario | {"max_ues_per_slot": 2, "target_bler": 0}, "edf", satisfied=1, **SHORT_RUNS)
    assert two_ue_result.count >= 38


def test_load_search_finds_rate_that_fills_carrier():
    scenario = create_scenario(
        {"latency_ms": 20, "traffic": {"rate_mbps": 2, "pattern": "periodic"}}, {"cqi": 9}, **IDEAL_LINK
    )
    result = capacity(scenario, "max-weight", by="load", satisfied=0.7, seeds=2, workers=1)
    assert result.load == pytest.approx(TBS_BITS / SLOT_US / 6, rel=0.03)
    assert (result.count, result.limit) == (None, "data: the carrier is full")


@pytest.mark.parametrize(("reliability", "pooled"), [(0.98, False), (0.999, True)])
def test_capacity_holds_on_independent_seeds_and_20_percent_more_fails(reliability, pooled):
    sla = {"latency_ms": 12, "reliability": reliability, "traffic": {"rate_mbps": 2, "packet_bytes": 500}}
    scenario = load_scenario(create_scenario(sla, tdd="DDDSU"))
    result = capacity(scenario, "edf", duration_s=0.5, workers=1)
    assert [row["pooled"] for row in result.slices] == [pooled]
    assert bool(result.notes) == pooled

    def is_passing(count):
        runs = [
            simulate(scenario.with_count(0, count), "edf", duration_s=0.5, seed=seed).cell for seed in range(200, 220)
        ]
        if pooled:
            return np.mean([run["late_share"] for run in runs]) <= 1 - reliability
        return np.mean([run["sla_met_share"] for run in runs]) >= 0.95

    assert is_passing(result.count)
    assert not is_passing(round(1.2 * result.count) + 1)


def test_weak_channel_has_zero_capacity():
    scenario = create_scenario({"latency_ms": 2, "traffic": {"rate_mbps": 0.5}}, {"snr_db": -12})
    result = capacity(scenario, "edf", **SHORT_RUNS)
    assert (result.count, result.limit) == (0, "data: the channel is too weak")
    assert (result.best_share, result.interval) == (0, (0, 0))
    result.create_figure().canvas.draw()


def test_weak_channel_does_not_pass_at_a_load_without_packets():
    scenario = create_scenario({"latency_ms": 2, "traffic": {"rate_mbps": 0.5}}, {"snr_db": -12})
    result = capacity(scenario, "edf", by="load", **SHORT_RUNS)
    assert (result.load, result.limit) == (0, "data: the channel is too weak")


def create_layout_scenario(group, sectors=1):
    sla = {"name": "data", "latency_ms": 40, "traffic": {"rate_mbps": 0.4, "packet_bytes": 500, "pattern": "periodic"}}
    layout = {"model": "umi", "sites": 1, "sectors": sectors, "indoor_share": 0, "site_distance_m": 80}
    return {"bandwidth_mhz": 5, "numerology": 0, "layout": layout, "ues": [group | {"slices": [sla]}]}


def test_count_in_the_file_has_no_effect_and_every_point_has_enough_flows():
    low, high = (capacity(create_layout_scenario({"count": count}), "pf", **SHORT_RUNS) for count in (1, 500))
    assert low == high
    assert 0 < low.interval[0] <= low.count <= low.interval[1]
    for row in low.points:
        assert 0 <= row["sla_met_share_interval"][0] <= row["sla_met_share"] <= row["sla_met_share_interval"][1] <= 1
        assert row["flows"] >= 20 or (row["resolved"] and not row["passes"])
    assert low.slices[0]["flows"] >= 80


def test_count_per_cell_is_varied_where_the_file_has_it():
    result = capacity(create_layout_scenario({"count_per_cell": 1}, sectors=3), "pf", satisfied=0.7, **SHORT_RUNS)
    document = result.to_dict()
    assert document["count"] == 3 * document["count_per_cell"] > 3
    assert all(row["count"] == 3 * row["count_per_cell"] for row in document["points"])
    assert result.create_figure().axes[0].get_xlabel().endswith("count_per_cell")


@pytest.mark.parametrize("reliability", [0.9, 0.999])
def test_uncovered_ues_fail_low_counts_but_do_not_end_the_search(reliability):
    """One UE in each slot carries 80 flows with a period of 80 slots, of which 3 may be missed from 60 on."""
    sla = {"latency_ms": 40, "reliability": reliability, "traffic": {"period_ms": 40, "packet_bytes": 50}}
    scenario = create_scenario(sla, {"cqi": 9}, max_ues_per_slot=1, target_bler=0)
    scenario["ues"].append(scenario["ues"][0] | {"name": "remote", "channel": {"cqi": 0}})
    result = capacity(scenario, "edf", group="sensor", **SHORT_RUNS | {"duration_s": 1.5})
    assert 79 <= result.count <= 81
    assert result.slices[0]["pooled"] == (reliability == 0.999)
    assert result.limit == "data: more UEs wait than max_ues_per_slot allows"
    expected_label = "pooled late packets" if result.slices[0]["pooled"] else "share of flows met"
    assert result.create_figure().axes[0].get_ylabel().startswith(expected_label)


def test_best_share_is_reported_if_no_count_passes():
    scenario = create_scenario({"latency_ms": 20, "traffic": {"rate_mbps": 2}}, {"cqi": 9}, target_bler=0)
    scenario["ues"].append(scenario["ues"][0] | {"name": "remote", "channel": {"cqi": 0}})
    result = capacity(scenario, "edf", group="sensor", **SHORT_RUNS)
    best_count = result.slices[0]["count"]
    assert (result.count, result.limit) == (0, "data: the channel is too weak")
    assert result.best_share == pytest.approx(best_count / (best_count + 3))
    assert result.best_share > 0.8


@pytest.mark.parametrize("reliability", [0.99, 0.99999])
@pytest.mark.parametrize("outage_start_s", [0.5, 2.5])
def test_outage_anywhere_in_a_trace_is_seen(tmp_path, reliability, outage_start_s):
    times_s = np.arange(30) / 10
    snrs_db = np.where((times_s >= outage_start_s) & (times_s < outage_start_s + 0.3), -20, 20)
    np.savetxt(tmp_path / "snr.csv", np.c_[times_s, snrs_db], "%g", ",", header="time_s,snr_db", comments="")
    sla = {"latency_ms": 20, "reliability": reliability, "traffic": {"period_ms": 5, "packet_bytes": 50}}
    scenario = create_scenario(sla, {"trace": str(tmp_path / "snr.csv")}, numerology=0, target_bler=0)
    scenario["ues"][0]["count"] = 1
    assert capacity(scenario, "edf", by="load", seeds=2, workers=1).load == 0


def test_note_names_a_higher_count_whose_means_meet_the_slas():
    def create_row(count, share):
        verdict = {"passes": count == 10, "resolved": count in (10, 80), "criterion": "sla_met_share"}
        return verdict | {"count": count, "slice": "data", "sla_met_share": share, "pooled": False}

    points = [create_row(10, 0.98), create_row(20, 0.96), create_row(40, 0.94), create_row(80, 0.5)]
    [note] = Capacity("pf", "count", "sensor", 10, {"satisfied": 0.95}, points).notes
    assert note.startswith("At a count of 20 the means meet the SLAs")


def test_pickled_result_of_format_2_opens_with_its_remedy():
    result = pickle.loads((Path(__file__).parents[1] / "fixtures/v2/capacity.pkl").read_bytes())
    assert (result.count, result.limit) == (3, "data: the carrier is full")
    assert result.to_dict()["remedy"].startswith("more bandwidth_mhz, more slots of its direction in tdd")
    result.create_figure().canvas.draw()


def test_description_of_a_layout_has_the_interval_per_cell():
    result = Capacity("pf", "count", "headset", 147, {}, [], interval=(147, 252), cell_count=21)
    assert result.describe_value().endswith("(147 to 252 at 95% confidence), or 7 (7 to 12) in each of 21 cells")


def test_command_matches_api_on_two_workers_and_writes_plot(tmp_path):
    scenario = create_scenario({"latency_ms": 10, "traffic": {"rate_mbps": 5}})
    (tmp_path / "cell.json").write_text(json.dumps(scenario))
    arguments = ["capacity", str(tmp_path / "cell.json"), "--seeds", "2", "--duration-s", "0.3", "--warmup-s", "0.1"]
    invocation = CliRunner().invoke(app, [*arguments, "--workers", "2", "--json", "--plot", str(tmp_path / "plot.svg")])
    document = json.loads(invocation.stdout)
    assert document["points"] == capacity(scenario, **SHORT_RUNS).points
    assert (document["limit_slice"], document["upper_bound"]) == ("data", None)
    assert (tmp_path / "plot.svg").stat().st_size
    assert f"carries {document['count']} of sensor" in CliRunner().invoke(app, [*arguments, "--workers", "1"]).stdout


@pytest.mark.parametrize(
    ("scenario", "arguments", "message"),
    [
        ("busy-cell", {}, "no SLA"),
        ("factory-tdd", {}, "group"),
        ("factory-tdd", {"by": "load", "group": "robot"}, "group"),
        ("xr-office", {"satisfied": 95}, "satisfied"),
        ("xr-office", {"seeds": 0}, "seeds"),
        ("xr-office", {"warmup_s": -1}, "warmup_s"),
        (create_scenario({"latency_ms": 5, "traffic": {"rate_mbps": 0}}), SHORT_RUNS, "no flow with an SLA offered"),
        ("xr-office", {"one_window": True}, "window_ms"),
        ("paper-1", {"scheduler": "optimal"}, "one-window"),
    ],
)
def test_invalid_arguments_are_rejected(scenario, arguments, message):
    with pytest.raises(InputError, match=message):
        capacity(scenario, **arguments)


def test_growing_queue_is_detected_despite_long_deadline():
    scenario = create_scenario({"latency_ms": 2000, "traffic": {"rate_mbps": 2}}, {"cqi": 9}, **IDEAL_LINK)
    result = capacity(scenario, "max-weight", satisfied=0.8, seeds=2, duration_s=2, warmup_s=0, workers=1)
    assert result.count == pytest.approx(TBS_BITS / SLOT_US / 2, abs=1)
    assert result.limit == "data: the carrier is full"

    overloaded = load_scenario(scenario).with_count(0, 2 * result.count)
    assert simulate(overloaded, "max-weight").cell["sla_met_share"] == 0
    assert "may be growing" in simulate(overloaded, "max-weight", duration_s=1).notes[0]


def test_uplink_gbr_flow_is_met_despite_scheduling_request_delay():
    scenario = create_scenario({"direction": "up", "rate_mbps": 0.5}, tdd="DDDSU", sr_period_slots=80)
    assert all(simulate(scenario, seed=seed).cell["met"] for seed in range(8))
