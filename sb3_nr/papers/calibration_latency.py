"""Compare the delay of a packet in an empty cell with the user-plane latencies of TR 37.910 5.7.1."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from sb3_nr.evaluation.report import Claim, Report
from sb3_nr.evaluation.simulation import simulate
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT

TOLERANCE_MS = 0.1
_DURATION_S = 4
_PACKET_BYTES = 100
# An irrational multiple of the TDD period of 2.5 ms, so that the arrivals are spread evenly over that period.
_PACKET_PERIOD_MS = 2.5 * (1 + math.sqrt(5)) / 2
_ERROR_FREE_MCS = 28
_SNR_DB = 12  # within the range of the MCS table, so that the OLLA can reach its target BLER
_TDD_KEYS = {"tdd": "DDDSU", "special_slot": [11, 1, 2]}

# The columns of the TR's tables: the symbols of a grant, and the UE's processing capability.
_COLUMNS = tuple((symbol_count, capability) for symbol_count in (14, 7, 2) for capability in (1, 2))


class _Reference(NamedTuple):
    name: str
    latencies_ms: tuple[float, ...]  # for each of `_COLUMNS`
    direction: str = "down"
    numerology: int = 1
    is_tdd: bool = False
    bler: float = 0.0  # of first transmissions


REFERENCES = (
    _Reference("Downlink, FDD, 15 kHz", (2.13, 1.80, 1.30, 0.93, 0.98, 0.49), numerology=0),
    _Reference("Downlink, FDD, 30 kHz", (1.14, 0.94, 0.72, 0.51, 0.56, 0.29)),
    _Reference("Downlink, FDD, 30 kHz, 10% retransmitted", (1.29, 1.04, 0.83, 0.59, 0.67, 0.35), bler=0.1),
    _Reference("Downlink, FDD, 60 kHz", (0.72, 0.56, 0.52, 0.34, 0.44, 0.23), numerology=2),
    _Reference("Uplink, FDD, 30 kHz", (1.15, 0.94, 0.77, 0.55, 0.55, 0.30), direction="up"),
    _Reference("Downlink, DDDSU, 30 kHz", (1.26, 1.06, 0.82, 0.61, 0.65, 0.39), is_tdd=True),
    _Reference("Uplink, DDDSU, 30 kHz", (2.16, 1.96, 1.69, 1.48, 1.36, 1.10), direction="up", is_tdd=True),
)


def simulate_latencies(output_directory: Path, seed: int) -> list[list[dict[str, Any]]]:
    """Simulate each reference value, and return the rows of the CSV file, grouped as in `REFERENCES`.

    :param output_directory: The campaign job's directory, which is not used.
    :param seed: The seed of each simulation.
    """
    return [
        [_simulate_latency(reference, column_index, seed) for column_index in range(len(_COLUMNS))]
        for reference in REFERENCES
    ]


def fill_report(report: Report, row_groups: list[list[dict[str, Any]]]) -> None:
    """Add the claims and the section on latency.

    :param report: The calibration report.
    :param row_groups: The result of `simulate_latencies`.
    """
    table_rows = []
    for reference, rows in zip(REFERENCES, row_groups, strict=True):
        max_error_ms = max(abs(row["simulated_ms"] - row["reference_ms"]) for row in rows)
        report.claims.append(
            Claim(
                f"User-plane latency: {reference.name}",
                f"{min(reference.latencies_ms):.2f} to {max(reference.latencies_ms):.2f} ms",
                f"within {max_error_ms:.2f} ms",
                max_error_ms <= TOLERANCE_MS,
            )
        )
        table_rows.append([reference.name, *(f"{row['reference_ms']:.2f} / {row['simulated_ms']:.2f}" for row in rows)])
    report.add_section(
        "Latency",
        "TR 37.910 5.7.1 gives the mean delay of a packet that arrives at a random time in an empty cell. Each entry "
        f"is its value and ours in ms, from one UE with a packet of {_PACKET_BYTES} bytes every "
        f"{_PACKET_PERIOD_MS:.3f} ms. The uplink has a configured grant. The tolerance is {TOLERANCE_MS} ms.",
    )
    headers = [f"{symbol_count} symbols, capability {capability}" for symbol_count, capability in _COLUMNS]
    report.add_table(["Case", *headers], table_rows)
    report.add_csv("latency", [row for rows in row_groups for row in rows])


def _simulate_latency(reference: _Reference, column_index: int, seed: int) -> dict[str, Any]:
    symbol_count, capability = _COLUMNS[column_index]
    scenario = _build_scenario(reference, symbol_count, capability)
    metrics = simulate(scenario, "pf", duration_s=_DURATION_S, seed=seed).cell
    return {
        "case": reference.name,
        "symbol_count": symbol_count,
        "processing_capability": capability,
        "reference_ms": reference.latencies_ms[column_index],
        "simulated_ms": metrics["packet_delay_mean_ms"],
        "block_error_rate": metrics["block_error_rate"],
    }


def _build_scenario(reference: _Reference, symbol_count: int, capability: int) -> dict[str, Any]:
    """A downlink mini-slot may start at any symbol. Other grants start at multiples of their length."""
    is_uplink = reference.direction == "up"
    sla = {
        "direction": reference.direction,
        "configured_grant": is_uplink,
        "traffic": {"period_ms": _PACKET_PERIOD_MS, "packet_bytes": _PACKET_BYTES},
    }
    link_keys: dict[str, Any] = {"mcs": _ERROR_FREE_MCS}
    if reference.bler:
        link_keys = {"channel": {"snr_db": _SNR_DB, "fading": "none"}}
        sla["target_bler"] = reference.bler
    return {
        "bandwidth_mhz": 50,
        "numerology": reference.numerology,
        **(_TDD_KEYS if reference.is_tdd else {}),
        "pdcch_period_symbols": symbol_count if is_uplink or symbol_count == SYMBOLS_PER_SLOT else 1,
        "coreset_symbols": 1,
        "grant_symbols": [symbol_count],
        "processing_capability": capability,
        "ues": [link_keys | {"slices": [sla]}],
    }
