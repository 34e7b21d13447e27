"""Terminal output: tables, JSON and notes on standard output, and progress on standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.table import Table

_MAX_PRINTED_NOTES = 8
_PIPED_TABLE_WIDTH = 200  # characters, if standard output is not a terminal
_MIN_FLOAT_WITHOUT_DECIMALS = 1000  # from here on, four significant digits leave no decimals or need an exponent


def redirect_stdout_to_stderr() -> AbstractContextManager[Any]:
    """Redirect what libraries and user schedulers print, so that standard output holds only the result."""
    return redirect_stdout(sys.stderr)


def print_json(document: Any) -> None:
    """Print a document as one line of strict JSON.

    :param document: A JSON-serializable value without NaN or infinity.
    """
    print(json.dumps(document, allow_nan=False))


def _format_value(value: Any) -> str:
    """Convert a value to text, with non-printable characters escaped."""
    if not isinstance(value, float):
        text = str(value)
    elif abs(value) < _MIN_FLOAT_WITHOUT_DECIMALS:
        text = f"{value:.4g}"
    else:
        text = f"{value:.0f}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def build_table(title: str | None, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    """Build a table without interpreting markup. Floats have four significant digits, and numbers are right-aligned.

    :param title: The title, or None.
    :param headers: The header of each column.
    :param rows: The values of each row. None is printed as "-".
    """
    from rich import box
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(title=Text(_format_value(title)) if title else None, title_justify="left", box=box.SIMPLE_HEAD)
    for column_index, header in enumerate(headers):
        is_numeric = any(isinstance(row[column_index], int | float) for row in rows)
        table.add_column(Text(header), justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if value is None else _format_value(value)) for value in row))
    return table


def print_table(title: str | None, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print the table of `build_table`.

    :param title: The title, or None.
    :param headers: The header of each column.
    :param rows: The values of each row.
    """
    from rich.console import Console

    Console(width=None if sys.stdout.isatty() else _PIPED_TABLE_WIDTH).print(build_table(title, headers, rows))


def print_notes(notes: Sequence[str]) -> None:
    """Print the first `_MAX_PRINTED_NOTES` notes, and the number of omitted ones.

    :param notes: The notes of a result.
    """
    for note in notes[:_MAX_PRINTED_NOTES]:
        print(_format_value(note))
    if len(notes) > _MAX_PRINTED_NOTES:
        print(f"--json has {len(notes) - _MAX_PRINTED_NOTES} more notes.")


@contextmanager
def show_progress_bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on standard error.

    :param description: The bar's label.
    :param total: The amount at which the bar is full.
    :return: A context manager that yields a function to advance the bar by an amount.
    """
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        task_id = progress.add_task(escape(description), total=total)
        yield lambda amount: progress.advance(task_id, amount)


@contextmanager
def show_spinner(description: str) -> Iterator[None]:
    """Show a spinner and the elapsed time on standard error, if that is a terminal.

    :param description: The spinner's label.
    """
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (SpinnerColumn(), f"{description} (the first run compiles for some seconds)", TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        progress.add_task("", total=None)
        yield
