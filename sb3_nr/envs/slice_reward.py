"""The reward of NRSlice-v0 with `windows`. Each action is charged at once with its expected outcome.

The weights are hand-designed, and were tuned on the `tune` split of `generate_fading_cell`. They apply to the scaled
values of `ActionFeatures`.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.records import RecordArray
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.cell.phy import compute_tb_sinr
from sb3_nr.cell.state import SimState
from sb3_nr.cell.window_state import WindowState
from sb3_nr.link.error_model import compute_bler
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.grant import TYPE1, Grant, count_rbg_prbs
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.schedulers.cell.decision_process.link_estimates import estimate_bler
from sb3_nr.slicing.grid.packet_features import NINES_SCALE
from sb3_nr.slicing.grid.packet_mdp import PacketMdp, get_retx_start_ms
from sb3_nr.slicing.grid.slot_tree import get_numerology, get_start_tick
from sb3_nr.slicing.grid.state import GridState
from sb3_nr.slicing.grid.tbs_tables import replace_mcs

# Packets: log(1 + _LATE_WEIGHT x the expected late packets over those that the reliability allows)
_LATE_WEIGHT = 1.5
_MIN_NINES = 2.0  # a lower reliability counts as 99%, as does that of a link without errors
_OVERFLOW_RISK = 3.0  # times `overflow_fraction`, since a packet is late if any part of it is
# PRBs: a factor of e costs 1 from a load of 1 on
_IDLE_PRB_WEIGHT = 0.15
_LIGHT_FLOW_DISCOUNT = 0.35  # a wide margin costs the cell little if the flow takes few PRBs
_LIGHT_FLOW_LOAD = 0.05  # the `own_load` at which that discount has fallen by a factor of e
_CROWDING_WEIGHT = 0.25

# The risk of one transport block
_FADE_SPREAD_FACTOR = 1.35  # on `fading_std_db`. With two antennas, the risk then falls tenfold in about 5 dB
_POSITION_COUNT = 4  # a block's rows are assigned after the plan, so its outcome is averaged over this many positions
_NEGLIGIBLE_PROBABILITY = 1e-3
_MIN_SINR = 1e-6  # linear: keeps the logarithm finite


@state_tuple
class RewardBuffers(NamedTuple):
    """The scratch space of `compute_action_cost`."""

    grants: RecordArray[Grant]  # one element
    rbg_prbs: np.ndarray  # [RBG]


def create_reward_buffers(gnb: GnbState) -> RewardBuffers:
    """Create the scratch space of `compute_action_cost`.

    :param gnb: The gNB's state of the run.
    """
    return RewardBuffers(grants=Grant.zeros(1, allocation=TYPE1), rbg_prbs=np.zeros(len(gnb.rbg_sizes), np.uint8))


@kernel
def compute_action_cost(
    sim: SimState,
    gnb: GnbState,
    window: WindowState,
    grid: GridState,
    mdp: PacketMdp,
    buffers: RewardBuffers,
    option_index: int,
) -> float:
    """Return minus the reward of an action: the cost of its PRBs, of its retransmissions, and of late packets.

    :param sim: The simulator's state, at the start of the window.
    :param gnb: The gNB's state.
    :param window: The window's state.
    :param grid: The grid before the action.
    :param mdp: The state of the decision process before the action.
    :param buffers: Scratch space.
    :param option_index: The action's index in `mdp.options`.
    """
    row = mdp.rows[option_index]
    expected_nacks = 0.0
    failure_risk = 0.0
    if row.has_errors:
        expected_nacks, failure_risk = _predict_harq(sim, gnb, window, grid, mdp, buffers, option_index)
    late_risk = 1.0 if row.is_late else min(failure_risk + _OVERFLOW_RISK * row.overflow_fraction, 1.0)
    allowed_fraction = 10 ** -max(NINES_SCALE * row.reliability_nines, _MIN_NINES)
    packet_cost = math.log1p(_LATE_WEIGHT * row.due_fraction * late_risk / allowed_fraction)

    load = row.own_load / (1 - row.own_load) + row.waiting_load / (1 - row.waiting_load)
    prb_weight = _IDLE_PRB_WEIGHT + (1 - _IDLE_PRB_WEIGHT) * min(load, 1.0) ** 2
    prb_weight *= 1 - _LIGHT_FLOW_DISCOUNT * math.exp(-row.own_load / _LIGHT_FLOW_LOAD)
    prb_cost = 2 * row.prb_cost + math.log1p(expected_nacks)
    crowding = _CROWDING_WEIGHT * ((1 - row.free_rows) + (1 - row.inverse_length))
    return packet_cost + prb_weight * prb_cost + crowding


@kernel
def _predict_harq(
    sim: SimState,
    gnb: GnbState,
    window: WindowState,
    grid: GridState,
    mdp: PacketMdp,
    buffers: RewardBuffers,
    option_index: int,
) -> tuple[float, float]:
    """Return a block's expected NACKs on the true channel, and the risk that all its transmissions in time fail.

    Failures at 1 in 10,000 are too rare to learn from. So the risk is the BLER at the true SINR under a further
    random fade, which falls with the margin about as the probability of such failures does.
    """
    config = mdp.config[0]
    option = mdp.options[option_index]
    flow = grid.flows[mdp.decision[0].flow_index]
    status = window.statuses[mdp.decision[0].flow_index]
    link_index = int(np.int64(flow.ue_index))
    numerology = get_numerology(option.node)
    mcs_table = gnb.links[link_index].mcs_table
    mcs = status.mcs[option.size_index]
    tbs_bits = grid.tbs_tables[replace_mcs(flow.mcs_entry, mcs), option.prb_count].tbs_bits
    required_sinr_db = status.predicted_sinr_db - status.margins_db[option.size_index]
    spread_db = _FADE_SPREAD_FACTOR * status.fading_std_db / math.sqrt(max(option.tx_count, 1))
    bwp = gnb.bwps[numerology]
    rbg_prbs = buffers.rbg_prbs
    grant = buffers.grants[0]
    grant.prb_count = option.prb_count

    nack_sum = 0.0
    risk_sum = 0.0
    for position_index in range(_POSITION_COUNT):
        grant.first_prb = (bwp.prb_count - option.prb_count) * position_index // (_POSITION_COUNT - 1)
        count_rbg_prbs(bwp, grant, rbg_prbs)
        start_ms = get_start_tick(option.node) / TICKS_PER_MS
        combined_sinr = 0.0
        residual_bler = 1.0
        for tx_count in range(1, config.max_tx_count + 1):
            time_ms = sim.clock[0].step * config.window_ms + start_ms
            combined_sinr += compute_tb_sinr(sim.interference, sim, gnb, link_index, time_ms, rbg_prbs, 1.0, mcs)
            residual_bler *= compute_bler(sim.error_model, mcs_table, mcs, tbs_bits, combined_sinr)
            nack_sum += residual_bler
            if tx_count == option.tx_count:
                risk_sum += estimate_bler(10 * math.log10(combined_sinr + _MIN_SINR) - required_sinr_db, spread_db)
            if tx_count >= option.tx_count and residual_bler < _NEGLIGIBLE_PROBABILITY:
                break
            start_ms = get_retx_start_ms(config, start_ms, numerology)
    return nack_sum / _POSITION_COUNT, risk_sum / _POSITION_COUNT
