"""Loading a saved model with the algorithm that saved it."""

from typing import Any

from sb3_nr._utils.model_metadata import PathOrFile, read_metadata
from sb3_nr.masked_dqn import MaskedDQN
from sb3_nr.recurrent_dqn.recurrent_dqn import RecurrentDQN


def load_model(path: PathOrFile, **kwargs: Any) -> MaskedDQN:
    """Load a saved MaskedDQN or RecurrentDQN. Loading can execute code from the file: load only trusted models.

    :param path: The path or file object of the zip.
    :param kwargs: The other arguments of `MaskedDQN.load`.
    """
    algorithm = RecurrentDQN if read_metadata(path).algorithm == RecurrentDQN.algorithm_name else MaskedDQN
    return algorithm.load(path, **kwargs)
