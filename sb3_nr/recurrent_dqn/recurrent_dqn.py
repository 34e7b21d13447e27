"""RecurrentDQN: MaskedDQN with an LSTM."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.fast_path.q_values import compute_head_action_values, select_best_head_actions
from sb3_nr.masked_dqn.fast_path.update import BatchValues
from sb3_nr.masked_dqn.masked_dqn import MaskedDQN
from sb3_nr.masked_dqn.replay_setup import create_replay_buffer
from sb3_nr.recurrent_dqn.buffers import STATE_COLUMN, SequenceBatch, SequenceReplayBuffer
from sb3_nr.recurrent_dqn.fast_path import evaluate_sequences, get_sequence_evaluator
from sb3_nr.recurrent_dqn.networks import LstmQNetwork
from sb3_nr.recurrent_dqn.policies import CnnLstmPolicy, LstmPolicy

_MAX_STORED_STATE = 6e4  # Just below 65504, the largest float16


class RecurrentDQN(MaskedDQN):
    """Deep recurrent Q-learning with action masks.

    A replayed sequence starts from the LSTM state that was stored during acting, as in R2D2 (Kapturowski et al., 2019).
    Each env has a separate state, which also advances on random actions, and which is cleared when an episode starts.
    `predict` takes the `state` that it last returned, and `episode_start`.

    :param policy: "MlpLstmPolicy", "MultiInputLstmPolicy", "CnnLstmPolicy", or a subclass of `LstmPolicy`
    :param env: The env to learn from, or its id
    :param args: The further positional arguments of `MaskedDQN`
    :param sequence_length: The maximum number of transitions in a replayed sequence. `batch_size` counts sequences.
    :param burn_in: The number of steps before a sequence that refresh its stored state, without gradients
    :param kwargs: The keyword arguments of `MaskedDQN`
    """

    algorithm_name = "RecurrentDQN"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpLstmPolicy": LstmPolicy,
        "MultiInputLstmPolicy": LstmPolicy,
        "CnnLstmPolicy": CnnLstmPolicy,
    }

    policy: LstmPolicy

    def __init__(
        self,
        policy: str | type[LstmPolicy],
        env: GymEnv | str,
        *args: Any,
        sequence_length: int = 20,
        burn_in: int = 5,
        **kwargs: Any,
    ) -> None:
        self.sequence_length = sequence_length
        self.burn_in = burn_in
        super().__init__(policy, env, *args, **kwargs)

    def _validate_hyperparameters(self) -> None:
        super()._validate_hyperparameters()
        if self.sequence_length < 1:
            raise InputError(f"sequence_length must be at least 1, not {self.sequence_length!r}.")
        if self.burn_in < 0:
            raise InputError(f"burn_in must be at least 0, not {self.burn_in!r}.")
        buffer_class = self.replay_buffer_class
        if buffer_class is not None and not issubclass(buffer_class, SequenceReplayBuffer):
            raise InputError(
                f"replay_buffer_class must be a subclass of SequenceReplayBuffer, not {buffer_class.__name__}."
            )

    def _create_replay_buffer(self) -> SequenceReplayBuffer:
        buffer = create_replay_buffer(self, sequence_length=self.sequence_length, burn_in=self.burn_in)
        single_env_state = self.policy.prepare_state(None, None, n_envs=1)[:, :, 0]
        # The rounding error of float16 is smaller than the drift of a stored state as the weights change.
        buffer.declare_column(STATE_COLUMN, single_env_state.shape, np.float16)
        return buffer

    def _count_rows_per_batch(self) -> int:
        return self.batch_size * self.sequence_length

    def _get_extra_columns(self) -> dict[str, np.ndarray]:
        state = self.policy.prepare_state(self._previous_state, self._last_episode_starts, self.n_envs)
        return {STATE_COLUMN: np.clip(state, -_MAX_STORED_STATE, _MAX_STORED_STATE).transpose(2, 0, 1, 3)}

    def _compute_q_values(self, network: LstmQNetwork, batch: SequenceBatch) -> th.Tensor:
        return network.compute_head(_unroll_sequences(network, batch)[batch.observation_indices])

    def _compute_next_q_values(self, network: LstmQNetwork, batch: SequenceBatch) -> th.Tensor:
        return network.compute_head(_unroll_sequences(network, batch)[batch.next_observation_indices])

    def _evaluate_fast(self, batch: SequenceBatch) -> BatchValues:
        online_network = self.policy.q_net
        target_network = self.policy.q_net_target
        online = get_sequence_evaluator(online_network)
        target = get_sequence_evaluator(target_network)
        if online is not None and target is not None:
            return evaluate_sequences(online, target, batch, self.double_q)

        batch = batch.to_tensors(self.device)
        online_inputs = _unroll_sequences(online_network, batch)  # Double Q-learning reuses these.
        with th.no_grad():
            target_inputs = _unroll_sequences(target_network, batch).index_select(0, batch.next_observation_indices)
            if self.double_q:
                next_inputs = online_inputs.index_select(0, batch.next_observation_indices)
                best_actions, _ = select_best_head_actions(online_network, next_inputs, batch.next_masks)
                next_actions = th.as_tensor(best_actions, device=self.device)
                next_values = compute_head_action_values(target_network, target_inputs, next_actions).cpu().numpy()
            else:
                _, next_values = select_best_head_actions(target_network, target_inputs, batch.next_masks)
        current_inputs = online_inputs.index_select(0, batch.observation_indices)
        return compute_head_action_values(online_network, current_inputs, batch.actions), next_values


def _unroll_sequences(network: LstmQNetwork, batch: SequenceBatch) -> th.Tensor:
    """Run the burn-in, and return the inputs of the network's head for each of the batch's observations."""
    state = batch.state
    burn_in = batch.burn_in
    if burn_in is not None:
        with th.no_grad():
            _, refreshed_state = network.unroll_lstm(burn_in.observations, (burn_in.state[0], burn_in.state[1]))
            state = state.index_copy(2, burn_in.sequence_indices, th.stack(refreshed_state))
    head_inputs, _ = network.unroll_lstm(batch.observations, (state[0], state[1]))
    return head_inputs
