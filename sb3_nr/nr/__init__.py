"""The tables and formulas of the 3GPP NR standard: carriers, MCS and CQI tables, TBS, TDD patterns, CSI and 5QIs."""

from sb3_nr.nr.carrier import (
    CARRIERS,
    MAX_PRBS,
    NUMEROLOGIES,
    compute_peak_rate_mbps,
    compute_rbg_sizes,
    get_carrier_numerologies,
    get_carrier_prb_count,
    get_default_frequency_range,
    get_mixed_carrier_prb_counts,
    get_slot_duration_ms,
)
from sb3_nr.nr.mcs import CQI_TABLES, MCS_TABLES, McsEntry, get_mcs_entry, map_cqi_to_mcs
from sb3_nr.nr.tbs import MAX_RE_PER_PRB, compute_tbs, get_tbs_table

__all__ = [
    "CARRIERS",
    "CQI_TABLES",
    "MAX_PRBS",
    "MAX_RE_PER_PRB",
    "MCS_TABLES",
    "NUMEROLOGIES",
    "McsEntry",
    "compute_peak_rate_mbps",
    "compute_rbg_sizes",
    "compute_tbs",
    "get_carrier_numerologies",
    "get_carrier_prb_count",
    "get_default_frequency_range",
    "get_mcs_entry",
    "get_mixed_carrier_prb_counts",
    "get_slot_duration_ms",
    "get_tbs_table",
    "map_cqi_to_mcs",
]
