"""Sphinx settings. `sphinx-build --fail-on-warning docs build/html` builds the site."""

import re
from typing import Any

from docutils import nodes
from docutils.utils import new_document
from myst_parser.parsers.sphinx_ import MystParser
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

project = "sb3-nr"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = project
html_show_copyright = False
html_theme_options = {"top_of_page_buttons": []}
highlight_language = "text"

myst_enable_extensions = ["fieldlist"]
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 100

_HEADING_PATTERN = re.compile(r"^## (.*)")


class MarkdownDirective(SphinxDirective):
    """Parses its content as Markdown, in which the docstrings have their tables, lists and code."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        """Return the nodes of the content."""
        document = new_document(self.get_location(), self.state.document.settings)
        MystParser().parse("\n".join(self.content), document)
        return document.children


def wrap_docstring(app: Sphinx, kind: str, name: str, target: Any, options: Any, lines: list[str]) -> None:
    """Put a docstring's `lines` into a `markdown` directive. Headings become bold, since an entry has no sections."""
    text = "\n".join(_HEADING_PATTERN.sub(r"**\1**\n", line) for line in lines)
    lines[:] = [".. markdown::", "", *(f"   {line}" for line in text.splitlines()), ""]


def setup(app: Sphinx) -> None:
    """Register the Markdown docstrings with `app`."""
    app.add_directive("markdown", MarkdownDirective)
    app.connect("autodoc-process-docstring", wrap_docstring)
