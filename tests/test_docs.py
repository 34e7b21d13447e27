"""The README and docs/: their Python examples run, their links resolve, and their generated tables match the code."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
from generate_reference import update_generated_blocks

ROOT = Path(__file__).parents[1]
PAGE_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGE_NAMES = [path.relative_to(ROOT).as_posix() for path in PAGE_PATHS]
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
CODE_PATTERN = re.compile(r"^```.*?^```|`[^`\n]*`", re.MULTILINE | re.DOTALL)
LOCAL_LINK_PATTERN = re.compile(r"\]\((?!\w+:)([^)#\s]+)")


def read_page(page_name):
    return (ROOT / page_name).read_text(encoding="utf-8")


@pytest.mark.parametrize("page_name", [name for name in PAGE_NAMES if EXAMPLE_PATTERN.search(read_page(name))])
def test_page_examples_run_in_order(page_name, tmp_path, monkeypatch):
    text = read_page(page_name)
    main_module = ModuleType("__main__")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", main_module)
    for example in EXAMPLE_PATTERN.finditer(text):
        line_padding = "\n" * text.count("\n", 0, example.start(1))  # gives a traceback the page's line numbers
        exec(compile(line_padding + example[1], ROOT / page_name, "exec"), vars(main_module))


@pytest.mark.parametrize("page_name", PAGE_NAMES)
def test_local_link_targets_exist(page_name):
    links = LOCAL_LINK_PATTERN.findall(CODE_PATTERN.sub("", read_page(page_name)))
    directory = (ROOT / page_name).parent
    assert [link for link in links if not (directory / link).exists()] == []


@pytest.mark.parametrize("page_name", [name for name in PAGE_NAMES if "<!-- generated" in read_page(name)])
def test_generated_tables_match_declarations(page_name):
    text = read_page(page_name)
    assert text == update_generated_blocks(text), "run `python scripts/generate_reference.py`"
