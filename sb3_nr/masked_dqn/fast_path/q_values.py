"""Evaluates a Q-network with the fastest method that gives the result of calling it.

In order of preference, that is a `Perceptron`, torch with a sparse output layer, or the network's `forward`.
"""

from typing import Any, Protocol

import numpy as np
import torch as th
from torch import nn

from sb3_nr.masked_dqn.batches import to_tensors
from sb3_nr.masked_dqn.candidate_network import CANDIDATES_KEY, CandidateNetwork
from sb3_nr.masked_dqn.fast_path import dense
from sb3_nr.masked_dqn.fast_path.candidate_values import CandidateEvaluator, get_candidate_evaluator
from sb3_nr.masked_dqn.fast_path.features import compute_features
from sb3_nr.masked_dqn.fast_path.hooks import is_unmodified
from sb3_nr.masked_dqn.fast_path.layer_views import get_views
from sb3_nr.masked_dqn.fast_path.perceptron import Perceptron
from sb3_nr.masked_dqn.masks import GreedyActions
from sb3_nr.masked_dqn.networks import MaskedQNetwork


class CompiledValues(Protocol):
    """Q-values that were computed without autograd, and that can be backpropagated once."""

    @property
    def values(self) -> np.ndarray:
        """The Q-values, of shape (batch,)."""

    def set_gradients(self, grad_values: np.ndarray) -> None:
        """Overwrite the `grad` of the network's parameters.

        :param grad_values: The gradient of the loss with respect to `values`
        """


def compute_action_values(network: Any, observations: Any, actions: Any) -> th.Tensor | CompiledValues:
    """Compute the result of `network.compute_action_values`, in a form that can be backpropagated.

    :param network: A `MaskedQNetwork` or a `QNetworkAdapter`
    :param observations: A batch of observations, as arrays or tensors
    :param actions: One zero-based action per observation
    """
    if evaluator := _get_evaluator(network, observations):
        return evaluator.compute_action_values(observations, actions)
    perceptron = _get_perceptron(network)
    if perceptron is not None:
        features = compute_features(network, observations)
        if isinstance(features, np.ndarray):
            return perceptron.compute_selected_outputs(features, actions)
        return compute_head_action_values(network, features, th.as_tensor(actions))  # The extractor needs autograd.
    device = network.device
    observations = to_tensors(observations, device)
    if _requires_forward_call(network):
        return network.compute_action_values(observations, to_tensors(actions, device))
    return compute_head_action_values(network, network.compute_features(observations), to_tensors(actions, device))


def get_value_array(q_values: th.Tensor | CompiledValues) -> np.ndarray:
    """Return Q-values as an array.

    :param q_values: The result of `compute_action_values`
    """
    return q_values.numpy(force=True) if isinstance(q_values, th.Tensor) else q_values.values


def select_best_actions(network: Any, observations: Any, packed_masks: np.ndarray | None) -> GreedyActions:
    """Compute the result of `network.select_best_actions`. Gradients must be disabled.

    :param network: A `MaskedQNetwork` or a `QNetworkAdapter`
    :param observations: A batch of observations, as arrays or tensors
    :param packed_masks: The allowed actions for each observation, or None to allow all
    """
    if evaluator := _get_evaluator(network, observations):
        return evaluator.select_best_actions(observations)
    perceptron = _get_perceptron(network)
    if perceptron is not None:
        return perceptron.find_best_outputs(compute_features(network, observations), packed_masks)
    observations = to_tensors(observations, network.device)
    if _requires_forward_call(network):
        return network.select_best_actions(observations, packed_masks)
    return select_best_head_actions(network, network.compute_features(observations), packed_masks)


def compute_head_action_values(network: MaskedQNetwork, head_inputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """Compute the Q-value of one action per sample, from the inputs of the network's head.

    :param network: The Q-network
    :param head_inputs: The inputs of `network.compute_head`
    :param actions: One zero-based action per sample
    """
    if _requires_all_outputs(network):
        return network.layout.gather_q_values(network.compute_head(head_inputs), actions)
    return dense.compute_selected_outputs(network.q_net, head_inputs, actions)


def select_best_head_actions(
    network: MaskedQNetwork, head_inputs: th.Tensor, packed_masks: np.ndarray | None
) -> GreedyActions:
    """Return each sample's best allowed action and its Q-value, from the head's inputs. Gradients must be disabled.

    :param network: The Q-network
    :param head_inputs: The inputs of `network.compute_head`
    :param packed_masks: The allowed actions for each sample, or None to allow all
    """
    if _requires_all_outputs(network):
        return network.layout.select_greedy_actions(network.compute_head(head_inputs).cpu().numpy(), packed_masks)
    return dense.find_best_outputs(network.q_net, head_inputs, packed_masks)


def _get_perceptron(network: Any) -> Perceptron | None:
    """Return the `Perceptron` that is equivalent to the network's head, or None if there is none."""
    if type(network) is not MaskedQNetwork or network.layout.is_multi or network.state_value is not None:
        return None
    return get_views(Perceptron, network, "q_net")


def _get_evaluator(network: Any, observations: Any) -> CandidateEvaluator | None:
    if not isinstance(network, CandidateNetwork):
        return None
    return get_candidate_evaluator(network, observations[CANDIDATES_KEY])


def _requires_forward_call(network: Any) -> bool:
    """Return whether the network is of another class, overrides `forward`, or has hooks."""
    if not isinstance(network, MaskedQNetwork):
        return True
    return type(network).forward is not MaskedQNetwork.forward or not is_unmodified(network, type(network))


def _requires_all_outputs(network: MaskedQNetwork) -> bool:
    """Return whether an action's Q-value may depend on more than one output of the last layer."""
    is_dueling = network.state_value is not None
    return network.layout.is_multi or is_dueling or not is_unmodified(network.q_net, nn.Sequential)
