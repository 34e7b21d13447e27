"""Record types and the arrays made from them."""

import numpy as np

from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.records import Flag, Record


class Packet(Record):
    size_bits: int
    arrival_ms: float
    is_late: Flag


@kernel
def mark_late_packets(packets, deadline_ms):
    for packet in packets:
        packet.is_late = packet.arrival_ms > deadline_ms


def test_dtype_has_the_declared_fields_in_order():
    assert Packet.dtype == np.dtype([("size_bits", "i8"), ("arrival_ms", "f8"), ("is_late", "i8")])


def test_kernel_writes_fields_that_python_reads():
    packets = Packet.zeros(2, size_bits=8, arrival_ms=[1.0, 3.0])
    mark_late_packets(packets, 2.0)
    assert packets.tolist() == [(8, 1.0, 0), (8, 3.0, 1)]
