"""Labels in scripts that matplotlib's default font lacks."""

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from sb3_nr._utils import fonts
from sb3_nr._utils.plotting import create_figure, save_figure

LABEL = "\N{TANGSA LETTER OZ}\N{TANGSA LETTER OC}"
EM_UNITS = 1000


def write_square_font(path):
    """Write a font in which each character of `LABEL` is a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in ((0, EM_UNITS), (EM_UNITS, EM_UNITS), (EM_UNITS, 0)):
        pen.lineTo(point)
    pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()}
    builder = FontBuilder(EM_UNITS)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, LABEL), "square"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (EM_UNITS, 0)))
    builder.setupHorizontalHeader(ascent=EM_UNITS, descent=0)
    builder.setupNameTable({"familyName": "Squares", "styleName": "Regular", "psName": "Squares"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


@pytest.fixture(autouse=True)
def system_fonts(tmp_path, monkeypatch):
    """Make the fonts in `tmp_path` the only ones besides matplotlib's default font."""
    default_entries = [entry for entry in font_manager.fontManager.ttflist if entry.name.startswith(("DejaVu", "Last"))]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", default_entries)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(path) for path in tmp_path.glob("*.ttf")])
    monkeypatch.setattr(fonts, "_has_reported_missing_font", False)
    for function in (fonts._list_fonts, fonts._find_font_family):
        function.cache_clear()
    yield
    for function in (fonts._list_fonts, fonts._find_font_family):
        function.cache_clear()


def create_labelled_figure():
    figure, axes = create_figure(size_in=(3, 2))
    axes.barh([LABEL], [1], label=LABEL)
    axes.legend()
    return figure, axes


@pytest.mark.filterwarnings("error")
def test_labels_use_an_installed_font(tmp_path, caplog):
    write_square_font(tmp_path / "squares.ttf")
    (tmp_path / "damaged.ttf").write_text("not a font")
    figure, axes = create_labelled_figure()
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[::-1, :, :3]
    for text in (*axes.get_yticklabels(), *axes.get_legend().get_texts()):
        left, bottom, right, top = text.get_window_extent().extents.astype(int)
        assert np.mean(pixels[bottom:top, left:right] < 30) > 0.6
    assert not caplog.records


@pytest.mark.filterwarnings("error")
def test_missing_font_is_reported_once(tmp_path, caplog):
    for name in ("plot.png", "plot.pdf", "plot.svg"):
        save_figure(create_labelled_figure()[0], tmp_path / name)
    (message,) = caplog.messages
    assert f"no installed font has the character U+16A70 of the label {LABEL!r}" in message
