"""Compare schedulers on the same scenarios, loads and random numbers."""

import json
import operator
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_nr._utils.documents import validate_document
from sb3_nr._utils.errors import InputError
from sb3_nr.evaluation.campaign import Campaign, Job, Outcome
from sb3_nr.evaluation.campaign.cache_key import compute_file_digest, get_revision
from sb3_nr.evaluation.comparison_jobs import ComparedScheduler, JobFactory, UserMetrics, resolve_compared_scheduler
from sb3_nr.evaluation.comparison_results import METRICS, OUTPUT_FILES, PLOT_FORMATS, Comparison
from sb3_nr.evaluation.report import check_output_directory
from sb3_nr.evaluation.run_length import RunLength, check_run_length, resolve_run_length
from sb3_nr.evaluation.simulation import check_load
from sb3_nr.scenario import Scenario, ScenarioSpec, load_scenario
from sb3_nr.scenario.dtx import Dtx
from sb3_nr.schedulers.registry import get_scheduler_kind
from sb3_nr.schedulers.user_code import SchedulerSpec, get_display_name, import_callable, is_import_path
from sb3_nr.slicing.grid.carrier_limits import is_idealised

MAX_RUNS = 100_000
_RUN_COLUMNS = ("scenario", "load", "count", "scheduler", "seed")

MetricSpec = str | Callable[..., float | None]
Row = dict[str, Any]


class _PlannedJob(NamedTuple):
    run: Row  # the values of `_RUN_COLUMNS` to which the job's result belongs
    job: Job


def compare(
    scenarios: ScenarioSpec | Sequence[ScenarioSpec],
    schedulers: Sequence[SchedulerSpec] | Mapping[str, SchedulerSpec] | None = None,
    *,
    seeds: int | Sequence[int] = 10,
    loads: Sequence[float] = (1.0,),
    counts: Sequence[int] = (),
    group: str | int | None = None,
    duration_s: float | None = None,
    warmup_s: float | None = None,
    paired: bool = False,
    dtx: Sequence[Mapping[str, Any]] = (),
    tries: int | None = None,
    time_limit_s: float | None = None,
    figures: Sequence[MetricSpec] | Mapping[str, MetricSpec] = (),
    out: str | os.PathLike[str] | None = None,
    plot_format: str = "pdf",
    workers: int | None = None,
    ray_address: str | None = None,
    include: Sequence[str | os.PathLike[str]] = (),
    inputs_declared: bool = False,
    progress: bool = True,
) -> Comparison:
    """Run every scheduler on every scenario, load and seed. Loading a saved model can run code.

    A scenario is simulated, unless it has a window, no channel and no traffic, and no `duration_s` is given. Then it is
    evaluated on one window and by its headroom.

    :param scenarios: One scenario or several: paths, mappings, names of shipped scenarios, or `Scenario` objects.
    :param schedulers: Built-in names, saved models' paths, callables or `module:callable`. A mapping gives them labels.
        Paired differences are taken from the first. Default: all built-in schedulers but `optimal`.
    :param seeds: A number of seeds from 0, or the seeds. A seed gives every scheduler the same traffic and channels.
    :param loads: Factors on the traffic, or for a single window on the SLAs' rates.
    :param counts: Values for the `count` of `group`, to sweep instead of the load.
    :param group: Name or index of the entry of `ues` to sweep. It may be omitted if there is only one.
    :param duration_s: Measured time of each run. Default: as in `simulate`.
    :param warmup_s: Simulated time before that, which counts in no result. Default: as in `simulate`.
    :param paired: Whether to give each scenario's differences from the first scenario too, paired by seed. UEs at the
        same index of the same entry of `ues` have the same random numbers in all scenarios.
    :param dtx: Values for the scenario key `dtx`. The first scheduler also runs with each of them, as a further entry
        among the schedulers, and the report plots power against late packets.
    :param tries: For the window schedulers that search: `greedy`, `learned` and models of its kind.
    :param time_limit_s: Time limit of `optimal` in each window.
    :param figures: Further metrics: callables or `module:callable`, from a `Simulation` to a number, or to None if a
        run has no value. A mapping gives them names.
    :param out: Output directory for the report, plots and CSV files, from which a stopped comparison resumes. With
        None, nothing is stored.
    :param plot_format: `pdf` or `svg`, in which each plot is written besides PNG.
    :param workers: Number of concurrent runs. Default: one per core.
    :param ray_address: Address of a Ray cluster to run on.
    :param include: Data files that the user's code reads. They are part of the cache key, and are sent to Ray.
    :param inputs_declared: Whether `include` names all such files. Only then are stored results of the user's code
        reused.
    :param progress: Whether to show progress on standard error.
    :return: The runs and their statistics.
    """
    seeds = _validate_seeds(seeds)
    loads = sorted({float(load) for load in loads})
    counts = sorted({operator.index(count) for count in counts})
    check_run_length(duration_s, warmup_s)
    _check_sweep(loads, counts, group)
    if plot_format not in PLOT_FORMATS:
        raise InputError(f"plot_format: must be {' or '.join(PLOT_FORMATS)}, not {plot_format!r}")
    named_scenarios = _load_scenarios(scenarios)
    # A capture takes longest to replay at the lowest load.
    lengths = {
        name: resolve_run_length(scenario, duration_s, warmup_s, min(loads, default=1.0))
        for name, scenario in named_scenarios.items()
        if duration_s is not None or not _is_single_window(scenario)
    }
    durations_s = {name: lengths[name].duration_s if name in lengths else None for name in named_scenarios}
    if warmup_s and not lengths:
        raise InputError(f"warmup_s: a single window has none, so warmup_s={warmup_s} needs a duration_s")
    if paired:
        _check_pairing(list(named_scenarios), lengths)
    options = {"tries": tries, "time_limit_s": time_limit_s}
    options = {name: np.array(value).item() for name, value in options.items() if value is not None}  # no NumPy scalars
    schedulers_by_scenario = {
        name: _resolve_schedulers(scenario, schedulers, options) for name, scenario in named_scenarios.items()
    }
    all_schedulers = [scheduler for by_label in schedulers_by_scenario.values() for scheduler in by_label.values()]
    cycles = _load_dtx_cycles(dtx, durations_s)
    _check_run_count((len(all_schedulers) + len(cycles) * len(named_scenarios)) * len(counts or loads) * len(seeds))
    _check_options_are_used(options, all_schedulers)
    user_metrics = _resolve_user_metrics(figures, durations_s)

    job_factory = JobFactory(seeds[0], duration_s, user_metrics, [Path(path) for path in include], inputs_declared)
    planned_jobs = []
    for name, base_scenario in named_scenarios.items():
        for (count_column, scenario), load in product(_get_count_variants(base_scenario, group, counts), loads):
            _check_scaled_load(scenario, load, durations_s[name])
            entries = _list_entries(scenario, schedulers_by_scenario[name], cycles)
            for (label, (entry_scenario, scheduler)), seed in product(entries.items(), seeds):
                run = {"scenario": name, "load": load, **count_column, "scheduler": label, "seed": seed}
                jobs = job_factory.create_jobs(run, entry_scenario, scheduler, lengths.get(name))
                planned_jobs += [_PlannedJob(run, job) for job in jobs]
    definitions = {name: _get_portable_definition(scenario) for name, scenario in named_scenarios.items()}
    if out is not None:
        check_output_directory(out, OUTPUT_FILES)

    with tempfile.TemporaryDirectory() as temporary_directory:
        campaign = Campaign(temporary_directory if out is None else out, workers, ray_address, progress)
        outcomes = _run_jobs(campaign, planned_jobs)
    runs, slice_runs, failures = _collect_rows(planned_jobs, outcomes, keeps_logs=bool(out))

    settings: dict[str, Any] = {
        "scenarios": list(named_scenarios),
        "schedulers": list(dict.fromkeys(run["scheduler"] for run, _ in planned_jobs)),
        "seeds": seeds,
        "loads": loads,
    }
    if counts:
        settings |= {"group": group, "counts": counts}
    settings["duration_s"] = durations_s
    if lengths:
        settings["warmup_s"] = {name: length.warmup_s for name, length in lengths.items()}
    settings |= options
    if paired:
        settings["paired"] = True
    if cycles:
        settings["dtx"] = [cycle.model_dump() for cycle in cycles]
    if user_metrics:
        settings["figures"] = list(user_metrics)
    idealised = [name for name, scenario in named_scenarios.items() if scenario.window_ms and is_idealised(scenario)]
    if idealised:
        settings["idealised_grids"] = idealised
    comparison = Comparison(
        runs=runs,
        slice_runs=slice_runs,
        baselines={name: next(iter(by_label)) for name, by_label in schedulers_by_scenario.items()},
        failures=failures,
        settings=settings,
        scenarios=definitions,
        revision=get_revision(),
    )
    if out is not None:
        comparison.write(out, plot_format)
    return comparison


def _run_jobs(campaign: Campaign, planned_jobs: Sequence[_PlannedJob]) -> list[Outcome]:
    """Run the jobs seed by seed, so that the first workers compile different schedulers. Keep the outcomes' order."""
    order = sorted(range(len(planned_jobs)), key=lambda index: planned_jobs[index].run["seed"])
    outcomes = campaign.run([planned_jobs[index].job for index in order], "Comparing")
    outcome_by_index = dict(zip(order, outcomes, strict=True))
    return [outcome_by_index[index] for index in range(len(planned_jobs))]


def _collect_rows(
    planned_jobs: Sequence[_PlannedJob], outcomes: Sequence[Outcome], keeps_logs: bool
) -> tuple[list[Row], list[Row], list[Row]]:
    """Return the rows of `Comparison.runs`, `slice_runs` and `failures`."""
    runs: dict[tuple[Any, ...], Row] = {}  # a single window's run merges the values of two jobs
    slice_runs = []
    failures = {}  # by job name, since several runs can share a job
    for (run, job), outcome in zip(planned_jobs, outcomes, strict=True):
        if outcome.error is None:
            runs.setdefault(tuple(run.values()), dict(run)).update(outcome.value["cell"])
            slice_runs += [run | row for row in outcome.value["slices"]]
        else:
            failures[job.name] = outcome.describe_failure()
            if not keeps_logs:
                del failures[job.name]["log"]
    return list(runs.values()), slice_runs, list(failures.values())


def _validate_seeds(seeds: int | Sequence[int]) -> list[int]:
    seed_sequence = range(seeds) if isinstance(seeds, int | np.integer) else seeds
    if not 1 <= len(seed_sequence[: MAX_RUNS + 1]) <= MAX_RUNS:  # `len` overflows on a huge range
        raise InputError(f"seeds: the number of seeds must be from 1 to {MAX_RUNS:,}, but got {seeds!r:.60}")
    is_valid = all(isinstance(seed, int | np.integer) and seed >= 0 for seed in seed_sequence)
    if not is_valid or len(set(seed_sequence)) < len(seed_sequence):
        raise InputError(f"seeds: must be non-negative integers, each given once, not {seeds!r:.60}")
    return [int(seed) for seed in seed_sequence]


def _check_sweep(loads: Sequence[float], counts: Sequence[int], group: str | int | None) -> None:
    for load in loads:
        check_load(load)
    if counts and len(loads) > 1:
        raise InputError(f"loads: a sweep over counts takes only one load, not {loads}")
    if group is not None and not counts:
        raise InputError(f"counts: are required for a sweep of group {group!r}")


def _check_pairing(scenario_labels: Sequence[str], lengths: Mapping[str, RunLength]) -> None:
    if len(scenario_labels) < 2:
        raise InputError(f"paired: needs two or more scenarios, but got only {scenario_labels}")
    window_labels = [label for label in scenario_labels if label not in lengths]
    if lengths and window_labels:
        raise InputError(f"paired: {window_labels[0]} is a single window, so it needs a duration_s like the others")


def _check_run_count(run_count: int) -> None:
    if not 1 <= run_count <= MAX_RUNS:
        raise InputError(f"scenarios x schedulers x loads x seeds must be from 1 to {MAX_RUNS:,}, not {run_count:,}")


def _check_options_are_used(options: Mapping[str, Any], schedulers: Sequence[ComparedScheduler]) -> None:
    for name in sorted(options):
        if not any(name in scheduler.resolved.options for scheduler in schedulers):
            raise InputError(f"{name}: none of these schedulers takes it on these scenarios, but got {options[name]}")


def _check_scaled_load(scenario: Scenario, load: float, duration_s: float | None) -> None:
    """Scale the scenario as a run will, which raises an `InputError` if a flow then exceeds its limit."""
    if duration_s is None:
        scenario.scale_load(load)
        return
    for flow in scenario.flows:
        if not flow.index_in_group:
            scenario.get_traffic(flow.sla).scale_load(load)


def _index_by_label[Value](pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    """Build a dict from (label, value) pairs. A repeated label gets a number, as in `pf (2)`."""
    values: dict[str, Value] = {}
    for name, value in pairs:
        unique_name = name
        occurrence = 1
        while unique_name in values:
            occurrence += 1
            unique_name = f"{name} ({occurrence})"
        values[unique_name] = value
    return values


def _load_scenarios(scenarios: Any) -> dict[str, Scenario]:
    specs = scenarios if isinstance(scenarios, list | tuple) else [scenarios]
    return _index_by_label((_get_scenario_label(spec), load_scenario(spec)) for spec in specs)


def _get_scenario_label(spec: Any) -> str:
    if isinstance(spec, str | os.PathLike):
        return os.fspath(spec)
    name = spec.get("name") if isinstance(spec, Mapping) else getattr(spec, "name", None)
    return str(name or "scenario")


def _is_single_window(scenario: Scenario) -> bool:
    """Return whether nothing in a scenario changes from one window to the next."""
    return scenario.window_ms is not None and not any(flow.group.channel or flow.sla.traffic for flow in scenario.flows)


def _get_count_variants(
    scenario: Scenario, group: str | int | None, counts: Sequence[int]
) -> list[tuple[Row, Scenario]]:
    """Return the `count` column and the scenario for each count, or without a sweep the scenario alone."""
    if not counts:
        return [({}, scenario)]
    group_index = scenario.find_group_index(group)
    return [({"count": count}, scenario.with_count(group_index, count)) for count in counts]


def _load_dtx_cycles(specs: Sequence[Mapping[str, Any]], durations_s: Mapping[str, float | None]) -> list[Dtx]:
    """Validate the `dtx` argument, given each scenario's duration."""
    for scenario_label, duration_s in durations_s.items():
        if specs and duration_s is None:
            raise InputError(f"dtx: applies to a simulation, so {scenario_label} needs a duration_s")
    return [validate_document(Dtx, spec, "dtx") for spec in ([specs] if isinstance(specs, Mapping) else specs)]


def _list_entries(
    scenario: Scenario, schedulers: Mapping[str, ComparedScheduler], cycles: Sequence[Dtx]
) -> dict[str, tuple[Scenario, ComparedScheduler]]:
    """Return what is compared on a scenario, by label: each scheduler, and then the first with each `dtx` cycle."""
    entries = [(label, (scenario, scheduler)) for label, scheduler in schedulers.items()]
    first_label, first_scheduler = next(iter(schedulers.items()))
    for cycle in cycles:
        label = f"{first_label}, dtx {cycle.period_ms:g}:{cycle.on_ms:g}{' staggered' if cycle.staggered else ''}"
        fields = {key: getattr(scenario, key) for key in scenario.model_fields_set} | {"dtx": cycle}
        entries.append((label, (validate_document(Scenario, fields, label), first_scheduler)))
    return _index_by_label(entries)


def _get_portable_definition(scenario: Scenario) -> dict[str, Any]:
    """Return a scenario's fields, with each trace as its file name and digest instead of a local path."""

    def describe_file(path: Path) -> dict[str, str]:
        return {"file": path.name, "sha256": compute_file_digest(path)}

    return json.loads(json.dumps(scenario.model_dump(exclude_none=True), default=describe_file))


def _resolve_schedulers(scenario: Scenario, specs: Any, options: Mapping[str, Any]) -> dict[str, ComparedScheduler]:
    """Resolve the `schedulers` argument for one scenario, by label."""
    if specs is None:
        builtin = get_scheduler_kind(scenario).builtin
        specs = [
            name
            for name, entry in builtin.items()
            if not entry.proves_bound and (scenario.cell_count > 1 or not entry.is_for_layouts)
        ]
    elif isinstance(specs, str | os.PathLike) or callable(specs):
        specs = [specs]
    if not isinstance(specs, Mapping):
        specs = _index_by_label((get_display_name(spec), spec) for spec in specs)
    return {name: resolve_compared_scheduler(scenario, spec, options) for name, spec in specs.items()}


def _resolve_user_metrics(specs: Any, durations_s: Mapping[str, float | None]) -> UserMetrics:
    """Resolve the `figures` argument, given each scenario's duration."""
    if isinstance(specs, str) or callable(specs):
        specs = [specs]
    if not isinstance(specs, Mapping):
        specs = _index_by_label((_get_metric_name(spec), spec) for spec in specs)
    user_metrics = {}
    for name, spec in specs.items():
        if not isinstance(name, str) or name in (*METRICS, *_RUN_COLUMNS):
            raise InputError(f"figures: {name!r} cannot name a metric, since it is not a string or is already taken")
        if callable(spec):
            user_metrics[name] = spec
        elif isinstance(spec, str) and is_import_path(spec):
            user_metrics[name] = import_callable(spec, "figure")
        else:
            raise InputError(f"figures: {name} must be a callable or module:callable, not {spec!r:.60}")
    for scenario_label, duration_s in durations_s.items():
        if user_metrics and duration_s is None:
            raise InputError(f"figures: they are computed from a simulation, so {scenario_label} needs a duration_s")
    return user_metrics


def _get_metric_name(spec: Any) -> str:
    return get_display_name(spec) if callable(spec) else str(spec).rpartition(":")[2]
