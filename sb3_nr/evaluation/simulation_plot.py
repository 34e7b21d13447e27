"""The plot of a simulation's result."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from sb3_nr._utils.plotting import PALETTE, create_figure, escape_label
from sb3_nr.evaluation.simulation_result import Simulation
from sb3_nr.link.layouts.plot import plot_cell_activity, plot_map, plot_sinrs_by_cell

_SMOOTHED_POINT_COUNT = 100
_MAX_DELAY_CURVES = 6  # with more slices, one curve shows all packets
_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_PLOTTED_SLA_RATIO = 2
_MAX_DENSE_TICK_RATIO = 300  # a logarithmic axis that spans a larger ratio gets one tick per decade
_MAX_SCHEDULER_LABEL_LENGTH = 60
_MAX_SLICE_LABEL_LENGTH = 30


class _DelayHistogram(NamedTuple):
    upper_edges_ms: np.ndarray
    packet_counts: np.ndarray
    dropped_count: int


def plot_simulation(result: Simulation) -> Figure:
    """Plot throughput, buffers, and head-of-line delay or SLA ratios over time, and the tail of the packet delay.

    :param result: The simulation's result. A layout's also gets a map.
    """
    if result.cells:
        figure, all_axes = create_figure(2, 3, size_in=(15, 6.5))
        throughput_axes, buffer_axes, upper_map_axes, qos_axes, delay_axes, lower_map_axes = all_axes
        _plot_layout(upper_map_axes, lower_map_axes, result)
    else:
        figure, all_axes = create_figure(2, 2, size_in=(10, 6.5))
        throughput_axes, buffer_axes, qos_axes, delay_axes = all_axes
    timeline = result.timeline
    time_s = timeline["time_ms"] / 1000
    _plot_smoothed(throughput_axes, time_s, timeline["throughput_mbps"], "throughput (Mbit/s)")
    _plot_smoothed(buffer_axes, time_s, timeline["buffer_bytes"] / 1000, "mean buffer of a UE (kB)")
    if "throughput_ratio_min" in timeline:
        _plot_sla_ratios(qos_axes, time_s, timeline)
    else:
        _plot_smoothed(qos_axes, time_s, timeline["hol_delay_ms"], "mean head-of-line delay (ms)")
    _plot_delay_tails(delay_axes, result)
    title = f"{result.scheduler[-_MAX_SCHEDULER_LABEL_LENGTH:]}, {result.duration_s:g} s"
    figure.suptitle(escape_label(title), x=0.01, ha="left")
    return figure


def _plot_smoothed(axes: Axes, time_s: np.ndarray, values: np.ndarray, label: str) -> None:
    """Plot all points faintly, and above them the means over bins of consecutive points."""
    axes.plot(time_s, values, lw=0.5, alpha=0.3, color=PALETTE[0])
    bin_starts = np.arange(0, len(values), math.ceil(len(values) / _SMOOTHED_POINT_COUNT))
    bin_sizes = np.diff(bin_starts, append=len(values))
    mean_time_s = np.add.reduceat(time_s, bin_starts) / bin_sizes
    mean_values = np.add.reduceat(values, bin_starts) / bin_sizes
    axes.plot(mean_time_s, mean_values, color=PALETTE[0])
    axes.set(xlabel="time (s)", ylabel=label, ylim=(0, None))


def _plot_sla_ratios(axes: Axes, time_s: np.ndarray, timeline: dict[str, np.ndarray]) -> None:
    axes.plot(time_s, timeline["throughput_ratio_min"], ".", ms=3, label="throughput")
    axes.plot(time_s, timeline["latency_ratio_min"], "--", lw=1.2, label="latency")
    max_ratio = min(np.nanmax(timeline["throughput_ratio_min"], initial=1), _MAX_PLOTTED_SLA_RATIO)
    axes.set(xlabel="time (s)", ylabel="lowest SLA ratio (1 = met)", ylim=(-0.03, max_ratio + 0.2))
    axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)


def _plot_layout(upper_axes: Axes, lower_axes: Axes, result: Simulation) -> None:
    """Merge the two axes of the last column, and plot the map there, or the UEs' SINRs if they have no positions."""
    upper_axes.remove()
    lower_axes.set_subplotspec(lower_axes.get_gridspec()[:, -1])  # type: ignore[index]
    serving_cells = [ue["cell"] for ue in result.ues]
    is_missed = [ue["met"] is False for ue in result.ues]
    if result.cells[0]["x_m"] is None:
        sinrs_db = [ue["geometry_sinr_db"] for ue in result.ues]
        plot_sinrs_by_cell(lower_axes, len(result.cells), sinrs_db, serving_cells, is_missed)
        return
    cell_positions_m = [(cell["x_m"], cell["y_m"]) for cell in result.cells]
    azimuths_deg = np.array([cell["azimuth_deg"] for cell in result.cells], float)
    ue_positions_m = [(ue["x_m"], ue["y_m"]) for ue in result.ues]
    plot_map(lower_axes, cell_positions_m, azimuths_deg, ue_positions_m, serving_cells, is_missed)
    if "sleep_share" in result.cells[0]:  # the results of earlier releases have only the positions
        loads = [cell["prb_share"] or 0 for cell in result.cells]
        sleep_fractions = [cell["sleep_share"] for cell in result.cells]
        plot_cell_activity(lower_axes, cell_positions_m, azimuths_deg, loads, sleep_fractions)


def _get_delay_histograms(result: Simulation) -> dict[str, _DelayHistogram]:
    """Return the histogram of each slice that delivered packets, or one merged histogram if those are too many."""
    dropped_counts = {row["slice"]: row["dropped_packets"] for row in result.slices}
    histograms = {
        name: _DelayHistogram(columns["up_to_ms"], columns["packets"], dropped_counts[name])
        for name, columns in result.delay_histograms.items()
        if len(columns["packets"])
    }
    if len(histograms) <= _MAX_DELAY_CURVES:
        return histograms
    edges_ms = np.concatenate([histogram.upper_edges_ms for histogram in histograms.values()])
    packet_counts = np.concatenate([histogram.packet_counts for histogram in histograms.values()])
    order = edges_ms.argsort()
    return {"all packets": _DelayHistogram(edges_ms[order], packet_counts[order], result.cell["dropped_packets"])}


def _plot_delay_tails(axes: Axes, result: Simulation) -> None:
    """Plot each slice's delay CCDF, and mark its budget. A dropped packet counts as infinitely late."""
    histograms = _get_delay_histograms(result)
    colors = dict(zip(histograms, PALETTE, strict=False))
    for curve_index, (name, (edges_ms, packet_counts, dropped_count)) in enumerate(histograms.items()):
        ccdf = (packet_counts[::-1].cumsum()[::-1] + dropped_count) / (packet_counts.sum() + dropped_count)
        style = _LINE_STYLES[curve_index % len(_LINE_STYLES)] if len(packet_counts) > 1 else "o"
        label = escape_label(name[:_MAX_SLICE_LABEL_LENGTH])
        axes.step(edges_ms, ccdf, style, where="pre", color=colors[name], label=label)

    # A slice meets its budget if its curve passes below its marker.
    deadline_rows = [row for row in result.slices if row.get("latency_ms")]
    for row in deadline_rows:
        color = colors.get(row["slice"], "grey")
        axes.axvline(row["latency_ms"], color=color, lw=0.7, alpha=0.6)
        axes.plot(row["latency_ms"], 1 - row["reliability"], "X", color=color)
    if deadline_rows:
        axes.plot([], [], "X", color="grey", label="budget")

    axes.set(xlabel="packet delay (ms)", ylabel="share of packets at least that slow")
    if not histograms:
        axes.text(0.5, 0.5, "no packet was delivered", ha="center", transform=axes.transAxes)
        return
    axes.set(xscale="log", yscale="log")
    min_delay_ms, max_delay_ms = axes.get_xlim()
    ticks_per_decade = (1, 2, 5) if max_delay_ms < _MAX_DENSE_TICK_RATIO * min_delay_ms else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=ticks_per_decade))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.legend(frameon=False, loc="lower left")
