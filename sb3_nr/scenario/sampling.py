"""The splits and the sampling functions that the scenario generators share.

A generator must give the same scenario for the same seed in every version, so the order of its samples is fixed.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from sb3_nr._utils.errors import InputError

Split = Literal["train", "tune", "test"]
SPLITS = ("train", "tune", "test")


def validate_split(split: str) -> None:
    """Raise `InputError` unless a split is one of SPLITS.

    :param split: The name of the split.
    """
    if split not in SPLITS:
        raise InputError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")


def get_split_index(split: Split) -> int:
    """Return the index of a split. It is part of a generator's seed, so that the splits are independent.

    :param split: "train", "tune" or "test".
    """
    validate_split(split)
    return SPLITS.index(split)


def sample_choice[Item](rng: np.random.Generator, choices: Sequence[Item]) -> Item:
    """Sample one element uniformly. Unlike `rng.choice`, this does not convert it to a NumPy type.

    :param rng: The random number generator.
    :param choices: The elements. One that is listed several times is proportionally more likely.
    """
    return choices[int(rng.integers(len(choices)))]


def sample_keys(rng: np.random.Generator, choices_by_key: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Sample one value for each key, in the order of the keys.

    :param rng: The random number generator.
    :param choices_by_key: The possible values of each key.
    """
    return {key: sample_choice(rng, choices) for key, choices in choices_by_key.items()}
