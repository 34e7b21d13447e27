"""The base class of the callbacks that plot a window scheduler in training beside `edf` and `greedy`."""

from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat
from torch.utils.tensorboard import SummaryWriter

from sb3_nr._utils.errors import InputError
from sb3_nr.scenario import Scenario
from sb3_nr.schedulers.slicing import make_scheduler
from sb3_nr.slicing.grid import WindowScheduler

BASELINE_SCHEDULERS = ("edf", "greedy")


class BaselineCurve(BaseCallback):
    """Log metrics of the deterministic policy to TensorBoard, where each baseline is a further run with the same tags.

    A point is also logged at the start and at the end of training. Without a TensorBoard logger it does nothing.

    :param episodes: The number of episodes between two points.
    """

    run_prefix = ""  # of the baselines' run names

    def __init__(self, episodes: int) -> None:
        super().__init__()
        if episodes < 1:
            raise InputError(f"episodes must be at least 1, not {episodes}")
        self._interval_episodes = episodes

    def _create_scheduler(self) -> WindowScheduler:
        """Return the current policy as a scheduler."""
        raise NotImplementedError

    def _compute_metrics(self, scheduler: WindowScheduler) -> dict[str, float]:
        """Return a scheduler's metrics by tag."""
        raise NotImplementedError

    def _select_scenario(self) -> Scenario:
        """Return the scenario on which the schedulers are measured."""
        return self.training_env.get_attr("scenario", 0)[0]

    def _find_writer(self) -> Any:
        """Return the run's TensorBoard writer, or None if nothing is to be logged."""
        outputs = self.logger.output_formats
        return next((output.writer for output in outputs if isinstance(output, TensorBoardOutputFormat)), None)

    def _on_training_start(self) -> None:
        self._writer = self._find_writer()
        self._baselines = []
        if self._writer:
            self._scenario = self._select_scenario()  # after Ctrl-C, the workers of a SubprocVecEnv cannot be asked
            for name in BASELINE_SCHEDULERS:
                writer = SummaryWriter(Path(self._writer.log_dir, f"{self.run_prefix}{name}"))
                self._baselines.append((writer, self._compute_metrics(make_scheduler(name))))
        self._log_point()

    def _on_step(self) -> bool:
        self._remaining_episodes -= int(np.count_nonzero(self.locals["dones"]))
        if self._remaining_episodes <= 0:
            self._log_point()
        return True

    def _on_training_end(self) -> None:
        if self._last_logged_step != self.num_timesteps:
            self._log_point()
        for writer, _ in self._baselines:
            writer.close()

    def _log_point(self) -> None:
        self._remaining_episodes = self._interval_episodes
        self._last_logged_step = self.num_timesteps
        if not self._writer:
            return
        for writer, metrics in [(self._writer, self._compute_metrics(self._create_scheduler())), *self._baselines]:
            for tag, value in metrics.items():
                writer.add_scalar(tag, value, self.num_timesteps)
            writer.flush()
