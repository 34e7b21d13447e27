"""The network of a saved CandidatePolicy, run in compiled code without torch."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel, vectorized_kernel
from sb3_nr._jit.matmul import SIMD_LANES, apply_dense_layer
from sb3_nr._jit.records import create_aligned_array
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import read_metadata

ZIP_MEMBER = "candidate_scorer.npz"
FORMAT_VERSION = 1
MAX_BATCH_SIZE = 32


class CompiledMlp(NamedTuple):
    """A ReLU network from one row of features to one score. It holds scratch space, so each thread needs a copy."""

    hidden_layers: np.ndarray  # [layer, the bias and then each input's weights, unit], padded with 0
    output_layer: np.ndarray  # the weights, and then the bias
    widths: np.ndarray  # the feature count, each hidden layer's unit count, and 1
    # [2, row, unit]: layers alternate between the two buffers. The extra last row holds the shared features' part.
    activations: np.ndarray
    batch_indices: np.ndarray  # the input of `score_batch`: the indices of the rows to score
    scores: np.ndarray  # its output, in the same order

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> CompiledMlp:
        """Build a network from its parameters.

        :param arrays: `weight_0` with the shape (outputs, inputs), `bias_0`, `weight_1`, and so on.
        """
        layer_count = sum(name.startswith("weight_") for name in arrays)
        weights = [arrays[f"weight_{layer_index}"] for layer_index in range(layer_count)]
        widths = [weights[0].shape[1], *(len(weight) for weight in weights)]
        shapes = [weight.shape for weight in weights]
        if widths[-1] != 1 or [shape[::-1] for shape in shapes] != list(pairwise(widths)):
            raise ValueError(f"the weight shapes {shapes} do not chain from the features to one score")

        padded_width = ceil_div(max(widths[1:]), SIMD_LANES) * SIMD_LANES
        hidden_layers = create_aligned_array((layer_count - 1, 1 + max(widths), padded_width), np.float32)
        for layer_index, weight in enumerate(weights[:-1]):
            unit_count, input_count = weight.shape
            bias = arrays[f"bias_{layer_index}"]
            hidden_layers[layer_index, : 1 + input_count, :unit_count] = np.vstack([bias, weight.T])
        activation_width = ceil_div(max(widths), SIMD_LANES) * SIMD_LANES
        return cls(
            hidden_layers=hidden_layers,
            output_layer=np.append(weights[-1], arrays[f"bias_{layer_count - 1}"].reshape(1)).astype(np.float32),
            widths=np.array(widths),
            activations=create_aligned_array((2, MAX_BATCH_SIZE + 1, activation_width), np.float32),
            batch_indices=np.zeros(MAX_BATCH_SIZE, np.int64),
            scores=np.zeros(MAX_BATCH_SIZE),
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str], feature_names: Iterable[str] | None = None) -> CompiledMlp:
        """Read a network from a model's zip. Unlike loading the model, this runs no code from the file.

        :param path: The zip of a model with a CandidatePolicy.
        :param feature_names: The columns of the rows that it will score, or None for those that it was trained on. The
            model reads its own features among them by name, so an env can gain features that it ignores.
        """
        try:
            with zipfile.ZipFile(path) as archive, np.load(archive.open(ZIP_MEMBER)) as arrays:
                if arrays["format_version"] != FORMAT_VERSION:
                    raise ValueError(f"its format {arrays['format_version']} needs a newer sb3-nr")
                parameters = dict(arrays)
            if feature_names is not None:
                parameters["weight_0"] = _arrange_input_weights(parameters["weight_0"], path, list(feature_names))
            mlp = cls.from_arrays(parameters)
        except InputError:
            raise
        except (zipfile.BadZipFile, KeyError, IndexError, ValueError) as error:
            raise InputError(f"{path}: not a complete model with a CandidatePolicy: {error}") from error
        if not (np.isfinite(mlp.hidden_layers).all() and np.isfinite(mlp.output_layer).all()):
            raise InputError(f"{path}: its weights are not finite; the training run diverged")
        return mlp

    def reads_any_feature(self, columns: np.ndarray) -> bool:
        """Return whether any of some features has a weight other than 0.

        :param columns: The indices of the features.
        """
        return bool((self.hidden_layers[0, 1:] if len(self.hidden_layers) else self.output_layer)[columns].any())

    def copy(self) -> CompiledMlp:
        """Return the same network with its own scratch space, for another thread."""
        return self._replace(
            activations=create_aligned_array(self.activations.shape, np.float32),
            batch_indices=self.batch_indices.copy(),
            scores=self.scores.copy(),
        )


def _arrange_input_weights(weights: np.ndarray, path: str | os.PathLike[str], feature_names: list[str]) -> np.ndarray:
    """Move each column of a first layer to the index of its feature in `feature_names`. The other columns are 0."""
    metadata = read_metadata(os.fspath(path))
    env_name = metadata.env_id or "an unknown env"
    if metadata.feature_names is None:
        raise InputError(
            f"{path}: its {weights.shape[1]} features have no names, since it was trained on another env or behind a "
            f"wrapper that replaces them ({env_name}); use `sb3_nr.as_scheduler(model, make_env)`"
        )
    missing_names = [name for name in metadata.feature_names if name not in feature_names]
    if missing_names:
        raise InputError(
            f"{path}: trained on another env ({env_name}): it reads the feature {missing_names[0]!r}, "
            "which this scheduler does not compute"
        )
    arranged_weights = np.zeros((len(weights), len(feature_names)), weights.dtype)
    arranged_weights[:, [feature_names.index(name) for name in metadata.feature_names]] = weights
    return arranged_weights


def has_compiled_mlp(path: str | os.PathLike[str]) -> bool:
    """Return whether a model's zip holds the weights of a CandidatePolicy.

    :param path: The model's zip.
    """
    try:
        return zipfile.Path(path, ZIP_MEMBER).exists()
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is not a saved model, or it is truncated or damaged ({error})") from error


@kernel
def score_batch(mlp: CompiledMlp, rows: np.ndarray, batch_size: int, shared_count: int, nonzero_count: int) -> None:
    """Score the rows that `mlp.batch_indices` lists, into `mlp.scores`. A row's score does not depend on the others.

    :param mlp: The network.
    :param rows: [row, feature], in float32.
    :param batch_size: The valid length of `mlp.batch_indices`.
    :param shared_count: The number of leading features that are equal in all rows. Their part is computed once.
    :param nonzero_count: The number of leading features that may differ from 0. The others are skipped.
    """
    hidden_layer_count = len(mlp.hidden_layers)
    if hidden_layer_count == 0:  # a linear scorer reads the rows in place
        for batch_index in range(batch_size):
            mlp.scores[batch_index] = _apply_output_layer(mlp.output_layer, rows[mlp.batch_indices[batch_index]])
        return

    for batch_index in range(batch_size):
        first_column = shared_count if batch_index > 0 else 0
        features = rows[mlp.batch_indices[batch_index], first_column:]
        row_inputs = mlp.activations[0, batch_index, first_column:]
        for column in range(len(features)):  # from 0, or numba's check for negative indices would prevent SIMD
            row_inputs[column] = features[column]

    for layer_index, layer in enumerate(mlp.hidden_layers):
        inputs = mlp.activations[layer_index % 2]
        outputs = mlp.activations[(layer_index + 1) % 2]
        bias = layer[0]
        unit_count = ceil_div(mlp.widths[layer_index + 1], SIMD_LANES) * SIMD_LANES
        first_input = 0
        end_input = mlp.widths[layer_index]
        if layer_index == 0:  # the shared features become part of the bias
            first_input = shared_count
            end_input = nonzero_count
            shared_weights = layer[1 : 1 + first_input, :unit_count]
            apply_dense_layer(inputs[:1, :first_input], shared_weights, bias, -np.inf, outputs[MAX_BATCH_SIZE:])
            bias = outputs[MAX_BATCH_SIZE]
        weights = layer[1 + first_input : 1 + end_input, :unit_count]
        apply_dense_layer(inputs[:batch_size, first_input:], weights, bias, 0.0, outputs)

    last_activations = mlp.activations[hidden_layer_count % 2]
    for batch_index in range(batch_size):
        mlp.scores[batch_index] = _apply_output_layer(mlp.output_layer, last_activations[batch_index])


@inline_kernel
def find_best_row(mlp: CompiledMlp, rows: np.ndarray, row_count: int) -> int:
    """Return the index of the row with the highest score, and the lowest such index among equals.

    :param mlp: The network.
    :param rows: [row, feature], in float32.
    :param row_count: The valid length of `rows`.
    """
    if row_count <= 1:
        return 0
    best_row_index = 0
    best_score = -np.inf
    for first_row_index in range(0, row_count, MAX_BATCH_SIZE):
        batch_size = min(row_count - first_row_index, MAX_BATCH_SIZE)
        for batch_index in range(batch_size):
            mlp.batch_indices[batch_index] = first_row_index + batch_index
        score_batch(mlp, rows, batch_size, 0, rows.shape[1])
        for batch_index in range(batch_size):
            if mlp.scores[batch_index] > best_score:
                best_row_index = first_row_index + batch_index
                best_score = mlp.scores[batch_index]
    return best_row_index


@vectorized_kernel
def _apply_output_layer(layer: np.ndarray, inputs: np.ndarray) -> float:
    total = layer[-1]
    for unit_index in range(len(layer) - 1):
        total += inputs[unit_index] * layer[unit_index]
    return total
