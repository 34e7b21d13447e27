"""Checks of a MaskedDQN's hyperparameters, policy class and envs."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.candidates import CANDIDATES_KEY, CandidatePolicy
from sb3_nr.masked_dqn.masks import MASK_KEY, has_mask_entry
from sb3_nr.masked_dqn.policies import MaskedPolicy

# By hyperparameter: the test of a value, and the description of the valid values.
_CONSTRAINTS: dict[str, tuple[Any, str]] = {
    "loss": (lambda value: value in ("huber", "mse"), "'huber' or 'mse'"),
    "n_steps": (lambda value: value >= 1, "at least 1"),
    "buffer_size": (lambda value: value >= 1, "at least 1"),
    "batch_size": (lambda value: value >= 1, "at least 1"),
    "max_episodes": (lambda value: value is None or value >= 1, "at least 1, or None"),
    "max_grad_norm": (lambda value: value is None or value > 0, "positive, or None for no clipping"),
    "exploration_decay": (lambda value: value is None or 0 < value <= 1, "in (0, 1]"),
    "exploration_decay_unit": (lambda value: value in ("episode", "step"), "'episode' or 'step'"),
    "prioritized_replay_alpha": (lambda value: 0 <= value <= 1, "in [0, 1]"),
    "prioritized_replay_beta": (lambda value: 0 <= value <= 1, "in [0, 1]"),
}


def validate_hyperparameters(model: Any) -> None:
    """Raise `InputError` for the first hyperparameter that is out of range.

    :param model: A MaskedDQN
    """
    for name, (is_valid, description) in _CONSTRAINTS.items():
        value = getattr(model, name)
        if not is_valid(value):
            raise InputError(f"{name} must be {description}, not {value!r}.")


def resolve_policy_class(policy: Any, aliases: dict[str, Any], algorithm_name: str) -> type[DQNPolicy]:
    """Return the class that the argument `policy` denotes, or raise `InputError` if the algorithm cannot use it.

    :param policy: An alias or a class
    :param aliases: The algorithm's policy classes, by alias
    :param algorithm_name: The name of the algorithm
    """
    policy_class = aliases.get(policy) if isinstance(policy, str) else policy
    if isinstance(policy_class, type) and issubclass(policy_class, DQNPolicy):
        # A class that was written for SB3's DQN has no `algorithm_name`, and runs as a `MaskedPolicy`.
        policy_algorithm_name = getattr(policy_class, "algorithm_name", MaskedPolicy.algorithm_name)
        if policy_algorithm_name == algorithm_name:
            return policy_class
    raise InputError(
        f"policy must be one of {', '.join(aliases)}, or a policy class for {algorithm_name}, not {policy!r}."
    )


def validate_normalization(vec_normalize: VecNormalize | None, policy: MaskedPolicy) -> None:
    """Raise `InputError` if `VecNormalize` would change an observation entry that must stay unnormalized.

    :param vec_normalize: The wrapper of the training env, if any
    :param policy: The policy
    """
    if vec_normalize is None or not vec_normalize.norm_obs:
        return
    raw_keys = {MASK_KEY, CANDIDATES_KEY} if isinstance(policy, CandidatePolicy) else {MASK_KEY}
    normalized_keys = sorted(raw_keys.intersection(vec_normalize.norm_obs_keys or ()))
    if normalized_keys:
        raise InputError(f"VecNormalize must not normalize {normalized_keys}. Remove them from `norm_obs_keys`.")


def validate_evaluation_env(evaluation_env: VecEnv, training_normalize: VecNormalize | None) -> None:
    """Raise `InputError` if an `EvalCallback` could not copy the normalization statistics to its env.

    :param evaluation_env: The callback's env
    :param training_normalize: The `VecNormalize` of the training env, if any
    """
    evaluation_normalize = unwrap_vec_normalize(evaluation_env)
    if evaluation_normalize is None or training_normalize is None or not training_normalize.norm_obs:
        return
    if has_mask_entry(training_normalize.observation_space) != has_mask_entry(evaluation_normalize.observation_space):
        raise InputError(
            "VecNormalize cannot share its statistics unless `MaskObservation` wraps both the training env "
            "and the evaluation env, or neither. An `EvalCallback` does not need that wrapper."
        )


def requires_resize(env: VecEnv, policy_class: Any, observation_space: Any, action_space: Any) -> bool:
    """Return whether an env's spaces differ from a model's, in a way that the policy supports.

    :param env: The new env
    :param policy_class: The class of the model's policy
    :param observation_space: The model's observation space
    :param action_space: The model's action space
    :raises InputError: If the spaces differ, and the policy does not support the env's
    """
    if env.observation_space == observation_space and env.action_space == action_space:
        return False
    if issubclass(policy_class, MaskedPolicy) and policy_class.supports_resize(
        observation_space, env.observation_space
    ):
        return True
    model_spaces = f"{_describe_space(observation_space)} and actions {action_space}"
    env_spaces = f"{_describe_space(env.observation_space)} and actions {env.action_space}"
    if env_spaces == model_spaces:
        env_spaces = "other bounds or data types"
    message = f"The model does not fit this env. It was trained on observations {model_spaces}, "
    message += f"but the env has {env_spaces}."
    if has_mask_entry(observation_space) != has_mask_entry(env.observation_space):
        message += " `MaskObservation`, which the zoo applies, must wrap both envs or neither."
    raise InputError(message)


def _describe_space(space: spaces.Space) -> str:
    """Return a short description of a space. The `repr` of a Box includes every bound."""
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key}: {_describe_space(entry)}" for key, entry in space.spaces.items()) + "}"
    return f"Box{space.shape}" if isinstance(space, spaces.Box) else str(space)
