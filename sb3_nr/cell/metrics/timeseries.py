"""Metrics over time, in a fixed amount of memory."""

from collections.abc import Mapping

import numpy as np

MAX_POINTS = 2048


class TimeSeries:
    """Named metrics with one point for each step. Beyond MAX_POINTS, neighbouring points are merged in pairs.

    A merged point holds the minimum of a metric whose name ends in `_min`, and the mean of any other.

    :param step_ms: The duration of a slot or window.
    """

    def __init__(self, step_ms: float) -> None:
        self._step_ms = step_ms
        self._step_count = 0
        self._steps_per_point = 1
        self._points: dict[str, np.ndarray] = {}  # each point's minimum or sum

    def extend(self, metrics: Mapping[str, np.ndarray]) -> None:
        """Append the next steps.

        :param metrics: For each metric, one value per step. Every call must give the same names.
        """
        step_count = self._step_count + len(next(iter(metrics.values())))
        # The attributes change only at the end, so that Ctrl-C does not leave the metrics at different lengths.
        points = {name: self._points.get(name, _create_empty_points(name)).copy() for name in metrics}
        steps_per_point = self._steps_per_point
        while step_count > steps_per_point * MAX_POINTS:
            steps_per_point *= 2
            for name, values in points.items():
                points[name] = _create_empty_points(name)
                _get_reduction(name).at(points[name], np.arange(MAX_POINTS) // 2, values)
        point_indices = np.arange(self._step_count, step_count) // steps_per_point
        for name, values in metrics.items():
            _get_reduction(name).at(points[name], point_indices, np.asarray(values, float))
        self._points = points
        self._steps_per_point = steps_per_point
        self._step_count = step_count

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return the start of each point as `time_ms`, and the points of each metric."""
        start_steps = np.arange(0, self._step_count, self._steps_per_point)
        step_counts = np.diff(start_steps, append=self._step_count)
        columns = {"time_ms": start_steps * self._step_ms}
        for name, points in self._points.items():
            values = points[: len(start_steps)]
            columns[name] = values.copy() if _is_minimum(name) else values / step_counts
        return columns


def _is_minimum(name: str) -> bool:
    return name.endswith("_min")


def _get_reduction(name: str) -> np.ufunc:
    return np.fmin if _is_minimum(name) else np.add


def _create_empty_points(name: str) -> np.ndarray:
    return np.full(MAX_POINTS, np.nan if _is_minimum(name) else 0.0)
