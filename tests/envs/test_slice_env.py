"""NRSlice-v0 and NRSlicePaper-v0 as single envs."""

import json
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as check_gymnasium_env
from stable_baselines3.common.env_checker import check_env as check_sb3_env

import sb3_nr
from sb3_nr import nr
from sb3_nr._utils.errors import InputError
from sb3_nr.papers.slicing_experiments import replay_example

ENV_IDS = ("NRSlice-v0", "NRSlicePaper-v0")


class Step(NamedTuple):
    observation: dict
    reward: float
    terminated: bool
    truncated: bool
    info: dict


def run_episode(env, policy):
    """Run one episode with `policy`, which maps an observation to an action, and return its steps."""
    observation, _ = env.reset()
    steps = []
    while True:
        step = Step(*env.step(policy(observation)))
        steps.append(step)
        if step.terminated or step.truncated:
            return steps
        observation = step.observation


def make_random_policy(seed):
    rng = np.random.default_rng(seed)
    return lambda observation: rng.choice(observation["action_mask"].nonzero()[0])


def encode_paper_action(column, numerology, prb_count):
    """Return the action of NRSlicePaper-v0 on a grid with numerologies 0 and 1."""
    return (column * 2 + numerology) * 32 + prb_count - 1


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_env_passes_gymnasium_and_sb3_checkers(env_id):
    check_gymnasium_env(gym.make(env_id).unwrapped, skip_render_check=True)
    check_sb3_env(gym.make(env_id).unwrapped)


def test_example_matches_paper_figure_1():
    schedules = replay_example()
    # UE, slice, numerology, slot, row, PRBs
    assert schedules[-1].rectangles.tolist() == [
        [0, 0, 3, 0, 0, 1],
        [1, 0, 1, 1, 0, 2],
        [2, 0, 3, 1, 0, 1],
        [3, 0, 2, 1, 0, 1],
        [1, 0, 1, 1, 4, 1],
        [3, 0, 2, 1, 4, 1],
    ]
    assert [schedule.slas_met for schedule in schedules] == [1, 1, 2, 2, 3, 4]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_random_episodes_give_valid_schedules_and_observations(env_id, packed):
    for seed in range(12):
        env = gym.make(env_id, scenario=sb3_nr.random_scenario(seed), strict=True, packed=packed).unwrapped
        steps = run_episode(env, make_random_policy(seed))
        assert all(step.observation in env.observation_space for step in steps)
        document = env.get_schedule().to_dict()
        checked = sb3_nr.check(env.scenario, document)
        assert checked.violations == []
        assert checked.slas_met == document["slas_met"]
        assert steps[-1].info["is_success"] == (document["slas_met"] == len(document["flows"]))


def test_observation_and_reward_match_paper_formulas():
    required_bits = 4 * nr.compute_tbs(16, 10)
    ue = {"mcs": 16, "slices": [{"rate_mbps": required_bits / 1000, "latency_ms": 0.5}]}
    env = gym.make(
        "NRSlicePaper-v0", scenario={"bandwidth_mhz": 20, "window_ms": 1, "numerologies": [0, 1], "ues": [ue]}
    )
    env.reset()
    late_step = Step(*env.step(encode_paper_action(column=1, numerology=1, prb_count=10)))
    assert late_step.observation["state"].tolist() == [0, 20, -1, 1, 0.25, 0, 0, 0, 2]
    assert late_step.reward == pytest.approx(0.5 * 0.25 + 0.5 * -0.01)
    # The flow then has its required bits, but some of its PRBs are late.
    last_step = Step(*env.step(encode_paper_action(column=0, numerology=1, prb_count=32)))
    assert last_step.reward == -0.02
    assert last_step.terminated
    assert not last_step.info["is_success"]


def test_default_env_masks_late_slots_and_rewards_success():
    env = gym.make("NRSlice-v0", scenario="paper-1")
    outcomes = set()
    for seed in range(30):
        last_step = run_episode(env, make_random_policy(seed))[-1]
        assert not env.unwrapped.get_schedule().flow_records["late_prb_count"].any()
        outcomes.add((last_step.info["is_success"], last_step.reward))
    assert outcomes == {(True, 5), (False, -0.02)}


@pytest.mark.parametrize(
    ("env_id", "expected_slices"), [("NRSlice-v0", [1, 1, 1, 0]), ("NRSlicePaper-v0", [0, 1, 0, 1])]
)
def test_flow_order_is_by_deadline_except_in_paper_env(env_id, expected_slices):
    env = gym.make(env_id, max_steps=4)
    run_episode(env, lambda observation: observation["action_mask"].argmax())
    assert [allocation["slice"] for allocation in env.unwrapped.get_schedule().allocations] == expected_slices


@pytest.mark.parametrize(
    ("packed", "expected_boundary", "expected_numerologies"), [(False, [26, 26], [-1, -1]), (True, [26, 16], [0, 0])]
)
def test_packed_env_wastes_no_rows_and_keeps_the_current_flow(packed, expected_boundary, expected_numerologies):
    ues = [
        {"mcs": 16, "slices": [{"rate_mbps": nr.compute_tbs(16, 5) / 1000, "latency_ms": 0.5}]},
        {"mcs": 16, "count": 2, "slices": [{"rate_mbps": nr.compute_tbs(16, 40) / 1000, "latency_ms": 1}]},
    ]
    scenario = {"bandwidth_mhz": 20, "window_ms": 1, "numerologies": [0, 1], "ues": ues}
    env = gym.make("NRSlicePaper-v0", scenario=scenario, urgent_first=True, packed=packed, strict=True)
    env.reset()
    env.step(encode_paper_action(column=0, numerology=1, prb_count=5))  # 10 rows in column 0; completes the first flow
    observation, *_ = env.step(encode_paper_action(column=0, numerology=0, prb_count=16))  # 16 rows in both columns
    assert observation["state"][:4].tolist() == expected_boundary + expected_numerologies


def test_crowding_cost_depends_on_first_row_and_slot_length():
    def run_two_steps(crowding_cost):
        env = gym.make("NRSlice-v0", crowding_cost=crowding_cost, strict=True)
        env.reset()
        # The full size in column 0, with numerology 3 and then with numerology 1.
        rewards = [Step(*env.step(numerology * 3)).reward for numerology in (3, 1)]
        return np.array(rewards), env.unwrapped.get_schedule()

    baseline_rewards, _ = run_two_steps(0)
    penalized_rewards, schedule = run_two_steps(2)
    first_row = 8 * schedule.allocations[0]["prbs"]
    assert baseline_rewards - penalized_rewards == pytest.approx([0, 2 * (first_row / 106 + 2)])


def test_episode_is_truncated_at_max_steps():
    steps = run_episode(gym.make("NRSlice-v0", max_steps=3), make_random_policy(0))
    assert [(step.terminated, step.truncated) for step in steps] == [(False, False), (False, False), (False, True)]


def test_forbidden_action_is_replaced_or_raises_if_strict():
    env = gym.make("NRSlice-v0")
    reference_env = gym.make("NRSlice-v0")
    strict_env = gym.make("NRSlice-v0", strict=True)
    observation, _ = env.reset()
    reference_env.reset()
    strict_env.reset()
    mask = observation["action_mask"]
    forbidden_action = int(mask.argmin())
    assert Step(*env.step(forbidden_action)).info["forbidden_action"]
    reference_env.step(forbidden_action + mask[forbidden_action:].argmax())
    assert env.unwrapped.get_schedule().allocations == reference_env.unwrapped.get_schedule().allocations
    with pytest.raises(InputError, match="forbidden"):
        strict_env.step(forbidden_action)
    with pytest.raises(InputError, match="another grid"):
        env.step(len(mask))


def test_grid_renders_as_text_and_image():
    text_env = gym.make("NRSlice-v0", render_mode="ansi")
    run_episode(text_env, make_random_policy(0))
    assert {"a", "c", "e"} <= set("".join(text_env.render().splitlines()[:-1]))

    image_env = gym.make("NRSlice-v0", render_mode="rgb_array")
    image_env.reset()
    empty_image = image_env.render()
    run_episode(image_env, make_random_policy(0))
    assert empty_image.dtype == np.uint8
    assert empty_image.shape[2] == 3
    assert (image_env.render() != empty_image).any(axis=2).mean() > 0.3


@pytest.mark.parametrize("env_id", ENV_IDS)
@pytest.mark.parametrize("options", [{}, {"scale_observation": False, "urgent_first": False}, {"max_prbs": 8}])
def test_saved_model_schedule_matches_its_episode_and_rejects_other_grid_sizes(env_id, options, tmp_path):
    env = gym.make(env_id, scenario="paper-1", max_steps=10_000, **options)
    model = sb3_nr.MaskedDQN("MlpPolicy", env, seed=0)
    model_path = tmp_path / "model.zip"
    model.save(model_path)
    run_episode(env, lambda observation: model.predict(observation, deterministic=True)[0])
    result = sb3_nr.schedule("paper-1", model_path, leftovers=False)
    assert result.bits.tolist() == env.unwrapped.get_schedule().bits.tolist()
    assert sb3_nr.check("paper-1", result.to_dict()).valid
    with pytest.raises(InputError, match="another size"):
        sb3_nr.schedule("paper-3", model_path)
    wider_result = sb3_nr.schedule("paper-5", model_path)  # the same columns, and therefore the same spaces
    assert sb3_nr.check("paper-5", wider_result.to_dict()).valid


def test_format_1_model_reproduces_its_stored_schedule():
    fixture_directory = Path(__file__).parents[1] / "fixtures" / "v1"
    result = sb3_nr.schedule("paper-2", fixture_directory / "slice_agent.zip", leftovers=False)
    assert result.rectangles.tolist() == json.loads((fixture_directory / "slice_agent_rectangles.json").read_text())


@pytest.mark.parametrize("name", ["training-cell", "training-cell-40", "training-cell-100", "training-cell-400"])
def test_training_scenarios_are_feasible_with_little_headroom(name):
    assert 1.03 < sb3_nr.headroom(name, "greedy", tries=32).headroom < 1.15
