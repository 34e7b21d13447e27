"""A summary of the occasion table by slots of the carrier, with which schedulers plan ahead."""

import numpy as np

from sb3_nr._jit.records import Record, RecordMatrix
from sb3_nr.mac.occasion_table import OccasionTable
from sb3_nr.nr.tdd import DIRECTIONS, get_slot_symbol_counts
from sb3_nr.scenario import Scenario


class TddSlot(Record):
    """One slot of the TDD period in one direction. Durations count from the start of this slot."""

    symbol_count: int
    re_per_prb: int  # the resource elements that carry data in one PRB of its longest grant, or 0 if it has no grant
    capacity_prbs: float  # what its grants can take at most, in the unit of `TimeAllocation.prb_weight`
    harq_rtt_slots: int  # until the first slot that can carry a retransmission of the next grant
    min_delivery_ms: float  # until the earliest delivery of a grant that has not started before


def build_tdd_slots(scenario: Scenario, occasion_table: OccasionTable, carrier_prbs: float) -> RecordMatrix[TddSlot]:
    """Build the table by [slot of the period, direction]. With FDD, the period is one slot.

    :param scenario: The scenario.
    :param occasion_table: Its occasion table.
    :param carrier_prbs: The width of its widest bandwidth part, in PRBs of the carrier's numerology.
    """
    symbol_counts = get_slot_symbol_counts(scenario.tdd, scenario.special_slot)
    period_slots = len(symbol_counts)
    slot_ticks = round(scenario.slot_ms * occasion_table.ticks_per_ms)
    tdd_slots = TddSlot.zeros((period_slots, len(DIRECTIONS)), symbol_count=symbol_counts)
    for direction in np.unique(occasion_table.entries["direction"]):
        entries = occasion_table.entries[occasion_table.entries["direction"] == direction]
        shortest_times = occasion_table.times[entries["first_time_index"]]
        longest_times = occasion_table.times[entries["end_time_index"] - 1]
        start_ticks = entries["dci_tick"] + entries["lead_ticks"]
        slots = tdd_slots[:, direction]
        np.maximum.at(slots["re_per_prb"], start_ticks // slot_ticks % period_slots, longest_times["re_per_prb"])
        # A slot of a lower numerology covers several of these.
        end_slots = (start_ticks + longest_times["duration_ticks"] - 1) // slot_ticks + 1
        for first_slot, end_slot in zip(start_ticks // slot_ticks, end_slots, strict=True):
            slots["capacity_prbs"][np.arange(first_slot, end_slot) % period_slots] = carrier_prbs

        wait_ticks = (start_ticks - slot_ticks * np.arange(period_slots)[:, None]) % (period_slots * slot_ticks)
        next_entry_indices = wait_ticks.argmin(axis=1)
        min_wait_ticks = wait_ticks.min(axis=1)
        retx_ticks = min_wait_ticks + shortest_times["harq_rtt_ticks"][next_entry_indices]
        slots["harq_rtt_slots"] = np.maximum(retx_ticks // slot_ticks, 1)
        slots["min_delivery_ms"] = (wait_ticks + shortest_times["delivery_ticks"]).min(
            axis=1
        ) / occasion_table.ticks_per_ms
    return tdd_slots
