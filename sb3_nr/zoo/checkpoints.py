"""Checkpoints for zoo runs: the model is saved periodically, and SIGTERM is handled like Ctrl-C."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_nr._utils.files import write_atomically
from sb3_nr._utils.signals import CheckpointTimer, interrupt_on_sigterm
from sb3_nr.zoo.algorithms import ALGORITHMS


class _CheckpointCallback(BaseCallback):
    """Save periodically to the paths of a finished run, where `enjoy` and `-i` look for the model."""

    def __init__(self, manager: Any) -> None:
        super().__init__()
        self._model_path = Path(manager.save_path, f"{manager.env_name}.zip")
        self._vec_normalize_path = Path(manager.params_path, "vecnormalize.pkl")
        self._timer = CheckpointTimer()

    def _on_step(self) -> bool:
        if self._timer.is_due():
            self._save_checkpoint()
        return True

    def _save_checkpoint(self) -> None:
        vec_normalize = self.model.get_vec_normalize_env()
        if vec_normalize is not None:
            with write_atomically(self._vec_normalize_path) as temporary_path:
                vec_normalize.save(str(temporary_path))
        with write_atomically(self._model_path) as temporary_path, temporary_path.open("wb") as file:
            self.model.save(file)


def add_checkpoint_callback(manager: Any) -> None:
    """Add periodic checkpoints to a run, unless it has them.

    :param manager: The run's `ExperimentManager`.
    """
    if not any(isinstance(callback, _CheckpointCallback) for callback in manager.callbacks):
        manager.callbacks.append(_CheckpointCallback(manager))


def install_checkpointing(manager_class: Any) -> None:
    """Wrap the zoo's training and tuning methods, both of which save their state on KeyboardInterrupt. Idempotent.

    :param manager_class: The zoo's `ExperimentManager` class.
    """
    if "_sb3_nr_checkpointing_installed" in vars(manager_class):
        return
    manager_class._sb3_nr_checkpointing_installed = True
    manager_class.learn = _wrap_with_checkpointing(manager_class.learn)
    manager_class.hyperparameters_optimization = _wrap_with_checkpointing(manager_class.hyperparameters_optimization)


def _wrap_with_checkpointing(original_method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original_method)
    def wrapper(manager: Any, *args: Any, **kwargs: Any) -> None:
        if manager.algo not in ALGORITHMS:
            return original_method(manager, *args, **kwargs)
        if not manager.optimize_hyperparameters:
            add_checkpoint_callback(manager)
        with interrupt_on_sigterm():
            return original_method(manager, *args, **kwargs)

    return wrapper
