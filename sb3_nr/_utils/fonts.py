"""Fallback fonts for labels that matplotlib's default font cannot render, such as Chinese slice names."""

import logging
import warnings
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.text import Text

_PLACEHOLDER_FAMILY_PREFIX = "Last Resort"  # matplotlib's font that has a box for every character
_REGULAR_WEIGHTS = (400, "normal")

_has_reported_missing_font = False


class FallbackFontFigure(Figure):
    """A figure that renders each character in an installed font that has it."""

    def draw(self, renderer: RendererBase) -> None:
        """Add the fallback fonts that the labels need, and draw the figure.

        :param renderer: The backend's renderer.
        """
        for axes in self.axes:  # A categorical axis creates its labels on demand.
            axes.get_xticklabels()
            axes.get_yticklabels()
        for text in self.findobj(Text):
            if not text.get_text().isascii():
                _add_fallback_fonts(text)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from font")  # one for each character
            super().draw(renderer)


def _add_fallback_fonts(text: Text) -> None:
    primary_font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
    families = list(text.get_fontfamily())
    for character in filter(str.isprintable, text.get_text()):
        if primary_font.get_char_index(ord(character)):
            continue
        family = _find_font_family(character)
        if family is None:
            _report_missing_font(text.get_text(), character)
        elif family not in families:
            families.append(family)
    text.set_fontfamily(families)


@cache
def _find_font_family(character: str) -> str | None:
    """Return the family of the first installed font that has `character`, or None."""
    for entry in _list_fonts():
        with suppress(OSError, RuntimeError):  # the file has been deleted, or FreeType cannot read it
            if font_manager.get_font(font_manager.FontPath(entry.fname, entry.index)).get_char_index(ord(character)):
                return entry.name
    return None


@cache
def _list_fonts() -> list[font_manager.FontEntry]:
    """Return the installed fonts, with regular sans-serif ones first."""
    manager = font_manager.fontManager
    # matplotlib's font cache lacks the fonts that were installed after its first run.
    for path in set(font_manager.findSystemFonts()) - {entry.fname for entry in manager.ttflist}:
        with suppress(Exception):  # matplotlib rejects bitmap fonts and damaged files with various exceptions
            manager.addfont(path)

    def get_sort_key(entry: font_manager.FontEntry) -> tuple[bool, bool, bool, str]:
        return entry.style != "normal", entry.weight not in _REGULAR_WEIGHTS, "Sans" not in entry.name, entry.name

    entries = [entry for entry in manager.ttflist if not entry.name.startswith(_PLACEHOLDER_FAMILY_PREFIX)]
    return sorted(entries, key=get_sort_key)


def _report_missing_font(label: str, character: str) -> None:
    global _has_reported_missing_font
    if not _has_reported_missing_font:
        _has_reported_missing_font = True
        logging.getLogger(__name__).warning(
            f"no installed font has the character U+{ord(character):04X} of the label {label!r}, so plots show a box "
            "for it; install a font for its script, such as Noto Sans or Noto Sans CJK"
        )
