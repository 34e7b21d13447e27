"""Fit `sb3_nr.link.error_model` to the PDSCH tables of NVIDIA's Sionna (Apache-2.0), and print `SIONNA_FIT`.

    pip install --no-deps --target sionna-tables sionna-no-rt==2.2.0
    python scripts/fit_block_errors.py sionna-tables [--points sb3_nr/papers/sionna_points.csv]

`--points` writes the SNR at a BLER of 10% for each usable curve. `sb3-nr reproduce calibration` reads that file.
"""

import argparse
import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import ndtri

from sb3_nr.link.error_model import BlerFit, compute_bler_curve
from sb3_nr.nr.mcs import MCS_TABLES, McsEntry

MODULATION_ORDERS = (2, 4, 6, 8)
EESM_MCS_TABLES = (1, 2)  # those for which Sionna has EESM betas
REFERENCE_BLER = 0.1
MIN_BLER = 0.5 / 3000  # half of the lowest nonzero BLER in the tables
# Sionna rounds a code block up to whole symbols, so its 24-bit 256QAM curves have lower code rates than their MCSs:
# MCS 23 to 27 share one curve. Without this bound, they would make short blocks appear as reliable as long ones.
MIN_SHIFT = -0.45
# The first six fields of `BlerFit`, which define the waterfall region. The other two define the EESM beta.
INITIAL_COEFFICIENTS = {"gap_db": 1, "slope_db": 1, "curvature_db": 0, "spread": 1, "spread_curvature": 0, "shift": 1}
OUTLIER_RESIDUAL = 0.3  # the z-score residual above which the loss grows linearly


class SionnaCurve(NamedTuple):
    """Sionna's simulated BLER against the SNR, for one MCS and code block size."""

    mcs_table: int
    mcs: int
    code_block_bits: int
    snr_db: np.ndarray
    bler: np.ndarray

    @property
    def mcs_entry(self) -> McsEntry:
        """The modulation order and the code rate."""
        return MCS_TABLES[self.mcs_table][self.mcs]


def read_curves(sionna_directory: Path) -> list[SionnaCurve]:
    """Read every PDSCH curve of the Sionna that is installed in `sionna_directory`."""
    curves = []
    for mcs_table in MCS_TABLES:
        document = json.loads((sionna_directory / f"sionna/sys/bler_tables/PDSCH_table{mcs_table}.json").read_text())
        for mcs, entry in document["category"]["1"]["index"][str(mcs_table)]["MCS"].items():
            snr_db = np.array(entry["SNR_db"])
            for code_block_bits, values in entry["CBS"].items():
                curves.append(SionnaCurve(mcs_table, int(mcs), int(code_block_bits), snr_db, np.array(values["BLER"])))
    return curves


def interpolate_reference_snr_db(curve: SionnaCurve) -> float | None:
    """Interpolate the z-scores of `curve` to find the SNR at REFERENCE_BLER.

    :return: The SNR, or None if the curve does not cross that BLER or falls from 1 to 0 in one step.
    """
    crossing_index = int(np.argmax(curve.bler < REFERENCE_BLER))
    neighbours = slice(crossing_index - 1, crossing_index + 1)
    if crossing_index == 0 or tuple(curve.bler[neighbours]) == (1, 0):
        return None
    z_scores = -ndtri(np.clip(curve.bler[neighbours], MIN_BLER, 1 - MIN_BLER))
    return float(np.interp(-ndtri(REFERENCE_BLER), z_scores, curve.snr_db[neighbours]))


def fit_waterfall(curves: list[SionnaCurve]) -> np.ndarray:
    """Fit the INITIAL_COEFFICIENTS to the `curves` of one modulation. BLERs of 0 and 1 only bound the fit."""
    max_z_score = -ndtri(MIN_BLER)

    def compute_residuals(coefficients: np.ndarray) -> np.ndarray:
        eesm_coefficients = (1, 1)  # which do not affect the residuals
        fit = BlerFit(*[(value,) * len(MODULATION_ORDERS) for value in (*coefficients, *eesm_coefficients)])
        residuals = []
        for curve in curves:
            model = compute_bler_curve(curve.mcs_entry, 0, fit)
            log_margin = curve.snr_db * math.log(10) / 10 - model["log_threshold"]
            model_z_scores = log_margin * model["steepness"] * curve.code_block_bits**0.5 - model["shift"]
            sionna_z_scores = np.clip(-ndtri(curve.bler), -max_z_score, max_z_score)
            residuals.append(np.clip(model_z_scores, -max_z_score, max_z_score) - sionna_z_scores)
        return np.concatenate(residuals)

    lower_bounds = [MIN_SHIFT if name == "shift" else -np.inf for name in INITIAL_COEFFICIENTS]
    return least_squares(
        compute_residuals,
        list(INITIAL_COEFFICIENTS.values()),
        bounds=(lower_bounds, np.inf),
        loss="soft_l1",
        f_scale=OUTLIER_RESIDUAL,
    ).x


def fit_eesm_beta(sionna_directory: Path, modulation_order: int) -> tuple[float, float]:
    """Fit a power law of the code rate to Sionna's EESM betas, and return its factor and its exponent.

    :param sionna_directory: The directory in which Sionna is installed.
    :param modulation_order: The modulation whose betas are fitted.
    """
    betas = json.loads((sionna_directory / "sionna/sys/esm_params/eesm_beta_table.json").read_text())["index"]
    points = [
        (entry.code_rate_x1024 / 1024, beta)
        for mcs_table in EESM_MCS_TABLES
        for entry, beta in zip(MCS_TABLES[mcs_table], betas[str(mcs_table)], strict=True)
        if entry.modulation_order == modulation_order
    ]
    log_code_rates, log_betas = np.log(points).T
    exponent, log_factor = np.polyfit(log_code_rates, log_betas, 1)
    return math.exp(log_factor), exponent


def write_reference_points(curves: list[SionnaCurve], path: Path) -> None:
    """Write the SNR at REFERENCE_BLER as a CSV file.

    :param curves: The curves. Those for which the SNR cannot be interpolated are skipped.
    :param path: The file.
    """
    lines = [
        "# SNR at 10% code block errors, interpolated from the PDSCH tables of NVIDIA's Sionna 2.2.0 (Apache-2.0)",
        "# by scripts/fit_block_errors.py.",
        "mcs_table,mcs,code_block_bits,snr_db",
    ]
    for curve in curves:
        snr_db = interpolate_reference_snr_db(curve)
        if snr_db is not None:
            lines.append(f"{curve.mcs_table},{curve.mcs},{curve.code_block_bits},{snr_db:.2f}")
    path.write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sionna_directory", type=Path, help="the directory in which sionna-no-rt is installed")
    parser.add_argument("--points", type=Path, help="the CSV file to write")
    arguments = parser.parse_args()
    curves = read_curves(arguments.sionna_directory)
    coefficients_by_modulation = []
    for order in MODULATION_ORDERS:
        waterfall = fit_waterfall([curve for curve in curves if curve.mcs_entry.modulation_order == order])
        coefficients_by_modulation.append((*waterfall, *fit_eesm_beta(arguments.sionna_directory, order)))
    print("SIONNA_FIT = BlerFit(")
    for name, values in zip(BlerFit._fields, np.round(coefficients_by_modulation, 3).T.tolist(), strict=True):
        print(f"    {name}={tuple(values)},")
    print(")")
    if arguments.points:
        write_reference_points(curves, arguments.points)


if __name__ == "__main__":
    main()
