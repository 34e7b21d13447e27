"""The grants of a few slots of one cell, which a simulation's result keeps for the plot of its resource grid."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sb3_nr._jit.records import RecordArray
from sb3_nr._utils.errors import InputError
from sb3_nr.cell.metrics.grant_rows import GRANT_COLUMNS, build_grant_rows
from sb3_nr.cell.state import GrantLogEntry
from sb3_nr.evaluation.measured_run import MeasuredRun
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.grant import Grant

SAMPLE_SLOT_COUNT = 10
_MAX_SLOT_MS = 1.0  # a grant is logged when it ends, which is within this time of its slot's start
_ROUNDING_MS = 1e-6


@dataclass(frozen=True)
class GridSample:
    """A part of a cell's resource grid. Times start at the end of the warm-up."""

    cell: int
    start_ms: float
    end_ms: float
    slot_ms: float  # of the carrier
    unit_count: int  # the carrier's width in frequency units of 180 kHz
    tdd: str | None
    special_slot: list[int]
    has_pdcch: bool  # false with `window_ms`
    grants: list[dict[str, Any]] = field(default_factory=list)  # rows with the columns of grants.csv


def check_grid_start(start_ms: float, duration_s: float) -> None:
    """Raise an `InputError` unless a sample's start lies within the run.

    :param start_ms: The start of the sample, from the end of the warm-up.
    :param duration_s: The measured time.
    """
    if not 0 <= start_ms < 1000 * duration_s:
        raise InputError(f"grid_start_ms: must be from 0 to below the run's {1000 * duration_s:g} ms, not {start_ms}")


def sample_grid(run: MeasuredRun, start_ms: float, duration_s: float) -> GridSample:
    """Run until the end of a sample of the cell that serves UE 0. Grants are logged only meanwhile.

    :param run: A run at the end of its warm-up.
    :param start_ms: A time in the sample's first slot.
    :param duration_s: The measured time, with which the sample ends at the latest.
    """
    engine = run.engine
    scenario = engine.scenario
    start_ms = start_ms // scenario.slot_ms * scenario.slot_ms
    sample = GridSample(
        cell=int(engine.geometry.serving_cell[0]) if engine.geometry else 0,
        start_ms=start_ms,
        end_ms=min(start_ms + SAMPLE_SLOT_COUNT * scenario.slot_ms, 1000 * duration_s),
        slot_ms=scenario.slot_ms,
        unit_count=scenario.frequency_unit_count,
        tdd=scenario.tdd,
        special_slot=list(scenario.special_slot),
        has_pdcch=scenario.window_ms is None,
    )
    run.run_until_step(engine.warmup_steps + int(start_ms // engine.step_ms))
    with engine.log_grants(partial(_add_grants, sample, engine.warmup_steps * engine.step_ms)):
        run.run_until(min((sample.end_ms + _MAX_SLOT_MS) / 1000, duration_s))
    return sample


def _add_grants(
    sample: GridSample,
    warmup_ms: float,
    gnb: GnbState,
    entries: RecordArray[GrantLogEntry],
    grants: RecordArray[Grant],
) -> None:
    """Add the transmissions of the sample's cell whose slots overlap the sample."""
    slot_starts_ms = entries["start_ms"] - warmup_ms
    is_selected = (
        (gnb.links["cell_index"][grants["link_index"]] == sample.cell)
        & (slot_starts_ms < sample.end_ms - _ROUNDING_MS)
        & (slot_starts_ms + 0.5 ** grants["numerology"] > sample.start_ms + _ROUNDING_MS)
    )
    for values in build_grant_rows(gnb, entries[is_selected], grants[is_selected], warmup_ms):
        sample.grants.append(dict(zip(GRANT_COLUMNS, values, strict=True)))
