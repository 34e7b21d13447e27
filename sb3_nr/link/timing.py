"""The time axis of a run's random processes and traces. Time 0 is the end of the warm-up."""

from typing import NamedTuple

TRACE_SEGMENT_S = 1.0  # the simulated time for which a segmented trace is replayed without a jump


class RunTiming(NamedTuple):
    """How an engine's clock, which starts at 0, maps to the time of the traffic and the channels."""

    warmup_ms: float = 0.0  # a whole number of slots or windows
    trace_span_s: float | None = None  # if set, a longer trace is covered within this time by evenly spaced segments

    def compute_trace_skip_s(self, trace_length_s: float) -> float:
        """Return how much of a trace is skipped after each segment of TRACE_SEGMENT_S, or 0 if it is replayed whole.

        :param trace_length_s: The simulated time that one replay of the whole trace would take.
        """
        if self.trace_span_s is None:
            return 0.0
        return max(trace_length_s / self.trace_span_s - 1, 0.0) * TRACE_SEGMENT_S


NO_WARMUP = RunTiming()
"""The timing of an env's episode: it has no warm-up, and replays traces without jumps."""
