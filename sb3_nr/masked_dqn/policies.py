"""The standard policies of MaskedDQN: one Q-value per action, and a mask on every action selection."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn.policies import DQNPolicy, MultiInputPolicy
from torch import nn

from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.actions import ActionLayout
from sb3_nr.masked_dqn.batches import to_tensors
from sb3_nr.masked_dqn.buffers import MaskedReplayBuffer
from sb3_nr.masked_dqn.device import select_device
from sb3_nr.masked_dqn.fast_path import q_values as fast_q_values
from sb3_nr.masked_dqn.masks import MASK_KEY, MaskError, has_mask_entry, pack_masks, to_mask_batch
from sb3_nr.masked_dqn.networks import MaskedQNetwork, QNetworkAdapter, select_inputs
from sb3_nr.masked_dqn.optimization import FusedAdam
from sb3_nr.masked_dqn.wrappers import OBSERVATION_KEY, get_original_space, remove_mask_entry

RecurrentState = tuple[np.ndarray, ...] | None

# Layers that compute the same in training mode and in evaluation mode.
_MODE_INDEPENDENT_LAYERS = (
    nn.Linear,
    nn.Conv2d,
    nn.LSTM,
    nn.Flatten,
    nn.ReLU,
    nn.Tanh,
    nn.ELU,
    nn.LeakyReLU,
    nn.GELU,
    nn.SiLU,
)
_SB3_EXTRACTORS = (FlattenExtractor, CombinedExtractor, NatureCNN)
_CONTAINER_MODULES = (nn.Sequential, nn.ModuleDict, MaskedQNetwork, *_SB3_EXTRACTORS)


class MaskedPolicy(DQNPolicy):
    """SB3's DQN policy with action masks. It serves as both `MlpPolicy` and `MultiInputPolicy`.

    Saved models pickle this class: its module, name and attribute names must not change.

    :param observation_space: The observation space of the env
    :param action_space: The action space of the env: Discrete or MultiDiscrete
    :param lr_schedule: The learning rate schedule
    :param net_arch: The sizes of the hidden layers
    :param activation_fn: The activation function
    :param features_extractor_class: By default, an extractor that suits the observation space and excludes the mask.
        A custom extractor receives the whole observation.
    :param features_extractor_kwargs: The keyword arguments of the features extractor
    :param normalize_images: Whether to divide images by 255
    :param optimizer_class: The optimizer
    :param optimizer_kwargs: The keyword arguments of the optimizer, except the learning rate
    :param input_offset: Subtracted from the extracted features: a scalar, or one value per feature
    :param input_scale: The divisor that is applied next: a scalar, or one value per feature
    :param dueling: Whether a second stream of layers learns the state value
    :param requires_mask: Whether `predict` raises an error without a mask. MaskedDQN sets it.
    """

    algorithm_name: ClassVar[str] = "MaskedDQN"
    is_recurrent: ClassVar[bool] = False
    network_class: ClassVar[type[MaskedQNetwork]] = MaskedQNetwork
    buffer_class: ClassVar[type[MaskedReplayBuffer]] = MaskedReplayBuffer
    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    q_net: MaskedQNetwork
    q_net_target: MaskedQNetwork
    use_fast_path = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: Any,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        input_offset: float | Sequence[float] = 0.0,
        input_scale: float | Sequence[float] = 1.0,
        dueling: bool = False,
        requires_mask: bool = False,
    ) -> None:
        if features_extractor_class is None:
            is_dict = isinstance(get_original_space(observation_space), spaces.Dict)
            features_extractor_class = CombinedExtractor if is_dict else self.default_extractor
        self.layout = ActionLayout(action_space)
        self.requires_mask = requires_mask or has_mask_entry(observation_space)
        self.scaling = {"input_offset": input_offset, "input_scale": input_scale}
        self._duels = False  # Whether the networks are dueling
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            net_arch,
            activation_fn,
            features_extractor_class,
            features_extractor_kwargs,
            normalize_images,
            FusedAdam if optimizer_class is th.optim.Adam else optimizer_class,
            optimizer_kwargs,
        )
        self.inspect_network()
        if dueling:
            self.make_dueling(lr_schedule)

    def make_dueling(self, lr_schedule: Schedule) -> None:
        """Rebuild the networks and the optimizer, with a stream for the state value.

        :param lr_schedule: The learning rate schedule
        """
        self._duels = True
        self._build(lr_schedule)
        if getattr(self.q_net, "state_value", None) is None:
            raise InputError(
                f"dueling=True requires a Q-network with a `state_value` stream, "
                f"but {type(self.q_net).__name__} has none."
            )
        self.inspect_network()

    def _build(self, lr_schedule: Schedule) -> None:
        self.net_args["observation_space"] = self.input_space
        super()._build(lr_schedule)

    def inspect_network(self) -> None:
        """Cache the properties of the network that each step needs. Call it again after replacing layers."""
        # This parameter gives the device. The list keeps torch from registering it a second time.
        self._first_weight = [next(self.q_net.parameters())]
        self._input_space = self.input_space
        layers = [module for module in self.q_net.modules() if not isinstance(module, _CONTAINER_MODULES)]
        self._has_modes = (  # Whether training mode may change what the network computes
            not type(self.q_net).__module__.startswith("sb3_nr.")
            or self.features_extractor_class not in _SB3_EXTRACTORS
            or any(type(layer) not in _MODE_INDEPENDENT_LAYERS for layer in layers)
        )
        self.q_net.set_training_mode(False)

    def set_fast_path(self, is_enabled: bool) -> None:
        """Switch the policy and its networks between the compiled implementation and plain torch.

        :param is_enabled: The value of `use_fast_path`
        """
        self.use_fast_path = is_enabled
        for network in (self.q_net, self.q_net_target):
            if isinstance(network, MaskedQNetwork):
                network.use_fast_path = is_enabled

    def configure_buffer(self, buffer: Any, use_fast_path: bool) -> None:
        """Tell a replay buffer which parts of its observations the update needs.

        :param buffer: A `MaskedReplayBuffer`
        :param use_fast_path: The model's setting
        """
        buffer.network_reads_mask = has_mask_entry(self.input_space)

    @property
    def input_space(self) -> spaces.Space:
        """The part of the observation space that the network reads."""
        space = get_original_space(self.observation_space)
        if not has_mask_entry(space) or self.features_extractor_class is not CombinedExtractor:
            return space
        if isinstance(self, MultiInputPolicy):  # SB3's policy feeds the mask to the network, and its weights expect it.
            return space
        return remove_mask_entry(space) or space  # The mask stays if it is the only entry.

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        """Create a features extractor for `input_space`."""
        return self.features_extractor_class(self.input_space, **self.features_extractor_kwargs)

    def make_q_net(self) -> MaskedQNetwork:
        """Create a Q-network of `network_class`."""
        return self.network_class(**self._get_network_kwargs()).to(self.device)

    def _get_network_kwargs(self) -> dict[str, Any]:
        return {**self._update_features_extractor(self.net_args), **self.scaling, "dueling": self._duels}

    def adapt_network(self, network: nn.Module) -> MaskedQNetwork | QNetworkAdapter:
        """Return a network with the interface of `MaskedQNetwork`, also if a subclass created one of another class.

        :param network: `q_net` or `q_net_target`
        """
        if isinstance(network, MaskedQNetwork):
            return network
        return QNetworkAdapter(network, self._input_space, self.layout)

    def set_training_mode(self, mode: bool) -> None:
        """Put the Q-network in training mode or in evaluation mode.

        :param mode: True for training mode
        """
        # SB3 switches twice per step, and each switch visits every layer, so the fast path skips a switch that has no
        # effect. On a GPU it has one: cuDNN's LSTM computes gradients only in training mode.
        if self._has_modes or not self.use_fast_path or not self._first_weight[0].is_cpu:
            super().set_training_mode(mode)

    def predict(
        self,
        observation: Any,
        state: RecurrentState = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        epsilon: float = 0.0,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Select the best allowed action for one observation or for a batch.

        :param observation: One observation or a batch, with or without the mask entry of `MaskObservation`
        :param state: The recurrent state that the previous call returned
        :param episode_start: Whether each observation starts an episode, which clears its recurrent state
        :param deterministic: Ignored, as in SB3's DQN policy
        :param action_masks: Overrides the observation's mask
        :param epsilon: The probability of a random allowed action instead
        :return: The actions, and the next recurrent state
        """
        self.set_training_mode(False)
        observations, masks, is_batch = self._parse_observation(observation, action_masks)
        actions, state = self.select_actions(observations, masks, state, episode_start, epsilon)
        actions = self.layout.to_env(actions)
        if not is_batch:
            actions = actions.squeeze(axis=0)
        return actions, state

    def select_actions(
        self,
        observations: Any,
        masks: np.ndarray | None,
        state: RecurrentState,
        episode_starts: np.ndarray | None,
        epsilon: float,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Select epsilon-greedy actions for a validated batch. Each env explores independently.

        :param observations: One observation per env
        :param masks: The allowed actions, of shape (envs, actions), or None to allow all
        :param state: The recurrent state
        :param episode_starts: Whether each observation starts an episode
        :param epsilon: The probability of a random allowed action
        :return: The zero-based actions, and the next recurrent state
        """
        n_envs = get_batch_size(observations)
        if epsilon > 0:
            exploring_indices = (np.random.random(n_envs) < epsilon).nonzero()[0]
        else:
            exploring_indices = np.empty(0, dtype=np.int64)
        if len(exploring_indices) == n_envs and not self.is_recurrent:  # A recurrent state advances on every step.
            return self.layout.sample_actions(n_envs, masks), state
        with th.set_grad_enabled(False):
            actions, state = self._select_greedy_actions(observations, masks, state, episode_starts)
        if len(exploring_indices):
            exploring_masks = None if masks is None else masks[exploring_indices]
            actions[exploring_indices] = self.layout.sample_actions(len(exploring_indices), exploring_masks)
        return actions, state

    def _select_greedy_actions(
        self, observations: Any, masks: np.ndarray | None, state: RecurrentState, episode_starts: np.ndarray | None
    ) -> tuple[np.ndarray, RecurrentState]:
        network = self.adapt_network(self.q_net)
        inputs = select_inputs(observations, self._input_space)
        if self.use_fast_path:
            return fast_q_values.select_best_actions(network, inputs, pack_masks(masks)).actions, state
        return network.select_best_actions(self._to_tensors(inputs), pack_masks(masks)).actions, state

    def _to_tensors(self, values: Any) -> Any:
        return to_tensors(values, self._first_weight[0].device)

    def _parse_observation(self, observation: Any, action_masks: Any) -> tuple[Any, np.ndarray | None, bool]:
        """Validate the arguments of `predict`.

        :return: The observations as a batch, their masks, and whether `observation` was a batch
        """
        if isinstance(observation, tuple):
            raise InputError("`observation` is a tuple. Pass only the `obs` of `obs, info = env.reset()`.")
        raw_entries = observation if isinstance(observation, dict) else {OBSERVATION_KEY: observation}
        if action_masks is None:
            action_masks = raw_entries.get(MASK_KEY)
        if action_masks is None and self.requires_mask:
            raise MaskError(
                "This model was trained with action masks, but got none. "
                "Pass `action_masks=` to `predict`, or wrap the env in `sb3_nr.MaskObservation`."
            )

        shapes = self._get_expected_shapes(raw_entries)
        entries = {key: self._parse_entry(raw_entries, key, shape) for key, shape in shapes.items() if key != MASK_KEY}
        batch_shapes = {entry.shape[: entry.ndim - len(shapes[key])] for key, entry in entries.items()}
        if len(batch_shapes) > 1:
            entry_shapes = {key: entry.shape for key, entry in entries.items()}
            raise InputError(f"The entries of `observation` have different batch sizes: {entry_shapes}.")
        batch_shape = batch_shapes.pop() if batch_shapes else np.shape(action_masks)[:-1]
        entries = {key: entry.reshape(-1, *shapes[key]) for key, entry in entries.items()}

        masks = None
        if action_masks is not None:
            batch_size = batch_shape[0] if batch_shape else 1
            masks = to_mask_batch(action_masks, batch_size, shapes[MASK_KEY][0])
            self.layout.require_valid_action(masks)
            entries[MASK_KEY] = masks
        observations = entries if isinstance(self.observation_space, spaces.Dict) else entries[OBSERVATION_KEY]
        return observations, masks, bool(batch_shape)

    def get_entry_spaces(self) -> dict[str, spaces.Space]:
        """Return the space of each observation entry. A space that is not a Dict has the one entry `observation`."""
        space = self.observation_space
        return space.spaces if isinstance(space, spaces.Dict) else {OBSERVATION_KEY: space}

    def _get_expected_shapes(self, raw_entries: dict[str, Any]) -> dict[str, Any]:
        """Return the shape of each entry of one observation. A resizable policy derives it from `raw_entries`."""
        return {key: space.shape for key, space in self.get_entry_spaces().items()} | {MASK_KEY: (self.layout.size,)}

    def _parse_entry(self, raw_entries: dict[str, Any], key: str, expected_shape: tuple[int, ...]) -> np.ndarray:
        entry_spaces = self.get_entry_spaces()
        if key not in raw_entries:
            raise InputError(f"`observation` must have the entries {list(entry_spaces)}, but has {list(raw_entries)}.")
        entry = np.array(maybe_transpose(np.asarray(raw_entries[key]), entry_spaces[key]))
        if expected_shape not in (entry.shape, entry.shape[1:]):
            raise InputError(
                f"The model was trained on an env of another size: it expects {key!r} of shape {expected_shape}, "
                f"or a batch of that shape, but got {entry.shape}."
            )
        return entry

    def _predict(self, obs: Any, deterministic: bool = True) -> th.Tensor:
        if self.requires_mask and not (isinstance(obs, dict) and MASK_KEY in obs):
            raise MaskError(
                "This policy was trained with action masks, but `obs` has none. Call `predict` with `action_masks=`."
            )
        return self.adapt_network(self.q_net)._predict(obs, deterministic)

    def get_extra_zip_members(self) -> dict[str, bytes]:
        """Return the contents of the files that `MaskedDQN.save` adds to the zip, by name."""
        return {}

    @classmethod
    def supports_resize(cls, saved_space: spaces.Space, new_space: spaces.Space) -> bool:
        """Return whether weights that were trained on one observation space also work on a different one.

        :param saved_space: The observation space of training
        :param new_space: The observation space of the new env
        """
        return False

    def set_spaces(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Switch to an env of another size, for which `supports_resize` is true.

        :param observation_space: The observation space of the new env
        :param action_space: The action space of the new env
        """
        self.observation_space = observation_space
        self.action_space = action_space
        self.layout = ActionLayout(action_space)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        # Default values are omitted, because the constructor of a subclass of SB3's policy does not accept them.
        values = {**self.scaling, "dueling": self._duels, "requires_mask": self.requires_mask}
        defaults = {"input_offset": 0, "input_scale": 1, "dueling": False, "requires_mask": False}
        non_defaults = {name: value for name, value in values.items() if np.any(value != defaults[name])}
        return super()._get_constructor_parameters() | non_defaults

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Self:
        """Load a policy that `save` wrote. The file is a pickle, so loading it can run code.

        :param path: The path of the file
        :param device: The device of the policy
        """
        saved = th.load(path, map_location="cpu", weights_only=False)
        # The constructor of a subclass of SB3's policy does not accept these arguments.
        requires_mask = saved["data"].pop("requires_mask", False)
        dueling = saved["data"].pop("dueling", False)
        policy = cls(**saved["data"])
        policy.requires_mask |= requires_mask
        if dueling:
            policy.make_dueling(policy._dummy_schedule)
        policy.load_state_dict(saved["state_dict"])
        return policy.to(select_device(device, policy.q_net, rows_per_batch=1))


class CnnPolicy(MaskedPolicy):
    """`MaskedPolicy` for images. It takes the same arguments."""

    default_extractor = NatureCNN


def get_batch_size(observations: Any) -> int:
    """Return the number of observations in a batch.

    :param observations: An array, or a dict of arrays
    """
    if isinstance(observations, dict):
        return len(next(iter(observations.values())))
    return len(observations)
