"""The exponential moving average of the bits granted to a flow or a UE, for proportional fair (PF) metrics."""

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Record

PF_WINDOW_SLOTS = 100.0  # the usual window of PF, and srsRAN's

_MIN_BITS_PER_SLOT = 1e-6  # gives the highest PF metric to a flow that has had no grant


class AverageRate(Record):
    """The average rate of one flow or link."""

    granted_bits: int  # the running total at the last update
    slot: int  # of the last update
    bits_per_slot: float


@inline_kernel
def update_average_rate(average: AverageRate, granted_bits: int, slot: int, window_slots: float) -> float:
    """Advance an average to a slot, and return it in bits per slot. The result is always positive.

    Call it at every occasion at which the flow has data. It assumes that all new bits were granted in the slot of the
    last update, so the slots without data need no call.

    :param average: The average, which is updated in place.
    :param granted_bits: The bits granted since the start of the run.
    :param slot: The slot that is being filled.
    :param window_slots: The time constant of the average.
    """
    if slot > average.slot:
        decay = 1 - 1 / window_slots
        average.bits_per_slot = decay * average.bits_per_slot + (granted_bits - average.granted_bits) / window_slots
        idle_slots = slot - average.slot - 1
        if idle_slots > 0:
            average.bits_per_slot *= decay**idle_slots
        average.granted_bits = granted_bits
        average.slot = slot
    return max(average.bits_per_slot, _MIN_BITS_PER_SLOT)
