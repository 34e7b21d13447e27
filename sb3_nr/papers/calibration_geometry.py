"""Compare the layouts with the mean results of the companies that calibrated TR 38.901."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sb3_nr._utils.plotting import PALETTE, create_figure
from sb3_nr.evaluation.report import Claim, Report
from sb3_nr.link.layouts.geometry import drop_ues
from sb3_nr.link.layouts.spec import Layout

UES_PER_DROP = 200

COUPLING_LOSS = "coupling loss"
SINR = "SINR"
SIR = "SIR"
_MEDIAN_PERCENTILE = 50

Percentiles = Mapping[str, Sequence[float]]
"""For each quantity, its values in dB at the percentiles 0, 1, ..., 100."""


class Tolerance(NamedTuple):
    """The largest deviations from a reference that pass."""

    median_db: float
    tail_db: float


_TOLERANCES = {
    COUPLING_LOSS: Tolerance(median_db=2, tail_db=3),
    SINR: Tolerance(median_db=1, tail_db=2),
    SIR: Tolerance(median_db=1, tail_db=2),
}


class _Reference(NamedTuple):
    name: str
    bandwidth_mhz: int
    values_db: dict[str, dict[int, float]]  # By quantity and percentile.


REFERENCES = {
    "uma": _Reference(
        name="UMa",
        bandwidth_mhz=20,
        values_db={
            COUPLING_LOSS: {5: 86.1, 50: 120.3, 95: 150.3},
            SINR: {5: -9.4, 50: 5.8, 95: 24.7},
            SIR: {5: -1, 50: 8.6, 95: 25.5},
        },
    ),
    "umi": _Reference(
        name="UMi",
        bandwidth_mhz=20,
        values_db={
            COUPLING_LOSS: {5: 74.8, 50: 112.3, 95: 142.3},
            SINR: {5: -7, 50: 5.5, 95: 23.9},
            SIR: {5: -1.7, 50: 7.3, 95: 24.8},
        },
    ),
    "inh": _Reference(
        name="InH",
        bandwidth_mhz=20,
        values_db={COUPLING_LOSS: {5: 45, 50: 59.3, 95: 71.1}, SIR: {5: -4.4, 50: 3, 95: 17.9}},
    ),
    "inf-sh": _Reference(
        name="InF-SH",
        bandwidth_mhz=100,
        values_db={COUPLING_LOSS: {10: 62.2, 50: 69, 90: 74.3}, SINR: {50: 0}},
    ),
    "inf-dh": _Reference(
        name="InF-DH",
        bandwidth_mhz=100,
        values_db={COUPLING_LOSS: {10: 59.3, 50: 64.4, 90: 68.8}, SINR: {50: 0}},
    ),
}
"""The reference values by layout model, from 3GPP R1-165974 and, for InF, R1-1909704."""


def measure_percentiles(output_directory: Path, model: str, drop_count: int, seed: int) -> Percentiles:
    """Drop UEs in a layout with default settings, and return the percentiles of coupling loss, SINR and SIR.

    :param output_directory: The campaign job's directory, which is not used.
    :param model: A key of `REFERENCES`.
    :param drop_count: The number of independent drops, each of `UES_PER_DROP` UEs.
    :param seed: The seed from which each drop's seed is derived.
    """
    layout = Layout.model_validate({"model": model})
    unspecified_positions = np.full((UES_PER_DROP, 3), np.nan)
    geometries = [
        drop_ues(layout, unspecified_positions, REFERENCES[model].bandwidth_mhz, seed_sequence)
        for seed_sequence in np.random.SeedSequence(seed).spawn(drop_count)
    ]
    # After sorting, a UE's first column is its serving cell, and the others are interferers.
    losses_db = np.sort(np.concatenate([geometry.coupling_loss_db for geometry in geometries]), axis=1)
    serving_loss_db = losses_db[:, 0]
    interference_gain_db = 10 * np.log10((10 ** (-losses_db[:, 1:] / 10)).sum(axis=1))
    samples_db = {
        COUPLING_LOSS: serving_loss_db,
        SINR: np.concatenate([geometry.geometry_sinr_db for geometry in geometries]),
        SIR: -serving_loss_db - interference_gain_db,
    }
    return {quantity: np.percentile(values_db, range(101)).tolist() for quantity, values_db in samples_db.items()}


def compare_percentiles(
    subject: str, reference_db: Mapping[int, float], measured_db: Sequence[float], tolerance: Tolerance
) -> Claim:
    """Return the claim that one quantity is within a tolerance of its reference values.

    :param subject: The set-up and the quantity.
    :param reference_db: The reference values by percentile.
    :param measured_db: The values at the percentiles 0, 1, ..., 100.
    :param tolerance: The largest deviations that pass.
    """
    is_within_tolerance = all(
        abs(measured_db[percentile] - value_db)
        <= (tolerance.median_db if percentile == _MEDIAN_PERCENTILE else tolerance.tail_db)
        for percentile, value_db in reference_db.items()
    )
    return Claim(
        f"{subject} at {' / '.join(map(str, reference_db))}%",
        " / ".join(f"{value_db:.1f}" for value_db in reference_db.values()) + " dB",
        " / ".join(f"{measured_db[percentile]:.1f}" for percentile in reference_db) + " dB",
        is_within_tolerance,
    )


def list_percentile_rows(
    model: str, quantity: str, measured_db: Sequence[float], reference_db: Mapping[int, float]
) -> list[dict[str, object]]:
    """List the CSV rows of one quantity.

    :param model: The name of the set-up.
    :param quantity: The name of the quantity.
    :param measured_db: The values at the percentiles 0, 1, ..., 100.
    :param reference_db: The reference values by percentile.
    """
    return [
        {
            "model": model,
            "quantity": quantity,
            "percentile": percentile,
            "ours_db": value_db,
            "reference_db": reference_db.get(percentile),
        }
        for percentile, value_db in enumerate(measured_db)
    ]


def add_cdf_legend(figure: Figure, first_axes: Axes) -> None:
    """Label the shared y axis of a row of distributions, and add a legend above them.

    :param figure: The figure.
    :param first_axes: Its first panel, which has a labelled curve for each set-up.
    """
    first_axes.set(ylabel="UEs at or below (%)", ylim=(0, 100))
    curve_handles, _ = first_axes.get_legend_handles_labels()
    reference_handle = Line2D([], [], linestyle="", marker="o", color="white", mec="black", label="The companies' mean")
    handles = [*curve_handles, reference_handle]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)


def check_claims(model: str, measured_db: Percentiles) -> list[Claim]:
    """Compare one layout's percentiles with its reference values.

    :param model: A key of `REFERENCES`.
    :param measured_db: The result of `measure_percentiles`.
    :return: One claim for each quantity that has reference values.
    """
    reference = REFERENCES[model]
    return [
        compare_percentiles(f"{reference.name}, {quantity}", reference_db, measured_db[quantity], _TOLERANCES[quantity])
        for quantity, reference_db in reference.values_db.items()
    ]


def _plot_cdfs(percentiles_by_model: Mapping[str, Percentiles]) -> Figure:
    figure, panels = create_figure(1, 3, size_in=(12, 4.2), sharey=True)
    for axes, quantity in zip(panels, (COUPLING_LOSS, SINR, SIR), strict=True):
        for (model, measured_db), color in zip(percentiles_by_model.items(), PALETTE, strict=False):
            reference = REFERENCES[model]
            reference_db = reference.values_db.get(quantity, {})
            axes.plot(measured_db[quantity][1:100], range(1, 100), color=color, label=reference.name)
            axes.plot(list(reference_db.values()), list(reference_db), "o", color=color, mec="black", mew=0.6)
        axes.set_xlabel(f"{quantity[0].upper()}{quantity[1:]} (dB)")
    add_cdf_legend(figure, panels[0])
    return figure


def fill_report(report: Report, percentiles_by_model: Mapping[str, Percentiles]) -> None:
    """Add the claims and the section on geometry.

    :param report: The calibration report.
    :param percentiles_by_model: The result of `measure_percentiles` for each layout model.
    """
    for model, measured_db in percentiles_by_model.items():
        report.claims += check_claims(model, measured_db)
    report.add_section(
        "Geometry",
        "The references for UMa and UMi are the means of 20 companies in 3GPP's R1-165974, from the copy in NVIDIA's "
        "aerial-cuda-accelerated-ran. Those for InH (R1-165974) and InF (R1-1909704, 4 companies) are quoted from a "
        "survey. The tolerance for coupling loss is 2 dB at the median and 3 dB in the tails. For SINR and SIR it is "
        "1 dB and 2 dB. No parameter is fitted to these references.",
    )
    report.add_figure("geometry", _plot_cdfs(percentiles_by_model), "Coupling loss, SINR and SIR of each layout")
    rows = []
    for model, measured_db in percentiles_by_model.items():
        for quantity, values_db in measured_db.items():
            rows += list_percentile_rows(model, quantity, values_db, REFERENCES[model].values_db.get(quantity, {}))
    report.add_csv("geometry", rows)
