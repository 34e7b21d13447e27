"""The compiled fast path gives the results of plain torch."""

import copy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn
from torch.nn.utils import prune
from toy_envs import CandidateEnv, MultiDiscreteEnv, RandomMaskEnv

from sb3_nr import MaskedDQN, RecurrentDQN
from sb3_nr.masked_dqn.fast_path import dense, q_values
from sb3_nr.masked_dqn.fast_path.activations import apply_tanh
from sb3_nr.masked_dqn.fast_path.lstm import Lstm, get_final_state
from sb3_nr.masked_dqn.fast_path.perceptron import Perceptron
from sb3_nr.masked_dqn.fast_path.products import TransposedWeight, multiply_matrices
from sb3_nr.masked_dqn.masks import pack_masks

MLP = partial(MaskedDQN, "MlpPolicy")
CANDIDATES = partial(MaskedDQN, "CandidatePolicy")
LSTM = partial(RecurrentDQN, "MlpLstmPolicy")
EXTENSIONS = {"double_q": True, "n_steps": 2, "prioritized_replay": True}
CONFIGURATIONS = {
    "default": (MLP, RandomMaskEnv, {}),
    "no masks": (MLP, partial(RandomMaskEnv, None), {"loss": "mse", "max_grad_norm": None}),
    "many actions": (MLP, partial(RandomMaskEnv, "method", 300, truncates=True), {"max_grad_norm": 0.05}),
    "extensions": (MLP, partial(RandomMaskEnv, "info"), EXTENSIONS),
    "tanh": (MLP, RandomMaskEnv, {"policy_kwargs": {"activation_fn": nn.Tanh}}),
    "elu": (MLP, RandomMaskEnv, {"policy_kwargs": {"activation_fn": nn.ELU}}),
    "dueling multi-discrete": (MLP, MultiDiscreteEnv, EXTENSIONS | {"dueling": True}),
    "candidates": (CANDIDATES, CandidateEnv, EXTENSIONS),
    "candidates without discount": (CANDIDATES, CandidateEnv, {"gamma": 0.0}),
    "mean baseline with double q": (CANDIDATES, partial(CandidateEnv, context=True), EXTENSIONS),
    "max baseline without double q": (
        CANDIDATES,
        partial(CandidateEnv, context=True),
        {"policy_kwargs": {"baseline": "max", "context_arch": []}},
    ),
    "mean baseline": (CANDIDATES, partial(CandidateEnv, context=True), {}),
    "max baseline": (
        CANDIDATES,
        partial(CandidateEnv, context=True),
        EXTENSIONS | {"policy_kwargs": {"baseline": "max"}},
    ),
    "lstm": (LSTM, RandomMaskEnv, {"burn_in": 1, "sequence_length": 2}),
    "lstm with skip": (
        LSTM,
        partial(RandomMaskEnv, None),
        {"burn_in": 2, "policy_kwargs": {"lstm_skip": True, "n_lstm_layers": 2, "activation_fn": nn.SiLU}},
    ),
    "lstm without dense layers": (LSTM, RandomMaskEnv, {"policy_kwargs": {"pre_lstm_arch": [], "net_arch": []}}),
    "dueling lstm": (LSTM, RandomMaskEnv, {"burn_in": 1, "dueling": True, "double_q": True}),
    "elu lstm": (LSTM, RandomMaskEnv, {"policy_kwargs": {"activation_fn": nn.ELU}}),
    "lstm extensions": (LSTM, partial(RandomMaskEnv, "method", truncates=True), EXTENSIONS),
}


def train_model(configuration_name, use_fast_path):
    """Return a model after 8 gradient steps on 160 epsilon-greedy transitions."""
    algorithm, make_env, settings = CONFIGURATIONS[configuration_name]
    settings = copy.deepcopy(settings)
    # Adam divides by the gradient's magnitude. A larger epsilon keeps it from amplifying rounding noise around 0.
    settings.setdefault("policy_kwargs", {})["optimizer_kwargs"] = {"eps": 1e-3}
    model = algorithm(
        make_vec_env(make_env, 4, seed=0),
        learning_rate=0.003,
        learning_starts=32,
        target_update_interval=40,
        exploration_final_eps=0.3,
        seed=0,
        use_fast_path=use_fast_path,
        **settings,
    )
    initial_weights = model.policy.parameters_to_vector()
    model.learn(160)
    assert model._n_updates == 8
    assert np.abs(model.policy.parameters_to_vector() - initial_weights).max() > 1e-3
    return model


@pytest.mark.parametrize("configuration_name", CONFIGURATIONS)
def test_fast_path_matches_plain_torch(configuration_name):
    fast_model = train_model(configuration_name, use_fast_path=True)
    plain_model = train_model(configuration_name, use_fast_path=False)
    assert np.array_equal(*(model.replay_buffer.columns["action"][:160] for model in (fast_model, plain_model)))
    th.testing.assert_close(fast_model.policy.state_dict(), plain_model.policy.state_dict(), atol=5e-6, rtol=1e-4)
    fast_loss, plain_loss = (model.logger.name_to_value["train/loss"] for model in (fast_model, plain_model))
    assert fast_loss == pytest.approx(plain_loss, rel=1e-4)


@pytest.mark.parametrize("configuration_name", ["default", "mean baseline", "lstm"])
def test_switch_determines_whether_fast_path_code_runs(configuration_name):
    def uses_fast_path_code(use_fast_path):
        file_names = set()
        previous_profiler = sys.getprofile()
        sys.setprofile(lambda frame, *_: file_names.add(frame.f_code.co_filename))
        try:
            train_model(configuration_name, use_fast_path)
        finally:
            sys.setprofile(previous_profiler)
        return any(Path(file_name).parent.name == "fast_path" for file_name in file_names)

    train_model(configuration_name, use_fast_path=True)  # Compiling under a profiler would be slow.
    assert uses_fast_path_code(True)
    assert not uses_fast_path_code(False)


def test_switch_is_saved_and_can_be_overridden_by_load(tmp_path):
    MLP(RandomMaskEnv(), use_fast_path=False).save(tmp_path / "model")
    assert not MaskedDQN.load(tmp_path / "model").q_net.use_fast_path
    assert MaskedDQN.load(tmp_path / "model", use_fast_path=True).q_net.use_fast_path


@pytest.mark.parametrize("allowed_fraction", [0.02, 0.5, 0.95, 1])
@pytest.mark.parametrize(("hidden_size", "n_actions"), [(64, 1), (64, 64), (64, 2000), (50, 65), (7, 130), (200, 130)])
def test_best_outputs_match_full_layer(hidden_size, n_actions, allowed_fraction):
    th.manual_seed(0)
    layers = nn.Sequential(nn.Linear(5, hidden_size), nn.ReLU(), nn.Linear(hidden_size, n_actions))
    inputs = th.randn(40, 5)
    masks = th.rand(40, n_actions) < allowed_fraction
    masks[range(40), th.randint(n_actions, (40,))] = True
    with th.no_grad():
        expected = th.where(masks, layers(inputs), -th.inf).max(dim=1)
        actual = dense.find_best_outputs(layers, inputs, pack_masks(masks.numpy()))
    assert np.array_equal(actual.actions, expected.indices)
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)


def test_selected_outputs_match_values_and_gradients_of_full_layer():
    th.manual_seed(0)
    layers = nn.Sequential(nn.ReLU(), nn.Linear(5, 9), nn.ReLU(), nn.Linear(9, 7))
    inputs = th.randn(30, 5, requires_grad=True)
    output_indices = th.randint(6, (30,))
    grad_outputs = th.randn(30)
    actual = dense.compute_selected_outputs(layers, inputs, output_indices)
    expected = layers(inputs)[range(30), output_indices]
    th.testing.assert_close(actual, expected)
    variables = [inputs, *layers.parameters()]
    th.testing.assert_close(*(th.autograd.grad(outputs @ grad_outputs, variables) for outputs in (actual, expected)))


def test_shape_mismatch_raises_instead_of_reading_out_of_bounds():
    layers = nn.Sequential(nn.Linear(5, 7))
    with pytest.raises(IndexError):
        dense.compute_selected_outputs(layers, th.zeros(1, 5), th.tensor([7]))
    with pytest.raises(RuntimeError, match="Shape mismatch"):
        dense.compute_selected_outputs(layers, th.zeros(1, 6), th.tensor([0]))
    with pytest.raises(RuntimeError, match="Shape mismatch"), th.no_grad():
        dense.find_best_outputs(layers, th.zeros(1, 5), pack_masks(np.ones((1, 100), dtype=bool)))


@pytest.mark.parametrize("activation_fn", [nn.ReLU, nn.Tanh, nn.SiLU])
@pytest.mark.parametrize("layer_sizes", [(5, 7), (53, 64, 64, 70), (5, 9, 200, 64, 7), (3, 16, 20, 32, 7)])
def test_perceptron_matches_values_and_gradients_of_autograd(layer_sizes, activation_fn):
    th.manual_seed(0)
    input_size, *hidden_sizes, output_size = layer_sizes
    layers = nn.Sequential(*create_mlp(input_size, output_size, hidden_sizes, activation_fn))
    perceptron = Perceptron(layers, parent_modules=[])
    for _ in range(2):  # The second backward pass must overwrite the gradients of the first.
        inputs = th.randn(31, input_size)
        output_indices = th.randint(6, (31,))
        grad_outputs = th.randn(31)
        actual = perceptron.compute_selected_outputs(inputs.numpy(), output_indices.numpy())
        actual.set_gradients(grad_outputs.numpy())
    expected = layers(inputs)[range(31), output_indices]
    th.testing.assert_close(th.from_numpy(actual.values), expected)
    expected_gradients = th.autograd.grad(expected @ grad_outputs, list(layers.parameters()))
    th.testing.assert_close([parameter.grad for parameter in layers.parameters()], expected_gradients)


@pytest.mark.parametrize(
    "modify_layers",
    [
        lambda layers: prune.l1_unstructured(layers[0], "weight", 0.5),
        lambda layers: nn.utils.parametrizations.weight_norm(layers[2]),
        lambda layers: layers[0].weight.requires_grad_(False),
        lambda layers: layers[4].bias.register_hook(th.zeros_like),
        lambda layers: setattr(layers[4], "bias", nn.Parameter(th.arange(6.0))),
        lambda layers: layers.__setitem__(1, nn.Tanh()),
    ],
)
def test_fast_path_follows_network_modified_after_training(modify_layers):
    network = MLP(RandomMaskEnv("info"), seed=0).learn(104).q_net
    modify_layers(network.q_net)
    inputs = th.randn(30, 3)
    actions = th.randint(6, (30,))

    def compute_values_and_gradients(compute_values):
        network.zero_grad()
        values = compute_values()
        if isinstance(values, th.Tensor):
            values.backward(th.ones(30))
        else:
            values.set_gradients(np.ones(30, np.float32))
        return [
            q_values.get_value_array(values),
            *(copy.deepcopy(parameter.grad) for parameter in network.parameters()),
        ]

    actual = compute_values_and_gradients(lambda: q_values.compute_action_values(network, inputs, actions.numpy()))
    expected = compute_values_and_gradients(lambda: network(inputs)[range(30), actions])
    th.testing.assert_close(actual, expected)


@pytest.mark.parametrize("weight_scale", [1, 30])  # The larger weights saturate the gates.
@pytest.mark.parametrize(
    ("step_count", "batch_size", "unit_count", "layer_count"),
    [(1, 1, 50, 1), (7, 9, 17, 2), (3, 4, 3, 1), (3, 4, 80, 1)],
)
def test_lstm_matches_values_and_gradients_of_torch(step_count, batch_size, unit_count, layer_count, weight_scale):
    th.manual_seed(0)
    lstm = nn.LSTM(20, unit_count, layer_count)
    lstm.weight_ih_l0.data *= weight_scale
    inputs = th.randn(step_count, batch_size, 20, requires_grad=True)
    state = th.randn(2, layer_count, batch_size, unit_count)
    outputs, final_state = lstm(inputs, state.unbind())
    grad_outputs = th.randn_like(outputs)
    gradients = th.autograd.grad(outputs, [inputs, *lstm.parameters()], grad_outputs)
    expected = [outputs.flatten(0, 1), th.stack(final_state), gradients[0].flatten(0, 1), *gradients[1:]]

    compiled_lstm = Lstm(lstm, parent_modules=[])
    traces = compiled_lstm.unroll_sequences(inputs.detach().flatten(0, 1).numpy(), state.numpy())
    arrays = (
        traces[-1].outputs,
        get_final_state(traces),
        compiled_lstm.backpropagate_layers(traces, grad_outputs.numpy()),
    )
    actual = [*map(th.from_numpy, arrays), *(parameter.grad for parameter in lstm.parameters())]
    th.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


def test_tanh_is_exact_up_to_rounding():
    values = np.append(np.linspace(-12, 12, 4001, dtype=np.float32), np.float32([1e30, -np.inf, np.nan]))
    expected = np.tanh(values.astype(float))
    apply_tanh(values, np.empty_like(values))
    np.testing.assert_allclose(values, expected, rtol=5e-7)


@pytest.mark.parametrize("row_count", [0, 1, 2, 3, 13])
@pytest.mark.parametrize(("input_size", "output_size"), [(5, 3), (5, 16), (9, 17), (9, 32), (3, 50), (150, 150)])
def test_matrix_product_matches_numpy(row_count, input_size, output_size):
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((row_count, input_size), np.float32)
    weight = rng.standard_normal((output_size, input_size), np.float32)
    bias = rng.standard_normal(output_size, np.float32)
    actual = multiply_matrices(inputs, TransposedWeight(weight).prepare_operand(row_count), bias, applies_relu=True)
    np.testing.assert_allclose(actual, np.maximum(inputs @ weight.T + bias, 0), atol=1e-4)


@pytest.mark.parametrize("layers_name", ["q_net", "value_net"])
def test_hooks_of_candidate_network_are_called(layers_name):
    model = CANDIDATES(CandidateEnv(context=True), seed=0).learn(104)
    calls = []
    getattr(model.q_net, layers_name)[0].register_forward_hook(lambda *_: calls.append(None))
    model.train(gradient_steps=1, batch_size=8)
    assert len(calls) == 1
