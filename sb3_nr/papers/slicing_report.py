"""The sections and tables of the slicing paper's report."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from sb3_nr.evaluation.report import Report
from sb3_nr.papers import slicing_plots
from sb3_nr.papers.slicing_claims import (
    CRITERIA,
    PAPER_NETWORK_HYPERPARAMS,
    SCHEDULER_LABELS,
    Tables,
    check_claims,
    find_max_ue_count,
)
from sb3_nr.papers.slicing_experiments import TRAFFIC_EXPERIMENTS

# What the paper states or omits, and what this reproduction does.
_DEPARTURES = [
    (
        "Allows slots that end after the deadline, defines N as a number of PRBs, does not scale the inputs, and has "
        "K = 5000",
        "'As published' (NRSlicePaper-v0) does the same. 'Repaired' (NRSlice-v0) masks late slots, defines N as all, "
        "half or a quarter of the remaining demand, scales the inputs, and has K = 5",
    ),
    (
        "Does not state the order in which flows are served",
        "'As published' uses the scenario's order. 'Repaired' serves the earliest deadline first",
    ),
    (
        "Trains plain DQN",
        "'As published' does the same. 'Repaired' uses double Q-learning, 10-step returns and gamma = 0.9",
    ),
    (
        "Decodes the action with µ_max, so µ_max itself cannot be selected",
        "We decode it with the number of numerologies",
    ),
    (
        "Forbids different numerologies for a UE's slices (III-A), but selects one for each UE and slot (II-A, the "
        "state)",
        "A UE may switch its numerology between slots. The report also gives the headroom without switching",
    ),
    (
        "Ends an episode when the SLAs are met, but Figure 2(a) shows a nearly full grid",
        "An agent's allocations are repacked and the leftovers are allocated, as for any scheduler. Figure 2 shows the "
        "results with and without the leftovers",
    ),
    ("Has a replay buffer of 10^9 steps", "The replay buffer holds every step of the run"),
    ("Does not state N_max, or how a flow with no feasible action is handled", "N_max is 32. Such a flow is skipped"),
    (
        "Limits an episode to T = 100 steps, which is too few for a large cell",
        "The limit applies in training, and grows with the number of flows",
    ),
    ("Multiplies epsilon by 0.99, and does not state when", "We multiply it after each episode"),
    ("Describes the target update as both soft and periodic", "We use a soft update with tau = 0.001 at each step"),
    (
        "Trains on rates that 'nearly equal' the capacity",
        "We train at 90% of the capacity, with Table II's shortest latency for the bandwidth",
    ),
    ("Loads the cells of Table II to only 57-80%", "We use the same loads, and also give each scheduler's headroom"),
    (
        "Does not state the rates of Figure 5, and those of Table II are infeasible for that many UEs",
        "We test Table II's rates, and also its total eMBB rate shared among the UEs, each of which keeps its uRLLC "
        "rate. We count missed SLAs",
    ),
    ("Shows one training run", "We test the final model of each seed. Figures 3 and 4 show the first seed"),
]


class _Column(NamedTuple):
    name: str
    heading: str
    format_spec: str


_TRAFFIC_COLUMNS = (
    _Column("run_window_sla_met_share", "SLAs met", ".2%"),
    _Column("run_throughput_mbps", "Delivered (Mbit/s)", ".1f"),
    _Column("buffer_kbit", "Mean buffer (kbit per UE)", ".0f"),
    _Column("run_embb_delay_p99_ms", "eMBB p99 delay (ms)", ".1f"),
    _Column("run_urllc_delay_p99_ms", "uRLLC p99 delay (ms)", ".2f"),
)


def fill_report(report: Report, tables: Tables) -> None:
    """Add the claims, the departures from the paper, each section for which there are results, and the CSV files.

    :param report: The slicing paper's report.
    :param tables: The results of the experiments.
    """
    report.claims += check_claims(tables)
    report.departures += _DEPARTURES
    report.add_text(CRITERIA)
    # Each section's function, with the tables that it takes.
    sections: list[tuple[Callable[..., None], list[str]]] = [
        (_add_training_section, ["training", "training_cells"]),
        (_add_episode_section, ["episodes"]),
        (_add_grid_section, ["grids"]),
        (_add_window_sections, ["windows", "window_bounds"]),
        (_add_traffic_sections, ["traffic"]),
        (_add_scaling_section, ["scaling", "scaling_bounds"]),
    ]
    for add_section, table_names in sections:
        if all(name in tables for name in table_names):
            add_section(report, *(tables[name] for name in table_names))
    report.add_section("Data")
    for name, table in tables.items():
        report.add_csv(name, table.astype(object).where(table.notna(), None).to_dict("records"))


def _add_training_section(report: Report, training_rows: pd.DataFrame, baseline_rows: pd.DataFrame) -> None:
    report.add_section(
        "Training",
        "One agent is trained for each bandwidth and window length, on 3 UEs at MCS 16. The curves include "
        f"exploration, and are moving averages over {slicing_plots.SMOOTHING_EPISODES} episodes. A shaded band shows "
        "the range over training seeds. `greedy` and `learned` are not trained on these cells.",
    )
    report.add_figure("training", slicing_plots.plot_training(training_rows, baseline_rows), "SLAs met during training")


def _add_episode_section(report: Report, episode_rows: pd.DataFrame) -> None:
    hyperparams = " ".join(f'"{hyperparam}"' for hyperparam in PAPER_NETWORK_HYPERPARAMS)
    report.add_section(
        "The saved policies in their env",
        "For an agent, the table gives the number of seeds whose final policy meets every SLA without the leftovers. "
        "For random actions, which are sampled among the feasible ones, it gives the fraction of episodes that do. At "
        "20 MHz, 'Repaired' is trained by "
        f"`python -m rl_zoo3.train --algo maskeddqn --env NRSlice-v0 --seed N -params {hyperparams}`.",
    )
    episode_rows = episode_rows[episode_rows.switching]
    labels = list(episode_rows.scheduler.unique())
    cases = episode_rows.sort_values("bandwidth_mhz", kind="stable").groupby(["bandwidth_mhz", "scenario"], sort=False)
    table_rows = []
    for (bandwidth_mhz, scenario), case_rows in cases:
        texts = {label: _format_successes(rows) for label, rows in case_rows.groupby("scheduler")}
        table_rows.append((int(bandwidth_mhz), scenario, *(texts.get(label) for label in labels)))
    report.add_table(("MHz", "Scenario", *labels), table_rows)


def _format_successes(rows: pd.DataFrame) -> str:
    """Format the success rate of random actions, or the number of an agent's seeds that succeed."""
    if rows.training_seed.isna().all():
        return f"{rows.success_share.mean():.1%}"
    return f"{rows.success_share.sum():.0f} of {len(rows)}"


def _add_grid_section(report: Report, allocation_rows: pd.DataFrame) -> None:
    report.add_section("Figure 1: filling the grid", "The paper's six actions are replayed in NRSlicePaper-v0.")
    report.add_figure("figure1", slicing_plots.plot_example(), "The grid after each action")
    report.add_text(
        "The next plot shows each scheduler's allocations in configuration 1, without the leftovers. The numbers are "
        "UE indices."
    )
    report.add_figure("figure1-schedulers", slicing_plots.plot_grids(allocation_rows), "Each scheduler's grid")


def _add_window_sections(report: Report, window_rows: pd.DataFrame, bound_rows: pd.DataFrame) -> None:
    _add_figure_2_section(report, window_rows[window_rows.switching], bound_rows[bound_rows.switching])
    report.add_section(
        "Without numerology switching",
        "The table gives the headroom when each UE keeps one numerology for the whole window. An agent is listed only "
        "if it was trained under that constraint.",
    )
    _add_headroom_table(report, window_rows[~window_rows.switching], bound_rows[~bound_rows.switching])


def _add_figure_2_section(report: Report, window_rows: pd.DataFrame, bound_rows: pd.DataFrame) -> None:
    report.add_section(
        "Figure 2: the eight configurations",
        "A bar is the mean over the training seeds, and its error bar is their range. The peak rate is that of "
        "TS 38.306 at the configuration's MCS. Its formula assumes more overhead than the transport block sizes do, so "
        "a full grid exceeds it. The bound on the throughput ratio counts only bits that meet their deadline.",
    )
    report.add_figure(
        "figure2", slicing_plots.plot_windows(window_rows, bound_rows), "Throughput, SLA ratios and headroom"
    )
    with_leftovers = window_rows[window_rows.leftovers]
    bounds = bound_rows.set_index("configuration")
    report.add_text("Throughput in Mbit/s, with the leftovers:")
    reference_columns = {"Peak rate": bounds.peak_mbps, "Bound": bounds.throughput_bound_mbps}
    _add_mean_table(report, with_leftovers, ["throughput_mbps"], ".1f", reference_columns)
    for quantity in ("throughput", "latency"):
        report.add_text(f"The flows' lowest / mean / highest {quantity} ratio, with the leftovers:")
        columns = [f"{quantity}_ratio_{statistic}" for statistic in ("min", "mean", "max")]
        _add_mean_table(report, with_leftovers, columns, ".2f", reference_columns={})
    report.add_text("Headroom, the largest factor on all rates at which every SLA is met:")
    _add_headroom_table(report, with_leftovers, bound_rows)


def _add_headroom_table(report: Report, window_rows: pd.DataFrame, bound_rows: pd.DataFrame) -> None:
    bounds = bound_rows.set_index("configuration")
    reference_columns = {"optimal": bounds.headroom_found, "Bound": bounds.headroom_bound}
    _add_mean_table(report, window_rows, ["headroom"], ".3f", reference_columns)


def _add_mean_table(
    report: Report,
    window_rows: pd.DataFrame,
    columns: list[str],
    format_spec: str,
    reference_columns: dict[str, pd.Series],
) -> None:
    """Add a table with a row for each configuration, a column for each scheduler, and then `reference_columns`.

    A scheduler's cell holds the means of `columns` over its training seeds, separated by slashes.
    """

    def format_value(value: float) -> str:
        return format(value, format_spec)

    means = window_rows.groupby(["configuration", "scheduler"])[columns].mean()
    texts = means.apply(lambda values: " / ".join(map(format_value, values)), axis=1).unstack()
    table = texts[[label for label in SCHEDULER_LABELS if label in texts]]
    table = table.assign(**{heading: values.map(format_value) for heading, values in reference_columns.items()})
    report.add_table(("Configuration", *table.columns), table.fillna("-").itertuples())


def _add_traffic_sections(report: Report, traffic_rows: pd.DataFrame) -> None:
    for figure_number, scenario in sorted(TRAFFIC_EXPERIMENTS.values()):
        rows = traffic_rows[traffic_rows.figure == figure_number]
        if rows.empty:
            continue
        report.add_section(
            f"Figure {figure_number}: Poisson traffic",
            f"The scenario is `{scenario}`, with the same arrivals for every scheduler. A dot is one window, and "
            "ratios are capped at 2, as in the paper. The bound is the backlog of one queue for the whole cell, served "
            "at the throughput bound. A delay includes the wait for the next window.",
        )
        report.add_figure(
            f"figure{figure_number}", slicing_plots.plot_traffic(rows), "SLA ratios and buffers over time"
        )
        rows_by_scheduler = rows.groupby("scheduler", sort=False)
        runs = rows_by_scheduler.first().assign(buffer_kbit=rows_by_scheduler.buffer_kbit.mean())
        table_rows = [
            (label, *(_format_optional(run[column.name], column.format_spec) for column in _TRAFFIC_COLUMNS))
            for label, run in runs.iterrows()
        ]
        report.add_table(("Scheduler", *(column.heading for column in _TRAFFIC_COLUMNS)), table_rows)


def _format_optional(value: float | None, format_spec: str) -> str | None:
    return None if pd.isna(value) else format(value, format_spec)


def _add_scaling_section(report: Report, scaling_rows: pd.DataFrame, bound_rows: pd.DataFrame) -> None:
    report.add_section(
        "Figure 5: more UEs",
        "A shaded band shows the range over training seeds. No schedule misses fewer SLAs than the bound, which "
        "compares the required PRBs with the grid's area before each deadline. With a shared rate, the curves drop at "
        "each UE count at which a UE needs one PRB less.",
    )
    figure = slicing_plots.plot_scaling(scaling_rows, bound_rows)
    report.add_figure("figure5", figure, "SLAs missed against the number of UEs")
    report.add_text("The largest tested UE count up to which every seed meets every SLA:")
    table_rows = []
    for (configuration, rates), case_rows in pd.concat([scaling_rows, bound_rows]).groupby(["configuration", "rates"]):
        ue_counts = {label: find_max_ue_count(rows) for label, rows in case_rows.groupby("scheduler")}
        table_rows.append((configuration, rates, *(ue_counts.get(label) for label in (*SCHEDULER_LABELS, "optimal"))))
    report.add_table(("Configuration", "Rates", *SCHEDULER_LABELS, "Bound"), table_rows)
