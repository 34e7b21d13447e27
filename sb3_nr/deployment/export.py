"""Exporting the greedy policy of a MaskedDQN or a RecurrentDQN as an ONNX graph."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import write_atomically
from sb3_nr.masked_dqn import CandidatePolicy, MaskedPolicy
from sb3_nr.masked_dqn.candidate_network import CANDIDATES_KEY, CandidateNetwork
from sb3_nr.masked_dqn.masks import MASK_KEY, mask_q_values
from sb3_nr.masked_dqn.networks import select_inputs
from sb3_nr.masked_dqn.wrappers import OBSERVATION_KEY
from sb3_nr.recurrent_dqn.policies import LstmPolicy

LSTM_STATE_NAMES = ("lstm_h", "lstm_c")
# The exporter treats an axis of size 0 or 1 as a constant, so the dynamic axes of the example inputs are longer.
EXAMPLE_BATCH_SIZE = 3
EXAMPLE_CANDIDATE_COUNT = 4


def export_onnx(
    policy: MaskedPolicy, path: str | os.PathLike[str], normalization: dict[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Write the greedy policy as an ONNX graph.

    The inputs are the observation entries that the network reads, `action_mask`, and an LSTM's `lstm_h` and `lstm_c`.
    The outputs are `action`, which is the action space's `start - 1` where a mask is empty; `q_values`, with minus
    infinity for invalid actions; and an LSTM's `next_lstm_h` and `next_lstm_c`.

    :param policy: The policy of a MaskedDQN or a RecurrentDQN.
    :param path: The file to write.
    :param normalization: The model's `normalization`. The graph applies it, and so takes unnormalized observations.
    :return: The `role`, `name`, `type` and `shape` of each input and output.
    """
    if find_spec("onnxscript") is None:
        raise InputError('Exporting needs the `onnx` extra: run `pip install ".[onnx]"` in the clone of sb3-nr.')
    inputs, dynamic_axes = _make_example_inputs(policy)
    output_names = ["action", "q_values", *(f"next_{name}" for name in LSTM_STATE_NAMES if name in inputs)]
    with _suppress_exporter_warnings():
        program = th.onnx.export(
            _GreedyStep(policy, inputs, normalization).eval(),
            (list(inputs.values()),),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=(list(dynamic_axes.values()),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces with local paths
    with write_atomically(path) as temporary_path:
        program.save(temporary_path, external_data=False)
    input_descriptions = [_describe_tensor("input", tensor) for tensor in graph.inputs]
    output_descriptions = [_describe_tensor("output", tensor) for tensor in graph.outputs]
    return input_descriptions + output_descriptions


class _GreedyStep(nn.Module):
    """The module to export: normalization, the Q-network, and the masked argmax."""

    def __init__(self, policy: MaskedPolicy, example_inputs: dict[str, th.Tensor], normalization: Any) -> None:
        super().__init__()
        self.network = policy.q_net
        self.input_names = list(example_inputs)
        self.input_space = policy.input_space
        self.layout = policy.layout
        self.normalization = normalization or {"mean": {}}
        means = self.normalization["mean"]
        for key, mean in means.items():
            if key in example_inputs and mean.shape != example_inputs[key].shape[1:]:
                expected_shape = tuple(example_inputs[key].shape[1:])
                raise InputError(
                    f"VecNormalize has {key!r} of shape {mean.shape}, but the model expects {expected_shape}."
                )
        entry_spaces = policy.get_entry_spaces()
        if not means.keys() <= entry_spaces.keys():
            raise InputError(
                f"VecNormalize has the entries {list(means)}, but the model's observation has {list(entry_spaces)}."
            )

    def forward(self, tensors: list[th.Tensor]) -> tuple[th.Tensor, ...]:
        inputs = {key: self._normalize_input(key, value) for key, value in zip(self.input_names, tensors, strict=True)}
        masks = inputs[MASK_KEY]
        lstm_state = tuple(inputs[name] for name in LSTM_STATE_NAMES if name in inputs)
        if isinstance(self.network, CandidateNetwork):
            q_values = self.network.compute_scores(inputs[CANDIDATES_KEY])
        elif lstm_state:
            q_values, lstm_state = self.network(select_inputs(inputs, self.input_space), lstm_state)
        else:
            q_values = self.network(select_inputs(inputs, self.input_space))
        return self.layout.compute_greedy_env_actions(q_values, masks), mask_q_values(q_values, masks), *lstm_state

    def _normalize_input(self, key: str, values: th.Tensor) -> th.Tensor:
        if key not in self.normalization["mean"]:
            return values
        if values.dtype != th.float64:
            values = values.float()
        mean = values.new_tensor(self.normalization["mean"][key])
        deviation = values.new_tensor(self.normalization["deviation"][key])
        clip = self.normalization["clip"]
        return ((values - mean) / deviation).clamp(-clip, clip).float()


def _make_example_inputs(policy: MaskedPolicy) -> tuple[dict[str, th.Tensor], dict[str, dict[int, str]]]:
    """Return an example tensor for each input, and the names of its dynamic axes."""
    input_spaces = getattr(policy.input_space, "spaces", {OBSERVATION_KEY: policy.input_space})
    arrays = {
        key: np.zeros((EXAMPLE_BATCH_SIZE, *space.shape), space.dtype)
        for key, space in input_spaces.items()
        if key != MASK_KEY
    }
    arrays[MASK_KEY] = np.ones((EXAMPLE_BATCH_SIZE, policy.layout.size), dtype=bool)
    dynamic_axes = {key: {0: "batch"} for key in arrays}
    if isinstance(policy, CandidatePolicy):
        # The graph omits the context, which does not change the ranking of the candidates.
        arrays = {key: arrays[key][:, :1].repeat(EXAMPLE_CANDIDATE_COUNT, axis=1) for key in (CANDIDATES_KEY, MASK_KEY)}
        dynamic_axes = {key: {0: "batch", 1: "rows"} for key in arrays}
    if isinstance(policy, LstmPolicy):
        arrays |= zip(LSTM_STATE_NAMES, policy.prepare_state(None, None, EXAMPLE_BATCH_SIZE), strict=True)
        dynamic_axes |= {name: {1: "batch"} for name in LSTM_STATE_NAMES}
    return {key: th.tensor(array, device=policy.device) for key, array in arrays.items()}, dynamic_axes


def _describe_tensor(role: str, tensor: Any) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return {"role": role, "name": tensor.name, "type": tensor.dtype.numpy().name, "shape": shape}


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress the exporter's warnings, which concern torch's internals and a missing torchvision."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
