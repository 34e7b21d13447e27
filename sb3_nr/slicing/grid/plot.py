"""Rendering of a schedule's time-frequency grid, as a Matplotlib figure, an RGB image or text."""

import string

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sb3_nr import nr
from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._utils.plotting import PALETTE, create_figure, escape_label
from sb3_nr.nr.carrier import BASE_PRB_BANDWIDTH_HZ
from sb3_nr.scenario.schema import Scenario
from sb3_nr.slicing.grid.schedule import Schedule

_ROW_MHZ = BASE_PRB_BANDWIDTH_HZ / 1e6
_SLICE_COLORS = PALETTE[:7]
_MIN_LABELED_HEIGHT = 0.03  # of the carrier; a smaller rectangle cannot hold its UE's index
_MIN_LABELED_WIDTH = 0.025  # of the window
_DENSE_RECTANGLE_COUNT = 500  # from this count on, edges are thin
_MAX_LABELED_DEADLINES = 6
_MAX_SCHEDULER_CHARACTERS = 40
_MAX_LEGEND_CHARACTERS = 30
_MAX_DEADLINE_LABEL_CHARACTERS = 24
_MAX_TEXT_LINES = 27


def plot_grid(schedule: Schedule) -> Figure:
    """Plot a schedule in a new figure, with a title and a legend.

    :param schedule: The schedule.
    """
    figure, axes = create_figure(size_in=(9, 5))
    handles = plot_allocations(axes, schedule.scenario, schedule.rectangles)
    title = f"{schedule.slas_met} of {len(schedule.scenario.flows)} SLAs met, {schedule.throughput_mbps:.1f} Mbit/s"
    if schedule.idealised_grid:
        title += ", on an idealised grid"
    if schedule.scheduler:
        title = f"{schedule.scheduler[-_MAX_SCHEDULER_CHARACTERS:]}: {title}"
    axes.set_title(escape_label(title), loc="left")
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, title="numbers are UEs")
    return figure


def plot_allocations(axes: Axes, scenario: Scenario, rectangles: np.ndarray) -> list[Artist]:
    """Plot each rectangle in its slice's color with its UE's index, and a line at each deadline.

    :param axes: The axes to plot on.
    :param scenario: The scenario that was scheduled.
    :param rectangles: The allocations, as in `Schedule.rectangles`.
    :return: The legend handles.
    """
    handles = _plot_rectangles(axes, scenario, rectangles) + _plot_deadlines(axes, scenario)
    axes.set(
        xlim=(0, scenario.window_ms),
        ylim=(0, scenario.frequency_unit_count * _ROW_MHZ),
        xlabel="time (ms)",
        ylabel="frequency (MHz)",
    )
    return handles


def _plot_rectangles(axes: Axes, scenario: Scenario, rectangles: np.ndarray) -> list[Artist]:
    slice_names = {(flow.ue, flow.slice): flow.slice_name for flow in scenario.flows}
    labels = list(dict.fromkeys(slice_names.values()))
    if len(labels) > len(_SLICE_COLORS):
        labels[len(_SLICE_COLORS) - 1 :] = ["other slices"]
    label_indices = {label: index for index, label in enumerate(labels)}
    polygons_by_label: list[list[list[tuple[float, float]]]] = [[] for _ in labels]
    for ue_index, slice_index, numerology, slot, row, prb_count in rectangles.tolist():
        row_count = prb_count << numerology
        start_ms = slot * nr.get_slot_duration_ms(numerology)
        end_ms = (slot + 1) * nr.get_slot_duration_ms(numerology)
        low_mhz = row * _ROW_MHZ
        high_mhz = (row + row_count) * _ROW_MHZ
        label_index = label_indices.get(slice_names[ue_index, slice_index], len(labels) - 1)
        polygon = [(start_ms, low_mhz), (end_ms, low_mhz), (end_ms, high_mhz), (start_ms, high_mhz)]
        polygons_by_label[label_index].append(polygon)
        relative_height = row_count / scenario.frequency_unit_count
        relative_width = (end_ms - start_ms) / scenario.window_ms
        if relative_height > _MIN_LABELED_HEIGHT and relative_width > _MIN_LABELED_WIDTH:
            axes.text(
                (start_ms + end_ms) / 2,
                (low_mhz + high_mhz) / 2,
                str(ue_index),
                bbox={"fc": "white", "ec": "none", "alpha": 0.7, "pad": 0.8},
                ha="center",
                va="center_baseline",
                fontsize=7,
            )
    edge_width = 0.7 if len(rectangles) < _DENSE_RECTANGLE_COUNT else 0.1
    handles: list[Artist] = []
    for label, polygons, color in zip(labels, polygons_by_label, _SLICE_COLORS, strict=False):
        legend_label = escape_label(label[:_MAX_LEGEND_CHARACTERS])
        collection = PolyCollection(polygons, fc=color, ec="white", lw=edge_width, label=legend_label)
        handles.append(axes.add_collection(collection))
    return handles


def _plot_deadlines(axes: Axes, scenario: Scenario) -> list[Artist]:
    """Plot the deadlines that fall inside the window, and return their legend handle if there are any."""
    slice_names_by_deadline: dict[float, list[str]] = {}
    for flow in scenario.flows:
        if flow.latency_ms < scenario.step_ms:
            slice_names_by_deadline.setdefault(flow.latency_ms, []).append(flow.slice_name)
    if not slice_names_by_deadline:
        return []
    deadlines_ms = list(slice_names_by_deadline)
    axes.vlines(deadlines_ms, 0, scenario.frequency_unit_count * _ROW_MHZ, color="black", ls="--", lw=1.2)
    if len(deadlines_ms) <= _MAX_LABELED_DEADLINES:
        labels = [
            escape_label(", ".join(dict.fromkeys(slice_names))[:_MAX_DEADLINE_LABEL_CHARACTERS])
            for slice_names in slice_names_by_deadline.values()
        ]
        axes.secondary_xaxis("top").set_xticks(deadlines_ms, labels, fontsize=8, rotation=20, ha="left")
    return [Line2D([], [], color="black", ls="--", lw=1.2, label="deadline")]


def render_image(schedule: Schedule) -> np.ndarray:
    """Render the figure of `plot_grid`.

    :param schedule: The schedule.
    :return: RGB bytes, indexed by [y, x, channel].
    """
    canvas = plot_grid(schedule).canvas
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3].copy()  # type: ignore[attr-defined]


def render_text(schedule: Schedule) -> str:
    """Render a schedule with one character per column and sampled row: a letter for each flow, and a dot if free.

    :param schedule: The schedule.
    """
    scenario = schedule.scenario
    max_numerology = scenario.allowed_numerologies[-1]
    letters = {
        (flow.ue, flow.slice): string.ascii_letters[flow_index % len(string.ascii_letters)]
        for flow_index, flow in enumerate(scenario.flows)
    }
    characters = np.full((scenario.frequency_unit_count, scenario.column_count), ".")
    for ue_index, slice_index, numerology, slot, row, prb_count in schedule.rectangles.tolist():
        width = 1 << (max_numerology - numerology)
        end_row = row + (prb_count << numerology)
        characters[row:end_row, slot * width : (slot + 1) * width] = letters[ue_index, slice_index]
    sampled_rows = range(0, scenario.frequency_unit_count, ceil_div(scenario.frequency_unit_count, _MAX_TEXT_LINES))
    lines = [f"{row:4} |{''.join(characters[row])}|" for row in reversed(sampled_rows)]
    return "\n".join([*lines, f"{schedule.slas_met} of {len(letters)} SLAs met"])
