"""Counts each cell's energy by the model of `sb3_nr.nr.power`.

A cell transmits in the symbols of its PDSCHs, which include their CORESET, and receives in those of its PUSCHs. Other
channels and signals take no energy.
"""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr.cell.state import SimState
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.grant import Grant
from sb3_nr.mac.power_pattern import get_tx_power
from sb3_nr.nr.power import DL_ACTIVE_POWER, DL_LOAD_POWER, UL_ACTIVE_POWER
from sb3_nr.nr.tdd import DL


@inline_kernel
def count_active_energy(sim: SimState, gnb: GnbState, grant: Grant, end_tick: int) -> None:
    """Count the symbols that a starting transmission adds to those in which its cell is active in its direction.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grant: The transmission's grant.
    :param end_tick: The tick after its last symbol.
    """
    link = gnb.links[grant.link_index]
    energy = sim.energies[link.cell_index]
    power = DL_ACTIVE_POWER if link.direction == DL else UL_ACTIVE_POWER
    added_ticks = end_tick - max(grant.start_tick, energy.end_ticks[link.direction])
    if added_ticks > 0:
        energy.extra_energy += power * added_ticks / gnb.config[0].ticks_per_ms
        energy.end_ticks[link.direction] = end_tick


@inline_kernel
def count_load_energy(sim: SimState, gnb: GnbState, grant: Grant, rbg_prbs: np.ndarray, sent_fraction: float) -> None:
    """Count the energy of an ended transmission that is proportional to its bandwidth and its power density.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grant: The transmission's grant.
    :param rbg_prbs: Its PRBs in each RBG.
    :param sent_fraction: The fraction of its resource elements that no other grant has pre-empted.
    """
    link = gnb.links[grant.link_index]
    if link.direction != DL:
        return
    weighted_prbs = float(grant.prb_count)
    if gnb.config[0].has_power_pattern:
        weighted_prbs = 0.0
        for rbg_index in range(len(rbg_prbs)):
            weighted_prbs += rbg_prbs[rbg_index] * get_tx_power(gnb, link, rbg_index)
    load = sent_fraction * weighted_prbs * (1 << grant.numerology) / sim.config[0].carrier_units
    duration_ms = gnb.times[grant.time_index].duration_ticks / gnb.config[0].ticks_per_ms
    sim.energies[link.cell_index].extra_energy += DL_LOAD_POWER * load * duration_ms
