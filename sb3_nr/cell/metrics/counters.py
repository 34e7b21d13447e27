"""Updates the counters and logs of the `SimState`, for runs by slots and by windows alike."""

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Flag, RecordArray
from sb3_nr.cell.queues import get_queued_payload_bits
from sb3_nr.cell.state import Clock, FlowCounters, SimState, StepLogEntry
from sb3_nr.mac.gnb_state import compute_age_steps
from sb3_nr.mac.grant import Grant


@inline_kernel
def get_step_log_entry(step_log: RecordArray[StepLogEntry], clock: Clock) -> StepLogEntry:
    """Return the entry of the current step.

    :param step_log: The log of the current chunk.
    :param clock: The run's clock.
    """
    return step_log[clock.step - clock.chunk_start_step]


@inline_kernel
def count_transmission(
    counters: FlowCounters, tb_fraction: float, prb_count: float, layers: int, is_newtx: bool, is_decoded: Flag
) -> None:
    """Add one transmission of a transport block to a flow's counters.

    :param counters: The flow's counters.
    :param tb_fraction: The fraction of the block that counts for the flow.
    :param prb_count: The PRBs of the whole transmission, times its `TimeAllocation.prb_weight`.
    :param layers: Its rank.
    :param is_newtx: Whether it completes the block's first transmission.
    :param is_decoded: The CRC result.
    """
    counters.prb_count += tb_fraction * prb_count
    if is_newtx:
        counters.newtx_count += tb_fraction
        counters.newtx_layer_sum += tb_fraction * layers
        if not is_decoded:
            counters.failed_newtx_count += tb_fraction


@inline_kernel
def log_transmission(
    sim: SimState, grant: Grant, start_ms: float, harq_id: int, tx_count: int, is_decoded: Flag, is_preempted: bool
) -> None:
    """Append one transmission of a transport block to the grant log, which must have space for it.

    :param sim: The simulator's state.
    :param grant: The transmission's grant.
    :param start_ms: The start of its slot.
    :param harq_id: Its HARQ process.
    :param tx_count: 1 for the block's first transmission.
    :param is_decoded: The CRC result.
    :param is_preempted: Whether another grant overwrote part of it.
    """
    clock = sim.clock[0]
    sim.logged_grants[clock.grant_log_length] = grant
    entry = sim.grant_log[clock.grant_log_length]
    clock.grant_log_length += 1
    entry.start_ms = start_ms
    entry.harq_id = harq_id
    entry.tx_count = tx_count
    entry.is_decoded = is_decoded
    entry.is_preempted = is_preempted


@inline_kernel
def end_step(sim: SimState, step_ms: float) -> None:
    """Count the head-of-line delays and the queued bits at the end of a step, and advance the clock.

    A packet counts for the head-of-line delay until it is delivered or dropped, so also while it is in flight.

    :param sim: The simulator's state.
    :param step_ms: The duration of a slot or window.
    """
    clock = sim.clock[0]
    log_entry = get_step_log_entry(sim.step_log, clock)
    for flow_index, queue in enumerate(sim.queues.flows):
        if queue.oldest_index < queue.tail_index:
            hol_delay_steps = compute_age_steps(sim.queues.packets[queue.oldest_index].arrival_ms, clock.step, step_ms)
            sim.counters[flow_index].hol_delay_sum_steps += hol_delay_steps
            log_entry.hol_delay_sum_steps += hol_delay_steps
            log_entry.queued_bits += get_queued_payload_bits(sim.queues, flow_index)
    clock.step += 1
