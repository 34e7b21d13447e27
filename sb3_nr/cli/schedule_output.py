"""The tables, notes and plot for the schedule of one window."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_nr.cli.output import print_table

if TYPE_CHECKING:
    from sb3_nr.scenario import Scenario
    from sb3_nr.slicing.grid.schedule import Schedule

_MAX_FLOW_ROWS = 40
_BITS_PER_MS_PER_MBPS = 1000
_MET = "met"


def print_assumptions(schedule: Schedule) -> None:
    """Print the assumptions of the one-window model, and how many flows meet their SLA but can have late packets.

    :param schedule: The schedule of one window.
    """
    print(*schedule.assumptions, sep="\n")
    latencies_ms = [flow.latency_ms for flow in schedule.scenario.flows]
    late_flow_count = int((schedule.met & (schedule.worst_delays_ms > latencies_ms)).sum())
    if late_flow_count > 0:
        print(
            f"{late_flow_count} of the met flows have a worst delay above their latency_ms, "
            "so some of their packets are late."
        )


def save_grid_plot(schedule: Schedule, path: Path | None) -> None:
    """Save a plot of a schedule's resource grid.

    :param schedule: The schedule of one window.
    :param path: The value of `--plot`. If it is None, nothing is saved.
    """
    if path is None:
        return
    from sb3_nr._utils.plotting import save_figure
    from sb3_nr.slicing.grid.plot import plot_grid

    save_figure(plot_grid(schedule), path)


def print_flow_table(scenario: Scenario, flow_results: list[dict[str, Any]]) -> None:
    """Print one row for each flow or, above `_MAX_FLOW_ROWS` flows, one for each slice and SLA outcome.

    :param scenario: The scheduled scenario.
    :param flow_results: The `flows` of a schedule's or a check's `to_dict()`.
    """
    if len(flow_results) <= _MAX_FLOW_ROWS:
        _print_rows_by_flow(scenario, flow_results)
    else:
        _print_rows_by_slice(scenario, flow_results)
        print("--json lists each flow.")


def _print_rows_by_flow(scenario: Scenario, flow_results: list[dict[str, Any]]) -> None:
    headers = [
        "UE",
        "slice",
        "SLA Mbit/s",
        "SLA ms",
        "Mbit/s",
        "throughput ratio",
        "latency ratio",
        "worst delay ms",
        "SLA",
    ]
    rows = [
        (
            f"{flow.ue} {flow.group.name or ''}".strip(),
            flow.slice_name,
            flow.sla.rate_mbps,
            flow.sla.latency_ms,
            _compute_rate_mbps(result["bits"], scenario),
            result["throughput_ratio"],
            result["latency_ratio"],
            result.get("worst_delay_ms"),
            _describe_outcome(result),
        )
        for flow, result in zip(scenario.flows, flow_results, strict=True)
    ]
    _print_nonempty_columns(scenario.name, headers, rows)


def _print_rows_by_slice(scenario: Scenario, flow_results: list[dict[str, Any]]) -> None:
    groups = defaultdict(list)
    for flow, result in zip(scenario.flows, flow_results, strict=True):
        groups[flow.slice_name, _describe_outcome(result)].append(result)
    rows = []
    # Missed SLAs come first, so that they survive the truncation to `_MAX_FLOW_ROWS`.
    for slice_name, outcome in sorted(groups, key=lambda key: (key[1] == _MET, key)):
        results = groups[slice_name, outcome]
        rate_mbps = _compute_rate_mbps(sum(result["bits"] for result in results), scenario)
        min_throughput_ratio = min(result["throughput_ratio"] for result in results)
        worst_delays_ms = [result["worst_delay_ms"] for result in results if result.get("worst_delay_ms")]
        worst_delay_ms = max(worst_delays_ms, default=None)
        rows.append((slice_name, len(results), rate_mbps, min_throughput_ratio, worst_delay_ms, outcome))
    headers = ["slice", "flows", "Mbit/s", "lowest throughput ratio", "worst delay ms", "SLA"]
    _print_nonempty_columns(scenario.name, headers, rows[:_MAX_FLOW_ROWS])


def _print_nonempty_columns(title: str | None, headers: list[str], rows: list[Any]) -> None:
    """Print a table without the columns that hold only None, such as the worst delay in the checker's results."""
    column_indices = [index for index in range(len(headers)) if any(row[index] is not None for row in rows)]
    print_table(
        title, [headers[index] for index in column_indices], [[row[index] for index in column_indices] for row in rows]
    )


def _compute_rate_mbps(bits_per_window: float, scenario: Scenario) -> float:
    return bits_per_window / scenario.step_ms / _BITS_PER_MS_PER_MBPS


def _describe_outcome(flow_result: dict[str, Any]) -> str:
    if flow_result["met"]:
        return _MET
    return f"missed: {flow_result['reason']}" if "reason" in flow_result else "missed"
