"""The part of an NRQoS-v0 network that `sb3-nr refine` optimises: a few terms that are added to its score.

Evolution strategies need simulated time in proportion to the number of weights, so they optimise about 45 and not
thousands. A term is a function of one weighted sum of features, and takes one or two extra ReLU units in the first
layer. Large weights on some binary features turn those off in other kinds of row. One extra unit in each later layer
passes their sum on. The result is an ordinary network, which acts in the env and exports as any other does.
"""

from collections.abc import Collection, Mapping
from enum import Enum
from typing import NamedTuple

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr.schedulers.cell.decision_process.features import FEATURES
from sb3_nr.training.evolution import Weights

_LINEAR_BIAS = 12.0  # a linear term is linear down to minus this value
_SUM_BIAS = 128.0  # the sum of all terms is passed on down to minus this value
_GATE_WEIGHT = 64.0
_CONSTANT = "constant"  # in place of a feature's name, the bias of a term


class _Shape(Enum):
    """The function of a term. Its value has the signs of the input and of the output of each of its units."""

    LINEAR = ((1, 1),)  # x
    PENALTY = ((1, -1),)  # -max(x, 0)
    DISTANCE = ((1, -1), (-1, -1))  # -abs(x)


class _Term(NamedTuple):
    """One term of the score."""

    gates: Mapping[str, int]  # the values of the binary features in the rows that it applies to
    noise_stds: Mapping[str, float]  # the features that it reads, and the size of a perturbation of each one's weight
    initial_weights: Mapping[str, float] = {}
    shape: _Shape = _Shape.LINEAR


_DUE_FLOW_STDS = {
    "is_retx": 0.8,
    "is_gbr": 0.6,
    "is_expired": 1.0,
    "reliability_nines": 0.4,
    "delay_budget": 0.3,
    "age_fraction": 0.8,
    "laxity": 0.4,
    "retx_laxity": 0.3,
    "second_retx_laxity": 0.3,
    "prb_usage": 0.5,
    "due_service_time": 0.3,
    "service_time": 0.3,
    "predicted_sinr": 0.4,
    "weighted_sinr_gain": 0.5,
    "wideband_sinr_gain": 0.4,
}
_BEST_EFFORT_FLOW_STDS = {_CONSTANT: 0.8, "hol_delay": 0.5, "pf_metric": 0.4, "service_time": 0.25}
_UPLINK_FLOW_STDS = {"is_sr_only": 1.2, "is_expired": 1.0, "laxity": 0.5, "service_time": 0.4, "predicted_sinr": 0.5}
_MCS_STDS = {"sinr_margin": 0.12, "prb_cost": 0.15}
_DUE_MCS_STDS = _MCS_STDS | {"capacity_ratio": 0.8}
# With these weights, a linear term is 0 up to a `load` of 0.8, which is equal in all rows of a decision.
_FULL_CELL_WEIGHTS = {"load": 40.0, _CONSTANT: -0.8 * 40.0 - _LINEAR_BIAS}

# These keep due data ahead of best effort whatever its penalty, unless it can wait and would leave the slot idle.
_INITIAL_DUE_FLOW_WEIGHTS = {_CONSTANT: 16.0, "idle_prbs": -28.0}

_SINGLE_CELL_FLOW = {"has_neighbours": 0, "is_mcs": 0}
_SINGLE_CELL_MCS = {"has_neighbours": 0, "is_mcs": 1}
# The MCS of a packet with a deadline has a term only in a full cell. Elsewhere its errors are too rare for short runs
# to show, and the true odds of the env's reward are more accurate.
_SINGLE_CELL_TERMS = (
    _Term(_SINGLE_CELL_FLOW | {"has_due_time": 1}, _DUE_FLOW_STDS | {"allocated_prbs": 0.5}, _INITIAL_DUE_FLOW_WEIGHTS),
    _Term(
        _SINGLE_CELL_FLOW | {"has_due_time": 0},
        _BEST_EFFORT_FLOW_STDS | {"weighted_sinr_gain": 0.2},
        {"is_retx": 6.0},  # retransmissions that wait would take each last UE grant from the flows that fill a slot
    ),
    _Term(_SINGLE_CELL_FLOW | {"is_uplink": 1}, _UPLINK_FLOW_STDS, {"is_sr_only": 4.0}),
    _Term(_SINGLE_CELL_FLOW, {"predicted_sinr": 0.8, "weighted_sinr_gain": 0.8, "laxity": 0.4}, _FULL_CELL_WEIGHTS),
    _Term(  # in overload, this puts the late packets on a few costly flows that miss their SLA anyway
        _SINGLE_CELL_FLOW | {"has_due_time": 1, "is_sr_only": 0},
        {_CONSTANT: 1.0, "late_ratio": 1.0, "is_expired": 1.0, "prb_usage": 0.7, "predicted_sinr": 0.8}
        | {"weighted_sinr_gain": 0.5, "due_service_time": 0.5, "demand_ratio": 0.7},
        {_CONSTANT: -15.0, "load": 10.0, "late_ratio": 4.0, "prb_usage": 2.0, "predicted_sinr": -2.0}
        | {"due_service_time": 1.0},
        _Shape.PENALTY,
    ),
    _Term(_SINGLE_CELL_MCS | {"has_due_time": 0}, _MCS_STDS),
    _Term(_SINGLE_CELL_MCS | {"has_due_time": 1}, _DUE_MCS_STDS, _FULL_CELL_WEIGHTS),
)

_LAYOUT_DUE_FLOW = {"has_neighbours": 1, "is_mcs": 0, "has_due_time": 1}
_LAYOUT_MCS = {"has_neighbours": 1, "is_mcs": 1}
# The env has no joint plan, so these terms alone give the values of the bits, and they correct every MCS.
_LAYOUT_TERMS = (
    _Term(
        _LAYOUT_DUE_FLOW,
        _DUE_FLOW_STDS | {"is_sr_only": 0.8, "demand_ratio": 0.4},
        {_CONSTANT: 4.0, "is_retx": 3.0, "laxity": -3.5, "predicted_sinr": -1.0},
    ),
    _Term(  # for overload. With `late_ratio`, one lost block would leave a link without PRBs for a long time
        _LAYOUT_DUE_FLOW,
        {_CONSTANT: 1.0, "is_expired": 1.0, "prb_usage": 0.7, "predicted_sinr": 0.8, "age_fraction": 0.7},
        {_CONSTANT: -6.0, "is_expired": 4.0, "prb_usage": 2.0, "predicted_sinr": -3.0},
        _Shape.PENALTY,
    ),
    _Term(  # a retransmission has a fixed MCS, so a higher value makes it more reliable, and not faster
        _LAYOUT_DUE_FLOW | {"is_retx": 1},
        {_CONSTANT: 0.8, "retx_fits": 0.8, "second_retx_fits": 0.6, "backlog": 0.6},
        {"retx_fits": 5.0, "backlog": 0.5},
        _Shape.PENALTY,
    ),
    _Term(  # for a packet that is unlikely to be complete in time
        _LAYOUT_DUE_FLOW,
        {_CONSTANT: 0.8, "due_service_time": 0.5, "laxity": 0.5, "predicted_sinr": 0.5, "demand_ratio": 0.5},
        {_CONSTANT: -4.0, "due_service_time": 4.0, "laxity": -4.0},
        _Shape.PENALTY,
    ),
    _Term(_LAYOUT_DUE_FLOW | {"has_due_time": 0}, _BEST_EFFORT_FLOW_STDS, {_CONSTANT: -8.0, "pf_metric": 4.0}),
    _Term(_LAYOUT_MCS, _DUE_MCS_STDS),
    _Term(  # the distance of the margin from a target
        _LAYOUT_MCS | {"has_due_time": 1},
        {_CONSTANT: 0.12, "retx_fits": 0.2, "second_retx_fits": 0.12, "reliability_nines": 0.12, "tb_size": 0.05}
        | {"sinr_std": 0.06, "predicted_sinr": 0.08, "laxity": 0.06, "backlog": 0.1, "is_wideband": 0.12},
        {
            _CONSTANT: -2.0,
            "normalized_margin": 2.0,
            "retx_fits": 1.0,
            "second_retx_fits": 0.4,
            "reliability_nines": -0.5,
        },
        _Shape.DISTANCE,
    ),
)
_UNPLANNED_PRB_FRACTION = 0.6  # what a joint plan typically leaves empty in a full cell
_SUPPRESSION_WEIGHT = -1000.0
_LAYOUT_STD_FACTOR = 2.0  # in a joint plan, a score only scales a link's gain

_TERMS = (*_SINGLE_CELL_TERMS, *_LAYOUT_TERMS)
# The last units of the first layer: the index of each one's term, and the signs of its input and its output
_UNITS = [(term_index, *signs) for term_index, term in enumerate(_TERMS) for signs in term.shape.value]
_COLUMNS = {name: column for column, name in enumerate(FEATURES)}


def add_term_units(network: Weights) -> Weights:
    """Return a wider network whose terms have their initial weights, and which is ready for a joint plan.

    :param network: The arrays of a network of NRQoS-v0, as in `CandidatePolicy.get_scorer_arrays`.
    """
    weights = np.zeros((len(_UNITS), network["weight_0"].shape[1]), np.float32)
    biases = np.zeros(len(_UNITS), np.float32)
    for unit_index, (term_index, _, _) in enumerate(_UNITS):
        term = _TERMS[term_index]
        if term.shape is _Shape.LINEAR:
            biases[unit_index] = _LINEAR_BIAS
        for name, value in term.gates.items():
            weights[unit_index, _COLUMNS[name]] = _GATE_WEIGHT if value else -_GATE_WEIGHT
            biases[unit_index] -= _GATE_WEIGHT * value

    plans_jointly = weights.shape[1] == len(FEATURES)  # a model with the option `neighbours` mutes RBGs by itself
    if plans_jointly:
        network = _prepare_for_joint_plan(network)
    for term_index, term in enumerate(_TERMS):
        if plans_jointly or not term.gates["has_neighbours"]:
            _add_weights(weights, biases, term_index, term.initial_weights)
    network = append_units(network, weights, biases, output_weight=1.0, output_bias=-_LINEAR_BIAS - _SUM_BIAS)
    network["weight_1"][-1, -len(_UNITS) :] = [output_sign for _, _, output_sign in _UNITS]
    network["bias_1"][-1] += _SUM_BIAS
    return network


def _prepare_for_joint_plan(network: Weights) -> Weights:
    """Remove what a network has learned of layouts, whose cells decide one after the other in the env.

    Under a joint plan the interference is predictable, so an MCS is scored as in a single cell in which the empty PRBs
    are in use. A candidate's score is relative to those of its own cell, so a new unit turns the second layer off.
    """
    weights = network["weight_0"].copy()
    weights[:, _COLUMNS["has_neighbours"]] = _UNPLANNED_PRB_FRACTION * weights[:, _COLUMNS["load"]]
    if "weight_2" not in network:
        return network | {"weight_0": weights}
    gate_weights = np.zeros(len(FEATURES))
    gate_weights[[_COLUMNS["has_neighbours"], _COLUMNS["is_mcs"]]] = (1, -1)
    return network | {
        "weight_0": np.vstack([weights, gate_weights], dtype=np.float32),
        "bias_0": np.pad(network["bias_0"], (0, 1)),
        "weight_1": np.pad(network["weight_1"], ((0, 0), (0, 1)), constant_values=_SUPPRESSION_WEIGHT),
    }


def append_units(
    network: Weights, weights: np.ndarray, biases: np.ndarray, output_weight: float, output_bias: float = 0.0
) -> Weights:
    """Return a wider network, whose score gains a multiple of the sum of some new ReLU units in its first layer.

    :param network: The arrays of a network, as in `CandidatePolicy.get_scorer_arrays`.
    :param weights: Those of the new units, by [unit, feature].
    :param biases: Their biases.
    :param output_weight: The factor on their sum.
    :param output_bias: A constant that is added to the score.
    """
    output_index = sum(name.startswith("weight_") for name in network) - 1
    if output_index == 0:
        raise InputError("the model has net_arch=[], but refining a model of NRQoS-v0 needs a hidden layer")
    wider_network = dict(network)
    wider_network["weight_0"] = np.vstack([network["weight_0"], weights], dtype=np.float32)
    wider_network["bias_0"] = np.concatenate([network["bias_0"], biases], dtype=np.float32)

    added_input_count = len(biases)
    for layer_index in range(1, output_index + 1):
        added_unit_count = int(layer_index < output_index)
        layer_weights = np.pad(network[f"weight_{layer_index}"], ((0, added_unit_count), (0, added_input_count)))
        layer_weights[-1, -added_input_count:] = 1 if added_unit_count else output_weight
        wider_network[f"weight_{layer_index}"] = layer_weights
        wider_network[f"bias_{layer_index}"] = np.pad(network[f"bias_{layer_index}"], (0, added_unit_count))
        added_input_count = 1
    wider_network[f"bias_{output_index}"] += output_bias
    return wider_network


def create_offsets(has_neighbours: Collection[bool]) -> Weights:
    """Return offsets of 0 for the terms that act in some scenarios.

    :param has_neighbours: For each scenario, whether it has several cells.
    """
    return {
        str(term_index): np.zeros(len(term.noise_stds))
        for term_index, term in enumerate(_TERMS)
        if term.gates["has_neighbours"] in has_neighbours
    }


def apply_offsets(network: Weights, offsets: Weights) -> Weights:
    """Return a copy of a network in which the weights of the terms have moved.

    :param network: A result of `add_term_units`, or of this function.
    :param offsets: Arrays as from `create_offsets`, in standard deviations of a perturbation.
    """
    weights = network["weight_0"].copy()
    biases = network["bias_0"].copy()
    for key, term_offsets in offsets.items():
        term = _TERMS[int(key)]
        factor = _LAYOUT_STD_FACTOR if term.gates["has_neighbours"] else 1.0
        changes = factor * term_offsets * list(term.noise_stds.values())
        _add_weights(weights, biases, int(key), dict(zip(term.noise_stds, changes, strict=True)))
    return network | {"weight_0": weights, "bias_0": biases}


def _add_weights(weights: np.ndarray, biases: np.ndarray, term_index: int, changes: Mapping[str, float]) -> None:
    """Add to the weights of a term's features, in a layer that ends with _UNITS."""
    for unit_index, (unit_term_index, input_sign, _) in enumerate(_UNITS, start=-len(_UNITS)):
        if unit_term_index != term_index:
            continue
        for name, change in changes.items():
            if name == _CONSTANT:
                biases[unit_index] += input_sign * change
            else:
                weights[unit_index, _COLUMNS[name]] += input_sign * change
