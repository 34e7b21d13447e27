"""The base class of the slicing envs: action masks, the fallback action, the final `info`, and rendering."""

from typing import Any

import gymnasium
import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr.envs.info_types import LazyImage
from sb3_nr.envs.rendering import validate_render_mode
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.schedule import Schedule

Observation = dict[str, np.ndarray]


def render_grid_image(schedule: Schedule) -> np.ndarray:
    """Render a window's allocations as an RGB image.

    :param schedule: The allocations.
    """
    from sb3_nr.slicing.grid.plot import render_image  # imports Matplotlib, which is slow

    return render_image(schedule)


def render_grid(schedule: Schedule, render_mode: str | None) -> Any:
    """Print a window's allocations (`human`), or return them as text (`ansi`) or as an RGB image (`rgb_array`).

    :param schedule: The allocations.
    :param render_mode: One of those modes, or None to do nothing.
    """
    from sb3_nr.slicing.grid.plot import render_text  # imports Matplotlib, which is slow

    if render_mode == "rgb_array":
        return render_grid_image(schedule)
    if render_mode == "ansi":
        return render_text(schedule)
    if render_mode == "human":
        print(render_text(schedule))
    return None


class SlicingEnv(gymnasium.Env[Observation, np.int64]):
    """The base class of envs whose episode allocates one window.

    :param strict: Whether a forbidden action raises, instead of being replaced by the next feasible one.
    :param render_mode: `human`, `ansi`, `rgb_array` or None.
    """

    metadata = {"render_modes": ["human", "ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012
    _mask: np.ndarray  # int8; all zero once the episode has terminated

    def __init__(self, strict: bool, render_mode: str | None) -> None:
        validate_render_mode(render_mode, self.metadata)
        self.strict = strict
        self.render_mode = render_mode
        self._attached_grid: Grid | None = None

    def attach(self, grid: Grid) -> None:
        """Make the next episode allocate a given grid. `as_scheduler` calls this.

        :param grid: An empty grid.
        """
        self._attached_grid = grid

    def get_schedule(self) -> Schedule:
        """Return the episode's allocations so far, without leftover PRBs."""
        raise NotImplementedError

    def action_masks(self) -> np.ndarray:
        """Return whether each action is feasible, as MaskablePPO expects."""
        return self._mask.astype(bool)

    def render(self) -> Any:
        """Print the grid (`human`), or return it as text (`ansi`) or as an RGB image (`rgb_array`)."""
        return render_grid(self.get_schedule(), self.render_mode)

    def _get_fallback_action(self, action: int) -> int:
        """Return the first feasible action after the forbidden `action`, wrapping around."""
        if not 0 <= action < len(self._mask):
            raise InputError(f"action {action} is outside 0 to {len(self._mask) - 1}; is the model for another grid?")
        feasible_actions = np.flatnonzero(self._mask)
        if len(feasible_actions) == 0:
            raise RuntimeError("the episode has ended; call reset()")
        if self.strict:
            raise InputError(f"action {action} is forbidden by the mask")
        return int(feasible_actions[np.searchsorted(feasible_actions, action) % len(feasible_actions)])

    def _get_final_info(self) -> dict[str, Any]:
        """Return the entries that the last step of an episode adds to `info`."""
        schedule = self.get_schedule()
        metrics = schedule.compute_metrics()
        return {
            "is_success": metrics["sla/met_share"] == 1,
            "metrics": metrics,
            "grid_image": LazyImage(render_grid_image, schedule),
        }
