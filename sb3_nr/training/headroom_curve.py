"""The evaluation curve of an agent on single windows. Saved zoo configs name this module, so it must not move."""

from typing import Any

from sb3_nr.schedulers.slicing import headroom
from sb3_nr.schedulers.windows.paper_agent import PaperAgent
from sb3_nr.slicing.grid import WindowScheduler
from sb3_nr.training.baseline_curve import BaselineCurve

TAG = "eval/headroom"


class HeadroomCurve(BaselineCurve):
    """Log the deterministic policy's headroom on its training scenario, in one chart with `edf` and `greedy`.

    :param episodes: The number of episodes between two points.
    """

    run_prefix = "eval_headroom_"

    def __init__(self, episodes: int = 25) -> None:
        super().__init__(episodes)

    def _create_scheduler(self) -> WindowScheduler:
        model: Any = self.model
        return PaperAgent(model)

    def _compute_metrics(self, scheduler: WindowScheduler) -> dict[str, float]:
        return {TAG: headroom(self._scenario, scheduler).headroom}
