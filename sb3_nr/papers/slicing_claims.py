"""Check the slicing paper's claims against the reproduction's results, for each of the two agents."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pandas as pd

from sb3_nr.evaluation.report import Claim
from sb3_nr.papers.slicing_experiments import PER_UE_RATES, SHARED_RATES, replay_example

Tables = Mapping[str, pd.DataFrame]
"""Each experiment's rows, under the name of its CSV file."""

# The schedulers' labels, in the order in which the report shows them.
PUBLISHED_AGENT = "As published"
REPAIRED_AGENT = "Repaired"
SCHEDULER_LABELS = (PUBLISHED_AGENT, REPAIRED_AGENT, "greedy", "learned")

PAPER_NETWORK_HYPERPARAMS = (
    "policy:'MlpPolicy'",
    "policy_kwargs:dict(net_arch=[64,64])",
    "env_kwargs:{}",
    "train_freq:1",
    "n_steps:10",  # With tau = 0.001, one-step targets propagate the final reward too slowly for 500 episodes.
    "callback:None",
)
"""The zoo's `--hyperparams` that give the repaired agent the paper's network and rewards, instead of the defaults."""

# The values that the paper states.
_PAPER_CONVERGENCE_EPISODE = 200
_PAPER_MIN_PEAK_RATE_FRACTION = 0.94
_PAPER_MIN_THROUGHPUT_RATIO = 0.94
_PAPER_UE_COUNTS = {4: 26, 7: 100}  # By configuration.

# The criteria by which the claims are checked.
_MIN_SUCCESS_RATE = 0.5
_MIN_DELIVERED_FRACTION = 0.95
CRITERIA = (
    "A claim holds if it is true for every bandwidth and training seed, with numerology switching, and with the "
    "leftovers (the PRBs that a scheduler leaves unused) allocated. 'Converges' requires that half of the episodes "
    "after the 200th meet every SLA. 'Does not explode' requires that 95% of the offered bits are delivered. A claim "
    "about a UE count differs if it holds only with the shared eMBB rate. Allocating the leftovers fills the grid "
    "after any scheduler, so Figure 2(a) depends little on the agent."
)


def find_max_ue_count(rows: pd.DataFrame) -> int:
    """Return the largest UE count up to which no row misses an SLA, or 0 if there is none.

    :param rows: Rows of the table `scaling` or `scaling_bounds`.
    """
    max_missed_slas = rows.groupby("ues").slas_missed.max().cummax()
    return int(max(max_missed_slas.index[max_missed_slas == 0], default=0))


def check_claims(tables: Tables) -> list[Claim]:
    """Check the paper's claims, in its order.

    :param tables: The results of the experiments.
    :return: Each claim with its verdict, once for each agent. Claims without results are listed as not tested.
    """
    final_grid = replay_example()[-1]
    summary = f"{final_grid.slas_met} of {len(final_grid.met)} are met"
    claims = [Claim("Fig. 1", "Six actions meet the four SLAs", summary, bool(final_grid.met.all()))]
    checks = {
        "training": _check_training_claims,
        "windows": _check_window_claims,
        "traffic": _check_traffic_claims,
        "scaling": _check_scaling_claims,
    }
    for table_name, check_table in checks.items():
        # The two agents' verdicts on one statement are listed together.
        claims_by_statement: dict[str, list[Claim]] = {}
        for agent in (PUBLISHED_AGENT, REPAIRED_AGENT):
            rows = _select_agent_rows(tables.get(table_name), agent)
            agent_claims = [Claim(table_name, "All claims", "no result", None)] if rows.empty else check_table(rows)
            for claim in agent_claims:
                claims_by_statement.setdefault(claim.paper, []).append(
                    replace(claim, measured=f"{agent}: {claim.measured}")
                )
        for statement_claims in claims_by_statement.values():
            claims += statement_claims
    return claims


def _select_agent_rows(table: pd.DataFrame | None, agent: str) -> pd.DataFrame:
    """Return the rows of `agent` with numerology switching, which are none if the table is missing."""
    if table is None:
        return pd.DataFrame()
    return table[(table.scheduler == agent) & table.switching]


def _check_training_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    statement = f"The model converges after {_PAPER_CONVERGENCE_EPISODE} episodes"
    later_rows = rows[rows.episode > _PAPER_CONVERGENCE_EPISODE]
    if later_rows.empty:
        yield Claim("IV-A", statement, f"trained for only {rows.episode.max()} episodes", None)
        return
    success_rates = (later_rows.met_share == 1).groupby(later_rows.bandwidth_mhz).mean()
    summary = ", ".join(f"{rate:.0%} at {bandwidth_mhz} MHz" for bandwidth_mhz, rate in success_rates.items())
    holds = bool(success_rates.min() >= _MIN_SUCCESS_RATE)
    yield Claim("IV-A", statement, f"later episodes with every SLA met: {summary}", holds)


def _check_window_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    with_leftovers = rows[rows.leftovers]
    without_leftovers = rows[~rows.leftovers]
    yield Claim(
        "Fig. 2(a)",
        "Throughput is at most 6% under the peak rate",
        f"{_format_range(with_leftovers.share_of_peak)} of the peak rate; "
        f"{_format_range(without_leftovers.share_of_peak)} without the leftovers",
        bool(with_leftovers.share_of_peak.min() >= _PAPER_MIN_PEAK_RATE_FRACTION),
    )
    throughput_ratios = with_leftovers.throughput_ratio_min
    yield _check_all_runs(
        f"Every throughput ratio is above {_PAPER_MIN_THROUGHPUT_RATIO}",
        throughput_ratios,
        throughput_ratios > _PAPER_MIN_THROUGHPUT_RATIO,
    )
    latency_ratios = with_leftovers.latency_ratio_min
    yield _check_all_runs("Every latency ratio is 1", latency_ratios, latency_ratios == 1)


def _format_range(fractions: pd.Series) -> str:
    return f"{fractions.min():.0%} to {fractions.max():.0%}"


def _check_all_runs(statement: str, ratios: pd.Series, is_satisfied: pd.Series) -> Claim:
    summary = f"true in {is_satisfied.sum()} of {len(is_satisfied)} runs; the lowest is {ratios.min():.2f}"
    return Claim("Fig. 2(b)", statement, summary, bool(is_satisfied.all()))


def _check_traffic_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    runs = rows.groupby("figure").first()  # A `run_` column has the same value in every row of a run.
    met_fractions = runs.run_window_sla_met_share
    yield Claim(
        "Figs. 3(a), 4(a)",
        "The SLAs are met throughout",
        f"{_format_percentages(met_fractions)} of the SLAs, counted in each window with data",
        bool(met_fractions.min() == 1),
    )
    delivered_fractions = runs.run_throughput_mbps / runs.run_offered_mbps
    yield Claim(
        "Figs. 3(b), 4(b)",
        "The buffers do not explode",
        f"{_format_percentages(delivered_fractions)} of the offered bits are delivered",
        bool(delivered_fractions.min() >= _MIN_DELIVERED_FRACTION),
    )


def _format_percentages(fractions: pd.Series) -> str:
    return " and ".join(f"{fraction:.1%}" for fraction in fractions)


def _check_scaling_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    for configuration, configuration_rows in rows.groupby("configuration"):
        per_ue_rate_count = find_max_ue_count(configuration_rows[configuration_rows.rates == PER_UE_RATES])
        shared_rate_count = find_max_ue_count(configuration_rows[configuration_rows.rates == SHARED_RATES])
        paper_count = _PAPER_UE_COUNTS[configuration]
        yield Claim(
            "Fig. 5",
            f"Configuration {configuration} serves {paper_count} UEs",
            f"{per_ue_rate_count} at Table II's rates, {shared_rate_count} with its eMBB rate shared, "
            "in the worst seed",
            per_ue_rate_count >= paper_count,
            differs=per_ue_rate_count < paper_count <= shared_rate_count,
        )
