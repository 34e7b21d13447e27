"""Selects the engine for a scenario."""

from typing import Any

from sb3_nr.cell.engine import Engine, SlotEngine
from sb3_nr.link.timing import NO_WARMUP, RunTiming
from sb3_nr.scenario import Scenario


def create_engine(scenario: Scenario, seed: int, load: float = 1.0, timing: RunTiming = NO_WARMUP) -> Engine[Any]:
    """Create a `WindowEngine` for a scenario with `window_ms`, and a `SlotEngine` for any other.

    :param scenario: The scenario.
    :param seed: Determines the arrivals, the channels, the UE positions and the decoding errors.
    :param load: A factor on all traffic.
    :param timing: The run's warm-up and trace segments.
    """
    if not scenario.window_ms:
        return SlotEngine(scenario, seed, load, timing)
    from sb3_nr.cell.windows import WindowEngine  # a slot-level run does not pay for importing `sb3_nr.slicing`

    return WindowEngine(scenario, seed, load, timing)
