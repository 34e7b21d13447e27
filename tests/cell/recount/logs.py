"""The rows of a run's logs, parsed into grants, transmissions and intervals of the resource grid."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import pandas as pd

from recount.config import TICKS_PER_MS, Config, convert_to_ticks, get_slot_ticks, get_symbol_ticks

MAX_REPETITION_GAP_MS = 10  # the longest TDD period (TS 38.213 11.1)


@dataclass(eq=False)
class Grant:
    """A row of grants.csv, whose columns are attributes of `row`."""

    row: Any
    link: tuple[int, str] = field(repr=False)
    slot_start: int = field(repr=False)
    start: int
    end: int
    dci_start: int | None
    prbs: list[int] = field(repr=False)
    hop_prbs: list[int] = field(repr=False)

    @property
    def symbol_ticks(self):
        return get_symbol_ticks(self.row.numerology)


@dataclass(eq=False)
class Transmission:
    """One HARQ transmission of a transport block: a grant and its repetitions."""

    grants: list[Grant]
    previous: Transmission | None = field(repr=False)  # the one before it on the same HARQ process

    @property
    def first(self):
        return self.grants[0]

    @property
    def last(self):
        return self.grants[-1]

    @property
    def initial(self):
        """The first transmission of the same transport block."""
        return self.previous.initial if self.previous and self.first.row.transmission > 1 else self


class Interval(NamedTuple):
    """A time in which the same PRBs of one cell and direction are in use."""

    cell: int
    direction: str
    start: int
    end: int
    unit_masks: dict[Grant, int]  # bit k is the frequency unit of 180 kHz with index k


@dataclass
class Run:
    config: Config
    result: Any
    packets: pd.DataFrame
    grants: list[Grant]  # in order of their start

    @property
    def end(self):
        return convert_to_ticks(1000 * self.result.duration_s)

    @cached_property
    def transmissions(self):
        transmissions = []
        latest_by_process = {}
        for grant in self.grants:
            process_key = (grant.link, grant.row.process)
            latest = latest_by_process.get(process_key)
            if latest and self._is_repetition(grant, latest):
                latest.grants.append(grant)
            else:
                latest_by_process[process_key] = Transmission([grant], latest)
                transmissions.append(latest_by_process[process_key])
        return transmissions

    @cached_property
    def intervals(self):
        hops_by_grid = defaultdict(list)
        for grant in self.grants:
            hops_by_grid[grant.row.cell, grant.row.direction] += _list_hops(grant)
        return [interval for key, hops in hops_by_grid.items() for interval in _split_into_intervals(*key, hops)]

    def may_be_unfinished(self, transmission):
        """Return whether the run may have ended before a transmission's last repetition."""
        last = transmission.last
        is_near_end = last.end + MAX_REPETITION_GAP_MS * TICKS_PER_MS > self.end
        return is_near_end and self._may_repeat(transmission)

    def get_repetition_counts(self, link):
        """The log does not say which slices a block carries, so it may have the `repetitions` of any."""
        return {sla.get("repetitions", 1) for sla in self.config.slices_by_link[link]}

    def _is_repetition(self, grant, transmission):
        last = transmission.last
        if grant.dci_start is not None or grant.row.transmission != last.row.transmission:
            return False
        if len(transmission.grants) in self.get_repetition_counts(grant.link):
            # It may be complete, and `grant` a configured one that reuses the process. A repetition skips no slot.
            slot_ticks = get_slot_ticks(grant.row.numerology)
            slot_starts = range(last.slot_start + slot_ticks, grant.slot_start, slot_ticks)
            skips_slot = any(
                self.config.has_direction(grant.row.direction, start, start + slot_ticks) for start in slot_starts
            )
            if skips_slot or (grant.prbs, grant.row.bits) != (last.prbs, last.row.bits):
                return False
        return self._may_repeat(transmission)

    def _may_repeat(self, transmission):
        max_count = max(self.get_repetition_counts(transmission.last.link))
        return not transmission.last.row.decoded and len(transmission.grants) < max_count


def parse_run(document, result, packets, grant_rows):
    grants = [_parse_grant(row) for row in grant_rows.itertuples()]
    return Run(Config(document), result, packets, sorted(grants, key=lambda grant: grant.start))


def _parse_grant(row):
    slot_start = round(convert_to_ticks(row.start_ms))
    start = slot_start + row.start_symbol * get_symbol_ticks(row.numerology)
    return Grant(
        row=row,
        link=(row.ue, row.direction),
        slot_start=slot_start,
        start=start,
        end=start + row.symbol_count * get_symbol_ticks(row.numerology),
        dci_start=None if math.isnan(row.dci_ms) else round(convert_to_ticks(row.dci_ms)),
        prbs=_parse_prb_ranges(row.prb_ranges),
        hop_prbs=_parse_prb_ranges(row.hop_prb_ranges),
    )


def _parse_prb_ranges(text):
    if not isinstance(text, str):
        return []
    bounds = [prb_range.split("-") for prb_range in text.split()]
    return [prb for first, last in bounds for prb in range(int(first), int(last) + 1)]


def _list_hops(grant):
    """Return the start, the end, the grant and the unit mask of each of its one or two hops."""
    prb_width = 1 << grant.row.numerology
    masks = [sum(((1 << prb_width) - 1) << (prb * prb_width) for prb in prbs) for prbs in (grant.prbs, grant.hop_prbs)]
    if not grant.hop_prbs:
        return [(grant.start, grant.end, grant, masks[0])]
    hop_start = grant.start + grant.row.symbol_count // 2 * grant.symbol_ticks
    return [(grant.start, hop_start, grant, masks[0]), (hop_start, grant.end, grant, masks[1])]


def _split_into_intervals(cell, direction, hops):
    boundaries = sorted({time for start, end, _, _ in hops for time in (start, end)})
    boundary_indices = {time: index for index, time in enumerate(boundaries)}
    intervals = [Interval(cell, direction, start, end, {}) for start, end in pairwise(boundaries)]
    for start, end, grant, unit_mask in hops:
        for interval in intervals[boundary_indices[start] : boundary_indices[end]]:
            interval.unit_masks[grant] = unit_mask
    return intervals
