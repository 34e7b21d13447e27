"""Compare the matrix channel with the companies' curves in TR 38.901's full calibration and in RP-180524."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from sb3_nr._utils.plotting import PALETTE, create_figure
from sb3_nr.evaluation.report import Claim, Report
from sb3_nr.link.layouts.geometry import Geometry, compute_noise_dbm, drop_ues, mount_panel
from sb3_nr.link.layouts.spec import Layout
from sb3_nr.link.mimo.builder import UeRadios, build_array_channels
from sb3_nr.link.mimo.channel import compute_port_channel
from sb3_nr.link.mimo.spec import GnbArray
from sb3_nr.papers.calibration_geometry import (
    COUPLING_LOSS,
    SINR,
    SIR,
    Percentiles,
    Tolerance,
    add_cdf_legend,
    compare_percentiles,
    list_percentile_rows,
)

UES_PER_DROP = 100

_FIRST_EIGENVALUE = "first eigenvalue"
_SECOND_EIGENVALUE = "second eigenvalue"
_PERCENTILES = (5, 50, 95)
_TOLERANCE = Tolerance(median_db=2, tail_db=3)
_SIONNA_TOLERANCE = Tolerance(median_db=1, tail_db=2)

_PRB_FREQUENCIES_HZ = 15e3 * np.arange(12)
_UE_ANTENNA_COUNT = 2
# The analog beams of Dense Urban, as pairs of azimuth and downtilt (RP-180524 Table 2).
_BEAMS_DEG = [(11.25 * step, downtilt_deg) for step in range(-5, 6, 2) for downtilt_deg in (22.5, 67.5)]


class _Reference(NamedTuple):
    name: str
    layout: dict[str, Any]
    array: GnbArray
    bandwidth_mhz: int
    measure: Callable[[_Reference, Layout, Geometry, np.random.Generator], dict[str, np.ndarray]]
    values_db: dict[str, tuple[float, float, float]]  # by quantity, at _PERCENTILES


def _measure_full_calibration(
    reference: _Reference, layout: Layout, geometry: Geometry, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return port 0's loss and SIR, and the eigenvalues of H H^H over one PRB, with the element gain only."""
    assert geometry.paths is not None
    panel = mount_panel(layout, reference.array)
    ue_count = len(geometry.serving_cell)
    serving_paths = geometry.paths[np.arange(ue_count), geometry.serving_cell // layout.deployment.sectors]
    directions = panel.convert_directions(serving_paths, geometry.cell_bearings_rad[geometry.serving_cell, None])
    mean_gains = np.tile(panel.compute_mean_gains(serving_paths, directions)[:, None], (1, 1, layout.cell_count))
    radios = UeRadios(np.full(ue_count, _UE_ANTENNA_COUNT), np.zeros(ue_count), np.ones(ue_count, bool))
    channels = build_array_channels(panel, geometry, radios, mean_gains, _PRB_FREQUENCIES_HZ, neighbour_count=0)
    signals = []
    for ue_index in range(ue_count):
        compute_port_channel(channels, ue_index, 0.0)
        signals.append(channels.work.signal[: reference.array.port_count, :_UE_ANTENNA_COUNT].copy())
    vectors = np.array(signals)
    matrices = (vectors["real"] + 1j * vectors["imag"]).astype(complex)  # [UE, port, UE antenna, subcarrier]
    covariances = np.einsum("upaf,upbf->uab", matrices, matrices.conj()) / len(_PRB_FREQUENCIES_HZ)
    second_db, first_db = 10 * np.log10(np.linalg.eigvalsh(covariances)).T
    gains = np.sort(10 ** (-geometry.coupling_loss_db / 10), axis=1)
    return {
        COUPLING_LOSS: geometry.serving_loss_db,
        SIR: 10 * np.log10(gains[:, -1] / gains[:, :-1].sum(axis=1)),
        _FIRST_EIGENVALUE: first_db,
        _SECOND_EIGENVALUE: second_db,
    }


def _measure_port_geometry(
    reference: _Reference, layout: Layout, geometry: Geometry, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    return {COUPLING_LOSS: geometry.serving_loss_db, SINR: geometry.geometry_sinr_db}


def _measure_beam_geometry(
    reference: _Reference, layout: Layout, geometry: Geometry, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the loss of the best beam of any cell, and its SINR under a random beam in each other cell."""
    assert geometry.paths is not None
    panel = mount_panel(layout, reference.array)
    paths = geometry.paths[:, :, None]
    directions = panel.convert_directions(paths, geometry.cell_bearings_rad.reshape(paths.shape[1], -1, 1))
    beam_panels = [panel._replace(electrical_azimuth_deg=pair[0], electrical_tilt_deg=pair[1]) for pair in _BEAMS_DEG]
    beam_gains = np.array([beam_panel.compute_mean_gains(paths, directions) for beam_panel in beam_panels])
    # The coupling loss includes the gain of `panel`, which each beam's gain replaces.
    relative_gains = beam_gains / panel.compute_mean_gains(paths, directions)
    gains = relative_gains.reshape(len(_BEAMS_DEG), -1, layout.cell_count) * 10 ** (-geometry.coupling_loss_db / 10)

    best_gains = gains.max(axis=0)
    interference_gains = np.take_along_axis(gains, rng.integers(len(_BEAMS_DEG), size=(1, *best_gains.shape)), 0)[0]
    interference_gains[np.arange(len(best_gains)), best_gains.argmax(axis=1)] = 0
    noise_dbm = compute_noise_dbm(1e6 * reference.bandwidth_mhz, layout.ue_noise_figure_db)
    relative_noise = 10 ** ((noise_dbm - layout.compute_cell_power_dbm(reference.bandwidth_mhz)) / 10)
    serving_gains = best_gains.max(axis=1)
    return {
        COUPLING_LOSS: -10 * np.log10(serving_gains),
        SINR: 10 * np.log10(serving_gains / (interference_gains.sum(axis=1) + relative_noise)),
    }


def _define_full_calibration(name: str, *values_db: tuple[float, float, float]) -> _Reference:
    """Return configuration 2 of TR 38.901 Table 7.8-2 at 6 GHz, with the values of R1-165975."""
    quantities = (COUPLING_LOSS, SIR, _FIRST_EIGENVALUE, _SECOND_EIGENVALUE)
    return _Reference(
        name=f"{name} with 2 x 2 ports",
        layout={"model": name.lower()},
        array=GnbArray(rows=2, columns=2, polarizations=1),
        bandwidth_mhz=20,
        measure=_measure_full_calibration,
        values_db=dict(zip(quantities, values_db, strict=True)),
    )


_IMT_LAYOUT = {"carrier_ghz": 4, "ue_noise_figure_db": 7}

REFERENCES = {
    "full-uma": _define_full_calibration(
        "UMa", (93.5, 122.9, 151.4), (-3.7, 2.9, 18.1), (3.5, 10.5, 16.2), (-19, -5.5, 3)
    ),
    "full-umi": _define_full_calibration(
        "UMi", (82.3, 109.6, 135.7), (-3.8, 2.4, 16.7), (3.6, 10.6, 16.3), (-23.4, -6.4, 2.8)
    ),
    "full-inh": _define_full_calibration(
        "InH", (56.4, 62.9, 68.8), (-5.3, -1.2, 5.5), (2.8, 10.4, 14.3), (-38, -19.3, -4.8)
    ),
    "indoor-hotspot": _Reference(
        name="Indoor Hotspot",
        layout=_IMT_LAYOUT | {"model": "inh", "sectors": 1, "power_dbm": 21, "ue_height_m": 1.5},
        array=GnbArray(rows=4, columns=4),
        bandwidth_mhz=10,
        measure=_measure_port_geometry,
        values_db={COUPLING_LOSS: (56.6, 68.6, 75.7), SINR: (-3.3, 2.3, 14.8)},
    ),
    "dense-urban": _Reference(
        name="Dense Urban",
        layout=_IMT_LAYOUT
        | {"model": "uma", "site_distance_m": 200, "min_distance_m": 10, "power_dbm": 41}
        | {"high_loss_share": 0.2, "car_speed_kmh": 30},
        array=GnbArray(rows=8, columns=8, port_rows=2, port_columns=1, row_spacing=0.8),
        bandwidth_mhz=10,
        measure=_measure_beam_geometry,
        values_db={COUPLING_LOSS: (72.5, 93.3, 116.6), SINR: (2.3, 15, 32.3)},
    ),
}
"""The set-ups and the companies' mean results, by job name."""

# From Sionna 2.2.0's own run of the full calibration, which has all rays and the parameters of V16.1.
_SIONNA_SECOND_EIGENVALUES_DB = {
    "full-uma": (-15.9, -4.0, 4.0),
    "full-umi": (-21.2, -5.1, 3.7),
    "full-inh": (-34.8, -20.7, -1.0),
}


def measure_percentiles(output_directory: Path, reference_key: str, drop_count: int, seed: int) -> Percentiles:
    """Drop UEs in the set-up of one reference, and return the percentiles of its quantities.

    :param output_directory: The campaign job's directory, which is not used.
    :param reference_key: A key of `REFERENCES`.
    :param drop_count: The number of independent drops, each of `UES_PER_DROP` UEs.
    :param seed: The seed from which each drop's seed is derived.
    """
    reference = REFERENCES[reference_key]
    layout = Layout.model_validate(reference.layout)
    unspecified_positions = np.full((UES_PER_DROP, 3), np.nan)
    drops = []
    for drop_seed in np.random.SeedSequence(seed).spawn(drop_count):
        geometry = drop_ues(layout, unspecified_positions, reference.bandwidth_mhz, drop_seed, array=reference.array)
        drops.append(reference.measure(reference, layout, geometry, np.random.default_rng(drop_seed)))
    return {
        quantity: np.percentile([drop[quantity] for drop in drops], range(101)).tolist()
        for quantity in reference.values_db
    }


def check_claims(reference_key: str, measured_db: Percentiles) -> list[Claim]:
    """Compare one set-up's percentiles with its reference values.

    :param reference_key: A key of `REFERENCES`.
    :param measured_db: The result of `measure_percentiles`.
    :return: One claim for each quantity, and one for Sionna's second eigenvalue.
    """
    reference = REFERENCES[reference_key]

    def check_quantity(subject: str, quantity: str, values_db: tuple[float, ...], tolerance: Tolerance) -> Claim:
        reference_db = dict(zip(_PERCENTILES, values_db, strict=True))
        return compare_percentiles(f"{reference.name}, {subject}", reference_db, measured_db[quantity], tolerance)

    claims = [
        check_quantity(quantity, quantity, values_db, _TOLERANCE) for quantity, values_db in reference.values_db.items()
    ]
    if sionna_db := _SIONNA_SECOND_EIGENVALUES_DB.get(reference_key):
        claims.append(
            check_quantity(f"Sionna's {_SECOND_EIGENVALUE}", _SECOND_EIGENVALUE, sionna_db, _SIONNA_TOLERANCE)
        )
    return claims


def _plot_cdfs(percentiles_by_key: Mapping[str, Percentiles]) -> Figure:
    panel_quantities = {
        "Coupling loss": (COUPLING_LOSS,),
        "SIR or SINR": (SIR, SINR),
        "The two eigenvalues": (_FIRST_EIGENVALUE, _SECOND_EIGENVALUE),
    }
    figure, panels = create_figure(1, len(panel_quantities), size_in=(12, 4.2), sharey=True)
    for axes, (label, quantities) in zip(panels, panel_quantities.items(), strict=True):
        for (reference_key, measured_db), color in zip(percentiles_by_key.items(), PALETTE, strict=False):
            reference = REFERENCES[reference_key]
            for quantity in measured_db.keys() & quantities:
                axes.plot(measured_db[quantity][1:100], range(1, 100), color=color, label=reference.name)
                axes.plot(reference.values_db[quantity], _PERCENTILES, "o", color=color, mec="black", mew=0.6)
        axes.set_xlabel(f"{label} (dB)")
    add_cdf_legend(figure, panels[0])
    return figure


def fill_report(report: Report, percentiles_by_key: Mapping[str, Percentiles]) -> None:
    """Add the claims and the section on antenna arrays.

    :param report: The calibration report.
    :param percentiles_by_key: The result of `measure_percentiles` for each key of `REFERENCES`.
    """
    rows = []
    for reference_key, measured_db in percentiles_by_key.items():
        report.claims += check_claims(reference_key, measured_db)
        for quantity, values_db in REFERENCES[reference_key].values_db.items():
            reference_db = dict(zip(_PERCENTILES, values_db, strict=True))
            rows += list_percentile_rows(reference_key, quantity, measured_db[quantity], reference_db)
    report.add_section(
        "Antenna arrays",
        "The references with 2 x 2 ports are the means of 16 to 19 companies in configuration 2 of TR 38.901's full "
        "calibration (R1-165975, from the copy in NVIDIA's Sionna). The eigenvalues are those of H H^H over one PRB, "
        "without path loss. Indoor Hotspot and Dense Urban are the means of 18 companies in RP-180524, with channel "
        "model B. In Dense Urban a UE has the best of 12 beams, and the other cells have random ones. The tolerance "
        "is 2 dB at the median and 3 dB in the tails. No parameter is fitted to these references. The second "
        "eigenvalue is sensitive to the UE's tilt, which is the 90 degrees of TR 38.901 Table 7.8-2 here. It is "
        "therefore also compared with Sionna's run of that table, within 1 and 2 dB.",
    )
    report.add_figure("arrays", _plot_cdfs(percentiles_by_key), "Coupling loss, SINR and eigenvalues with arrays")
    report.add_csv("arrays", rows)
