"""The jobs of a comparison: which inputs each one declares, and what it measures in its worker."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr.evaluation.campaign import Job
from sb3_nr.evaluation.campaign.referenced_inputs import ReferencedInputs
from sb3_nr.evaluation.comparison_results import METRICS, SLICE_METRICS
from sb3_nr.evaluation.run_length import RunLength
from sb3_nr.evaluation.simulation import simulate
from sb3_nr.scenario import Scenario, load_scenario
from sb3_nr.schedulers.registry import ResolvedScheduler, get_scheduler_kind, resolve_scheduler
from sb3_nr.schedulers.seeding import seed_global_generators
from sb3_nr.schedulers.user_code import SchedulerSpec, find_model_or_callable

UserMetrics = Mapping[str, Callable[..., Any]]  # by name, functions from a `Simulation` to a number or None


@dataclass(frozen=True)
class ComparedScheduler:
    """A scheduler, and the inputs of its jobs besides their settings."""

    resolved: ResolvedScheduler
    modules: Sequence[str] = ()
    files: Sequence[Path] = ()
    runs_user_code: bool = False


def resolve_compared_scheduler(
    scenario: Scenario, spec: SchedulerSpec, options: Mapping[str, Any]
) -> ComparedScheduler:
    """Check a scheduler, and find the files and modules that it depends on.

    :param scenario: The scenario on which it will run.
    :param spec: A built-in name, a saved model's path, a callable, or `module:callable`.
    :param options: The comparison's scheduler options. The scheduler gets those that it accepts.
    """
    kind = get_scheduler_kind(scenario)
    accepted_options = resolve_scheduler(kind, spec).factory.option_names
    scheduler_options = {name: value for name, value in options.items() if name in accepted_options}
    resolved = resolve_scheduler(kind, spec, **scheduler_options)
    if resolved.is_builtin:
        return ComparedScheduler(resolved)
    source = find_model_or_callable(spec, kind.builtin)
    if not isinstance(source, Path):
        modules = [resolved.spec.partition(":")[0]] if isinstance(resolved.spec, str) else []
        return ComparedScheduler(resolved, modules=modules, runs_user_code=True)
    inputs = ReferencedInputs()
    inputs.add_file(source)
    files = sorted(path for path in inputs.files if not path.samefile(source))  # the model itself is a setting
    return ComparedScheduler(resolved, sorted(inputs.modules), files, inputs.has_user_code)


@dataclass(frozen=True)
class JobFactory:
    """Creates the jobs of one comparison."""

    first_seed: int
    requested_duration_s: float | None  # with None, each run has the default for its load, which covers the traces
    user_metrics: UserMetrics
    included_files: Sequence[Path]
    inputs_declared: bool

    def create_jobs(
        self, run: Mapping[str, Any], scenario: Scenario, scheduler: ComparedScheduler, length: RunLength | None
    ) -> list[Job]:
        """Return the jobs that measure one run.

        A campaign runs equal jobs once, so a job's settings hold only what its result depends on.

        :param run: The run's `scenario` label, `load`, `scheduler` label, `seed`, and in a sweep its `count`.
        :param scenario: The scenario, with the run's count.
        :param scheduler: The scheduler.
        :param length: The lengths of the scenario's runs, or None for a single window.
        """
        resolved = scheduler.resolved
        seed = run["seed"]
        if length is None and resolved.factory.proves_bound:  # a solver's result does not depend on the seed
            seed = self.first_seed
        scenario_label = run["scenario"]
        if "count" in run:
            scenario_label += f" with {run['count']}"
        files = list(scheduler.files)
        if self.user_metrics or not resolved.is_builtin:
            files += self.included_files
        runs_user_code = scheduler.runs_user_code or bool(self.user_metrics)

        def create_job(detail: str, measure: Callable[..., Any], **settings: Any) -> Job:
            return Job(
                name=f"{run['scheduler']} on {scenario_label}, {detail}, seed {seed}",
                function=_run_measurement,
                settings={
                    "measure": measure,
                    "scenario": scenario.model_dump(exclude_unset=True),
                    "scheduler": resolved.spec,
                    "seed": seed,
                    **settings,
                    **resolved.options,
                },
                modules=scheduler.modules,
                files=files,
                inputs_declared=self.inputs_declared if runs_user_code else None,
            )

        load = run["load"]
        detail = f"load {load:g}"
        if length is None:
            return [create_job(detail, _measure_window, load=load), create_job("headroom", _measure_headroom)]
        return [
            create_job(
                detail,
                _measure_simulation,
                load=load,
                duration_s=self.requested_duration_s,
                warmup_s=length.warmup_s,
                user_metrics=self.user_metrics,
            )
        ]


def _run_measurement(
    directory: Path, measure: Callable[..., Mapping[str, Any]], scenario: Mapping[str, Any], seed: int, **settings: Any
) -> dict[str, Any]:
    """Call `measure`, and return the compared metrics of the cell, and of each slice if there are several."""
    loaded_scenario = load_scenario(scenario)
    with seed_global_generators(get_scheduler_kind(loaded_scenario), settings["scheduler"], seed):
        metrics = measure(loaded_scenario, seed=seed, **settings)
    slice_rows = metrics.get("slices", [])
    if len(slice_rows) == 1:
        slice_rows = []
    return {
        "cell": _select_metrics(metrics, [*METRICS, *settings.get("user_metrics", ())]),
        "slices": [_select_metrics(row, ("slice", *SLICE_METRICS)) for row in slice_rows],
    }


def _select_metrics(metrics: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: metrics[name] for name in names if metrics.get(name) is not None}


def _measure_simulation(scenario: Scenario, user_metrics: UserMetrics, **settings: Any) -> dict[str, Any]:
    result = simulate(scenario, **settings)
    values = {}
    for name, compute_metric in user_metrics.items():
        value = compute_metric(result)
        if value is not None and not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
            raise InputError(f"figures: {name} must return a finite number or None, not {value!r:.60}")
        values[name] = None if value is None else float(value)
    return result.to_dict() | values


def _measure_window(scenario: Scenario, load: float, **settings: Any) -> dict[str, Any]:
    from sb3_nr.schedulers.slicing import schedule

    document = schedule(scenario.scale_load(load), **settings).to_dict()
    return {
        "sla_met_share": document["slas_met"] / len(document["flows"]),
        "throughput_ratio_min": min(flow["throughput_ratio"] for flow in document["flows"]),
        "throughput_mbps": document["throughput_mbps"],
    }


def _measure_headroom(scenario: Scenario, **settings: Any) -> dict[str, Any]:
    from sb3_nr.schedulers.slicing import headroom

    return {"headroom": headroom(scenario, **settings).headroom}
