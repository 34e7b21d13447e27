"""The adapter that runs a model of NRSlice-v0 or NRSlicePaper-v0 as a window scheduler."""

from pathlib import Path
from typing import Any

from sb3_nr._utils.errors import InputError
from sb3_nr.deployment.loading import load_model
from sb3_nr.grid_policy import GridPolicy
from sb3_nr.masked_dqn import MaskedDQN
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.paper_mdp import PaperEpisode, get_process_options, infer_grid_size


class PaperAgent:
    """A window scheduler that runs one episode, without a step limit, under the options of the model's training env.

    :param model: A model, or the path of a saved one.
    """

    def __init__(self, model: Path | MaskedDQN) -> None:
        if isinstance(model, MaskedDQN):
            self._model = model
            self._name = "model"
        else:
            self._model = load_model(model)
            self._name = str(model)
        observation_space: Any = self._model.observation_space
        options = get_process_options(observation_space)
        if options is None:
            raise InputError(f"{self._name}: this model was not trained on a slicing env")
        if isinstance(model, Path) and self._model.normalization:
            raise InputError(f"{model}: was trained with VecNormalize: leave it in its zoo run, or use `as_scheduler`")
        self._episode_options = options
        self._column_count, self._numerology_count = infer_grid_size(
            observation_space["state"].shape[0], observation_space["action_mask"].n, options["max_prbs"]
        )

    def __call__(self, grid: Grid) -> None:
        """Allocate one window.

        :param grid: An empty grid.
        """
        self._check_grid_size(grid)
        episode_grid = grid.create_empty_copy()
        episode = PaperEpisode(episode_grid, **self._episode_options)
        state, mask = episode.reset()
        lstm_state: Any = None
        while mask.any():
            observation = {"state": state, "action_mask": mask}
            action, lstm_state = self._model.predict(observation, lstm_state, deterministic=True)
            state, mask, _, _ = episode.step(int(action))
        grid.adopt_plan(episode_grid)

    def _check_grid_size(self, grid: Grid) -> None:
        if isinstance(self._model.policy, GridPolicy):
            return
        column_count = grid.scenario.column_count
        numerology_count = len(grid.scenario.allowed_numerologies)
        if column_count != self._column_count or numerology_count != self._numerology_count:
            raise InputError(
                f"{self._name}: trained on a grid of another size ({self._column_count} columns, "
                f"{self._numerology_count} numerologies); this one has {column_count} columns and {numerology_count} "
                "numerologies. A GridPolicy and `learned` support any grid"
            )
