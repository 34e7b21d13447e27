"""The plots of the slicing paper's report. A scheduler has the same colour and marker in all of them."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from sb3_nr import nr
from sb3_nr._utils.plotting import MARKERS, PALETTE, create_figure
from sb3_nr.papers.slicing_claims import PUBLISHED_AGENT, REPAIRED_AGENT, SCHEDULER_LABELS
from sb3_nr.papers.slicing_experiments import EXAMPLE_ACTIONS, replay_example
from sb3_nr.scenario import load_slicing_scenario
from sb3_nr.slicing.grid.paper_mdp import MAX_THROUGHPUT_RATIO
from sb3_nr.slicing.grid.plot import plot_allocations
from sb3_nr.slicing.grid.schedule import Schedule
from sb3_nr.slicing.grid.stacking import ALLOCATION_FIELDS

SMOOTHING_EPISODES = 25  # The length of the moving average of the training curves.

_COLORS = {PUBLISHED_AGENT: PALETTE[3], REPAIRED_AGENT: PALETTE[0], "greedy": PALETTE[1], "learned": PALETTE[2]}
_HATCHES = {PUBLISHED_AGENT: "////", REPAIRED_AGENT: "", "greedy": "", "learned": ".."}
_MARKERS = dict(zip(SCHEDULER_LABELS, MARKERS, strict=False))
_BOUND_STYLE: dict[str, Any] = {"color": "black", "linewidth": 1.2, "label": "Bound", "zorder": 3}
_SLA_LINE_STYLE: dict[str, Any] = {"color": "grey", "linewidth": 0.7, "linestyle": ":"}

# In units of the distance between two configurations on the x axis.
_BAR_GROUP_WIDTH = 0.8
_BOUND_HALF_WIDTH = 0.45

_EXAMPLE_FREQUENCY_UNITS = 8  # The height of the grid in the paper's Figure 1.


def _split_by_scheduler(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows of each scheduler that has any, in the order of `SCHEDULER_LABELS`."""
    present_labels = set(rows.scheduler)
    return {label: rows[rows.scheduler == label] for label in SCHEDULER_LABELS if label in present_labels}


def _add_shared_legend(figure: Figure) -> None:
    """Add one legend above all panels, with each label once."""
    handles_by_label: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        handles_by_label.update(zip(labels, handles, strict=True))
    figure.legend(
        handles_by_label.values(),
        handles_by_label.keys(),
        loc="outside upper center",
        ncols=len(handles_by_label),
        frameon=False,
    )


def _plot_mean_and_range(axes: Axes, label: str, grouped_values: Any, **line_style: Any) -> None:
    """Plot the mean of each group of a pandas `SeriesGroupBy`, with a band from its minimum to its maximum."""
    minima = grouped_values.min()
    axes.plot(grouped_values.mean(), color=_COLORS[label], label=label, **line_style)
    axes.fill_between(minima.index, minima, grouped_values.max(), color=_COLORS[label], alpha=0.2, linewidth=0)


def plot_training(training_rows: pd.DataFrame, baseline_rows: pd.DataFrame) -> Figure:
    """Plot the SLAs met during training, with one column of panels for each bandwidth.

    :param training_rows: The table `training`.
    :param baseline_rows: The table `training_cells`, whose schedulers appear as horizontal lines.
    """
    bands = training_rows[training_rows.switching].groupby("bandwidth_mhz")
    column_count = len(bands)
    figure, _ = create_figure(2, column_count, (11.5, 5.4), sharex=True, sharey=True)
    for column_index, (bandwidth_mhz, band_rows) in enumerate(bands):
        sla_axes, success_axes = figure.axes[column_index::column_count]
        for label, rows in _split_by_scheduler(band_rows).items():
            line_style = "--" if label == PUBLISHED_AGENT else "-"
            for axes, values in ((sla_axes, rows.met_share), (success_axes, rows.met_share == 1)):
                smoothed_values = values.groupby(rows.training_seed).transform(_compute_moving_average)
                _plot_mean_and_range(axes, label, smoothed_values.groupby(rows.episode), linestyle=line_style)
        for label, rows in _split_by_scheduler(baseline_rows[baseline_rows.bandwidth_mhz == bandwidth_mhz]).items():
            met_fraction = rows.met_share.iloc[0]
            # Each scheduler's dashes have another offset, so that coinciding lines are both visible.
            dashes = (3 * SCHEDULER_LABELS.index(label), (3, 3))
            sla_axes.axhline(met_fraction, color=_COLORS[label], linestyle=dashes, label=label)
            success_axes.axhline(float(met_fraction == 1), color=_COLORS[label], linestyle=dashes, label=label)
        sla_axes.set(title=f"{bandwidth_mhz} MHz", ylim=(-0.03, 1.03))
        success_axes.set_xlabel("Training episode")
    figure.axes[0].set_ylabel("SLAs met (share)")
    figure.axes[column_count].set_ylabel("Episodes that meet all (share)")
    _add_shared_legend(figure)
    return figure


def _compute_moving_average(values: pd.Series) -> pd.Series:
    return values.rolling(SMOOTHING_EPISODES).mean()


def plot_example() -> Figure:
    """Plot the paper's Figure 1, with one panel for the grid after each action."""
    figure, panels = create_figure(2, 3, (10, 5), sharex=True, sharey=True)
    for axes, schedule, (column, numerology, prb_count) in zip(panels, replay_example(), EXAMPLE_ACTIONS, strict=True):
        _plot_example_grid(axes, schedule)
        title = f"t = {column}, µ = {numerology}, N = {prb_count}: {schedule.slas_met} of {len(schedule.met)} SLAs met"
        axes.set_title(title, fontsize=10)
        axes.set(xlim=(0, 1), ylim=(0, _EXAMPLE_FREQUENCY_UNITS + 0.2))
        axes.set(xlabel="Time (ms)", ylabel="Frequency (rows of 180 kHz)")
        axes.label_outer()
    _add_shared_legend(figure)
    return figure


def _plot_example_grid(axes: Axes, schedule: Schedule) -> None:
    """Plot the allocations of a 1 ms window, and the upper boundary of the allocated area."""
    column_count = schedule.scenario.column_count
    boundary = np.zeros(column_count)
    for ue_index, _, numerology, slot_index, bottom, prb_count in schedule.rectangles.tolist():
        slot_ms = nr.get_slot_duration_ms(numerology)
        start_ms = slot_index * slot_ms
        height = prb_count << numerology
        color = PALETTE[ue_index]
        axes.add_patch(Rectangle((start_ms, bottom), slot_ms, height, facecolor=color, edgecolor="white", alpha=0.6))
        label = f"UE {ue_index + 1}"
        axes.text(start_ms + slot_ms / 2, bottom + height / 2, label, ha="center", va="center", fontsize=8)
        columns_per_slot = column_count >> numerology
        boundary[slot_index * columns_per_slot : (slot_index + 1) * columns_per_slot] = bottom + height
    column_edges_ms = np.linspace(0, 1, column_count + 1)
    axes.stairs(boundary, column_edges_ms, baseline=None, color="black", linewidth=2, label="Boundary")


def plot_grids(allocation_rows: pd.DataFrame) -> Figure:
    """Plot each scheduler's allocations in configuration 1.

    :param allocation_rows: The table `grids`.
    """
    rows_by_scheduler = _split_by_scheduler(allocation_rows)
    cell = load_slicing_scenario("paper-1")
    figure, _ = create_figure(1, len(rows_by_scheduler), (11.5, 4), sharey=True)
    for axes, (label, rows) in zip(figure.axes, rows_by_scheduler.items(), strict=True):
        handles = plot_allocations(axes, cell, rows[list(ALLOCATION_FIELDS)].to_numpy())
        axes.set_title(f"{label}: {rows.slas_met.iloc[0]} of {len(cell.flows)} SLAs met", fontsize=10)
        axes.label_outer()
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    return figure


def _plot_bars(
    axes: Axes, window_rows: pd.DataFrame, column: str, title: str, ylabel: str, bounds: pd.Series | None = None
) -> None:
    """Plot `column` by configuration and scheduler. A bar is the mean over training seeds, with their range."""
    bar_width = _BAR_GROUP_WIDTH / len(SCHEDULER_LABELS)
    for label, rows in _split_by_scheduler(window_rows).items():
        grouped_values = rows.groupby("configuration")[column]
        means = grouped_values.mean()
        error_bars = np.maximum(0, [means - grouped_values.min(), grouped_values.max() - means])
        x_positions = means.index - _BAR_GROUP_WIDTH / 2 + (SCHEDULER_LABELS.index(label) + 0.5) * bar_width
        axes.bar(
            x_positions,
            means,
            bar_width,
            yerr=error_bars,
            error_kw={"linewidth": 0.7},
            label=label,
            color=_COLORS[label],
            hatch=_HATCHES[label],
            edgecolor="white",
            linewidth=0,
        )
        for x_position in x_positions[means == 0]:  # Without a label, a bar of height 0 would look like missing data.
            axes.text(x_position, 0, "0", ha="center", va="bottom", color=_COLORS[label], fontsize=9)
    if bounds is not None:
        axes.hlines(bounds, bounds.index - _BOUND_HALF_WIDTH, bounds.index + _BOUND_HALF_WIDTH, **_BOUND_STYLE)
    configurations = sorted(set(window_rows.configuration))
    axes.set(xticks=configurations, xlabel="Configuration of Table II", title=title, ylabel=ylabel)


def plot_windows(window_rows: pd.DataFrame, bound_rows: pd.DataFrame) -> Figure:
    """Plot the paper's Figure 2, and the headroom.

    :param window_rows: The rows of the table `windows` that have numerology switching.
    :param bound_rows: Those of the table `window_bounds`.
    """
    figure, panels = create_figure(3, 2, (11.5, 9.5))
    with_leftovers = window_rows[window_rows.leftovers]
    without_leftovers = window_rows[~window_rows.leftovers]
    bounds = bound_rows.set_index("configuration")
    peak_fraction_bounds = bounds.throughput_bound_mbps / bounds.peak_mbps
    headroom_bounds = bounds.headroom_bound

    ylabel = "Throughput / peak rate"
    title = "(a) With the leftovers handed out"
    _plot_bars(panels[0], with_leftovers, "share_of_peak", title, ylabel, peak_fraction_bounds)
    _plot_bars(panels[1], without_leftovers, "share_of_peak", "(a) Without them", ylabel, peak_fraction_bounds)

    # A throughput ratio counts late bits, and the bound does not, so an agent that misses deadlines can exceed it.
    ylabel = "Lowest throughput ratio"
    _plot_bars(panels[2], with_leftovers, "throughput_ratio_min", "(b) With the leftovers", ylabel, headroom_bounds)
    _plot_bars(panels[3], without_leftovers, "throughput_ratio_min", "(b) Without them", ylabel)
    panels[3].set_ylim(panels[2].get_ylim())

    _plot_bars(panels[4], with_leftovers, "latency_ratio_min", "(b) Latency", "Lowest latency ratio")
    _plot_bars(panels[5], with_leftovers, "headroom", "Headroom", "Largest factor on all rates", headroom_bounds)
    for axes in panels:
        axes.axhline(1, **_SLA_LINE_STYLE)
    _add_shared_legend(figure)
    return figure


def plot_traffic(traffic_rows: pd.DataFrame) -> Figure:
    """Plot the paper's Figure 3 or 4, with one column of panels for each scheduler.

    :param traffic_rows: The rows of the table `traffic` that belong to that figure.
    """
    rows_by_scheduler = _split_by_scheduler(traffic_rows)
    column_count = len(rows_by_scheduler)
    figure, _ = create_figure(3, column_count, (11.5, 6.2), sharex=True, sharey="row")
    for column_index, (label, rows) in enumerate(rows_by_scheduler.items()):
        throughput_axes, latency_axes, buffer_axes = figure.axes[column_index::column_count]
        for axes, ratios in ((throughput_axes, rows.throughput_ratio_min), (latency_axes, rows.latency_ratio_min)):
            axes.plot(rows.time_ms, ratios.clip(upper=MAX_THROUGHPUT_RATIO), ".", markersize=2, color=_COLORS[label])
            axes.axhline(1, label="SLA", **_SLA_LINE_STYLE)
        buffer_axes.plot(rows.time_ms, rows.buffer_kbit / 1000, linewidth=1, color=_COLORS[label])
        buffer_axes.plot(rows.time_ms, rows.buffer_bound_kbit / 1000, color="black", linewidth=0.5, label="Bound")
        throughput_axes.set_title(label)
        throughput_axes.set_ylim(-0.1, MAX_THROUGHPUT_RATIO + 0.1)
        latency_axes.set_ylim(-0.05, 1.1)
        buffer_axes.set_xlabel("Time (ms)")
    ylabels = ("(a) Lowest\nthroughput ratio", "(a) Lowest\nlatency ratio", "(b) Buffer\n(Mbit per UE)")
    for axes, ylabel in zip(figure.axes[::column_count], ylabels, strict=True):
        axes.set_ylabel(ylabel)
    _add_shared_legend(figure)
    return figure


def plot_scaling(scaling_rows: pd.DataFrame, bound_rows: pd.DataFrame) -> Figure:
    """Plot the paper's Figure 5, with one panel for each configuration and interpretation of the rates.

    :param scaling_rows: The table `scaling`.
    :param bound_rows: The table `scaling_bounds`.
    """
    cases = pd.concat([scaling_rows, bound_rows]).groupby(["configuration", "rates"])
    figure, panels = create_figure(len(cases) // 2, 2, (11.5, 7))
    for axes, ((configuration, rates), case_rows) in zip(panels, cases, strict=True):
        for label, rows in _split_by_scheduler(case_rows).items():
            _plot_mean_and_range(
                axes,
                label,
                rows.groupby("ues").slas_missed,
                marker=_MARKERS[label],
                markersize=8 if label == "greedy" else 4,  # The curve of `learned` would otherwise hide it.
                markerfacecolor="none",
                linewidth=1,
            )
        case_bounds = case_rows[case_rows.scheduler == "optimal"]
        axes.plot(case_bounds.ues, case_bounds.slas_missed, **_BOUND_STYLE)
        axes.set(title=f"Configuration {configuration}: {rates}", xlabel="UEs (two SLAs each)", ylabel="SLAs missed")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    _add_shared_legend(figure)
    return figure
