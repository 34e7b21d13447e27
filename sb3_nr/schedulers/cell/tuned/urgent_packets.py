"""How `tuned` keeps a low-latency packet in one transport block, since a second part might not be sent in time."""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.allocator import get_available_prbs
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.placement import find_longest_free_run
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.transport_block import estimate_required_prbs, set_time_allocation
from sb3_nr.schedulers.cell.deadlines import count_timely_tx
from sb3_nr.schedulers.cell.grant_length import can_wait_for_running_grants
from sb3_nr.schedulers.cell.tuned.mcs_margin import apply_mcs_margin
from sb3_nr.schedulers.cell.tuned.state import TunedState

_TARGET_BLER_STEP = 4.0  # the factor by which the target BLER of a packet that does not fit is raised


@inline_kernel
def prepare_link_adaptation(gnb: GnbState, grants: SlotGrants, state: TunedState, flow_index: int) -> None:
    """Apply the MCS margin of a flow's link, and fit the packet of a low-latency flow.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The scheduler's state.
    :param flow_index: A flow with a deadline, whose link has block errors and no margin yet.
    """
    flow = gnb.flows[flow_index]
    apply_mcs_margin(gnb, grants, state, flow_index, 0.0)
    if flow.is_low_latency and grants.links[flow.link_index].prb_count == 0:
        _fit_urgent_packet(gnb, grants, state, flow_index)


@kernel
def _fit_urgent_packet(gnb: GnbState, grants: SlotGrants, state: TunedState, flow_index: int) -> None:
    """Fit a flow's oldest packet into an equal part of the PRBs that the waiting low-latency flows can get.

    Its grant first gets longer, as far as it is in time. If the packet cannot wait, its margin then shrinks. If it can
    wait for the running grants, and no free run holds it, its link `is_postponed`.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The scheduler's state.
    :param flow_index: A low-latency flow, whose link has a margin and no PRBs.
    """
    occasion = gnb.occasion[0]
    flow = gnb.flows[flow_index]
    grant = grants.links[flow.link_index]
    tuned_link = state.links[flow.link_index]
    packet = gnb.packets[flow_index, 0]
    deadline_ms = packet.arrival_ms + flow.latency_ms
    waiting_count = 0
    for other_index in gnb.active_flows[: occasion.active_flow_count]:
        if gnb.flows[other_index].is_low_latency and grants.flows[other_index].pending_bits:
            waiting_count += 1
    available_prbs = get_available_prbs(gnb, grants, flow_index)
    max_run_prbs = min(available_prbs, find_longest_free_run(gnb, grants))
    sharing_count = min(waiting_count, max(grants.totals[0].remaining_grants, 1))
    max_prbs = min(available_prbs / sharing_count, float(max_run_prbs))
    time = gnb.times[grant.time_index]
    can_wait_for_slot = count_timely_tx(gnb, flow, time.next_slot_index, time.next_slot_ticks, deadline_ms) > 0
    can_wait_for_prbs = can_wait_for_running_grants(gnb, state.lengths, flow, deadline_ms)

    min_target_bler = 0.0
    while True:
        required_prbs = estimate_required_prbs(gnb, grants, flow.link_index, packet.end_bits)
        if required_prbs < max_prbs:
            return
        time_index = grant.time_index + 1
        if time_index < occasion.end_time_index and count_timely_tx(gnb, flow, time_index, 0, deadline_ms):
            set_time_allocation(gnb, grants, flow.link_index, time_index)
        elif can_wait_for_slot or can_wait_for_prbs or tuned_link.target_bler >= state.parameters[0].max_target_bler:
            tuned_link.is_postponed = can_wait_for_prbs and required_prbs >= max_run_prbs
            return
        else:
            min_target_bler = _TARGET_BLER_STEP * tuned_link.target_bler
        apply_mcs_margin(gnb, grants, state, flow_index, min_target_bler)
