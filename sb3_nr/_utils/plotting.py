"""What all plots share: colours, figure set-up and saving. No display or pyplot state is involved."""

import os
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import write_atomically
from sb3_nr._utils.fonts import FallbackFontFigure

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
_TRUETYPE_FONT_TYPE = 42  # in a PDF; publishers reject matplotlib's default, Type 3


def create_figure(
    rows: int = 1, columns: int = 1, size_in: tuple[float, float] = (7, 4), **subplot_options: Any
) -> tuple[Figure, Any]:
    """Return a figure and its axes, as `matplotlib.pyplot.subplots` does.

    :param rows: The number of rows of axes.
    :param columns: The number of columns of axes.
    :param size_in: The width and height in inches.
    :param subplot_options: Passed to `Figure.subplots`, such as `sharex`.
    :return: The figure, and its only axes or a flat list of them.
    """
    figure = FallbackFontFigure(figsize=size_in, dpi=110, layout="constrained")
    FigureCanvasAgg(figure)
    for axes in figure.subplots(rows, columns, squeeze=False, **subplot_options).flat:
        axes.set_prop_cycle(color=PALETTE)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes[0] if rows * columns == 1 else figure.axes


def escape_label(text: str) -> str:
    """Escape a user's text for matplotlib, which reads `$` as mathematics and hides labels that start with `_`.

    :param text: A title or a label.
    """
    prefix = "\N{ZERO WIDTH SPACE}" if text.startswith("_") else ""
    return prefix + text.replace("$", r"\$")


def check_plot_path(path: str | os.PathLike[str]) -> None:
    """Raise an InputError if `save_figure` would reject a path. Call it before the work whose result is plotted.

    :param path: The plot's file.
    """
    formats = ("png", "pdf", "svg", "jpg")
    if Path(path).suffix.lower()[1:] not in formats:
        raise InputError(f"{path}: a plot's name must end in one of .{', .'.join(formats)}")


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure atomically.

    :param figure: The figure.
    :param path: The file, whose suffix selects the format.
    """
    check_plot_path(path)
    # Without a date and random ids, the same plot gives the same file.
    metadata = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}.get(Path(path).suffix.lower())
    settings: dict[Any, Any] = {"svg.hashsalt": "sb3-nr", "pdf.fonttype": _TRUETYPE_FONT_TYPE}
    with write_atomically(path) as temporary_path, rc_context(settings):
        figure.savefig(temporary_path, **({"metadata": metadata} if metadata else {}))  # type: ignore[arg-type]
