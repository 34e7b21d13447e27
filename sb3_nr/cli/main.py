"""The entry point of `sb3-nr`: it registers the commands, and maps input errors to an exit status."""

import atexit
import gc
import sys

import typer

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.log_messages import show_log_messages
from sb3_nr._utils.signals import interrupt_on_sigterm
from sb3_nr.cli.capacity import find_capacity
from sb3_nr.cli.compare import compare_schedulers
from sb3_nr.cli.control import control_gnb
from sb3_nr.cli.exit_status import ExitStatus
from sb3_nr.cli.export import export_model
from sb3_nr.cli.import_config import import_gnb_config
from sb3_nr.cli.mock_gnb import serve_mock_gnb
from sb3_nr.cli.refine import refine_model
from sb3_nr.cli.reproduce import reproduce_paper
from sb3_nr.cli.schedule import check_schedule, find_headroom, schedule_window
from sb3_nr.cli.show import show_scenario
from sb3_nr.cli.simulate import simulate_scenario
from sb3_nr.cli.trace import inspect_trace
from sb3_nr.cli.train import train_models

# Allocations between two garbage collections of the youngest generation. With Python's default, collections during
# imports and at exit take a third of a short command's time.
_GC_THRESHOLD = 200_000

app = typer.Typer(
    help="Schedule 5G NR cells, check schedules, and compare schedulers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command("simulate")(simulate_scenario)
app.command("capacity")(find_capacity)
app.command("compare")(compare_schedulers)
app.command("show")(show_scenario)
app.command("schedule")(schedule_window)
app.command("headroom")(find_headroom)
app.command("check")(check_schedule)
app.command("trace")(inspect_trace)
app.command("train")(train_models)
app.command("refine")(refine_model)
app.command("reproduce")(reproduce_paper)
app.command("export")(export_model)
app.command("import-config")(import_gnb_config)
app.command("control")(control_gnb)
app.command("mock-gnb")(serve_mock_gnb)


def _skip_final_garbage_collection() -> None:
    if "torch" not in sys.modules:  # torch imports triton, which would print long leak reports
        gc.freeze()


def main() -> None:
    """Run the command in `sys.argv`."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_garbage_collection)
    # Names in a scenario can contain characters that the terminal cannot encode.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    show_log_messages()
    try:
        with interrupt_on_sigterm():
            app(prog_name="sb3-nr")
    except (InputError, OSError) as error:
        print(f"sb3-nr: {error}", file=sys.stderr)
        sys.exit(ExitStatus.INPUT_ERROR)
