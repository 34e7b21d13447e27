"""The warm-up, the coverage of traces, and flows that offer no data."""

import json
import math

import numpy as np
import pandas as pd
import pytest

from sb3_nr import simulate
from sb3_nr._utils.errors import InputError
from sb3_nr.evaluation.run_length import resolve_run_length
from sb3_nr.evaluation.simulation import SimulationInterrupted
from sb3_nr.evaluation.simulation_result import Simulation
from sb3_nr.scenario import load_scenario

CARRIER = {"bandwidth_mhz": 10, "numerology": 0}


def create_scenario(sla, ue_keys=None, **keys):
    return CARRIER | {"ues": [{"slices": [sla], **(ue_keys or {"mcs": 10})}], **keys}


def write_csv(path, header, rows):
    path.write_text("\n".join([header, *(f"{time_s},{value}" for time_s, value in rows)]))
    return str(path)


@pytest.mark.parametrize("rate_mbps", [1, 4])  # the second overloads the cell, so that buffers overflow too
def test_logs_and_counts_hold_only_packets_that_arrive_after_the_warmup(rate_mbps, tmp_path):
    sla = {"latency_ms": 8, "traffic": {"rate_mbps": rate_mbps, "buffer_bytes": 30_000}}
    scenario = create_scenario(sla, {"count": 4, "channel": {"snr_db": 10}}, tdd="DDDSU")
    result = simulate(scenario, "pf", duration_s=0.4, warmup_s=0.302, logs=tmp_path)
    packets = pd.read_csv(tmp_path / "packets.csv")
    grants = pd.read_csv(tmp_path / "grants.csv")
    cell = result.cell

    assert (result.warmup_s, result.duration_s) == (0.305, 0.4)
    assert set(grants.start_ms % 5) == {0, 1, 2, 3}
    assert grants.start_ms.between(0, 399).all()
    assert result.timeline["time_ms"].tolist() == list(range(400))
    assert result.timeline["throughput_mbps"].mean() == pytest.approx(cell["throughput_mbps"])
    assert cell["prb_share"] == pytest.approx(grants.prbs.sum() / (52 * 320))
    assert cell["block_error_rate"] == pytest.approx(1 - grants[grants.transmission == 1].decoded.mean())

    assert (cell["packets"], cell["dropped_packets"]) == (len(packets), packets.dropped.sum())
    assert cell["arrived_bits"] == 8 * packets.bytes.sum()
    assert 0 <= cell["queued_bits"] == cell["arrived_bits"] - cell["delivered_bits"] - cell["dropped_bits"]
    delays_ms = packets.delivered_ms - packets.arrival_ms
    assert cell["packet_delay_mean_ms"] == pytest.approx(delays_ms.mean())
    assert cell["packet_delay_max_ms"] == pytest.approx(delays_ms.max())
    assert result.delay_histograms["slice 0"]["packets"].sum() == delays_ms.count()
    is_overdue = delays_ms.isna() & ((packets.arrival_ms + 8 < 400) | (packets.dropped == 1))
    assert cell["late_packets"] == (delays_ms > 8).sum() + is_overdue.sum()

    simulate(scenario, "pf", duration_s=0.4, warmup_s=0, logs=tmp_path / "cold")
    cold_arrivals_ms = pd.read_csv(tmp_path / "cold/packets.csv").arrival_ms
    assert sorted(packets.arrival_ms) == pytest.approx(sorted(cold_arrivals_ms))


def test_cell_that_serves_only_its_backlog_has_the_throughput_of_a_full_buffer():
    overload = {"latency_ms": 10, "traffic": {"rate_mbps": 100, "buffer_bytes": 10**8}}
    cell = simulate(create_scenario(overload), "pf", duration_s=0.2).cell
    full_buffer = simulate(create_scenario({"traffic": {"pattern": "full-buffer"}}), "pf", duration_s=0.2).cell
    assert cell["throughput_mbps"] == pytest.approx(full_buffer["throughput_mbps"], rel=0.01)
    assert cell["backlog_delivered_bits"] == pytest.approx(0.2e6 * cell["throughput_mbps"])
    assert (cell["delivered_bits"], cell["late_share"], cell["met"]) == (0, 1, False)


def test_default_warmup_depends_only_on_the_deadlines_and_the_frame():
    def get_warmup_s(latency_ms, count, load, **keys):
        sla = {"latency_ms": latency_ms, "rate_mbps": 1}
        scenario = load_scenario(create_scenario(sla, {"count": count, "mcs": 10}) | keys)
        return resolve_run_length(scenario, load=load).warmup_s

    assert get_warmup_s(10, 1, 1.0) == get_warmup_s(10, 500, 30.0) == 0.5
    assert get_warmup_s(1000, 1, 1.0) == 2.5
    assert get_warmup_s(10, 1, 1.0, tdd="DDDDDSU") == pytest.approx(0.504)
    assert get_warmup_s(10, 1, 1.0, numerology=None, window_ms=10) == 0.1
    assert get_warmup_s(20, 1, 1.0, numerology=None, window_ms=1) == 0.05


@pytest.mark.parametrize("warmup_s", [-1, math.nan, math.inf])
def test_invalid_warmup_is_rejected(warmup_s):
    with pytest.raises(InputError, match="warmup_s must be from 0"):
        simulate("busy-cell", "pf", warmup_s=warmup_s)


def test_user_scheduler_runs_in_the_warmup_and_ctrl_c_there_gives_no_result():
    def raise_interrupt(offer):
        raise KeyboardInterrupt

    with pytest.raises(SimulationInterrupted) as interruption:
        simulate("busy-cell", raise_interrupt)
    assert interruption.value.result is None


def test_warmup_is_stored_with_the_result(tmp_path):
    result = simulate("busy-cell", "pf", duration_s=0.01, warmup_s=0.02)
    path = tmp_path / "result.json"
    path.write_text(json.dumps(result.to_dict() | {"timeline": {}, "delay_histograms": {}}))
    loaded = Simulation.load_json(path)
    assert (loaded.warmup_s, loaded.cell) == (0.02, result.cell)


@pytest.mark.parametrize(("trace_s", "expected_duration_s"), [(12, 12), (600, 60)])
def test_default_run_covers_a_channel_trace(trace_s, expected_duration_s, tmp_path):
    """The UE is in coverage in the trace's first and last sixth."""
    cqis = [9 if index * 6 // trace_s in (0, 5) else 0 for index in range(trace_s)]
    channel = {"trace": write_csv(tmp_path / "drive.csv", "time_s,cqi", enumerate(cqis))}
    scenario = create_scenario({"traffic": {"pattern": "full-buffer"}}, {"channel": channel}, target_bler=0)
    result = simulate(scenario, "pf")
    assert result.duration_s == expected_duration_s
    assert result.cell["prb_share"] == pytest.approx(1 / 3, abs=0.01)
    assert result.timeline["throughput_mbps"][[0, -1]].all()
    assert any("segments" in note for note in result.notes) == (trace_s > 60)


def test_capture_starts_after_the_warmup_and_is_replayed_once(tmp_path):
    times_s = np.arange(0, 3, 0.01).round(2)
    sizes_bytes = 100 + np.arange(len(times_s))
    capture = write_csv(tmp_path / "capture.csv", "time_s,length", zip(times_s, sizes_bytes, strict=True))
    simulate(create_scenario({"traffic": {"trace": capture}}), "pf", logs=tmp_path)
    packets = pd.read_csv(tmp_path / "packets.csv")
    assert packets.bytes.tolist() == sizes_bytes.tolist()
    assert packets.arrival_ms.tolist() == pytest.approx(1000 * times_s)


def test_long_capture_is_covered_by_evenly_spaced_segments(tmp_path):
    """Each packet's size gives the second in which it was captured."""
    rows = [(index / 4 + 0.1, 100 + index // 4) for index in range(4 * 300)]
    capture = write_csv(tmp_path / "capture.csv", "time_s,length", rows)
    simulate(create_scenario({"traffic": {"trace": capture}}), "pf", logs=tmp_path)
    packets = pd.read_csv(tmp_path / "packets.csv")
    assert len(packets) == pytest.approx(4 * 60, abs=2)
    np.testing.assert_allclose(packets.bytes - 100, 5 * packets.arrival_ms / 1000, atol=5)


def test_met_is_null_without_data_and_a_full_buffer_is_evaluated_by_its_rate():
    idle = {"name": "idle", "rate_mbps": 1e-6, "latency_ms": 10, "traffic": {"rate_mbps": 1e-6}}
    full_buffer = {"name": "full", "rate_mbps": 1, "traffic": {"pattern": "full-buffer"}}
    ues = [{"channel": {"snr_db": snr_db}, "slices": [idle, full_buffer]} for snr_db in (-30, 20)]
    result = simulate(CARRIER | {"ues": ues}, "pf", duration_s=0.1)
    assert [flow["met"] for flow in result.flows] == [None, False, None, True]
    assert [(row["met"], row["sla_met_share"]) for row in result.slices] == [(None, None), (False, 0.5)]
    assert result.cell["sla_met_share"] == 0.5
