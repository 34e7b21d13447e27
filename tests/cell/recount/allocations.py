"""Checks of each grant's PRBs, symbols and size."""

from collections import defaultdict
from functools import cache

from recount.config import SUBCARRIERS_PER_PRB, SYMBOLS_PER_SLOT, convert_to_ticks, get_slot_ticks
from sb3_nr import nr

# TS 38.214 Table 5.1.2.2.1-1: the RBG size of each configuration, by the largest bandwidth part that has it.
RBG_SIZES = {36: (2, 4, 8), 72: (4, 8, 16), 144: (8, 16, 32), 275: (16, 16, 32)}
BUNDLE_SIZES = (2, 4)  # vrb-ToPRB-Interleaver of TS 38.331


def check_prb_ranges(run):
    """The ranges are ascending, lie on the carrier, and hold `prbs` PRBs."""
    for grant in run.grants:
        prb_count = run.config.get_prb_count(grant.row.numerology)
        for prbs in (grant.prbs, grant.hop_prbs or grant.prbs):
            assert len(prbs) == grant.row.prbs > 0, f"the ranges do not hold `prbs` PRBs: {grant}"
            assert prbs == sorted(set(prbs)), f"the ranges are not ascending: {grant}"
            assert prbs[-1] < prb_count, f"the carrier has only {prb_count} PRBs: {grant}"


def check_allocation_types(run):
    dl_types = {"type1", "interleaved"}
    if run.config.document.get("resource_allocation", "dynamic") == "dynamic":
        dl_types.add("type0")
    types_by_direction = {"down": dl_types, "up": {"type1", "hopping"}}
    for grant in run.grants:
        allocation = grant.row.allocation
        assert allocation in types_by_direction[grant.row.direction], f"the allocation type is not allowed: {grant}"
        assert bool(grant.hop_prbs) == (allocation == "hopping"), f"the type and the second hop disagree: {grant}"
        if allocation in ("type1", "hopping"):
            assert is_contiguous(grant.prbs), f"the PRBs are not contiguous: {grant}"


def check_rbg_grid(run):
    """A type 0 allocation consists of whole RBGs (TS 38.214 5.1.2.2.1)."""
    configuration_index = run.config.document.get("rbg_configuration", 1) - 1
    for grant in run.grants:
        if grant.row.allocation != "type0":
            continue
        prb_count = run.config.get_prb_count(grant.row.numerology)
        rbg_size = next(sizes[configuration_index] for max_prbs, sizes in RBG_SIZES.items() if prb_count <= max_prbs)
        rbgs = {prb // rbg_size for prb in grant.prbs}
        expected_prbs = [prb for prb in range(prb_count) if prb // rbg_size in rbgs]
        assert grant.prbs == expected_prbs, f"the PRBs are not whole RBGs of {rbg_size}: {grant}"


def check_interleaving(run):
    """An interleaved allocation is a contiguous range of VRBs, under the one bundle size that its UE has."""
    bundle_sizes_by_ue = defaultdict(lambda: BUNDLE_SIZES)
    for grant in run.grants:
        if grant.row.allocation != "interleaved":
            continue
        prb_count = run.config.get_prb_count(grant.row.numerology)
        bundle_sizes_by_ue[grant.row.ue] = [
            bundle_size
            for bundle_size in bundle_sizes_by_ue[grant.row.ue]
            if is_contiguous(sorted(map_prbs_to_vrbs(prb_count, bundle_size)[prb] for prb in grant.prbs))
        ]
        assert bundle_sizes_by_ue[grant.row.ue], f"no contiguous VRBs map to these PRBs: {grant}"


def check_hopping(run):
    """The second hop starts at (first hop + offset) mod N_RB, for one of 2 or 4 offsets (TS 38.214 6.3.1)."""
    offsets_by_ue = defaultdict(set)
    for grant in run.grants:
        if not grant.hop_prbs:
            continue
        prb_count = run.config.get_prb_count(grant.row.numerology)
        assert is_contiguous(grant.hop_prbs), f"the second hop is not contiguous: {grant}"
        offsets = offsets_by_ue[grant.row.ue]
        offsets.add((grant.hop_prbs[0] - grant.prbs[0]) % prb_count)
        assert 0 not in offsets, f"the hop offset is 0: {grant}"
        assert len(offsets) <= (2 if prb_count < 50 else 4), f"the UE has too many hop offsets, {offsets}: {grant}"


def check_numerologies(run):
    """A UE has the numerology of its bandwidth part. With windows it has one in each window, unless it may switch."""
    config = run.config
    numerology_by_window = {}
    for grant in run.grants:
        numerology = grant.row.numerology
        slot_ticks = get_slot_ticks(numerology)
        if not config.has_window:
            assert grant.slot_start % slot_ticks == 0, f"no slot starts at start_ms: {grant}"
            assert numerology == config.get_ue_numerology(grant.row.ue), f"not the UE's numerology: {grant}"
            continue
        window_ticks = convert_to_ticks(config.document["window_ms"])
        window_index, offset = divmod(grant.slot_start, window_ticks)
        assert offset % slot_ticks == 0, f"no slot of its window starts at start_ms: {grant}"
        assert offset + slot_ticks <= window_ticks, f"the slot ends after its window: {grant}"
        for keys in (config.document, config.ue_entries[grant.row.ue]):
            assert numerology in keys.get("numerologies", [numerology]), f"the numerology is not allowed: {grant}"
        if not config.document.get("numerology_switching"):
            window_key = (grant.row.ue, window_index)
            assert numerology_by_window.setdefault(window_key, numerology) == numerology, f"the UE switches: {grant}"


def check_tdd_symbols(run):
    for grant in run.grants:
        row = grant.row
        assert 0 <= row.start_symbol < row.start_symbol + row.symbol_count <= SYMBOLS_PER_SLOT, (
            f"not in a slot: {grant}"
        )
        assert run.config.has_direction(row.direction, grant.start, grant.end), f"not its direction's symbols: {grant}"


def check_grant_lengths(run):
    """A grant's length is one of `grant_symbols`, where 14 is the rest of its direction's symbols in the slot."""
    config = run.config
    for transmission in run.transmissions:
        grant = transmission.first
        is_rest_of_slot = SYMBOLS_PER_SLOT in config.grant_symbols and is_slot_end(config, grant)
        is_listed = grant.row.symbol_count in config.grant_symbols
        assert is_listed or is_rest_of_slot, f"the length is not in {config.grant_symbols}: {grant}"


def check_resource_elements(run):
    """`re_per_prb` is that of a whole slot or that of a mini-slot. A special slot's symbols can be either."""
    config = run.config
    for grant in run.grants:
        row = grant.row
        coreset_symbols = config.coreset_symbols if row.direction == "down" else 0
        expected_re_counts = set()
        may_be_repetition = grant.dci_start is None  # which keeps its length in a longer slot
        is_whole_slot = is_slot_start(config, grant) and (is_slot_end(config, grant) or may_be_repetition)
        if is_whole_slot and SYMBOLS_PER_SLOT in config.grant_symbols:
            expected_re_counts.add(config.compute_slot_re_count(row.direction, row.symbol_count))
        if row.symbol_count < SYMBOLS_PER_SLOT and (config.has_mini_slots or row.symbol_count in config.grant_symbols):
            data_symbols = row.symbol_count - max(coreset_symbols - row.start_symbol, 0)
            dmrs_re_count = 6 if row.symbol_count < 5 else 12
            expected_re_counts.add(SUBCARRIERS_PER_PRB * data_symbols - dmrs_re_count)
        assert row.re_per_prb > 0, f"the grant has no resource elements: {grant}"
        assert row.re_per_prb in expected_re_counts, f"expected re_per_prb in {expected_re_counts}: {grant}"


def check_tbs(run):
    """A new transport block has the size of TS 38.214 5.1.3.2."""
    for transmission in run.transmissions:
        row = transmission.first.row
        ue_entry = run.config.ue_entries[row.ue]
        assert row.layers == ue_entry.get("layers", 1), f"not the UE's layers: {transmission}"
        if row.transmission == 1:
            tbs_bits = nr.compute_tbs(row.mcs, row.prbs, ue_entry.get("mcs_table", 1), row.layers, row.re_per_prb)
            assert row.bits == tbs_bits, f"expected bits={tbs_bits}: {transmission}"


def is_contiguous(indices):
    return indices == list(range(indices[0], indices[0] + len(indices)))


@cache
def map_prbs_to_vrbs(prb_count, bundle_size):
    """Invert the interleaver of TS 38.211 7.3.1.6, for a bandwidth part that starts at common resource block 0."""
    bundle_count = -(-prb_count // bundle_size)
    column_count = bundle_count // 2
    vrbs_by_prb = {}
    for vrb in range(prb_count):
        bundle, offset = divmod(vrb, bundle_size)
        if bundle < bundle_count - 1:  # the last bundle maps to itself
            column, row = divmod(bundle, 2)
            bundle = row * column_count + column
        vrbs_by_prb[bundle * bundle_size + offset] = vrb
    return vrbs_by_prb


def is_slot_start(config, grant):
    """Return whether a grant starts with its slot, or with its direction's symbols in it."""
    has_earlier_symbol = config.has_direction(grant.row.direction, grant.start - grant.symbol_ticks, grant.start)
    return grant.row.start_symbol == 0 or not has_earlier_symbol


def is_slot_end(config, grant):
    """Return whether a grant ends with its slot, or with its direction's symbols in it."""
    has_later_symbol = config.has_direction(grant.row.direction, grant.end, grant.end + grant.symbol_ticks)
    return grant.row.start_symbol + grant.row.symbol_count == SYMBOLS_PER_SLOT or not has_later_symbol
