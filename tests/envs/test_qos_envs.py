"""NRQoS-v0 and NRQuota-v0."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common import env_checker

import sb3_nr
from sb3_nr.envs import quota_features
from sb3_nr.envs.quota_baselines import SharesByDemand
from sb3_nr.scenario.qos_generator import random_qos_cell
from sb3_nr.schedulers.cell.decision_process.features import FEATURES

COLUMNS = {name: index for index, name in enumerate(FEATURES)}
SLICE_COLUMNS = {name: index for index, name in enumerate(quota_features.FEATURES)}
FULL_BUFFER = {"pattern": "full-buffer"}
PRB_COUNT = 51  # of `create_scenario`


class Step(NamedTuple):
    observation: dict  # before the action
    reward: float
    info: dict


def create_scenario(*ues, **settings):
    return {"bandwidth_mhz": 20, "numerology": 1, "ues": list(ues), **settings}


def create_error_free_ue(slice_name, **sla):
    return {"cqi": 9, "slices": [{"name": slice_name, **sla}]}


def run_episode(env, policy, seed=0):
    observation, _ = env.reset(seed=seed)
    steps = []
    truncated = False
    while not truncated:
        next_observation, reward, _, truncated, info = env.step(policy(observation))
        assert next_observation in env.observation_space
        steps.append(Step(observation, reward, info))
        observation = next_observation
    return steps


def select_first_row(observation):
    return 0


def select_last_row(observation):
    return observation["action_mask"].sum() - 1


def create_margin_policy(margin_db):
    def select_nearest_margin(observation):
        rows = observation["candidates"][observation["action_mask"] > 0]
        return np.abs(4 * rows[:, COLUMNS["sinr_margin"]] - margin_db).argmin()

    return select_nearest_margin


def get_late_fraction(steps):
    return steps[-1].info["metrics"]["packets/late_share"]


@pytest.mark.filterwarnings("ignore:.*unconventional shape")
@pytest.mark.parametrize(
    ("env_id", "env_kwargs"),
    [("NRQoS-v0", {}), ("NRQuota-v0", {"period_ms": 10}), ("NRQuota-v0", {"period_ms": 10, "continuous": True})],
)
def test_gymnasium_and_sb3_env_checkers_pass(env_id, env_kwargs):
    check_env(gym.make(env_id, **env_kwargs).unwrapped)
    env_checker.check_env(gym.make(env_id, **env_kwargs))


@pytest.mark.parametrize(
    "scenario",
    ["factory-tdd", "three-slices", "xr-office", *(random_qos_cell(seed, layout=seed > 2) for seed in range(5))],
)
def test_random_actions_give_valid_grants_and_totals_match_metrics(scenario):
    env = gym.make("NRQoS-v0", scenario=scenario, episode_slots=80, strict=True)
    rng = np.random.default_rng(0)
    steps = run_episode(env, lambda observation: rng.integers(observation["action_mask"].sum()), seed=3)
    assert np.isfinite([step.reward for step in steps]).all()

    totals = steps[-1].info["figures"]
    metrics = env.unwrapped.figures()
    scenario_indices = env.unwrapped.view.flows["number"]
    assert totals["late_packets"].tolist() == metrics.late_packets[scenario_indices].tolist()
    assert totals["judged_packets"].tolist() == metrics.evaluated_packets[scenario_indices].tolist()
    assert totals["queued_bits"].tolist() == metrics.queued_bits[scenario_indices].tolist()
    result = sb3_nr.simulate(scenario, "pf", duration_s=metrics.duration_ms / 1000, warmup_s=0, seed=3)
    assert totals["packets"].tolist() == [result.flows[index]["packets"] for index in scenario_indices]


def test_queued_packets_past_deadline_count_as_late():
    ue = create_error_free_ue("a", latency_ms=2, traffic={"rate_mbps": 200, "packet_bytes": 100})
    env = gym.make("NRQoS-v0", scenario=create_scenario(ue, ue), episode_slots=30)
    totals = run_episode(env, select_first_row)[-1].info["figures"]
    assert totals["late_packets"].tolist() == env.unwrapped.figures().late_packets.tolist()
    assert (totals["late_packets"] > 2 * totals["delivered_packets"]).all()


def test_view_is_read_only_and_follows_run():
    env = gym.make("NRQoS-v0", scenario="three-slices")
    env.reset(seed=0)
    view = env.unwrapped.view
    with pytest.raises(ValueError, match="read-only"):
        view.flows["priority"] = 0
    for _ in range(100):
        env.step(0)
        active_flows = view.waiting[: view.turn["waiting"][0]]
        assert set(env.unwrapped.row_flows) <= {*active_flows, *view.links["retx_flow_index"]}
    assert view.turn["slot"][0] > 0


def test_mcs_reward_favours_wider_margin_without_retx_and_predicts_late_packets():
    def sweep_margins(latency_ms):
        """Return the mean MCS reward and the late fraction for each of four SINR margins."""
        sla = {"latency_ms": latency_ms, "traffic": {"rate_mbps": 4, "packet_bytes": 300}}
        scenario = create_scenario({"channel": {"snr_db": 15, "speed_kmh": 30}, "slices": [sla]})
        env = gym.make("NRQoS-v0", scenario=scenario, episode_slots=1000)
        episodes = [run_episode(env, create_margin_policy(margin_db)) for margin_db in (-2, 1, 4, 9)]
        mcs_rewards = [
            np.mean([step.reward for step in steps if step.observation["context"][COLUMNS["is_mcs"]]])
            for steps in episodes
        ]
        return np.array(mcs_rewards), np.array([get_late_fraction(steps) for steps in episodes])

    tight_rewards, late_fractions = sweep_margins(latency_ms=1.5)
    relaxed_rewards, _ = sweep_margins(latency_ms=50)
    assert tight_rewards.argmax() > relaxed_rewards.argmax()
    assert (np.diff(late_fractions) < 0).all()
    # The ratio is below 1, since deepened fades leave more risk at the wider margin, which also costs more PRBs.
    late_price = 8
    assert 0.5 < (tight_rewards[2] - tight_rewards[0]) / late_price / (late_fractions[0] - late_fractions[2]) < 1


def test_serving_full_buffer_before_urgent_packet_costs_reward_and_packets():
    download = create_error_free_ue("download", traffic=FULL_BUFFER)
    urgent = create_error_free_ue("urgent", latency_ms=1.0, traffic={"rate_mbps": 1, "packet_bytes": 100})
    env = gym.make("NRQoS-v0", scenario=create_scenario(download, urgent), episode_slots=50)
    urgent_first_steps = run_episode(env, select_first_row)
    download_first_steps = run_episode(env, select_last_row)
    assert min(step.reward for step in urgent_first_steps) > 0 > max(step.reward for step in download_first_steps)
    assert get_late_fraction(urgent_first_steps) == 0
    assert get_late_fraction(download_first_steps) == 1


@pytest.mark.parametrize(("latency_ms", "expected_priorities"), [(2, {1}), (100, {1, 50})])
def test_flow_at_risk_excludes_higher_priority_values(latency_ms, expected_priorities):
    traffic = {"rate_mbps": 4, "packet_bytes": 250, "pattern": "periodic"}
    important_ues = create_error_free_ue("important", latency_ms=latency_ms, priority=1, traffic=traffic) | {"count": 2}
    other_ue = create_error_free_ue("other", latency_ms=1, traffic=traffic)
    env = gym.make("NRQoS-v0", scenario=create_scenario(important_ues, other_ue))
    env.reset(seed=0)
    assert set(env.unwrapped.view.flows["priority"][env.unwrapped.row_flows]) == expected_priorities


@pytest.mark.parametrize("tdd_pattern", [None, "DDDSU", "DDSUU", "DDDDDDDSUU"])
def test_retx_and_laxity_features_match_tdd_table(tdd_pattern):
    budget_slots = 22
    traffic = {"rate_mbps": 1.5, "packet_bytes": 40}
    slices = [{"name": name, "direction": name, "latency_ms": 11, "traffic": traffic} for name in ("down", "up")]
    scenario = create_scenario({"count": 3, "channel": {"snr_db": 12}, "slices": slices}, tdd=tdd_pattern)
    env = gym.make("NRQoS-v0", scenario=scenario)
    observation, _ = env.reset(seed=0)
    view = env.unwrapped.view
    seen_retx_counts = set()
    for _ in range(1500):
        row = dict(zip(FEATURES, observation["candidates"][0], strict=True))
        occasion = view.turn[0]
        fits_in_one_slot = row["due_service_time"] < 1
        if row["is_mcs"] and not row["is_expired"] and fits_in_one_slot:
            upcoming_slots = np.tile(view.tdd_slots[:, occasion["direction"]], 1000)[occasion["data_slot"] :]
            slack_slots = round(budget_slots * (1 - row["age_fraction"])) - 1
            retx_delay_slots = upcoming_slots[0]["harq_rtt_slots"]
            second_retx_delay_slots = retx_delay_slots + upcoming_slots[retx_delay_slots]["harq_rtt_slots"]
            assert row["retx_fits"] == (retx_delay_slots <= slack_slots)
            assert row["second_retx_fits"] == (second_retx_delay_slots <= slack_slots)
            future_capacity = upcoming_slots["re_per_prb"][1 : slack_slots + 1].sum() / occasion["re_per_prb"]
            assert np.expm1(2 * row["laxity"]) == pytest.approx(future_capacity, abs=1e-3)
            seen_retx_counts.add(row["retx_fits"] + row["second_retx_fits"])
        observation, *_ = env.step(select_last_row(observation) if row["is_mcs"] else 0)
    assert len(seen_retx_counts) > 1


def test_episode_without_decisions_ends_at_first_step():
    env = gym.make(
        "NRQoS-v0", scenario=create_scenario(create_error_free_ue("a", traffic=FULL_BUFFER)), episode_slots=600
    )
    (step,) = run_episode(env, select_first_row)
    assert step.observation["action_mask"].sum() == 1
    assert step.info["metrics"]["packets/throughput_mbps"] > 10


def test_dqn_learns_from_default_reward(tmp_path):
    hyperparameters = {"gamma": 0.0, "loss": "mse", "batch_size": 256, "train_freq": 1, "learning_rate": 4e-3}
    envs = sb3_nr.make_vec_env("NRQoS-v0", 48, seed=0)
    model = sb3_nr.MaskedDQN("CandidatePolicy", envs, seed=0, **hyperparameters)
    model.save(tmp_path / "untrained")
    model.learn(100_000).save(tmp_path / "trained")

    def measure_sla_met_fraction(model_path):
        scenarios = [random_qos_cell(seed, "tune", loads=(0.4, 0.6)) for seed in range(8)]
        results = [sb3_nr.simulate(scenario, model_path, duration_s=0.5) for scenario in scenarios]
        return np.mean([result.cell["sla_met_share"] for result in results])

    untrained_fraction = measure_sla_met_fraction(tmp_path / "untrained.zip")
    assert measure_sla_met_fraction(tmp_path / "trained.zip") > untrained_fraction + 0.3


def select_first_candidate(offer):
    return 0


@pytest.mark.parametrize("scheduler", ["pf", select_first_candidate])
def test_backlogged_slices_get_their_quotas_under_any_scheduler(scheduler):
    scenario = create_scenario(*(create_error_free_ue(name, traffic=FULL_BUFFER) for name in ("a", "b")))
    env = gym.make("NRQuota-v0", scenario=scenario, scheduler=scheduler, period_ms=10)
    env.reset(seed=0)
    for action in (2, 9, 5):
        observation, *_ = env.step(action)
        slices = observation["slices"]
        expected_fractions = [action / 10, 1 - action / 10]
        assert slices[:, SLICE_COLUMNS["quota"]] == pytest.approx(expected_fractions)
        assert slices[:, SLICE_COLUMNS["prb_fraction"]] == pytest.approx(expected_fractions, abs=1 / PRB_COUNT)
        assert slices[:, SLICE_COLUMNS["mean_cqi"]] == pytest.approx(9 / 15)


def test_idle_quota_is_shared_within_scenario_limits():
    scenario = create_scenario(
        create_error_free_ue("idle", traffic={"rate_mbps": 0}),
        create_error_free_ue("a", traffic=FULL_BUFFER),
        create_error_free_ue("b", traffic=FULL_BUFFER),
        quotas={"idle": {"dedicated": 20}, "a": {"max": 10}},
    )
    env = gym.make("NRQuota-v0", scenario=scenario, period_ms=10, continuous=True)
    env.reset(seed=0)
    observation, *_ = env.step(np.array([1, 1, -1]))
    assert observation["slices"][:, SLICE_COLUMNS["prb_fraction"]] * PRB_COUNT == pytest.approx([0, 5, 36])


def test_quota_reward_penalizes_late_packets_and_rate_deficit_and_mask_reserves_quota_for_deadlines():
    def run_one_period(action, rate_mbps):
        scenario = create_scenario(
            create_error_free_ue("urgent", latency_ms=3, traffic={"rate_mbps": rate_mbps, "pattern": "periodic"}),
            create_error_free_ue("bulk", rate_mbps=20, traffic=FULL_BUFFER),
        )
        (step,) = run_episode(gym.make("NRQuota-v0", scenario=scenario, episode_periods=1), lambda _: action)
        assert step.info["action_mask"].tolist() == [0, *[1] * 10]
        return step

    assert run_one_period(action=5, rate_mbps=5).reward == 0  # the carrier holds about 35 Mbit/s
    step = run_one_period(action=7, rate_mbps=30)
    late_fraction = step.info["metrics"]["slice/urgent/late_share"]
    bulk_mbps = step.info["metrics"]["slice/bulk/throughput_mbps"]
    assert late_fraction > 0.5
    assert bulk_mbps < 15
    assert -2 * step.reward == pytest.approx(np.log2(1 + late_fraction / 0.01) + 0.1 * (0.99 - bulk_mbps / 20))


def test_demand_baseline_sets_quotas_in_proportion_to_traffic():
    ues = [
        create_error_free_ue(name, rate_mbps=rate_mbps, traffic={"rate_mbps": rate_mbps, "pattern": "periodic"})
        for name, rate_mbps in (("a", 3), ("b", 9))
    ]
    env = gym.make("NRQuota-v0", scenario=create_scenario(*ues), continuous=True, episode_periods=3)
    last_step = run_episode(env, lambda observation: SharesByDemand().predict(observation)[0])[-1]
    assert last_step.observation["slices"][:, SLICE_COLUMNS["quota"]] == pytest.approx([0.25, 0.75], abs=0.03)


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "message"),
    [
        ("NRQoS-v0", {"scenario": "paper-1"}, "window_ms"),
        ("NRQoS-v0", {"episode_slots": 0}, "episode_slots"),
        ("NRQoS-v0", {"late_price": -1}, "late_price"),
        ("NRQuota-v0", {"scenario": create_scenario(create_error_free_ue("a", traffic=FULL_BUFFER))}, "two slices"),
        ("NRQuota-v0", {"scheduler": "fp"}, "no built-in scheduler"),
        ("NRQuota-v0", {"period_ms": 0}, "period_ms"),
        ("NRQuota-v0", {"parts": 2}, "parts"),
    ],
)
def test_invalid_arguments_are_named_in_error(env_id, env_kwargs, message):
    with pytest.raises(sb3_nr.InputError, match=message):
        gym.make(env_id, **env_kwargs)
