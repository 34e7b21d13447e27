"""The order in which `edf`, and NRSlice-v0 with `packed`, serve flows."""

import numpy as np

from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.sorting import sort_indices
from sb3_nr.slicing.grid.slot_tree import NUMEROLOGY_COUNT, get_max_numerology
from sb3_nr.slicing.grid.state import GridState


def compute_edf_order(state: GridState) -> np.ndarray:
    """Return the flow indices in the order of `sort_by_deadline`.

    :param state: The grid.
    """
    flow_order = np.empty(len(state.flows), np.int64)
    sort_by_deadline(state, flow_order, np.empty(len(state.flows)))
    return flow_order


@kernel
def sort_by_deadline(state: GridState, flow_order: np.ndarray, sort_keys: np.ndarray) -> None:
    """Sort the flows, earliest deadline first.

    Ties go to the most constrained flow: first to a UE with only long slots, then to a UE with more slices, and then
    to the flow that requires more PRBs.

    :param state: The grid.
    :param flow_order: Receives the flow indices.
    :param sort_keys: Scratch space, with one float for each flow.
    """
    flow_count = len(state.flows)
    for flow_index, flow in enumerate(state.flows):
        flow_order[flow_index] = flow_index
        sort_keys[flow_index] = -flow.required_bits / flow.max_bits_per_prb
    sort_indices(flow_order, sort_keys)
    for order_index, flow_index in enumerate(flow_order):
        sort_keys[flow_index] = order_index

    # A UE's flows are consecutive, so its last one gives its slice count. The key's digits are exact in a float.
    slice_count = 0
    for flow_index in range(flow_count - 1, -1, -1):
        flow = state.flows[flow_index]
        if flow_index == flow_count - 1 or state.flows[flow_index + 1].ue_index != flow.ue_index:
            slice_count = flow.slice_index + 1
        key = flow.deadline_tick * NUMEROLOGY_COUNT + get_max_numerology(flow.allowed_numerologies)
        sort_keys[flow_index] += (key * flow_count - slice_count) * flow_count
    sort_indices(flow_order, sort_keys)
