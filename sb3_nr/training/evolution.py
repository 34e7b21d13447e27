"""Evolution strategies with mirrored sampling and rank-based fitness shaping (Salimans et al., 2017)."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from joblib import delayed

from sb3_nr._utils.processes import create_worker_pool

Weights = dict[str, np.ndarray]
"""A model's arrays by name."""

Fitness = Callable[[Weights, int], float]
"""Scores weights on the problem set with a given index. A higher score is better, and an index fixes the problems."""

_MAX_SCORE_DIFFERENCE = 1.0  # Limits the influence of one mirrored pair on the gradient.
# The momentum is an exponential moving average of the gradient, with these two weights.
_MOMENTUM_DECAY = 0.8
_GRADIENT_WEIGHT = 0.2
_LEARNING_RATE_DECAY = 0.9  # The fraction by which the learning rate falls over a run.


def evolve_weights(
    initial_weights: Mapping[str, np.ndarray],
    fitness: Fitness,
    generations: int,
    *,
    pair_count: int = 16,
    noise_std: float = 0.05,
    learning_rate: float = 0.02,
    problems_per_pair: bool = False,
    seed: int = 0,
    workers: int = 1,
) -> Iterator[tuple[Weights, float]]:
    """Maximise a fitness function, and yield the weights and the population's mean fitness after each generation.

    :param initial_weights: The starting point. Only its floating-point arrays are optimised.
    :param fitness: The function to maximise.
    :param generations: The number of updates.
    :param pair_count: The number of mirrored pairs of perturbations in a generation.
    :param noise_std: The standard deviation of a perturbation of each weight.
    :param learning_rate: The initial step size, which falls linearly to a tenth of this value.
    :param problems_per_pair: If false, a generation is scored on one problem set, and perturbations are weighted by
        rank. If true, each pair has a separate problem set, and is weighted by the difference of its two scores. That
        suits problems that vary widely, and rare failures that ranks would not reflect.
    :param seed: The seed of the perturbations.
    :param workers: The number of parallel workers, which does not affect the result. They are processes with
        `problems_per_pair`. Otherwise they are threads, which help only if `fitness` releases the GIL.
    """
    float_names = [name for name, array in initial_weights.items() if array.dtype.kind == "f"]
    split_indices = np.cumsum([initial_weights[name].size for name in float_names])[:-1]

    def unflatten_weights(vector: np.ndarray) -> Weights:
        weights = dict(initial_weights)
        for name, values in zip(float_names, np.split(vector.astype(np.float32), split_indices), strict=True):
            weights[name] = values.reshape(initial_weights[name].shape)
        return weights

    rng = np.random.default_rng(seed)
    mean_vector = np.concatenate([initial_weights[name].ravel() for name in float_names]).astype(np.float64)
    momentum = np.zeros_like(mean_vector)
    with create_worker_pool(workers, prefer="processes" if problems_per_pair else "threads") as parallel:
        for generation in range(generations):
            noise = rng.standard_normal((pair_count, len(mean_vector)))
            perturbations = np.concatenate([noise, -noise])
            population = mean_vector + noise_std * perturbations
            if problems_per_pair:
                problem_indices = [generation * pair_count + pair_index for pair_index in range(pair_count)] * 2
            else:
                problem_indices = [generation] * len(population)
            calls = (
                delayed(fitness)(unflatten_weights(vector), problem_index)
                for vector, problem_index in zip(population, problem_indices, strict=True)
            )
            scores = np.array(parallel(calls))

            utilities = _compute_pair_differences(scores) if problems_per_pair else _compute_centered_ranks(scores)
            gradient = utilities @ perturbations
            utility_norm = np.linalg.norm(utilities)
            if utility_norm > 0:
                gradient /= utility_norm
            momentum = _MOMENTUM_DECAY * momentum + _GRADIENT_WEIGHT * gradient
            step_size = learning_rate * (1 - _LEARNING_RATE_DECAY * generation / generations)
            mean_vector = mean_vector + step_size * momentum
            yield unflatten_weights(mean_vector), float(scores.mean())


def _compute_pair_differences(scores: np.ndarray) -> np.ndarray:
    """Return each score minus that of its mirrored perturbation, clipped."""
    mirrored_scores = np.roll(scores, len(scores) // 2)
    return np.clip(scores - mirrored_scores, -_MAX_SCORE_DIFFERENCE, _MAX_SCORE_DIFFERENCE)


def _compute_centered_ranks(scores: np.ndarray) -> np.ndarray:
    """Return the ranks, scaled to (-1, 1) with a mean of 0. Equal scores get equal ranks."""
    return np.sign(scores[:, None] - scores).mean(axis=1)
