"""The UE's processing times for the PDSCH and the PUSCH, in symbols of its numerology."""

# N1 without an additional DMRS, by capability and numerology (TS 38.214 Tables 5.3-1 and 5.3-2)
_N1_SYMBOLS = {1: (8, 10, 17, 20), 2: (3, 4.5, 9)}
# N2, likewise (TS 38.214 Tables 6.4-1 and 6.4-2)
_N2_SYMBOLS = {1: (10, 12, 23, 36), 2: (5, 5.5, 11)}
_MIN_UNEXTENDED_SYMBOLS = 7  # capability 1 needs longer for a shorter PDSCH
_MAX_EXTENSION_SYMBOLS = 3


def get_n1_symbols(capability: int, numerology: int, symbol_count: int) -> float:
    """Return the time from the end of a PDSCH to its earliest HARQ feedback: N1 plus d1,1 (TS 38.214 5.3).

    :param capability: The UE's processing capability, 1 or 2.
    :param numerology: The numerology. Capability 2 has none above 2.
    :param symbol_count: The length of the PDSCH.
    """
    n1_symbols = _N1_SYMBOLS[capability][numerology]
    if capability == 1 and symbol_count < _MIN_UNEXTENDED_SYMBOLS:
        return n1_symbols + min(_MIN_UNEXTENDED_SYMBOLS - symbol_count, _MAX_EXTENSION_SYMBOLS)
    return n1_symbols


def get_n2_symbols(capability: int, numerology: int) -> float:
    """Return the time from the end of an uplink grant's PDCCH to its earliest PUSCH (TS 38.214 6.4).

    :param capability: The UE's processing capability, 1 or 2.
    :param numerology: The numerology. Capability 2 has none above 2.
    """
    return _N2_SYMBOLS[capability][numerology]
