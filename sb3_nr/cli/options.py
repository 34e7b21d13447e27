"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from sb3_nr._utils.files import check_writable

SCHEDULER_HELP = "A built-in name, module:callable, or the path of a saved model (loading a model can run code)."

ScenarioArgument = Annotated[
    str, typer.Argument(metavar="SCENARIO", help="A YAML or JSON file, or the name of a shipped scenario.")
]
SchedulerOption = Annotated[str | None, typer.Option(help=SCHEDULER_HELP, show_default="learned")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of tables.")]
PlotOption = Annotated[Path | None, typer.Option(dir_okay=False, help="A PNG, PDF or SVG file for the plot.")]
SeedOption = Annotated[int, typer.Option(min=0, help="The random seed. The same seed reproduces a run exactly.")]
WarmupOption = Annotated[
    float | None,
    typer.Option(
        help="Simulated seconds before each measurement, which count in no result.",
        show_default="0.5 to 5, or less with a window",
    ),
]
WorkersOption = Annotated[int | None, typer.Option(min=1, help="The number of CPU cores to use.", show_default="all")]
TriesOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="For greedy and learned: the search budget, as a multiple of the work of one pass.",
        show_default="what fits in the window's duration",
    ),
]
TimeLimitOption = Annotated[
    float | None,
    typer.Option(
        "--time-limit-s", "--time-limit", help="For optimal: the solver's time limit in seconds.", show_default="10"
    ),
]
RayOption = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run on a Ray cluster: ray://HEAD:10001, or `auto` on one of its nodes."),
]
IncludeOption = Annotated[
    list[Path] | None,
    typer.Option("--include", exists=True, dir_okay=False, help="A data file that your own code reads. Repeatable."),
]
InputsDeclaredOption = Annotated[
    bool,
    typer.Option(
        "--inputs-declared",
        help="State that --include names every file that your own code reads, so that its stored results are reused.",
    ),
]


def check_plot_option(path: Path | None) -> None:
    """Validate `--plot` before the command does its work: the format must be supported, and the path writable.

    :param path: The option's value. If it is None, matplotlib is not imported.
    """
    if path is None:
        return
    from sb3_nr._utils.plotting import check_plot_path

    check_plot_path(path)
    check_writable(path)
