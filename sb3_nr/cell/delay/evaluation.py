"""The delay paper's test procedure, which runs every scheduler on the same episodes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr.cell.delay.episodes import EpisodeBatch
from sb3_nr.cell.delay.model import DelayCell
from sb3_nr.cell.delay.schedulers import SCHEDULERS, DelayScheduler

FIRST_TEST_SEED = 1_000_000
"""The seed of the first test episode. It is far above the seeds that are common in training."""

_MAX_VALUES_PER_BATCH = 2**23  # Limits the memory of the episodes that run together.


def _schedule_with_model(model: Any, episodes: EpisodeBatch, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the deterministic actions of an SB3 model, which may be recurrent."""
    hidden_state = None
    while True:
        episode_starts = np.full(episodes.size, episodes.step == 0)
        observations = episodes.observations[episodes.step].copy()
        actions, hidden_state = model.predict(
            observations, state=hidden_state, episode_start=episode_starts, deterministic=True
        )
        yield actions


def _resolve_scheduler(scheduler: Any) -> DelayScheduler:
    if isinstance(scheduler, str):
        if scheduler not in SCHEDULERS:
            raise InputError(
                f"unknown scheduler {scheduler!r}: choose from {', '.join(SCHEDULERS)}, or pass a loaded model"
            )
        return SCHEDULERS[scheduler]
    if hasattr(scheduler, "predict"):
        return partial(_schedule_with_model, scheduler)
    return scheduler


def evaluate(
    scheduler: Any, cell: DelayCell | None = None, n_episodes: int = 1000, first_seed: int = FIRST_TEST_SEED
) -> dict[str, np.ndarray]:
    """Run a scheduler on the episodes that NRDelay-v0 gives for `reset(seed=first_seed + i)`.

    :param scheduler: A name in `SCHEDULERS`, a `DelayScheduler`, or a model with Stable-Baselines3's `predict`.
    :param cell: The cell's parameters. By default, the paper's.
    :param n_episodes: The number of episodes.
    :param first_seed: The seed of the first episode.
    :return: The metrics of `EpisodeBatch.compute_metrics`, each with one value for each episode.
    """
    if n_episodes < 1:
        raise InputError(f"n_episodes must be at least 1, not {n_episodes}")
    generate_actions = _resolve_scheduler(scheduler)
    if cell is None:
        cell = DelayCell()
    # The second term is for the schedulers that evaluate every action.
    values_per_episode = cell.episode_steps * cell.observation_size + cell.n_actions * cell.n_ues
    batch_size = max(1, _MAX_VALUES_PER_BATCH // values_per_episode)
    seeds = range(first_seed, first_seed + n_episodes)
    scheduler_rng = np.random.default_rng([first_seed, 1])  # The 1 separates this stream from the first episode's.
    batch_metrics = []
    for start in range(0, n_episodes, batch_size):
        episodes = EpisodeBatch(cell, [np.random.default_rng(seed) for seed in seeds[start : start + batch_size]])
        action_iterator = generate_actions(episodes, scheduler_rng)
        while not episodes.is_finished:
            episodes.apply_actions(next(action_iterator))
        batch_metrics.append(episodes.compute_metrics())
    return {name: np.concatenate([metrics[name] for metrics in batch_metrics]) for name in batch_metrics[0]}
