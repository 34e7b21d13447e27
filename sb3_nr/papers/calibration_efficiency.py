"""Compare the spectral efficiency of the shipped IMT-2020 scenarios with TR 37.910 and with one SU-MIMO simulator."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sb3_nr.evaluation.report import Claim, Report
from sb3_nr.evaluation.simulation import simulate
from sb3_nr.scenario import load_scenario

_RELATIVE_TOLERANCE = 0.15
_EDGE_PERCENTILE = 5
_DURATION_S = 1.0
_WARMUP_S = 0.5
_QUICK_TIME_FRACTION = 0.1

Efficiencies = Mapping[str, float]
"""The mean per `cell` and that of the UE at the `edge` in bit/s/Hz, and the UEs' `mean_rank`."""


class _Reference(NamedTuple):
    source: str
    cell_efficiency: float
    edge_efficiency: float
    is_upper_bound: bool = False  # it has MU-MIMO, so SU-MIMO must stay below it


class _Case(NamedTuple):
    scenario: str
    direction: str
    references: tuple[_Reference, ...]


# TR 37.910 5.4.1 has FDD on 10 MHz with channel model A.
CASES = {
    "dense-urban-down": _Case(
        "imt-dense-urban",
        "down",
        (_Reference("NR_DL_SLS, SU-MIMO", 4.49, 0.178), _Reference("TR 37.910, MU-MIMO", 10.95, 0.33, True)),
    ),
    "dense-urban-up": _Case("imt-dense-urban", "up", (_Reference("TR 37.910, SU-MIMO", 7.31, 0.37),)),
    "indoor-hotspot-down": _Case("imt-indoor-hotspot", "down", (_Reference("TR 37.910, MU-MIMO", 11.5, 0.31, True),)),
    "indoor-hotspot-up": _Case("imt-indoor-hotspot", "up", (_Reference("TR 37.910, SU-MIMO", 8.75, 0.52),)),
}


def simulate_efficiencies(output_directory: Path, case_key: str, quick: bool, seed: int) -> Efficiencies:
    """Simulate one case with full buffers under `pf`.

    :param output_directory: The campaign job's directory, which is not used.
    :param case_key: A key of `CASES`.
    :param quick: Whether the run is short.
    :param seed: The seed of the simulation.
    """
    case = CASES[case_key]
    scenario = load_scenario(case.scenario).model_dump(exclude_unset=True)
    ue_group = scenario["ues"][0]
    ue_group["slices"] = [{"direction": case.direction, "traffic": ue_group.pop("traffic")}]
    if case.direction == "up":
        del scenario["re_per_prb"]  # it deducts the downlink's control symbols
    time_fraction = _QUICK_TIME_FRACTION if quick else 1
    result = simulate(
        scenario, "pf", duration_s=time_fraction * _DURATION_S, warmup_s=time_fraction * _WARMUP_S, seed=seed
    )
    ue_efficiencies = [row["throughput_mbps"] / scenario["bandwidth_mhz"] for row in result.ues]
    return {
        "cell": sum(ue_efficiencies) / len(result.cells),
        "edge": float(np.percentile(ue_efficiencies, _EDGE_PERCENTILE)),
        "mean_rank": float(np.mean([row["mean_rank"] for row in result.ues])),
    }


def _check_claim(case: _Case, reference: _Reference, efficiencies: Efficiencies) -> Claim:
    relative_error = efficiencies["cell"] / reference.cell_efficiency - 1
    relation = "below" if reference.is_upper_bound else "near"
    return Claim(
        f"{case.scenario}, {case.direction}link, per cell / 5% UE: {relation} {reference.source}",
        f"{reference.cell_efficiency} / {reference.edge_efficiency} bit/s/Hz",
        f"{efficiencies['cell']:.2f} / {efficiencies['edge']:.3f} bit/s/Hz ({relative_error:+.0%})",
        relative_error < 0 if reference.is_upper_bound else abs(relative_error) <= _RELATIVE_TOLERANCE,
    )


def fill_report(report: Report, efficiencies_by_key: Mapping[str, Efficiencies]) -> None:
    """Add the claims and the section on spectral efficiency.

    :param report: The calibration report.
    :param efficiencies_by_key: The result of `simulate_efficiencies` for each key of `CASES`.
    """
    rows = []
    for case_key, efficiencies in efficiencies_by_key.items():
        case = CASES[case_key]
        for reference in case.references:
            report.claims.append(_check_claim(case, reference, efficiencies))
            measured = {f"ours_{name}": value for name, value in efficiencies.items()}
            rows.append({"scenario": case.scenario, "direction": case.direction, **reference._asdict(), **measured})
    report.add_section(
        "Spectral efficiency",
        "The shipped IMT-2020 scenarios run with full buffers under pf. TR 37.910 has no downlink result for SU-MIMO, "
        "so that reference is one unofficial simulator, HelloSYQ/NR_DL_SLS, with the Type I codebook. The uplink has "
        "the layout's default power control, since the companies' settings are not published. The tolerance on the "
        f"mean per cell is {_RELATIVE_TOLERANCE:.0%}. No parameter is fitted to these references.",
    )
    report.add_csv("spectral-efficiency", rows)
