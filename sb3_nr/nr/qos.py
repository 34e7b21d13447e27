"""The standardized 5G QoS identifiers (5QIs)."""

from typing import Literal, NamedTuple

_SOFT_BUDGET_RELIABILITY = 0.98  # TS 23.501 5.7.3.4


class QosCharacteristics(NamedTuple):
    """The QoS characteristics of one 5QI."""

    resource_type: Literal["gbr", "non-gbr", "delay-critical-gbr"]
    priority: int  # a lower value is a higher priority
    delay_budget_ms: float  # the packet delay budget (PDB), between the UE and the UPF
    packet_error_rate: float

    @property
    def is_gbr(self) -> bool:
        """Whether the flow has a guaranteed bit rate, as a delay-critical one has too."""
        return self.resource_type != "non-gbr"

    @property
    def is_delay_critical(self) -> bool:
        """Whether a packet that exceeds the delay budget counts as lost (TS 23.501 5.7.3.4)."""
        return self.resource_type == "delay-critical-gbr"

    @property
    def reliability(self) -> float:
        """The fraction of packets that must be delivered within the delay budget (TS 23.501 5.7.3.4)."""
        return 1 - self.packet_error_rate if self.is_delay_critical else _SOFT_BUDGET_RELIABILITY


# TS 23.501 Table 5.7.4-1, without 5QI 10, whose delay budget is that of satellite access
FIVE_QIS = {
    1: QosCharacteristics("gbr", 20, 100, 1e-2),
    2: QosCharacteristics("gbr", 40, 150, 1e-3),
    3: QosCharacteristics("gbr", 30, 50, 1e-3),
    4: QosCharacteristics("gbr", 50, 300, 1e-6),
    5: QosCharacteristics("non-gbr", 10, 100, 1e-6),
    6: QosCharacteristics("non-gbr", 60, 300, 1e-6),
    7: QosCharacteristics("non-gbr", 70, 100, 1e-3),
    8: QosCharacteristics("non-gbr", 80, 300, 1e-6),
    9: QosCharacteristics("non-gbr", 90, 300, 1e-6),
    65: QosCharacteristics("gbr", 7, 75, 1e-2),
    66: QosCharacteristics("gbr", 20, 100, 1e-2),
    67: QosCharacteristics("gbr", 15, 100, 1e-3),
    69: QosCharacteristics("non-gbr", 5, 60, 1e-6),
    70: QosCharacteristics("non-gbr", 55, 200, 1e-6),
    71: QosCharacteristics("gbr", 56, 150, 1e-6),
    72: QosCharacteristics("gbr", 56, 300, 1e-4),
    73: QosCharacteristics("gbr", 56, 300, 1e-8),
    74: QosCharacteristics("gbr", 56, 500, 1e-8),
    75: QosCharacteristics("gbr", 25, 50, 1e-2),
    76: QosCharacteristics("gbr", 56, 500, 1e-4),
    79: QosCharacteristics("non-gbr", 65, 50, 1e-2),
    80: QosCharacteristics("non-gbr", 68, 10, 1e-6),
    82: QosCharacteristics("delay-critical-gbr", 19, 10, 1e-4),
    83: QosCharacteristics("delay-critical-gbr", 22, 10, 1e-4),
    84: QosCharacteristics("delay-critical-gbr", 24, 30, 1e-5),
    85: QosCharacteristics("delay-critical-gbr", 21, 5, 1e-5),
    86: QosCharacteristics("delay-critical-gbr", 18, 5, 1e-4),
    87: QosCharacteristics("delay-critical-gbr", 25, 5, 1e-3),
    88: QosCharacteristics("delay-critical-gbr", 25, 10, 1e-3),
    89: QosCharacteristics("delay-critical-gbr", 25, 15, 1e-4),
    90: QosCharacteristics("delay-critical-gbr", 25, 20, 1e-4),
}
