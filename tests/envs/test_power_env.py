"""NRPower-v0 for Gymnasium, for PettingZoo and under one shared policy."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test
from pettingzoo.utils import BaseParallelWrapper
from stable_baselines3.common import env_checker

import sb3_nr
from sb3_nr import InputError
from sb3_nr.envs.power import NRPowerEnv
from sb3_nr.envs.power_features import FEATURES
from sb3_nr.zoo.algorithms import ZooMaskablePPO

AWAKE = 0
AWAKE_AT_MINUS_6_DB = 2
AWAKE_AT_MINUS_9_DB = 3
SERVE_THEN_LIGHT = 5
SERVE_THEN_DEEP = 9
LIGHT = 13
DEEP = 14
POISSON = {"latency_ms": 100, "traffic": {"rate_mbps": 0.5}}
IDLE = {"latency_ms": 300, "traffic": {"rate_mbps": 0}}
FULL_BUFFER = {"traffic": {"pattern": "full-buffer"}}


def create_cell(*slices, ue_keys=None, **keys):
    ues = [{"count": 4, "slices": list(slices), **(ue_keys or {"channel": {"snr_db": 15}})}]
    return {"bandwidth_mhz": 20, "numerology": 1, "ues": ues, **keys}


def create_layout(cell_count, *slices, **keys):
    layout = {"model": "inh", "sites": cell_count, "sectors": 1}
    return {
        "bandwidth_mhz": 20,
        "numerology": 1,
        "layout": layout,
        "ues": [{"count_per_cell": 2, "slices": list(slices)}],
        **keys,
    }


def run_actions(scenario, actions, **env_kwargs):
    """Give all cells the same actions, and return the env, its observations and its rewards."""
    env = NRPowerEnv(scenario, **env_kwargs)
    observations = [env.reset(seed=0)[0]]
    rewards = []
    for action in actions:
        observation, reward, *_ = env.step(np.full(env.action_space.shape, action))
        observations.append(observation)
        rewards.append(reward)
    return env, observations, rewards


class ConstantPolicy:
    def __init__(self, action):
        self.action = action

    def predict(self, observation, **kwargs):
        return np.full(observation["observation"].shape[:-1], self.action), None


def test_env_checkers_pass():
    check_env(gym.make("NRPower-v0", episode_periods=5).unwrapped)
    with pytest.warns(UserWarning, match="unconventional shape"):  # a row for each cell
        env_checker.check_env(gym.make("NRPower-v0", episode_periods=5))


@pytest.mark.parametrize(
    ("scenario", "env_kwargs"),
    [
        (None, {}),
        ("three-slices", {}),
        (create_layout(3, POISSON, frequency_reuse={"scheme": "soft"}), {"subbands": 3}),
    ],
)
def test_pettingzoo_tests_pass(scenario, env_kwargs):
    parallel_api_test(sb3_nr.parallel_env(scenario, episode_periods=20, strict=True, **env_kwargs))
    parallel_seed_test(lambda: sb3_nr.parallel_env(scenario, episode_periods=20, **env_kwargs))


def test_cells_that_stay_awake_equal_the_simulation():
    scenario = create_layout(3, POISSON, tdd="DDDSU")
    env, _, rewards = run_actions(scenario, [AWAKE] * 20, sla_weight=0)
    expected = sb3_nr.simulate(scenario, "tuned", duration_s=0.2, warmup_s=0).cell
    assert env.figures().cell == expected
    assert np.mean(rewards) == pytest.approx(-expected["relative_power"] / 100, rel=0.01)  # but for the last backlog


def test_reward_charges_a_backlog_on_arrival_and_refunds_it():
    scenario = create_cell(
        {"latency_ms": 100, "traffic": {"pattern": "periodic", "period_ms": 200, "packet_bytes": 9000}}
    )
    env, _, rewards = run_actions(scenario, [AWAKE] + [LIGHT] * 20 + [AWAKE] * 2, sla_weight=0)
    assert min(rewards[2:21]) < -0.5  # light sleep alone costs 0.25
    assert np.mean(rewards) == pytest.approx(-env.figures().cell["relative_power"] / 100)


@pytest.mark.parametrize(
    ("actions", "expected_energy"),
    [
        ([LIGHT, LIGHT, AWAKE], 23 * 25 + 90 + 7 * 55),
        ([DEEP] * 6 + [AWAKE] * 3, 85 * 1 + 1000 + 5 * 55),
        ([DEEP] + [AWAKE] * 5, 50 * 1 + 1000 + 10 * 55),  # a deep sleep lasts at least 50 ms
        ([DEEP, LIGHT, LIGHT], 30 * 1 + 1000),  # no cell goes from one sleep into the other
        ([LIGHT, SERVE_THEN_LIGHT, AWAKE], 23 * 25 + 90 + 7 * 55),  # the wake-up request waits for the period's end
        ([SERVE_THEN_LIGHT], 0.5 * 55 + 9.5 * 25 + 90),
    ],
)
def test_sleeps_take_their_transition_times_and_energies(actions, expected_energy):
    _, _, rewards = run_actions(create_cell(IDLE), actions)
    assert -100 * 10 * sum(rewards) == pytest.approx(expected_energy)


def test_power_levels_set_the_energy_and_the_rate():
    scenario = create_cell(FULL_BUFFER)
    nominal, lowered = (
        run_actions(scenario, [action] * 10)[0].figures().cell for action in (AWAKE, AWAKE_AT_MINUS_6_DB)
    )
    assert lowered["relative_power"] == pytest.approx(
        55 + 225 * (0.4 + 0.6 * lowered["prb_share"] * 10**-0.6), rel=1e-5
    )
    assert lowered["throughput_mbps"] < 0.8 * nominal["throughput_mbps"]

    env = NRPowerEnv(scenario, subbands=2)
    action = env.action_names.index("awake at 0 dB, off")
    assert run_actions(scenario, [action] * 10, subbands=2)[0].figures().cell["prb_share"] == pytest.approx(
        28 / 51, abs=0.01
    )


def test_ue_without_a_channel_gives_no_saving_by_a_lower_power():
    env, observations, _ = run_actions(create_cell(FULL_BUFFER, ue_keys={"cqi": 9}), [AWAKE_AT_MINUS_6_DB] * 2)
    assert not observations[-1]["action_mask"][AWAKE_AT_MINUS_6_DB]
    assert env.figures().cell["relative_power"] == pytest.approx(280, rel=0.02)


@pytest.mark.parametrize("direction", ["down", "up"])
@pytest.mark.parametrize("tdd", [None, "DDDSU"])
def test_serving_delivers_the_backlog_before_the_sleep(direction, tdd):
    scenario = create_cell(POISSON | {"direction": direction, "rlc": "am"}, tdd=tdd)
    env = NRPowerEnv(scenario)
    env.reset(seed=0)
    for _ in range(3):
        for _ in range(5):
            observation, *_, info = env.step([LIGHT])
        arrived_packets = info["figures"]["packets"].copy()
        assert (info["figures"]["delivered_packets"] < arrived_packets).any()
        for _ in range(6):  # the wake-up request may wait for one period
            observation, *_, info = env.step([SERVE_THEN_LIGHT])
            if not observation["observation"][0, list(FEATURES).index("is_serving")]:
                break
        else:
            pytest.fail("the cell did not sleep within 60 ms")
        assert (info["figures"]["delivered_packets"] >= arrived_packets).all()


def test_sleeping_as_long_as_the_mask_allows_meets_the_deadlines():
    env = NRPowerEnv(create_cell(POISSON | {"latency_ms": 50}), strict=True)
    observation, _ = env.reset(seed=0)
    assert not observation["action_mask"][[SERVE_THEN_DEEP, DEEP]].any()
    with pytest.raises(InputError, match="action 14 is forbidden"):
        env.step([DEEP])
    for _ in range(200):
        observation, *_ = env.step([LIGHT if observation["action_mask"][LIGHT] else SERVE_THEN_LIGHT])
    assert env.figures().cell["sleep_share"] > 0.6
    assert env.figures().cell["sla_met_share"] == 1


def test_deep_sleep_starts_only_when_newer_data_can_wait_for_its_end():
    """A service takes about 10 ms, so data that arrives during it cannot wait for another 50 ms."""
    env = NRPowerEnv(create_cell({"latency_ms": 62, "traffic": {"rate_mbps": 2}}), strict=True)
    observation, _ = env.reset(seed=0)
    for _ in range(200):
        is_asleep = observation["observation"][0, list(FEATURES).index("is_deep_sleep")]
        observation, *_ = env.step([DEEP if is_asleep and observation["action_mask"][DEEP] else SERVE_THEN_DEEP])
    assert env.figures().cell["sleep_share"] > 0.6
    assert env.figures().cell["late_share"] == 0


def test_mask_forbids_a_deep_sleep_that_leaves_no_round_trip_for_the_service_to_end():
    """With 0.5 ms slots, a round trip takes 2 ms, and the guard time is two of them."""
    for latency_ms, is_allowed in ((55, False), (57, True)):
        _, observations, _ = run_actions(create_cell(IDLE | {"latency_ms": latency_ms}), [AWAKE])
        assert observations[-1]["action_mask"][SERVE_THEN_DEEP] == is_allowed


@pytest.mark.parametrize("first_action", [AWAKE, AWAKE_AT_MINUS_9_DB])
def test_mask_keeps_a_weak_ue_in_coverage(first_action):
    """CQI 1 needs about -6 dB, so a UE that is out of coverage at a lower power must bring back the nominal one."""
    scenario = create_cell(POISSON, ue_keys={"channel": {"snr_db": -3, "fading": "none"}})
    env, observations, _ = run_actions(scenario, [first_action])
    observation = observations[-1]
    for _ in range(30):
        lowest_level_action = np.flatnonzero(observation["action_mask"][: AWAKE_AT_MINUS_9_DB + 1])[-1]
        observation, *_ = env.step([lowest_level_action])
    assert lowest_level_action == AWAKE


def test_reports_count_a_sleeping_neighbour_by_the_number_of_harq_transmissions():
    """The UE is about as near to both cells, so a quarter of the neighbour's power raises its SINR by 6 dB."""
    layout = {"model": "inf-sh", "site_positions_m": [(-10, 0), (10, 0)], "shadowing": False}
    ues = [{"positions_m": [(-0.1, 0)], "count": 1, "channel": {"fading": "none"}, "slices": [POISSON]}]
    sinrs_db = []
    for max_retransmissions in (0, 3):
        env = NRPowerEnv(create_cell(layout=layout, max_retransmissions=max_retransmissions) | {"ues": ues})
        env.reset(seed=0)
        for _ in range(40):
            observation, *_ = env.step([AWAKE, LIGHT])
        sinrs_db.append(10 * observation["observation"][0, list(FEATURES).index("mean_sinr")])
    assert sinrs_db[1] - sinrs_db[0] == pytest.approx(6, abs=2)  # CQIs are 2 dB apart


def test_observation_shows_no_true_channel_unreported_data_or_future():
    """While a cell sleeps, no report arrives, so a change to all of those must leave its observations as they were."""
    scenario = create_cell(POISSON, POISSON | {"direction": "up"})
    observations = []
    totals = []
    for is_changed in (False, True):
        env, _, _ = run_actions(scenario, [AWAKE] * 5 + [LIGHT])
        sim = env._sim
        if is_changed:
            sim.channels.links["mean_snr"] *= 0.01
            sim.harq_processes["is_decoded"] ^= 1
            sim.queues.arrivals["bits"][sim.queues.arrivals["arrival_ms"] > 110] *= 2
            first_uplink_index = sim.queues.flows["next_arrival_index"][4]
            sim.queues.arrivals["bits"][first_uplink_index:] *= 3
        steps = [env.step([action]) for action in [LIGHT] * 5 + [AWAKE] * 2]
        observations.append([np.append(step[0]["observation"], step[0]["action_mask"]) for step in steps])
        totals.append(steps[4][4]["figures"]["arrived_bits"].sum())
    assert totals[0] < totals[1]
    np.testing.assert_array_equal(observations[0][:5], observations[1][:5])
    assert not np.array_equal(observations[0][-1], observations[1][-1])


def test_vector_env_gives_each_cell_what_its_agent_gets():
    vec_env = sb3_nr.VecSharedPolicy(sb3_nr.make_vec_env("NRPower-v0", 2, seed=4, episode_periods=12))
    parallel_env = sb3_nr.parallel_env(episode_periods=12)
    vec_env.reset()
    parallel_env.reset(seed=5)
    for actions in np.random.default_rng(0).integers(15, size=(12, 6)):
        vec_observations, vec_rewards, dones, infos = vec_env.step(actions)
        observations, rewards, *_ = parallel_env.step(dict(zip(parallel_env.agents, actions[3:], strict=True)))
        assert vec_rewards[3:] == pytest.approx(list(rewards.values()), abs=1e-5)
        features = infos[4]["terminal_observation"]["observation"] if dones[4] else vec_observations["observation"][4]
        np.testing.assert_array_equal(features, observations["cell_1"]["observation"])
    assert dones.all()
    assert infos[4]["metrics"]["energy/relative_power"] == parallel_env.central_env.figures().cell["relative_power"]


def test_python_scheduler_is_stepped_with_the_service():
    env, _, _ = run_actions(
        create_cell(POISSON), [LIGHT, SERVE_THEN_LIGHT, SERVE_THEN_LIGHT] * 5, scheduler=lambda offer: 0
    )
    assert env.figures().cell["sleep_share"] > 0.6
    assert env.figures().cell["delivered_packets"] > 10


def test_scheduler_acts_as_in_its_env_however_the_run_is_divided():
    scenario = create_layout(3, POISSON)
    expected = run_actions(scenario, [SERVE_THEN_LIGHT] * 10)[0].figures().cell
    for make_env in (NRPowerEnv, sb3_nr.parallel_env):
        scheduler = sb3_nr.as_scheduler(ConstantPolicy(SERVE_THEN_LIGHT), make_env)
        assert sb3_nr.simulate(scenario, scheduler, duration_s=0.1, warmup_s=0, grid_start_ms=12).cell == expected


@pytest.mark.parametrize("algorithm", [sb3_nr.MaskedDQN, ZooMaskablePPO])
def test_shared_policy_serves_any_number_of_cells(algorithm):
    vec_env = sb3_nr.VecSharedPolicy(sb3_nr.make_vec_env("NRPower-v0", 1, seed=0, episode_periods=8, strict=True))
    ppo_kwargs = {"n_steps": 8, "batch_size": 24, "n_epochs": 1} if algorithm is ZooMaskablePPO else {}
    model = algorithm("MlpPolicy", vec_env, seed=0, **ppo_kwargs).learn(48)
    for scenario in (create_cell(POISSON), create_layout(4, POISSON)):
        results = [
            sb3_nr.simulate(scenario, sb3_nr.as_scheduler(model, make_env), duration_s=0.05, warmup_s=0.02).cell
            for make_env in (lambda scenario: NRPowerEnv(scenario, strict=True), sb3_nr.parallel_env)
        ]
        assert results[0] == results[1]


def test_central_model_serves_only_its_number_of_cells():
    model = sb3_nr.MaskedDQN("MlpPolicy", NRPowerEnv(create_layout(2, POISSON)), seed=0)
    scheduler = sb3_nr.as_scheduler(model, NRPowerEnv)
    assert sb3_nr.simulate(create_layout(2, POISSON), scheduler, duration_s=0.05, warmup_s=0).cell["relative_power"] > 0
    with pytest.raises(InputError, match="as many slices, UEs, cells"):
        sb3_nr.simulate(create_layout(3, POISSON), scheduler, duration_s=0.05)


def test_example_trains_compares_and_plots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "energy_saving.py"))["main"]
    monkeypatch.setitem(main.__globals__, "DTX_CYCLES", [{"period_ms": 40, "on_ms": 20}])
    assert main(steps=200, seeds=2, duration_s=0.1, workers=1).is_file()


def test_wrapped_parallel_env_is_rejected_as_a_scheduler():
    scheduler = sb3_nr.as_scheduler(
        ConstantPolicy(AWAKE), lambda scenario: BaseParallelWrapper(sb3_nr.parallel_env(scenario))
    )
    with pytest.raises(InputError, match="a PettingZoo env must be the result of"):
        sb3_nr.simulate(create_cell(POISSON), scheduler, duration_s=0.05)


@pytest.mark.parametrize(
    ("env_kwargs", "message"),
    [
        ({"scenario": create_cell(POISSON, dtx={"period_ms": 20, "on_ms": 5})}, "dtx: the agent"),
        ({"scenario": "paper-1"}, "window_ms"),
        ({"power_levels_db": [-3, -6]}, "includes 0"),
        ({"power_levels_db": [0, 3]}, "from -30 to 0"),
        ({"subbands": 5}, "3,125 combinations"),
        ({"cells": 22}, "cells must be an integer from 1 to 21"),
        ({"sla_weight": -1}, "sla_weight"),
        ({"period_ms": 0}, "period_ms"),
    ],
)
def test_invalid_arguments_are_rejected(env_kwargs, message):
    with pytest.raises(InputError, match=message):
        NRPowerEnv(**env_kwargs)
