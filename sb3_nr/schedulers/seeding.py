"""Keeps a run reproducible when a user's scheduler samples from the global random generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr.schedulers.registry import SchedulerKind
from sb3_nr.schedulers.user_code import SchedulerSpec, find_model_or_callable

_NUMPY_SEED_COUNT = 2**32  # `np.random.seed` takes 32 bits
_TORCH_SEED_COUNT = 2**64


def check_seed(seed: int) -> int:
    """Return a seed as an `int`, or raise an `InputError` if it is not a non-negative integer.

    :param seed: The value that the user gave.
    """
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed: must be a non-negative integer, not {seed!r}")
    return int(seed)


@contextmanager
def seed_global_generators(kind: SchedulerKind, scheduler: SchedulerSpec | None, seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch inside the `with` block, and restore them after it.

    :param kind: The schedulers for the scenario. A built-in one uses no global generator, so nothing is seeded for it.
    :param scheduler: The scheduler of the run, or None for the default.
    :param seed: The seed of the run.
    """
    with ExitStack() as restore_stack:
        if scheduler is not None and not kind.is_builtin(scheduler):
            _seed_generators(seed, restore_stack)  # the scheduler's module may sample while it is imported
            find_model_or_callable(scheduler, kind.builtin)
            _seed_generators(seed, restore_stack)  # that module may have imported torch
        yield


def _seed_generators(seed: int, restore_stack: ExitStack) -> None:
    restore_stack.callback(random.setstate, random.getstate())
    random.seed(seed)
    restore_stack.callback(np.random.set_state, np.random.get_state())
    np.random.seed(seed % _NUMPY_SEED_COUNT)
    torch = sys.modules.get("torch")
    if torch is not None:
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            restore_stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed % _TORCH_SEED_COUNT)
