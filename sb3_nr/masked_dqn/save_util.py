"""The zip files of MaskedDQN and RecurrentDQN: atomic writing, and the checks and replacements before loading."""

import base64
import dataclasses
import io
import json
import re
import sysconfig
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import write_atomically
from sb3_nr._utils.model_metadata import METADATA_MEMBER, ModelMetadata, PathOrFile, describe_file
from sb3_nr.masked_dqn.validation import requires_resize
from sb3_nr.masked_dqn.wrappers import OBSERVATION_KEY

# The attributes of a model that `_setup_model` rebuilds, and that a zip therefore does not need.
REBUILT_ATTRIBUTES = ("lr_schedule", "exploration_schedule", "batch_norm_stats", "batch_norm_stats_target")


def write_model_zip(
    path: PathOrFile, sb3_zip: io.BytesIO, metadata: ModelMetadata, extra_members: Mapping[str, bytes]
) -> None:
    """Add the metadata to a zip that SB3 saved in memory, and write the result atomically.

    :param path: The destination
    :param sb3_zip: The output of SB3's `save`
    :param metadata: The model's metadata
    :param extra_members: The contents of further members, by name
    """
    with zipfile.ZipFile(sb3_zip, "a") as archive:
        archive.writestr(METADATA_MEMBER, json.dumps(dataclasses.asdict(metadata)))
        for name, contents in extra_members.items():
            archive.writestr(name, contents)
    with open_for_atomic_write(path, ".zip") as file:
        file.write(sb3_zip.getbuffer())


def get_registered_env_id(env: VecEnv) -> str | None:
    """Return the id with which `gymnasium.make` created the envs of a `DummyVecEnv`, or None.

    Other VecEnvs are not asked: a worker of a `SubprocVecEnv` dies if its env's spec cannot be pickled.

    :param env: The VecEnv, with any wrappers
    """
    base_env = env.unwrapped
    if not isinstance(base_env, DummyVecEnv):
        return None
    spec = base_env.envs[0].unwrapped.spec
    return None if spec is None else spec.id


def read_serialized_attributes(path: PathOrFile) -> dict[str, Any]:
    """Return a model's attributes as SB3 serialized them, without unpickling any.

    :param path: The zip
    """
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("data"))


def get_resized_spaces(env: VecEnv, attributes: dict[str, Any], custom_objects: dict[str, Any]) -> dict[str, Any]:
    """Return the `custom_objects` that replace a model's spaces with the env's, or an empty dict if they are equal.

    :param env: The env that was passed to `load`
    :param attributes: The model's serialized attributes
    :param custom_objects: The attributes that `load` replaces
    :raises InputError: If the spaces differ, and the policy does not support the env's
    """
    serialized = {name: attributes[name] for name in ("policy_class", "observation_space", "action_space")}
    if requires_resize(env, **json_to_data(json.dumps(serialized), custom_objects)):
        return {"observation_space": env.observation_space, "action_space": env.action_space}
    return {}


def replace_foreign_bytecode(path: PathOrFile, attributes: dict[str, Any], overridden: set[str]) -> dict[str, Any]:
    """Return the `custom_objects` that keep `load` from unpickling bytecode of another Python, which would crash.

    cloudpickle stores bytecode for a lambda, and for a function or a class that a script defines.

    :param path: The zip
    :param attributes: The model's serialized attributes
    :param overridden: The names of the attributes that the caller of `load` replaces
    :raises InputError: If an attribute has such bytecode and no possible replacement
    """
    with zipfile.ZipFile(path) as archive:
        python_version = _read_python_version(archive)
        if python_version in (None, sysconfig.get_python_version()):
            return {}
        bytecode_names = {name for name, value in attributes.items() if _contains_bytecode(value)} - overridden
        required_names = sorted(bytecode_names - {"learning_rate", *REBUILT_ATTRIBUTES})
        if required_names:
            raise InputError(
                f"{describe_file(path)} contains bytecode of Python {python_version}, which this Python cannot run. "
                f"Pass the object again, as `load(path, custom_objects={{{required_names[0]!r}: ...}})`."
            )
        replacements: dict[str, Any] = dict.fromkeys(bytecode_names)
        if "learning_rate" in bytecode_names:
            optimizer_state = th.load(io.BytesIO(archive.read("policy.optimizer.pth")), "cpu", weights_only=True)
            learning_rate = optimizer_state["param_groups"][0]["lr"]
            replacements["learning_rate"] = learning_rate
            warnings.warn(
                f"The learning rate of {describe_file(path)} is a function of Python {python_version}, so it stays at "
                f"its last value, {learning_rate:g}. To continue with a schedule, pass `learning_rate` to `load`.",
                stacklevel=3,
            )
        return replacements


def _read_python_version(archive: zipfile.ZipFile) -> str | None:
    """Return the major and minor version of the Python that saved a model, or None if the zip does not record it."""
    system_info = zipfile.Path(archive, "system_info.txt")
    if not system_info.exists():
        return None
    match = re.search(r"Python: (\d+\.\d+)", system_info.read_text())
    return None if match is None else match[1]


def _contains_bytecode(attribute: Any) -> bool:
    return isinstance(attribute, dict) and b"CodeType" in base64.b64decode(attribute.get(":serialized:", ""))


def get_normalization(env: VecNormalize) -> dict[str, Any] | None:
    """Return the observation normalization of a `VecNormalize`, or None if it does not normalize observations.

    :param env: The wrapper
    :return: A dict with `clip`, and with `mean` and `deviation` by observation entry
    """
    if not env.norm_obs:
        return None
    statistics = env.obs_rms if isinstance(env.obs_rms, dict) else {OBSERVATION_KEY: env.obs_rms}
    return {
        "clip": env.clip_obs,
        "mean": {key: rms.mean.copy() for key, rms in statistics.items()},
        "deviation": {key: np.sqrt(rms.var + env.epsilon) for key, rms in statistics.items()},
    }


@contextmanager
def open_for_atomic_write(destination: PathOrFile, default_suffix: str) -> Iterator[io.BufferedIOBase]:
    """Open a binary file that replaces the destination only if the context exits without an error.

    :param destination: A path, whose directory is created as in SB3, or an open file, which is used directly
    :param default_suffix: Appended to a path without a suffix, as in SB3
    """
    if not isinstance(destination, str | Path):
        yield destination
        return
    path = Path(destination)
    if not path.suffix:
        path = path.with_suffix(default_suffix)
    with write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        yield file
