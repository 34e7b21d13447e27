"""The packet queues against a reference that tracks every bit, and the downsampling of time series."""

from dataclasses import dataclass

import numpy as np
import pytest

from sb3_nr.cell.delay_histogram import compute_delay_quantile_ms
from sb3_nr.cell.metrics.timeseries import MAX_POINTS, TimeSeries
from sb3_nr.cell.queues import Queues, dequeue_bits, enqueue_arrivals, record_delivery
from sb3_nr.link.traffic import Arrivals

BUFFER_BITS = 60


@dataclass
class ReferencePacket:
    arrival_ms: float
    outstanding_bits: int
    is_dropped: bool = False
    completion_ms: float = np.inf


@pytest.mark.parametrize("seed", range(5))
def test_queues_match_bit_level_reference(seed):
    rng = np.random.default_rng(seed)
    queues = Queues.create(1, buffer_bits=BUFFER_BITS, latency_ms=np.inf)
    packets = []
    queued_bits = []  # the packet of each bit
    in_flight = []  # for each transport block, its bit range in `queues` and the packet of each bit
    overflow_count = 0
    for time_ms in range(1, 400):
        sizes_bits = rng.integers(1, 25, rng.poisson(1))
        arrival_ms = time_ms - 0.5
        arrivals = Arrivals(np.array([len(sizes_bits)]), np.full(len(sizes_bits), arrival_ms), sizes_bits)
        queues = queues.with_arrivals(arrivals)
        enqueue_arrivals(queues, float(time_ms), True)
        for size_bits in sizes_bits:
            if len(queued_bits) + size_bits > BUFFER_BITS:
                overflow_count += 1
            else:
                packets.append(ReferencePacket(arrival_ms, outstanding_bits=size_bits))
                queued_bits += [packets[-1]] * size_bits

        tbs_bits = int(rng.integers(0, 25))
        in_flight.append((dequeue_bits(queues, 0, tbs_bits), queued_bits[:tbs_bits]))
        del queued_bits[:tbs_bits]

        # Transport blocks complete out of order, and one in ten is dropped.
        completion_ms = time_ms + 1.0
        while len(in_flight) > rng.integers(5):
            (start_bit, stop_bit), block_bits = in_flight.pop(rng.integers(len(in_flight)))
            is_delivered = rng.random() < 0.9
            record_delivery(queues, 0, start_bit, stop_bit, completion_ms if is_delivered else np.inf, np.inf)
            for packet in block_bits:
                packet.outstanding_bits -= 1
                packet.completion_ms = completion_ms
                if not is_delivered:
                    packet.is_dropped = True

    delivered = [packet for packet in packets if packet.outstanding_bits == 0 and not packet.is_dropped]
    delays_ms = [packet.completion_ms - packet.arrival_ms for packet in delivered]
    flow = queues.flows[0]
    assert overflow_count > 0
    assert flow["delivered_packets"] == len(delivered)
    assert flow["delay_sum_ms"] == sum(delays_ms)
    assert flow["dropped_packets"] == overflow_count + sum(packet.is_dropped for packet in packets)
    outstanding_packets, _ = queues.get_outstanding_packets()
    in_flight_bit_count = sum(len(block_bits) for _, block_bits in in_flight)
    assert outstanding_packets["outstanding_bits"].sum() == len(queued_bits) + in_flight_bit_count
    expected_quantile_ms = np.quantile(delays_ms, 0.9, method="inverted_cdf")
    assert compute_delay_quantile_ms(queues.delay_counts[0], 0.9) == pytest.approx(expected_quantile_ms, rel=0.011)


def test_long_time_series_is_downsampled_by_mean_or_minimum():
    values = np.random.default_rng(0).random(3 * MAX_POINTS + 1)
    series = TimeSeries(0.5)
    for chunk in np.array_split(values, 7):
        series.extend({"rate": chunk, "ratio_min": chunk})
    columns = series.get_columns()
    bins = values[:-1].reshape(-1, 4)
    np.testing.assert_allclose(columns["rate"], [*bins.mean(axis=1), values[-1]])
    np.testing.assert_allclose(columns["ratio_min"][:-1], bins.min(axis=1))
    assert columns["time_ms"][:3].tolist() == [0, 2, 4]
