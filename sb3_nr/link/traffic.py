"""Traffic sources: Poisson, periodic, bursty and XR packet arrivals, and the replay of a capture."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr.link.specs import Traffic
from sb3_nr.link.timing import NO_WARMUP, TRACE_SEGMENT_S, RunTiming

MAX_PACKETS = 10_000_000  # in memory at the same time, at 40 bytes each
MAX_PACKETS_PER_MS = 100_000  # over all flows
_PACKETS_PER_CHUNK = 500_000  # the expected number that one call of `generate_until` should not exceed
# A random source samples ahead in blocks of time of its own, which end at the first of these limits.
_MAX_BLOCK_MS = 512.0
_PACKETS_PER_BLOCK = 2048

# The truncated normal distributions of XR video frames (TR 38.838 5.1.1).
_XR_JITTER_STD_MS = 2.0
_XR_MAX_JITTER_MS = 4.0
_XR_SIZE_STD = 0.105  # relative to the mean frame size
_XR_MAX_SIZE_DEVIATION = 0.5  # relative to the mean frame size


class Arrivals(NamedTuple):
    """The packets that arrive in a time interval, ordered by flow and then by arrival time."""

    packet_counts: np.ndarray  # [flow]
    times_ms: np.ndarray  # [packet]
    bits: np.ndarray  # [packet]


def check_packet_limit(packet_count: int) -> None:
    """Raise `InputError` if more than MAX_PACKETS packets would be in memory.

    :param packet_count: The number of packets that are queued or about to arrive.
    """
    if packet_count > MAX_PACKETS:
        raise InputError(
            f"more than {MAX_PACKETS:,} packets would be queued at the same time, which is the limit: "
            "lower buffer_bytes or rate_mbps, or raise packet_bytes"
        )


class TrafficSource(ABC):
    """The packet arrival process of one flow."""

    packets_per_ms: float  # while the source is on
    mean_mbps: float
    mean_packet_bits: float
    phase_ms: float | None = None  # the first arrival time from time 0 on, if arrivals are strictly periodic

    @abstractmethod
    def generate_packets(self, start_ms: float, stop_ms: float) -> tuple[np.ndarray, np.ndarray]:
        """Generate the packets that arrive in [start_ms, stop_ms). Times in the warm-up are negative.

        :param start_ms: The start of the interval, which must be the previous call's `stop_ms`.
        :param stop_ms: The end of the interval.
        :return: The arrival times in ms, in ascending order, and the packet sizes in bits.
        """


class _SyntheticSource(TrafficSource):
    """A source that sends at the mean rate of `spec`."""

    def __init__(self, spec: Traffic, rng: np.random.Generator) -> None:
        self._spec = spec
        self._rng = rng
        self.mean_mbps = spec.offered_mbps or 0.0
        self.mean_packet_bits = float(spec.packet_bits)
        self.packets_per_ms = 1e3 * self.mean_mbps / spec.packet_bits


class PeriodicSource(_SyntheticSource):
    """Periodic arrivals. The phase is random, so that UEs are not synchronized.

    :param spec: The flow's traffic.
    :param rng: The flow's random number generator.
    """

    def __init__(self, spec: Traffic, rng: np.random.Generator) -> None:
        super().__init__(spec, rng)
        self._phase = rng.random()  # as a fraction of the period
        if self.packets_per_ms:
            self.phase_ms = self._phase / self.packets_per_ms

    def generate_packets(self, start_ms: float, stop_ms: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the packets that arrive in [start_ms, stop_ms). See `TrafficSource.generate_packets`."""
        times_ms = _compute_periodic_times(start_ms, stop_ms, self.packets_per_ms, self._phase)
        return times_ms, np.full(len(times_ms), self._spec.packet_bits)


def _compute_periodic_times(start_ms: float, stop_ms: float, packets_per_ms: float, phase: float) -> np.ndarray:
    """Return the times in [start_ms, stop_ms) that lie the fraction `phase` into a period."""
    first_packet = math.ceil(start_ms * packets_per_ms - phase)
    end_packet = math.ceil(stop_ms * packets_per_ms - phase)
    return (np.arange(first_packet, end_packet) + phase) / packets_per_ms


class _RandomSource(_SyntheticSource):
    """A source whose packets from time 0 on depend neither on the requested intervals nor on the warm-up's length."""

    def __init__(self, spec: Traffic, rng: np.random.Generator) -> None:
        super().__init__(spec, rng)
        self._measurement_rng = rng
        self._next_block_index: int | None = None
        # The sampled packets that arrive after the last `stop_ms`
        self._pending_times_ms = np.zeros(0)
        self._pending_bits = np.zeros(0, np.int64)

    def generate_packets(self, start_ms: float, stop_ms: float) -> tuple[np.ndarray, np.ndarray]:
        if not self.packets_per_ms:
            return self._pending_times_ms, self._pending_bits
        block_ms = min(_PACKETS_PER_BLOCK / self.packets_per_ms, _MAX_BLOCK_MS)
        if self._next_block_index is None:
            self._next_block_index = math.floor(start_ms / block_ms)
            if self._next_block_index < 0:
                (self._rng,) = self._rng.spawn(1)
        time_blocks = [self._pending_times_ms]
        bit_blocks = [self._pending_bits]
        while (block_start_ms := self._next_block_index * block_ms) < stop_ms:
            if self._next_block_index == 0:
                self._rng = self._measurement_rng
            self._next_block_index += 1
            time_blocks.append(self._sample_arrival_times(block_start_ms, self._next_block_index * block_ms))
            bit_blocks.append(self._sample_packet_bits(len(time_blocks[-1])))
        times_ms = self._pending_times_ms
        bits = self._pending_bits
        if len(time_blocks) > 1:
            times_ms = np.concatenate(time_blocks)
            order = times_ms.argsort()
            times_ms = times_ms[order]
            bits = np.concatenate(bit_blocks)[order]
        first_index, end_index = times_ms.searchsorted((start_ms, stop_ms))
        self._pending_times_ms = times_ms[end_index:]
        self._pending_bits = bits[end_index:]
        return times_ms[first_index:end_index], bits[first_index:end_index]

    @abstractmethod
    def _sample_arrival_times(self, start_ms: float, stop_ms: float) -> np.ndarray:
        """Return the unsorted arrival times of the block [start_ms, stop_ms). Jitter may move some past its end."""

    def _sample_packet_bits(self, packet_count: int) -> np.ndarray:
        return np.full(packet_count, self._spec.packet_bits)


class PoissonSource(_RandomSource):
    """Poisson arrivals of packets of one size.

    :param spec: The flow's traffic.
    :param rng: The flow's random number generator.
    """

    def _sample_arrival_times(self, start_ms: float, stop_ms: float) -> np.ndarray:
        packet_count = self._rng.poisson(self.packets_per_ms * (stop_ms - start_ms))
        return self._rng.uniform(start_ms, stop_ms, packet_count)


class BurstySource(PoissonSource):
    """An interrupted Poisson process with exponential on and off periods. `rate_mbps` is the mean over both.

    :param spec: The flow's traffic.
    :param rng: The flow's random number generator.
    """

    def __init__(self, spec: Traffic, rng: np.random.Generator) -> None:
        super().__init__(spec, rng)
        duty_cycle = spec.on_ms / (spec.on_ms + spec.off_ms)
        self._is_on_at_time_zero = rng.random() < duty_cycle
        self._is_on = self._is_on_at_time_zero
        self.packets_per_ms /= duty_cycle

    def _sample_arrival_times(self, start_ms: float, stop_ms: float) -> np.ndarray:
        if start_ms == 0:
            self._is_on = self._is_on_at_time_zero
        bursts = [np.zeros(0)]
        while True:
            # The exponential distribution is memoryless, so the next call can resample a period that spans `stop_ms`.
            switch_ms = start_ms + self._rng.exponential(self._spec.on_ms if self._is_on else self._spec.off_ms)
            if self._is_on:
                bursts.append(super()._sample_arrival_times(start_ms, min(switch_ms, stop_ms)))
            if switch_ms >= stop_ms:
                return np.concatenate(bursts)
            start_ms = switch_ms
            self._is_on = not self._is_on


class XrSource(_RandomSource):
    """XR video (TR 38.838 5.1.1): one packet for each frame, with truncated normal size and jitter.

    :param spec: The flow's traffic.
    :param rng: The flow's random number generator.
    """

    def __init__(self, spec: Traffic, rng: np.random.Generator) -> None:
        super().__init__(spec, rng)
        self.packets_per_ms = spec.fps / 1e3 if self.mean_mbps else 0.0
        self._phase = rng.random()  # as a fraction of the frame period

    def _sample_arrival_times(self, start_ms: float, stop_ms: float) -> np.ndarray:
        earliest_times_ms = _compute_periodic_times(start_ms, stop_ms, self.packets_per_ms, self._phase)
        jitter_ms = self._sample_truncated_normal(_XR_JITTER_STD_MS, _XR_MAX_JITTER_MS, len(earliest_times_ms))
        return earliest_times_ms + _XR_MAX_JITTER_MS + jitter_ms

    def _sample_packet_bits(self, packet_count: int) -> np.ndarray:
        relative_sizes = 1 + self._sample_truncated_normal(_XR_SIZE_STD, _XR_MAX_SIZE_DEVIATION, packet_count)
        return 8 * np.ceil(self.mean_packet_bits * relative_sizes / 8).astype(np.int64)

    def _sample_truncated_normal(self, std: float, max_deviation: float, sample_count: int) -> np.ndarray:
        """Sample a zero-mean normal distribution within +-`max_deviation`, by rejection."""
        samples = self._rng.normal(0, std, sample_count)
        is_rejected = np.abs(samples) > max_deviation
        while is_rejected.any():
            samples[is_rejected] = self._rng.normal(0, std, is_rejected.sum())
            is_rejected = np.abs(samples) > max_deviation
        return samples


class TraceSource(TrafficSource):
    """A packet capture that is replayed in a loop. The warm-up gets the part of the loop that precedes its start.

    :param spec: The flow's traffic, which has a `trace`.
    :param index_in_group: The UE's index within its UE group, which staggers the replay.
    :param timing: The run's trace segments.
    """

    def __init__(self, spec: Traffic, index_in_group: int, timing: RunTiming) -> None:
        from sb3_nr.link.traces import load_spec_trace  # imports pandas, which only traces need

        self._trace = load_spec_trace(spec)
        self._start_s = spec.get_replay_start_s(index_in_group) % self._trace.period_s
        self._trace_s_per_ms = spec.speed / 1e3
        self._skip_ms = 1e3 * timing.compute_trace_skip_s(self._trace.period_s / spec.speed)
        self.packets_per_ms = len(self._trace.values) / self._trace.period_s * self._trace_s_per_ms
        self.mean_packet_bits = 8 * float(self._trace.values.mean())
        self.mean_mbps = self.packets_per_ms * self.mean_packet_bits / 1e3

    def generate_packets(self, start_ms: float, stop_ms: float) -> tuple[np.ndarray, np.ndarray]:
        """Replay the packets that arrive in [start_ms, stop_ms). See `TrafficSource.generate_packets`."""
        if not self._skip_ms:
            return self._replay_packets(start_ms, stop_ms, 0.0)
        segment_ms = 1e3 * TRACE_SEGMENT_S
        segments = [
            self._replay_packets(
                max(start_ms, segment_index * segment_ms),
                min(stop_ms, (segment_index + 1) * segment_ms),
                max(segment_index, 0) * self._skip_ms,
            )
            for segment_index in range(int(start_ms // segment_ms), int(stop_ms // segment_ms) + 1)
        ]
        times_ms, bits = map(np.concatenate, zip(*segments, strict=True))
        return times_ms, bits

    def _replay_packets(self, start_ms: float, stop_ms: float, skipped_ms: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the packets of an interval without a jump, before which `skipped_ms` of the replay were skipped."""
        first_packet = self._count_packets_before(start_ms + skipped_ms)
        end_packet = self._count_packets_before(stop_ms + skipped_ms)
        loop_counts, sample_indices = np.divmod(np.arange(first_packet, end_packet), len(self._trace.values))
        times_s = loop_counts * self._trace.period_s + self._trace.times_s[sample_indices] - self._start_s
        return times_s / self._trace_s_per_ms - skipped_ms, 8 * self._trace.values[sample_indices].astype(np.int64)

    def _count_packets_before(self, time_ms: float) -> int:
        """Count the packets from the start of the looped trace to a simulation time."""
        loop_count, remainder_s = divmod(self._start_s + time_ms * self._trace_s_per_ms, self._trace.period_s)
        return int(loop_count) * len(self._trace.values) + int(self._trace.times_s.searchsorted(remainder_s))


_SOURCE_CLASSES: dict[str, type[_SyntheticSource]] = {
    "poisson": PoissonSource,
    "periodic": PeriodicSource,
    "bursty": BurstySource,
    "xr": XrSource,
    "ftp": PoissonSource,
    "full-buffer": PoissonSource,  # with a rate of 0: the queue is never empty, and needs no packets
}


def create_traffic_source(
    spec: Traffic, index_in_group: int, rng: np.random.Generator, timing: RunTiming = NO_WARMUP
) -> TrafficSource:
    """Create the source of one flow.

    :param spec: The flow's traffic.
    :param index_in_group: The UE's index within its UE group, which staggers the replay of a trace.
    :param rng: The flow's random number generator.
    :param timing: The run's trace segments.
    """
    if spec.trace:
        return TraceSource(spec, index_in_group, timing)
    return _SOURCE_CLASSES[spec.pattern](spec, rng)


class TrafficGenerator:
    """Generates the arrivals of all flows in consecutive chunks of time. They do not depend on the scheduler.

    :param flows: For each flow, its traffic, its UE's index within the UE group, and its seed.
    :param timing: The run's warm-up and trace segments.
    """

    def __init__(
        self, flows: Sequence[tuple[Traffic, int, np.random.SeedSequence]], timing: RunTiming = NO_WARMUP
    ) -> None:
        self.sources = [
            create_traffic_source(spec, index_in_group, np.random.default_rng(seed), timing)
            for spec, index_in_group, seed in flows
        ]
        self._warmup_ms = timing.warmup_ms
        self._generated_until_ms = 0.0
        packets_per_ms = sum(source.packets_per_ms for source in self.sources)
        if packets_per_ms > MAX_PACKETS_PER_MS:
            raise InputError(
                f"the traffic reaches {1e3 * packets_per_ms:,.0f} packets per second, and the limit is "
                f"{1000 * MAX_PACKETS_PER_MS:,}: lower rate_mbps or raise packet_bytes"
            )
        self.max_chunk_ms = _PACKETS_PER_CHUNK / max(packets_per_ms, 1e-9)
        """The longest interval that one call of `generate_until` should cover, to bound its memory use."""

    def generate_until(self, stop_ms: float) -> Arrivals:
        """Generate the packets that arrive from the end of the previous chunk until `stop_ms`.

        :param stop_ms: The exclusive end of the chunk in the engine's time, which includes the warm-up.
        """
        times_by_flow = []
        bits_by_flow = []
        packet_count = 0
        for source in self.sources:
            times_ms, bits = source.generate_packets(
                self._generated_until_ms - self._warmup_ms, stop_ms - self._warmup_ms
            )
            times_by_flow.append(times_ms)
            bits_by_flow.append(bits)
            packet_count += len(times_ms)
            check_packet_limit(packet_count)  # a burst in a capture can far exceed its mean rate
        self._generated_until_ms = stop_ms
        return Arrivals(
            packet_counts=np.array([len(bits) for bits in bits_by_flow]),
            times_ms=np.concatenate(times_by_flow) + self._warmup_ms,
            bits=np.concatenate(bits_by_flow),
        )
