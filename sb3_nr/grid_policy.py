"""The policies of NRSlice-v0 whose weights serve a grid of any size: `GridPolicy` and, with `windows`, `SlicePolicy`.

Saved models and zoo configs name this module: do not move it.
"""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import get_space_label
from sb3_nr.masked_dqn import CandidatePolicy, MaskedPolicy
from sb3_nr.masked_dqn.candidates import CANDIDATES_KEY, CandidateReplayBuffer
from sb3_nr.masked_dqn.masks import MASK_KEY
from sb3_nr.masked_dqn.networks import MaskedQNetwork
from sb3_nr.masked_dqn.policies import RecurrentState
from sb3_nr.slicing.grid.packet_features import FEATURES, ActionFeatures, create_observation_space, view_as_matrix
from sb3_nr.slicing.grid.paper_mdp import SIZE_FRACTION_COUNT, get_process_options, infer_grid_size

_SLOT_FEATURE_COUNT = 3
_MAX_NUMEROLOGY_COUNT = 4  # a grid mixes the numerologies 0 to 3
_MIN_DIVISOR = 1e-6


class SlotFeatures(BaseFeaturesExtractor):
    """Extract a tensor (batch, columns x numerologies, 3) with three features for each slot of the grid.

    The features do not depend on the size of the grid or the cell, and are 0 where the mask excludes the slot:

    1. The slot's free bandwidth, divided by the maximum over the valid slots.
    2. The length of the shortest valid slot, divided by the slot's length.
    3. Whether the current flow already has an allocation in the slot's first column.

    :param observation_space: The observation space of NRSlice-v0.
    :param features_dim: The number of features per slot.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = _SLOT_FEATURE_COUNT) -> None:
        super().__init__(observation_space, features_dim)

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        """Compute the features of every slot.

        :param observations: A batch of observations of NRSlice-v0, with the entries `state` and `action_mask`.
        """
        return _compute_slot_features(observations["state"], observations[MASK_KEY])


def _compute_slot_features(state: th.Tensor, mask: th.Tensor) -> th.Tensor:
    column_count, numerology_count = infer_grid_size(state.shape[1], mask.shape[1])
    is_valid = mask[:, ::SIZE_FRACTION_COUNT].reshape(-1, column_count, numerology_count)
    # In columns, longest first. The observation does not name the numerologies, so they are assumed to be
    # consecutive. If one is skipped, the order of the lengths is still correct.
    slot_lengths = [1 << exponent for exponent in reversed(range(numerology_count))]
    # The occupied fraction of the bandwidth, by numerology. A slot spans two slots of the next numerology.
    occupancies = [state[:, :column_count]]
    for half_length in reversed(slot_lengths[1:]):
        occupancies.insert(0, th.maximum(occupancies[0], occupancies[0].roll(-half_length, dims=1)))
    free_bandwidth = _normalize_by_max(is_valid * (1 - th.stack(occupancies, dim=2)))
    inverse_length = _normalize_by_max(is_valid / state.new_tensor(slot_lengths))
    has_allocation = is_valid * (state[:, column_count : 2 * column_count, None] > 0)
    return th.stack((free_bandwidth, inverse_length, has_allocation), dim=3).flatten(1, 2)


def _normalize_by_max(values: th.Tensor) -> th.Tensor:
    # A terminal observation has no valid slot, so its maximum is 0.
    return values / values.amax(dim=(1, 2), keepdim=True).clamp(min=_MIN_DIVISOR)


class GridNetwork(MaskedQNetwork):
    """Map the features of each slot to one Q-value for each allocation size in that slot.

    :param kwargs: The arguments of `MaskedQNetwork`, except `dueling`.
    """

    def __init__(self, **kwargs: Any) -> None:
        if kwargs.get("dueling"):
            raise InputError("GridPolicy does not support dueling=True, since it scores each slot independently.")
        super().__init__(**{**kwargs, "action_space": spaces.Discrete(SIZE_FRACTION_COUNT)})

    def forward(self, obs: Any) -> th.Tensor:
        """Compute the Q-values (batch, actions).

        :param obs: A batch of observations.
        """
        return self.q_net(self.compute_features(obs)).flatten(start_dim=1)


class GridPolicy(MaskedPolicy):
    """The MaskedDQN policy for NRSlice-v0 on any cell.

    :param observation_space: That of NRSlice-v0, with `max_prbs=None` and `scale_observation=True`.
    :param args: The other positional arguments of `MaskedPolicy`.
    :param features_extractor_class: `SlotFeatures`, or another extractor that returns one feature vector for each
        column and numerology.
    :param kwargs: The other keyword arguments of `MaskedPolicy`.
    """

    network_class = GridNetwork

    def __init__(
        self,
        observation_space: spaces.Space,
        *args: Any,
        features_extractor_class: type[BaseFeaturesExtractor] = SlotFeatures,
        **kwargs: Any,
    ) -> None:
        if not _is_supported_space(observation_space):
            raise InputError(
                "GridPolicy needs NRSlice-v0 with `max_prbs=None` and `scale_observation=True`. For any other env use "
                "MlpPolicy: in the zoo, add -params \"policy:'MlpPolicy'\"."
            )
        super().__init__(observation_space, *args, features_extractor_class=features_extractor_class, **kwargs)  # type: ignore[misc]

    def _get_expected_shapes(self, raw_entries: dict[str, Any]) -> dict[str, Any]:
        """Accept the observation of a grid of any size, if its state and its mask are consistent."""
        shapes = super()._get_expected_shapes(raw_entries)
        shapes |= {key: np.shape(raw_entries[key])[-1:] for key in shapes if key in raw_entries}
        _check_grid_shapes(shapes)
        return shapes

    @classmethod
    def supports_resize(cls, saved_space: spaces.Space, new_space: spaces.Space) -> bool:
        """Return whether the trained weights also serve another observation space.

        :param saved_space: The observation space of training.
        :param new_space: The observation space of the new env.
        """
        return _is_supported_space(new_space)


class SliceReplayBuffer(CandidateReplayBuffer):
    """The replay buffer of `SlicePolicy`, which stores the observations of a single window as candidates.

    :param buffer_size: The maximum number of transitions.
    :param observation_space: That of NRSlice-v0, with or without `windows`.
    :param args: The other positional arguments of `CandidateReplayBuffer`.
    :param kwargs: Its keyword arguments.
    """

    def __init__(self, buffer_size: int, observation_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        super().__init__(buffer_size, _convert_space(observation_space), *args, **kwargs)

    def resize(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Switch to an env of another size. See `CandidateReplayBuffer.resize`."""
        super().resize(_convert_space(observation_space), action_space)

    def add(self, obs: Any, next_obs: Any, *args: Any, **kwargs: Any) -> None:
        """Store one transition of each env. See `MaskedReplayBuffer.add`."""
        super().add(_convert_observation(obs), _convert_observation(next_obs), *args, **kwargs)


class SlicePolicy(CandidatePolicy):
    """The MaskedDQN policy for NRSlice-v0 with `windows`. As a scheduler, it runs compiled on any cell.

    It also acts in the env without `windows`, whose observation shows no need and no channel. There it selects a slot
    by its free rows and its length, and always the size that carries all missing bits.

    :param observation_space: That of NRSlice-v0 with `windows`, or one that `GridPolicy` supports.
    :param args: The other positional arguments of `CandidatePolicy`.
    :param kwargs: The keyword arguments of `CandidatePolicy`.
    """

    buffer_class = SliceReplayBuffer

    def __init__(self, observation_space: spaces.Dict, *args: Any, **kwargs: Any) -> None:
        observation_space = _convert_space(observation_space)
        if get_space_label(observation_space) != ("NRSlice-v0", FEATURES):
            raise InputError(
                "SlicePolicy needs NRSlice-v0 with `windows`, or with `max_prbs=None` and `scale_observation=True`. "
                "For any other env use MlpPolicy: in the zoo, add -params \"policy:'MlpPolicy'\"."
            )
        super().__init__(observation_space, *args, **kwargs)
        # All scores start at 0, so an untrained policy takes the first allowed action, whatever the seed.
        for network in (self.q_net, self.q_net_target):
            for parameter in network.q_net[-1].parameters():
                th.nn.init.zeros_(parameter)

    def set_spaces(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Switch to an env of another size. See `MaskedPolicy.set_spaces`."""
        super().set_spaces(_convert_space(observation_space), action_space)

    @classmethod
    def supports_resize(cls, saved_space: spaces.Space, new_space: spaces.Space) -> bool:
        """Return whether the trained weights also serve another observation space.

        :param saved_space: The observation space of training.
        :param new_space: The observation space of the new env.
        """
        return super().supports_resize(_convert_space(saved_space), _convert_space(new_space))

    def _parse_observation(self, observation: Any, action_masks: Any) -> tuple[Any, np.ndarray | None, bool]:
        if _is_single_window(observation):
            observation = _convert_observation(observation)
            action_masks = _mask_partial_sizes(observation[MASK_KEY] if action_masks is None else action_masks)
        return super()._parse_observation(observation, action_masks)

    def _select_greedy_actions(
        self, observations: Any, masks: np.ndarray | None, state: RecurrentState, episode_starts: np.ndarray | None
    ) -> tuple[np.ndarray, RecurrentState]:
        if _is_single_window(observations):  # in training, which parses no observation
            observations = _convert_observation(observations)
            masks = _mask_partial_sizes(masks)
        return super()._select_greedy_actions(observations, masks, state, episode_starts)


def _is_single_window(observation: Any) -> bool:
    return isinstance(observation, dict) and "state" in observation and MASK_KEY in observation


def _mask_partial_sizes(masks: Any) -> np.ndarray:
    return np.asarray(masks, bool) & (np.arange(np.shape(masks)[-1]) % SIZE_FRACTION_COUNT == 0)


def _convert_space(space: Any) -> Any:
    """Return the space of `_convert_observation`'s results for a single window's space, and any other unchanged."""
    return create_observation_space(int(space[MASK_KEY].n)) if _is_supported_space(space) else space


def _convert_observation(observation: Any) -> Any:
    """Return the candidates of a single window's observation or batch, and any other observation unchanged."""
    if not _is_single_window(observation):
        return observation
    states = np.asarray(observation["state"], np.float32)
    masks = np.asarray(observation[MASK_KEY])
    _check_grid_shapes({"state": states.shape[-1:], MASK_KEY: masks.shape[-1:]})
    slot_features = _compute_slot_features(th.tensor(np.atleast_2d(states)), th.tensor(np.atleast_2d(masks))).numpy()
    rows = ActionFeatures.zeros(
        (*slot_features.shape[:2], SIZE_FRACTION_COUNT),
        due_fraction=1.0,
        free_rows=slot_features[..., 0, None],
        inverse_length=slot_features[..., 1, None],
        missing_fraction=1 - 0.5 ** np.arange(SIZE_FRACTION_COUNT),
    )
    return {CANDIDATES_KEY: view_as_matrix(rows).reshape(*masks.shape, -1), MASK_KEY: masks}


def _check_grid_shapes(shapes: dict[str, Any]) -> None:
    """Raise `InputError` unless the shapes of `state` and of the mask belong to one grid of NRSlice-v0."""
    column_count, numerology_count = infer_grid_size(*shapes["state"], *shapes[MASK_KEY])
    action_count = column_count * numerology_count * SIZE_FRACTION_COUNT
    if not 1 <= numerology_count <= _MAX_NUMEROLOGY_COUNT or shapes[MASK_KEY] != (action_count,):
        raise InputError(f"This policy needs an observation of NRSlice-v0, but got the shapes {shapes}.")


def _is_supported_space(observation_space: spaces.Space) -> bool:
    options = get_process_options(observation_space)
    return options is not None and options["scale_observation"] and not options["max_prbs"]
