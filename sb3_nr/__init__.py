"""5G NR radio scheduling with Stable-Baselines3. Importing the package registers its Gymnasium envs."""

from importlib import import_module
from typing import Any

from gymnasium import register as _register_env

__version__ = "0.1.0"

_register_env("NRSlice-v0", "sb3_nr.envs.slice:NRSliceEnv", vector_entry_point="sb3_nr.envs.slice_batch:make_vector")
_register_env(
    "NRSlicePaper-v0",
    "sb3_nr.envs.slice:NRSliceEnv",
    vector_entry_point="sb3_nr.envs.slice_batch:make_vector",
    kwargs={
        "mask_late_slots": False,
        "max_prbs": 32,
        "scale_observation": False,
        "urgent_first": False,
        "success_reward": 5000.0,
    },
)
_register_env("NRSliceCandidates-v0", "sb3_nr.envs.slice_candidates:NRSliceCandidatesEnv")
_register_env("NRDelay-v0", "sb3_nr.envs.delay:NRDelayEnv", vector_entry_point="sb3_nr.envs.delay_batch:make_vector")
_register_env("NRQoS-v0", "sb3_nr.envs.qos:NRQoSEnv", vector_entry_point="sb3_nr.envs.qos:make_vector")
_register_env("NRQuota-v0", "sb3_nr.envs.quota:NRQuotaEnv", vector_entry_point="sb3_nr.envs.quota:make_vector")
_register_env("NRPower-v0", "sb3_nr.envs.power:NRPowerEnv", vector_entry_point="sb3_nr.envs.power:make_vector")
# A removed env stays registered, so that making it raises an error that names its replacement.
_register_env("NRCell-v0", "sb3_nr._utils.removed:check_env_not_removed", kwargs={"env_id": "NRCell-v0"})

# Imported on first use, so that scheduling never loads torch and training never loads the solver.
_MODULE_OF_EXPORT = {
    "CandidatePolicy": "masked_dqn",
    "GridPolicy": "grid_policy",
    "InputError": "_utils.errors",
    "MaskObservation": "masked_dqn",
    "MaskedDQN": "masked_dqn",
    "RankObservation": "envs.rank_observation",
    "RecurrentDQN": "recurrent_dqn",
    "SlicePolicy": "grid_policy",
    "VecSharedPolicy": "shared_policy",
    "as_scheduler": "schedulers.models",
    "capacity": "evaluation.capacity",
    "check": "slicing.grid.checker",
    "compare": "evaluation.comparison",
    "headroom": "schedulers.slicing",
    "load_scenario": "scenario",
    "make_vec_env": "zoo.vec_env",
    "parallel_env": "envs.power_parallel",
    "pretrained": "_utils.pretrained",
    "random_scenario": "scenario.slicing_generator",
    "register": "zoo",
    "schedule": "schedulers.slicing",
    "simulate": "evaluation.simulation",
}
__all__ = list(_MODULE_OF_EXPORT)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF_EXPORT[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
