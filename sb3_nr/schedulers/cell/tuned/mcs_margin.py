"""The link adaptation of `tuned` for flows with a deadline: the predicted SINR, less a margin for the target BLER."""

import math

from sb3_nr._jit.arithmetic import sum_integers
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import INVALID_INDEX, LATEST_REPORT, GnbState, has_deadline
from sb3_nr.mac.link_adaptation import get_offset_index, step_olla_offset_db
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.sinr_prediction import CsiAgingModel, estimate_csi_accuracy, predict_sinr_db
from sb3_nr.mac.transport_block import multiplex_flows
from sb3_nr.schedulers.cell.deadlines import count_tx_opportunities, needs_best_prbs
from sb3_nr.schedulers.cell.tuned.parameters import TunedParameters
from sb3_nr.schedulers.cell.tuned.state import TunedState

_OLLA_LIMITS_DB = (-20.0, 6.0)
_MIN_CSI_CORRELATION = 1e-3
# A short transport block has a flatter BLER curve. Its term in the margin is sqrt(reference / (bits + overhead)).
_REFERENCE_TB_BITS = 1000
_TB_OVERHEAD_BITS = 200


@kernel
def apply_mcs_margin(
    gnb: GnbState, grants: SlotGrants, state: TunedState, flow_index: int, min_target_bler: float
) -> None:
    """Set the spectral efficiencies of a flow's link, with the margin that the strictest of its active flows needs.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The scheduler's state.
    :param flow_index: The flow that is about to get PRBs.
    :param min_target_bler: A floor on the target BLER, or 0.
    """
    occasion = gnb.occasion[0]
    parameters: TunedParameters = state.parameters[0]
    link_index = gnb.flows[flow_index].link_index
    link = gnb.links[link_index]
    tuned_link = state.links[link_index]
    tuned_link.has_margin = True

    tuned_link.target_bler = parameters.max_target_bler
    queued_bits = 0
    max_offset_db = math.inf
    for link_flow_index in range(link.first_flow_index, link.end_flow_index):
        flow = gnb.flows[link_flow_index]
        if flow.queued_bits and has_deadline(flow):
            queued_bits += flow.queued_bits
            deadline_ms = gnb.packets[link_flow_index, 0].arrival_ms + flow.latency_ms
            tx_count = count_tx_opportunities(gnb, grants, flow, deadline_ms)
            grants.links[link_index].needs_best_prbs |= needs_best_prbs(flow, tx_count)
            residual_bler = parameters.late_budget_fraction * (1 - flow.reliability)
            target_bler = residual_bler ** (tx_count**-parameters.tx_count_exponent)
            tuned_link.target_bler = min(tuned_link.target_bler, max(target_bler, min_target_bler))
            if flow.repetitions > 1:  # a higher MCS would cancel what the repetitions gain
                max_offset_db = 0.0

    nack_count = link.explicit_mcs_nack_count - tuned_link.processed_nack_count
    tuned_link.processed_nack_count = link.explicit_mcs_nack_count
    tuned_link.olla_offset_db = step_olla_offset_db(
        tuned_link.olla_offset_db, parameters.olla_step_db, -float(nack_count), _OLLA_LIMITS_DB
    )
    tuned_link.olla_offset_db = min(tuned_link.olla_offset_db, max_offset_db)

    aging_model = CsiAgingModel(
        min_correlation=_MIN_CSI_CORRELATION,
        decay=parameters.correlation_decay,
        age_exponent=2.0,  # a fading channel's correlation initially falls with the square of the time
        age_exponent_slope=0.0,
        wideband_std_db=parameters.wideband_std_db,
    )
    correlation, sinr_std_db = estimate_csi_accuracy(gnb, link, aging_model)
    tuned_link.diversity_fraction = parameters.diversity_per_std_db * sinr_std_db

    z_score = math.sqrt(-2 * math.log(tuned_link.target_bler))
    db_per_z = parameters.z_base_db + parameters.z_std_weight * sinr_std_db
    db_per_z += parameters.z_small_tb_db * math.sqrt(_REFERENCE_TB_BITS / (queued_bits + _TB_OVERHEAD_BITS))
    db_per_z += parameters.z_idle_db * (1 - state.loads[occasion.direction, occasion.cell_index].prb_fraction)
    margin_db = parameters.base_margin_db + (z_score - parameters.z_offset) * db_per_z - tuned_link.olla_offset_db

    cqis = gnb.cqi[link_index, LATEST_REPORT]
    min_cqi = min(cqis)
    is_frequency_selective = min_cqi < max(cqis)
    for rbg_index, cqi in enumerate(cqis):
        reported_sinr_db = gnb.tables.cqi_sinr_db[link.profile_index, cqi]
        offset_db = predict_sinr_db(link, correlation, reported_sinr_db) - reported_sinr_db - margin_db
        if is_frequency_selective and cqi == min_cqi:  # a report cannot say how far a sub-band is below the others
            offset_db -= parameters.lowest_cqi_margin_db
        offset_index = get_offset_index(offset_db)
        grants.efficiency[link_index, rbg_index] = gnb.tables.efficiency[link.profile_index, offset_index, cqi]
    grants.links[link_index].olla_flow_index = INVALID_INDEX  # the feedback goes to this module's OLLA instead
    grants.links[link_index].wideband_efficiency = sum_integers(grants.efficiency[link_index]) // len(cqis)
    if grants.links[link_index].prb_count:
        multiplex_flows(gnb, grants, link_index, flow_index)


@inline_kernel
def credit_expected_nacks(grants: SlotGrants, state: TunedState) -> None:
    """Raise the OLLA offset of each new transport block with a margin, so that the offset is stable at its target BLER.

    :param grants: The complete grants of the occasion.
    :param state: The scheduler's state.
    """
    step_db = state.parameters[0].olla_step_db
    for link_index in grants.granted_links[: grants.totals[0].link_count]:
        tuned_link = state.links[link_index]
        if tuned_link.has_margin and not grants.links[link_index].is_retx:
            tuned_link.olla_offset_db = step_olla_offset_db(
                tuned_link.olla_offset_db, step_db, tuned_link.target_bler, _OLLA_LIMITS_DB
            )
