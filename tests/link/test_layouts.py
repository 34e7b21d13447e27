"""Layouts against the formulas of TR 38.901. The calibration tests compare them with 3GPP's calibration results."""

import math
from math import log10

import numpy as np
import pytest
from pydantic import ValidationError

from sb3_nr import InputError
from sb3_nr._utils.plotting import create_figure
from sb3_nr.link.layouts import placement, propagation
from sb3_nr.link.layouts.drop import GroupDrop, drop_ue_groups
from sb3_nr.link.layouts.geometry import compute_link_budget, drop_ues
from sb3_nr.link.layouts.plot import plot_map
from sb3_nr.link.layouts.spec import Layout

MODELS = ["uma", "umi", "inh", "inf-sh", "inf-dh"]


def drop_random_ues(layout, ue_count=50, bandwidth_mhz=20, seed=0):
    return drop_ues(layout, np.full((ue_count, 3), np.nan), bandwidth_mhz, np.random.SeedSequence(seed))


def drop_ues_at(layout, positions_m, bandwidth_mhz=20):
    return drop_ues(layout, np.array(positions_m, float), bandwidth_mhz, np.random.SeedSequence(0))


@pytest.mark.parametrize(
    ("model", "distance_2d_m", "ue_height_m", "is_los", "formula"),
    [
        ("uma", 100, 1.5, True, lambda d: 28 + 22 * log10(d) + 20 * log10(2)),
        ("uma", 900, 1.5, True, lambda d: 28 + 40 * log10(d) + 20 * log10(2) - 9 * log10(320**2 + 23.5**2)),
        ("uma", 300, 10.5, False, lambda d: 13.54 + 39.08 * log10(d) + 20 * log10(2) - 0.6 * 9),
        ("umi", 400, 1.5, True, lambda d: 32.4 + 40 * log10(d) + 20 * log10(2) - 9.5 * log10(120**2 + 8.5**2)),
        ("umi", 100, 4.5, False, lambda d: 22.4 + 35.3 * log10(d) + 21.3 * log10(2) - 0.3 * 3),
        ("inh", 40, 1, False, lambda d: 17.3 + 38.3 * log10(d) + 24.9 * log10(2)),
        ("inh", 1, 1, False, lambda d: 32.4 + 17.3 * log10(d) + 20 * log10(2)),  # at least the LOS loss
        ("inf-sh", 40, 1.5, True, lambda d: 31.84 + 21.5 * log10(d) + 19 * log10(2)),
        ("inf-sh", 40, 1.5, False, lambda d: 32.4 + 23 * log10(d) + 20 * log10(2)),
        ("inf-dh", 40, 1.5, False, lambda d: 33.63 + 21.9 * log10(d) + 20 * log10(2)),
    ],
)
def test_path_loss_matches_formula(model, distance_2d_m, ue_height_m, is_los, formula):
    layout = Layout(model=model, carrier_ghz=2)
    loss_db = propagation.compute_path_loss_db(
        layout,
        distance_2d_m=np.array([[distance_2d_m]], float),
        ue_height_m=np.array([[ue_height_m]]),
        is_los=np.array([[is_los]]),
        rng=np.random.default_rng(0),
    )
    distance_3d_m = math.hypot(distance_2d_m, layout.deployment.site_height_m - ue_height_m)
    assert loss_db.item() == pytest.approx(formula(distance_3d_m))


@pytest.mark.parametrize(
    ("model", "distance_2d_m", "ue_height_m", "expected"),
    [
        ("uma", 18, 22.5, 1),
        ("uma", 100, 1.5, 0.18 + 0.82 * math.exp(-100 / 63)),
        ("uma", 100, 23, (0.18 + 0.82 * math.exp(-100 / 63)) * (1 + 1.25 * math.exp(-100 / 150))),
        ("umi", 36, 1.5, 0.5 + 0.5 / math.e),
        ("inh", 30, 1, math.exp(-25 / 70.8)),
        ("inh", 100, 1, 0.54 * math.exp(-51 / 211.7)),
        ("inf-sh", -10 / math.log(0.8) * 6.5 / 0.5, 1.5, 1 / math.e),
        ("inf-dh", -2 / math.log(0.4) * 6.5 / 4.5, 1.5, 1 / math.e),
        ("inf-dh", 50, 8, 1),  # above the clutter
    ],
)
def test_los_probability_matches_formula(model, distance_2d_m, ue_height_m, expected):
    layout = Layout(model=model)
    probability = propagation.compute_los_probability(layout, np.array(distance_2d_m), np.array(ue_height_m))
    assert probability == pytest.approx(expected)


def test_shadowing_has_expected_std_and_exponential_spatial_correlation():
    ue_points = np.array([0, 25, 50j, 500])
    all_false = np.zeros((len(ue_points), 4000), bool)  # each of 4000 sites gives an independent field
    scores, std_db = propagation.sample_shadowing(
        Layout(model="uma"), ue_points, is_los=all_false, is_indoor=all_false, rng=np.random.default_rng(0)
    )
    shadowing_db = std_db * scores
    assert shadowing_db.std(axis=1) == pytest.approx(6, rel=0.04)
    assert np.corrcoef(shadowing_db)[0] == pytest.approx(np.exp(-np.abs(ue_points) / 50), abs=0.04)


def test_sector_gain_matches_sum_over_elements():
    depression_deg = np.linspace(-80, 80, 33)
    phases_rad = np.pi * np.outer(np.sin(np.radians(depression_deg)) - np.sin(np.radians(12)), np.arange(10))
    array_gain_db = 10 * np.log10(np.abs(np.exp(1j * phases_rad).sum(axis=1)) ** 2 / 10)
    azimuth_deg = np.array(360 - 32.5)  # half the beamwidth, where the gain is 3 dB lower
    gain_db = propagation.compute_sector_gain_db(azimuth_deg, depression_deg, downtilt_deg=12)
    assert gain_db == pytest.approx(8 - 3 - 12 * (depression_deg / 65) ** 2 + array_gain_db)


@pytest.mark.parametrize("site_count", [3, 7, 19])
def test_wrap_around_gives_every_site_the_same_neighbour_distances(site_count):
    layout = Layout(model="uma", sites=site_count)
    offsets = placement.compute_site_offsets(layout, placement.compute_site_points(layout))
    distances_m = np.sort(np.abs(offsets), axis=1)
    ring_radii_m = 500 * np.repeat([0, 1, math.sqrt(3), 2], [1, 6, 6, 6])
    assert distances_m == pytest.approx(np.tile(ring_radii_m[:site_count], (site_count, 1)), abs=1e-6)


@pytest.mark.parametrize(("model", "size_m"), [("inh", (120, 50)), ("inf-sh", (300, 150)), ("inf-dh", (120, 60))])
def test_ue_positions_cover_the_hall(model, size_m):
    positions_m = drop_random_ues(Layout(model=model), ue_count=1000).ue_positions_m[:, :2]
    assert positions_m.min(axis=0) / size_m == pytest.approx(0.005, abs=0.005)
    assert positions_m.max(axis=0) / size_m == pytest.approx(0.995, abs=0.005)


@pytest.mark.parametrize(
    ("keys", "expected_points"),
    [
        ({"sites": 1}, [50 + 10j]),
        ({"sites": 2}, [25 + 10j, 75 + 10j]),
        ({"sites": 2, "site_distance_m": 20}, [40 + 10j, 60 + 10j]),
        ({"sites": 2, "hall_m": [20, 100]}, [10 + 25j, 10 + 75j]),
        ({"site_positions_m": [[0, 5]]}, [5j]),
    ],
)
def test_hall_m_fixes_the_hall_and_centers_the_sites(keys, expected_points):
    layout = Layout(**{"model": "inf-dh", "hall_m": [100, 20]} | keys)
    np.testing.assert_allclose(placement.compute_site_points(layout), expected_points)
    positions_m = drop_random_ues(layout, ue_count=2000).ue_positions_m[:, :2] / layout.hall_m
    assert 0 <= positions_m.min(axis=0).max() < 0.01
    assert 0.99 < positions_m.max(axis=0).min() <= positions_m.max() <= 1


@pytest.mark.parametrize(("model", "size_m"), [("inh", (120, 50)), ("inf-sh", (300, 150)), ("inf-dh", (120, 60))])
def test_hall_m_of_the_calibration_gives_its_sites(model, size_m):
    site_points = placement.compute_site_points(Layout(model=model, hall_m=size_m))
    np.testing.assert_allclose(site_points, placement.compute_site_points(Layout(model=model)))


def drop_groups(layout, count_per_cell, other_count):
    groups = [GroupDrop(count_per_cell * layout.cell_count, count_per_cell), GroupDrop(other_count, None, [[3, 4]])]
    return drop_ue_groups(layout, groups, 20, np.random.SeedSequence(0))


@pytest.mark.parametrize("keys", [{"model": "uma", "sites": 7}, {"model": "inh"}])
def test_count_per_cell_is_exact_and_keeps_the_other_ues(keys):
    layout = Layout(**keys)
    small, large = drop_groups(layout, 2, 5), drop_groups(layout, 5, 5)
    assert np.bincount(large.coupling_loss_db[:-5].argmin(axis=1)).tolist() == [5] * layout.cell_count
    kept_indices = np.r_[: 2 * layout.cell_count, -5:0]
    np.testing.assert_allclose(large.coupling_loss_db[kept_indices], small.coupling_loss_db)
    assert large.ue_positions_m[-5, :2].tolist() == [3, 4]


def test_count_per_cell_rejects_a_cell_that_serves_no_area():
    layout = Layout(model="inh", site_positions_m=[[0, 0]], hall_m=[100, 20])  # two sectors face the walls
    with pytest.raises(InputError, match="count_per_cell: cell 1"):
        drop_groups(layout, 1, 1)


def test_ue_positions_are_uniform_over_hexagon_beyond_min_distance():
    x_m, y_m, height_m = drop_random_ues(Layout(model="uma", sites=1), ue_count=4000).ue_positions_m.T
    distance_m = np.hypot(x_m, y_m)
    assert 35 <= distance_m.min() < distance_m.max() <= 500 / math.sqrt(3)
    area_m2 = math.sqrt(3) / 2 * 500**2 - math.pi * 35**2
    assert (distance_m < 250).mean() == pytest.approx(math.pi * (250**2 - 35**2) / area_m2, abs=0.015)
    assert set(height_m) == {1.5 + 3 * floor_index for floor_index in range(8)}


@pytest.mark.parametrize("model", MODELS)
def test_appending_ues_does_not_change_earlier_ues(model):
    layout = Layout(model=model)
    original_db = drop_random_ues(layout, ue_count=5, seed=0).coupling_loss_db
    extended_db = drop_random_ues(layout, ue_count=40, seed=0).coupling_loss_db
    other_seed_db = drop_random_ues(layout, ue_count=5, seed=1).coupling_loss_db
    assert original_db == pytest.approx(extended_db[:5])
    assert (original_db != other_seed_db).all()


@pytest.mark.parametrize("model", MODELS)
def test_explicit_positions_are_kept_and_give_finite_losses(model):
    layout = Layout.model_validate({"model": model, "site_positions_m": [[0, 0], [70.5, 0]], "site_height_m": 8})
    geometry = drop_ues_at(layout, [[0, 0, 8], [0, 0, 0], [9000, 5, 100], [3, 4, np.nan]])
    assert geometry.ue_positions_m[:, :2].tolist() == [[0, 0], [0, 0], [9000, 5], [3, 4]]
    assert np.isfinite(geometry.coupling_loss_db).all()
    assert geometry.cell_positions_m[-1].tolist() == [70.5, 0]


def test_link_budget_matches_manual_calculation():
    keys = {"site_positions_m": [[0, 0], [110, 0]], "shadowing": False, "uplink_p0_dbm": -50, "uplink_alpha": 1}
    layout = Layout.model_validate({"model": "inf-sh", "carrier_ghz": 1} | keys)
    geometry = drop_ues_at(layout, [[10, 0, 8], [210, 0, 8]], bandwidth_mhz=100)  # above the clutter, so in LOS
    loss_at_10_m_db = 31.84 + 21.5
    loss_at_100_m_db = 31.84 + 2 * 21.5
    assert geometry.serving_cell.tolist() == [0, 1]
    assert geometry.geometry_sinr_db[0] == pytest.approx(21.5, abs=0.01)

    budget = compute_link_budget(layout, geometry, bandwidth_mhz=100, numerology=1, prb_count=273)
    dl_snr_db = 10 * np.log10(budget.dl_snr)
    ul_snr_db = 10 * np.log10(budget.ul_snr)
    power_headroom_db = 10 * np.log10(budget.full_power_prbs)
    noise_dbm = -174 + 10 * log10(360e3)
    losses_db = np.array([loss_at_10_m_db, loss_at_100_m_db])
    assert dl_snr_db[0] == pytest.approx(30 - 10 * log10(273) - losses_db - noise_dbm - 9)
    assert ul_snr_db[0, 0] == pytest.approx(-50 + 10 * log10(2) - noise_dbm - 5)
    assert ul_snr_db[1, 1] == pytest.approx(23 - loss_at_100_m_db - noise_dbm - 5)
    assert power_headroom_db == pytest.approx([23 + 50 - 10 * log10(2) - loss_at_10_m_db, 0])


@pytest.mark.parametrize(("keys", "expected_loss_db"), [({}, 0), ({"power_dbm": 40}, 10)])
def test_sinr_is_independent_of_bandwidth_unless_power_is_fixed(keys, expected_loss_db):
    layout = Layout(model="uma", sites=1, sectors=1, **keys)
    narrow_sinr_db = drop_random_ues(layout, ue_count=5, bandwidth_mhz=10).geometry_sinr_db
    wide_sinr_db = drop_random_ues(layout, ue_count=5, bandwidth_mhz=100).geometry_sinr_db
    assert narrow_sinr_db - wide_sinr_db == pytest.approx([expected_loss_db] * 5, abs=1e-9)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "uma", "sites": 5}, "1, 3, 7 or 19"),
        ({"model": "uma", "sites": 7, "site_positions_m": [[0, 0]]}, "lists 1"),
        ({"model": "uma", "site_positions_m": [[0, "1"]]}, "number"),
        ({"model": "inh", "sites": 30}, "at most 64 cells"),
        ({"model": "inh", "indoor_share": 0.5}, "only to uma and umi"),
        ({"model": "inf-sh", "downtilt_deg": 5}, "sectors: 3"),
    ],
)
def test_invalid_layout_keys_are_rejected(keys, message):
    with pytest.raises(ValidationError, match=message):
        Layout.model_validate(keys)


@pytest.mark.parametrize("model", ["uma", "inf-sh"])
def test_map_marks_ues_that_miss_their_sla(model):
    geometry = drop_random_ues(Layout(model=model), ue_count=50)
    is_sla_missed = np.arange(50) % 7 == 0
    figure, axes = create_figure()
    plot_map(
        axes,
        geometry.cell_positions_m,
        geometry.cell_azimuths_deg,
        geometry.ue_positions_m,
        geometry.serving_cell,
        is_sla_missed,
    )
    figure.canvas.draw()
    assert axes.collections[-1].get_offsets().tolist() == geometry.ue_positions_m[is_sla_missed, :2].tolist()
