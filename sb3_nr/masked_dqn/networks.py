"""The Q-network of `MaskedPolicy`, and an adapter for Q-networks that were written for SB3's DQN."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    create_mlp,
)
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.actions import ActionLayout
from sb3_nr.masked_dqn.fast_path import dense
from sb3_nr.masked_dqn.masks import MASK_KEY, GreedyActions
from sb3_nr.masked_dqn.wrappers import OBSERVATION_KEY


class MaskedQNetwork(QNetwork):
    """SB3's Q-network, with fixed input scaling. Calling it returns the Q-values of all actions, allowed or not.

    The head follows the features extractor. It consists of `q_net` and, in a dueling network, `state_value`.

    :param input_offset: Subtracted from the extracted features: a scalar, or one value per feature
    :param input_scale: The divisor that is applied next: a scalar, or one value per feature
    :param dueling: Whether Q = state value + advantage - mean advantage (Wang et al., 2016)
    :param kwargs: The arguments of SB3's `QNetwork`. `observation_space` is that of the features extractor.
    """

    offset: th.Tensor
    scale: th.Tensor
    use_fast_path = True  # Set by `MaskedPolicy.set_fast_path`

    def __init__(
        self,
        input_offset: float | Sequence[float] = 0.0,
        input_scale: float | Sequence[float] = 1.0,
        dueling: bool = False,
        **kwargs: Any,
    ) -> None:
        self.layout = ActionLayout(kwargs["action_space"])
        super().__init__(**{**kwargs, "action_space": spaces.Discrete(self.layout.size)})
        self.action_space = kwargs["action_space"]
        self._options = {"input_offset": input_offset, "input_scale": input_scale, "dueling": dueling}
        self.state_value = self._create_mlp(self.features_dim, 1) if dueling else None
        self._register_scaling("offset", input_offset)
        self._register_scaling("scale", input_scale)
        if (self.scale == 0).any():
            raise InputError(f"input_scale is a divisor and must not contain 0, but got {input_scale!r}.")
        self.rescales = bool((self.offset != 0).any() or (self.scale != 1).any())
        self.vector_keys = _find_vector_keys(self.observation_space, self.features_extractor)

    def _register_scaling(self, name: str, values: float | Sequence[float]) -> None:
        tensor = th.as_tensor(values, dtype=th.float32).flatten()
        if len(tensor) not in (1, self.features_dim) or not tensor.isfinite().all():
            raise InputError(
                f"input_{name} must be one finite number, or one for each of the {self.features_dim} features, "
                f"but got {values!r}."
            )
        # The buffer is rebuilt from the policy's arguments, so that the state dict equals that of SB3's DQN.
        self.register_buffer(name, tensor, persistent=False)

    def _create_mlp(self, input_size: int, output_size: int) -> nn.Sequential:
        return nn.Sequential(*create_mlp(input_size, output_size, self.net_arch, self.activation_fn))

    def _run_layers(self, layers: nn.Sequential, inputs: th.Tensor) -> th.Tensor:
        return dense.run_layers(layers, inputs) if self.use_fast_path else layers(inputs)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """Convert an observation to the tensors that the network takes. A mask is kept, so that `predict` obeys it.

        :param observation: One observation or a batch, with or without the mask entry
        :return: The tensors with a batch axis, and whether `observation` was a batch
        """
        tensors, is_batch = super().obs_to_tensor(select_inputs(observation, self.observation_space))
        masks = _get_observation_masks(observation)
        if masks is None:
            return tensors, is_batch
        entries = tensors if isinstance(tensors, dict) else {OBSERVATION_KEY: tensors}
        return {MASK_KEY: th.tensor(np.atleast_2d(masks), device=self.device)} | entries, is_batch

    def extract_features(self, obs: Any, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        """Preprocess a batch of observations, and extract its features.

        :param obs: The observations, with or without their masks
        :param features_extractor: The extractor to apply
        """
        return super().extract_features(select_inputs(obs, self.observation_space), features_extractor)

    def compute_features(self, obs: Any) -> th.Tensor:
        """Return the scaled features, of shape (batch, features).

        :param obs: A batch of observations
        """
        features = self.extract_features(obs, self.features_extractor)
        if self.rescales:
            return (features - self.offset) / self.scale
        return features

    def compute_head(self, head_inputs: th.Tensor) -> th.Tensor:
        """Return the Q-values of all actions, of shape (batch, actions).

        :param head_inputs: The scaled features, or the outputs of a subclass's further layers
        """
        outputs = self.q_net(head_inputs)
        if self.state_value is None:
            return outputs
        return outputs + (self.state_value(head_inputs) - outputs.mean(dim=1, keepdim=True))

    def forward(self, obs: Any) -> th.Tensor:
        """Return the Q-values of all actions, of shape (batch, actions).

        :param obs: A batch of observations
        """
        return self.compute_head(self.compute_features(obs))

    def compute_action_values(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        """Return the Q-value of one action per observation, of shape (batch,).

        :param obs: A batch of observations
        :param actions: One zero-based action per observation
        """
        return self.layout.gather_q_values(self(obs), actions)

    def select_best_actions(self, obs: Any, packed_masks: np.ndarray | None) -> GreedyActions:
        """Return each observation's best allowed action and its Q-value. Gradients must be disabled.

        :param obs: A batch of observations
        :param packed_masks: The allowed actions for each observation, or None to allow all
        """
        return self.layout.select_greedy_actions(self(obs).cpu().numpy(), packed_masks)

    def _predict(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        return self.layout.compute_greedy_env_actions(self(observation), _get_observation_masks(observation))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._options


class QNetworkAdapter:
    """Gives the interface of `MaskedQNetwork` to any module that maps observations to Q-values.

    :param module: The Q-network
    :param input_space: The network's observation space
    :param layout: The layout of its outputs
    """

    def __init__(self, module: nn.Module, input_space: spaces.Space, layout: ActionLayout) -> None:
        self.module = module
        self.input_space = input_space
        self.layout = layout

    @property
    def device(self) -> th.device:
        """The device of the network's parameters."""
        return next(self.module.parameters()).device

    def __call__(self, obs: Any) -> th.Tensor:
        return self.module(select_inputs(obs, self.input_space))

    # These methods use only `layout` and `__call__`.
    compute_action_values: Any = MaskedQNetwork.compute_action_values
    select_best_actions: Any = MaskedQNetwork.select_best_actions
    _predict: Any = MaskedQNetwork._predict


def select_inputs(obs: Any, input_space: spaces.Space) -> Any:
    """Return the part of an observation that a network reads.

    :param obs: An observation or a batch, which may have further entries, such as the mask
    :param input_space: The network's observation space
    """
    if not isinstance(obs, dict):
        return obs
    if isinstance(input_space, spaces.Dict):
        return {key: obs[key] for key in input_space.spaces}
    return obs[OBSERVATION_KEY]


def _get_observation_masks(obs: Any) -> th.Tensor | None:
    return obs.get(MASK_KEY) if isinstance(obs, dict) else None


def _find_vector_keys(space: spaces.Space, extractor: Any) -> list[str] | None:
    """If the extractor only concatenates vectors, return their keys in order. Otherwise, return None."""
    entries = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    if not all(isinstance(entry, spaces.Box | spaces.MultiBinary) and len(entry.shape) == 1 for entry in entries):
        return None
    if type(extractor) is CombinedExtractor:
        return list(extractor.extractors)
    if type(extractor) is FlattenExtractor and not isinstance(space, spaces.Dict):
        return [OBSERVATION_KEY]
    return None
