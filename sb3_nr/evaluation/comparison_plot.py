"""The plots of a comparison."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_nr._utils.plotting import MARKERS, PALETTE, create_figure, escape_label
from sb3_nr.evaluation.results import METRIC_LABELS
from sb3_nr.evaluation.statistics import Estimate

PanelData = dict[tuple[float, str], Estimate]  # by load or count, and scheduler

_MIN_LOG_SCALE_RATIO = 20  # between the largest and the smallest delay of a panel
_LINE_STYLES = ("-", "--", ":")  # the next one is used each time that the palette repeats
_MAX_HEADING_LENGTH = 40
_LINEAR_LATE_SHARE = 0.001  # the axis of late packets is logarithmic above this


def plot_panels(
    title: str, panels: Mapping[tuple[str, str], PanelData], column_count: int, sweep_label: str | None
) -> Figure:
    """Plot a grid of panels with means and confidence intervals.

    :param title: The figure's title.
    :param panels: Each panel's data by its heading and metric, in row-major order. An empty panel is left blank.
    :param column_count: Number of panels in a row.
    :param sweep_label: Label of the x axis, over which each scheduler gets a curve. With None, each gets one row.
    """
    schedulers = list(dict.fromkeys(scheduler for data in panels.values() for _, scheduler in data))
    row_count = math.ceil(len(panels) / column_count)
    panel_height_in = 3.2 if sweep_label else 1.2 + 0.3 * len(schedulers)
    size_in = (4 * column_count + 1, row_count * panel_height_in + 0.8)
    figure, _ = create_figure(row_count, column_count, size_in, sharey=not sweep_label)

    unused_axes = list(figure.axes)
    for axes, ((heading, metric), data) in zip(figure.axes, panels.items(), strict=False):
        if not data:
            continue
        unused_axes.remove(axes)
        if sweep_label:
            _plot_curves(axes, metric, data, schedulers)
            axes.set_xlabel(escape_label(sweep_label))
        else:
            _plot_rows(axes, metric, data, schedulers)
        axes.set_title(escape_label(heading[:_MAX_HEADING_LENGTH]), loc="left", fontsize=10)
    for axes in unused_axes:
        axes.remove()

    if sweep_label:
        handles: dict[Any, Any] = {curve.get_label(): curve for axes in figure.axes for curve in axes.containers}
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=2 * column_count, frameon=False)
    figure.suptitle(escape_label(title))
    return figure


def plot_power_tradeoff(title: str, late_fractions: PanelData, powers: PanelData) -> Figure:
    """Plot each scheduler's power against its late packets. A line joins its loads or counts.

    :param title: The figure's title.
    :param late_fractions: The estimates of `late_share`.
    :param powers: The estimates of `relative_power`, for the same keys.
    """
    figure, axes = create_figure(size_in=(7, 4.8))
    for scheduler_index, scheduler in enumerate(dict.fromkeys(name for _, name in late_fractions)):
        keys = [key for key in late_fractions if key[1] == scheduler]
        axes.errorbar(
            [late_fractions[key].mean for key in keys],
            [powers[key].mean for key in keys],
            xerr=_compute_error_bars([late_fractions[key] for key in keys]),
            yerr=_compute_error_bars([powers[key] for key in keys]),
            **_get_curve_style(scheduler_index, scheduler),
        )
    axes.set_xscale("symlog", linthresh=_LINEAR_LATE_SHARE)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=METRIC_LABELS["late_share"], ylabel=METRIC_LABELS["relative_power"], ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(escape_label(title))
    return figure


def _get_axis_settings(axis: str, metric: str, data: PanelData) -> dict[str, Any]:
    """Return `Axes.set` arguments for `axis`, x or y: logarithmic for widely spread delays, else linear from 0."""
    means = [estimate.mean for estimate in data.values()]
    settings = {f"{axis}label": METRIC_LABELS.get(metric) or escape_label(metric)}
    if min(means) < 0:  # only a user's metric can be negative
        return settings
    if metric.endswith("_ms") and 0 < _MIN_LOG_SCALE_RATIO * min(means) < max(means):
        return settings | {f"{axis}scale": "log"}
    max_value = max(estimate.interval[1] for estimate in data.values()) or 1
    return settings | {f"{axis}lim": (-0.03 * max_value, 1.06 * max_value)}


def _compute_error_bars(estimates: Collection[Estimate]) -> list[list[float]]:
    """Return the distances from the means to the lower ends of their intervals, and those to the upper ends."""
    return [[abs(estimate.interval[end] - estimate.mean) for estimate in estimates] for end in (0, 1)]


def _get_curve_style(scheduler_index: int, scheduler: str) -> dict[str, Any]:
    """Return the arguments of `Axes.errorbar` that tell one scheduler's curve from the others."""
    repeat_count, color_index = divmod(scheduler_index, len(PALETTE))
    return {
        "color": PALETTE[color_index],
        "marker": MARKERS[color_index],
        "markersize": 5,
        "linestyle": _LINE_STYLES[repeat_count % len(_LINE_STYLES)],
        "capsize": 2,
        "label": escape_label(scheduler),
    }


def _plot_curves(axes: Axes, metric: str, data: PanelData, schedulers: list[str]) -> None:
    for scheduler_index, scheduler in enumerate(schedulers):
        points = {sweep_value: estimate for (sweep_value, name), estimate in data.items() if name == scheduler}
        axes.errorbar(
            list(points),
            [estimate.mean for estimate in points.values()],
            _compute_error_bars(points.values()),
            **_get_curve_style(scheduler_index, scheduler),
        )
    axes.set(**_get_axis_settings("y", metric, data))
    axes.locator_params(axis="x", integer=all(isinstance(sweep_value, int) for sweep_value, _ in data))


def _plot_rows(axes: Axes, metric: str, data: PanelData, schedulers: list[str]) -> None:
    axes.errorbar(
        [estimate.mean for estimate in data.values()],
        [schedulers.index(scheduler) for _, scheduler in data],
        xerr=_compute_error_bars(data.values()),
        fmt="o",
        capsize=3,
    )
    axes.set_yticks(range(len(schedulers)), map(escape_label, schedulers))
    axes.set(ylim=(len(schedulers) - 0.5, -0.5), **_get_axis_settings("x", metric, data))
    axes.grid(axis="y", alpha=0.3)
