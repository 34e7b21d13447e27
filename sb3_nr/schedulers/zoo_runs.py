"""Loading the model of a zoo run as a scheduler, in the env that `rl_zoo3.enjoy` would create for it."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import yaml

import sb3_nr
from sb3_nr._jit.mlp import has_compiled_mlp
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import name_path_on_full_disk
from sb3_nr._utils.removed import check_env_not_removed
from sb3_nr.scenario import Scenario

# The files that the zoo writes to a run's parameter directory, which lies beside the model.
_ARGUMENTS_FILE = "args.yml"
_CONFIG_FILE = "config.yml"
_VEC_NORMALIZE_FILE = "vecnormalize.pkl"

_MASK_WRAPPER = "sb3_nr.zoo.algorithms.expose_mask"
_VEC_WRAPPER_KEYS = ("normalize", "frame_stack", "vec_env_wrapper")
_DQN_ALGORITHMS = ("maskeddqn", "recurrentdqn")
_SLICING_PAPER_ENV_IDS = ("NRSlice-v0", "NRSlicePaper-v0")


def load_zoo_run_scheduler(model_path: Path) -> Any:
    """Load the model of a zoo run as a scheduler that acts in the run's env, with its arguments and wrappers.

    :param model_path: The path of the model's zip.
    :return: A `ModelScheduler`. None if the model is not in a run's directory, or if it can act without its env.
    """
    parameter_directories = [
        path.parent for path in model_path.parent.glob(f"*/{_ARGUMENTS_FILE}") if path.with_name(_CONFIG_FILE).is_file()
    ]
    if len(parameter_directories) != 1:
        return None
    directory = parameter_directories[0]
    paths = [directory / name for name in (_ARGUMENTS_FILE, _CONFIG_FILE, _VEC_NORMALIZE_FILE)]
    run_files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    arguments = _read_zoo_yaml(directory / _ARGUMENTS_FILE)
    config = _read_zoo_yaml(directory / _CONFIG_FILE)
    algorithm_name = arguments["algo"]
    env_id = arguments["env"]

    is_paper_agent = algorithm_name in _DQN_ALGORITHMS and env_id in _SLICING_PAPER_ENV_IDS and not _has_windows(config)
    if (has_compiled_mlp(model_path) or is_paper_agent) and not _has_wrappers(config):
        return None
    if _is_enabled(config, "normalize") and _VEC_NORMALIZE_FILE not in run_files:
        raise InputError(
            f"{model_path}: was trained with `normalize`, but {directory / _VEC_NORMALIZE_FILE} is missing"
        )

    from gymnasium.envs.registration import load_env_creator, registry
    from rl_zoo3.utils import ALGOS

    from sb3_nr.schedulers.models import ModelScheduler, SerializedModel

    sb3_nr.register()
    check_env_not_removed(env_id, model_path)
    if env_id not in registry or not hasattr(load_env_creator(str(registry[env_id].entry_point)), "attach"):
        raise InputError(
            f"{model_path}: was trained on {env_id}, which is not one of sb3-nr's envs that take a scenario"
        )
    model = SerializedModel(ALGOS[algorithm_name], model_path.read_bytes())
    return ModelScheduler(str(model_path), model, partial(_make_run_env, env_id, run_files))


def _read_zoo_yaml(path: Path) -> dict[str, Any]:
    """Read an OrderedDict that the zoo saved, with scalars as strings. Unlike the zoo's loader, this runs no code."""
    try:
        document = yaml.load(path.read_bytes(), yaml.BaseLoader)
        return document if isinstance(document, dict) else dict(document[0])
    except (yaml.YAMLError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{path}: not in the zoo's YAML format ({error})") from error


def _is_enabled(config: dict[str, Any], key: str) -> bool:
    return config.get(key, "null") not in ("null", "false")


def _has_windows(config: dict[str, Any]) -> bool:
    """Return whether a run's episodes are runs of windows. `--env-kwargs` are merged into the saved config."""
    env_kwargs = config.get("env_kwargs")
    return isinstance(env_kwargs, dict) and _is_enabled(env_kwargs, "windows")


def _has_wrappers(config: dict[str, Any]) -> bool:
    """Return whether a run's config wraps the env in anything but the mask wrapper."""
    if config.get("env_wrapper", "null") not in ("null", [], [_MASK_WRAPPER]):
        return True
    return any(_is_enabled(config, key) for key in _VEC_WRAPPER_KEYS)


def _make_run_env(env_id: str, run_files: dict[str, bytes], scenario: Scenario) -> Any:
    """Create a run's env for `scenario`. It takes the contents of the files, so that it works on other machines."""
    from rl_zoo3.utils import create_test_env, get_saved_hyperparams

    sb3_nr.register()
    if os.getcwd() not in sys.path:  # the zoo imports the user's wrappers from the working directory
        sys.path.append(os.getcwd())
    with tempfile.TemporaryDirectory() as directory:
        for name, contents in run_files.items():
            with name_path_on_full_disk(directory):
                Path(directory, name).write_bytes(contents)
        config, _ = get_saved_hyperparams(directory, test_mode=True)
        arguments = yaml.load(run_files[_ARGUMENTS_FILE], yaml.UnsafeLoader)
        training_env_kwargs = arguments["env_kwargs"] or config.get("env_kwargs") or {}
        env_kwargs = training_env_kwargs | {"scenario": scenario, "render_mode": None}
        return create_test_env(env_id, stats_path=directory, hyperparams=config, env_kwargs=env_kwargs)
