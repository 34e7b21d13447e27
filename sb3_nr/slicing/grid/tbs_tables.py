"""Tables of transport block sizes (TBS) by PRB count, with the derived columns that the search and the bounds use.

TBS quantisation (TS 38.214 5.1.3.2) makes some PRB counts carry more bits per PRB than their neighbours. There is one
table for each MCS entry, which is one MCS in one profile (MCS table, layers, REs per PRB).
"""

from functools import lru_cache
from typing import cast

import numpy as np
from numba.extending import register_jitable

from sb3_nr import nr
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.numba_internals import NO_RUNTIME_OPTIONS
from sb3_nr._jit.records import Int16, Int32, Record, RecordArray, RecordMatrix
from sb3_nr.nr import MAX_PRBS

MCS_ENTRIES_PER_PROFILE = 30  # one for NO_MCS, which carries no bits, and then MCS 0 to 28
MCS_0_ENTRY = 1  # within a profile
_ROUNDING_TOLERANCE_PRBS = 1e-9


class TbsEntry(Record):
    """What one MCS entry carries on one PRB count."""

    tbs_bits: Int32
    max_split_bits: Int32  # the maximum over all partitions of these PRBs into TBs
    max_bits_per_prb: float  # over the PRB counts up to this one
    envelope_bits_per_prb: float  # upper bound for any set of TBs whose mean PRB count is at least this one
    min_prbs: Int16  # the smallest PRB count with the same TBS
    efficient_prbs_below: Int16  # the count with the most bits per PRB, from 3/4 of this one up to it
    efficient_prbs_above: Int16  # the same, from this one up to 3/2 of it


@register_jitable(forceinline=True, **NO_RUNTIME_OPTIONS)
def get_mcs[Entries: (int, np.ndarray)](mcs_entries: Entries) -> Entries:
    """Return the MCS of an MCS entry or of each, or NO_MCS.

    :param mcs_entries: First indices into the result of `build_tbs_tables`.
    """
    return mcs_entries % MCS_ENTRIES_PER_PROFILE - MCS_0_ENTRY


@inline_kernel
def replace_mcs(mcs_entry: int, mcs: int) -> int:
    """Return the entry of another MCS in the same profile.

    :param mcs_entry: A first index into the result of `build_tbs_tables`.
    :param mcs: The other MCS.
    """
    return mcs_entry - get_mcs(mcs_entry) + mcs


@lru_cache(maxsize=256)
def build_tbs_tables(profiles: tuple[tuple[int, int, int], ...], header_bits: int) -> RecordMatrix[TbsEntry]:
    """Build the tables of some profiles. The result is cached, so callers must not modify it.

    :param profiles: The MCS table, the layer count and the REs per PRB of each profile.
    :param header_bits: What the tables deduct from each TB.
    :return: `TbsEntry` records, indexed by [MCS entry, PRB count].
    """
    if len(profiles) > 1:
        tables_as_bytes = [build_tbs_tables((profile,), header_bits).view(np.uint8) for profile in profiles]
        return cast("RecordMatrix[TbsEntry]", np.concatenate(tables_as_bytes).view(TbsEntry.dtype))
    tbs_bits = np.maximum(nr.get_tbs_table(*profiles[0]) - header_bits, 0)
    tables = TbsEntry.zeros((MCS_ENTRIES_PER_PROFILE, MAX_PRBS + 1))
    tables["tbs_bits"][MCS_0_ENTRY : MCS_0_ENTRY + len(tbs_bits)] = tbs_bits
    _fill_derived_columns(tables)
    return tables


@kernel
def _fill_derived_columns(tables: RecordMatrix[TbsEntry]) -> None:
    for mcs_entry in range(len(tables)):
        tbs_table = tables[mcs_entry]
        for prb_count in range(1, MAX_PRBS + 1):
            entry = tbs_table[prb_count]
            previous = tbs_table[prb_count - 1]
            entry.max_split_bits = entry.tbs_bits
            for part_prbs in range(1, prb_count // 2 + 1):
                split_bits = tbs_table[part_prbs].max_split_bits + tbs_table[prb_count - part_prbs].max_split_bits
                entry.max_split_bits = max(entry.max_split_bits, split_bits)
            entry.max_bits_per_prb = max(previous.max_bits_per_prb, entry.tbs_bits / prb_count)
            entry.min_prbs = previous.min_prbs if previous.tbs_bits == entry.tbs_bits else prb_count
            lower_prbs = prb_count - prb_count // 4
            upper_prbs = min(MAX_PRBS, prb_count + prb_count // 2)
            entry.efficient_prbs_below = _find_most_efficient_prbs(tbs_table, lower_prbs, prb_count)
            entry.efficient_prbs_above = _find_most_efficient_prbs(tbs_table, prb_count, upper_prbs)
        _fill_envelope(tbs_table)


@inline_kernel
def _fill_envelope(tbs_table: RecordArray[TbsEntry]) -> None:
    """Fill `envelope_bits_per_prb` from the upper concave envelope of the TBS, one segment at a time."""
    start_prbs = 0
    while start_prbs < MAX_PRBS:
        start_bits = tbs_table[start_prbs].tbs_bits
        end_prbs = start_prbs + 1
        max_slope = -1.0
        for prb_count in range(start_prbs + 1, MAX_PRBS + 1):
            slope = (tbs_table[prb_count].tbs_bits - start_bits) / (prb_count - start_prbs)
            if slope >= max_slope:
                end_prbs = prb_count
                max_slope = slope
        for prb_count in range(start_prbs + 1, end_prbs + 1):
            tbs_table[prb_count].envelope_bits_per_prb = (start_bits + max_slope * (prb_count - start_prbs)) / prb_count
        start_prbs = end_prbs


@inline_kernel
def _find_most_efficient_prbs(tbs_table: RecordArray[TbsEntry], min_prbs: int, max_prbs: int) -> int:
    """Return the PRB count in [`min_prbs`, `max_prbs`] with the most bits per PRB. The largest wins a tie."""
    best_prbs = max_prbs
    for prb_count in range(max_prbs - 1, min_prbs - 1, -1):
        if tbs_table[prb_count].tbs_bits * best_prbs > tbs_table[best_prbs].tbs_bits * prb_count:
            best_prbs = prb_count
    return best_prbs


@inline_kernel
def compute_tb_prbs(tbs_table: RecordArray[TbsEntry], bits: int) -> int:
    """Return the PRB count of the smallest TB that carries `bits`, or MAX_PRBS + 1 if there is none.

    :param tbs_table: The table of one MCS entry.
    :param bits: The payload. A value of 0 or less takes no PRBs.
    """
    if bits <= 0:
        return 0
    if bits > tbs_table[MAX_PRBS].tbs_bits:
        return MAX_PRBS + 1
    prb_count = int(bits * (MAX_PRBS / tbs_table[MAX_PRBS].tbs_bits))
    while tbs_table[prb_count].tbs_bits < bits:
        prb_count += 1
    return tbs_table[prb_count].min_prbs


@inline_kernel
def compute_max_bits_per_prb(tbs_table: RecordArray[TbsEntry], bits: int, max_tb_prbs: int, max_tb_count: int) -> float:
    """Return an upper bound on the bits per PRB of any set of TBs that carries `bits`.

    :param tbs_table: The table of one MCS entry.
    :param bits: The total payload.
    :param max_tb_prbs: The maximum PRB count of one TB.
    :param max_tb_count: The maximum number of TBs.
    """
    bound = tbs_table[max_tb_prbs].max_bits_per_prb
    # Small TBs gain the most from quantisation, but a large payload forces a minimum mean size. That size depends on
    # the bound, so a second iteration tightens it.
    for _ in range(2):
        min_mean_prbs = max(1, int(min(bits / (bound * max_tb_count), MAX_PRBS)))
        bound = min(bound, tbs_table[min_mean_prbs].envelope_bits_per_prb)
    return bound


@inline_kernel
def compute_min_prbs(tbs_table: RecordArray[TbsEntry], bits: int, max_bits_per_prb: float) -> int:
    """Return a lower bound on the PRB count of any set of TBs that carries `bits`.

    :param tbs_table: The table of one MCS entry.
    :param bits: The total payload.
    :param max_bits_per_prb: An upper bound on the bits per PRB of those TBs.
    """
    prb_count = int(np.ceil(bits / max_bits_per_prb - _ROUNDING_TOLERANCE_PRBS))
    while prb_count <= MAX_PRBS and tbs_table[prb_count].max_split_bits < bits:
        prb_count += 1
    return prb_count
