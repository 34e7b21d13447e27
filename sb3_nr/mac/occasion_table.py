"""A cell's occasion table: when grants are made, which symbols they may take, and when their HARQ feedback arrives.

Time is counted in ticks. A tick is one symbol of the highest numerology in use, and a slot has 14 symbols of equal
duration. The occasion table covers one period, after which it repeats.
"""

import bisect
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import Flag, Record, RecordArray
from sb3_nr.nr.carrier import SUBCARRIERS_PER_PRB, SYMBOLS_PER_SLOT
from sb3_nr.nr.processing import get_n1_symbols, get_n2_symbols
from sb3_nr.nr.tdd import DL, UL, compute_data_re_per_prb, get_slot_symbol_counts
from sb3_nr.scenario import Scenario
from sb3_nr.scenario.grant_settings import GrantSettings

_MIN_GRANT_SYMBOLS = 2  # of a PDSCH of mapping type B (TS 38.214 Table 5.1.2.1-1)
# A mini-slot has a front-loaded DMRS on every other subcarrier, and a second one if it is long enough.
_DMRS_RE_PER_PRB = 6
_MIN_SYMBOLS_FOR_SECOND_DMRS = 5
# A retransmission or a configured grant is not planned for symbols with less than this fraction of its usual size.
_MIN_USEFUL_RE_FRACTION = 0.5
_ROUNDING = 1e-9


class TimeAllocation(Record):
    """The symbols that a grant can take, and the timing that follows. Durations count from its first symbol."""

    numerology: int
    direction: int
    start_tick: int  # within the period
    start_symbol: int  # within its slot
    symbol_count: int
    nominal_symbols: int  # the entry of `grant_symbols` from which it follows
    re_per_prb: int  # the resource elements that carry data in one PRB
    tdra_index: int  # the index of `re_per_prb` in `LinkTables.tbs_bits`
    # What one of its PRBs counts, in the carrier's PRBs over all of a slot's symbols in its direction
    prb_weight: float
    preparation_ticks: float  # the time before it in which the sender prepares a packet
    duration_ticks: int
    delivery_ticks: float  # until the receiver has processed the block
    feedback_ticks: int  # until the gNB can act on its CRC result
    harq_rtt_ticks: int  # until the start of its earliest retransmission
    retx_delivery_ticks: float  # until the receiver has processed that retransmission
    retx_index: int  # of that retransmission, into the array of time allocations
    next_slot_index: int  # of the shortest grant at the first occasion in a later slot
    next_slot_ticks: int  # until its start
    is_recurring: Flag  # a configured grant of this `nominal_symbols` has its occasions here
    # The next blind repetition, if the scenario has repetitions
    repetition_index: int  # into the array of time allocations
    repetition_ticks: int  # until its start


class OccasionEntry(Record):
    """One scheduling occasion of the period: the grants of one numerology and direction that start at one symbol."""

    dci_tick: int  # the start of its monitoring occasion within the period
    lead_ticks: int  # from then to the first symbol of its grants
    numerology: int
    direction: int
    first_time_index: int  # its time allocations, from the shortest to the longest
    end_time_index: int
    is_inside_slot: Flag  # its monitoring occasion is not the first of a slot
    has_counterpart: Flag  # the other direction follows in the same monitoring occasion


class Recurrence(NamedTuple):
    """The worst case of the regular opportunities for grants of one length, in one numerology and direction."""

    nominal_symbols: int
    min_tdra_index: int  # that of the fewest resource elements
    max_gap_ms: float  # between the starts of two opportunities
    delivery_ms: float  # from the start of one
    harq_rtt_ms: float

    def count_transmissions(self, budget_ms: float) -> float:
        """Return how many transmissions of a packet that has just missed an opportunity are delivered in time.

        :param budget_ms: The time that the packet has. It may be infinite.
        """
        return max(np.floor((budget_ms - self.max_gap_ms - self.delivery_ms) / self.harq_rtt_ms + _ROUNDING) + 1, 0)


class OccasionTable(NamedTuple):
    """The scheduling occasions of one period. The arrays are shared between runs, so callers must not write to them."""

    entries: RecordArray[OccasionEntry]  # in the order in which they are scheduled
    times: RecordArray[TimeAllocation]
    re_per_prb_by_tdra: tuple[int, ...]
    period_ticks: int
    ticks_per_ms: int
    recurrences: dict[tuple[int, int], list[Recurrence]]  # by numerology and direction, from the shortest length on


class _TimingKeys(NamedTuple):
    """All that an occasion table depends on."""

    carrier_numerology: int
    bwps: tuple[tuple[int, int], ...]  # the pairs of numerology and direction that have flows
    tdd: str | None
    special_slot: tuple[int, ...]
    pdcch_period_symbols: int
    harq_delay_slots: int
    k2_slots: int
    has_repetitions: bool
    settings: GrantSettings


class _Span(NamedTuple):
    """Consecutive symbols within one slot. `start` counts symbols from the start of the period."""

    start: int
    symbol_count: int
    nominal_symbols: int
    re_per_prb: int


def get_preparation_symbols(processing_capability: int | None, numerology: int) -> float:
    """Return the time that a sender needs to prepare a packet: half of N2, as in TR 37.910 5.7.1, or 0.

    :param processing_capability: That of the UEs, if the scenario has one.
    :param numerology: The numerology of the link.
    """
    return get_n2_symbols(processing_capability, numerology) / 2 if processing_capability else 0.0


def build_occasion_table(scenario: Scenario) -> OccasionTable:
    """Build a scenario's occasion table. A pair of numerology and direction that no grant can serve has no entries.

    :param scenario: The scenario.
    """
    bwps = {
        (scenario.get_bwp_numerology(flow.group), UL if flow.sla.direction == "up" else DL) for flow in scenario.flows
    }
    keys = _TimingKeys(
        carrier_numerology=scenario.allowed_numerologies[0],
        bwps=tuple(sorted(bwps)),
        tdd=scenario.tdd,
        special_slot=tuple(scenario.special_slot),
        pdcch_period_symbols=scenario.pdcch_period_symbols,
        harq_delay_slots=scenario.harq_delay_slots,
        k2_slots=scenario.k2_slots,
        has_repetitions=any(sla.repetitions > 1 for group in scenario.ues for sla in group.slices),
        settings=scenario.grant_settings,
    )
    return _build_occasion_table(keys)


@lru_cache(maxsize=256)
def _build_occasion_table(keys: _TimingKeys) -> OccasionTable:
    numerologies = {keys.carrier_numerology, *(numerology for numerology, _ in keys.bwps)}
    max_numerology = max(numerologies)
    slot_ticks = SYMBOLS_PER_SLOT << (max_numerology - keys.carrier_numerology)
    # With FDD, the period has two slots, in which the directions take turns to be first at the PDCCH.
    tdd_ticks = len(keys.tdd) * slot_ticks if keys.tdd else 2 * slot_ticks
    period_ticks = math.lcm(tdd_ticks, SYMBOLS_PER_SLOT << (max_numerology - min(numerologies)))
    symbol_counts = np.resize(get_slot_symbol_counts(keys.tdd, keys.special_slot), (period_ticks // slot_ticks, 2))
    tick_symbols = np.arange(slot_ticks) * SYMBOLS_PER_SLOT // slot_ticks
    tick_masks = np.stack(  # [direction, slot, tick]
        [tick_symbols < symbol_counts[:, [DL]], tick_symbols >= SYMBOLS_PER_SLOT - symbol_counts[:, [UL]]]
    )

    entries: list[dict[str, int]] = []
    times: list[dict[str, float]] = []
    for numerology, direction in keys.bwps:
        _BwpTiming(keys, numerology, direction, max_numerology, tick_masks).append_to(entries, times)
    entries.sort(key=lambda entry: _get_order_key(keys, entry, slot_ticks))
    later_directions: dict[int, set[int]] = {}
    for entry in reversed(entries):
        directions = later_directions.setdefault(entry["dci_tick"], set())
        entry["has_counterpart"] = 1 - entry["direction"] in directions
        directions.add(entry["direction"])

    time_array = TimeAllocation.zeros(len(times), **_collect_columns(times))
    re_counts, time_array["tdra_index"] = np.unique(time_array["re_per_prb"], return_inverse=True)
    occasion_table = OccasionTable(
        entries=OccasionEntry.zeros(len(entries), **_collect_columns(entries)),
        times=time_array,
        re_per_prb_by_tdra=tuple(re_counts.tolist()),
        period_ticks=period_ticks,
        ticks_per_ms=SYMBOLS_PER_SLOT << max_numerology,
        recurrences={},
    )
    for numerology, direction in keys.bwps:
        occasion_table.recurrences[numerology, direction] = _list_recurrences(
            occasion_table, entries, numerology, direction
        )
    return occasion_table


def _list_recurrences(
    occasion_table: OccasionTable, entries: list[dict[str, int]], numerology: int, direction: int
) -> list[Recurrence]:
    start_ticks = np.full(len(occasion_table.times), -1)  # stays negative for the time allocations of no such entry
    for entry in entries:
        if (entry["numerology"], entry["direction"]) == (numerology, direction):
            start_tick = (entry["dci_tick"] + entry["lead_ticks"]) % occasion_table.period_ticks
            start_ticks[entry["first_time_index"] : entry["end_time_index"]] = start_tick
    is_recurring = (start_ticks >= 0) & (occasion_table.times["is_recurring"] != 0)
    recurrences = []
    for nominal_symbols in sorted(set(occasion_table.times["nominal_symbols"][is_recurring].tolist())):
        is_selected = is_recurring & (occasion_table.times["nominal_symbols"] == nominal_symbols)
        times = occasion_table.times[is_selected]
        ticks = np.sort(start_ticks[is_selected])
        recurrences.append(
            Recurrence(
                nominal_symbols=nominal_symbols,
                min_tdra_index=times["tdra_index"].min(),
                max_gap_ms=np.diff(ticks, append=ticks[0] + occasion_table.period_ticks).max()
                / occasion_table.ticks_per_ms,
                delivery_ms=times["delivery_ticks"].max() / occasion_table.ticks_per_ms,
                harq_rtt_ms=times["harq_rtt_ticks"].max() / occasion_table.ticks_per_ms,
            )
        )
    return recurrences


def _get_order_key(keys: _TimingKeys, entry: dict[str, int], slot_ticks: int) -> tuple[int, ...]:
    """With TDD, the uplink is first at the PDCCH, since each of its slots has only one monitoring occasion."""
    slot, tick = divmod(entry["dci_tick"], slot_ticks)
    occasion_index = tick * SYMBOLS_PER_SLOT // slot_ticks // keys.pdcch_period_symbols
    first_direction = UL if keys.tdd or (slot + occasion_index) % 2 else DL
    return entry["dci_tick"], entry["direction"] != first_direction, -entry["numerology"], entry["lead_ticks"]


def _collect_columns[Value](rows: list[dict[str, Value]]) -> dict[str, list[Value]]:
    return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}


class _BwpTiming:
    """The timing of one numerology in one direction. Times are in its symbols from the start of the period."""

    def __init__(
        self, keys: _TimingKeys, numerology: int, direction: int, max_numerology: int, tick_masks: np.ndarray
    ) -> None:
        self._keys = keys
        self._numerology = numerology
        self._direction = direction
        self._symbol_ticks = 1 << (max_numerology - numerology)
        self._masks = tick_masks.reshape(2, -1, self._symbol_ticks).all(axis=2).tolist()  # [direction][symbol]
        self._period = len(self._masks[DL])
        slot_tick_counts = np.maximum(tick_masks[direction].sum(axis=1, keepdims=True), 1)
        self._symbol_weights = (tick_masks[direction] / slot_tick_counts).reshape(self._period, -1).sum(axis=1)
        self._symbol_weights *= 2.0 ** (numerology - keys.carrier_numerology)

        self._monitored_symbols = [
            symbol
            for symbol in range(self._period)
            if symbol % SYMBOLS_PER_SLOT % keys.pdcch_period_symbols == 0
            and self._count_remaining_symbols(DL, symbol) >= keys.settings.coreset_symbols
        ]
        self._occasions: list[list[_Span]] = []
        has_control_channels = self._monitored_symbols and any(self._masks[UL])
        if has_control_channels:
            self._occasions = [spans for start in self._list_starts() if (spans := self._list_spans(start))]
        self._dci_symbols = [self._find_dci_symbol(spans[0].start) for spans in self._occasions]

    def append_to(self, entries: list[dict[str, int]], times: list[dict[str, float]]) -> None:
        """Append the fields of this bandwidth part's occasion table entries and time allocations."""
        first_time_index = len(times)
        spans: list[_Span] = []
        for occasion_spans, dci_symbol in zip(self._occasions, self._dci_symbols, strict=True):
            entries.append(
                {
                    "dci_tick": dci_symbol % self._period * self._symbol_ticks,
                    "lead_ticks": (occasion_spans[0].start - dci_symbol) * self._symbol_ticks,
                    "numerology": self._numerology,
                    "direction": self._direction,
                    "first_time_index": first_time_index + len(spans),
                    "end_time_index": first_time_index + len(spans) + len(occasion_spans),
                    "is_inside_slot": dci_symbol % SYMBOLS_PER_SLOT > 0,
                }
            )
            spans += occasion_spans
        max_re_counts: dict[int, int] = {}
        for span in spans:
            if self._is_regular(span):
                max_re_counts[span.nominal_symbols] = max(max_re_counts.get(span.nominal_symbols, 0), span.re_per_prb)

        span_indices = {span: first_time_index + span_index for span_index, span in enumerate(spans)}
        for span in spans:  # the list grows by the spans that only repetitions use
            fields = self._describe_span(span, span_indices)
            is_large = span.re_per_prb >= _MIN_USEFUL_RE_FRACTION * max_re_counts.get(span.nominal_symbols, 0)
            fields["is_recurring"] = is_large and self._is_regular(span)
            if self._keys.has_repetitions:
                repetition = self._find_repetition(span)
                wrapped_repetition = self._wrap_span(repetition)
                if wrapped_repetition not in span_indices:
                    span_indices[wrapped_repetition] = first_time_index + len(spans)
                    spans.append(wrapped_repetition)
                fields["repetition_index"] = span_indices[wrapped_repetition]
                fields["repetition_ticks"] = (repetition.start - span.start) * self._symbol_ticks
            times.append(fields)

    def _count_remaining_symbols(self, direction: int, symbol: int) -> int:
        """Count the consecutive symbols of a direction from `symbol` on, within its slot."""
        max_count = SYMBOLS_PER_SLOT - symbol % SYMBOLS_PER_SLOT
        count = 0
        while count < max_count and self._masks[direction][(symbol + count) % self._period]:
            count += 1
        return count

    def _is_first_symbol(self, symbol: int) -> bool:
        """Return whether a symbol is the first of its slot in this direction."""
        mask = self._masks[self._direction]
        symbol %= self._period
        return mask[symbol] and (symbol % SYMBOLS_PER_SLOT == 0 or not mask[symbol - 1])

    def _is_regular(self, span: _Span) -> bool:
        """Return whether a span is a mini-slot of a listed length or a whole slot, and not just the rest of one."""
        return span.nominal_symbols < SYMBOLS_PER_SLOT or self._is_first_symbol(span.start)

    def _list_starts(self) -> list[int]:
        if self._direction == DL:
            return self._monitored_symbols
        return [symbol for symbol in range(self._period) if self._can_start(symbol)]

    def _can_start(self, symbol: int) -> bool:
        is_on_raster = symbol % SYMBOLS_PER_SLOT % self._keys.pdcch_period_symbols == 0
        return is_on_raster or self._is_first_symbol(symbol)

    def _list_spans(self, start: int) -> list[_Span]:
        """List the spans that start at a symbol and hold data, from the shortest to the longest."""
        remaining_count = self._count_remaining_symbols(self._direction, start)
        spans: list[_Span] = []
        for nominal_symbols in self._keys.settings.grant_symbols:
            symbol_count = remaining_count if nominal_symbols == SYMBOLS_PER_SLOT else nominal_symbols
            is_new = not spans or spans[-1].symbol_count < symbol_count
            if is_new and _MIN_GRANT_SYMBOLS <= symbol_count <= remaining_count:
                span = self._create_span(start, symbol_count, nominal_symbols)
                if span.re_per_prb > 0:
                    spans.append(span)
        return spans

    def _create_span(self, start: int, symbol_count: int, nominal_symbols: int) -> _Span:
        settings = self._keys.settings
        if nominal_symbols == SYMBOLS_PER_SLOT and self._is_first_symbol(start):
            re_per_prb = compute_data_re_per_prb(settings.re_per_prb[self._direction], symbol_count)
            return _Span(start, symbol_count, nominal_symbols, re_per_prb)
        coreset_symbols = 0
        if self._direction == DL:
            coreset_symbols = max(settings.coreset_symbols - start % SYMBOLS_PER_SLOT, 0)
        dmrs_count = 2 if symbol_count >= _MIN_SYMBOLS_FOR_SECOND_DMRS else 1
        re_per_prb = SUBCARRIERS_PER_PRB * (symbol_count - coreset_symbols) - _DMRS_RE_PER_PRB * dmrs_count
        return _Span(start, symbol_count, nominal_symbols, re_per_prb)

    def _find_dci_symbol(self, start: int) -> int:
        """Find the last monitoring occasion that can grant a transmission. It may lie before the period."""
        if self._direction == DL:
            return start
        settings = self._keys.settings
        if settings.processing_capability:
            n2_symbols = get_n2_symbols(settings.processing_capability, self._numerology)
            last_symbol = start - math.ceil(n2_symbols) - settings.coreset_symbols
        else:
            last_symbol = (start // SYMBOLS_PER_SLOT - self._keys.k2_slots) * SYMBOLS_PER_SLOT
        period_index, symbol = divmod(last_symbol - self._monitored_symbols[0], self._period)
        index = bisect.bisect_right(self._monitored_symbols, symbol + self._monitored_symbols[0]) - 1
        return period_index * self._period + self._monitored_symbols[index]

    def _wrap_span(self, span: _Span) -> _Span:
        return span._replace(start=span.start % self._period)

    def _find_next_slot_span(self, span: _Span) -> _Span:
        """Find the shortest span of the first occasion in a later slot."""
        slot_end = (span.start // SYMBOLS_PER_SLOT + 1) * SYMBOLS_PER_SLOT
        occasion_index = bisect.bisect_left(self._occasions, slot_end, key=lambda spans: spans[0].start)
        period_index, occasion_index = divmod(occasion_index, len(self._occasions))
        next_span = self._occasions[occasion_index][0]
        return next_span._replace(start=next_span.start + period_index * self._period)

    def _describe_span(self, span: _Span, span_indices: dict[_Span, int]) -> dict[str, float]:
        feedback_symbol = self._find_feedback_symbol(span)
        retx_span = self._find_retx_span(span, feedback_symbol)
        next_slot_span = self._find_next_slot_span(span)
        preparation_symbols = get_preparation_symbols(self._keys.settings.processing_capability, self._numerology)
        return {
            "numerology": self._numerology,
            "direction": self._direction,
            "start_tick": span.start * self._symbol_ticks,
            "start_symbol": span.start % SYMBOLS_PER_SLOT,
            "symbol_count": span.symbol_count,
            "nominal_symbols": span.nominal_symbols,
            "re_per_prb": span.re_per_prb,
            "prb_weight": round(math.fsum(self._symbol_weights[span.start : span.start + span.symbol_count]), 12),
            "preparation_ticks": preparation_symbols * self._symbol_ticks,
            "duration_ticks": span.symbol_count * self._symbol_ticks,
            "delivery_ticks": (self._get_delivery_symbol(span) - span.start) * self._symbol_ticks,
            "feedback_ticks": (feedback_symbol - span.start) * self._symbol_ticks,
            "harq_rtt_ticks": (retx_span.start - span.start) * self._symbol_ticks,
            "retx_delivery_ticks": (self._get_delivery_symbol(retx_span) - span.start) * self._symbol_ticks,
            "retx_index": span_indices[self._wrap_span(retx_span)],
            "next_slot_index": span_indices[self._wrap_span(next_slot_span)],
            "next_slot_ticks": (next_slot_span.start - span.start) * self._symbol_ticks,
        }

    def _get_delivery_symbol(self, span: _Span) -> float:
        """The receiver decodes in half of N1 (TR 37.910 5.7.1). Without a capability, it delivers as the slot ends."""
        capability = self._keys.settings.processing_capability
        if capability is None:
            return (span.start // SYMBOLS_PER_SLOT + 1) * SYMBOLS_PER_SLOT
        return span.start + span.symbol_count + get_n1_symbols(capability, self._numerology, span.symbol_count) / 2

    def _find_feedback_symbol(self, span: _Span) -> int:
        """Find the first symbol at which the gNB can grant a retransmission."""
        keys = self._keys
        capability = keys.settings.processing_capability
        if capability:
            n1_symbols = get_n1_symbols(capability, self._numerology, span.symbol_count)
            decoded_symbol = span.start + span.symbol_count + math.ceil(n1_symbols)
            if self._direction == UL:
                return decoded_symbol
            # The PUCCH takes one symbol. The gNB decodes it, and prepares the retransmission, in half of N2 each.
            return self._find_ul_symbol(decoded_symbol) + 1 + math.ceil(get_n2_symbols(capability, self._numerology))

        slot = span.start // SYMBOLS_PER_SLOT
        if self._direction == UL:
            return (slot + max(keys.harq_delay_slots - keys.k2_slots, 1)) * SYMBOLS_PER_SLOT
        feedback_slot = slot + keys.harq_delay_slots
        if keys.tdd:  # an acknowledgement waits for a later slot with uplink symbols, and is known at its end
            pucch_slot = self._find_ul_symbol((slot + 1) * SYMBOLS_PER_SLOT) // SYMBOLS_PER_SLOT
            feedback_slot = max(feedback_slot, pucch_slot + 1)
        return feedback_slot * SYMBOLS_PER_SLOT

    def _find_ul_symbol(self, symbol: int) -> int:
        while not self._masks[UL][symbol % self._period]:
            symbol += 1
        return symbol

    def _find_retx_span(self, span: _Span, feedback_symbol: int) -> _Span:
        """Find the first span that is granted from `feedback_symbol` on, and has about the size of `span`."""
        period_index, symbol = divmod(feedback_symbol - self._dci_symbols[0], self._period)
        occasion_index = bisect.bisect_left(self._dci_symbols, symbol + self._dci_symbols[0])
        occasion_index += period_index * len(self._occasions)
        max_re_per_prb = max(spans[-1].re_per_prb for spans in self._occasions)
        while True:
            period_index, index_in_period = divmod(occasion_index, len(self._occasions))
            spans = self._occasions[index_in_period]
            retx_span = next((other for other in spans if other.re_per_prb >= span.re_per_prb), spans[-1])
            if retx_span.re_per_prb >= min(_MIN_USEFUL_RE_FRACTION * span.re_per_prb, max_re_per_prb):
                return retx_span._replace(start=retx_span.start + period_index * self._period)
            occasion_index += 1

    def _find_repetition(self, span: _Span) -> _Span:
        """Find the next symbols of the same length. A repetition of a whole slot stays at the start of its slot."""
        is_slot_aligned = span.nominal_symbols == SYMBOLS_PER_SLOT and self._is_regular(span)
        start = span.start + span.symbol_count
        while True:
            can_start = self._is_first_symbol(start) if is_slot_aligned else self._can_start(start)
            if can_start and self._count_remaining_symbols(self._direction, start) >= span.symbol_count:
                repetition = self._create_span(start, span.symbol_count, span.nominal_symbols)
                if repetition.re_per_prb > 0:
                    return repetition
            start += 1
