"""NRQuota-v0 with `observation="ocudu"`: its features by closed forms, its quotas, and its metrics messages."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import sb3_nr
from sb3_nr.envs.quota_baselines import FairSharesByDemand, FixedSplit
from sb3_nr.envs.quota_metrics import MetricsMessage
from sb3_nr.envs.quota_ocudu import FEATURES, OcuduAdapter
from sb3_nr.ran.mock_gnb import MockGnb

# 52 PRBs of 132 resource elements in each 1 ms, at MCS 9 of TS 38.214 Table 5.1.3.1-1, with 90% ACKs
CAPACITY_BPS = 52 * 132 * 1000 * 2 * 679 / 1024 * 0.9
UE = {"ul_brate": 0, "bsr": 0, "cqi": 6, "dl_mcs": 9, "dl_nof_ok": 90, "dl_nof_nok": 10}


def make_env(scenario, **env_kwargs):
    return gym.make("NRQuota-v0", scenario=scenario, observation="ocudu", **{"period_ms": 50} | env_kwargs)


def compute_observation(scenario, rates_and_buffers, slice_indices=(0, 1, 2), period_ms=50):
    """Return the observation for UEs with these rates and buffers. `slice_indices` has the slice of each UE."""
    ues = [UE | {"rnti": rnti, "dl_brate": rate, "dl_bs": size} for rnti, (rate, size) in enumerate(rates_and_buffers)]
    adapter = OcuduAdapter(scenario, make_env(scenario).unwrapped.splits, period_ms)
    message = MetricsMessage(cells=[{"ue_list": ues}])
    return adapter.compute_observation(message, lambda ue: [slice_indices[ue.rnti]], adapter.scenario_ratios)


def test_features_follow_from_the_message(scenario):
    scenario = scenario.model_copy(update={"re_per_prb": 132})
    observation = compute_observation(scenario, [(1e6, 5000), (0, 0), (5e4, 10**6)])
    control, video, broadband = (dict(zip(FEATURES, row, strict=True)) for row in observation["slices"])
    demand = (1e6 + 8 * 5000 / 0.04) / CAPACITY_BPS
    expected_values = [0.6, 1e6 / CAPACITY_BPS, demand, demand, 1, 1, 6 / 15, 1 / 3, 1]
    assert list(control.values()) == pytest.approx(expected_values)
    assert (video["demand"], video["active_fraction"]) == (0, 0)
    assert broadband["demand"] == pytest.approx(1e5 / CAPACITY_BPS)  # its guaranteed rate


@pytest.mark.parametrize(
    ("control_load", "video_load", "broadband_load", "expected_minima"),  # a load is a fraction of the PRBs, and bytes
    [
        ((0.25, 0), (0, 0), (0.01, 10**6), [0.3, 0, 0]),
        ((0.15, 0), (0.8, 0), (0.01, 10**6), [0.2, 0, 0]),
        ((0.5, 0), (0.5, 10**6), (0.01, 10**6), [0.3, 0.3, 0.1]),
        ((0, 0), (0, 0), (0, 0), [0.3, 0.3, 0]),
    ],
    ids=["idle slice", "demand above an equal share", "flood", "idle cell"],
)
def test_mask_isolates_the_slices(scenario, control_load, video_load, broadband_load, expected_minima):
    scenario = scenario.model_copy(update={"re_per_prb": 132})
    loads = [(fraction * CAPACITY_BPS, size) for fraction, size in (control_load, video_load, broadband_load)]
    allowed_splits = make_env(scenario).unwrapped.splits[compute_observation(scenario, loads)["action_mask"] == 1]
    assert allowed_splits.min(axis=0).tolist() == expected_minima


IDLE = (0, 0)


@pytest.mark.parametrize(
    ("period_ms", "control_loads", "video_loads", "expected_minima"),  # a load is a fraction of the PRBs, and bytes
    [
        (1000, [(0.16, 0), IDLE], [(0.5, 0), IDLE], [0.7, 0.3, 0]),
        (1000, [(0.5, 0)], [(0.16, 0), IDLE], [0.3, 0.7, 0]),
        (1000, [(0.3, 0), IDLE], [(0.15, 0)], [0.8, 0.2, 0]),
        (1000, [(0.1, 0), (0.35, 0)], [(0.45, 0)], [0.5, 0.5, 0]),
        (1000, [(0.19, 0)], [(0.33, 0)], [0.3, 0.5, 0]),
        (1000, [(0.4, 22_000), (0.4, 22_000)], [(0.45, 0)], [0, 0.6, 0]),  # 1.07 carriers would send those in 40 ms
        (1000, [(0.4, 10**6), IDLE], [(0.45, 0)], [0.3, 0.6, 0.1]),
        (100, [(0.16, 0), IDLE], [(0.5, 0), IDLE], [0.2, 0, 0]),
    ],
    ids=["shorter deadline", "more UEs", "isolation first", "steady", "margin", "overload", "flood", "short period"],
)
def test_mask_reserves_prbs_in_advance_at_a_long_period(
    scenario, period_ms, control_loads, video_loads, expected_minima
):
    scenario = scenario.model_copy(update={"re_per_prb": 132})
    loads = [(fraction * CAPACITY_BPS, size) for fraction, size in (*control_loads, *video_loads, (0.01, 10**6))]
    slice_indices = [0] * len(control_loads) + [1] * len(video_loads) + [2]
    mask = compute_observation(scenario, loads, slice_indices, period_ms)["action_mask"]
    assert make_env(scenario).unwrapped.splits[mask == 1].min(axis=0).tolist() == expected_minima


def test_reservation_ends_at_the_maximum_quota(scenario):
    scenario = sb3_nr.load_scenario(scenario.model_dump(exclude_unset=True) | {"quotas": {"control": {"max": 40}}})
    loads = [(0.45 * CAPACITY_BPS, 0), IDLE, (0.8 * CAPACITY_BPS, 0), IDLE]
    mask = compute_observation(scenario, loads, [0, 0, 1, 2], period_ms=1000)["action_mask"]
    assert make_env(scenario).unwrapped.splits[mask == 1].tolist() == [[0.4, 0.6, 0]]


def test_larger_slice_meets_its_slas_when_bursts_collide():
    """Either slice's peak fits into the carrier, but not both. The agent gives `control` the most that it may."""
    traffic = {"rate_mbps": 1.8, "pattern": "bursty", "on_ms": 1500, "off_ms": 2500}
    ues = [
        {"count": count, "channel": {"snr_db": 15}, "slices": [sla | {"name": name, "traffic": traffic}]}
        for name, count, sla in (
            ("control", 3, {"latency_ms": 50, "reliability": 0.95}),
            ("video", 4, {"latency_ms": 150, "reliability": 0.95}),
        )
    ]
    broadband = {"name": "broadband", "rate_mbps": 0.5, "traffic": {"pattern": "full-buffer"}}
    ues.append({"count": 4, "channel": {"snr_db": 15}, "slices": [broadband]})
    scenario = {"bandwidth_mhz": 10, "numerology": 0, "discard_late": True, "ues": ues}
    env = make_env(scenario, period_ms=1000)
    splits = env.unwrapped.splits
    observation, _ = env.reset(seed=0)
    for _ in range(20):
        observation, *_ = env.step(np.argmax(np.where(observation["action_mask"], splits[:, 0], -1)))
    assert env.unwrapped.figures().slices[1]["sla_met_share"] == 1


@pytest.mark.parametrize(("period_ms", "expected_cost"), [(250, np.log2(1 + 4)), (1000, 1), (1500, 1)])
def test_late_packets_beyond_the_allowance_of_a_second_cost_no_more(period_ms, expected_cost):
    slas = [{"name": name, "latency_ms": 10, "reliability": 0.95, "traffic": {"rate_mbps": 40}} for name in "ab"]
    ues = [{"channel": {"snr_db": 10}, "slices": [sla]} for sla in slas]
    env = make_env({"bandwidth_mhz": 10, "numerology": 0, "ues": ues}, period_ms=period_ms)
    env.reset(seed=0)
    assert env.step(5)[1] == pytest.approx(-expected_cost)


def test_traffic_beyond_the_guaranteed_rate_changes_no_feature(scenario):
    nominal, flooded = (compute_observation(scenario, [(1e6, 0), (1e6, 0), load]) for load in ((1e5, 0), (5e6, 10**6)))
    np.testing.assert_array_equal(nominal["slices"], flooded["slices"])


@pytest.mark.parametrize(
    ("demands", "expected_shares"), [([1, 0.2, 0.1], [0.67, 0.22, 0.11]), ([0, 0.2, 0.2], [0.28, 0.5, 0.22])]
)
def test_shares_by_demand(demands, expected_shares):
    features = np.zeros((3, len(FEATURES)), np.float32)
    features[:, list(FEATURES).index("demand")] = demands
    features[:, list(FEATURES).index("has_deadline")] = [1, 1, 0]
    weights = 1 + FairSharesByDemand().predict({"slices": features})[0]
    assert weights / weights.sum() == pytest.approx(expected_shares)


def test_env_has_ocudus_defaults_and_passes_the_checker(scenario):
    assert gym.make("NRQuota-v0", observation="ocudu").unwrapped.period_ms == 1000
    check_env(make_env(scenario).unwrapped, skip_render_check=True)
    with pytest.raises(sb3_nr.InputError, match="observation must be one of kpi, ocudu"):
        gym.make("NRQuota-v0", observation="oai")


def test_split_without_minima_gives_the_run_of_srsran_qos(scenario):
    scenario = scenario.model_copy(update={"quotas": {}})
    scheduler = sb3_nr.as_scheduler(FixedSplit([0, 0, 0]), lambda scenario: make_env(scenario, continuous=True))
    results = [sb3_nr.simulate(scenario, candidate, duration_s=0.2) for candidate in (scheduler, "srsran-qos")]
    assert results[0].flows == results[1].flows


def test_vector_env_equals_single_envs(scenario):
    vector_env = gym.make_vec("NRQuota-v0", 2, scenario=scenario, observation="ocudu", period_ms=50)
    vector_env.reset(seed=[0, 1])
    observations, rewards, *_ = vector_env.step(np.array([20, 40]))
    env = make_env(scenario)
    env.reset(seed=1)
    observation, reward, *_ = env.step(40)
    np.testing.assert_array_equal(observations["slices"][1], observation["slices"])
    assert rewards[1] == reward


def test_reported_rates_exceed_the_payload_by_no_more_than_the_overhead(scenario, slice_map):
    keys = scenario.model_dump(exclude_unset=True)
    keys["ues"][1]["slices"][0]["direction"] = "up"
    gnb = MockGnb(sb3_nr.load_scenario(keys), slice_map)
    ues = {ue["ue"]: ue for ue in gnb.run_period(1000)["cells"][0]["ue_list"]}
    payload_bps = [1e6 * row["throughput_mbps"] for row in gnb.engine.compute_metrics().ues]
    assert (ues[0]["rnti"], ues[1]["rnti"], ues[2]["rnti"]) == (0x4605, 0x4602, 0x4601)
    assert 0.98 < ues[0]["dl_brate"] / payload_bps[0] < 1.2
    assert 0.98 < ues[2]["ul_brate"] / payload_bps[2] < 1.3
    assert (ues[0]["ul_brate"], ues[2]["dl_brate"]) == (0, 0)
    assert 0.02 < ues[0]["dl_nof_nok"] / ues[0]["dl_nof_ok"] < 0.25  # the BLER target is 0.1
