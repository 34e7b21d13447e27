"""Checks of the DCIs, and of the grants that have none."""

from collections import Counter, defaultdict

from recount.config import REGS_PER_CCE, SYMBOLS_PER_SLOT, get_slot_ticks
from recount.grid import count_units
from sb3_nr import nr

AGGREGATION_LEVELS = (1, 2, 4, 8, 16)  # TS 38.211 Table 7.3.2.1-1
DCI_BITS = 40 + 24  # with its CRC
BITS_PER_CCE = 108
QPSK_BITS = 2


def check_monitoring_occasions(run):
    """A DCI is sent at a monitoring occasion of its UE, whose CORESET lies in the downlink symbols of one slot."""
    config = run.config
    for grant in list_dci_grants(run):
        symbol_index, remainder = divmod(grant.dci_start % get_slot_ticks(grant.row.numerology), grant.symbol_ticks)
        assert remainder == 0 and symbol_index % config.pdcch_period_symbols == 0, f"no monitoring occasion: {grant}"
        assert symbol_index + config.coreset_symbols <= SYMBOLS_PER_SLOT, f"the CORESET crosses slots: {grant}"
        assert config.has_direction("down", grant.dci_start, get_dci_end(config, grant)), f"DCI not in DL: {grant}"


def check_aggregation_levels(run):
    """The level exists and fits. For a UE with a constant CQI, it is the one that srsRAN takes."""
    for grant in run.grants:
        if grant.dci_start is None:
            assert grant.row.aggregation_level == 0, f"a grant without a DCI has CCEs: {grant}"
            continue
        cce_count = min(run.config.count_cces(grant.row.numerology), run.config.count_cces(run.config.numerology))
        levels = [level for level in AGGREGATION_LEVELS if level <= cce_count]
        ue_entry = run.config.ue_entries[grant.row.ue]
        if cqi := ue_entry.get("channel", {}).get("cqi"):
            levels = [min(compute_aggregation_level(cqi, ue_entry.get("mcs_table", 1)), levels[-1])]
        assert grant.row.aggregation_level in levels, f"expected an aggregation level in {levels}: {grant}"


def check_cce_budget(run):
    """An occasion's DCIs of both directions fit into the carrier's CCEs, and those of a numerology into its own."""
    config = run.config
    for grants in group_by_occasion(run).values():
        cces_by_numerology = Counter()
        for grant in grants:
            cces_by_numerology[grant.row.numerology] += grant.row.aggregation_level
        assert cces_by_numerology.total() <= config.count_cces(config.numerology), f"too few CCEs for {grants}"
        for numerology, cce_count in cces_by_numerology.items():
            assert cce_count <= config.count_cces(numerology), f"numerology {numerology} has too few CCEs for {grants}"


def check_max_ues_per_slot(run):
    max_ue_count = run.config.document.get("max_ues_per_slot", 16)
    ues_by_slot = defaultdict(set)
    for grant in list_dci_grants(run):
        ues = ues_by_slot[grant.row.cell, grant.row.direction, grant.start // get_slot_ticks(run.config.numerology)]
        ues.add(grant.row.ue)
        assert len(ues) <= max_ue_count, f"more than {max_ue_count} UEs have a DCI for the slot of {grant}"


def check_dci_resources(run):
    """Downlink DCIs inside a slot need PRBs without data. With `preemption` they may puncture running grants.

    Uplink DCIs always may, which the log does not show.
    """
    config = run.config
    intervals = {(entry.cell, entry.start): entry for entry in run.intervals if entry.direction == "down"}
    for occasion_key, grants in group_by_occasion(run).items():
        for numerology in {grant.row.numerology for grant in grants}:
            dl_grants = [
                grant for grant in grants if (grant.row.direction, grant.row.numerology) == ("down", numerology)
            ]
            if not dl_grants or dl_grants[0].row.start_symbol == 0:
                continue
            used_units = count_units(
                unit_mask
                for grant, unit_mask in intervals[occasion_key].unit_masks.items()
                if grant in dl_grants or not config.document.get("preemption")
            )
            free_prbs = (config.get_max_unit_count(config.ue_numerologies) - used_units) >> numerology
            reg_count = REGS_PER_CCE * sum(grant.row.aggregation_level for grant in dl_grants)
            assert reg_count <= free_prbs * config.coreset_symbols, f"{free_prbs} PRBs cannot hold DCIs of {dl_grants}"


def check_dci_lead_time(run):
    """A downlink grant starts with its DCI. An uplink grant follows it by N2 (TS 38.214 6.4), or by `k2_slots`."""
    config = run.config
    for grant in list_dci_grants(run):
        if grant.row.direction == "down":
            assert grant.dci_start == grant.start, f"the grant does not start with its DCI: {grant}"
        elif config.processing_capability:
            earliest_start = get_dci_end(config, grant) + config.get_n2_ticks(grant.row.numerology)
            assert grant.start >= earliest_start, f"the grant is less than N2 after its DCI: {grant}"
        else:
            k2_ticks = config.document.get("k2_slots", 2) * get_slot_ticks(grant.row.numerology)
            assert grant.slot_start >= grant.dci_start + k2_ticks, f"the grant is less than k2 after its DCI: {grant}"


def check_configured_grants(run):
    """Only a configured grant has no DCI. It keeps its first PRBs and MCS until a DCI signals others."""
    active_by_link = defaultdict(set)
    signaled_by_link = defaultdict(set)
    for transmission in run.transmissions:
        grant = transmission.first
        setting = (tuple(grant.prbs), tuple(grant.hop_prbs), grant.row.mcs)
        active = active_by_link[grant.link]
        signaled = signaled_by_link[grant.link]
        if grant.dci_start is not None:
            signaled.add(setting)
            continue
        cg_count = sum(sla.get("configured_grant", False) for sla in run.config.slices_by_link[grant.link])
        assert cg_count and grant.row.transmission == 1, f"the grant needs a DCI: {grant}"
        if setting not in signaled:
            active.add(setting)
            assert len(active) <= cg_count, f"the PRBs or the MCS change without a DCI: {grant}"
        if cg_count == 1:  # the log does not say to which of several configured grants a row belongs
            active_by_link[grant.link] = {setting}
            signaled.clear()


def list_dci_grants(run):
    return [grant for grant in run.grants if grant.dci_start is not None]


def group_by_occasion(run):
    """Return the grants that have a DCI, by their cell and the start of their monitoring occasion."""
    grants_by_occasion = defaultdict(list)
    for grant in list_dci_grants(run):
        grants_by_occasion[grant.row.cell, grant.dci_start].append(grant)
    return grants_by_occasion


def get_dci_end(config, grant):
    return grant.dci_start + config.coreset_symbols * grant.symbol_ticks


def compute_aggregation_level(cqi, mcs_table):
    """Return the lowest level at which a DCI's code rate is at most that of the CQI's MCS, or 1 above QPSK."""
    entry = nr.get_mcs_entry(nr.map_cqi_to_mcs(cqi, mcs_table), mcs_table)
    if entry.modulation_order > QPSK_BITS:
        return AGGREGATION_LEVELS[0]
    code_rate = entry.code_rate_x1024 / 1024
    sufficient_levels = [level for level in AGGREGATION_LEVELS if DCI_BITS / (BITS_PER_CCE * level) <= code_rate]
    return min(sufficient_levels, default=AGGREGATION_LEVELS[-1])
