"""What the evaluations of the slicing schedulers share: the paper's cells, and the cached results of `optimal`."""

import json
from pathlib import Path

import numpy as np
from rich.progress import track

import sb3_nr

OPTIMA_PATH = Path(__file__).with_name("slicing_optima.json")
PAPER_GROUP = "Table II"
PAPER_SCENARIO_NAMES = [f"paper-{number}" for number in range(1, 9)]


def compute_headrooms(scenarios, scheduler, **options):
    """Return a scheduler's headroom in each scenario, as an array.

    :param scenarios: The scenarios.
    :param scheduler: A scheduler's name, or a model's path.
    :param options: The other arguments of `headroom`.
    """
    return np.array([sb3_nr.headroom(scenario, scheduler, **options).headroom for scenario in scenarios])


def get_optima(scenarios_by_group):
    """Return the headrooms and the upper bounds of `optimal`, as two arrays in the order of the groups' scenarios.

    Results that OPTIMA_PATH lacks are computed and added to it.

    :param scenarios_by_group: Lists of scenarios by the name of their group. A result's key is that name and an index.
    """
    scenarios = {
        f"{group} {index}": scenario
        for group, group_scenarios in scenarios_by_group.items()
        for index, scenario in enumerate(group_scenarios)
    }
    optima = json.loads(OPTIMA_PATH.read_text()) if OPTIMA_PATH.exists() else {}
    for key in track([key for key in scenarios if key not in optima], "Solving"):
        result = sb3_nr.headroom(scenarios[key], "optimal")
        optima[key] = [result.headroom, result.upper_bound]
        temporary_path = OPTIMA_PATH.with_suffix(".tmp")  # so that an interruption cannot truncate the file
        temporary_path.write_text(json.dumps(optima).replace("], ", "],\n") + "\n")
        temporary_path.replace(OPTIMA_PATH)
    return np.array([optima[key] for key in scenarios]).T
