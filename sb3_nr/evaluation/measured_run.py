"""A run that is measured after a warm-up. `simulate`, `capacity` and `compare` all start their runs here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sb3_nr.cell.engine import Engine
from sb3_nr.cell.factory import create_engine
from sb3_nr.evaluation.run_length import RunLength, count_steps
from sb3_nr.link.timing import RunTiming
from sb3_nr.scenario import Scenario
from sb3_nr.schedulers.registry import ResolvedScheduler, SchedulerContext, get_scheduler_kind, resolve_scheduler
from sb3_nr.schedulers.seeding import seed_global_generators
from sb3_nr.schedulers.user_code import SchedulerSpec

ProgressCallback = Callable[[float], None]


@dataclass(frozen=True)
class MeasuredRun:
    """An engine with its scheduler."""

    engine: Engine[Any]
    resolved: ResolvedScheduler
    scheduler: Any  # the instance that `resolved` has created for the engine
    progress: ProgressCallback | None

    def run_until(self, time_s: float) -> None:
        """Run up to a time after the warm-up, which is rounded up to whole steps.

        :param time_s: The time since the end of the warm-up.
        """
        self.run_until_step(self.engine.warmup_steps + count_steps(self.engine.scenario, time_s))

    def run_until_step(self, end_step: int) -> None:
        """Run until the engine's `step_count` reaches a step.

        :param end_step: The step, counted from the start of the warm-up.
        """
        engine = self.engine
        while (first_step := engine.step_count) < end_step:
            engine.run_chunk(self.scheduler, end_step)
            if self.progress:
                self.progress((engine.step_count - first_step) * engine.step_ms / 1000)


@contextmanager
def start_measured_run(
    scenario: Scenario,
    scheduler: SchedulerSpec | None,
    options: Mapping[str, Any],
    seed: int,
    load: float,
    length: RunLength,
    progress: ProgressCallback | None = None,
) -> Iterator[MeasuredRun]:
    """Create a run and complete its warm-up. Within the block, a user's scheduler has seeded global generators.

    :param scenario: The scenario.
    :param scheduler: The scheduler, as for `simulate`.
    :param options: Its options: `tries` and `time_limit_s`.
    :param seed: The run's seed.
    :param load: Factor on all traffic.
    :param length: The result of `resolve_run_length`.
    :param progress: Called periodically with the seconds simulated since its last call, in the warm-up too.
    """
    kind = get_scheduler_kind(scenario)
    timing = RunTiming(
        warmup_ms=count_steps(scenario, length.warmup_s) * scenario.step_ms,
        trace_span_s=length.duration_s if length.covers_traces else None,
    )
    with seed_global_generators(kind, scheduler, seed):
        resolved = resolve_scheduler(kind, scheduler, **options)
        engine = create_engine(scenario, seed, load, timing)
        run = MeasuredRun(engine, resolved, resolved.create(SchedulerContext.from_engine(engine, seed)), progress)
        if engine.warmup_steps:
            engine.warm_up(run.run_until_step)
        yield run
