"""The base class of NRQuota-v0 and NRPower-v0, whose agents act once in each period, over a slot scheduler."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from sb3_nr._jit.decorators import kernel, specialize_kernel
from sb3_nr._utils.errors import InputError
from sb3_nr.cell.state import SimState
from sb3_nr.envs.slot_base import SlotEnv
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.schedulers.registry import SLOT_SCHEDULERS, SchedulerContext, resolve_scheduler
from sb3_nr.schedulers.user_code import SchedulerSpec


class PeriodEnvState(NamedTuple):
    """The state of one env in the state table."""

    sim: SimState
    gnb: GnbState
    grants: SlotGrants
    period: Any  # the subclass's state
    scheduler_state: tuple[Any, ...]  # the further arguments of the scheduler's kernel
    stop_slot: int  # the slot at which the kernel must pause
    episode_end_slot: int


@kernel
def schedule_occasion(gnb: GnbState, grants: SlotGrants) -> None:
    """Do nothing. An env's step is compiled with the scheduler's kernel in place of this one.

    A scheduler without a kernel runs in Python while the step is paused, so this function is never called.

    :param gnb: The gNB's state.
    :param grants: The grants to fill.
    """


class PeriodEnv(SlotEnv):
    """A subclass calls `_init_periods` in its constructor, and sets `_period` after this class's `_init_run`."""

    step_template: Callable[..., None]
    """The step as a plain function, which calls `schedule_occasion` and takes a table of `PeriodEnvState`."""
    _period: Any

    def get_step_kernel(self) -> Any:
        """Return `step_template`, compiled with the scheduler's kernel."""
        scheduler_kernel, _ = self._get_scheduler_kernel()
        return specialize_kernel(type(self).step_template, "schedule_occasion", scheduler_kernel)

    def prepare_kernel_state(self) -> PeriodEnvState:
        """Generate arrivals, run a scheduler that has no kernel, and return the state for the step kernel."""
        engine = self._engine
        scheduler_kernel, scheduler_state = self._get_scheduler_kernel()
        if scheduler_kernel is schedule_occasion:
            # The scheduler has no kernel, so the engine runs here, and the step kernel must not advance it.
            engine.run_until(self._scheduler, min(self._get_next_kernel_slot(), self._end_slot))
            sim, _ = self._prepare_chunk()
            stop_slot = engine.step_count
        else:
            sim, stop_slot = self._prepare_chunk()
        return PeriodEnvState(
            sim=sim,
            gnb=engine.gnb,
            grants=engine.grants,
            period=self._period,
            scheduler_state=scheduler_state,
            stop_slot=stop_slot,
            episode_end_slot=self._end_slot,
        )

    def _init_periods(self, scheduler: SchedulerSpec, period_ms: float, episode_periods: int) -> None:
        """Validate and keep the arguments that the subclasses share."""
        if not isinstance(episode_periods, int) or episode_periods < 1:
            raise InputError(f"episode_periods must be an integer of at least 1, not {episode_periods!r}")
        if not isinstance(period_ms, int | float) or not 0 < period_ms < math.inf:
            raise InputError(f"period_ms must be a number above 0, not {period_ms!r}")
        self.period_ms = period_ms
        self.episode_periods = episode_periods
        self._resolved_scheduler = resolve_scheduler(SLOT_SCHEDULERS, scheduler)

    def _init_run(self, seed: int) -> None:
        self._period_slots = max(round(self.period_ms / self.scenario.slot_ms), 1)
        self._scheduler = self._resolved_scheduler.create(SchedulerContext.from_engine(self._engine, seed))

    def _get_next_kernel_slot(self) -> int:
        """Return the slot at whose start the step kernel has work to do next."""
        return int(self._period.clock["end_slot"][0])

    def _get_episode_slots(self) -> int:
        return self.episode_periods * self._period_slots

    def _get_scheduler_kernel(self) -> tuple[Any, tuple[Any, ...]]:
        """Return the scheduler's kernel and its further arguments, or the placeholder if it runs in Python."""
        if hasattr(self._scheduler, "get_kernel_and_state"):
            return self._scheduler.get_kernel_and_state()
        return schedule_occasion, ()
