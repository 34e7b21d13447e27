"""Link directions and TDD patterns (TS 38.213 11.1)."""

from collections.abc import Sequence

from sb3_nr.nr.carrier import SUBCARRIERS_PER_PRB, SYMBOLS_PER_SLOT

DL = 0
UL = 1
DIRECTIONS = ("down", "up")  # the names of DL and UL in scenarios and results


def get_slot_symbol_counts(pattern: str | None, special_slot: Sequence[int]) -> list[tuple[int, int]]:
    """Return the (DL, UL) symbol counts of each slot in a TDD period.

    :param pattern: One letter for each slot: D (downlink), S (special) or U (uplink). None means FDD, whose period
        is one slot with all symbols in both directions.
    :param special_slot: The downlink, guard and uplink symbol counts of an S slot.
    """
    if pattern is None:
        return [(SYMBOLS_PER_SLOT, SYMBOLS_PER_SLOT)]
    dl_symbol_count, _, ul_symbol_count = special_slot
    symbol_counts = {"D": (SYMBOLS_PER_SLOT, 0), "S": (dl_symbol_count, ul_symbol_count), "U": (0, SYMBOLS_PER_SLOT)}
    return [symbol_counts[slot_type] for slot_type in pattern]


def compute_data_re_per_prb(full_slot_re_per_prb: int, symbol_count: int) -> int:
    """Compute the resource elements that carry data in a PRB of a partial slot, which has a full slot's overhead.

    :param full_slot_re_per_prb: The resource elements that carry data in a PRB of 14 symbols.
    :param symbol_count: The symbols that the slot has in this direction.
    """
    if symbol_count == 0:
        return 0
    return max(full_slot_re_per_prb - SUBCARRIERS_PER_PRB * (SYMBOLS_PER_SLOT - symbol_count), 0)
