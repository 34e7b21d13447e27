"""The plot of a few slots of the resource grid."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke

from sb3_nr._utils.plotting import PALETTE, create_figure
from sb3_nr.evaluation.grid_sample import SAMPLE_SLOT_COUNT, GridSample
from sb3_nr.nr.carrier import BASE_PRB_BANDWIDTH_HZ, SYMBOLS_PER_SLOT
from sb3_nr.nr.tdd import DIRECTIONS, UL, get_slot_symbol_counts

_UNIT_MHZ = BASE_PRB_BANDWIDTH_HZ / 1e6
_NUMEROLOGY_COLORS = (PALETTE[2], PALETTE[0], PALETTE[1], PALETTE[4])
_UE_OPACITIES = (0.3, 0.6, 0.45, 0.75)  # so that neighbouring grants of one numerology differ
_UPLINK_COLOR = "0.92"
# The smallest rectangle that holds a UE's index, as fractions of the axes.
_MIN_LABEL_WIDTH = 0.012
_MIN_LABEL_HEIGHT = 0.028

_MINI_SLOT = "mini-slot"
_RETX = "retransmission"
_PREEMPTED = "pre-empted"
_NO_DCI = "no DCI"
# The outline or the hatching that is drawn over a grant, by its label in the legend.
_MARK_STYLES: dict[str, dict[str, Any]] = {
    _MINI_SLOT: {"edgecolor": "black", "linewidth": 1.0},
    _RETX: {"edgecolor": "0.2", "linewidth": 0, "hatch": "////"},
    _PREEMPTED: {"edgecolor": PALETTE[3], "linewidth": 1.5, "hatch": "\\\\"},
    _NO_DCI: {"edgecolor": "0.2", "linewidth": 0, "hatch": "..."},
}
_LABEL_STYLE: dict[str, Any] = {
    "ha": "center",
    "va": "center",
    "size": 7,
    "clip_on": True,
    "path_effects": [withStroke(linewidth=1.5, foreground="white")],
}
_HOP_STYLE: dict[str, Any] = {"color": "black", "linewidth": 0.8, "linestyle": ":", "marker": "."}


class _Area(NamedTuple):
    start_ms: float
    lower_mhz: float
    duration_ms: float
    width_mhz: float

    @property
    def center(self) -> tuple[float, float]:
        return self.start_ms + self.duration_ms / 2, self.lower_mhz + self.width_mhz / 2


def plot_grid_sample(sample: GridSample) -> Figure:
    """Plot each grant over time and frequency, with its UE's index. With FDD, each direction has its own axes.

    :param sample: The grants of a few slots.
    """
    directions = [direction for direction in DIRECTIONS if any(row["direction"] == direction for row in sample.grants)]
    panels = [[direction] for direction in directions] if directions and not sample.tdd else [list(DIRECTIONS)]
    figure, _ = create_figure(len(panels), size_in=(12, 1 + 4 * len(panels)), sharex=True)
    max_mhz = max([sample.unit_count * _UNIT_MHZ, *(_get_upper_edge_mhz(row) for row in sample.grants)])
    for axes, panel_directions in zip(figure.axes, panels, strict=True):
        band = f"{panel_directions[0]}link frequency" if len(panel_directions) == 1 else "frequency"
        axes.set(xlim=(sample.start_ms, sample.end_ms), ylim=(0, max_mhz), ylabel=f"{band} (MHz)")
        _plot_slots(axes, sample)
        rows = [row for row in sample.grants if row["direction"] in panel_directions]
        rows.sort(key=lambda row: (_get_start_ms(row), -row["symbol_count"]))  # so that a pre-empting grant is on top
        for order, row in enumerate(rows):
            _plot_grant(axes, sample, row, zorder=1 + order / len(rows))
    figure.axes[-1].set_xlabel(f"time (ms). Cell {sample.cell}; a grant's number is its UE")
    if sample.grants:
        handles = list(_create_legend_handles(sample))
        figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    else:
        axes.text(0.5, 0.5, "no grant in these slots", ha="center", transform=axes.transAxes)
    return figure


def _plot_slots(axes: Axes, sample: GridSample) -> None:
    """Mark the carrier's slot boundaries, and shade a TDD pattern's uplink symbols."""
    first_slot = round(sample.start_ms / sample.slot_ms)
    for slot in range(first_slot, first_slot + SAMPLE_SLOT_COUNT):
        axes.axvline(slot * sample.slot_ms, color="0.6", linewidth=0.5, zorder=0.5)
        if sample.tdd:
            axes.axvspan(*_get_direction_span_ms(sample, slot, UL), color=_UPLINK_COLOR, linewidth=0, zorder=0)


def _plot_grant(axes: Axes, sample: GridSample, row: dict[str, Any], zorder: float) -> None:
    areas = _list_areas(row)
    opacity = _UE_OPACITIES[row["ue"] % len(_UE_OPACITIES)]
    fill_style = {"facecolor": _get_color(row["numerology"], opacity), "edgecolor": "white", "linewidth": 0.4}
    styles: list[dict[str, Any]] = [
        fill_style,
        *({"fill": False} | _MARK_STYLES[mark] for mark in _list_marks(sample, row)),
    ]
    min_duration_ms = _MIN_LABEL_WIDTH * (sample.end_ms - sample.start_ms)
    for area in areas:
        for style in styles:
            axes.add_artist(Rectangle(area[:2], area.duration_ms, area.width_mhz, zorder=zorder, **style))
        if area.duration_ms >= min_duration_ms and area.width_mhz >= _MIN_LABEL_HEIGHT * axes.get_ylim()[1]:
            axes.text(*area.center, str(row["ue"]), zorder=zorder, **_LABEL_STYLE)
    if row["hop_prb_ranges"]:
        first_hop, second_hop = areas
        hop_mhz = [first_hop.center[1], second_hop.center[1]]
        axes.plot([second_hop.start_ms] * 2, hop_mhz, zorder=2, **_HOP_STYLE)


def _create_legend_handles(sample: GridSample) -> Iterator[Artist]:
    for numerology in sorted({row["numerology"] for row in sample.grants}):
        yield Patch(facecolor=_get_color(numerology, _UE_OPACITIES[1]), label=f"{15 << numerology} kHz")
    used_marks = {mark for row in sample.grants for mark in _list_marks(sample, row)}
    for mark, style in _MARK_STYLES.items():
        if mark in used_marks:
            yield Patch(fill=False, label=mark, **style)
    if any(row["hop_prb_ranges"] for row in sample.grants):
        yield Line2D([], [], label="hop", **_HOP_STYLE)
    if sample.tdd:
        yield Patch(facecolor=_UPLINK_COLOR, label="uplink symbols")


def _list_marks(sample: GridSample, row: dict[str, Any]) -> list[str]:
    has_mark = {
        _MINI_SLOT: _is_mini_slot(sample, row),
        _RETX: row["transmission"] > 1,
        _PREEMPTED: row["preempted"],
        _NO_DCI: sample.has_pdcch and not row["aggregation_level"],
    }
    return [mark for mark, is_marked in has_mark.items() if is_marked]


def _is_mini_slot(sample: GridSample, row: dict[str, Any]) -> bool:
    """Return whether a grant's slot has more symbols in its direction than the grant takes."""
    symbol_ms = _get_symbol_ms(row)
    slot_end_ms = row["start_ms"] + SYMBOLS_PER_SLOT * symbol_ms
    direction_ms = 0.0
    for slot in range(int(row["start_ms"] / sample.slot_ms), math.ceil(slot_end_ms / sample.slot_ms)):
        start_ms, end_ms = _get_direction_span_ms(sample, slot, DIRECTIONS.index(row["direction"]))
        direction_ms += max(min(end_ms, slot_end_ms) - max(start_ms, row["start_ms"]), 0)
    return round(direction_ms / symbol_ms, 6) >= row["symbol_count"] + 1


def _get_direction_span_ms(sample: GridSample, slot: int, direction: int) -> tuple[float, float]:
    """Return the start and the end of a direction's symbols in a slot of the carrier."""
    symbol_counts = get_slot_symbol_counts(sample.tdd, sample.special_slot)
    slot_fraction = symbol_counts[slot % len(symbol_counts)][direction] / SYMBOLS_PER_SLOT
    start_slots = slot + 1 - slot_fraction if direction == UL else slot
    return start_slots * sample.slot_ms, (start_slots + slot_fraction) * sample.slot_ms


def _list_areas(row: dict[str, Any]) -> list[_Area]:
    """Return a rectangle for each PRB range of each hop."""
    first_hop_symbols = row["symbol_count"] // 2 if row["hop_prb_ranges"] else row["symbol_count"]
    hops = (
        (row["prb_ranges"], 0, first_hop_symbols),
        (row["hop_prb_ranges"], first_hop_symbols, row["symbol_count"] - first_hop_symbols),
    )
    symbol_ms = _get_symbol_ms(row)
    prb_mhz = _UNIT_MHZ * 2 ** row["numerology"]
    areas = []
    for prb_ranges, symbol_offset, symbol_count in hops:
        start_ms = _get_start_ms(row) + symbol_offset * symbol_ms
        for prb_range in prb_ranges.split():
            first_prb, last_prb = map(int, prb_range.split("-"))
            areas.append(
                _Area(start_ms, first_prb * prb_mhz, symbol_count * symbol_ms, (last_prb + 1 - first_prb) * prb_mhz)
            )
    return areas


def _get_upper_edge_mhz(row: dict[str, Any]) -> float:
    return max(area.lower_mhz + area.width_mhz for area in _list_areas(row))


def _get_symbol_ms(row: dict[str, Any]) -> float:
    return 0.5 ** row["numerology"] / SYMBOLS_PER_SLOT


def _get_start_ms(row: dict[str, Any]) -> float:
    return row["start_ms"] + row["start_symbol"] * _get_symbol_ms(row)


def _get_color(numerology: int, opacity: float) -> tuple[float, float, float]:
    """Blend with white instead of using transparency, so that a grant hides what it overwrites."""
    red, green, blue = (1 - opacity * (1 - channel) for channel in to_rgb(_NUMEROLOGY_COLORS[numerology]))
    return red, green, blue
