"""The schedulers that the delay paper's reproduction compares, and the container of their results."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_nr.evaluation.statistics import Estimate, estimate_mean

# The agents' labels in the report.
RECURRENT_AGENT = "RecurrentDQN"
ALGORITHM_1_AGENT = "RecurrentDQN, Algorithm 1's update"
MLP_AGENT = "MaskedDQN (no LSTM)"
PRETRAINED_AGENT = "Shipped model (longer training)"

# The other schedulers: each label in the report, with its name in `sb3_nr.cell.delay.SCHEDULERS`.
PAPER_BASELINES = {"Round robin": "round-robin", "Max-CQI": "max-cqi", "PF": "pf"}
ADDED_BASELINES = {
    "Max-CQI, random ties": "max-cqi-random-ties",
    "MaxWeight": "max-weight",
    "M-LWDF": "m-lwdf",
    "EXP/PF": "exp-pf",
}
EXHAUSTIVE_SCHEDULERS = {"Best next step": "best-next-step", "Optimum": "optimal"}
CLASSICAL_SCHEDULERS = PAPER_BASELINES | ADDED_BASELINES | EXHAUSTIVE_SCHEDULERS


@dataclass
class DelayResults:
    """The results of the jobs that succeeded. A scheduler that the reproduction does not train has the seed None.

    :param training_curves: The value of each training job, by label and training seed.
    :param test_metrics: The result of `sb3_nr.cell.delay.evaluate`, by label and training seed.
    :param lower_bound: Value iteration's lower bound on the mean delay, in steps.
    """

    training_curves: dict[str, dict[int | None, Mapping[str, Any]]] = field(default_factory=dict)
    test_metrics: dict[str, dict[int | None, dict[str, np.ndarray]]] = field(default_factory=dict)
    lower_bound: float | None = None

    def compute_mean(self, label: str, metric: str) -> float:
        """Compute a metric's mean over all training seeds and test episodes.

        :param label: The scheduler.
        :param metric: A key of the test metrics.
        """
        return float(self._stack_samples(label, metric).mean())

    def estimate_mean(self, label: str, metric: str) -> Estimate:
        """Estimate a metric's mean with a 95% interval: over training seeds if there are several, else over episodes.

        :param label: The scheduler.
        :param metric: A key of the test metrics.
        """
        return _estimate_over_seeds(self._stack_samples(label, metric))

    def estimate_difference(self, label: str, baseline_label: str, metric: str) -> Estimate:
        """Estimate the mean paired difference between two schedulers, with an interval as in `estimate_mean`.

        :param label: The scheduler.
        :param baseline_label: The scheduler whose metric is subtracted.
        :param metric: A key of the test metrics.
        """
        baseline_samples = self._stack_samples(baseline_label, metric)
        if list(self.test_metrics[baseline_label]) != list(self.test_metrics[label]):
            # The training seeds differ, so only the episodes can be paired.
            baseline_samples = baseline_samples.mean(axis=0)
        return _estimate_over_seeds(self._stack_samples(label, metric) - baseline_samples)

    def _stack_samples(self, label: str, metric: str) -> np.ndarray:
        """Return a metric's values by (training seed, test episode)."""
        return np.array([metrics[metric] for metrics in self.test_metrics[label].values()])


def _estimate_over_seeds(samples: np.ndarray) -> Estimate:
    if len(samples) > 1:
        return estimate_mean(samples.mean(axis=1))
    return estimate_mean(samples[0])
