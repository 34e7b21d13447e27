"""Each link's running totals, as the MAC of a gNB keeps them for its metrics."""

from typing import NamedTuple

import numpy as np

from sb3_nr.cell.state import SimState
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.nr.tdd import UL


class LinkTotals(NamedTuple):
    """Arrays by link, which count since the start of the run, warm-up included."""

    # Over the transmissions whose HARQ feedback has arrived
    ack_counts: np.ndarray
    nack_counts: np.ndarray
    acked_bits: np.ndarray  # whole transport blocks, with headers and padding
    mcs_sums: np.ndarray
    layer_sums: np.ndarray
    # Over the CSI reports
    cqi_counts: np.ndarray
    cqi_sums: np.ndarray

    buffer_bits: np.ndarray  # not a total: what waits at present, in the uplink by the latest BSR


def compute_link_totals(sim: SimState, gnb: GnbState) -> LinkTotals:
    """Return a snapshot of the totals.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    """
    queues = sim.queues.flows
    link_indices = gnb.flows["link_index"]
    is_reported = (gnb.links["direction"][link_indices] == UL) & (queues["is_full_buffer"] == 0)
    reported_bits = np.maximum(sim.buffers["reported_end_bits"] - sim.buffers["granted_new_bits"], 0)
    flow_buffer_bits = np.where(is_reported, reported_bits, queues["enqueued_bits"] - queues["dequeued_bits"])
    links = sim.links.copy()
    return LinkTotals(
        ack_counts=links["ack_count"],
        nack_counts=links["nack_count"],
        acked_bits=links["acked_bits"],
        mcs_sums=links["mcs_sum"],
        layer_sums=links["layer_sum"],
        cqi_counts=gnb.links["csi_report_count"].copy(),
        cqi_sums=links["cqi_sum"],
        buffer_bits=np.bincount(link_indices, flow_buffer_bits).astype(np.int64),
    )
