"""The policies of the live controller: a saved model or a heuristic, which acts as it does in NRQuota-v0."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import METADATA_MEMBER, get_space_label, resolve_zip_path
from sb3_nr.envs import quota_ocudu
from sb3_nr.envs.quota import NRQuotaEnv, get_trained_env_kwargs
from sb3_nr.envs.quota_baselines import FairSharesByDemand, FixedSplit
from sb3_nr.envs.quota_metrics import MetricsMessage
from sb3_nr.envs.quota_ocudu import OcuduAdapter, Ratios, SliceFinder
from sb3_nr.scenario import Scenario


class QuotaPolicy:
    """Decides the quotas from each metrics message, by the code of `NRQuota-v0` with `observation="ocudu"`.

    :param model: An object with SB3's `predict`. It acts deterministically.
    :param scenario: The scenario of the cell.
    :param env_kwargs: The env's arguments on which the model depends.
    """

    def __init__(self, model: Any, scenario: Scenario, **env_kwargs: Any) -> None:
        self._model = model
        self._env = NRQuotaEnv(scenario, observation="ocudu", **env_kwargs)  # it decodes actions, and never runs
        self._adapter = OcuduAdapter(scenario, self._env.splits, self._env.period_ms)
        self.period_ms: float | None = env_kwargs.get("period_ms")
        """The period on which the model was trained, or None for a heuristic."""
        self.reset()
        # A model may compile at its first decision, which would leave the first report stale.
        self.decide_ratios(MetricsMessage(cells=[]), lambda ue: (), self._adapter.scenario_ratios)
        self.reset()

    def reset(self) -> None:
        """Clear the state of a recurrent model."""
        self._recurrent_state = None

    def decide_ratios(
        self, message: MetricsMessage, find_slices: SliceFinder, ratios: Sequence[Ratios]
    ) -> tuple[np.ndarray, list[Ratios]]:
        """Return the features by [slice, feature], and the quota of each slice for the next period.

        :param message: The metrics of the last period.
        :param find_slices: Assigns the UEs to slices.
        :param ratios: The quota of each slice that is in force.
        """
        observation = self._adapter.compute_observation(message, find_slices, ratios)
        episode_starts = np.array([self._recurrent_state is None])
        action, self._recurrent_state = self._model.predict(
            observation, state=self._recurrent_state, episode_start=episode_starts, deterministic=True
        )
        split = self._env.decode_actions(np.asarray(action)[None], 1)[0]
        return observation["slices"], self._adapter.convert_split(split)


def create_fixed_policy(shares: Sequence[float], scenario: Scenario) -> QuotaPolicy:
    """Create a policy that always sets one split.

    :param shares: The relative size of each slice's minimum, in the order of `scenario.slice_names`.
    :param scenario: The scenario of the cell.
    """
    names = scenario.slice_names
    if len(shares) != len(names) or not all(0 <= share < math.inf for share in shares):
        raise InputError(f"the split must be a number of at least 0 for each of {', '.join(names)}, not {list(shares)}")
    return QuotaPolicy(FixedSplit(shares), scenario, continuous=True)


def create_demand_policy(scenario: Scenario) -> QuotaPolicy:
    """Create a policy that splits the PRBs by `FairSharesByDemand`.

    :param scenario: The scenario of the cell.
    """
    return QuotaPolicy(FairSharesByDemand(), scenario, continuous=True)


def load_model_policy(path: str | Path, scenario: Scenario) -> QuotaPolicy:
    """Load a model of `NRQuota-v0` with `observation="ocudu"`. Loading can run code from the file.

    :param path: The zip of a model of one of the zoo's algorithms.
    :param scenario: The scenario of the cell. Its slices are matched to the model's by index.
    """
    from sb3_nr.schedulers.models import was_trained_normalized

    path = Path(resolve_zip_path(path))  # type: ignore[arg-type]
    model = _load_model(path)
    space = model.observation_space
    if get_space_label(space) != ("NRQuota-v0", tuple(quota_ocudu.FEATURES)) or not isinstance(space, spaces.Dict):
        raise InputError(
            f"{path}: must be trained on NRQuota-v0 with observation='ocudu', and without a wrapper that changes the "
            "observation; a gNB does not report what this model reads"
        )
    if was_trained_normalized(model) or any(path.parent.glob("*/vecnormalize.pkl")):
        raise InputError(f"{path}: must be trained without VecNormalize; the features are already from 0 to 1")
    slice_count = space["slices"].shape[0]  # type: ignore[index]
    if slice_count != len(scenario.slice_names):
        raise InputError(
            f"{path}: was trained on {slice_count} slices, but the scenario has {len(scenario.slice_names)}"
        )
    return QuotaPolicy(model, scenario, **get_trained_env_kwargs(space))


def _load_model(path: Path) -> Any:
    """Load a model with the algorithm to which its policy class belongs."""
    from sb3_contrib import QRDQN, TQC, RecurrentPPO
    from stable_baselines3 import DQN, PPO, SAC, TD3
    from stable_baselines3.common.save_util import load_from_zip_file

    from sb3_nr.deployment.loading import load_model
    from sb3_nr.zoo.algorithms import ZooMaskablePPO

    # The saved seed would reset the global random generators, and the saved buffer size can be very large.
    load_kwargs: dict[str, Any] = {"device": "cpu", "seed": None, "buffer_size": 1}
    if zipfile.is_zipfile(path) and not zipfile.Path(path, METADATA_MEMBER).exists():
        attributes, _, _ = load_from_zip_file(path, device="cpu")
        policy_class = (attributes or {}).get("policy_class", object)
        for algorithm in (ZooMaskablePPO, RecurrentPPO, PPO, SAC, TD3, TQC, QRDQN, DQN):  # A2C has PPO's policies
            if issubclass(policy_class, tuple(algorithm.policy_aliases.values())):
                return algorithm.load(path, **load_kwargs)
    return load_model(path, **load_kwargs)  # which explains what is wrong with any other file
