"""Converts the grant log to the rows of grants.csv."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.records import RecordArray
from sb3_nr.cell.state import GrantLogEntry
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.grant import ALLOCATION_NAMES, HOPPING, MAX_RBGS, BandwidthPart, Grant, count_prb_runs, get_prb_run
from sb3_nr.nr.tdd import DIRECTIONS

GRANT_COLUMNS = (
    *("cell", "start_ms", "direction", "ue", "numerology", "re_per_prb", "prbs", "mcs", "bits", "process"),
    *("transmission", "decoded", "start_symbol", "symbol_count", "allocation", "prb_ranges", "hop_prb_ranges"),
    *("dci_ms", "aggregation_level", "layers", "preempted"),
)


def build_grant_rows(
    gnb: GnbState, entries: RecordArray[GrantLogEntry], grants: RecordArray[Grant], warmup_ms: float
) -> Iterator[tuple[Any, ...]]:
    """Return the values of `GRANT_COLUMNS` for each transmission.

    :param gnb: The gNB's state, which gives each link's cell, direction and UE.
    :param entries: Entries of the grant log.
    :param grants: The grant of each entry.
    :param warmup_ms: The engine's time that the rows give as 0.
    """
    links = gnb.links[["cell_index", "direction", "ue_index"]][grants["link_index"]]
    times = gnb.times[grants["time_index"]]
    runs = np.zeros((len(grants), MAX_RBGS, 2), np.int16)
    run_counts = np.zeros(len(grants), np.int64)
    _list_prb_runs(gnb.bwps, grants, runs, run_counts)
    ranges = [
        [f"{first_prb}-{last_prb}" for first_prb, last_prb in grant_runs[:run_count].tolist()]
        for grant_runs, run_count in zip(runs, run_counts.tolist(), strict=True)
    ]
    hop_ranges = [
        grant_ranges.pop() if is_hopping else ""
        for grant_ranges, is_hopping in zip(ranges, grants["allocation"] == HOPPING, strict=True)
    ]
    columns = {
        "cell": links["cell_index"],
        "start_ms": entries["start_ms"] - warmup_ms,
        "direction": np.array(DIRECTIONS)[links["direction"]],
        "ue": links["ue_index"],
        "numerology": grants["numerology"],
        "re_per_prb": times["re_per_prb"],
        "prbs": grants["prb_count"],
        "mcs": grants["mcs"],
        "bits": grants["tbs_bits"],
        "process": entries["harq_id"],
        "transmission": entries["tx_count"],
        "decoded": entries["is_decoded"],
        "start_symbol": times["start_symbol"],
        "symbol_count": times["symbol_count"],
        "allocation": np.array(ALLOCATION_NAMES)[grants["allocation"]],
        "prb_ranges": np.array([" ".join(grant_ranges) for grant_ranges in ranges]),
        "hop_prb_ranges": np.array(hop_ranges),
        "dci_ms": np.where(grants["aggregation_level"], (grants["dci_ms"] - warmup_ms).astype(object), ""),
        "aggregation_level": grants["aggregation_level"],
        "layers": grants["layers"],
        "preempted": entries["is_preempted"],
    }
    return zip(*(columns[name].tolist() for name in GRANT_COLUMNS), strict=True)


@kernel
def _list_prb_runs(
    bwps: RecordArray[BandwidthPart], grants: RecordArray[Grant], runs: np.ndarray, run_counts: np.ndarray
) -> None:
    """Write each grant's first and last PRBs to `runs`. Adjacent runs become one, unless they are two hops."""
    for row_index, grant in enumerate(grants):
        bwp = bwps[grant.numerology]
        run_count = 0
        for run_index in range(count_prb_runs(bwp, grant)):
            first_prb, end_prb = get_prb_run(bwp, grant, run_index)
            if first_prb == end_prb:
                continue
            if run_count == 0 or grant.allocation == HOPPING or runs[row_index, run_count - 1, 1] != first_prb - 1:
                runs[row_index, run_count, 0] = first_prb
                run_count += 1
            runs[row_index, run_count - 1, 1] = end_prb - 1
        run_counts[row_index] = run_count
