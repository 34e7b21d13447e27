"""The compiled MLP, against NumPy."""

from itertools import pairwise

import numpy as np
import pytest

from sb3_nr._jit.mlp import MAX_BATCH_SIZE, CompiledMlp, find_best_row, score_batch


def generate_parameters(widths, rng):
    parameters = {}
    for layer_index, (input_count, output_count) in enumerate(pairwise(widths)):
        parameters[f"weight_{layer_index}"] = rng.normal(size=(output_count, input_count))
        parameters[f"bias_{layer_index}"] = rng.normal(size=output_count)
    return parameters


def compute_reference_scores(parameters, rows):
    activations = rows
    for layer_index in range(len(parameters) // 2):
        if layer_index > 0:
            activations = np.maximum(activations, 0)
        activations = activations @ parameters[f"weight_{layer_index}"].T + parameters[f"bias_{layer_index}"]
    return activations[:, 0]


@pytest.mark.parametrize("widths", [(9, 1), (9, 7, 1), (52, 48, 32, 1), (9, 70, 17, 33, 1)])
def test_scores_match_numpy_for_any_row_count(widths):
    rng = np.random.default_rng(0)
    parameters = generate_parameters(widths, rng)
    mlp = CompiledMlp.from_arrays(parameters)
    for row_count in range(1, 2 * MAX_BATCH_SIZE + 3):
        rows = rng.normal(size=(row_count + 1, widths[0])).astype(np.float32)
        assert find_best_row(mlp, rows, row_count) == compute_reference_scores(parameters, rows[:row_count]).argmax()

        shared_count = 3
        nonzero_count = widths[0] - 2
        rows[:, :shared_count] = rows[0, :shared_count]
        rows[:, nonzero_count:] = 0
        row_indices = rng.permutation(len(rows))[:MAX_BATCH_SIZE]
        mlp.batch_indices[: len(row_indices)] = row_indices
        score_batch(mlp, rows, len(row_indices), shared_count, nonzero_count)
        expected = compute_reference_scores(parameters, rows[row_indices])
        assert mlp.scores[: len(row_indices)] == pytest.approx(expected, rel=1e-4, abs=1e-3)
