"""The reader of a user's coupling losses: a CSV file with a row for each position and a column for each cell.

Importing it imports pandas.
"""

import csv
import re
import statistics
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_nr._utils.errors import InputError
from sb3_nr.link.traces.rows import (
    MISSING_VALUES,
    NUMBER_PATTERN,
    normalize_name,
    parse_numbers,
    read_lines,
    reject_first_field,
)

NO_SIGNAL_LOSS_DB = 300.0  # replaces an empty or infinite loss; the signal is then far below the noise
# A value outside these limits is a gain, a received power, an index or a coordinate.
_MIN_LOSS_DB = 10
_MAX_LOSS_DB = 1000

_DELIMITERS = "\t;|,"  # by precedence, since a comma may be a decimal mark; without any, spaces separate the columns
_NO_SIGNAL_VALUES = {*MISSING_VALUES, "inf", "Inf", "INF", "infinity", "Infinity", "\N{INFINITY}"}
_COMMENT_PATTERN = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|%|//)")  # a spreadsheet's #N/A or #REF! is a value
_UNIT_PATTERN = re.compile(r"(?<=\d) ?dB\b")
_FOOTER_PATTERN = re.compile(r"(grand )?totals?|sum|average|mean|median|min|max")
# The names of columns that describe a position, as `_normalize_name` returns them
_POSITION_NAME_PATTERN = re.compile(
    r"(?=.)((ue|rx|user|pos|position|point|location|coord|row|sample) ?)?"
    r"(id|index|idx|no|nr|number|name|label|time|timestamp|floor|x|y|z|height|alt|altitude"
    r"|lat|latitude|lon|lng|long|longitude|easting|northing)?( ?(m|deg|coord|pos))?"
    r"|unnamed \d+|(best|serving) (cell|server)( id)?"
)
_CELL_ID_NAME_PATTERN = re.compile(r"(cell|tx) ?(id|index)|pci")

_Rows = dict[int, list[str]]  # the stripped fields of each row, by line number


def read_coupling_losses(path: Path) -> np.ndarray:
    """Read a file of coupling losses, or raise `InputError`. It is parsed again only after it has changed.

    :param path: The CSV file.
    :return: A read-only array of losses in dB, indexed by [position, cell].
    """
    try:
        status = path.stat()
        return _parse_file(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from error


@lru_cache(maxsize=8)
def _parse_file(path: Path, *file_version: int) -> np.ndarray:
    header_rows, data_rows = _split_rows(read_lines(path))
    column_count = _count_columns(data_rows)
    names = _find_column_names(header_rows, column_count)
    table = pd.DataFrame.from_dict(data_rows, orient="index", dtype=str).reindex(columns=range(len(names))).fillna("")
    columns_db = []
    for column_index, name in enumerate(names):
        is_row_index = column_index == 0 and not name and any(names)  # as pandas and R write it
        if is_row_index or _is_position_name(name):
            continue
        if _CELL_ID_NAME_PATTERN.fullmatch(_normalize_name(name)):
            raise InputError(f"column {name!r} lists cells in rows: give each cell a column of its own")
        column = table[column_index].rename(name or column_index + 1)
        values = set(column.unique())
        is_label = bool(values - _NO_SIGNAL_VALUES) and not any(map(NUMBER_PATTERN.fullmatch, values))
        if not is_label:
            columns_db.append(_parse_losses_db(column))
    if not columns_db:
        raise InputError("no column holds losses: give each cell a column of losses in dB")
    losses_db = np.column_stack(columns_db)
    losses_db.flags.writeable = False
    return losses_db


def _split_rows(lines: list[str]) -> tuple[_Rows, _Rows]:
    """Return the rows above the data, and the data without comments, rules, blanks, repeated headers and footers."""
    table_lines = [line for line in lines if re.search(r"\d", line) and not _COMMENT_PATTERN.match(line)]
    delimiter = next(
        (mark for mark in _DELIMITERS if 2 * sum(mark in line for line in table_lines) > len(table_lines)), " "
    )
    header_rows: _Rows = {}
    data_rows: _Rows = {}
    for line_number, line in enumerate(lines, 1):
        comment_mark = _COMMENT_PATTERN.match(line)
        text = line[comment_mark.end() :] if comment_mark else line  # NumPy writes its header as a comment
        if "dB" in text:  # much faster than the pattern
            text = _UNIT_PATTERN.sub("", text)
        row = next(csv.reader([text.strip(" \r\n")], delimiter=delimiter, skipinitialspace=True))
        fields = list(map(str.strip, row))
        if not "".join(fields).strip("-=") or _FOOTER_PATTERN.fullmatch(_normalize_name(fields[0])):
            continue
        is_remark = comment_mark or (delimiter != " " and not any(fields[1:]) and not _is_loss(fields[0]))
        if not data_rows and (is_remark or _is_header(fields, header_rows)):
            header_rows[line_number] = fields
        elif not is_remark and fields not in header_rows.values():
            data_rows[line_number] = fields
    if not data_rows:
        raise InputError("no row holds losses: give each position a row of losses in dB")
    return header_rows, data_rows


def _is_header(fields: list[str], previous_rows: _Rows) -> bool:
    """Return whether a row above the data is a title or names the columns, which it may do by numbering them."""
    losses = [field for field in fields if field and _is_loss(field)]
    if any(losses == [str(start + offset) for offset in range(len(losses))] for start in (0, 1)):
        return True
    follows_names = any(len(row) == len(fields) and any(map(_is_position_name, row)) for row in previous_rows.values())
    return any(map(_is_position_name, fields)) and not follows_names


def _is_loss(field: str) -> bool:
    return bool(NUMBER_PATTERN.fullmatch(field)) or field in _NO_SIGNAL_VALUES


def _count_columns(data_rows: _Rows) -> int:
    """Return the number of columns up to the last one with a value, and reject a row that has too few or too many."""
    field_count = statistics.mode(map(len, data_rows.values()))
    column_count = min(max(map(_count_fields, data_rows.values())), field_count)
    for line_number, fields in data_rows.items():
        if not _count_fields(fields) <= column_count <= len(fields):
            raise InputError(f"line {line_number} has {len(fields)} fields, not {field_count}")
    return column_count


def _find_column_names(header_rows: _Rows, column_count: int) -> list[str]:
    """Return the name of each column. All are empty if the file has no header."""

    def rank_row(line_number: int) -> tuple[int, bool, int]:
        fields = header_rows[line_number]
        return sum(map(_is_position_name, fields)), _count_fields(fields) == column_count, line_number

    # A title and a row of units have no position names, and a title has another width than the table.
    if not header_rows or rank_row(line_number := max(header_rows, key=rank_row))[:2] == (0, False):
        return [""] * column_count
    names = header_rows[line_number][: _count_fields(header_rows[line_number])]
    if len(names) < column_count:
        raise InputError(f"line {line_number} names {len(names)} columns, but the rows have {column_count}")
    return names


def _parse_losses_db(column: pd.Series) -> np.ndarray:
    has_signal = ~column.isin(_NO_SIGNAL_VALUES).to_numpy()
    losses_db = np.full(len(column), NO_SIGNAL_LOSS_DB)
    if has_signal.any():
        losses_db[has_signal] = parse_numbers(column[has_signal])
    is_invalid = (losses_db < _MIN_LOSS_DB) | (losses_db > _MAX_LOSS_DB)
    if is_invalid.any():
        reject_first_field(
            column,
            is_invalid,
            f"is not a loss of {_MIN_LOSS_DB} to {_MAX_LOSS_DB:,} dB: negate a gain, subtract a received power from "
            "the transmitted one, leave the field empty where there is no signal, and name other columns x, y, z or id",
        )
    return np.minimum(losses_db, NO_SIGNAL_LOSS_DB)


def _count_fields(fields: list[str]) -> int:
    """Return the number of fields without the empty ones at the end."""
    return next(field_count for field_count in range(len(fields), 0, -1) if fields[field_count - 1])


def _normalize_name(name: str) -> str:
    """Return a name's words in lower case, without a unit in brackets."""
    return normalize_name(re.sub(r"[(\[].*", "", name)).replace("_", " ")


def _is_position_name(name: str) -> bool:
    return _POSITION_NAME_PATTERN.fullmatch(_normalize_name(name)) is not None
