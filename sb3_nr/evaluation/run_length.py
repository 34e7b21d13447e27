"""How long a run warms up and how long it is measured, by default or as requested."""

import math
from typing import NamedTuple

from sb3_nr._utils.errors import InputError
from sb3_nr.link.specs import Channel, Traffic
from sb3_nr.link.timing import TRACE_SEGMENT_S
from sb3_nr.scenario import Scenario

MAX_DURATION_S = 1e6
MAX_WHOLE_TRACE_S = 60.0  # a longer trace is covered by segments that add up to this
_MIN_DEFAULT_DURATION_S = 2.0
_MAX_DEFAULT_DURATION_S = 20.0
_DEADLINES_PER_RUN = 10  # a queue needs several deadlines' time to grow until its packets are late
_WARMUP_FRACTION = 0.25  # of the default duration without traces
_MIN_WARMUP_WINDOWS = 10
_MIN_ARRAY_WARMUP_S = 1.0  # with an array, OLLAs settle on real NACKs, of which XR video has about ten in this time
_ROUNDING_TOLERANCE = 1e-12


class RunLength(NamedTuple):
    """The two phases of a run."""

    warmup_s: float  # a whole number of windows, slots or TDD periods
    duration_s: float  # the measured time that follows
    covers_traces: bool  # whether a trace that is longer than `duration_s` is replayed in segments spread over it


def resolve_run_length(
    scenario: Scenario, duration_s: float | None = None, warmup_s: float | None = None, load: float = 1.0
) -> RunLength:
    """Check the requested lengths of a run, and fill in the defaults.

    :param scenario: The scenario.
    :param duration_s: The measured time. Default: ten times the longest deadline within 2 to 20 s, or the longest
        trace up to MAX_WHOLE_TRACE_S if that is longer.
    :param warmup_s: The time before it, which is rounded up. The default depends on no count, load or scheduler.
    :param load: Factor on all traffic, which sets how long the replay of a capture takes.
    """
    check_run_length(duration_s, warmup_s)
    if warmup_s is None:
        warmup_s = _compute_default_warmup_s(scenario)
    period_steps = len(scenario.tdd or "D")  # whole periods keep the pattern's first slot at time 0 of the results
    warmup_steps = math.ceil(count_steps(scenario, warmup_s) / period_steps) * period_steps
    warmup_s = warmup_steps * scenario.step_ms / 1000
    if duration_s is not None:
        return RunLength(warmup_s, duration_s, covers_traces=False)
    trace_s = min(compute_trace_length_s(scenario, load), MAX_WHOLE_TRACE_S)
    return RunLength(warmup_s, max(_compute_default_duration_s(scenario), trace_s), covers_traces=True)


def check_run_length(duration_s: float | None, warmup_s: float | None) -> None:
    """Raise an `InputError` if a duration or a warm-up is out of range.

    :param duration_s: The measured time, or None for the default.
    :param warmup_s: The time before it, or None for the default.
    """
    if duration_s is not None and not 0 < duration_s <= MAX_DURATION_S:
        raise InputError(f"duration_s must be above 0 and at most {MAX_DURATION_S:,.0f}, not {duration_s}")
    if warmup_s is not None and not 0 <= warmup_s <= MAX_DURATION_S:
        raise InputError(f"warmup_s must be from 0 to {MAX_DURATION_S:,.0f}, not {warmup_s}")


def compute_trace_length_s(scenario: Scenario, load: float = 1.0) -> float:
    """Return the simulated time that one replay of the scenario's longest trace takes, or 0 if it has no trace.

    :param scenario: The scenario.
    :param load: Factor on all traffic, by which a capture is replayed faster.
    """
    replays: list[tuple[Channel | Traffic, float]] = []  # each with its speed
    for flow in scenario.flows:
        if flow.index_in_group:
            continue
        if flow.group.channel and flow.group.channel.trace:
            replays.append((flow.group.channel, 1.0))
        if flow.sla.traffic and flow.sla.traffic.trace:
            replays.append((flow.sla.traffic, flow.sla.traffic.speed * load))
    if not replays:
        return 0.0
    from sb3_nr.link.traces import load_spec_trace  # imports pandas, which only traces need

    return max(load_spec_trace(spec).period_s / speed for spec, speed in replays)


def describe_trace_coverage(scenario: Scenario, length: RunLength, load: float) -> list[str]:
    """Return a note if a run sees only a part of its longest trace, and else no note.

    :param scenario: The scenario.
    :param length: The lengths of the run.
    :param load: Factor on all traffic.
    """
    trace_s = compute_trace_length_s(scenario, load)
    if trace_s <= length.duration_s:
        return []
    if length.covers_traces:
        return [
            f"The longest trace lasts {trace_s:,.1f} s, and is covered by {length.duration_s / TRACE_SEGMENT_S:.0f} "
            f"segments of {TRACE_SEGMENT_S:g} s. A duration_s of {math.ceil(trace_s)} replays all of it."
        ]
    return [
        f"The longest trace lasts {trace_s:,.1f} s, of which each UE replays only {length.duration_s:g} s. "
        "Without duration_s, the run covers all of it."
    ]


def count_steps(scenario: Scenario, duration_s: float) -> int:
    """Return the number of slots or windows in a duration, rounded up.

    :param scenario: The scenario, which sets the length of a step.
    :param duration_s: The duration.
    """
    return math.ceil(duration_s * 1000 / scenario.step_ms * (1 - _ROUNDING_TOLERANCE))


def _compute_default_duration_s(scenario: Scenario) -> float:
    """Return the default without traces. Windows get the minimum, since they are slow to simulate."""
    if scenario.window_ms:
        return _MIN_DEFAULT_DURATION_S
    return min(max(_compute_queueing_time_s(scenario), _MIN_DEFAULT_DURATION_S), _MAX_DEFAULT_DURATION_S)


def _compute_default_warmup_s(scenario: Scenario) -> float:
    """Return a fraction of the default duration. Windows without an OLLA may get less, since planners are slow."""
    duration_s = _compute_default_duration_s(scenario)
    if not scenario.window_ms:
        return max(_WARMUP_FRACTION * duration_s, _MIN_ARRAY_WARMUP_S if scenario.gnb_array else 0)
    if not any(ue_group.channel for ue_group in scenario.ues):
        duration_s = min(_compute_queueing_time_s(scenario), duration_s)
    return max(_WARMUP_FRACTION * duration_s, _MIN_WARMUP_WINDOWS * scenario.window_ms / 1000)


def _compute_queueing_time_s(scenario: Scenario) -> float:
    return _DEADLINES_PER_RUN * max(flow.sla.latency_ms or 0 for flow in scenario.flows) / 1000
