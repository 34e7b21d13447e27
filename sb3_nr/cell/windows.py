"""The driver of a run by windows: each window is planned at its start, for the data that is queued by then.

The planner's `Grid` holds all that it may know. `sb3_nr.cell.window_loop` lists the steps of a window.
"""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.records import RecordArray
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.cell.engine import Engine
from sb3_nr.cell.state import SimState, StepLogEntry
from sb3_nr.cell.window_grants import WINDOW_SENT, describe_invalid_plan, send_window
from sb3_nr.cell.window_loop import end_window, load_grid, start_window
from sb3_nr.cell.window_retx import book_pending_retx
from sb3_nr.cell.window_state import WindowState, create_window_state
from sb3_nr.link.timing import NO_WARMUP, RunTiming
from sb3_nr.mac.gnb_state import HARQ_PROCESS_COUNT, GnbState
from sb3_nr.mac.resource_grid import SlotGrants, create_slot_grants
from sb3_nr.mac.validation import GrantError
from sb3_nr.scenario import Scenario
from sb3_nr.slicing.grid import Grid, WindowScheduler
from sb3_nr.slicing.grid.carrier_limits import IDEALISED_GRID_NOTE, is_idealised
from sb3_nr.slicing.grid.leftovers import LeftoverBuffers, allocate_leftovers, create_leftover_buffers
from sb3_nr.slicing.grid.state import GridState


@state_tuple
class WindowRun(NamedTuple):
    """The whole state of a run by windows."""

    sim: SimState
    gnb: GnbState
    grants: SlotGrants
    window: WindowState
    grid: GridState
    leftover_buffers: LeftoverBuffers


class WindowEngine(Engine[WindowScheduler]):
    """Simulates a cell that is planned window by window. An invalid plan raises a `GrantError`.

    All windows share one `Grid`, unless the planner's attribute `may_keep_grid` is true.

    :param scenario: A scenario with `window_ms`.
    :param seed: Determines the arrivals, the channels, the decoding errors and the seed of each `Grid`.
    :param load: A factor on all traffic.
    :param timing: The run's warm-up and trace segments.
    """

    def __init__(self, scenario: Scenario, seed: int, load: float = 1.0, timing: RunTiming = NO_WARMUP) -> None:
        super().__init__(scenario, seed, load, timing)
        self._first_grid_seed = int(np.random.SeedSequence([seed, 1]).generate_state(1)[0])
        self.grid = self._create_grid()
        self._window = create_window_state(scenario, self.gnb, self.grid.state)
        self.grid.statuses = self._window.statuses
        self._run = WindowRun(
            sim=self._sim,
            gnb=self.gnb,
            grants=create_slot_grants(self.gnb),
            window=self._window,
            grid=self.grid.state,
            leftover_buffers=create_leftover_buffers(self.grid.state),
        )
        self._begin_window = BoundKernel(begin_window)
        self._finish_window = BoundKernel(finish_window)

    def run_chunk(self, scheduler: WindowScheduler, until_step: int) -> None:
        """Plan and send a single window, since a planner may take seconds.

        :param scheduler: The window planner.
        :param until_step: A step after the current one.
        """
        step_count = self.step_count
        self.prepare_chunk(step_count + 1)
        if getattr(scheduler, "may_keep_grid", False):
            self.grid = self._create_grid()
            self.grid.statuses = self._window.statuses
        run = self.get_run()
        if self._begin_window.call_pinned(run):
            self.grid.reset_seed(self._first_grid_seed + step_count)
            scheduler(self.grid)
        violation, ue_index, prb_count = self._finish_window.call_pinned(run)
        if violation != WINDOW_SENT:
            description = describe_invalid_plan(self.gnb, run.grants, violation, ue_index, prb_count)
            raise GrantError(f"window {step_count - self.warmup_steps}, {description}")

    def prepare_chunk(self, until_step: int) -> tuple[SimState, int]:
        """Provide the arrivals, and the log space for one window. The env's kernel runs the windows itself.

        :param until_step: The window at whose start the run is to stop.
        :return: The simulator's state, and the window up to which it may be advanced before the next call.
        """
        stop_step = self._ensure_arrivals(until_step)
        if self._grant_handlers:  # a link's transport blocks do not overlap
            self._reserve_grant_log(len(self.gnb.links) * self.scenario.column_count)
        return self._sim, stop_step

    def get_run(self) -> WindowRun:
        """Return the state for `begin_window` and `finish_window`. It is valid until the next `prepare_chunk`."""
        if self._run.sim is not self._sim or self._run.grid is not self.grid.state:
            self._run = self._run._replace(sim=self._sim, grid=self.grid.state)
        return self._run

    def get_assumptions(self) -> list[str]:
        """Return the note on an idealised grid, if the scenario has one."""
        return [IDEALISED_GRID_NOTE] if is_idealised(self.scenario) else []

    def _create_grid(self) -> Grid:
        return Grid(
            self.scenario,
            mcs=np.zeros(len(self.gnb.flows), int),
            # A planner may split a packet at any bit, so each of its blocks keeps space for a segment header.
            tb_header_bits=int(self._sim.queues.flows["segment_header_bits"].max()),
            max_retx_count=len(self.gnb.links) * HARQ_PROCESS_COUNT,
        )

    def _convert_step_log(self, entries: RecordArray[StepLogEntry]) -> dict[str, np.ndarray]:
        return super()._convert_step_log(entries) | {
            "throughput_ratio_min": entries["throughput_ratio_min"],
            "latency_ratio_min": entries["latency_ratio_min"],
        }


@kernel
def begin_window(run: WindowRun) -> bool:
    """Make the grid ready for the planner, and return whether any flow has queued bits.

    :param run: The state of the run, whose current chunk holds the window.
    """
    has_data, retx_count = start_window(run.sim, run.gnb, run.window)
    load_grid(run.window, run.grid)
    if retx_count:
        book_pending_retx(run.sim, run.gnb, run.window, run.grid)
    return has_data


@kernel
def finish_window(run: WindowRun) -> tuple[int, int, int]:
    """Allocate the leftover PRBs, send the grid, and return the result of `send_window`.

    :param run: The state of the run, after the planner has returned.
    """
    allocate_leftovers(run.grid, run.leftover_buffers)
    result = send_window(run.sim, run.gnb, run.grants, run.window, run.grid)
    if result[0] == WINDOW_SENT:
        end_window(run.sim, run.window, run.grid)
    return result
