"""Write the tables of scenario keys, commands and features in docs/ from their declarations in the source.

    python scripts/generate_reference.py

It replaces the text between `<!-- generated: KIND ARGUMENTS -->` and `<!-- end generated -->` on each page.
`tests/test_docs.py` fails while a page is out of date.
"""

import ast
import inspect
import json
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import typer.main
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from sb3_nr.cli.main import app

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_BLOCK_PATTERN = re.compile(r"(<!-- generated: (\S+) ?(.*?) -->\n)(?s:.*?)(<!-- end generated -->)")
# A key's docstring may end in these two sentences, where its declaration cannot express them.
_KEY_DOCSTRING_PATTERN = re.compile(r"(?P<meaning>.*?)(?: Values: (?P<values>.*?)\.)?(?: Default: (?P<default>.*)\.)?")
_COMMENTED_FIELD_PATTERN = re.compile(r"^    (\w+): \w+  # (\* )?(.*)", re.MULTILINE)


def format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table.

    :param headers: The header of each column.
    :param rows: The values of each row.
    """
    header_line, *lines = (
        "| " + " | ".join(str(value).replace("|", r"\|") for value in row) + " |" for row in [headers, *rows]
    )
    return "\n".join([header_line, "|---" * len(headers) + "|", *lines])


def format_keys(model_name: str, first_key: str | None = None, last_key: str | None = None) -> str:
    """Format the keys that a pydantic model declares itself, without those that it inherits.

    :param model_name: The model, as module:class.
    :param first_key: The first key of the table. Default: the model's first.
    :param last_key: The last key of the table. Default: the model's last.
    """
    model = resolve_name(model_name)
    docstrings = _read_attribute_docstrings(model)
    properties = model.model_json_schema()["properties"]
    keys = [key for key in model.__annotations__ if key in model.model_fields]
    rows = []
    for key in keys[keys.index(first_key or keys[0]) : keys.index(last_key or keys[-1]) + 1]:
        if key not in docstrings:
            raise ValueError(f"{model_name}: the key {key} needs a docstring")
        parts = _KEY_DOCSTRING_PATTERN.fullmatch(docstrings[key])
        values = parts["values"] or _describe_values(properties[key])
        default = parts["default"] or _describe_default(model.model_fields[key])
        rows.append((f"`{key}`", values, default, parts["meaning"]))
    return format_table(["Key", "Values", "Default", "Meaning"], rows)


def _read_attribute_docstrings(model: type[BaseModel]) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(model)).body
    return {
        statement.target.id: " ".join(next_statement.value.value.split())
        for statement, next_statement in pairwise(definition.body)
        if isinstance(statement, ast.AnnAssign) and isinstance(next_statement, ast.Expr)
    }


def _describe_values(schema: dict[str, Any]) -> str:
    """Describe the values that a JSON schema allows, other than null."""
    if "anyOf" in schema:
        return " or ".join(_describe_values(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    match schema.get("type", "object"):
        case "boolean":
            return "true or false"
        case "string":
            return f"up to {schema['maxLength']} characters" if "maxLength" in schema else "text"
        case "array":
            return "a list"
        case "object":
            return "a mapping"
    is_open = "exclusiveMinimum" in schema
    low = f"above {schema['exclusiveMinimum']:,.12g}" if is_open else f"{schema['minimum']:,.12g}"
    if "exclusiveMaximum" in schema:
        return f"{low} and below {schema['exclusiveMaximum']:,.12g}"
    if "maximum" in schema:
        return f"{low}{', up to' if is_open else ' to'} {schema['maximum']:,.12g}"
    return low


def _describe_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, [], {}):
        return "none"
    if isinstance(field.default, str | list):
        return f"`{field.default}`"
    return json.dumps(field.default).removesuffix(".0")


def format_commands() -> str:
    """Format a section for each command of `sb3-nr`, with the help of its arguments and options."""
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        rows = [(_format_usage(option), _describe_option_default(option), option.help) for option in command.params]
        table = format_table(["Argument", "Default", "Meaning"], rows)
        sections.append(f"## {name}\n\n{command.help}\n\n{table}")
    return "\n\n".join(sections)


def _format_usage(option: Any) -> str:
    if option.param_type_name == "argument":
        return f"`{option.metavar or option.name.upper()}`"
    return ", ".join(f"`{name} {option.metavar}`" if option.metavar else f"`{name}`" for name in option.opts)


def _describe_option_default(option: Any) -> str:
    if option.required:
        return "required"
    if isinstance(option.show_default, str):
        return option.show_default
    if option.default is False:
        return "off"
    return "none" if option.default is None else str(option.default).removesuffix(".0")


def format_features(*mapping_names: str) -> str:
    """Format the last of several mappings from features to their descriptions.

    :param mapping_names: Each mapping as module:name. The columns of the others precede those of the last.
    """
    *earlier_mappings, features = map(resolve_name, mapping_names)
    first_column = sum(map(len, earlier_mappings))
    rows = [(column, f"`{name}`", features[name]) for column, name in enumerate(features, first_column)]
    return format_table(["Column", "Feature", "Meaning"], rows)


def format_record_features(record_name: str) -> str:
    """Format features that are the commented fields of a record. An asterisk marks those that need block errors.

    :param record_name: The record, as module:class.
    """
    fields = _COMMENTED_FIELD_PATTERN.findall(inspect.getsource(resolve_name(record_name)))
    rows = [
        (column, f"`{name}`", description, "yes" if asterisk else "no")
        for column, (name, asterisk, description) in enumerate(fields)
    ]
    return format_table(["Column", "Feature", "Meaning", "Is 0 on an error-free link"], rows)


_FORMATTERS = {
    "keys": format_keys,
    "commands": format_commands,
    "features": format_features,
    "record-features": format_record_features,
}


def update_generated_blocks(text: str) -> str:
    """Return a page's text with all of its generated blocks up to date.

    :param text: The page's Markdown.
    """

    def format_block(block: re.Match[str]) -> str:
        start_marker, kind, arguments, end_marker = block.groups()
        return f"{start_marker}\n{_FORMATTERS[kind](*arguments.split())}\n\n{end_marker}"

    return _BLOCK_PATTERN.sub(format_block, text)


def main() -> None:
    """Update every page, and print the names of those that changed."""
    for path in sorted(DOCS_DIRECTORY.rglob("*.md")):
        text = path.read_text(encoding="utf-8")
        updated_text = update_generated_blocks(text)
        if updated_text != text:
            path.write_text(updated_text, encoding="utf-8")
            print(f"Updated {path}")


if __name__ == "__main__":
    main()
