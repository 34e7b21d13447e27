"""The gradient step of `MaskedDQN.train`, with the loss and its gradient computed in a kernel."""

from typing import Any

import numpy as np
import torch as th

from sb3_nr._jit.decorators import kernel
from sb3_nr.masked_dqn.batches import TransitionBatch
from sb3_nr.masked_dqn.fast_path.adam import try_adam_step
from sb3_nr.masked_dqn.fast_path.q_values import (
    CompiledValues,
    compute_action_values,
    get_value_array,
    select_best_actions,
)
from sb3_nr.masked_dqn.optimization import clip_and_step

# The Q-values of the actions taken, to backpropagate, and the target network's values of the next states.
BatchValues = tuple[th.Tensor | CompiledValues, np.ndarray]


def evaluate_batch(online_network: Any, target_network: Any, batch: TransitionBatch, double_q: bool) -> BatchValues:
    """Compute the Q-values of the actions taken, and the values to bootstrap from.

    :param online_network: A `MaskedQNetwork` or a `QNetworkAdapter`
    :param target_network: The target network, in the same form
    :param batch: The transitions. The masks that follow terminal transitions are cleared in place.
    :param double_q: Whether the online network selects the next action
    """
    if not batch.discounts.any():  # All transitions are terminal, so any array serves as the next values.
        return compute_action_values(online_network, batch.observations, batch.actions), batch.discounts
    if batch.next_masks is not None:
        batch.next_masks[batch.discounts == 0] = 0  # The kernel skips empty masks.
    with th.set_grad_enabled(False):
        if double_q:
            best_actions, _ = select_best_actions(online_network, batch.next_observations, batch.next_masks)
            next_values = get_value_array(compute_action_values(target_network, batch.next_observations, best_actions))
        else:
            _, next_values = select_best_actions(target_network, batch.next_observations, batch.next_masks)
    return compute_action_values(online_network, batch.observations, batch.actions), next_values


def apply_gradient_step(
    batch: Any,
    values: BatchValues,
    loss_name: str,
    optimizer: th.optim.Optimizer,
    parameters: list[th.Tensor],
    max_grad_norm: float | None,
) -> tuple[float, np.ndarray]:
    """Compute the TD errors, backpropagate the loss, and step the optimizer.

    :param batch: A `TransitionBatch` or a `SequenceBatch`
    :param values: The batch's Q-values and next-state values
    :param loss_name: "huber" or "mse"
    :param optimizer: The online network's optimizer
    :param parameters: The online network's parameters
    :param max_grad_norm: The maximum norm of the gradient, or None for no clipping
    :return: The mean loss, and each transition's TD error
    """
    current_q_values, next_q_values = values
    q_values = get_value_array(current_q_values)
    weights = np.ones(len(q_values), np.float32) if batch.weights is None else batch.weights
    columns = np.array((q_values, batch.returns, batch.discounts, next_q_values, weights), np.float32)
    td_errors, mean_loss_gradient = np.empty((2, len(q_values)), np.float32)
    loss = _compute_loss(columns, loss_name == "huber", td_errors, mean_loss_gradient)

    for parameter in parameters:  # Equivalent to `zero_grad`, at a tenth of its cost
        parameter.grad = None
    if isinstance(current_q_values, th.Tensor):
        current_q_values.backward(th.as_tensor(mean_loss_gradient, device=current_q_values.device))
    else:
        current_q_values.set_gradients(mean_loss_gradient)
    if not try_adam_step(optimizer, max_grad_norm):
        clip_and_step(optimizer, parameters, max_grad_norm)
    return loss, td_errors


@kernel
def _compute_loss(columns: np.ndarray, is_huber: bool, td_errors: np.ndarray, gradients: np.ndarray) -> float:
    """Return the weighted mean loss, and fill its gradient. Huber's loss is torch's `smooth_l1_loss`."""
    total = 0.0
    for sample_index in range(len(td_errors)):
        q_value, n_step_return, discount, next_q_value, weight = columns[:, sample_index]
        # The value after a terminal transition may be infinite, and 0 * inf is NaN.
        td_error = q_value - (n_step_return + discount * next_q_value if discount > 0 else n_step_return)
        if not is_huber:
            loss = td_error**2
            slope = 2 * td_error
        elif abs(td_error) > 1:
            loss = abs(td_error) - 0.5
            slope = np.sign(td_error)
        else:
            loss = td_error**2 / 2
            slope = td_error
        total += weight * loss
        td_errors[sample_index] = td_error
        gradients[sample_index] = weight * slope / len(td_errors)
    return total / len(td_errors)
