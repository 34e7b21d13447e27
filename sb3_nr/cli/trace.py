"""`sb3-nr trace`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sb3_nr.cli.options import JsonOption, PlotOption, check_plot_option
from sb3_nr.cli.output import print_json, print_table

_KEYS_OMITTED_FROM_SUMMARY = ("format_version", "sources", "mixed_directions")


def inspect_trace(
    file: Annotated[Path, typer.Argument(help="A CQI log, an SNR log or a packet capture, as CSV.")],
    kind: Annotated[
        Literal["cqi", "snr", "packets"] | None,
        typer.Option(help="The type of the trace.", show_default="inferred from the column names"),
    ] = None,
    time_column: Annotated[str | None, typer.Option(help="The time column: its name, or its index from 1.")] = None,
    value_column: Annotated[
        str | None,
        typer.Option(help="The column of CQIs, SNRs or packet sizes in bytes: its name, or its index from 1."),
    ] = None,
    time_unit: Annotated[str | None, typer.Option(help="The unit of the time column: s, ms, us, ns or days.")] = None,
    snr_unit: Annotated[
        Literal["db", "linear"] | None,
        typer.Option(help="The unit of the SNRs.", show_default="from the column's name or the format, else db"),
    ] = None,
    gaps: Annotated[
        Literal["until-next", "since-previous"] | None,
        typer.Option(help="Read the time column as intervals between rows instead of timestamps."),
    ] = None,
    delimiter: Annotated[
        str | None, typer.Option(help="The field delimiter, such as ' '.", show_default=", ; | or a tab")
    ] = None,
    source: Annotated[str | None, typer.Option(help="Keep only the packets from this address.")] = None,
    destination: Annotated[str | None, typer.Option(help="Keep only the packets to this address.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Keep only the rows with this value. Repeatable.")
    ] = None,
    both_directions: Annotated[
        bool, typer.Option("--both-directions", help="Treat all rows as one direction, even if they appear mixed.")
    ] = False,
    one_series: Annotated[
        bool, typer.Option("--one-series", help="Treat all rows as one series, even if a column separates several.")
    ] = False,
    plot: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how a recorded trace is parsed. A scenario's `channel` and `traffic` take the same options."""
    from sb3_nr.link.traces import read_trace

    row_filters = _parse_row_filters(where or [])
    check_plot_option(plot)
    trace = read_trace(
        file,
        kind,
        time_column=time_column,
        value_column=value_column,
        time_unit=time_unit,
        snr_unit=snr_unit,
        gaps=gaps,
        delimiter=delimiter,
        source=source,
        destination=destination,
        where=row_filters,
        both_directions=both_directions,
        one_series=one_series,
    )
    if plot:
        from sb3_nr._utils.plotting import save_figure

        save_figure(trace.create_figure(), plot)
    summary = trace.to_dict()
    if as_json:
        print_json(summary)
        return
    rows = [(key, value) for key, value in summary.items() if key not in _KEYS_OMITTED_FROM_SUMMARY]
    print_table(file.name, ["", "value"], rows)
    if len(trace.sources) > 1:
        print_table(None, ["source", "packets"], trace.sources.items())
    if trace.mixed_directions:
        print_table(None, ["The summary counts both directions, which a scenario rejects"], [[trace.mixed_directions]])


def _parse_row_filters(conditions: list[str]) -> dict[str, str]:
    row_filters = {}
    for condition in conditions:
        column, separator, value = condition.partition("=")
        if not separator:
            raise typer.BadParameter(f"expected COLUMN=VALUE, but got {condition!r}", param_hint="--where")
        row_filters[column] = value
    return row_filters
