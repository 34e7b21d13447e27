"""Channel models: the SNR of each link as a function of time and frequency.

All random parameters are sampled before a run. A channel is then a deterministic function of time, and is evaluated
only when a transport block or a CSI report needs it. One seed therefore gives every scheduler the same channels.

Rayleigh fading is a sum of paths, each with its own phase, Doppler shift and delay. Angles of arrival are uniform, so
the time correlation of the gain is J0(2 pi doppler t) (Clarke's model). Delays are exponential, so the frequency
correlation is 1 / (1 + 2 pi j delay_spread f). Each receive antenna has independent path phases.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Record, RecordArray, RecordMatrix
from sb3_nr._jit.simd import LANE_COUNT, VectorRecord, compute_phasors, create_vectors, load, pack_vectors, sum_lanes
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.link.error_model import get_cqi_sinr_thresholds
from sb3_nr.link.specs import Channel
from sb3_nr.link.timing import NO_WARMUP, TRACE_SEGMENT_S, RunTiming

_PATH_COUNT = LANE_COUNT  # so that the paths of a link form one vector
_PHASE_STEPS_PER_CYCLE = 4096  # a phase is an integer number of steps


class LinkConfig(NamedTuple):
    """The parameters of one UE's channel in one direction."""

    spec: Channel
    diversity_order: int  # the receive antennas that remain for each layer
    mcs_table: int  # selects the CQI table in which `spec` gives CQIs
    index_in_group: int  # the UE's index within its UE group, which staggers the replay of a trace
    mean_snr: float | None  # linear; if set, it overrides the level of `spec`
    seed: np.random.SeedSequence


class LinkChannel(Record):
    """The large-scale parameters of one link's channel."""

    fading_antenna_count: int  # the diversity order, or 0 for a channel without fading
    first_sample: int  # the link replays `trace_samples[first_sample:end_sample]`, which is empty without a trace
    end_sample: int
    mean_snr: float  # linear; unused with a trace
    warmup_ms: float  # the engine's time at which the channel's own time is 0
    trace_start_s: float  # the trace time at the end of the warm-up, which also holds during it
    trace_skip_s: float  # the trace time that is skipped after each segment
    trace_period_s: float  # the trace time at which the replay wraps around


class TraceSample(Record):
    """One sample of a recorded channel."""

    time_s: float
    snr: float  # linear


@state_tuple
class Channels(NamedTuple):
    """The channels of all links."""

    links: RecordArray[LinkChannel]
    phase_steps_per_ms: np.ndarray  # [link, path]: the Doppler shift
    initial_gains: RecordMatrix[VectorRecord]  # [link, antenna]: each path's gain at time 0
    delay_phasors: RecordMatrix[VectorRecord]  # [link, frequency]: the rotation by each path's delay
    trace_samples: RecordArray[TraceSample]  # all traces, concatenated
    doppler_phases: np.ndarray  # [path]: a work buffer for `compute_channel_snrs`


def generate_channels(
    configs: Sequence[LinkConfig],
    frequencies_hz: np.ndarray,
    carrier_ghz: float,
    implementation_loss_db: float,
    timing: RunTiming = NO_WARMUP,
) -> Channels:
    """Sample the fading paths of each link, and load its trace if it has one.

    :param configs: The parameters of each link.
    :param frequencies_hz: The offsets within the carrier at which the channels will be evaluated.
    :param carrier_ghz: The carrier frequency, which converts a speed to a Doppler shift.
    :param implementation_loss_db: The receiver's loss, which determines the SNR that a CQI corresponds to.
    :param timing: The run's warm-up and trace segments.
    """
    link_count = len(configs)
    max_antenna_count = max(config.diversity_order for config in configs)
    links = LinkChannel.zeros(link_count, warmup_ms=timing.warmup_ms)
    phase_steps_per_ms = np.zeros((link_count, _PATH_COUNT))
    delays_s = np.zeros((link_count, _PATH_COUNT))
    initial_phases = np.zeros((link_count, max_antenna_count, _PATH_COUNT), np.int64)
    for link_index, config in enumerate(configs):
        spec = config.spec
        if not spec.has_fading:
            continue
        links["fading_antenna_count"][link_index] = config.diversity_order
        rng = np.random.default_rng(config.seed)
        # Stratified sampling keeps every single link close to the theoretical correlations.
        arrival_angles = np.pi * (np.arange(_PATH_COUNT) + rng.random(_PATH_COUNT)) / _PATH_COUNT
        delay_quantiles = (rng.permutation(_PATH_COUNT) + rng.random(_PATH_COUNT)) / _PATH_COUNT
        max_steps_per_ms = _PHASE_STEPS_PER_CYCLE * 1e-3 * spec.compute_max_doppler_hz(carrier_ghz)
        phase_steps_per_ms[link_index] = max_steps_per_ms * np.cos(arrival_angles)
        delays_s[link_index] = -1e-9 * spec.delay_spread_ns * np.log1p(-delay_quantiles)
        phases = rng.integers(_PHASE_STEPS_PER_CYCLE, size=(config.diversity_order, _PATH_COUNT))
        initial_phases[link_index, : config.diversity_order] = phases

    delay_phases_rad = (-2 * np.pi * delays_s[:, None, :] * frequencies_hz[:, None]).astype(np.float32)
    delay_phasors = create_vectors(link_count, len(frequencies_hz))
    delay_phasors["real"] = np.cos(delay_phases_rad)
    delay_phasors["imag"] = np.sin(delay_phases_rad)
    trace_samples = _set_mean_snrs(links, configs, implementation_loss_db)
    links["trace_skip_s"] = [timing.compute_trace_skip_s(period_s) for period_s in links["trace_period_s"].tolist()]
    return Channels(
        links=links,
        phase_steps_per_ms=phase_steps_per_ms,
        initial_gains=pack_vectors(np.exp(2j * np.pi * initial_phases / _PHASE_STEPS_PER_CYCLE)),
        delay_phasors=delay_phasors,
        trace_samples=trace_samples,
        doppler_phases=np.zeros(_PATH_COUNT),
    )


def _set_mean_snrs(
    links: np.ndarray, configs: Sequence[LinkConfig], implementation_loss_db: float
) -> RecordArray[TraceSample]:
    """Give each link a constant mean SNR or a range of trace samples, and return the samples of all traces."""
    traces = [TraceSample.zeros(0)]
    loaded_ranges: dict[tuple[int, int], tuple[int, int, float]] = {}  # the UEs of a group share one copy of a trace
    for link, config in zip(links, configs, strict=True):
        spec = config.spec
        if config.mean_snr is not None:
            link["mean_snr"] = config.mean_snr
        elif spec.snr_db is not None:
            link["mean_snr"] = 10 ** (spec.snr_db / 10)
        elif spec.cqi is not None:
            link["mean_snr"] = get_cqi_sinr_thresholds(config.mcs_table, implementation_loss_db)[spec.cqi]
        else:
            key = (id(spec), config.mcs_table)
            if key not in loaded_ranges:
                cqi_thresholds = get_cqi_sinr_thresholds(config.mcs_table, implementation_loss_db)
                samples, period_s = _load_trace_samples(spec, cqi_thresholds)
                first_sample = sum(map(len, traces))
                traces.append(samples)
                loaded_ranges[key] = (first_sample, first_sample + len(samples), period_s)
            link["first_sample"], link["end_sample"], link["trace_period_s"] = loaded_ranges[key]
            link["trace_start_s"] = spec.get_replay_start_s(config.index_in_group)
    return cast("RecordArray[TraceSample]", np.concatenate(traces))


def _load_trace_samples(spec: Channel, cqi_thresholds: np.ndarray) -> tuple[RecordArray[TraceSample], float]:
    """Load a CQI or SNR trace as linear SNRs, and return them with the trace's period in seconds."""
    from sb3_nr.link.traces import load_spec_trace  # imports pandas, which only traces need

    trace = load_spec_trace(spec)
    if trace.kind == "cqi":
        snrs = np.interp(trace.values, np.arange(len(cqi_thresholds)), cqi_thresholds)
    else:
        snrs = 10 ** (trace.values / 10)
    return TraceSample.zeros(len(snrs), time_s=trace.times_s, snr=snrs), trace.period_s


@inline_kernel
def _get_mean_snr(channels: Channels, link_index: int, time_ms: float) -> float:
    """Return a link's linear SNR before fading. A trace sample holds until the next one."""
    link = channels.links[link_index]
    if link.first_sample == link.end_sample:
        return link.mean_snr
    time_s = max(time_ms, 0.0) / 1e3
    skipped_s = time_s // TRACE_SEGMENT_S * link.trace_skip_s
    trace_time_s = (link.trace_start_s + time_s + skipped_s) % link.trace_period_s
    low = link.first_sample
    high = link.end_sample
    while high - low > 1:
        middle = (low + high) // 2
        if channels.trace_samples[middle].time_s <= trace_time_s:
            low = middle
        else:
            high = middle
    return channels.trace_samples[low].snr


@kernel
def compute_channel_snrs(
    channels: Channels, link_index: int, time_ms: float, frequency_mask: np.ndarray, snrs: np.ndarray
) -> None:
    """Compute a link's linear SNR at each selected frequency, after its receive antennas are combined.

    :param channels: The channels of all links.
    :param link_index: The index of the link.
    :param time_ms: The engine's time, which includes the warm-up.
    :param frequency_mask: Nonzero for each frequency to evaluate.
    :param snrs: The output, by frequency. It is valid only where `frequency_mask` is nonzero.
    """
    time_ms -= channels.links[link_index].warmup_ms
    antenna_count = channels.links[link_index].fading_antenna_count
    mean_snr = _get_mean_snr(channels, link_index, time_ms)
    for frequency_index in range(len(snrs)):
        snrs[frequency_index] = 0.0 if antenna_count else mean_snr
    if antenna_count == 0:
        return
    phase_steps_per_ms = channels.phase_steps_per_ms[link_index]
    for path_index in range(_PATH_COUNT):
        channels.doppler_phases[path_index] = np.trunc(phase_steps_per_ms[path_index] * time_ms)
    doppler_phasors = compute_phasors(channels.doppler_phases, 1 / _PHASE_STEPS_PER_CYCLE)

    snr_per_power = mean_snr / (_PATH_COUNT * antenna_count)
    delay_phasors = channels.delay_phasors[link_index]
    for antenna_index in range(antenna_count):
        path_gains = load(channels.initial_gains[link_index, antenna_index]) * doppler_phasors
        for frequency_index in range(len(snrs)):
            if frequency_mask[frequency_index]:
                gain = sum_lanes(path_gains * load(delay_phasors[frequency_index]))
                snrs[frequency_index] += (gain.real * gain.real + gain.imag * gain.imag) * snr_per_power
