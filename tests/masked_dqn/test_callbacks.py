"""The metrics and images that reach TensorBoard, and `EpisodeBudget` with an algorithm of SB3."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import RandomMaskEnv

from sb3_nr import MaskedDQN
from sb3_nr.callbacks import EpisodeBudget


class MetricsWrapper(gym.Wrapper):
    """Report the episode's index as a metric, and count the rendered images."""

    render_count = 0  # on the class, since DummyVecEnv deep-copies each `info`

    @classmethod
    def render_grid(cls):
        cls.render_count += 1
        return np.zeros((4, 6, 3), dtype=np.uint8)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated:
            info = {"metrics": {"sla/met_share": self.unwrapped.episode_index}, "grid_image": self.render_grid}
        return observation, reward, terminated, truncated, info


def test_metrics_are_averaged_and_images_are_rendered_rarely(tmp_path):
    MaskedDQN("MlpPolicy", MetricsWrapper(RandomMaskEnv()), gradient_steps=0, max_episodes=70).learn(10**6)
    assert MetricsWrapper.render_count == 0

    env = MetricsWrapper(RandomMaskEnv())
    model = MaskedDQN("MlpPolicy", env, gradient_steps=0, max_episodes=70, tensorboard_log=tmp_path)
    model.learn(10**6, log_interval=30)
    events = EventAccumulator(str(tmp_path / "MaskedDQN_1")).Reload()
    assert [event.value for event in events.Scalars("sla/met_share")] == [14.5, 44.5, 64.5]
    last_image = events.Images("sla/grid")[-1]
    assert (last_image.width, last_image.step) == (6, 280)
    assert MetricsWrapper.render_count <= 3


def test_episode_budget_stops_any_algorithm():
    env = make_vec_env(RandomMaskEnv, 2, env_kwargs={"source": None})
    assert A2C("MlpPolicy", env).learn(10**6, callback=EpisodeBudget(6)).num_timesteps == 24
