"""The policy of RecurrentDQN: dense layers, an LSTM, and dense layers again.

Saved models pickle the classes of this module: their names and attribute names must not change.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.type_aliases import Schedule

from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.fast_path.lstm import get_final_state
from sb3_nr.masked_dqn.fast_path.q_values import select_best_head_actions
from sb3_nr.masked_dqn.masks import pack_masks
from sb3_nr.masked_dqn.policies import MaskedPolicy, RecurrentState, get_batch_size
from sb3_nr.recurrent_dqn.buffers import SequenceReplayBuffer
from sb3_nr.recurrent_dqn.fast_path import get_sequence_evaluator
from sb3_nr.recurrent_dqn.networks import LstmQNetwork

DEFAULT_LAYER_SIZE = 50  # The number of units in each layer of the delay paper's network


class LstmPolicy(MaskedPolicy):
    """The policy of RecurrentDQN. It serves as both `MlpLstmPolicy` and `MultiInputLstmPolicy`.

    :param observation_space: The observation space of the env
    :param action_space: The action space of the env
    :param lr_schedule: The learning rate schedule
    :param net_arch: The sizes of the dense layers after the LSTM. The default is [50].
    :param pre_lstm_arch: The sizes of the dense layers before the LSTM. The default is [50].
    :param lstm_hidden_size: The number of units in each LSTM layer
    :param n_lstm_layers: The number of LSTM layers
    :param lstm_skip: Whether the layers after the LSTM also receive its inputs
    :param kwargs: The other arguments of `MaskedPolicy`
    """

    algorithm_name = "RecurrentDQN"
    is_recurrent = True
    network_class = LstmQNetwork
    buffer_class = SequenceReplayBuffer

    q_net: LstmQNetwork
    q_net_target: LstmQNetwork

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        pre_lstm_arch: list[int] | None = None,
        lstm_hidden_size: int = DEFAULT_LAYER_SIZE,
        n_lstm_layers: int = 1,
        lstm_skip: bool = False,
        **kwargs: Any,
    ) -> None:
        if net_arch is None:
            net_arch = [DEFAULT_LAYER_SIZE]
        if pre_lstm_arch is None:
            pre_lstm_arch = [DEFAULT_LAYER_SIZE]
        self.recurrence: dict[str, Any] = {  # The arguments of `LstmQNetwork`
            "pre_lstm_arch": pre_lstm_arch,
            "lstm_hidden_size": lstm_hidden_size,
            "n_lstm_layers": n_lstm_layers,
            "lstm_skip": lstm_skip,
        }
        super().__init__(observation_space, action_space, lr_schedule, net_arch, **kwargs)

    def _get_network_kwargs(self) -> dict[str, Any]:
        return super()._get_network_kwargs() | self.recurrence

    def prepare_state(self, state: RecurrentState, episode_starts: np.ndarray | None, n_envs: int) -> np.ndarray:
        """Validate an LSTM state, and clear it for each env that starts an episode.

        :param state: h and c, or None for zeros
        :param episode_starts: Whether each env starts an episode, or None if none does
        :param n_envs: The number of envs
        :return: h and c as a new array of shape (2, layers, n_envs, units)
        """
        shape = (2, self.recurrence["n_lstm_layers"], n_envs, self.recurrence["lstm_hidden_size"])
        state_array = np.zeros(shape, dtype=np.float32) if state is None else np.array(state, dtype=np.float32)
        if state_array.shape != shape:
            raise InputError(
                f"`state` must be None, or the (h, c) that `predict` returned, each of shape {shape[1:]}, "
                f"but it has the shape {state_array.shape}."
            )
        if episode_starts is not None:
            if np.size(episode_starts) != n_envs:
                raise InputError(
                    f"`episode_start` must have {n_envs} flag(s), one per observation, not {np.size(episode_starts)}."
                )
            state_array[:, :, np.asarray(episode_starts, dtype=bool).reshape(n_envs)] = 0
        return state_array

    def _select_greedy_actions(
        self, observations: Any, masks: np.ndarray | None, state: RecurrentState, episode_starts: np.ndarray | None
    ) -> tuple[np.ndarray, RecurrentState]:
        network = self.q_net
        state_array = self.prepare_state(state, episode_starts, get_batch_size(observations))
        packed_masks = pack_masks(masks)
        if self.use_fast_path and (evaluator := get_sequence_evaluator(network)):
            trace = evaluator.unroll_sequences(observations, state_array)
            actions, _ = evaluator.head.find_best_outputs(trace.head_inputs, packed_masks)
            return actions, tuple(get_final_state(trace.layer_traces))

        head_inputs, next_state = network.unroll_lstm(
            self._to_tensors(observations), self._to_tensors(state_array).unbind()
        )
        if self.use_fast_path:
            greedy = select_best_head_actions(network, head_inputs, packed_masks)
        else:
            greedy = self.layout.select_greedy_actions(network.compute_head(head_inputs).cpu().numpy(), packed_masks)
        return greedy.actions, tuple(tensor.cpu().numpy() for tensor in next_state)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.recurrence


class CnnLstmPolicy(LstmPolicy):
    """`LstmPolicy` for images. It takes the same arguments."""

    default_extractor = NatureCNN
