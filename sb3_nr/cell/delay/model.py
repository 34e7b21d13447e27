"""The parameters of the delay paper's cell. The defaults are those of its section IV-A."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr.nr import MAX_PRBS

# The columns of one UE's part of the observation (eq. 12). The B capacities start at FIRST_CAPACITY_COLUMN.
ARRIVALS_COLUMN = 0
QUEUE_COLUMN = 1
DELAY_COLUMN = 2
FIRST_CAPACITY_COLUMN = 3

MAX_ACTIONS = 65_536
MAX_BITS = 1_000_000  # A sum of a few such values is exact in a float32 observation.
MAX_QUEUE_BITS = 10 * MAX_BITS  # Also exact in float32.
MAX_EPISODE_VALUES = 2**25  # An episode is sampled at once, so this limits its memory.

_MIN_PROBABILITY = 1e-15  # Less probable values are removed from a distribution.
_PROBABILITY_SUM_TOLERANCE = 1e-6
# A Poisson distribution is truncated this many standard deviations, plus this many bits, from its mean.
_POISSON_RANGE_STDS = 9
_POISSON_RANGE_MARGIN_BITS = 20
_DISTRIBUTION_FORMS = (
    "an integer number of bits, {'poisson': mean}, {'uniform': [lowest, highest]} "
    "or {'values': [...], 'probabilities': [...]}"
)

DistributionSpec = int | Mapping[str, Any]
"""A distribution as the user writes it. `DelayCell` lists the forms."""

_DEFAULT_ARRIVALS: tuple[DistributionSpec, ...] = ({"poisson": 8}, {"uniform": [6, 10]})  # UEs alternate.
_DEFAULT_CAPACITIES: DistributionSpec = {"uniform": [2, 5]}


def _check_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InputError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}")
    return int(value)


def _check_number(name: str, value: Any, maximum: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= maximum:
        raise InputError(f"{name} must be a number from 0 to {maximum:,}, not {value!r}")
    return float(value)


@dataclass(frozen=True)
class Distribution:
    """A discrete distribution of a number of bits.

    :param values: The possible numbers of bits, in ascending order.
    :param probabilities: The probability of each value.
    """

    values: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def parse(cls, name: str, spec: DistributionSpec) -> Distribution:
        """Create a distribution from its specification.

        :param name: The argument's name, for error messages.
        :param spec: One of the forms that `DelayCell` lists.
        """
        match spec:
            case Integral():
                values = np.array([_check_integer(name, spec, 0, MAX_BITS)])
                weights = np.ones(1)
            case {"poisson": mean, **extra_keys} if not extra_keys:
                values, weights = _compute_poisson_pmf(_check_number(f"{name}: the Poisson mean", mean, MAX_BITS))
            case {"uniform": [lowest, highest], **extra_keys} if not extra_keys:
                lowest = _check_integer(f"{name}: the lowest value", lowest, 0, MAX_BITS)
                highest = _check_integer(f"{name}: the highest value", highest, lowest, MAX_BITS)
                values = np.arange(lowest, highest + 1)
                weights = np.ones(len(values))
            case {"values": [*listed_values], "probabilities": [*probabilities], **extra_keys} if not extra_keys:
                values = np.array([_check_integer(f"{name}: each value", bits, 0, MAX_BITS) for bits in listed_values])
                weights = np.array([_check_number(f"{name}: each probability", weight, 1) for weight in probabilities])
                if len(weights) != len(values) or abs(weights.sum() - 1) > _PROBABILITY_SUM_TOLERANCE:
                    raise InputError(
                        f"{name} needs one probability for each value, and they must add up to 1; it has "
                        f"{len(values)} values, and {len(weights)} probabilities with a sum of {weights.sum():.7g}"
                    )
            case _:
                raise InputError(f"{name} must be {_DISTRIBUTION_FORMS}, not {spec!r}")
        unique_values, inverse_indices = np.unique(values, return_inverse=True)
        unique_weights = np.bincount(inverse_indices, weights)
        is_possible = unique_weights > _MIN_PROBABILITY
        return cls(unique_values[is_possible], unique_weights[is_possible] / unique_weights[is_possible].sum())

    @cached_property
    def _cdf(self) -> np.ndarray:
        """The cumulative probabilities without the last, which rounding could put below 1."""
        return np.cumsum(self.probabilities)[:-1]

    @property
    def mean(self) -> float:
        """The expected number of bits."""
        return float(self.values @ self.probabilities)

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Evaluate the inverse CDF, which maps uniform random numbers to samples of this distribution.

        :param levels: Numbers in [0, 1), of any shape.
        """
        return self.values[self._cdf.searchsorted(levels, side="right")]


def _compute_poisson_pmf(mean: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of a truncated Poisson distribution, and their probabilities."""
    if mean == 0:
        return np.zeros(1, dtype=np.int64), np.ones(1)
    half_range = _POISSON_RANGE_STDS * math.sqrt(mean) + _POISSON_RANGE_MARGIN_BITS
    values = np.arange(max(0, int(mean - half_range)), int(mean + half_range))
    return values, np.exp([value * math.log(mean) - mean - math.lgamma(value + 1) for value in values])


def _parse_ue_distributions(
    name: str, specs: DistributionSpec | Sequence[DistributionSpec], ue_count: int
) -> list[Distribution]:
    """Return one distribution for each UE, from either one specification or a list of them."""
    if not isinstance(specs, list | tuple):
        return [Distribution.parse(name, specs)] * ue_count  # type: ignore[arg-type]
    if len(specs) != ue_count:
        raise InputError(
            f"{name} lists {len(specs)} distributions for {ue_count} UEs: give one for each UE, or one for all"
        )
    return [Distribution.parse(f"{name}[{ue_index}]", spec) for ue_index, spec in enumerate(specs)]


class DelayCell:
    """A cell in which UEs with FIFO queues share a few resource blocks (RBs).

    A distribution is an integer, ``{"poisson": mean}``, ``{"uniform": [lowest, highest]}`` or
    ``{"values": [...], "probabilities": [...]}``. Give one for all UEs, or a list with one for each UE.

    :param n_ues: The number of UEs, the paper's U.
    :param n_blocks: The number of RBs, the paper's B. The paper does not state it; 5 fits its results best.
    :param arrivals: The distribution of the bits that arrive in a step. By default, UEs alternate between Poisson(8)
        and uniform 6..10.
    :param capacities: The distribution of the bits that one RB can carry to the UE in a step. By default, uniform 2..5.
    :param max_queue: The queue limit in bits, the paper's Q_max. Arrivals beyond it are dropped.
    :param episode_steps: The episode length, the paper's T.
    """

    def __init__(
        self,
        n_ues: int = 2,
        n_blocks: int = 5,
        arrivals: DistributionSpec | Sequence[DistributionSpec] | None = None,
        capacities: DistributionSpec | Sequence[DistributionSpec] | None = None,
        max_queue: int = 100,
        episode_steps: int = 300,
    ) -> None:
        self.n_ues = _check_integer("n_ues", n_ues, 1, MAX_ACTIONS)
        self.n_blocks = _check_integer("n_blocks", n_blocks, 1, MAX_PRBS)
        self.n_actions: int = self.n_ues**self.n_blocks
        if self.n_actions > MAX_ACTIONS:
            raise InputError(
                f"n_ues={n_ues} and n_blocks={n_blocks} give {n_ues}^{n_blocks} actions, and the limit is "
                f"{MAX_ACTIONS:,}. Use NRQoS-v0 for larger cells: each of its actions selects one candidate."
            )
        self.max_queue = _check_integer("max_queue", max_queue, 1, MAX_QUEUE_BITS)
        self.observation_size = self.n_ues * (FIRST_CAPACITY_COLUMN + self.n_blocks)
        max_episode_steps = MAX_EPISODE_VALUES // self.observation_size
        self.episode_steps = _check_integer("episode_steps", episode_steps, 1, max_episode_steps)

        if arrivals is None:
            defaults = [Distribution.parse("arrivals", spec) for spec in _DEFAULT_ARRIVALS]
            self.arrivals = [defaults[ue_index % len(defaults)] for ue_index in range(self.n_ues)]
        else:
            self.arrivals = _parse_ue_distributions("arrivals", arrivals, self.n_ues)
        if capacities is None:
            capacities = _DEFAULT_CAPACITIES
        self.capacities = _parse_ue_distributions("capacities", capacities, self.n_ues)

        self.digit_weights = self.n_ues ** np.arange(self.n_blocks)
        """An action is `ue_indices @ digit_weights`, where `ue_indices[rb_index]` is the UE that gets that RB."""
