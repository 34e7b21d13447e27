"""The result of `compare`: means, paired differences, tables and plots."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING, Any, NamedTuple

from sb3_nr.evaluation.report import Report, format_markdown_table
from sb3_nr.evaluation.results import FORMAT_VERSION, METRIC_LABELS, Table, migrate_window_metric, open_result
from sb3_nr.evaluation.statistics import (
    CONFIDENCE,
    Estimate,
    FractionDifferenceEstimate,
    FractionEstimate,
    estimate_mean,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The metrics that are compared, if a run has them. None is a timing, so a comparison is reproducible.
METRICS = (
    "headroom",
    "sla_met_share",
    "late_share",
    "late_share_max",
    "window_sla_met_share",
    "throughput_ratio_min",
    "hol_delay_ms",
    "packet_delay_mean_ms",
    "packet_delay_p99_ms",
    "drop_share",
    "throughput_mbps",
    "fairness",
    "relative_power",
)
SLICE_METRICS = ("sla_met_share", "late_share", "packet_delay_p99_ms", "throughput_mbps")
_FRACTION_METRICS = ("sla_met_share", "late_share", "late_share_max", "window_sla_met_share", "drop_share", "fairness")
PLOT_FORMATS = ("pdf", "svg")
#: Glob patterns of the files that `Comparison.write` writes besides report.md.
OUTPUT_FILES = ("scenario-*.*", "runs.csv", "slice_runs.csv", "summary.csv", "paired_summary.csv", "comparison.json")
_SIGNIFICANCE_NOTE = "(* the interval excludes 0)"
_MAX_PLOTTED_SLICES = 6
_METRICS_PER_ROW = 3  # in a table, so that it fits a terminal, and in a plot


class MetricSummary(NamedTuple):
    """One metric of one scheduler on one scenario, at one load or count."""

    value: Estimate
    difference: Estimate | None  # from the baseline scheduler or scenario, paired by seed
    seeds: int  # number of seeds that gave a value


Summary = dict[tuple[Any, ...], dict[str, MetricSummary]]
_Samples = dict[tuple[Any, ...], dict[str, dict[int, float]]]  # by the key of a `Summary`, metric and seed


@dataclass(frozen=True)
class Comparison:
    """The runs of a comparison and their statistics. `runs` and `slice_runs` suit `pandas.DataFrame`."""

    runs: list[dict[str, Any]]  # a row for each scenario, load or count, scheduler and seed that finished
    slice_runs: list[dict[str, Any]]  # a row for each slice of those runs that have several
    baselines: dict[str, str]  # by scenario, the scheduler from which differences are taken
    failures: list[dict[str, Any]]
    settings: dict[str, Any]
    scenarios: dict[str, Any]  # the definition of each scenario, by its label
    revision: dict[str, Any]

    @property
    def sweep_parameter(self) -> str:
        """`load`, or `count` in a sweep of a UE group."""
        return "count" if "counts" in self.settings else "load"

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the user's metrics, followed by `METRICS`."""
        return (*self.settings.get("figures", ()), *METRICS)

    @property
    def baseline_scenario(self) -> str | None:
        """The scenario from which the others' differences are taken, or None without `paired`."""
        return self.settings["scenarios"][0] if self.settings.get("paired") else None

    @cached_property
    def summary(self) -> Summary:
        """The statistics by (scenario, load or count, scheduler), and then by metric."""
        return self._compare_schedulers(self.runs)

    @cached_property
    def slice_summary(self) -> Summary:
        """The statistics by (scenario, load or count, scheduler, slice), and then by metric."""
        return self._compare_schedulers(self.slice_runs)

    @cached_property
    def paired_summary(self) -> Summary:
        """As `summary`, with differences from `baseline_scenario` under the same scheduler. Empty without `paired`."""
        return self._compare_scenarios(self.runs)

    @cached_property
    def paired_slice_summary(self) -> Summary:
        """As `slice_summary`, with differences from the slice of the same name in `baseline_scenario`."""
        return self._compare_scenarios(self.slice_runs)

    @property
    def _key_columns(self) -> tuple[str, ...]:
        return "scenario", self.sweep_parameter, "scheduler", "slice"

    def _compare_schedulers(self, runs: list[dict[str, Any]]) -> Summary:
        samples = self._group_samples(runs)
        return {key: _summarize_metrics(samples, key, (*key[:2], self.baselines[key[0]], *key[3:])) for key in samples}

    def _compare_scenarios(self, runs: list[dict[str, Any]]) -> Summary:
        if self.baseline_scenario is None:
            return {}
        samples = self._group_samples(runs)
        return {
            key: _summarize_metrics(samples, key, (self.baseline_scenario, *key[1:]))
            for key in samples
            if key[0] != self.baseline_scenario
        }

    def _group_samples(self, runs: list[dict[str, Any]]) -> _Samples:
        samples: _Samples = {}
        for run in runs:
            key = tuple(run[column] for column in self._key_columns if column in run)
            samples_by_metric = samples.setdefault(key, {})
            for metric in self.metrics:
                if metric in run:
                    samples_by_metric.setdefault(metric, {})[run["seed"]] = run[metric]
        return samples

    def flatten_summary(self, summary: Summary) -> list[dict[str, Any]]:
        """Return a row for each key and metric of a summary, with 95% intervals.

        :param summary: `self.summary` or `self.slice_summary`.
        """
        return self._build_summary_rows(summary, self.baselines)

    def _flatten_paired_summaries(self) -> list[dict[str, Any]]:
        baselines = dict.fromkeys(self.scenarios, self.baseline_scenario)
        return self._build_summary_rows(self.paired_summary | self.paired_slice_summary, baselines)

    def _build_summary_rows(self, summary: Summary, baselines: Mapping[str, str | None]) -> list[dict[str, Any]]:
        rows = []
        for key, summaries in summary.items():
            key_columns = dict(zip(self._key_columns, key, strict=False))
            for metric, (value, difference, seed_count) in summaries.items():
                row = {
                    **key_columns,
                    "metric": metric,
                    "seeds": seed_count,
                    "mean": value.mean,
                    "half_width": value.half_width,
                    "baseline": baselines[key_columns["scenario"]],
                    "difference": None if difference is None else difference.mean,
                    "difference_half_width": None if difference is None else difference.half_width,
                }
                row["low"], row["high"] = _get_interval(value)
                row["difference_low"], row["difference_high"] = _get_interval(difference)
                rows.append(row)
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Return the document of comparison.json."""
        return {
            "format_version": FORMAT_VERSION,
            "confidence": CONFIDENCE,
            "summary": self.flatten_summary(self.summary),
            "slice_summary": self.flatten_summary(self.slice_summary),
            "paired_summary": self._flatten_paired_summaries(),
            **{field.name: getattr(self, field.name) for field in fields(self)},
        }

    @classmethod
    def load_json(cls, path: str | os.PathLike[str]) -> Comparison:
        """Read a comparison that `write` wrote.

        :param path: Path of its comparison.json.
        """
        with open_result(path, "a comparison.json of `sb3-nr compare`") as (version, document):
            if version == 1:
                simulated = {name for name, duration_s in document["settings"]["duration_s"].items() if duration_s}
                migrate_window_metric(run for run in document["runs"] if run["scenario"] in simulated)
                document["slice_runs"] = []
            return cls(**{field.name: document[field.name] for field in fields(cls)})

    def _select_scenario(self, summary: Summary, scenario: str) -> tuple[Summary, list[str]]:
        """Return a scenario's entries of `summary`, without the scenario in their keys, and the metrics they have."""
        entries = {key[1:]: summaries for key, summaries in summary.items() if key[0] == scenario}
        metrics = [metric for metric in self.metrics if any(metric in summaries for summaries in entries.values())]
        return entries, metrics

    def build_tables(self, scenario: str) -> Iterator[Table]:
        """Yield tables of the means and paired differences, a few metrics at a time, and then one of the slices.

        With `paired`, the differences from `baseline_scenario` follow.

        :param scenario: The scenario's label.
        """
        title = scenario
        if self.settings["duration_s"][scenario] is None:
            title += " (one window)"
        if scenario in self.settings.get("idealised_grids", ()):
            title += " (idealised grid)"
        key_headers = [self.sweep_parameter.title(), "Scheduler"]

        entries, metrics = self._select_scenario(self.summary, scenario)
        for table_metrics in batched(metrics, _METRICS_PER_ROW, strict=False):
            headers = [*key_headers, *(METRIC_LABELS.get(metric, metric) for metric in table_metrics)]
            yield Table(f"{title}: means with 95% intervals", headers, self._format_means(entries, table_metrics))
            difference_rows = _format_differences(entries, table_metrics)
            if difference_rows:
                subtitle = f"paired differences from {self.baselines[scenario]} {_SIGNIFICANCE_NOTE}"
                yield Table(f"{title}: {subtitle}", headers, difference_rows)

        entries, metrics = self._select_scenario(self.slice_summary, scenario)
        if entries:
            headers = [*key_headers, "Slice", *(METRIC_LABELS[metric] for metric in metrics)]
            yield Table(f"{title}: each slice", headers, self._format_means(_sort_by_slice(entries), metrics))
        yield from self._build_paired_tables(scenario, key_headers)

    def _build_paired_tables(self, scenario: str, key_headers: list[str]) -> Iterator[Table]:
        title = f"{scenario} minus {self.baseline_scenario}"
        entries, metrics = self._select_scenario(self.paired_summary, scenario)
        for table_metrics in batched(metrics, _METRICS_PER_ROW, strict=False):
            if rows := _format_differences(entries, table_metrics):
                headers = [*key_headers, *(METRIC_LABELS.get(metric, metric) for metric in table_metrics)]
                yield Table(f"{title}: paired differences {_SIGNIFICANCE_NOTE}", headers, rows)
        entries, metrics = self._select_scenario(self.paired_slice_summary, scenario)
        if rows := _format_differences(_sort_by_slice(entries), metrics):
            headers = [*key_headers, "Slice", *(METRIC_LABELS[metric] for metric in metrics)]
            yield Table(f"{title}: each slice {_SIGNIFICANCE_NOTE}", headers, rows)

    def _format_means(self, entries: Summary, metrics: Sequence[str]) -> list[list[Any]]:
        return [
            [*key, *(self._format_mean(summaries.get(metric)) for metric in metrics)]
            for key, summaries in entries.items()
        ]

    def _format_mean(self, summary: MetricSummary | None) -> str | None:
        if summary is None:
            return None
        if summary.seeds == len(self.settings["seeds"]):
            return f"{summary.value}"
        return f"{summary.value} ({summary.seeds} seeds)"

    def __str__(self) -> str:
        tables = [table for scenario in self.scenarios for table in self.build_tables(scenario)]
        blocks = [f"{table.title}\n\n{format_markdown_table(table.headers, table.rows)}" for table in tables]
        blocks += [f"{failure['job']} failed: {failure['error']}" for failure in self.failures]
        return "\n\n".join(blocks)

    def create_figures(self, scenario: str) -> Iterator[tuple[str, Figure]]:
        """Yield each plot after the suffix of its file's stem.

        They show all metrics, a sweep's SLAs met in one panel for a paper, the power with `dtx`, and the slices.

        :param scenario: The scenario's label.
        """
        from sb3_nr.evaluation.comparison_plot import plot_panels, plot_power_tradeoff

        seed_count = len(self.settings["seeds"])
        subtitle = "one seed" if seed_count == 1 else f"means over {seed_count} seeds, with 95% intervals"
        title = f"{scenario}: {subtitle}"
        sweep_label = self._get_sweep_label(scenario)

        entries, metrics = self._select_scenario(self.summary, scenario)
        if sweep_label and self.sweep_parameter == "load" and metrics != ["headroom"]:
            metrics = [metric for metric in metrics if metric != "headroom"]  # it is equal at every load
        if metrics:
            column_count = 2 if len(metrics) == 4 else min(len(metrics), _METRICS_PER_ROW)  # 4 fill a square
            panels = {("", metric): _get_panel_data(entries, metric) for metric in metrics}
            yield "", plot_panels(title, panels, column_count, sweep_label)
        if sweep_label and (met_fractions := _get_panel_data(entries, "sla_met_share")):
            yield "-slas", plot_panels("", {("", "sla_met_share"): met_fractions}, 1, sweep_label)
        if "dtx" in self.settings and (late_fractions := _get_panel_data(entries, "late_share")):
            yield "-power", plot_power_tradeoff(title, late_fractions, _get_panel_data(entries, "relative_power"))

        entries, metrics = self._select_scenario(self.slice_summary, scenario)
        if entries:
            panels = {}
            for name in _get_slice_names(entries)[:_MAX_PLOTTED_SLICES]:
                slice_entries = {key: summaries for key, summaries in entries.items() if key[-1] == name}
                panels |= {(name, metric): _get_panel_data(slice_entries, metric) for metric in metrics}
            yield "-slices", plot_panels(title, panels, len(metrics), sweep_label)

    def _get_sweep_label(self, scenario: str) -> str | None:
        """Return the label of the x axis, or None if there is only one load or count."""
        if len(self.settings[f"{self.sweep_parameter}s"]) <= 1:
            return None
        if self.sweep_parameter == "load":
            return "Load (factor on the scenario's)"
        group = self.settings["group"]
        is_per_cell = any(
            "count_per_cell" in entry and (group is None or str(group) in (str(index), entry.get("name")))
            for index, entry in enumerate(self.scenarios[scenario]["ues"])
        )
        return f"{group or 'UE'} count{' per cell' if is_per_cell else ''}"

    def write(self, directory: str | os.PathLike[str], plot_format: str = "pdf") -> Report:
        """Write report.md, each scenario's plots, the CSV files and comparison.json.

        :param directory: The output directory.
        :param plot_format: The vector format in which each plot is written besides PNG.
        :return: The report.
        """
        from sb3_nr._utils.plotting import save_figure

        report = Report(directory, "Comparison of schedulers", self.settings)
        report.failures += self.failures
        report.add_text(
            "Intervals are Student's t over the seeds. Every seed replays the same rows of a recorded trace, "
            "so they do not cover other recordings."
        )
        for scenario_number, scenario in enumerate(self.scenarios, 1):
            for table in self.build_tables(scenario):
                report.add_section(table.title)
                report.add_table(table.headers, table.rows)
            for suffix, figure in self.create_figures(scenario):
                stem = f"scenario-{scenario_number}{suffix}"
                report.add_figure(stem, figure, scenario)
                with report.create_file(f"{stem}.{plot_format}") as path:
                    save_figure(figure, path)
        report.add_section("Data")
        report.add_csv("runs", self.runs)
        if self.slice_runs:
            report.add_csv("slice_runs", self.slice_runs)
        report.add_csv("summary", self.flatten_summary(self.summary) + self.flatten_summary(self.slice_summary))
        if paired_rows := self._flatten_paired_summaries():
            report.add_csv("paired_summary", paired_rows)
        with report.create_file("comparison.json") as path:
            path.write_text(json.dumps(self.to_dict(), indent=1), encoding="utf-8")
        report.write()
        return report


def _summarize_metrics(
    samples: _Samples, key: tuple[Any, ...], baseline_key: tuple[Any, ...]
) -> dict[str, MetricSummary]:
    """Summarize each metric of `key` over the seeds, and its differences on the seeds that `baseline_key` has too."""
    baseline_samples = {} if key == baseline_key else samples.get(baseline_key, {})
    summaries = {}
    for metric, values in samples[key].items():
        baseline_values = baseline_samples.get(metric, {})
        differences = [value - baseline_values[seed] for seed, value in values.items() if seed in baseline_values]
        estimate = estimate_mean(list(values.values()))
        difference = estimate_mean(differences) if differences else None
        if metric in _FRACTION_METRICS:
            estimate = FractionEstimate(*estimate)
            difference = difference and FractionDifferenceEstimate(*difference)
        summaries[metric] = MetricSummary(estimate, difference, len(values))
    return summaries


def _get_interval(estimate: Estimate | None) -> tuple[float | None, float | None]:
    if estimate is None or estimate.half_width is None:
        return None, None
    return estimate.interval


def _format_differences(entries: Summary, metrics: Sequence[str]) -> list[list[Any]]:
    """Return a table row for each entry that has a paired difference."""
    rows = []
    for key, summaries in entries.items():
        differences = [_format_difference(summaries.get(metric)) for metric in metrics]
        if any(differences):
            rows.append([*key, *differences])
    return rows


def _format_difference(summary: MetricSummary | None) -> str | None:
    if summary is None or summary.difference is None:
        return None
    marker = " *" if summary.difference.differs_from_zero else ""
    return f"{summary.difference:+}{marker}"


def _get_slice_names(slice_entries: Summary) -> list[str]:
    return list(dict.fromkeys(key[-1] for key in slice_entries))


def _sort_by_slice(slice_entries: Summary) -> Summary:
    names = _get_slice_names(slice_entries)
    return dict(sorted(slice_entries.items(), key=lambda entry: names.index(entry[0][-1])))


def _get_panel_data(entries: Summary, metric: str) -> dict[tuple[float, str], Estimate]:
    """Return a metric's estimates by load or count, and scheduler."""
    return {key[:2]: summaries[metric].value for key, summaries in entries.items() if metric in summaries}
