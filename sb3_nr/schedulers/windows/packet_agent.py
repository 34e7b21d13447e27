"""Runs a `SlicePolicy`, the model of the main command, as a compiled window scheduler."""

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.mlp import CompiledMlp, find_best_row
from sb3_nr._jit.records import RecordArray
from sb3_nr.scenario import load_slicing_scenario
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.flow_status import FlowStatus
from sb3_nr.slicing.grid.packet_mdp import PacketMdp, apply_option, begin_plan, create_packet_mdp, prepare_decision
from sb3_nr.slicing.grid.state import GridState

_WARMUP_SCENARIO = "training-cell"


class PacketAgent:
    """A window scheduler that takes the action with the highest score in each decision of NRSlice-v0 with `windows`.

    :param scorer: A network over `sb3_nr.slicing.grid.packet_features.FEATURES`.
    """

    def __init__(self, scorer: CompiledMlp) -> None:
        self._scorer = scorer
        self(Grid(load_slicing_scenario(_WARMUP_SCENARIO)))  # so that no `decision_ms` includes loading the kernel

    def __call__(self, grid: Grid) -> None:
        """Allocate one window.

        :param grid: An empty grid.
        """
        if self not in grid.scheduler_buffers:
            grid.scheduler_buffers[self] = (create_packet_mdp(grid.scenario, grid.state), self._scorer.copy())
        _BOUND_PLAN_WINDOW.call(grid.state, grid.statuses, *grid.scheduler_buffers[self])


@kernel
def _plan_window(state: GridState, statuses: RecordArray[FlowStatus], mdp: PacketMdp, scorer: CompiledMlp) -> None:
    begin_plan(state, statuses, mdp)
    while prepare_decision(state, statuses, mdp):
        apply_option(state, statuses, mdp, find_best_row(scorer, mdp.features, mdp.decision[0].action_count))


_BOUND_PLAN_WINDOW = BoundKernel(_plan_window)
