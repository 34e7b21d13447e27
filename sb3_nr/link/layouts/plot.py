"""The plot of a layout's cells and UEs."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.offsetbox import AnnotationBbox, DrawingArea
from matplotlib.patches import Circle, Patch, Wedge
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

# "tab20" alternates dark and light shades. The dark ones come first here, so that adjacent cells differ in hue.
_CELL_COLORS = np.array([colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))])
_SECTOR_MARKER_HALF_ANGLE_DEG = 45
_MAX_UE_OFFSET = 0.3  # from its cell's tick, in cells
_MIN_PLOTTED_SINR_DB = -30  # a UE without any signal is drawn here
_PIE_RADIUS_PT = 6
_PIE_OFFSET_PT = 17  # from the cell's position, along its boresight
_LOAD_COLOR = "#d55e00"
_SLEEP_COLOR = "#1b2a49"


def plot_map(
    axes: Axes,
    cell_positions_m: ArrayLike,
    cell_azimuths_deg: ArrayLike,
    ue_positions_m: ArrayLike,
    serving_cell: ArrayLike,
    is_sla_missed: ArrayLike,
) -> None:
    """Plot the cells, and each UE in the color of its serving cell.

    :param axes: The axes to plot on.
    :param cell_positions_m: The (x, y) of each cell.
    :param cell_azimuths_deg: The boresight of each cell, or NaN for an isotropic antenna.
    :param ue_positions_m: The position of each UE, starting with x and y.
    :param serving_cell: The index of each UE's serving cell.
    :param is_sla_missed: Whether each UE misses its SLA, which is marked with a black cross.
    """
    cell_positions = np.asarray(cell_positions_m)
    colors = _get_cell_colors(np.arange(len(cell_positions)))
    azimuths_deg = np.asarray(cell_azimuths_deg, float)
    for (x_m, y_m), azimuth_deg, color in zip(cell_positions, azimuths_deg, colors, strict=True):
        if np.isnan(azimuth_deg):
            marker = MarkerStyle("^")
            marker_size = 110
        else:
            wedge = Path.wedge(azimuth_deg - _SECTOR_MARKER_HALF_ANGLE_DEG, azimuth_deg + _SECTOR_MARKER_HALF_ANGLE_DEG)
            marker = MarkerStyle(wedge)
            marker_size = 330
        axes.scatter(x_m, y_m, s=marker_size, marker=marker, color=color, edgecolors="black", lw=0.6)
    _plot_ues(axes, np.asarray(ue_positions_m), serving_cell, is_sla_missed)
    axes.set(xlabel="x (m)", ylabel="y (m)")
    axes.set_aspect("equal", adjustable="datalim")


def plot_cell_activity(
    axes: Axes, cell_positions_m: ArrayLike, cell_azimuths_deg: ArrayLike, loads: ArrayLike, sleep_fractions: ArrayLike
) -> None:
    """Add to a map a pie chart of each cell's load and sleep, and their legend.

    :param axes: The axes of `plot_map`.
    :param cell_positions_m: The (x, y) of each cell.
    :param cell_azimuths_deg: The boresight of each cell, or NaN for an isotropic antenna.
    :param loads: The fraction of each cell's PRBs that were used.
    :param sleep_fractions: The fraction of the time that each cell spent in light or deep sleep.
    """
    azimuths_rad = np.deg2rad(np.nan_to_num(np.asarray(cell_azimuths_deg, float), nan=90))
    offsets_pt = _PIE_OFFSET_PT * np.column_stack([np.cos(azimuths_rad), np.sin(azimuths_rad)])
    fractions = np.column_stack([loads, sleep_fractions])
    centre = (_PIE_RADIUS_PT, _PIE_RADIUS_PT)
    for position_m, offset_pt, (load, sleep) in zip(np.asarray(cell_positions_m), offsets_pt, fractions, strict=True):
        pie = DrawingArea(2 * _PIE_RADIUS_PT, 2 * _PIE_RADIUS_PT)
        pie.add_artist(Circle(centre, _PIE_RADIUS_PT, facecolor="white", edgecolor="black", lw=0.5))
        pie.add_artist(Wedge(centre, _PIE_RADIUS_PT, 90 - 360 * load, 90, color=_LOAD_COLOR, lw=0))
        pie.add_artist(Wedge(centre, _PIE_RADIUS_PT, 90, 90 + 360 * sleep, color=_SLEEP_COLOR, lw=0))
        axes.add_artist(AnnotationBbox(pie, position_m, xybox=offset_pt, boxcoords="offset points", frameon=False))

    handles = [Patch(color=_LOAD_COLOR, label="PRBs used")]
    if fractions[:, 1].any():
        handles.append(Patch(color=_SLEEP_COLOR, label="time asleep"))
    labels = [str(handle.get_label()) for handle in handles]
    axes.add_artist(Legend(axes, handles, labels, loc="lower right", fontsize=9))


def plot_sinrs_by_cell(
    axes: Axes, cell_count: int, geometry_sinr_db: ArrayLike, serving_cell: ArrayLike, is_sla_missed: ArrayLike
) -> None:
    """Plot each UE's geometry SINR above its serving cell, for a layout that has no positions.

    :param axes: The axes to plot on.
    :param cell_count: The number of cells.
    :param geometry_sinr_db: The downlink SINR of each UE, with every cell at full power.
    :param serving_cell: The index of each UE's serving cell.
    :param is_sla_missed: Whether each UE misses its SLA, which is marked with a black cross.
    """
    cell_indices = np.asarray(serving_cell)
    offsets = np.linspace(-_MAX_UE_OFFSET, _MAX_UE_OFFSET, len(cell_indices))  # separates UEs of equal SINR
    sinrs_db = np.maximum(geometry_sinr_db, _MIN_PLOTTED_SINR_DB)
    _plot_ues(axes, np.column_stack([cell_indices + offsets, sinrs_db]), serving_cell, is_sla_missed)
    axes.set(xlabel="serving cell", ylabel="geometry SINR (dB)", xlim=(-0.5, cell_count - 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _get_cell_colors(cell_indices: ArrayLike) -> np.ndarray:
    return _CELL_COLORS[np.asarray(cell_indices) % len(_CELL_COLORS)]


def _plot_ues(axes: Axes, points: np.ndarray, serving_cell: ArrayLike, is_sla_missed: ArrayLike) -> None:
    """Plot the UEs at `points`, whose rows start with x and y, and add their legend."""
    x, y = points.T[:2]
    missed_mask = np.asarray(is_sla_missed, bool)
    axes.scatter(x, y, s=18, c=_get_cell_colors(serving_cell), linewidths=0, zorder=0.9)  # below the cells
    label = f"Misses its SLA ({missed_mask.sum()} of {len(missed_mask)})"
    missed_handle = axes.scatter(x[missed_mask], y[missed_mask], s=42, c="black", marker="x", lw=0.9, label=label)
    ue_handle = Line2D([], [], ls="", marker="o", ms=4, color="grey", label="UE, in its cell's colour")
    axes.legend(
        handles=[ue_handle, missed_handle],
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=2,
        frameon=False,
        fontsize=9,
    )
