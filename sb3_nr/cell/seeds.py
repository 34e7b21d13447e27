"""The seeds of a run, for common random numbers: no UE's samples depend on the size of any UE group."""

import numpy as np

from sb3_nr.link.rng import derive_seed
from sb3_nr.scenario import Scenario


class RunSeeds:
    """Derives independent seeds from the seed of a run. A UE is identified by its group and its index in that group.

    :param scenario: The scenario.
    :param seed: The seed of the run.
    """

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._root = np.random.SeedSequence(seed)
        self._ue_keys = [
            (group_index, index_in_group)
            for group_index, ue_group in enumerate(scenario.ues)
            for index_in_group in range(scenario.count_ues(ue_group))
        ]
        self.stagger_indices = np.sum(self._ue_keys, axis=1)
        """For each UE, a number that spreads periodic events over time. It is consecutive within a UE group."""

    def derive_shared_seed(self, stream: str) -> np.random.SeedSequence:
        """Return the seed of a process that belongs to no single UE.

        :param stream: The name of the process, such as "layout".
        """
        return derive_seed(self._root, stream)

    def derive_ue_seed(self, stream: str, ue_index: int, *indices: int) -> np.random.SeedSequence:
        """Return the seed of one UE's process.

        :param stream: The name of the process, such as "fading".
        :param ue_index: The UE's index in the scenario.
        :param indices: Distinguish several such processes of the UE, such as its directions or its slices.
        """
        return derive_seed(self._root, stream, *self._ue_keys[ue_index], *indices)
