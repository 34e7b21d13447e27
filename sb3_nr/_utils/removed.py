"""The schedulers and envs that were removed, and the errors that name their replacements."""

from sb3_nr._utils.errors import InputError

_REPLACEMENT_BY_ENV_ID = {"NRCell-v0": "NRQoS-v0"}  # saved models of these envs load and predict, but cannot schedule
_REPLACEMENT_BY_SCHEDULER = {"plan": "learned"}


def check_scheduler_not_removed(name: str) -> None:
    """Raise an `InputError` that names the replacement of a removed scheduler.

    :param name: The name that the user gave.
    """
    if name in _REPLACEMENT_BY_SCHEDULER:
        raise InputError(f"the scheduler {name!r} was removed; use {_REPLACEMENT_BY_SCHEDULER[name]!r} instead")


def check_env_not_removed(env_id: str | None, model_path: object = None, **_env_kwargs: object) -> None:
    """Raise an `InputError` that names the replacement of a removed env. This is also that env's Gymnasium entry point.

    :param env_id: A Gymnasium id, or None if it is unknown.
    :param model_path: The model that was trained on that env, if the user gave one.
    """
    if env_id not in _REPLACEMENT_BY_ENV_ID:
        return
    replacement_id = _REPLACEMENT_BY_ENV_ID[env_id]
    if model_path is None:
        raise InputError(f"the env {env_id} was removed; use {replacement_id} instead")
    raise InputError(
        f"{model_path}: was trained on {env_id}, which was removed; "
        f"use the scheduler 'learned' or a model of {replacement_id} instead"
    )
