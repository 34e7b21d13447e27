"""Users' text in CSV files."""

from typing import Any

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to a text that a spreadsheet would evaluate as a formula.

    :param value: A CSV field. Anything but such a text is returned unchanged.
    """
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value
