"""The fading model against its theoretical statistics, and the CQIs that a channel yields."""

import numpy as np
import pytest
from scipy import special, stats

from sb3_nr import load_scenario, nr
from sb3_nr.cell.engine import SlotEngine
from sb3_nr.link.channel import LinkConfig, compute_channel_snrs, generate_channels
from sb3_nr.link.rng import hash_uniform
from sb3_nr.link.specs import Channel
from sb3_nr.mac.link_adaptation import (
    MIN_OFFSET_DB,
    build_link_tables,
    compute_initial_olla_offset_db,
    get_offset_index,
)


def sample_snrs(spec, frequencies_hz, ue_count, times_ms):
    """Return the linear SNRs of independent UEs, indexed by [UE, time, frequency]."""
    configs = [
        LinkConfig(spec, spec.rx_antennas, mcs_table=1, index_in_group=0, mean_snr=None, seed=seed)
        for seed in np.random.SeedSequence(0).spawn(ue_count)
    ]
    channels = generate_channels(configs, frequencies_hz, carrier_ghz=3.5, implementation_loss_db=0.0)
    frequency_mask = np.ones(len(frequencies_hz), np.uint8)
    snrs = np.zeros((ue_count, len(times_ms), len(frequencies_hz)), np.float32)
    for ue_index, time_index in np.ndindex(snrs.shape[:2]):
        time_ms = float(times_ms[time_index])
        compute_channel_snrs(channels, ue_index, time_ms, frequency_mask, snrs[ue_index, time_index])
    return snrs


def collect_reported_cqis(channel, slots, mcs_table=1):
    """Simulate one idle UE, and concatenate the distinct CQIs that the gNB has for it after each of `slots`."""
    ues = [{"channel": channel, "mcs_table": mcs_table, "traffic": {"rate_mbps": 0}}]
    document = {"bandwidth_mhz": 20, "numerology": 0, "cqi_period_slots": 1, "cqi_delay_slots": 1, "ues": ues}
    engine = SlotEngine(load_scenario(document), 0)
    cqis = []
    for slot in slots:
        engine.run_until(None, slot + 1)
        cqis += set(engine.gnb.cqi[0, 0].tolist())
    return cqis


def test_fading_is_rayleigh_with_expected_time_and_frequency_correlation():
    frequencies_hz = np.array([0, 250e3, 500e3, 2e6])
    spec = Channel(snr_db=0, doppler_hz=50, rx_antennas=1)
    powers = sample_snrs(spec, frequencies_hz, ue_count=150, times_ms=10**8 + np.arange(600))
    assert stats.kstest(powers[:, ::40, 0].ravel(), "expon").statistic < 0.03
    # Clarke's model.
    for lag_ms in (1, 3, 5, 8, 12):
        time_correlation = np.corrcoef(powers[:, lag_ms:].ravel(), powers[:, :-lag_ms].ravel())[0, 1]
        assert time_correlation == pytest.approx(special.j0(2 * np.pi * 50e-3 * lag_ms) ** 2, abs=0.05)
    # An exponential power delay profile, with the default delay spread of 300 ns.
    frequency_correlations = np.corrcoef(powers.reshape(-1, len(frequencies_hz)).T)[0]
    np.testing.assert_allclose(frequency_correlations, 1 / (1 + (2 * np.pi * 300e-9 * frequencies_hz) ** 2), atol=0.05)


@pytest.mark.parametrize("antenna_count", [2, 4])
def test_combined_snr_is_gamma_distributed_with_unchanged_mean(antenna_count):
    spec = Channel(snr_db=10, rx_antennas=antenna_count)
    snrs = sample_snrs(spec, np.zeros(1), ue_count=300, times_ms=777 * np.arange(20))
    assert stats.kstest(snrs.ravel(), stats.gamma(antenna_count, scale=10 / antenna_count).cdf).statistic < 0.03


def test_hash_uniform_is_uniform_and_uncorrelated_across_streams_and_steps():
    samples = np.array([[hash_uniform(7, stream_index, step) for step in range(300)] for stream_index in range(30)])
    assert stats.kstest(samples.ravel(), "uniform").pvalue > 0.01
    for shifted, unshifted in ((samples[1:], samples[:-1]), (samples[:, 1:], samples[:, :-1])):
        assert abs(np.corrcoef(shifted.ravel(), unshifted.ravel())[0, 1]) < 0.03


@pytest.mark.parametrize("mcs_table", [1, 2, 3])
def test_zero_olla_offset_gives_standard_cqi_to_mcs_mapping(mcs_table):
    tables = build_link_tables(((mcs_table, 1),), (156,), 0.0)
    selected_mcs = tables.mcs[0, tables.efficiency[0, get_offset_index(0.0), 1:]]
    assert selected_mcs.tolist() == [nr.map_cqi_to_mcs(cqi, mcs_table) for cqi in range(1, 16)]
    assert compute_initial_olla_offset_db(mcs_table, 1e-5 if mcs_table == 3 else 0.1) == 0
    # With an efficiency of 0, a UE would never be scheduled again.
    assert tables.efficiency[0, get_offset_index(MIN_OFFSET_DB), 1] > 0


@pytest.mark.parametrize("mcs_table", [1, 2, 3])
def test_constant_cqi_is_reported_unchanged(mcs_table):
    for cqi in range(16):
        assert collect_reported_cqis({"cqi": cqi}, [0], mcs_table) == [cqi]


def test_trace_sample_holds_until_next_sample(tmp_path):
    (tmp_path / "cqi.csv").write_text("time,cqi\n0,15\n1,3\n1,7.6\n2,0.1\n3,-\n4,9\n")
    cqis = collect_reported_cqis({"trace": tmp_path / "cqi.csv"}, range(0, 6001, 500))
    assert cqis == [15, 15, 15, 7, 7, 0, 0, 0, 0, 9, 9, 15, 15]

    (tmp_path / "snr.csv").write_text("time,SINR\n0,-3\n1,12.5\n2,30\n")
    expected = [collect_reported_cqis({"snr_db": snr_db, "fading": "none"}, [0])[0] for snr_db in (-3, 12.5, 30)]
    assert expected == sorted(set(expected))
    assert collect_reported_cqis({"trace": tmp_path / "snr.csv"}, [500, 1500, 2500]) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"snr_db": 3, "cqi": 4}, "exactly one"),
        ({"cqi": 4, "doppler_hz": 50}, "fading: rayleigh"),
        ({"snr_db": 3, "start_s": 5}, "only to a trace"),
    ],
)
def test_inconsistent_channel_keys_are_rejected(keys, message):
    with pytest.raises(ValueError, match=message):
        Channel(**keys)
