"""The Q-network of `LstmPolicy`, in plain torch."""

from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.networks import MaskedQNetwork

_NO_OUTPUT_LAYER = -1  # As the `output_dim` of SB3's `create_mlp`

LstmState = tuple[th.Tensor, th.Tensor]  # h and c, each of shape (layers, batch, units)


class LstmQNetwork(MaskedQNetwork):
    """A Q-network that applies `encoder`, `lstm` and the head to the features.

    :param pre_lstm_arch: The sizes of the dense layers before the LSTM
    :param lstm_hidden_size: The number of units in each LSTM layer
    :param n_lstm_layers: The number of LSTM layers
    :param lstm_skip: Whether the head also receives the LSTM's inputs
    :param kwargs: The arguments of `MaskedQNetwork`
    """

    def __init__(
        self, pre_lstm_arch: list[int], lstm_hidden_size: int, n_lstm_layers: int, lstm_skip: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        lstm_input_size = pre_lstm_arch[-1] if pre_lstm_arch else self.features_dim
        self.lstm_skip = lstm_skip
        self.encoder = nn.Sequential(
            *create_mlp(self.features_dim, _NO_OUTPUT_LAYER, pre_lstm_arch, self.activation_fn)
        )
        self.lstm = nn.LSTM(lstm_input_size, lstm_hidden_size, n_lstm_layers)
        head_input_size = lstm_hidden_size
        if lstm_skip:
            head_input_size += lstm_input_size
        self.q_net = self._create_mlp(head_input_size, self.layout.size)
        if self.state_value is not None:
            self.state_value = self._create_mlp(head_input_size, 1)

    def unroll_lstm(self, obs: Any, state: LstmState) -> tuple[th.Tensor, LstmState]:
        """Run the network up to its head.

        :param obs: The observations, of shape (time * batch, ...), time-major
        :param state: The LSTM state before the first time step
        :return: The head's inputs, of shape (time * batch, features), and the state after the last time step
        """
        lstm_inputs = self._run_layers(self.encoder, self.compute_features(obs))
        sequences = lstm_inputs.view(-1, state[0].shape[1], lstm_inputs.shape[1])
        lstm_outputs, state = self.lstm(sequences, state)
        lstm_outputs = lstm_outputs.flatten(0, 1)
        if self.lstm_skip:
            return th.cat((lstm_outputs, lstm_inputs), dim=1), state
        return lstm_outputs, state

    def forward(self, obs: Any, state: LstmState) -> tuple[th.Tensor, LstmState]:  # type: ignore[override]
        """Compute the Q-values of one time step or of whole sequences.

        :param obs: The observations, of shape (time * batch, ...), time-major
        :param state: The LSTM state before the first time step
        :return: The Q-values, of shape (time * batch, actions), and the state after the last time step
        """
        head_inputs, state = self.unroll_lstm(obs, state)
        return self.compute_head(head_inputs), state

    def _predict(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        raise InputError("A recurrent policy needs its LSTM state. Call `predict`, or `q_net(obs, state)`.")
