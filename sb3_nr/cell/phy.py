"""The physical layer: inter-cell interference, the SINR of a transport block, and its CRC result."""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell import array_phy
from sb3_nr.cell.state import ArrayState, SimState, convert_tick_to_ms
from sb3_nr.link.channel import compute_channel_snrs
from sb3_nr.link.error_model import compute_bler, compute_effective_sinr
from sb3_nr.link.rng import hash_uniform
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.grant import HOPPING, Grant
from sb3_nr.mac.power_pattern import get_csi_power, get_tx_power
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.nr.tdd import DL

# The window of the exponential moving average of the interference. A UE may average its measurements
# (TS 38.214 5.2.2.1).
INTERFERENCE_WINDOW_SLOTS = 16


@inline_kernel
def compute_power_fraction(gnb: GnbState, link_index: int, prb_count: int) -> float:
    """Return a grant's transmit power per PRB as a fraction of the full level. Only a power-limited UE is below 1.

    :param gnb: The gNB's state.
    :param link_index: The link.
    :param prb_count: The PRBs of the grant.
    """
    return min(gnb.links[link_index].full_power_prbs / prb_count, 1.0)


@kernel
def add_interference(sim: SimState, gnb: GnbState, grant: Grant, rbg_prbs: np.ndarray) -> None:
    """Add one transmission to the interference of the current slot and, with short grants, to that of its symbols.

    It interferes in proportion to the fraction of each RBG that it uses. Its hops each count for half.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grant: The transmission's grant.
    :param rbg_prbs: Its PRBs in each RBG.
    """
    time = gnb.times[grant.time_index]
    power_fraction = grant.power_fraction / 2 if grant.allocation == HOPPING else grant.power_fraction
    _add_power(sim, gnb, sim.interference, grant.link_index, rbg_prbs, power_fraction * time.prb_weight)
    if len(sim.symbol_interference):
        for symbol in range(time.start_symbol, time.start_symbol + time.symbol_count):
            _add_power(sim, gnb, sim.symbol_interference[symbol], grant.link_index, rbg_prbs, power_fraction)
    _add_beam(sim.array, gnb, grant, rbg_prbs, power_fraction)


@inline_kernel
def _add_beam(array: ArrayState | None, gnb: GnbState, grant: Grant, rbg_prbs: np.ndarray, power: float) -> None:
    if array is not None:
        array_phy.add_beam(array, gnb, grant, rbg_prbs, power)


@inline_kernel
def _add_power(
    sim: SimState, gnb: GnbState, interference: np.ndarray, link_index: int, rbg_prbs: np.ndarray, power_fraction: float
) -> None:
    link = gnb.links[link_index]
    interference_by_cell = interference[link.direction]
    for rbg_index in range(len(rbg_prbs)):
        if rbg_prbs[rbg_index]:
            relative_power = rbg_prbs[rbg_index] / gnb.rbg_sizes[rbg_index] * power_fraction
            if link.direction == DL:
                interference_by_cell[link.cell_index, rbg_index] += relative_power * get_tx_power(gnb, link, rbg_index)
            else:
                for cell_index in range(len(interference_by_cell)):
                    interference_by_cell[cell_index, rbg_index] += relative_power * sim.coupling[link_index, cell_index]


@inline_kernel
def update_avg_interference(sim: SimState, direction: int, is_data_slot: bool) -> None:
    """Add the current slot's interference to the moving average on which CSI reports are based, and clear it.

    :param sim: The simulator's state.
    :param direction: DL or UL.
    :param is_data_slot: Whether the slot can carry data in this direction. If not, the average stays as it is.
    """
    slot = sim.clock[0].step
    ring_length = len(sim.avg_interference)
    old_average = sim.avg_interference[(slot - 1) % ring_length, direction]
    new_average = sim.avg_interference[slot % ring_length, direction]
    for cell_index, cell_interference in enumerate(sim.interference[direction]):
        for rbg_index, interference in enumerate(cell_interference):
            old_value = old_average[cell_index, rbg_index]
            change = (interference - old_value) / INTERFERENCE_WINDOW_SLOTS if is_data_slot else 0.0
            new_average[cell_index, rbg_index] = old_value + change
            cell_interference[rbg_index] = 0
            for symbol in range(len(sim.symbol_interference)):
                sim.symbol_interference[symbol, direction, cell_index, rbg_index] = 0
    _update_beam_history(sim.array, slot, direction, 1 / INTERFERENCE_WINDOW_SLOTS if is_data_slot else 0.0)


@inline_kernel
def _update_beam_history(array: ArrayState | None, slot: int, direction: int, weight: float) -> None:
    if array is not None:
        array_phy.update_beam_history(array, slot, direction, weight)


@inline_kernel
def recover_last_interference(sim: SimState, interference: np.ndarray) -> None:
    """Compute the previous slot's interference by inverting the last update of its moving average.

    A direction in which that slot carried no data gets the average itself. With a single cell, nothing is written.

    :param sim: The simulator's state.
    :param interference: The output, with the shape of `sim.interference`.
    """
    slot = sim.clock[0].step
    ring_length = len(sim.avg_interference)
    if ring_length == 1:
        return
    old_average = sim.avg_interference[(slot - 2) % ring_length]
    new_average = sim.avg_interference[(slot - 1) % ring_length]
    for indices in np.ndindex(interference.shape):
        change = new_average[indices] - old_average[indices]
        interference[indices] = max(old_average[indices] + INTERFERENCE_WINDOW_SLOTS * change, 0)


@inline_kernel
def compute_rbg_sinrs(
    sim: SimState, gnb: GnbState, link_index: int, time_ms: float, interference: np.ndarray, rbg_mask: np.ndarray
) -> None:
    """Write a link's linear SINRs at full power to `sim.sinr_per_rbg`.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param time_ms: The time at which the channel is evaluated.
    :param interference: An array like `sim.interference`. With a gNB array, the latest average takes its place.
    :param rbg_mask: Not 0 for the RBGs to evaluate. The results for the others are undefined.
    """
    _compute_rbg_sinrs(sim.array, sim, gnb, link_index, time_ms, interference, rbg_mask)


@inline_kernel
def _compute_rbg_sinrs(
    array: ArrayState | None,
    sim: SimState,
    gnb: GnbState,
    link_index: int,
    time_ms: float,
    interference: np.ndarray,
    rbg_mask: np.ndarray,
) -> None:
    if array is not None:
        array_phy.predict_precoded_sinrs(array, sim, gnb, link_index, time_ms, rbg_mask)
        return
    compute_channel_snrs(sim.channels, link_index, time_ms, rbg_mask, sim.sinr_per_rbg)
    link = gnb.links[link_index]
    if gnb.config[0].has_power_pattern:
        for rbg_index in range(len(rbg_mask)):
            sim.sinr_per_rbg[rbg_index] *= get_csi_power(gnb, link, rbg_index)
    interference_by_cell = interference[link.direction]
    cell_count = len(interference_by_cell)
    if cell_count == 1:
        return
    for rbg_index in range(len(rbg_mask)):
        if not rbg_mask[rbg_index]:
            continue
        if link.direction == DL:
            power = np.float32(0)
            for cell_index in range(cell_count):
                power += sim.coupling[link_index, cell_index] * interference_by_cell[cell_index, rbg_index]
        else:
            power = interference_by_cell[link.cell_index, rbg_index]
        sim.sinr_per_rbg[rbg_index] /= 1 + power


@inline_kernel
def compute_tb_sinr(
    interference: np.ndarray,
    sim: SimState,
    gnb: GnbState,
    link_index: int,
    time_ms: float,
    rbg_prbs: np.ndarray,
    power_fraction: float,
    mcs: int,
) -> float:
    """Return the linear effective SINR of one transmission of a transport block.

    :param interference: An array like `sim.interference`.
    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param time_ms: The start of the transmission.
    :param rbg_prbs: Its PRBs in each RBG.
    :param power_fraction: The result of `compute_power_fraction`.
    :param mcs: Its MCS, on which the effective SINR mapping depends.
    """
    compute_rbg_sinrs(sim, gnb, link_index, time_ms, interference, rbg_prbs)
    for rbg_index in range(len(rbg_prbs)):
        sim.sinr_per_rbg[rbg_index] *= power_fraction
    return compute_effective_sinr(sim.error_model, gnb.links[link_index].mcs_table, mcs, sim.sinr_per_rbg, rbg_prbs)


@kernel
def compute_grant_sinr(sim: SimState, gnb: GnbState, grant: Grant, rbg_prbs: np.ndarray) -> float:
    """Return the result of `compute_tb_sinr` for a transmission that has just ended, under its symbols' interference.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grant: The transmission's grant.
    :param rbg_prbs: Its PRBs in each RBG.
    """
    return _compute_grant_sinr(sim.array, sim, gnb, grant, rbg_prbs)


@inline_kernel
def _compute_grant_sinr(
    array: ArrayState | None, sim: SimState, gnb: GnbState, grant: Grant, rbg_prbs: np.ndarray
) -> float:
    if array is not None:
        array_phy.compute_precoded_sinrs(array, sim, gnb, grant, rbg_prbs)
        mcs_table = gnb.links[grant.link_index].mcs_table
        return compute_effective_sinr(sim.error_model, mcs_table, grant.mcs, sim.sinr_per_rbg, rbg_prbs)
    interference = sim.interference
    if len(sim.symbol_interference):
        time = gnb.times[grant.time_index]
        direction = gnb.links[grant.link_index].direction
        interference = sim.symbol_interference[SYMBOLS_PER_SLOT]
        for cell_index in range(gnb.config[0].cell_count):
            for rbg_index in range(len(rbg_prbs)):
                if rbg_prbs[rbg_index]:
                    power_sum = 0.0
                    for symbol in range(time.start_symbol, time.start_symbol + time.symbol_count):
                        power_sum += sim.symbol_interference[symbol, direction, cell_index, rbg_index]
                    interference[direction, cell_index, rbg_index] = power_sum / time.symbol_count
    time_ms = convert_tick_to_ms(sim, gnb, grant.start_tick)
    return compute_tb_sinr(interference, sim, gnb, grant.link_index, time_ms, rbg_prbs, grant.power_fraction, grant.mcs)


@inline_kernel
def is_tb_decoded(
    sim: SimState, gnb: GnbState, link_index: int, start_tick: int, mcs: int, tbs_bits: int, sinr: float
) -> bool:
    """Sample the CRC result of a transmission.

    The random number depends only on the seed, the link and the time, so all schedulers share the same numbers.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param start_tick: The start of the transmission.
    :param mcs: The block's MCS.
    :param tbs_bits: The block's size.
    :param sinr: The linear effective SINR, summed over the block's transmissions so far.
    """
    bler = compute_bler(sim.error_model, gnb.links[link_index].mcs_table, mcs, tbs_bits, sinr)
    return hash_uniform(sim.links[link_index].decode_seed, 0, start_tick - sim.config[0].decode_index_offset) >= bler
