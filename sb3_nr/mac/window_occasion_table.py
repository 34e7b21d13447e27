"""The occasion table of a scenario with `window_ms`. Its period is one window, and each grant is a whole slot.

Slots count from the start of their window. A window's ticks are rounded down to a whole number, so HARQ feedback is
never early. The occasion table has no entries, since the planner selects the slots.
"""

import math

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr.mac.gnb_state import HARQ_PROCESS_COUNT
from sb3_nr.mac.occasion_table import OccasionEntry, OccasionTable, Recurrence, TimeAllocation
from sb3_nr.nr import NUMEROLOGIES, get_slot_duration_ms
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.nr.tdd import DL
from sb3_nr.scenario import Scenario
from sb3_nr.scenario.grant_settings import get_window_re_per_prb

_TICKS_PER_MS = SYMBOLS_PER_SLOT << NUMEROLOGIES[-1]


def build_window_occasion_table(scenario: Scenario) -> OccasionTable:
    """Build the occasion table of a scenario with `window_ms`. `get_window_time_index` indexes its time allocations.

    :param scenario: The scenario.
    """
    re_per_prb_by_tdra = (get_window_re_per_prb(scenario, False), get_window_re_per_prb(scenario, True))
    # A link has no more blocks of one numerology in flight than its feedback takes slots. So with this limit, a link
    # without a channel always has an empty HARQ process, as in the slicing paper.
    max_delay_slots = HARQ_PROCESS_COUNT // len(scenario.allowed_numerologies)
    times = TimeAllocation.zeros(
        2 * len(NUMEROLOGIES), symbol_count=SYMBOLS_PER_SLOT, nominal_symbols=SYMBOLS_PER_SLOT, prb_weight=1.0
    )
    for time_index, time in enumerate(times):
        numerology, has_channel = divmod(time_index, 2)
        delay_slots = scenario.harq_delay_slots if has_channel else min(scenario.harq_delay_slots, max_delay_slots)
        time["tdra_index"] = has_channel
        time["re_per_prb"] = re_per_prb_by_tdra[has_channel]
        time["duration_ticks"] = _TICKS_PER_MS >> numerology
        time["delivery_ticks"] = time["duration_ticks"]
        time["feedback_ticks"] = delay_slots * time["duration_ticks"]

    recurrences = {}
    for numerology in scenario.allowed_numerologies:
        slot_ms = get_slot_duration_ms(numerology)
        harq_rtt_ms = math.ceil(scenario.harq_delay_slots * slot_ms / scenario.step_ms) * scenario.step_ms
        recurrences[numerology, DL] = [Recurrence(SYMBOLS_PER_SLOT, 1, scenario.step_ms, slot_ms, harq_rtt_ms)]
    return OccasionTable(
        entries=OccasionEntry.zeros(0),
        times=times,
        re_per_prb_by_tdra=re_per_prb_by_tdra,
        period_ticks=math.floor(scenario.step_ms * _TICKS_PER_MS),
        ticks_per_ms=_TICKS_PER_MS,
        recurrences=recurrences,
    )


@inline_kernel
def get_window_time_index(numerology: int, has_channel: bool) -> int:
    """Return the index of a slot's time allocation.

    :param numerology: The slot's numerology.
    :param has_channel: Whether the UE has a `channel`.
    """
    return 2 * numerology + has_channel
