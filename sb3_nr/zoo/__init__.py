"""Registers sb3-nr's algorithms with an unmodified rl_zoo3.

The import hook calls `add_algorithms` and `extend_experiment_manager` with the zoo's modules. This package must not
import the zoo at module level, since that would re-enter the hook.
"""

from importlib import import_module
from types import ModuleType


def register() -> None:
    """Register the algorithms with the zoo explicitly, for interpreters that read no startup files. Idempotent."""
    add_algorithms(import_module("rl_zoo3"))
    extend_experiment_manager(import_module("rl_zoo3.exp_manager"))


def add_algorithms(rl_zoo3: ModuleType) -> None:
    """Add the algorithms to the zoo's `ALGOS`, which `train` and `enjoy` share. Existing entries are kept.

    :param rl_zoo3: The module `rl_zoo3`.
    """
    from sb3_nr.zoo.algorithms import ALGORITHMS, replace_frame_stack_class

    replace_frame_stack_class(rl_zoo3.utils)  # for `enjoy`
    for name, algorithm in ALGORITHMS.items():
        rl_zoo3.ALGOS.setdefault(name, algorithm)


def extend_experiment_manager(exp_manager: ModuleType) -> None:
    """Add the configs, search spaces, defaults and checkpoints of the algorithms to the zoo's training.

    :param exp_manager: The module `rl_zoo3.exp_manager`.
    """
    from sb3_nr.zoo import algorithms, checkpoints, experiments, tuning

    algorithms.replace_frame_stack_class(exp_manager)
    tuning.add_search_spaces(exp_manager.HYPERPARAMS_SAMPLER, exp_manager.HYPERPARAMS_CONVERTER)
    experiments.install_extensions(exp_manager.ExperimentManager, exp_manager.ALGOS)
    checkpoints.install_checkpointing(exp_manager.ExperimentManager)
