"""Evaluates an `LstmQNetwork` and its gradients without autograd, with the classes of `masked_dqn.fast_path`."""

from typing import Any, NamedTuple

import numpy as np

from sb3_nr.masked_dqn.fast_path.features import compute_features
from sb3_nr.masked_dqn.fast_path.layer_views import get_views
from sb3_nr.masked_dqn.fast_path.lstm import LayerTrace, Lstm, get_final_state
from sb3_nr.masked_dqn.fast_path.perceptron import Activations, HiddenLayers, Perceptron, PerceptronOutputs
from sb3_nr.masked_dqn.fast_path.update import BatchValues
from sb3_nr.recurrent_dqn.buffers import SequenceBatch
from sb3_nr.recurrent_dqn.networks import LstmQNetwork


class SequenceTrace(NamedTuple):
    """The result of running a network up to its head."""

    encoder_activations: Activations
    layer_traces: list[LayerTrace]
    head_inputs: np.ndarray  # (time * batch, features)


class SequenceEvaluator(NamedTuple):
    """The compiled equivalents of a network's three parts."""

    network: LstmQNetwork
    encoder: HiddenLayers
    lstm: Lstm
    head: Perceptron

    def unroll_sequences(self, obs: Any, state: np.ndarray) -> SequenceTrace:
        """Do what `LstmQNetwork.unroll_lstm` does.

        :param obs: The observations, of shape (time * batch, ...), time-major
        :param state: h and c before the first time step, of shape (2, layers, batch, units)
        """
        activations = self.encoder.compute_activations(compute_features(self.network, obs))
        layer_traces = self.lstm.unroll_sequences(activations.values[-1], state)
        head_inputs = layer_traces[-1].outputs
        if self.network.lstm_skip:
            head_inputs = np.concatenate((head_inputs, activations.values[-1]), axis=1)
        return SequenceTrace(activations, layer_traces, head_inputs)

    def unroll_batch(self, batch: SequenceBatch) -> SequenceTrace:
        """Run a batch's burn-in, and then its sequences.

        :param batch: The sequences
        """
        state = batch.state
        if batch.burn_in is not None:
            burn_in_trace = self.unroll_sequences(batch.burn_in.observations, batch.burn_in.state)
            state = state.copy()
            state[:, :, batch.burn_in.sequence_indices] = get_final_state(burn_in_trace.layer_traces)
        return self.unroll_sequences(batch.observations, state)


class SequenceOutputs(NamedTuple):
    """The Q-values of the actions in a batch of sequences. It is a `CompiledValues`."""

    evaluator: SequenceEvaluator
    trace: SequenceTrace
    observation_indices: np.ndarray  # For each Q-value, its row of the head's inputs. No row occurs twice.
    head_outputs: PerceptronOutputs

    @property
    def values(self) -> np.ndarray:
        """The Q-values."""
        return self.head_outputs.values

    def set_gradients(self, grad_values: np.ndarray) -> None:
        """Overwrite the `grad` of the network's parameters.

        :param grad_values: The gradient of the loss with respect to `values`
        """
        network, encoder, lstm, head = self.evaluator
        grad_head_inputs = np.zeros_like(self.trace.head_inputs)
        grad_head_inputs[self.observation_indices] = head.backpropagate_outputs(self.head_outputs, grad_values, True)
        unit_count = network.lstm.hidden_size
        grad_lstm_inputs = lstm.backpropagate_layers(self.trace.layer_traces, grad_head_inputs[:, :unit_count])
        if network.lstm_skip:
            grad_lstm_inputs += grad_head_inputs[:, unit_count:]
        encoder.backpropagate_layers(self.trace.encoder_activations, grad_lstm_inputs, needs_input_gradient=False)


def get_sequence_evaluator(network: LstmQNetwork) -> SequenceEvaluator | None:
    """Return the evaluator that is equivalent to a network, or None if there is none.

    :param network: The online network or the target network
    """
    if type(network) is not LstmQNetwork or network.layout.is_multi or network.state_value is not None:
        return None
    if any(parameter.requires_grad for parameter in network.features_extractor.parameters()):  # It needs autograd.
        return None
    encoder = get_views(HiddenLayers, network, "encoder")
    lstm = get_views(Lstm, network, "lstm")
    head = get_views(Perceptron, network, "q_net")
    if encoder is None or lstm is None or head is None:
        return None
    return SequenceEvaluator(network, encoder, lstm, head)


def evaluate_sequences(
    online: SequenceEvaluator, target: SequenceEvaluator, batch: SequenceBatch, double_q: bool
) -> BatchValues:
    """Compute the Q-values of the actions taken, and the values to bootstrap from.

    :param online: The online network's evaluator
    :param target: The target network's evaluator
    :param batch: The sequences
    :param double_q: Whether the online network selects the next action
    """
    indices = batch.observation_indices
    next_indices = batch.next_observation_indices
    target_inputs = target.unroll_batch(batch).head_inputs.take(next_indices, axis=0)
    trace = online.unroll_batch(batch)
    if double_q:
        best_actions, _ = online.head.find_best_outputs(trace.head_inputs.take(next_indices, axis=0), batch.next_masks)
        next_values = target.head.compute_selected_outputs(target_inputs, best_actions).values
    else:
        _, next_values = target.head.find_best_outputs(target_inputs, batch.next_masks)
    head_outputs = online.head.compute_selected_outputs(trace.head_inputs.take(indices, axis=0), batch.actions)
    return SequenceOutputs(online, trace, indices, head_outputs), next_values
