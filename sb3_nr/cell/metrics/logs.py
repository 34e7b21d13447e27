"""Writes packets.csv and grants.csv during a run, so that the logs need no memory."""

import csv
from typing import TextIO

import numpy as np

from sb3_nr._jit.records import RecordArray
from sb3_nr._utils.spreadsheets import escape_formula
from sb3_nr.cell.metrics.grant_rows import GRANT_COLUMNS, build_grant_rows
from sb3_nr.cell.queues import ROUNDING_MS, Queues
from sb3_nr.cell.state import GrantLogEntry
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.grant import Grant
from sb3_nr.scenario import Scenario

_PACKET_COLUMNS = ("ue", "slice", "direction", "bytes", "arrival_ms", "delivered_ms", "dropped")
_BATCH_ROWS = 20_000  # limits the memory of the rows that are converted to Python objects at once


class CsvLogWriter:
    """Writes a row for every packet, and one for every transmission of a transport block.

    :param packets_file: The open file for packets.csv.
    :param grants_file: The open file for grants.csv.
    :param warmup_ms: The engine's time that the logs give as 0. Packets that arrived before it are left out.
    """

    def __init__(self, packets_file: TextIO, grants_file: TextIO, warmup_ms: float = 0.0) -> None:
        self._warmup_ms = warmup_ms
        self._packet_writer = csv.writer(packets_file)
        self._grant_writer = csv.writer(grants_file)
        self._packet_writer.writerow(_PACKET_COLUMNS)
        self._grant_writer.writerow(GRANT_COLUMNS)

    def write_packets(self, scenario: Scenario, gnb: GnbState, queues: Queues, *, is_final: bool) -> None:
        """Write the packets that the queues release at the end of a chunk, and then the chunk's overflow packets.

        :param scenario: The scenario.
        :param gnb: The gNB's state, which gives the order of the flows.
        :param queues: The queues.
        :param is_final: Whether the run has ended, in which case the outstanding packets are written too.
        """
        flows = [scenario.flows[scenario_index] for scenario_index in gnb.flows["scenario_index"]]
        labels = [(flow.ue, escape_formula(flow.slice_name), flow.sla.direction) for flow in flows]

        end_indices = queues.flows["tail_index"] if is_final else queues.flows["oldest_index"]
        packets, flow_indices = queues.get_packets(queues.flows["start_index"], end_indices)
        is_delivered = (packets["outstanding_bits"] == 0) & ~packets["is_dropped"]
        delivery_ms = np.where(is_delivered, packets["delivery_ms"], np.nan)
        self._write_packet_rows(labels, flow_indices, packets, delivery_ms, packets["is_dropped"])

        arrival_indices = np.flatnonzero(queues.arrivals["is_overflow"])
        flow_indices = queues.flows["end_arrival_index"].searchsorted(arrival_indices, side="right")
        overflows = queues.arrivals[arrival_indices]
        self._write_packet_rows(
            labels, flow_indices, overflows, np.full(len(overflows), np.nan), overflows["is_overflow"]
        )

    def write_grants(self, gnb: GnbState, entries: RecordArray[GrantLogEntry], grants: RecordArray[Grant]) -> None:
        """Write transmissions.

        :param gnb: The gNB's state, which gives each link's cell, direction and UE.
        :param entries: The valid part of the grant log.
        :param grants: The grant of each entry.
        """
        for start_row in range(0, len(entries), _BATCH_ROWS):
            batch = slice(start_row, start_row + _BATCH_ROWS)
            self._grant_writer.writerows(build_grant_rows(gnb, entries[batch], grants[batch], self._warmup_ms))

    def _write_packet_rows(
        self,
        labels: list[tuple[int, str, str]],
        flow_indices: np.ndarray,
        packets: np.ndarray,
        delivery_times_ms: np.ndarray,
        dropped_flags: np.ndarray,
    ) -> None:
        """Write a row for each of `packets`. A delivery time of NaN gives an empty field."""
        arrival_times_ms = np.maximum(packets["arrival_ms"] - self._warmup_ms, 0.0)
        columns = (
            flow_indices,
            packets["bits"],
            arrival_times_ms,
            delivery_times_ms - self._warmup_ms,
            dropped_flags.astype(int),
        )
        row_indices = np.flatnonzero(packets["arrival_ms"] > self._warmup_ms - ROUNDING_MS)
        for start_row in range(0, len(row_indices), _BATCH_ROWS):
            rows = zip(
                *(column[row_indices[start_row : start_row + _BATCH_ROWS]].tolist() for column in columns), strict=True
            )
            self._packet_writer.writerows(
                (
                    *labels[flow_index],
                    bits / 8 if bits % 8 else bits // 8,  # whole bytes are written as integers
                    arrival_ms,
                    delivery_ms if delivery_ms >= 0 else "",
                    is_dropped,
                )
                for flow_index, bits, arrival_ms, delivery_ms, is_dropped in rows
            )
