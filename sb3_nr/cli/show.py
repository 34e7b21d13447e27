"""`sb3-nr show`."""

from typing import Annotated

import typer


def show_scenario(
    name: Annotated[
        str | None, typer.Argument(help="The name of a shipped scenario.", show_default="list the names")
    ] = None,
) -> None:
    """Print the YAML of a shipped scenario, as a starting point for your own."""
    from sb3_nr.scenario.loader import list_shipped_scenarios, read_shipped_scenario

    if name is None:
        print("\n".join(list_shipped_scenarios()))
    else:
        print(read_shipped_scenario(name), end="")
