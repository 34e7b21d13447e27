"""The evaluation curves of the main command. Saved zoo configs name this module, so it must not move."""

from typing import Any

from sb3_nr._jit.mlp import CompiledMlp
from sb3_nr._utils.model_metadata import get_space_label
from sb3_nr.cell.windows import WindowEngine
from sb3_nr.envs.slice_run import compute_sla_metrics
from sb3_nr.link.timing import RunTiming
from sb3_nr.masked_dqn import CandidatePolicy
from sb3_nr.scenario import Scenario, load_slicing_scenario
from sb3_nr.schedulers.windows.packet_agent import PacketAgent
from sb3_nr.slicing.grid import WindowScheduler
from sb3_nr.slicing.grid.packet_features import FEATURES
from sb3_nr.training.baseline_curve import BaselineCurve

EVALUATION_SCENARIO = "fading-slices"
ON_TIME_TAG = "eval/on_time_share"

_WARMUP_WINDOWS = 300  # for the baselines' OLLAs
_MEASURED_WINDOWS = 600
_SEED = 0


class PacketCurve(BaselineCurve):
    """Log what packets get under the deterministic policy, in one chart each with `edf` and `greedy`.

    All points simulate the same run, of the env's scenario or, with random cells, of `fading-slices`. The tags are the
    env's, under `eval/`, and `eval/on_time_share`: the lowest fraction of packets in time in any slice. It does nothing
    unless the policy is a `CandidatePolicy` on NRSlice-v0 with `windows`.

    :param episodes: The number of episodes between two points.
    """

    def __init__(self, episodes: int = 50) -> None:
        super().__init__(episodes)

    def _find_writer(self) -> Any:
        has_features = get_space_label(self.training_env.observation_space) == ("NRSlice-v0", FEATURES)
        return super()._find_writer() if has_features and isinstance(self.model.policy, CandidatePolicy) else None

    def _create_scheduler(self) -> WindowScheduler:
        policy: Any = self.model.policy
        return PacketAgent(CompiledMlp.from_arrays(policy.get_scorer_arrays()))

    def _select_scenario(self) -> Scenario:
        if self.training_env.get_attr("has_random_cells", 0)[0]:
            return load_slicing_scenario(EVALUATION_SCENARIO)
        return super()._select_scenario()

    def _compute_metrics(self, scheduler: WindowScheduler) -> dict[str, float]:
        scenario = self._scenario
        engine = WindowEngine(scenario, _SEED, timing=RunTiming(warmup_ms=_WARMUP_WINDOWS * scenario.step_ms))
        engine.warm_up(lambda until_step: engine.run_until(scheduler, until_step))
        engine.run_until(scheduler, _WARMUP_WINDOWS + _MEASURED_WINDOWS)
        metrics = engine.compute_metrics()
        values = compute_sla_metrics(metrics) | metrics.get_logger_metrics()
        max_late_fraction = max(row["late_share"] or 0.0 for row in metrics.slices)
        return {f"eval/{tag}": value for tag, value in values.items()} | {ON_TIME_TAG: 1 - max_late_fraction}
