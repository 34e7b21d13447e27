"""Checks a run's CSV logs against the standard and the scenario, and recomputes its metrics from them.

It reads only the scenario document, the logs and the result. It imports nothing from `sb3_nr.mac` or `sb3_nr.cell`, so
that it can catch errors in the kernels. The run needs `warmup_s=0`, or its logs begin within HARQ processes.
"""

import pandas as pd

from recount import allocations, bits, grid, harq, metrics, pdcch
from recount.logs import Run, parse_run

COMMON_CHECKS = (
    allocations.check_prb_ranges,
    allocations.check_tbs,
    allocations.check_numerologies,
    grid.check_overlaps,
    grid.check_one_grant_per_ue,
    grid.check_guard_prbs,
    harq.check_harq_sequence,
    harq.check_harq_timing,
    bits.check_delivery_times,
    bits.check_packet_bits,
    bits.check_link_bits,
    bits.check_acknowledged_mode,
    metrics.check_flow_metrics,
    metrics.check_cell_metrics,
    metrics.check_block_error_rate,
)
SLOT_CHECKS = (  # these do not apply to a scenario with `window_ms`
    allocations.check_allocation_types,
    allocations.check_rbg_grid,
    allocations.check_interleaving,
    allocations.check_hopping,
    allocations.check_tdd_symbols,
    allocations.check_grant_lengths,
    allocations.check_resource_elements,
    pdcch.check_monitoring_occasions,
    pdcch.check_aggregation_levels,
    pdcch.check_cce_budget,
    pdcch.check_max_ues_per_slot,
    pdcch.check_dci_resources,
    pdcch.check_dci_lead_time,
    pdcch.check_configured_grants,
    grid.check_preempted_flags,
    grid.check_quotas,
    harq.check_repetitions,
    metrics.check_prb_share,
)


def read_logs(log_directory):
    """Return the rows of packets.csv and of grants.csv."""
    text_columns = {"prb_ranges": str, "hop_prb_ranges": str}
    return pd.read_csv(log_directory / "packets.csv"), pd.read_csv(log_directory / "grants.csv", dtype=text_columns)


def list_checks(document):
    """Return the checks that apply to a scenario. Each takes a `Run`, and raises an `AssertionError`."""
    return COMMON_CHECKS if "window_ms" in document else COMMON_CHECKS + SLOT_CHECKS


def verify_logs(document, result, log_directory) -> Run:
    """Run all checks on the result of `simulate(document, ..., warmup_s=0, logs=log_directory)`."""
    run = parse_run(document, result, *read_logs(log_directory))
    for check in list_checks(document):
        check(run)
    return run
