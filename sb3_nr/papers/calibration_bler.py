"""Compare the error model with Sionna's BLER curves, to which it is fitted, and with 5G-LENA's, to which it is not."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sb3_nr._utils.plotting import MARKERS, PALETTE, create_figure
from sb3_nr.evaluation.report import Claim, Report
from sb3_nr.link.error_model import DEFAULT_IMPLEMENTATION_LOSS_DB, compute_required_sinr, get_error_model
from sb3_nr.nr import MCS_TABLES

_TARGET_BLER = 0.1  # Curves are compared by their SNR at this BLER.
_CRC_BITS = 16  # Of a transport block of up to 3824 bits (TS 38.212, clause 7.2.1).
_SIONNA_TOLERANCE_DB = 1
_MIN_MATCHING_FRACTION = 0.9  # Of Sionna's curves.
_PLOTTED_CODE_BLOCK_BITS = 2000
_CURVE_COLUMNS = ["mcs_table", "mcs", "code_block_bits"]  # These identify a curve.

# 5G-LENA's SNR at the target BLER by (MCS table, MCS), for code blocks of about these sizes. The values are from its
# files nr-eesm-t1.cc and nr-eesm-t2.cc.
_LENA_CODE_BLOCK_BITS = (100, 2000)
_LENA_SNRS_DB = {
    (1, 4): (2.3, 2.0),
    (1, 10): (7.1, 6.3),
    (1, 14): (10.8, 9.6),
    (1, 19): (15.1, 13.1),
    (1, 23): (19.5, 16.9),
    (1, 26): (24.1, 20.0),
    (2, 20): (23.6, 21.1),
    (2, 24): (29.0, 24.6),
}


def _compute_ideal_snr_db(mcs_table: int, mcs: int, code_block_bits: int) -> float:
    """Return the error model's SNR at the target BLER, with no implementation loss."""
    tbs_bits = code_block_bits - _CRC_BITS
    return 10 * math.log10(compute_required_sinr(get_error_model(0.0), mcs_table, mcs, tbs_bits, _TARGET_BLER))


def build_curve_table() -> pd.DataFrame:
    """Build a table with one row for each BLER curve of Sionna or 5G-LENA.

    :return: The columns `mcs_table`, `mcs` and `code_block_bits`, and the SNR at 10% BLER in `sionna_db`, `lena_db`,
        `ideal_db` (the error model with no implementation loss) and `default_db` (with the default loss).
    """
    sionna_curves = pd.read_csv(Path(__file__).with_name("sionna_points.csv"), comment="#")
    lena_rows = [
        (mcs_table, mcs, code_block_bits, snr_db)
        for (mcs_table, mcs), snrs_db in _LENA_SNRS_DB.items()
        for code_block_bits, snr_db in zip(_LENA_CODE_BLOCK_BITS, snrs_db, strict=True)
    ]
    lena_curves = pd.DataFrame(lena_rows, columns=[*_CURVE_COLUMNS, "lena_db"])
    curves = sionna_curves.rename(columns={"snr_db": "sionna_db"}).merge(lena_curves, how="outer", on=_CURVE_COLUMNS)
    curves["ideal_db"] = [_compute_ideal_snr_db(*curve) for curve in curves[_CURVE_COLUMNS].itertuples(index=False)]
    curves["default_db"] = curves.ideal_db + DEFAULT_IMPLEMENTATION_LOSS_DB
    return curves


def check_claims(curves: pd.DataFrame) -> list[Claim]:
    """Check that the ideal model matches Sionna, and that the default model lies between Sionna and 5G-LENA.

    :param curves: The table of `build_curve_table`.
    :return: The two claims, with their verdicts.
    """
    is_matching = (curves.ideal_db - curves.sionna_db).dropna().abs() <= _SIONNA_TOLERANCE_DB
    common_curves = curves.dropna()
    is_between = common_curves.default_db.between(common_curves.sionna_db, common_curves.lena_db)
    return [
        Claim(
            "Block errors, no loss",
            f"Within {_SIONNA_TOLERANCE_DB} dB of {_MIN_MATCHING_FRACTION:.0%} of Sionna's curves",
            f"{is_matching.sum()} of {len(is_matching)} ({is_matching.mean():.0%})",
            bool(is_matching.mean() >= _MIN_MATCHING_FRACTION),
        ),
        Claim(
            "Block errors, default loss",
            "Between Sionna and 5G-LENA",
            f"{is_between.sum()} of {len(is_between)} curves",
            bool(is_between.all()),
        ),
    ]


def _plot_curves(curves: pd.DataFrame) -> Figure:
    figure, (snr_axes, error_axes) = create_figure(1, 2, size_in=(11, 4.2))
    bits_per_re = [MCS_TABLES[table][mcs].bits_per_re for table, mcs in zip(curves.mcs_table, curves.mcs, strict=True)]
    curves = curves.assign(spectral_efficiency=bits_per_re).sort_values("spectral_efficiency")

    plotted = curves[curves.code_block_bits == _PLOTTED_CODE_BLOCK_BITS]
    efficiency = plotted.spectral_efficiency
    snr_axes.plot(efficiency, plotted.lena_db, "s", color=PALETTE[3], label="5G-LENA")
    snr_axes.plot(efficiency, plotted.default_db, color=PALETTE[0], label="Ours, default loss")
    snr_axes.plot(efficiency, plotted.sionna_db, "o", color=PALETTE[2], markersize=4, label="Sionna")
    snr_axes.plot(efficiency, plotted.ideal_db, "--", color=PALETTE[0], label="Ours, no loss")
    snr_axes.plot(efficiency, 10 * np.log10(2**efficiency - 1), ":", color="black", label="Shannon's limit")
    snr_axes.set(title=f"Code blocks of {_PLOTTED_CODE_BLOCK_BITS} bits", ylabel="SNR at 10% errors (dB)")

    error_axes.axhspan(-_SIONNA_TOLERANCE_DB, _SIONNA_TOLERANCE_DB, color="0.92")
    for (code_block_bits, group), marker in zip(curves.groupby("code_block_bits"), MARKERS, strict=False):
        error_db = group.ideal_db - group.sionna_db
        error_axes.plot(group.spectral_efficiency, error_db, marker, markersize=3.5, label=f"{code_block_bits} bits")
    error_axes.set(title="Every usable curve of Sionna's", ylabel="Ours with no loss, minus Sionna (dB)")

    for axes in (snr_axes, error_axes):
        axes.set_xlabel("The MCS's bits per symbol")
        axes.legend(frameon=False)
    return figure


def fill_report(report: Report) -> None:
    """Add the claims and the section on block errors.

    :param report: The calibration report.
    """
    curves = build_curve_table()
    report.claims += check_claims(curves)
    report.add_section(
        "Block errors",
        "The error model is fitted to the PDSCH tables of NVIDIA's Sionna 2.2.0 (Apache-2.0), so agreement with them "
        "shows only the quality of the fit. The points of those tables are 1.6 to 1.8 dB apart. A curve is usable if "
        "it crosses 10% BLER next to a point whose BLER is neither 0 nor 1. Sionna rounds its 24-bit code blocks up "
        "to whole symbols, which lowers their effective code rate. The shortest code block in NR has 40 bits.",
    )
    report.add_figure("block-errors", _plot_curves(curves), "The SNR at 10% BLER")
    report.add_text(
        "The table gives the SNR in dB at 10% BLER. "
        f"The default implementation loss is {DEFAULT_IMPLEMENTATION_LOSS_DB} dB."
    )
    rounded_curves = curves.round(2).astype(object).where(curves.notna(), None)
    lena_curves = rounded_curves[rounded_curves.lena_db.notna()]
    report.add_table(
        ("Table", "MCS", "Bits", "Sionna", "Ours, no loss", "Ours, default", "5G-LENA"),
        lena_curves[[*_CURVE_COLUMNS, "sionna_db", "ideal_db", "default_db", "lena_db"]].to_numpy(),
    )
    report.add_csv("block-errors", rounded_curves.to_dict("records"))
