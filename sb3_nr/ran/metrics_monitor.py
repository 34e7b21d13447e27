"""The checks of a gNB's metrics stream: which message to act on, and whether the stream is malformed or stale."""

import logging
import math
import time
from collections.abc import Iterable
from datetime import UTC

from pydantic import ValidationError

from sb3_nr.envs.quota_metrics import MetricsMessage
from sb3_nr.ran.connection import Notification

_logger = logging.getLogger(__name__)

_MAX_CLOCK_DRIFT = 0.01  # the fraction by which the gNB's clock may run slower than this machine's
_MAX_PERIOD_FACTOR = 1.5  # between the reports' period and the expected one
_PERIOD_SAMPLE_COUNT = 4  # the reports over which the period is measured


class MetricsError(Exception):
    """The metrics are malformed or stale."""


class MetricsMonitor:
    """Selects the newest scheduler report, and measures its age without assuming that the two clocks agree.

    :param timeout_s: The age from which a report is stale, and the longest time without one.
    :param expected_period_ms: The period on which the policy was trained, or None. Another one causes a warning.
    """

    def __init__(self, timeout_s: float, expected_period_ms: float | None) -> None:
        self._timeout_s = timeout_s
        self._expected_period_ms = expected_period_ms
        self._arrival_s = time.monotonic()  # of the latest report
        self._clock_offset_s = math.inf  # the lowest difference between a report's arrival and its timestamp
        self._first_timestamps_s: list[float] = []

    def select_report(self, notifications: Iterable[Notification]) -> MetricsMessage | None:
        """Return the newest scheduler report, or None if there is none yet. Other layers' messages are ignored.

        :param notifications: All that have arrived since the last call.
        :raises MetricsError: If one is malformed, or if the newest report is too old.
        """
        report = None
        delay_s = 0.0
        for arrival_s, document in notifications:
            if document is None:
                raise MetricsError("malformed metrics: a message is not a JSON object")
            if "cells" in document:
                report = _parse_report(document)
                delay_s = self._measure_delay_s(report, arrival_s)
                self._arrival_s = arrival_s
        if time.monotonic() - self._arrival_s > self._timeout_s:
            raise MetricsError(f"stale metrics: no scheduler report for {self._timeout_s:g} s")
        if delay_s > self._timeout_s:
            raise MetricsError(f"stale metrics: by its timestamp, the latest report is {delay_s:.1f} s old")
        return report

    def _measure_delay_s(self, report: MetricsMessage, arrival_s: float) -> float:
        """Return how much longer a report took to arrive than the fastest one."""
        if report.timestamp is None:
            return 0.0
        timestamp_s = report.timestamp.replace(tzinfo=UTC).timestamp()
        self._check_period(timestamp_s)
        offset_s = arrival_s - timestamp_s
        drift_s = _MAX_CLOCK_DRIFT * (arrival_s - self._arrival_s)
        self._clock_offset_s = min(self._clock_offset_s + drift_s, offset_s)
        return offset_s - self._clock_offset_s

    def _check_period(self, timestamp_s: float) -> None:
        expected_ms = self._expected_period_ms
        if expected_ms is None or len(self._first_timestamps_s) > _PERIOD_SAMPLE_COUNT:
            return
        self._first_timestamps_s.append(timestamp_s)
        period_ms = 1000 * (timestamp_s - self._first_timestamps_s[0]) / _PERIOD_SAMPLE_COUNT
        is_expected = expected_ms / _MAX_PERIOD_FACTOR <= period_ms <= expected_ms * _MAX_PERIOD_FACTOR
        if len(self._first_timestamps_s) > _PERIOD_SAMPLE_COUNT and not is_expected:
            _logger.warning(
                "Reports arrive every %.0f ms, but the model was trained with period_ms=%g. Set the gNB's "
                "metrics.periodicity.du_report_period to that.",
                period_ms,
                expected_ms,
            )


def _parse_report(document: dict[str, object]) -> MetricsMessage:
    try:
        return MetricsMessage.model_validate(document)
    except ValidationError as error:
        cause = error.errors()[0]
        raise MetricsError(f"malformed metrics: {'.'.join(map(str, cause['loc']))}: {cause['msg']}") from None
