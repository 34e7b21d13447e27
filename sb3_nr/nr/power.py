"""The power model of a base station in TR 38.864 5.1, for category 1 and reference configuration set 1.

Powers are relative to that of deep sleep. With all antenna chains in use and an amplifier efficiency of 1, a symbol
takes IDLE_POWER + DL_ACTIVE_POWER + DL_LOAD_POWER * f * p if the cell transmits on a fraction f of the bandwidth at a
fraction p of the nominal power density. It takes UL_ACTIVE_POWER more if the cell receives.
"""

# The states of a cell. One that is awake is in micro sleep in each symbol without a transmission.
AWAKE = 0
MICRO_SLEEP = 1  # a requested sleep that is shorter than the transition of light sleep
LIGHT_SLEEP = 2
DEEP_SLEEP = 3

IDLE_POWER = 55.0  # P3
FULL_DL_POWER = 280.0  # P4
FULL_UL_POWER = 110.0  # P5
_DL_ACTIVE_FRACTION = 0.4  # of P4 - P3: the part that depends on neither f nor p
DL_ACTIVE_POWER = _DL_ACTIVE_FRACTION * (FULL_DL_POWER - IDLE_POWER)
DL_LOAD_POWER = FULL_DL_POWER - IDLE_POWER - DL_ACTIVE_POWER
UL_ACTIVE_POWER = FULL_UL_POWER - IDLE_POWER

# By state. A transition covers both falling asleep and waking up, and costs its energy on top of the sleep power.
SLEEP_POWERS = (IDLE_POWER, IDLE_POWER, 25.0, 1.0)
TRANSITION_MS = (0.0, 0.0, 6.0, 50.0)
TRANSITION_ENERGIES = (0.0, 0.0, 90.0, 1000.0)  # in relative power x ms


def select_deepest_sleep(duration_ms: float) -> int:
    """Return the deepest sleep state whose transition fits into an interval. It also takes the least energy.

    :param duration_ms: The time for which the cell is not needed.
    """
    return max(state for state in (MICRO_SLEEP, LIGHT_SLEEP, DEEP_SLEEP) if TRANSITION_MS[state] <= duration_ms)
