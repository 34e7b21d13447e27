"""An MCS option of the decision process describes the grant that its selection makes."""

import numpy as np
import pytest

import sb3_nr
from sb3_nr.cell.factory import create_engine
from sb3_nr.mac.gnb_state import INVALID_INDEX, LATEST_REPORT
from sb3_nr.scenario import Scenario
from sb3_nr.schedulers.cell.decision_process.candidates import begin_occasion
from sb3_nr.schedulers.cell.decision_process.state import create_decision_state
from sb3_nr.schedulers.cell.decision_process.steps import apply_action, prepare_decision


def create_scenario(direction, **settings):
    control = {"name": "control", "latency_ms": 1.5, "traffic": {"rate_mbps": 0.3, "packet_bytes": 50}}
    video = {"name": "video", "latency_ms": 20, "traffic": {"rate_mbps": 2}}
    slices = [sla | {"direction": direction} for sla in (control, video)]
    ues = [{"count": 5, "channel": {"snr_db": 15}, "slices": slices}]
    return {"bandwidth_mhz": 40, "numerology": 1, "ues": ues, **settings}


@pytest.mark.parametrize("direction", ["down", "up"])
@pytest.mark.parametrize("settings", [{}, {"resource_allocation": "type1"}, {"pdcch_period_symbols": 2}])
def test_margin_and_size_of_option_are_those_of_its_grant(direction, settings):
    engine = create_engine(Scenario(**create_scenario(direction, **settings)), seed=0)
    state = create_decision_state(engine.gnb)
    rng = np.random.default_rng(0)
    errors = []

    def schedule_occasion(gnb, grants):
        begin_occasion(gnb, grants, state)
        while action_count := prepare_decision(gnb, grants, state):
            action = rng.integers(action_count)
            selected_index = state.decision["selected_index"][0]
            row = state.rows[state.row_indices[action]].copy()
            apply_action(gnb, grants, state, action)
            if selected_index == INVALID_INDEX:
                continue
            link_index = gnb.flows["link_index"][state.candidates["flow_index"][selected_index]]
            link = gnb.links[link_index]
            grant = grants.links[link_index]
            estimate = state.estimates.links[link_index]
            sinrs_db = gnb.tables.cqi_sinr_db[link["profile_index"], gnb.cqi[link_index, LATEST_REPORT]]
            gain_db = np.average(sinrs_db, weights=grants.rbg_prbs[link_index]) - link["mean_sinr_db"]
            sinr_db = link["mean_sinr_db"] + estimate["csi_correlation"] * gain_db + estimate["olla_offset_db"]
            margin_db = sinr_db - state.estimates.required_sinr_db[link["profile_index"], grant["mcs"]]
            errors.append(row["sinr_margin"] - np.clip(margin_db / 4, -4, 4))
            errors.append(row["tb_size"] - np.log(grant["allocated_bits"] / 1000) / 2)

    engine.run_until(schedule_occasion, until_step=200)
    assert len(errors) > 200
    assert np.abs(errors).max() < 1e-4


@pytest.mark.parametrize(("direction", "settings"), [("up", {}), ("down", {"resource_allocation": "type1"})])
def test_learned_matches_pf_where_grants_are_runs(direction, settings):
    sla = {"name": "bulk", "direction": direction, "traffic": {"pattern": "full-buffer"}}
    ues = [{"count": 6, "channel": {"snr_db": 15}, "slices": [sla]}]
    scenario = {"bandwidth_mhz": 20, "numerology": 1, "ues": ues, **settings}
    metrics = sb3_nr.simulate(scenario, "learned", duration_s=1).cell
    assert metrics["block_error_rate"] < 0.12
    assert metrics["throughput_mbps"] > 0.95 * sb3_nr.simulate(scenario, "pf", duration_s=1).cell["throughput_mbps"]


def test_learned_carries_as_much_as_tuned_in_a_full_frequency_selective_cell():
    """A flow whose best two RBGs are not adjacent must get those, and not a run of the same size."""
    sla = {"latency_ms": 30, "traffic": {"rate_mbps": 15, "packet_bytes": 1400}}
    ues = [
        {"count": 20, "channel": {"snr_db": 15, "speed_kmh": 3}, "slices": [sla]},
        {"count": 2, "channel": {"snr_db": 15, "speed_kmh": 3}, "traffic": {"pattern": "full-buffer"}},
    ]
    scenario = {"bandwidth_mhz": 100, "numerology": 1, "ues": ues}
    learned, tuned = (sb3_nr.simulate(scenario, name, duration_s=0.5).slices[0] for name in ("learned", "tuned"))
    assert learned["met"]
    assert learned["prb_share"] < 1.01 * tuned["prb_share"]
