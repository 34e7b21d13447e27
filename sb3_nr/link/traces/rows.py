"""Read a CSV file as loggers and spreadsheets write it. A column is a named Series of text, indexed by line number."""

import csv
import functools
import io
import re
from itertools import islice, product
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_nr._utils.errors import InputError
from sb3_nr.link.trace_spec import CsvOptions

KINDS = ("cqi", "packets", "snr")  # in order of preference
MAX_LINES = 3_000_100  # 3 million rows, plus title lines and a header
MAX_HEADER_LINE = 50
MAX_LISTED_VALUES = 5  # of a column, in an error message or a summary
_MAX_LINE_LENGTH = 50_000
_MISSING_WORDS = "na n/a #n/a nan null none"
MISSING_VALUES = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "NaN"}
MISSING_VALUES.update(f"{_MISSING_WORDS} {_MISSING_WORDS.upper()} {_MISSING_WORDS.title()}".split())
_GROUP_SEPARATORS = "'\N{RIGHT SINGLE QUOTATION MARK}\\s"  # those that cannot be decimal marks
# The form of a number, with any decimal mark and thousands separators.
NUMBER_PATTERN = re.compile(rf"[+\N{{MINUS SIGN}}-]?[\d.,{_GROUP_SEPARATORS}]*\d[.,]?(?:[eE][+-]?\d+)?")
# The first field of a comment or of a footer. Spreadsheet error values such as #N/A and #REF! are not comments.
_REMARK_PATTERN = re.compile(r"(?i)#(?!(N/?[ADV]|[A-Z/0]+[!?])\s*$)|((grand )?totals?|sum|average|mean)[ :]*$")
_TEXT_OPTIONS = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
# The patterns below match the output of `normalize_name`. A role, such as "time", is a key of `_ROLE_PATTERNS`.
_SECONDS = "s(?:ec(?:ond)?s?)?"
TIME_UNIT_PATTERN = (  # The plural "s" of "timestamps" is not a unit, and neither is the "day" of "time_of_day".
    rf"(?:^|_|(?<=time|tamp)(?!s$))(?:in_)?(?:(?P<s>{_SECONDS})|(?P<ms>(?:m|milli_?){_SECONDS})|(?P<days>days)"
    rf"|(?P<us>(?:u|micro_?){_SECONDS})|(?P<ns>(?:n|nano_?){_SECONDS})|(?P<min>min(?:ute)?s?)|(?P<h>h|hrs?|hours?))$"
)
_ROLE_PATTERNS = {
    "time": r"(?:(?:frame|arrival|unix|epoch|elapsed|relative|rel|utc|sim|date)_?)?"
    r"(?:time(?:_?stamp)?|t|ts|date|seconds|epoch|elapsed)(?:_relative|_epoch)?"
    rf"(?:_?utc|{TIME_UNIT_PATTERN})?",
    "cqi": r"(?:.*_)?(?:dl|wb)?cqi\d?(?:_.*)?",
    "dl_cqi": r"(?:(?:(?:dl|wb)?cqi\d?|dl|downlink|wb|wide|band|wideband|nr|lte|[45]g|ue|serving|p?cell|pcc"
    r"|reported|avg|average|mean|median|value|index|idx|(?:cw)?\d+)(?:_|$))+",  # not "ul_cqi" or "cqi_table"
    "snr": r".*si?nr.*",
    "packets": r"(?:(?:frame|packet|pkt)_?)?(?:length|len|size|bytes)(?:_bytes|_b)?",
    "source": r"(?:ip_)?(?:source|src)(?:_ip|_address|_addr)?",
    "destination": r"(?:ip_)?(?:destination|dst)(?:_ip|_address|_addr)?",
    "direction": r"(?:.*_)?(?:dir(?:ection)?|dl_?ul|ul_?dl)|(?:is_?)?(?:up|down)link|is_?[du]l",
    "ue": r"(?:ue_?)?(?:imsi|imei|supi)|ue|(?:ue|user)_?(?:id|idx|index)",
    "connection": r"(?:ue_?|c_?)?rnti|lcid|qfi|(?:flow|bearer|drb|device|phone|node|user)_?(?:id|name)?",
    # These may depend on the channel or the time, and so appear to separate series.
    "measurement": r".*(?:rs[rs]|si?nr|cqi|mcs|pmi|rank|(?:^|_)ri$|mod|rate|eff|tbs|size|slot|frame|harq).*",
}


def read_lines(path: Path) -> list[str]:
    """Read the lines of a text file with their line endings. Binary, JSON, XML and oversized files are rejected.

    :param path: The file.
    """
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = list(islice(file, MAX_LINES + 1))
    if "\0" in "".join(lines[:MAX_HEADER_LINE]):
        raise InputError("this is not UTF-8 text: unpack an archive; export a pcap or a workbook as CSV (UTF-8)")
    if lines and re.match(r'\s*(<[?!]|\{|\[\s*([\[{"]|$))', lines[0]):
        raise InputError("this is JSON or XML: convert it to CSV")
    if len(lines) > MAX_LINES or max(map(len, lines), default=0) > _MAX_LINE_LENGTH:
        raise InputError(f"a file may have at most {MAX_LINES:,} lines, of {_MAX_LINE_LENGTH:,} characters")
    return lines


def read_table(path: Path, options: CsvOptions, filter_values: set[str]) -> tuple[pd.DataFrame, str, str | None]:
    """Read the rows below the header, without empty rows, comments, footers and repeated headers.

    :param path: The file.
    :param options: The user's delimiter and columns, where given.
    :param filter_values: A row that lacks one of these values will be filtered out, so it may have any field count.
    :return: The stripped fields by line number and name, the delimiter, and the error for a wrong field count or None.
    """
    lines = read_lines(path)
    names, delimiter, start = _find_header(lines[:MAX_HEADER_LINE], options)
    # A trailing delimiter may end the header alone, or every row. The first data row fixes the field count.
    min_count = max((index for index, name in enumerate(names, 1) if name), default=1)
    expected_count = 0
    error = None
    line_numbers = []  # of each row, or 0 if it holds no data
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in reader:
        line_number = start + reader.line_num
        is_truncated = len(row) < (expected_count or min_count) and not lines[line_number - 1].endswith(("\n", "\r"))
        is_data = any(row) and not (is_truncated or _REMARK_PATTERN.match(row[0]))
        is_data = is_data and (row[0].strip() != names[0] or [*map(str.strip, row[:min_count])] != names[:min_count])
        line_numbers.append(line_number if is_data else 0)
        is_irregular = is_data and (len(row) != expected_count or any(row[len(names) :]))
        if is_irregular and not error and len(row) - row.count("") > 1 and filter_values.issubset(map(str.strip, row)):
            if len(row) < min_count or any(row[len(names) :]) or expected_count:
                error = (
                    f"line {line_number} has {len(row)} fields, not {expected_count or len(names)}: complete the row, "
                    f"quote any field that contains {delimiter!r}, or exclude the row with where"
                )
            expected_count = len(row)
    # pandas stores equal fields once, which saves memory, but gives no field counts. Its separator must be one byte.
    separator = delimiter if delimiter.isascii() else "\x1f"
    data = "".join([f"0{delimiter}" * len(names), "\n", *lines[start:]]).replace(delimiter, separator).encode()
    table = pd.read_csv(io.BytesIO(data), sep=separator, usecols=range(len(names)), index_col=False, **_TEXT_OPTIONS)
    if any(space.encode() in data for space in set(" \t\N{NO-BREAK SPACE}") - {delimiter}):
        table = pd.DataFrame(np.frompyfunc(str.strip, 1, 1)(table.to_numpy()), dtype=object, copy=False)
    table = table.set_axis(names, axis=1).set_axis(np.array(line_numbers, int))
    return table[table.index > 0], delimiter, error


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Convert a column name to lower case, with "_" between its words, also in camelCase, and "u" for micro.

    :param name: The name as it is in the file.
    """
    name = re.sub("(?<=[a-z]{2})(?=[A-Z])", "_", name).casefold().replace("\N{GREEK SMALL LETTER MU}", "u")
    return "_".join(re.findall(r"[^\W_]+", name))


@functools.lru_cache(maxsize=4096)
def match_name(name: str, role: str, selector: str | int | None = None) -> bool:
    """Return whether a column name matches a selector or, without one, a role.

    :param name: The name as it is in the file.
    :param role: The role whose usual names match.
    :param selector: A name as the user gave it, in any case and with any punctuation.
    """
    if selector is None:
        return re.fullmatch(_ROLE_PATTERNS[role], normalize_name(name)) is not None
    return normalize_name(name.lower()) == normalize_name(str(selector).lower())


def match_columns(table: pd.DataFrame, role: str, selector: str | int | None = None) -> list[pd.Series]:
    """Return all columns that match a selector or, without one, a role.

    :param table: The rows, with the file's column names.
    :param role: The role whose usual names match.
    :param selector: A column's name or 1-based position as the user gave it.
    """
    if selector in list(table):
        return [column for name, column in table.items() if name == selector]
    if str(selector).isdecimal():
        return [column for index, (_, column) in enumerate(table.items(), 1) if index == int(str(selector))]
    return [column for name, column in table.items() if match_name(name, role, selector)]


def reject_first_field(column: pd.Series, is_invalid: pd.Series | np.ndarray | bool, problem: str) -> None:
    """If any field is invalid, raise an `InputError` that quotes the first one and gives its line number.

    :param column: The column.
    :param is_invalid: A mask over `column`, or one flag for all fields.
    :param problem: The predicate of the message, such as "is not a number".
    """
    if np.any(is_invalid):
        line_number = column.index[np.argmax(is_invalid)]
        raise InputError(f"line {line_number}: {column[line_number]!r:.60} in column {column.name!r} {problem}")


def parse_numbers(column: pd.Series, decimal_marks: set[str] | None = None) -> np.ndarray:
    """Parse finite floats with any decimal mark and thousands separators.

    :param column: The column.
    :param decimal_marks: The file's decimal marks, which decide what "1,500" means. None reads it as 1.5.
    """
    for mark in ",.":
        pattern = re.compile(rf"[+-]?(?:\d{{1,3}}|[1-9]\d{{0,2}}\{mark}\d{{3}})")
        if decimal_marks is not None and all(map(pattern.fullmatch, column)):
            problem = "may have a decimal mark or a thousands separator: save it with 0 or 4 decimals, ungrouped"
            reject_first_field(column, column.str.contains(mark, regex=False) & (len(decimal_marks) != 1), problem)
            column = column if mark in decimal_marks else column.str.replace(mark, "")
    values = pd.to_numeric(column, errors="coerce")
    if values.isna().any():
        text = column.str.replace(f"[{_GROUP_SEPARATORS}]", "", regex=True).str.replace("\N{MINUS SIGN}", "-")
        for mark, other_mark in (",.", ".,"):
            is_grouped = text.str.fullmatch(rf"[^{mark}]*|[+-]?[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+(?:\{other_mark}\d+)?")
            if is_grouped.all() and text.str.contains(rf"\{other_mark}|\{mark}.*\{mark}").any():
                text = text.str.replace(mark, "")
        values = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    reject_first_field(column, ~np.isfinite(values.to_numpy(float)), "is not a number")
    return values.to_numpy(float)


def _find_header(lines: list[str], options: CsvOptions) -> tuple[list[str], str, int]:
    """Return the column names, the delimiter, and the number of lines above the data."""
    rows = {}
    for (index, line), delimiter in product(enumerate(lines), options.delimiter or "\t;|,"):
        if len(fields := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))) > 1:
            rows[index, delimiter] = [field.strip() for field in fields]
    table_rows = {key: fields for key, fields in rows.items() if not _REMARK_PATTERN.match(fields[0])}
    if not table_rows:
        raise InputError("the file is empty or has one column: if spaces separate the columns, set delimiter")
    if str(options.time_column).isdecimal() and str(options.value_column).isdecimal():
        value_index = int(str(options.value_column))
        for (index, delimiter), fields in table_rows.items():
            if any(map(NUMBER_PATTERN.fullmatch, fields[value_index - 1 : value_index])):
                names = rows.get((index - 1, delimiter), [])
                default_names = [f"column {number}" for number in range(1, len(fields) + 1)]
                return names if len(names) == len(fields) else default_names, delimiter, index
        raise InputError(f"no number in column {value_index} of the first lines; positions count from 1")

    def score_row(key: tuple[int, str]) -> tuple[int, int]:
        has_time = any(match_name(name, "time", options.time_column) for name in rows[key])
        has_value = any(match_name(name, kind, options.value_column) for name in rows[key] for kind in KINDS)
        # A comment may be prose, so it is a header only if it names both columns.
        return (has_time + has_value) * (key in table_rows or (has_time and has_value)), len(rows[key])

    index, delimiter = max(rows, key=score_row)
    if score_row((index, delimiter))[0] == 0 and any(map(NUMBER_PATTERN.fullmatch, next(iter(table_rows.values())))):
        raise InputError("the file has no header: give time_column and value_column as positions, and perhaps gaps")
    return rows[index, delimiter], delimiter, index + 1
