"""The matrix channel, its codebook and its receiver, against the standards and closed forms."""

import numpy as np
import pytest
from scipy.special import j0

from sb3_nr.link.layouts.geometry import drop_ues, mount_panel
from sb3_nr.link.layouts.spec import Layout
from sb3_nr.link.mimo.builder import UeRadios, build_array_channels
from sb3_nr.link.mimo.codebook import compute_precoders
from sb3_nr.link.mimo.paths import DIRECT_PATH
from sb3_nr.link.mimo.precoder_search import search_precoders
from sb3_nr.link.mimo.receiver import compute_layer_sinrs, measure_interference
from sb3_nr.link.mimo.spec import GnbArray
from sb3_nr.link.mimo.state import Transmission
from sb3_nr.nr.tdd import DL, UL

MACRO_ARRAY = GnbArray(rows=8, columns=8, port_rows=2)
FREQUENCIES_HZ = np.linspace(0, 100e6, 18)
ALL_RBGS = np.ones(len(FREQUENCIES_HZ), np.uint8)
TIME_S = 1.234
ONE_SITE = Layout(model="uma", site_positions_m=((0, 0),), carrier_ghz=4)


def drop_array_ues(layout, array, ue_count, position_m=(np.nan,) * 3):
    return drop_ues(layout, np.tile(position_m, (ue_count, 1)), 100, np.random.SeedSequence(0), array=array)


def build_channels(array, ue_count=4, antenna_count=4, snr=3.0, has_fading=True, position_m=(np.nan,) * 3):
    """Return the channels of one site's three cells, with the same mean SNR on every link."""
    geometry = drop_array_ues(ONE_SITE, array, ue_count, position_m)
    radios = UeRadios(np.full(ue_count, antenna_count), np.full(ue_count, 50.0), np.full(ue_count, has_fading))
    mean_snrs = np.full((2, ue_count, 3), snr)
    return build_array_channels(mount_panel(ONE_SITE, array), geometry, radios, mean_snrs, FREQUENCIES_HZ)


def compute_matrices(channels, ue_index, cell_index, direction=DL):
    """Evaluate the formula in `sb3_nr.link.mimo.state`. The result is indexed by [RBG, receiver, transmitter]."""
    pair = channels.pair_indices[ue_index, cell_index]
    responses, steps = (
        vectors[pair]["real"] + 1j * vectors[pair]["imag"] for vectors in (channels.responses, channels.steering_steps)
    )
    port_indices = np.divmod(np.arange(len(channels.work.steering)), channels.codebook.second_port_count)
    steering = np.prod(steps[:, None] ** np.array(port_indices)[..., None], axis=0)
    cycles = channels.dopplers_hz[pair] * TIME_S - np.outer(FREQUENCIES_HZ, channels.delays_s[pair])
    matrices = np.einsum("snk,pk,fk->fnsp", responses, steering, np.exp(2j * np.pi * cycles))
    matrices = matrices.reshape(*matrices.shape[:2], -1) * np.sqrt(channels.mean_snrs[direction, ue_index, cell_index])
    return matrices if direction == DL else matrices.mT


def get_precoder(array, antenna_count, direction, rank, beam_index):
    if direction == DL:
        return compute_precoders(array, rank)[beam_index]
    return np.eye(antenna_count)[:, beam_index : beam_index + rank] / np.sqrt(rank)


def compute_mmse_sinrs(signals, covariances):
    """Return 1 / E[k, k] - 1 with E = (I + H^H R^-1 H)^-1, indexed by [..., layer]."""
    errors = np.linalg.inv(np.eye(signals.shape[-1]) + signals.conj().mT @ np.linalg.inv(covariances) @ signals)
    return 1 / errors.diagonal(axis1=-2, axis2=-1).real - 1


def compute_sinrs(channels, ue_index, direction, rank, beam_index, transmissions):
    count = measure_interference(channels, ue_index, direction, TIME_S, ALL_RBGS, transmissions)
    compute_layer_sinrs(channels, ue_index, direction, TIME_S, ALL_RBGS, rank, beam_index, 1.0, count)
    return channels.sinrs[rank - 1, :rank].T.copy()


def search_without_interference(channels, ue_index, direction, max_rank):
    idle = Transmission.zeros((3, len(ALL_RBGS)))
    search_precoders(channels, ue_index, direction, TIME_S, ALL_RBGS, idle, 1, max_rank)
    return [channels.sinrs[rank - 1, :rank].T.copy() for rank in range(1, max_rank + 1)]


@pytest.mark.parametrize(
    ("n1", "n2", "sizes"),
    [
        (2, 1, [32, 32, 16, 16]),
        (4, 1, [64, 128, 96, 96]),
        (2, 2, [256, 512, 384, 384]),
        (3, 2, [384, 768, 768, 768]),
        (8, 2, [1024, 2048, 1024, 1024]),
    ],
)
def test_codebook_has_the_sizes_of_ts_38_214_and_orthonormal_layers(n1, n2, sizes):
    for rank, size in enumerate(sizes, 1):
        precoders = compute_precoders(GnbArray(rows=n2, columns=n1), rank)
        assert len(precoders) == size
        assert np.allclose(precoders.conj().mT @ precoders, np.eye(rank) / rank, atol=1e-6)


def test_codebook_has_the_matrices_of_ts_38_214():
    two_ports = GnbArray(rows=1, columns=1)  # Table 5.2.2.2.1-1
    assert np.allclose(compute_precoders(two_ports, 1)[..., 0] * np.sqrt(2), [[1, 1], [1, 1j], [1, -1], [1, -1j]])
    assert np.allclose(compute_precoders(two_ports, 2) * 2, [[[1, 1], [1, -1]], [[1, 1], [1j, -1j]]])

    # Table 5.2.2.2.1-8 with l = 3, m = 5, p = 1 and n = 1
    half_beam = np.kron(np.exp(4j * np.pi * 3 * np.arange(4) / 32), np.exp(2j * np.pi * 5 * np.arange(2) / 8))
    theta = np.exp(1j * np.pi / 4)
    signs = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]])
    expected = np.kron(signs * np.array([[1], [theta], [1j], [1j * theta]]), half_beam[:, None]) / np.sqrt(4 * 32)
    assert np.abs(compute_precoders(MACRO_ARRAY, 4) - expected).max(axis=(1, 2)).min() < 1e-6


@pytest.mark.parametrize("direction", [DL, UL])
@pytest.mark.parametrize("array", [MACRO_ARRAY, GnbArray(rows=3, columns=2, polarizations=1)])
def test_sinrs_match_the_mmse_irc_formula_and_stay_below_capacity(array, direction):
    channels = build_channels(array)
    rng = np.random.default_rng(0)
    serving_cell = channels.ues["serving_cell"][0]
    shape = (3, len(ALL_RBGS))
    transmissions = Transmission.zeros(
        shape,
        ue_index=rng.integers(1, 4, shape),
        layers=rng.integers(1, 4, shape),
        beam_index=rng.integers(50 if direction == DL else 2, size=shape),
        power=rng.choice([0, 0.5, 1], shape),
    )
    matrices = compute_matrices(channels, 0, serving_cell, direction)
    covariances = np.tile(np.eye(matrices.shape[1], dtype=complex), (len(ALL_RBGS), 1, 1))
    for (cell_index, rbg_index), (ue_index, rank, beam_index, power) in np.ndenumerate(transmissions):
        if cell_index != serving_cell:
            pair = (0, cell_index) if direction == DL else (ue_index, serving_cell)
            precoder = get_precoder(array, 4, direction, rank, beam_index)
            signal = compute_matrices(channels, *pair, direction)[rbg_index] @ precoder
            covariances[rbg_index] += power * signal @ signal.conj().T

    eigenvalues = np.linalg.eigvals(np.linalg.inv(covariances) @ matrices @ matrices.conj().mT).real
    for rank in range(1, 5):
        beam_index = 7 if direction == DL else 4 - rank
        sinrs = compute_sinrs(channels, 0, direction, rank, beam_index, transmissions)
        signals = matrices @ get_precoder(array, 4, direction, rank, beam_index)
        assert sinrs == pytest.approx(compute_mmse_sinrs(signals, covariances), rel=0.01, abs=1e-4)
        assert np.all(np.log2(1 + sinrs).sum(axis=1) < compute_water_filling_capacities(eigenvalues))


def compute_water_filling_capacities(eigenvalues):
    """Return the Shannon capacity in bits of each row of eigenmodes, for a total power of 1."""
    gains = np.sort(np.maximum(eigenvalues, 1e-9))[:, ::-1]
    levels = (1 + np.cumsum(1 / gains, axis=1)) / np.arange(1, gains.shape[1] + 1)
    return np.log2(np.maximum(levels.min(axis=1, keepdims=True) * gains, 1)).sum(axis=1)


@pytest.mark.parametrize("direction", [DL, UL])
def test_receiver_rejects_a_single_interferer(direction):
    channels = build_channels(GnbArray(rows=1, columns=2), snr=10.0)
    serving_cell = channels.ues["serving_cell"][0]
    other_cell = (serving_cell + 1) % 3
    pair = (0, other_cell) if direction == DL else (1, serving_cell)
    channels.mean_snrs[direction, *pair] = 1000
    transmissions = Transmission.zeros((3, len(ALL_RBGS)), ue_index=1, layers=1)
    transmissions["power"][other_cell] = 1

    precoder = get_precoder(GnbArray(rows=1, columns=2), 4, direction, 1, 0)[:, 0]
    signal = compute_matrices(channels, 0, serving_cell, direction) @ precoder
    interferer = compute_matrices(channels, *pair, direction) @ precoder
    snrs = np.vecdot(signal, signal).real
    inrs = np.vecdot(interferer, interferer).real
    correlations = abs(np.vecdot(interferer, signal)) ** 2 / (snrs * inrs)
    sinrs = compute_sinrs(channels, 0, direction, 1, 0, transmissions)[:, 0]
    assert sinrs == pytest.approx(snrs * (1 - correlations * inrs / (1 + inrs)), rel=0.02)
    combiner_sinrs = snrs / (1 + correlations * inrs)  # of maximum-ratio combining
    assert np.median(sinrs / combiner_sinrs) > 30


@pytest.mark.parametrize(("rows", "columns", "polarizations"), [(1, 1, 1), (1, 8, 1), (2, 8, 2), (4, 2, 2), (4, 8, 2)])
def test_line_of_sight_has_the_array_gain(rows, columns, polarizations):
    array = GnbArray(rows=rows, columns=columns, polarizations=polarizations, port_rows=rows)
    # The UE is at the height of the site, 30 degrees off a boresight, where the grid has a beam.
    position_m = (50, 50 * np.sqrt(3), 25)
    channels = build_channels(array, ue_count=1, snr=0.1, has_fading=False, position_m=position_m)
    total_gain = 4 * array.port_count  # each polarization is an eigenmode with an equal part of it
    sinrs = search_without_interference(channels, 0, DL, polarizations)
    assert sinrs[0] == pytest.approx(0.1 * total_gain / polarizations, rel=1e-3)
    if polarizations == 2:
        assert sinrs[1] == pytest.approx(0.1 * total_gain / 4, rel=1e-3)
        assert search_without_interference(channels, 0, UL, 1)[0] == pytest.approx(0.1 * array.port_count, rel=1e-3)


def test_search_is_close_to_an_exhaustive_one():
    channels = build_channels(MACRO_ARRAY, ue_count=4, snr=1.0)
    found_bits = np.zeros(4)
    max_bits = np.zeros(4)
    for ue_index, serving_cell in enumerate(channels.ues["serving_cell"]):
        matrices = compute_matrices(channels, ue_index, serving_cell)
        for rank_index, sinrs in enumerate(search_without_interference(channels, ue_index, DL, 4)):
            all_sinrs = compute_mmse_sinrs(
                matrices @ compute_precoders(MACRO_ARRAY, rank_index + 1)[:, None], np.eye(4)
            )
            assert sinrs == pytest.approx(all_sinrs[channels.best_beam_indices[rank_index]], rel=0.01)
            found_bits[rank_index] += np.log2(1 + sinrs).sum()
            max_bits[rank_index] += np.log2(1 + all_sinrs).sum(axis=(1, 2)).max()
    assert np.all(found_bits > 0.95 * max_bits)


@pytest.mark.parametrize(
    ("settings", "los_ns", "nlos_ns"),
    [
        ({"model": "uma", "indoor_share": 0, "site_distance_m": 200}, 93, 364),
        ({"model": "umi", "indoor_share": 0, "site_distance_m": 100}, 49, 101),
        ({"model": "uma", "indoor_share": 1}, None, 240),
        ({"model": "inh"}, 20, 39),
        ({"model": "inf-sh"}, 59, 61),  # a hall of 300 x 150 x 10 m
    ],
)
def test_median_delay_spread_is_that_of_tr_38_901(settings, los_ns, nlos_ns):
    layout = Layout(carrier_ghz=4, **({"sites": 7} if "um" in settings["model"] else {}), **settings)
    paths = drop_array_ues(layout, GnbArray(rows=1, columns=1), ue_count=300).paths
    powers = paths["power"]
    delays_ns = 1e9 * paths["delay_s"]
    assert powers.sum(axis=-1) == pytest.approx(1, rel=1e-5)
    spreads_ns = np.sqrt(np.vecdot(powers, delays_ns**2) - np.vecdot(powers, delays_ns) ** 2)
    is_los = powers[..., DIRECT_PATH] > 0
    assert np.median(spreads_ns[~is_los]) == pytest.approx(nlos_ns, rel=0.2)
    if los_ns:
        assert np.median(spreads_ns[is_los]) == pytest.approx(los_ns, rel=0.2)
    else:
        assert not is_los.any()


def test_mean_time_correlation_of_indoor_ues_is_clarkes():
    paths = drop_array_ues(
        Layout(model="uma", sites=7, indoor_share=1), GnbArray(rows=1, columns=1), ue_count=300
    ).paths
    for cycles in (0.2, 0.38, 0.6):
        correlation = np.sum(paths["power"] * np.cos(2 * np.pi * cycles * paths["motion_cosine"]), axis=-1).mean()
        assert correlation == pytest.approx(j0(2 * np.pi * cycles), abs=0.1)  # Clarke has no zenith spread
