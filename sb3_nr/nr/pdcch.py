"""The size of a CORESET, and the aggregation level that a DCI needs."""

from sb3_nr.nr.mcs import CQI_TABLES

REGS_PER_CCE = 6  # a resource element group is one PRB in one symbol (TS 38.211 7.3.2.2)
AGGREGATION_LEVELS = (1, 2, 4, 8, 16)  # in CCEs (TS 38.211 Table 7.3.2.1-1)
MAX_CORESET_SYMBOLS = 3

_BITS_PER_CCE = 108  # QPSK on the 9 of 12 resource elements that carry no DMRS
_DCI_BITS = 40
_DCI_CRC_BITS = 24  # TS 38.212 7.3.2
_QPSK_ORDER = 2


def count_cces(prb_count: int, coreset_symbols: int) -> int:
    """Return the CCEs of one monitoring occasion of a CORESET that spans a whole bandwidth part.

    :param prb_count: The size of the bandwidth part.
    :param coreset_symbols: The duration of the CORESET.
    """
    return coreset_symbols * (prb_count // REGS_PER_CCE)


def select_aggregation_level(cqi: int, mcs_table: int) -> int:
    """Return the lowest aggregation level at which a DCI's code rate does not exceed the CQI's, as srsRAN does.

    :param cqi: The wideband CQI, 0 to 15.
    :param mcs_table: The number of the CQI table.
    """
    if cqi == 0:
        return AGGREGATION_LEVELS[-1]
    entry = CQI_TABLES[mcs_table][cqi - 1]
    max_code_rate = entry.code_rate_x1024 / 1024 if entry.modulation_order == _QPSK_ORDER else 1.0
    for level in AGGREGATION_LEVELS:
        if (_DCI_BITS + _DCI_CRC_BITS) / (_BITS_PER_CCE * level) <= max_code_rate:
            return level
    return AGGREGATION_LEVELS[-1]
