"""Search spaces for the zoo's `-optimize`. They leave the config's `policy_kwargs` unchanged."""

from typing import Any


def sample_masked_dqn_params(
    trial: Any, n_actions: int, n_envs: int, additional_args: dict[str, Any]
) -> dict[str, Any]:
    """Sample the hyperparameters of MaskedDQN.

    :param trial: The Optuna trial.
    :param n_actions: Unused. The zoo passes it to every sampler.
    :param n_envs: Unused. The zoo passes it to every sampler.
    :param additional_args: Unused. The zoo passes it to every sampler.
    :return: Keyword arguments for the constructor.
    """
    trial.suggest_int("batch_size_pow", 5, 9)
    return _sample_common_params(trial)


def sample_recurrent_dqn_params(
    trial: Any, n_actions: int, n_envs: int, additional_args: dict[str, Any]
) -> dict[str, Any]:
    """Sample the hyperparameters of RecurrentDQN.

    :param trial: The Optuna trial.
    :param n_actions: Unused. The zoo passes it to every sampler.
    :param n_envs: Unused. The zoo passes it to every sampler.
    :param additional_args: Unused. The zoo passes it to every sampler.
    :return: Keyword arguments for the constructor.
    """
    trial.suggest_int("batch_size_pow", 3, 6)
    trial.suggest_int("sequence_length", 4, 40, log=True)
    trial.suggest_int("burn_in", 0, 10)
    return _sample_common_params(trial)


def _sample_common_params(trial: Any) -> dict[str, Any]:
    trial.suggest_float("one_minus_gamma", 0.001, 0.5, log=True)
    trial.suggest_float("learning_rate", 5e-5, 5e-3, log=True)
    trial.suggest_float("tau", 0.001, 0.1, log=True)
    trial.suggest_float("exploration_final_eps", 0.0, 0.1)
    trial.suggest_int("n_steps", 1, 5)
    trial.suggest_categorical("double_q", [False, True])
    return convert_dqn_params(trial.params)


def convert_dqn_params(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """Convert the parameters of a trial to keyword arguments for the constructor of either DQN.

    :param sampled_params: The trial's `params`.
    """
    hyperparams = dict(sampled_params)
    hyperparams["gamma"] = 1 - hyperparams.pop("one_minus_gamma")
    hyperparams["batch_size"] = 2 ** hyperparams.pop("batch_size_pow")
    hyperparams["target_update_interval"] = 1  # the range of `tau` assumes a soft update at every step
    return hyperparams


def add_search_spaces(samplers: dict[str, Any], converters: dict[str, Any]) -> None:
    """Register a sampler and a converter for each algorithm. Existing entries are kept.

    :param samplers: The zoo's `HYPERPARAMS_SAMPLER`.
    :param converters: The zoo's `HYPERPARAMS_CONVERTER`.
    """
    for name, sampler, converter in (
        ("maskeddqn", sample_masked_dqn_params, convert_dqn_params),
        ("recurrentdqn", sample_recurrent_dqn_params, convert_dqn_params),
        ("maskableppo", samplers["ppo"], converters["ppo"]),
    ):
        samplers.setdefault(name, sampler)
        converters.setdefault(name, converter)
