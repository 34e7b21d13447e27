"""The traffic sources against their theoretical distributions."""

import numpy as np
import pytest
from scipy import stats

from sb3_nr import InputError, simulate
from sb3_nr.link.specs import Traffic
from sb3_nr.link.traffic import TrafficGenerator


def create_generator(traffic, index_in_group=0):
    return TrafficGenerator([(traffic, index_in_group, np.random.SeedSequence(0))])


def generate_packets(traffic, duration_ms, chunk_ms=250):
    """Return the arrival times and the bits of one flow's packets, generated chunk by chunk."""
    generator = create_generator(traffic)
    chunks = [generator.generate_until(stop_ms) for stop_ms in range(chunk_ms, duration_ms + 1, chunk_ms)]
    return np.concatenate([chunk.times_ms for chunk in chunks]), np.concatenate([chunk.bits for chunk in chunks])


def test_poisson_interarrival_times_are_exponential():
    times_ms, _ = generate_packets(Traffic(rate_mbps=2, packet_bytes=500), 20_000)
    assert stats.kstest(np.diff(times_ms), stats.expon(scale=2).cdf).pvalue > 0.01


def test_periodic_interarrival_times_are_constant_across_chunks():
    times_ms, _ = generate_packets(Traffic(rate_mbps=0.7, packet_bytes=500, pattern="periodic"), 5000)
    np.testing.assert_allclose(np.diff(times_ms), 4000 / 700)


def test_bursty_traffic_has_mean_and_variance_of_interrupted_poisson_process():
    traffic = Traffic(rate_mbps=8, packet_bytes=1000, pattern="bursty", on_ms=5, off_ms=15)
    times_ms, _ = generate_packets(traffic, 200_000, chunk_ms=50)
    packet_counts = np.bincount((times_ms // 200).astype(int))
    assert packet_counts.mean() == pytest.approx(200, rel=0.03)
    peak_packets_per_ms = 4
    switch_off_rate = 1 / traffic.on_ms
    switch_on_rate = 1 / traffic.off_ms
    # The index of dispersion over long intervals.
    expected = 1 + 2 * peak_packets_per_ms * switch_off_rate / (switch_off_rate + switch_on_rate) ** 2
    assert packet_counts.var() / packet_counts.mean() == pytest.approx(expected, rel=0.15)


def test_capture_replay_loops_and_applies_offset_and_speed(tmp_path):
    path = tmp_path / "capture.csv"
    path.write_text("Time,Length\n10.0,100\n10.1,200\n10.2,300\n")
    times_ms, _ = generate_packets(Traffic(trace=path), 750)
    np.testing.assert_allclose(times_ms, np.arange(0, 750, 100), atol=1e-6)
    double_speed = Traffic(trace=path, start_s=0.02, stagger_s=0.03).scale_load(2)
    arrivals = create_generator(double_speed, index_in_group=1).generate_until(200)
    np.testing.assert_allclose(arrivals.times_ms, [25, 75, 125, 175])
    assert arrivals.bits.tolist() == [1600, 2400, 800, 1600]


def test_xr_frames_have_sizes_and_jitter_of_tr_38_838():
    times_ms, bits = generate_packets(Traffic(rate_mbps=30, pattern="xr"), 140_000, chunk_ms=70)
    jitter_ms = times_ms - np.arange(len(times_ms)) * 1000 / 60
    assert len(times_ms) == pytest.approx(8400, abs=2)
    assert stats.kstest(jitter_ms - jitter_ms.mean(), stats.truncnorm(-2, 2, scale=2).cdf).pvalue > 0.01
    assert stats.kstest(bits / 500_000, stats.norm(1, 0.105).cdf).pvalue > 0.01


def test_ftp_defaults_to_half_megabyte_files_and_buffer_of_twenty():
    traffic = Traffic(rate_mbps=8, pattern="ftp")
    assert traffic.packet_bits == 4 * 10**6
    assert traffic.buffer_bits == 80 * 10**6
    times_ms, _ = generate_packets(traffic, 5_000_000, chunk_ms=50_000)
    assert len(times_ms) == pytest.approx(10_000, rel=0.04)


def test_packet_rate_above_limit_is_rejected():
    with pytest.raises(InputError, match="packets per second"):
        create_generator(Traffic(rate_mbps=100_000, packet_bytes=1))


def test_queued_packet_count_above_limit_is_rejected(monkeypatch, tmp_path):
    monkeypatch.setattr("sb3_nr.link.traffic.MAX_PACKETS", 5000)
    (tmp_path / "burst.csv").write_text("time,length\n" + "0,100\n" * 2000 + "9,100\n")
    for traffic in ({"rate_mbps": 1, "packet_bytes": 100}, {"trace": tmp_path / "burst.csv"}):
        with pytest.raises(InputError, match="more than 5,000 packets"):
            simulate({"bandwidth_mhz": 20, "numerology": 1, "ues": [{"count": 3, "cqi": 0, "traffic": traffic}]}, "pf")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trace": "a.csv", "packet_bytes": 10}, "does not apply"),
        ({"rate_mbps": 1, "on_ms": 5}, "bursty"),
        ({"rate_mbps": 1, "buffer_bytes": 100}, "never fits"),
    ],
)
def test_inconsistent_traffic_keys_are_rejected(keys, message):
    with pytest.raises(ValueError, match=message):
        Traffic(**keys)
