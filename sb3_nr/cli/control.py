"""`sb3-nr control`."""

import math
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import check_writable
from sb3_nr.cli.exit_status import ExitStatus
from sb3_nr.cli.output import build_table, print_table

if TYPE_CHECKING:
    from sb3_nr.ran.policies import QuotaPolicy
    from sb3_nr.scenario import Scenario

SliceMapOption = Annotated[
    Path, typer.Option("--slice-map", exists=True, dir_okay=False, help="The slices' identities and UEs, as YAML.")
]
DurationOption = Annotated[float | None, typer.Option(help="Stop after this time.", show_default="until Ctrl-C")]

_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_HEADERS_BY_COLUMN = {
    "slice": "slice",
    "ues": "UEs",
    "dl_mbps": "DL Mbit/s",
    "ul_mbps": "UL Mbit/s",
    "dl_buffer_bytes": "DL bytes",
    "ul_buffer_bytes": "UL bytes",
    "demand": "demand",
    "min_percent": "min %",
    "max_percent": "max %",
}

Rows = Sequence[dict[str, Any]]


def control_gnb(
    *,
    model_path: Annotated[
        Path | None,
        typer.Argument(
            metavar="[MODEL]", help="A model of NRQuota-v0 with observation='ocudu' (loading can run code)."
        ),
    ] = None,
    scenario_spec: Annotated[str, typer.Option("--scenario", help="The cell. Its quotas are restored at the end.")],
    url: Annotated[str, typer.Option(help="The gNB's remote control interface, as ws://HOST:PORT.")],
    slice_map_path: SliceMapOption,
    duration_s: DurationOption = None,
    split: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="In place of a model: fixed shares, in the scenario's order.")
    ] = None,
    by_demand: Annotated[bool, typer.Option("--by-demand", help="In place of a model: shares by demand.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show and log the decisions, but set nothing.")] = False,
    clear_dedicated: Annotated[
        bool, typer.Option("--clear-dedicated", help="Accept that slices lose their dedicated PRBs until a restart.")
    ] = False,
    log_path: Annotated[
        Path | None,
        typer.Option("--log", dir_okay=False, help="A CSV file to append to.", show_default="results/control-TIME.csv"),
    ] = None,
    timeout_s: Annotated[
        float | None, typer.Option(help="The longest wait for a reply or a report.", show_default="3, or 3 periods")
    ] = None,
    retry_s: Annotated[
        float, typer.Option(help="How long to wait for valid metrics after a fault, and to try to restore the quotas.")
    ] = 30,
) -> None:
    """Set the slice quotas of a running OCUDU or srsRAN gNB after each of its reports."""
    from sb3_nr.ran.control_log import CsvLog, build_event_rows
    from sb3_nr.ran.controller import ControlEvent, Controller
    from sb3_nr.ran.slice_map import SliceMap
    from sb3_nr.scenario import load_scenario

    duration_s = resolve_duration_s(duration_s)
    scenario = load_scenario(scenario_spec)
    slice_map = SliceMap(slice_map_path, scenario.slice_names)
    controller = Controller(
        _create_policy(model_path, split, by_demand, scenario),
        scenario,
        slice_map,
        url,
        dry_run=dry_run,
        clear_dedicated=clear_dedicated,
        timeout_s=timeout_s,
        retry_s=retry_s,
    )
    log_path = log_path or Path(f"results/control-{datetime.now():%Y%m%d-%H%M%S}.csv")
    check_writable(log_path)
    print(f"The log is {log_path}", file=sys.stderr)
    with (
        log_path.open("a", encoding="utf-8", newline="") as log_file,
        _show_live_table() as show_rows,
        _call_on_stop_signals(controller.stop) as received_signals,
    ):
        log = CsvLog(log_file)

        def report_event(event: ControlEvent) -> None:
            rows = build_event_rows(event, scenario.slice_names)
            log.write_rows(rows)
            show_rows(rows)

        is_successful = controller.run(duration_s, report_event)
    if not is_successful:
        raise typer.Exit(ExitStatus.FAILURE)
    if received_signals:
        raise typer.Exit(ExitStatus.INTERRUPTED)


def resolve_duration_s(duration_s: float | None) -> float:
    """Validate `--duration-s`, and return infinity if it is not given.

    :param duration_s: The option's value.
    """
    if duration_s is not None and not duration_s > 0:
        raise InputError(f"--duration-s must be above 0, not {duration_s:g}")
    return duration_s or math.inf


def _create_policy(model_path: Path | None, split: str | None, by_demand: bool, scenario: Scenario) -> QuotaPolicy:
    from sb3_nr.ran import policies

    if (model_path is not None) + (split is not None) + by_demand != 1:
        raise InputError("give exactly one of a model, --split and --by-demand")
    if model_path is not None:
        return policies.load_model_policy(model_path, scenario)
    if split is None:
        return policies.create_demand_policy(scenario)
    try:
        shares = [float(share) for share in split.split(",")]
    except ValueError:
        raise InputError(f"--split must be numbers with commas between them, such as 50,30,20, not {split!r}") from None
    return policies.create_fixed_policy(shares, scenario)


@contextmanager
def _call_on_stop_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Handle the signals by a call, since an exception could cut a restoration short. Yield those that arrive."""
    received_signals = []

    def handle_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        stop()

    # `nohup` ignores SIGHUP, so that the run continues.
    is_detached = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in _STOP_SIGNALS if not (is_detached and number.name == "SIGHUP")]
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield received_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def _show_live_table() -> Iterator[Callable[[Rows], None]]:
    """Yield a function that shows the rows of an event. Unless the output is a terminal, each table is appended."""
    from rich.live import Live

    def get_table_arguments(rows: Rows) -> tuple[str, list[str], list[list[Any]]]:
        title = f"{rows[0]['time']} {rows[0]['event']}"
        if rows[0].get("unknown_ues"):
            title += f", {rows[0]['unknown_ues']} unknown UEs"
        values = [[row.get(column) for column in _HEADERS_BY_COLUMN] for row in rows]
        return title, list(_HEADERS_BY_COLUMN.values()), values

    if not sys.stdout.isatty():
        yield lambda rows: print_table(*get_table_arguments(rows))
        return
    with Live(auto_refresh=False, redirect_stderr=sys.stderr.isatty()) as live:
        yield lambda rows: live.update(build_table(*get_table_arguments(rows)), refresh=True)
