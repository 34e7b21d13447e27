"""The trained models that come with the package."""

from pathlib import Path

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.removed import check_env_not_removed

_MODEL_DIRECTORY = Path(__file__).parents[1] / "models"


def pretrained(env_id: str) -> Path:
    """Return the path of the shipped Stable-Baselines3 zip for an env.

    :param env_id: The Gymnasium id of the env on which the model was trained.
    """
    check_env_not_removed(env_id)
    models = {path.stem: path for path in sorted(_MODEL_DIRECTORY.glob("*.zip"))}
    if env_id not in models:
        raise InputError(f"no model is shipped for {env_id!r}; there are models for {', '.join(models)}")
    return models[env_id]
