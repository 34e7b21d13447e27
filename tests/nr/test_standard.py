"""The tables and formulas of the NR standard against reference values."""

import csv
from pathlib import Path

import numpy as np
import pytest

from sb3_nr import InputError, nr


def test_tbs_matches_reference_vectors():
    with Path(__file__).with_name("tbs_vectors.csv").open() as file:
        vectors = [{name: int(value) for name, value in row.items()} for row in csv.DictReader(file)]
    assert len(vectors) == 577
    sizes_bits = [
        nr.compute_tbs(vector["mcs"], vector["n_prb"], vector["mcs_table"], vector["layers"], vector["re_per_prb"])
        for vector in vectors
    ]
    assert sizes_bits == [vector["tbs"] for vector in vectors]


@pytest.mark.parametrize("mcs_table", [1, 2, 3])
def test_tbs_is_monotonic_in_prb_count(mcs_table):
    # The schedulers' search for a PRB count relies on this.
    for layers in range(1, 5):
        for re_per_prb in range(1, 157):
            table = nr.get_tbs_table.__wrapped__(mcs_table, layers, re_per_prb)  # bypasses the cache
            assert (np.diff(table) >= 0).all()
            assert (table[:, 0] == 0).all()


@pytest.mark.parametrize(
    ("mcs_table", "expected"),
    [
        (1, [None, 0, 0, 2, 4, 6, 8, 11, 13, 15, 18, 20, 22, 24, 26, 28]),
        (2, [None, 0, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27]),
        (3, [None, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28]),
    ],
)
def test_cqi_maps_to_expected_mcs(mcs_table, expected):
    assert [nr.map_cqi_to_mcs(cqi, mcs_table) for cqi in range(16)] == expected


def test_carriers_fit_their_bandwidth_with_a_guard_band():
    for bandwidth_mhz, frequency_range in nr.CARRIERS:
        for numerology in nr.get_carrier_numerologies(bandwidth_mhz, frequency_range):
            prb_count = nr.get_carrier_prb_count(bandwidth_mhz, numerology, frequency_range)
            occupied_mhz = prb_count * 0.18 * 2**numerology
            assert 0.79 < occupied_mhz / bandwidth_mhz < 0.99
    assert nr.get_carrier_prb_count(100, 1) == 273
    assert nr.get_carrier_prb_count(400, 3) == 264


def test_rbgs_have_the_nominal_size_except_the_last():
    assert nr.compute_rbg_sizes(51) == (4,) * 12 + (3,)
    assert nr.compute_rbg_sizes(36, configuration=2) == (4,) * 9
    assert nr.compute_rbg_sizes(273) == (16,) * 17 + (1,)


def test_peak_rate_matches_reference_values():
    assert nr.compute_peak_rate_mbps(106, numerology=0, modulation_order=6) == pytest.approx(85.07, abs=0.005)
    assert nr.compute_peak_rate_mbps(273, numerology=1, modulation_order=8, layers=4) == pytest.approx(2337.0, abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "parameter_name"),
    [
        ({"mcs": 29}, "mcs"),
        ({"mcs": -1}, "mcs"),
        ({"mcs": 28, "mcs_table": 2}, "mcs"),
        ({"prb_count": 276}, "prb_count"),
        ({"prb_count": -1}, "prb_count"),
        ({"mcs_table": 4}, "mcs_table"),
        ({"layers": 5}, "layers"),
        ({"re_per_prb": 0}, "re_per_prb"),
    ],
)
def test_tbs_rejects_out_of_range_arguments(arguments, parameter_name):
    with pytest.raises(InputError, match=f"^{parameter_name}:"):
        nr.compute_tbs(**{"mcs": 0, "prb_count": 1} | arguments)
