"""The plot of a `Capacity`: the curves that decide it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_nr._utils.plotting import MARKERS, create_figure, escape_label
from sb3_nr.evaluation.capacity_sample import MAX_QUEUE_GROWTH

if TYPE_CHECKING:
    from sb3_nr.evaluation.capacity_result import Capacity

_PANEL_SIZE_IN = (5, 4)
_MIN_WIDTH_IN = 8  # which the title needs
_MAX_SLICE_LABEL_LENGTH = 30
_MAX_SCHEDULER_LABEL_LENGTH = 40
_MAX_LINEAR_SPAN = 20  # the ratio of the highest to the lowest value above which the x axis is logarithmic


class _Panel(NamedTuple):
    label: str
    limit: float | None  # None for `satisfied`


# By the `criterion` of a row of `Capacity.points`
_PANELS = {
    "sla_met_share": _Panel("share of flows met", None),
    "rate_met_share": _Panel("share of flows that get their rate", None),
    "late_over_allowed": _Panel("pooled late packets over those allowed", 1.0),
    "queue_growth": _Panel("queue growth over arrivals", MAX_QUEUE_GROWTH),
}


def plot_capacity(result: Capacity) -> Figure:
    """Plot a panel for each criterion that decides a point, with the slices that it applies to.

    :param result: The result of `capacity`.
    """
    keys = [key for key in _PANELS if any(row["criterion"] == key for row in result.points)]
    size_in = (max(_PANEL_SIZE_IN[0] * len(keys), _MIN_WIDTH_IN), _PANEL_SIZE_IN[1])
    figure, _ = create_figure(1, len(keys), size_in, sharex=True)
    for axes, key in zip(figure.axes, keys, strict=True):
        _plot_panel(axes, result, key)
    title = f"{result.scheduler[-_MAX_SCHEDULER_LABEL_LENGTH:]}: {result.describe_value()}"
    if result.limit:
        title += f"\nLimit: {result.limit}"
    figure.suptitle(escape_label(title), x=0.01, ha="left", fontsize=11)
    return figure


def _plot_panel(axes: Axes, result: Capacity, key: str) -> None:
    x_key = result.varied_key or result.by
    for slice_index, name in enumerate(dict.fromkeys(row["slice"] for row in result.points)):
        rows = [row for row in result.points if row["slice"] == name]
        if any(row["criterion"] == key for row in rows):
            # Without pooling, `late_over_allowed` counts other packets and decides nothing.
            rows = [row for row in rows if row[key] is not None and (row["pooled"] or key != "late_over_allowed")]
            _plot_slice(axes, rows, x_key, key, slice_index)

    label, limit = _PANELS[key]
    axes.axhline(limit or result.settings["satisfied"], color="grey", lw=0.8, ls=":")
    if limit:
        axes.set_yscale("symlog", linthresh=limit)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylim(bottom=-0.05 * limit)
    x_values = [row[x_key] for row in result.points]
    if max(x_values) > _MAX_LINEAR_SPAN * min(x_values):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    if result.value:
        scale = x_values[0] / result.points[0][result.by]  # from the result's unit to that of the axis
        axes.axvline(scale * result.value, color="black", lw=0.8, ls="--")
        if result.interval:
            low, high = result.interval
            ends = np.clip([scale * low, np.inf if high is None else scale * high], min(x_values), max(x_values))
            axes.axvspan(*ends, color="grey", alpha=0.15, lw=0)
    x_label = escape_label(f"{result.group}: {x_key}") if result.group else "load (factor on all traffic)"
    axes.set(xlabel=x_label, ylabel=label)
    axes.legend(frameon=False)


def _plot_slice(axes: Axes, rows: list[dict[str, Any]], x_key: str, key: str, slice_index: int) -> None:
    """Plot a slice's estimates with their intervals. The marker is hollow where the slice fails."""
    style: dict[str, Any] = {"color": f"C{slice_index}", "marker": MARKERS[slice_index % len(MARKERS)], "ms": 5}
    x_values = np.array([row[x_key] for row in rows])
    means = np.array([row[key] for row in rows])
    lows, highs = np.array([row.get(f"{key}_interval", [row[key]] * 2) for row in rows]).T
    is_failing = np.array([not row["passes"] for row in rows])
    axes.vlines(x_values, lows, highs, color=style["color"], lw=0.8, alpha=0.6)
    axes.plot(x_values, means, lw=1.2, label=escape_label(rows[0]["slice"][:_MAX_SLICE_LABEL_LENGTH]), **style)
    axes.plot(x_values[is_failing], means[is_failing], ls="", markerfacecolor="white", **style)
