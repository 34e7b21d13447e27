"""The metadata of a saved model: its algorithm, its env id and the names of its features. It is read without torch.

An env labels the `Box` that holds its features. The label is part of the observation space, so it reaches a model
through any wrapper and any `VecEnv` that leaves those features unchanged. A wrapper that builds another `Box` drops it.
"""

import dataclasses
import io
import json
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from gymnasium import spaces

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_migration import identify_released_model

FORMAT_VERSION = 1
METADATA_MEMBER = "sb3_nr.json"
REFINED_ATTRIBUTE = "is_refined"  # of a model; SB3 saves and loads it as any other
# `zipfile` reports damage to a zip's headers as any of these.
_DAMAGE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, KeyError, TypeError)

PathOrFile = str | Path | io.BufferedIOBase


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """The contents of the zip member `sb3_nr.json`.

    :param format_version: The version of the zip's format.
    :param algorithm: The name of the class that loads the model.
    :param env_id: The Gymnasium id of the training env, or None if it is unknown.
    :param feature_names: The features that the model reads, in order, or None if its env did not name them.
    """

    format_version: int = FORMAT_VERSION
    algorithm: str
    env_id: str | None
    feature_names: tuple[str, ...] | None


def label_space(space: spaces.Box, env_id: str, feature_names: Iterable[str]) -> spaces.Box:
    """Attach an env's id and feature names to the space of its features, and return that space.

    :param space: The observation space, or its entry that holds the features.
    :param env_id: The env's Gymnasium id.
    :param feature_names: The names in column order. Saved models hold them, so a name must never change its meaning.
    """
    vars(space).update(env_id=env_id, feature_names=tuple(feature_names))
    return space


def get_space_label(space: spaces.Space) -> tuple[str | None, tuple[str, ...] | None]:
    """Return the env id and the feature names that `label_space` attached, or None for both.

    :param space: An observation space.
    """
    subspaces = space.values() if isinstance(space, spaces.Dict) else [space]
    for attributes in map(vars, subspaces):
        if "env_id" in attributes and "feature_names" in attributes:
            return attributes["env_id"], attributes["feature_names"]
    return None, None


def read_metadata(path: PathOrFile) -> ModelMetadata:
    """Verify that a file is a complete model, and return its metadata. This runs no code from the file.

    :param path: The zip, with or without its suffix.
    :raises InputError: If the file is damaged, of another algorithm, or of a newer format.
    """
    path = resolve_zip_path(path)
    name = describe_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            damaged_member = archive.testzip()
            if damaged_member is not None:
                raise zipfile.BadZipFile(f"wrong checksum of {damaged_member}")
            # The weights are nested zips, so a truncated model can still open as a zip.
            if not {"data", "policy.pth"} <= set(archive.namelist()):
                raise InputError(f"{name} is not a Stable-Baselines3 model, or it is truncated or damaged.")
            return _parse_metadata(archive, name)
    except InputError, FileNotFoundError, IsADirectoryError, PermissionError:
        raise
    except _DAMAGE_ERRORS as error:
        raise InputError(f"{name} is not a saved model, or it is truncated or damaged ({error}).") from error


def is_refined_model(path: str | Path) -> bool:
    """Return whether `sb3-nr refine` has saved a model, or the one from which it was trained further.

    :param path: The model's zip.
    """
    return bool(json.loads(zipfile.Path(path, "data").read_bytes()).get(REFINED_ATTRIBUTE))


def _parse_metadata(archive: zipfile.ZipFile, file_name: str) -> ModelMetadata:
    attributes = json.loads(archive.read("data"))
    if METADATA_MEMBER in archive.namelist():
        fields = json.loads(archive.read(METADATA_MEMBER))
    elif "exploration_fraction" in attributes and "n_quantiles" not in attributes:  # SB3's DQN; QR-DQN has both
        fields = {"format_version": FORMAT_VERSION, "algorithm": "MaskedDQN"}
    else:
        raise InputError(f"{file_name} contains a model of another algorithm than DQN, MaskedDQN or RecurrentDQN.")
    format_version = int(fields["format_version"])
    if format_version > FORMAT_VERSION:
        raise InputError(
            f"{file_name} has format version {format_version}, which needs a newer sb3-nr. "
            f"This version reads formats up to {FORMAT_VERSION}."
        )
    if "env_id" in fields:
        env_id = fields["env_id"]
        feature_names = None if fields["feature_names"] is None else tuple(fields["feature_names"])
    else:
        env_id, feature_names = identify_released_model(attributes)
    return ModelMetadata(
        format_version=format_version, algorithm=str(fields["algorithm"]), env_id=env_id, feature_names=feature_names
    )


def resolve_zip_path(path: PathOrFile) -> PathOrFile:
    """Append ".zip" to a path if only the result exists, as SB3 does.

    :param path: A path or an open file.
    """
    if isinstance(path, str | Path) and not Path(path).is_file() and Path(f"{path}.zip").is_file():
        return f"{path}.zip"
    return path


def describe_file(path: PathOrFile) -> str:
    """Return the name of a file for an error message.

    :param path: A path or an open file.
    """
    return str(path) if isinstance(path, str | Path) else "The file"
