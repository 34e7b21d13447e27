"""The `dtx` entry of a scenario: a fixed cycle of activity and sleep, as in the cell DTX/DRX of Release 18."""

import math
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from sb3_nr._utils.strict_model import StrictModel

if TYPE_CHECKING:
    from sb3_nr.scenario.schema import Scenario

MAX_DTX_PERIOD_MS = 10_240


class Dtx(StrictModel):
    """A cell is awake for the first `on_ms` of each period, and in the deepest sleep that fits for the rest."""

    period_ms: float = Field(gt=0, le=MAX_DTX_PERIOD_MS)
    """The length of the cycle, which is a whole number of slots or windows."""
    on_ms: float = Field(gt=0, le=MAX_DTX_PERIOD_MS)
    """The time for which a cell is awake, in whole slots or windows and at most `period_ms`. It must cover a period of
    `tdd`, and exceed `k2_slots` if there is an uplink."""
    staggered: bool = False
    """Whether the cells of a layout take turns. Cell i then starts (i mod n) x `on_ms` later, where n on-durations fit
    into a period."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.on_ms > self.period_ms:
            raise ValueError(f"on_ms must be at most period_ms={self.period_ms:g}, not {self.on_ms:g}")
        return self


def validate_dtx(scenario: Scenario, dtx: Dtx) -> None:
    """Raise `ValueError` unless a cycle consists of whole slots or windows, and leaves time for HARQ and uplink grants.

    :param scenario: The scenario.
    :param dtx: Its `dtx`.
    """
    step_name = "windows" if scenario.window_ms else "slots"
    for key, duration_ms in (("period_ms", dtx.period_ms), ("on_ms", dtx.on_ms)):
        if not math.isclose(duration_ms, round(duration_ms / scenario.step_ms) * scenario.step_ms):
            raise ValueError(
                f"dtx.{key}: must be a whole number of {step_name} of {scenario.step_ms:g} ms, not {duration_ms:g}"
            )
    if dtx.staggered and scenario.layout is None:
        raise ValueError("dtx.staggered: needs a layout, whose cells take turns")
    if scenario.window_ms or dtx.on_ms == dtx.period_ms:
        return
    on_slots = round(dtx.on_ms / scenario.slot_ms)
    if scenario.tdd and on_slots < len(scenario.tdd):
        raise ValueError(
            f"dtx.on_ms: must be at least one period of tdd={scenario.tdd}, {len(scenario.tdd) * scenario.slot_ms:g} "
            f"ms, so that it holds both a grant and its feedback, not {dtx.on_ms:g}"
        )
    has_uplink = any(flow.sla.direction == "up" for flow in scenario.flows)
    if has_uplink and not scenario.grant_settings.processing_capability and on_slots <= scenario.k2_slots:
        raise ValueError(
            f"dtx.on_ms: must be longer than k2_slots={scenario.k2_slots}, {scenario.k2_slots * scenario.slot_ms:g} "
            f"ms, so that it holds both an uplink grant and its transmission, not {dtx.on_ms:g}"
        )
