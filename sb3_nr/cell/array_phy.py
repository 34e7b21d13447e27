"""The physical layer with a gNB array: the beams that interfere, and the SINR of a precoded transmission.

`phy` and `csi` pass `SimState.array` to these kernels as an argument, and test it for None. numba resolves such a test
of an argument at compile time, so a scenario without an array neither compiles nor runs them.
"""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import RecordMatrix
from sb3_nr.cell.state import ArrayState, SimState
from sb3_nr.link.error_model import compute_effective_sinr
from sb3_nr.link.mimo.receiver import compute_layer_sinrs, measure_interference
from sb3_nr.link.mimo.state import Transmission
from sb3_nr.mac.gnb_state import GnbState, LinkState
from sb3_nr.mac.grant import Grant
from sb3_nr.mac.link_adaptation import get_cqi_mcs
from sb3_nr.mac.power_pattern import get_csi_power, get_tx_power

_MS_PER_S = 1000


@kernel
def add_beam(array: ArrayState, gnb: GnbState, grant: Grant, rbg_prbs: np.ndarray, power_fraction: float) -> None:
    """Add a grant to the transmissions of the current slot or, with short grants, of its symbols too.

    :param array: The state of the arrays.
    :param gnb: The gNB's state.
    :param grant: The grant.
    :param rbg_prbs: Its PRBs in each RBG.
    :param power_fraction: Its power on each of those PRBs.
    """
    link = gnb.links[grant.link_index]
    time = gnb.times[grant.time_index]
    for rbg_index in range(len(rbg_prbs)):
        if rbg_prbs[rbg_index]:
            power = rbg_prbs[rbg_index] / gnb.rbg_sizes[rbg_index] * power_fraction
            power *= get_tx_power(gnb, link, rbg_index)
            transmission = array.transmissions[link.direction, link.cell_index, rbg_index]
            _add_power(transmission, link.ue_index, grant.layers, grant.beam_index, power * time.prb_weight)
            if len(array.symbol_transmissions):
                for symbol in range(time.start_symbol, time.start_symbol + time.symbol_count):
                    transmission = array.symbol_transmissions[symbol, link.direction, link.cell_index, rbg_index]
                    _add_power(transmission, link.ue_index, grant.layers, grant.beam_index, power)


@inline_kernel
def _add_power(transmission: Transmission, ue_index: int, layers: int, beam_index: int, power: float) -> None:
    """Add power to an RBG. All of it counts as sent with one precoder: the latest that is at least half of the sum."""
    if power >= transmission.power:
        transmission.ue_index = ue_index
        transmission.layers = layers
        transmission.beam_index = beam_index
    transmission.power += power


@kernel
def update_beam_history(array: ArrayState, slot: int, direction: int, weight: float) -> None:
    """Append a slot's transmissions to `history`, and clear them.

    :param array: The state of the arrays.
    :param slot: The slot that ends.
    :param direction: DL or UL.
    :param weight: The weight of the slot in the moving average of the power.
    """
    old_entries = array.history[(slot - 1) % len(array.history), direction]
    new_entries = array.history[slot % len(array.history), direction]
    for cell_index, cell_transmissions in enumerate(array.transmissions[direction]):
        for rbg_index, transmission in enumerate(cell_transmissions):
            old_entry = old_entries[cell_index, rbg_index]
            new_entries[cell_index, rbg_index] = transmission if transmission.power else old_entry
            new_entries[cell_index, rbg_index].power = old_entry.power + weight * (transmission.power - old_entry.power)
            transmission.power = 0.0
            for symbol in range(len(array.symbol_transmissions)):
                array.symbol_transmissions[symbol, direction, cell_index, rbg_index].power = 0.0


@kernel
def compute_precoded_sinrs(array: ArrayState, sim: SimState, gnb: GnbState, grant: Grant, rbg_prbs: np.ndarray) -> None:
    """Write the SINRs of a transmission that has just ended to `sim.sinr_per_rbg`.

    :param array: The state of the arrays.
    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grant: The transmission's grant.
    :param rbg_prbs: Its PRBs in each RBG.
    """
    link = gnb.links[grant.link_index]
    transmissions = array.transmissions[link.direction]
    if len(array.symbol_transmissions):
        time = gnb.times[grant.time_index]
        transmissions = array.grant_transmissions
        for cell_index, cell_transmissions in enumerate(transmissions):
            for rbg_index, mean in enumerate(cell_transmissions):
                mean.power = 0.0
                if rbg_prbs[rbg_index]:
                    for symbol in range(time.start_symbol, time.start_symbol + time.symbol_count):
                        other = array.symbol_transmissions[symbol, link.direction, cell_index, rbg_index]
                        _add_power(
                            mean, other.ue_index, other.layers, other.beam_index, other.power / time.symbol_count
                        )
    time_ms = grant.start_tick / gnb.config[0].ticks_per_ms
    precoder = (grant.layers, grant.beam_index)
    _compute_sinrs(array, sim, gnb, grant.link_index, time_ms, transmissions, rbg_prbs, precoder, grant.power_fraction)
    combine_layers(array, sim, link.mcs_table, grant.mcs, grant.layers, rbg_prbs)


@kernel
def predict_precoded_sinrs(
    array: ArrayState, sim: SimState, gnb: GnbState, link_index: int, time_ms: float, rbg_mask: np.ndarray
) -> None:
    """Write a link's SINRs with its reported precoder, under the latest entry of `history`, to `sim.sinr_per_rbg`.

    :param array: The state of the arrays.
    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param time_ms: The time at which the channel is evaluated.
    :param rbg_mask: Not 0 for the RBGs to evaluate.
    """
    link = gnb.links[link_index]
    transmissions = array.history[(sim.clock[0].step - 1) % len(array.history), link.direction]
    _compute_sinrs(array, sim, gnb, link_index, time_ms, transmissions, rbg_mask, (link.layers, link.beam_index), 1.0)
    mcs = get_cqi_mcs(gnb.tables, link.profile_index, link.wideband_cqi)
    combine_layers(array, sim, link.mcs_table, mcs, link.layers, rbg_mask)


@inline_kernel
def _compute_sinrs(
    array: ArrayState,
    sim: SimState,
    gnb: GnbState,
    link_index: int,
    time_ms: float,
    transmissions: RecordMatrix[Transmission],
    rbg_prbs: np.ndarray,
    precoder: tuple[int, int],
    power_fraction: float,
) -> None:
    """Write a link's SINRs to `array.channels.sinrs`. The precoder is a pair of rank and beam index."""
    link = gnb.links[link_index]
    layers, beam_index = precoder
    time_s = get_channel_time_s(sim, link_index, time_ms)
    rbg_mask = array.rbg_mask
    for rbg_index in range(len(rbg_mask)):
        rbg_mask[rbg_index] = rbg_prbs[rbg_index] > 0
    count = measure_interference(array.channels, link.ue_index, link.direction, time_s, rbg_mask, transmissions)
    compute_layer_sinrs(
        array.channels, link.ue_index, link.direction, time_s, rbg_mask, layers, beam_index, power_fraction, count
    )
    apply_power_pattern(array, gnb, link, layers)


@inline_kernel
def apply_power_pattern(array: ArrayState, gnb: GnbState, link: LinkState, layers: int) -> None:
    """Scale the SINRs of one rank by the cell's power on each RBG. The interference between layers is not scaled.

    :param array: The state of the arrays, with the layers' SINRs in `channels.sinrs`.
    :param gnb: The gNB's state.
    :param link: The link's state.
    :param layers: The rank.
    """
    if gnb.config[0].has_power_pattern:
        for sinrs in array.channels.sinrs[layers - 1, :layers]:
            for rbg_index in range(len(sinrs)):
                sinrs[rbg_index] *= get_csi_power(gnb, link, rbg_index)


@inline_kernel
def get_channel_time_s(sim: SimState, link_index: int, time_ms: float) -> float:
    """Convert the engine's time to a channel's, which starts at the end of the warm-up.

    :param sim: The simulator's state.
    :param link_index: The link.
    :param time_ms: The time since the start of the run.
    """
    return (time_ms - sim.channels.links[link_index].warmup_ms) / _MS_PER_S


@inline_kernel
def combine_layers(
    array: ArrayState, sim: SimState, mcs_table: int, mcs: int, layers: int, rbg_mask: np.ndarray
) -> None:
    """Write the effective SINR over the layers of each RBG to `sim.sinr_per_rbg`. They share one transport block.

    :param array: The state of the arrays, with the layers' SINRs in `channels.sinrs`.
    :param sim: The simulator's state.
    :param mcs_table: The number of the MCS table.
    :param mcs: The MCS, on which the effective SINR mapping depends.
    :param layers: The rank.
    :param rbg_mask: Not 0 for the RBGs to evaluate.
    """
    for rbg_index in range(len(rbg_mask)):
        if rbg_mask[rbg_index]:
            sinrs = array.channels.sinrs[layers - 1, :layers, rbg_index]
            weights = array.layer_prbs[:layers, rbg_index]
            sim.sinr_per_rbg[rbg_index] = compute_effective_sinr(sim.error_model, mcs_table, mcs, sinrs, weights)
