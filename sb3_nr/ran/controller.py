"""The control loop: it sets a gNB's slice quotas after each report, and restores the scenario's on any fault."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr.envs.quota_metrics import DEFAULT_REPORT_PERIOD_MS, MetricsMessage, UeMetrics
from sb3_nr.envs.quota_ocudu import Ratios, get_scenario_ratios
from sb3_nr.ran.connection import CommandError, ConnectionLostError, GnbConnection, parse_url
from sb3_nr.ran.metrics_monitor import MetricsError, MetricsMonitor
from sb3_nr.ran.policies import QuotaPolicy
from sb3_nr.ran.protocol import SUBSCRIBE_COMMAND
from sb3_nr.ran.quota_writer import QuotaWriter
from sb3_nr.ran.slice_map import SliceMap
from sb3_nr.scenario import Scenario

_logger = logging.getLogger(__name__)

DEFAULT_RETRY_S = 30.0

_TIMEOUT_PERIODS = 3  # the default timeout, in periods of at least DEFAULT_REPORT_PERIOD_MS
_POLL_INTERVAL_S = 0.05  # at which the loop checks for a request to stop
_RETRY_INTERVAL_S = 0.2


class ControlEvent(NamedTuple):
    """What the controller saw and did at one time."""

    kind: Literal["set", "dry-run", "restored"]
    ratios: Sequence[Ratios]  # [slice]
    features: np.ndarray | None = None  # [slice, feature]; None for "restored"
    ues: Sequence[Sequence[UeMetrics]] = ()  # [slice]
    unknown_ue_count: int = 0


class Controller:
    """Lets a policy set the quotas of a gNB. The constructor checks its arguments, and only `run` connects.

    :param policy: Decides the quotas.
    :param scenario: The scenario of the cell. Its `quotas` must be those of the gNB, since they are restored.
    :param slice_map: Ties the scenario's slices to the network's.
    :param url: The URL of the gNB's remote control interface.
    :param dry_run: Decide and report, but set nothing.
    :param clear_dedicated: Accept slices with dedicated PRBs, which the gNB clears until its next start.
    :param timeout_s: The longest wait for a reply or a report. Default: three periods, and at least 3 s.
    :param retry_s: How long to wait for valid metrics after a fault, and to try to restore the quotas.
    """

    def __init__(
        self,
        policy: QuotaPolicy,
        scenario: Scenario,
        slice_map: SliceMap,
        url: str,
        *,
        dry_run: bool = False,
        clear_dedicated: bool = False,
        timeout_s: float | None = None,
        retry_s: float = DEFAULT_RETRY_S,
    ) -> None:
        parse_url(url)
        if timeout_s is None:
            timeout_s = _TIMEOUT_PERIODS * max(policy.period_ms or 0, DEFAULT_REPORT_PERIOD_MS) / 1000
        if not (0 < timeout_s < math.inf and 0 <= retry_s < math.inf):
            raise InputError(f"timeout_s must be above 0 and retry_s at least 0, not {timeout_s} and {retry_s}")
        self._original_ratios = get_scenario_ratios(scenario)
        min_sum = sum(ratios.min for ratios in self._original_ratios)
        if min_sum > 100:
            raise InputError(f"quotas: the gNB applies them to both directions, where the minima add up to {min_sum}%")
        self._dedicated_names = [name for name, quota in scenario.quotas.items() if quota.dedicated]
        if self._dedicated_names and not (dry_run or clear_dedicated):
            raise InputError(
                f"quotas: any change clears the dedicated PRBs of {', '.join(self._dedicated_names)}, and only a "
                "restart of the gNB restores them; pass --clear-dedicated to accept that"
            )
        self._policy = policy
        self._slice_names = scenario.slice_names
        self._slice_map = slice_map
        self._url = url
        self._dry_run = dry_run
        self._timeout_s = timeout_s
        self._retry_s = retry_s
        self._writer = QuotaWriter(slice_map.slice_ids, self._original_ratios)
        self._connection: GnbConnection | None = None
        self._stop_time_s = math.inf
        self._unknown_rntis: set[int] = set()

    def stop(self) -> None:
        """Make `run` restore the quotas and return. A signal handler or another thread may call this."""
        self._stop_time_s = min(self._stop_time_s, time.monotonic())

    def run(self, duration_s: float = math.inf, on_event: Callable[[ControlEvent], None] = lambda event: None) -> bool:
        """Control the gNB. However the run ends, also by an exception, the scenario's quotas are restored.

        :param duration_s: The time after which the run ends.
        :param on_event: Called after each decision and each restoration.
        :return: False if a fault ended the run, or if the quotas could not be restored. The cause is logged.
        """
        self._on_event = on_event
        self._announce_restoration()
        is_successful = False
        try:
            self._connection = GnbConnection(self._url, self._timeout_s)
            self._subscribe_to_metrics(self._connection)
            self._control_until(self._connection, time.monotonic() + duration_s)
            is_successful = True
        except ConnectionLostError as error:
            # The run does not resume on a new connection: a gNB that has restarted gives its RNTIs to other UEs.
            self._disconnect()
            _logger.error("Stopping: %s.", error)
        except (CommandError, MetricsError) as error:
            _logger.error("Stopping: %s.", error)
        finally:
            try:
                is_successful &= self._restore_quotas()
            finally:
                self._disconnect()
        return is_successful

    def _subscribe_to_metrics(self, connection: GnbConnection) -> None:
        try:
            connection.send_command({"cmd": SUBSCRIBE_COMMAND})
        except CommandError as error:
            raise CommandError(f"{error}; its config needs metrics.enable_json: true") from None

    def _announce_restoration(self) -> None:
        if self._dry_run:
            _logger.info("This is a dry run, which sets nothing.")
            return
        all_indices = range(len(self._slice_names))
        _logger.info(
            "At the end or on a fault, this restores the scenario's quotas:%s", self._describe_quotas(all_indices)
        )
        if self._dedicated_names:
            _logger.warning("It cannot restore the dedicated PRBs of %s.", ", ".join(self._dedicated_names))

    def _describe_quotas(self, slice_indices: Sequence[int]) -> str:
        """Return a line for each of some slices, with its original quota."""
        return "".join(
            f"\n  {self._slice_names[index]} ({self._slice_map.slice_ids[index]}): "
            f"min {self._original_ratios[index].min}%, max {self._original_ratios[index].max}%"
            for index in slice_indices
        )

    def _control_until(self, connection: GnbConnection, end_time_s: float) -> None:
        """Act on each report. During a fault of the metrics the quotas are restored, and a valid report ends it."""
        monitor = MetricsMonitor(self._timeout_s, self._policy.period_ms)
        fault: MetricsError | None = None
        fault_time_s = math.inf
        while time.monotonic() < min(end_time_s, self._stop_time_s, fault_time_s + self._retry_s):
            try:
                report = monitor.select_report(connection.receive_notifications(_POLL_INTERVAL_S))
            except MetricsError as error:
                if fault is None:
                    fault = error
                    fault_time_s = time.monotonic()
                    _logger.warning("Pausing for up to %g s: %s.", self._retry_s, error)
                    self._policy.reset()
                    self._restore_on(connection)
                continue
            if report is not None:
                if fault is not None:
                    _logger.info("Resuming: the metrics are valid again.")
                fault = None
                fault_time_s = math.inf
                self._handle_report(connection, report)
        if fault is not None:
            raise fault

    def _handle_report(self, connection: GnbConnection, report: MetricsMessage) -> None:
        self._slice_map.reload_if_changed()
        features, ratios = self._policy.decide_ratios(report, self._slice_map.find_slices, self._writer.ratios)
        if not self._dry_run:
            self._writer.set_ratios(connection, ratios)

        ues_by_slice: list[list[UeMetrics]] = [[] for _ in self._slice_names]
        unknown_rntis = set()
        for ue in report.ues:
            slice_indices = self._slice_map.find_slices(ue)
            for slice_index in slice_indices:
                ues_by_slice[slice_index].append(ue)
            if not slice_indices:
                unknown_rntis.add(ue.rnti)
        if new_rntis := sorted(unknown_rntis - self._unknown_rntis):
            _logger.warning("The slice map lacks these UEs, so they are ignored: %s.", ", ".join(map(hex, new_rntis)))
        self._unknown_rntis = unknown_rntis
        kind: Literal["set", "dry-run"] = "dry-run" if self._dry_run else "set"
        self._on_event(ControlEvent(kind, ratios, features, ues_by_slice, len(unknown_rntis)))

    def _restore_on(self, connection: GnbConnection) -> None:
        """Make one attempt to restore the quotas, if any were changed."""
        if self._writer.changed_indices:
            self._writer.restore_ratios(connection)
            _logger.info("Restored the scenario's quotas.")
            self._on_event(ControlEvent("restored", self._original_ratios))

    def _restore_quotas(self) -> bool:
        """Try to restore the quotas for `retry_s`, or for `timeout_s` after a request to stop. Return the success."""
        start_time_s = time.monotonic()
        attempt_count = 0
        while self._writer.changed_indices:
            try:
                self._connection = self._connection or GnbConnection(self._url, self._timeout_s)
                self._restore_on(self._connection)
            except (ConnectionLostError, CommandError) as error:
                if isinstance(error, ConnectionLostError):
                    self._disconnect()
                attempt_count += 1
                end_time_s = min(start_time_s + self._retry_s, max(start_time_s, self._stop_time_s) + self._timeout_s)
                remaining_s = end_time_s - time.monotonic()
                # The first attempt may only have found that an old connection is dead.
                if remaining_s <= 0 and attempt_count > 1:
                    description = self._describe_quotas(sorted(self._writer.changed_indices))
                    _logger.error(
                        "Could not restore the quotas: %s. Set these, or restart the gNB:%s", error, description
                    )
                    return False
                if attempt_count == 2:
                    _logger.warning("Cannot restore the quotas yet: %s. Retrying for %.0f s.", error, remaining_s)
                time.sleep(_RETRY_INTERVAL_S)
        return True

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
