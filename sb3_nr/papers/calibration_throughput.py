"""Compare one UE's TDD throughput with OpenAirInterface's measurements of a commercial UE."""

from pathlib import Path
from typing import NamedTuple

from sb3_nr.evaluation.report import Claim, Report
from sb3_nr.evaluation.simulation import simulate

_RELATIVE_TOLERANCE = 0.07
_SNR_DB = 40  # Enough for the highest MCS.


class _Measurement(NamedTuple):
    radio: str
    bandwidth_mhz: int
    layers: int
    mbps: float


# From OpenAirInterface's doc/kpi.md: the downlink with a subcarrier spacing of 30 kHz and the TDD pattern DDDSU.
_MEASUREMENTS = (
    _Measurement("O-RAN unit", bandwidth_mhz=40, layers=1, mbps=158),
    _Measurement("O-RAN unit", bandwidth_mhz=40, layers=2, mbps=315),
    _Measurement("O-RAN unit", bandwidth_mhz=100, layers=1, mbps=412),
    _Measurement("O-RAN unit", bandwidth_mhz=100, layers=2, mbps=820),
    _Measurement("O-RAN unit", bandwidth_mhz=100, layers=4, mbps=1400),
    _Measurement("USRP", bandwidth_mhz=20, layers=1, mbps=72),
    _Measurement("USRP", bandwidth_mhz=20, layers=2, mbps=143),
    _Measurement("USRP", bandwidth_mhz=20, layers=4, mbps=258),
)


def simulate_throughputs(output_directory: Path, seed: int) -> list[float]:
    """Simulate the setup of each measurement on an ideal channel, and return the throughputs in Mbit/s.

    :param output_directory: The campaign job's directory, which is not used.
    :param seed: The seed of each simulation.
    """
    throughputs_mbps = []
    for measurement in _MEASUREMENTS:
        ue = {
            "channel": {"snr_db": _SNR_DB, "fading": "none"},
            "mcs_table": 2,
            "layers": measurement.layers,
            "traffic": {"pattern": "full-buffer"},
        }
        scenario = {"bandwidth_mhz": measurement.bandwidth_mhz, "numerology": 1, "tdd": "DDDSU", "ues": [ue]}
        throughputs_mbps.append(simulate(scenario, "pf", duration_s=1, seed=seed).cell["throughput_mbps"])
    return throughputs_mbps


def _check_claim(measurement: _Measurement, simulated_mbps: float) -> Claim:
    relative_error = simulated_mbps / measurement.mbps - 1
    layer_text = "1 layer" if measurement.layers == 1 else f"{measurement.layers} layers"
    return Claim(
        f"{measurement.radio}, {measurement.bandwidth_mhz} MHz, {layer_text}",
        f"{measurement.mbps} Mbit/s",
        f"{simulated_mbps:.0f} Mbit/s ({relative_error:+.1%})",
        abs(relative_error) <= _RELATIVE_TOLERANCE,
    )


def fill_report(report: Report, throughputs_mbps: list[float]) -> None:
    """Add the claims and the section on throughput.

    :param report: The calibration report.
    :param throughputs_mbps: The result of `simulate_throughputs`.
    """
    rows = []
    for measurement, simulated_mbps in zip(_MEASUREMENTS, throughputs_mbps, strict=True):
        report.claims.append(_check_claim(measurement, simulated_mbps))
        rows.append(measurement._asdict() | {"ours_mbps": simulated_mbps})
    report.add_section(
        "Throughput",
        "OpenAirInterface's doc/kpi.md gives the downlink throughput of one commercial UE at 30 kHz with DDDSU, but "
        f"not its MCS. The simulation has a full buffer, MCS table 2 and a constant SNR of {_SNR_DB} dB, so it gives "
        "the throughput of an ideal radio. It omits the SSB, reference signals beyond one symbol, and "
        f"interference between layers. The tolerance is {_RELATIVE_TOLERANCE:.0%}.",
    )
    report.add_csv("throughput", rows)
