"""The headers of PDCP, RLC and MAC, and the levels of a buffer status report (BSR)."""

from typing import NamedTuple

import numpy as np

MTU_BITS = 8 * 1500  # a larger packet, such as a video frame, is sent as several IP packets, each with its headers
MAX_SHORT_PDU_BITS = 8 * 255  # the MAC subheader of a longer RLC PDU has a second length byte (TS 38.321 6.1.2)


class HeaderSizes(NamedTuple):
    """The header bits of one RLC mode."""

    packet_bits: int  # PDCP, RLC and the short MAC subheader, on each IP packet
    segment_bits: int  # RLC with a segment offset, and the long MAC subheader, on each later segment of a packet


# Unacknowledged mode has 12-bit sequence numbers, and acknowledged mode 18-bit ones (TS 38.323 6.2.2, TS 38.322 6.2.2).
UM_HEADERS = HeaderSizes(packet_bits=8 * (2 + 1 + 2), segment_bits=8 * (4 + 3))
AM_HEADERS = HeaderSizes(packet_bits=8 * (3 + 3 + 2), segment_bits=8 * (5 + 3))
NO_HEADERS = HeaderSizes(packet_bits=0, segment_bits=0)


def _compute_bsr_levels(max_bytes: int, level_count: int) -> np.ndarray:
    """Return geometric upper bounds from 10 bytes on, in bits, and a last level for all that exceeds `max_bytes`."""
    bounds_bytes = np.ceil(np.geomspace(10, max_bytes, level_count).round(6))
    return 8 * np.append(bounds_bytes, 2 * max_bytes).astype(np.int64)


# TS 38.321 Table 6.1.3.1-1, and a geometric series with the ends and the length of Table 6.1.3.1-2
SHORT_BSR_LEVELS_BITS = _compute_bsr_levels(150_000, 30)
LONG_BSR_LEVELS_BITS = _compute_bsr_levels(81_338_368, 253)
