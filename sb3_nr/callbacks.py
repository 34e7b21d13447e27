"""Callbacks for any SB3 algorithm. MaskedDQN and RecurrentDQN add them automatically."""

from collections.abc import Callable

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat
from stable_baselines3.common.type_aliases import MaybeCallback
from tqdm.rich import tqdm

from sb3_nr._utils.errors import InputError

GRID_IMAGE_TAG = "sla/grid"
FIRST_IMAGE_EPISODE = 32
_NUMBER_TYPES = (int, float, np.number)


class MetricsCallback(BaseCallback):
    """Log the metrics that an env reports in the `info` of an episode's last step.

    `info["metrics"]` maps tags to numbers, which are averaged over the episodes between two log entries.
    `info["grid_image"]` is a function that renders the final grid. Rendering is slow, so TensorBoard gets an image
    each time the episode count has doubled, and one of the last episode.
    """

    def _on_training_start(self) -> None:
        self._episode_count = 0
        self._next_image_episode = FIRST_IMAGE_EPISODE
        self._render_grid: Callable[[], np.ndarray] | None = None
        self._tensorboard_writers = [
            output.writer for output in self.logger.output_formats if isinstance(output, TensorBoardOutputFormat)
        ]

    def _on_step(self) -> bool:
        record_mean = self.logger.record_mean
        for env_index in self.locals["dones"].nonzero()[0].tolist():
            info = self.locals["infos"][env_index]
            self._episode_count += 1
            metrics = info.get("metrics")
            if isinstance(metrics, dict):  # a third-party env may use this key for another type
                for tag, value in metrics.items():
                    if isinstance(value, _NUMBER_TYPES):
                        record_mean(tag, float(value))
            self._render_grid = info.get("grid_image")
            if self._episode_count >= self._next_image_episode:
                self._next_image_episode *= 2
                self._record_image()
        return True

    def _on_training_end(self) -> None:
        self._record_image()
        # SB3 discards the values that were recorded after its last dump.
        if self._tensorboard_writers and self.logger.name_to_value:
            self.logger.dump(self.num_timesteps)

    def _record_image(self) -> None:
        if callable(self._render_grid):
            for writer in self._tensorboard_writers:
                writer.add_image(GRID_IMAGE_TAG, self._render_grid(), self.num_timesteps, dataformats="HWC")
                writer.flush()
        self._render_grid = None


class EpisodeBudget(BaseCallback):
    """Stop training after a total number of episodes. SB3's `StopTrainingOnMaxEpisodes` counts them per env.

    :param episodes: The number of episodes, summed over all envs.
    """

    def __init__(self, episodes: int) -> None:
        super().__init__()
        if episodes < 1:
            raise InputError(f"episodes must be at least 1, not {episodes}.")
        self.episodes = episodes

    def _on_training_start(self) -> None:
        self._episode_count = 0

    def _on_step(self) -> bool:
        self._episode_count += int(np.count_nonzero(self.locals["dones"]))
        return self._episode_count < self.episodes


class ProgressBar(ProgressBarCallback):
    """Show SB3's progress bar, in episodes if the model has `max_episodes`, since its timesteps are then only a cap."""

    def _on_training_start(self) -> None:
        self._max_episodes = getattr(self.model, "max_episodes", None)
        if self._max_episodes is None:
            super()._on_training_start()
        else:
            self.pbar = tqdm(total=self._max_episodes, unit="episode")

    def _on_step(self) -> bool:
        if self._max_episodes is None:
            return super()._on_step()
        self.pbar.update(int(np.count_nonzero(self.locals["dones"])))
        return True


def append_callbacks(callback: MaybeCallback, *extra_callbacks: BaseCallback) -> CallbackList:
    """Return a new list of the user's callbacks, followed by others.

    :param callback: The `callback` argument of `learn`: None, a function, a callback or a list of callbacks.
    :param extra_callbacks: The callbacks to append.
    """
    if callback is None:
        user_callbacks = []
    elif isinstance(callback, list):
        user_callbacks = callback
    elif isinstance(callback, BaseCallback):
        user_callbacks = [callback]
    else:
        user_callbacks = [ConvertCallback(callback)]
    return CallbackList([*user_callbacks, *extra_callbacks])
