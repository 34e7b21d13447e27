"""Checks of the transmissions on each HARQ process."""

from itertools import pairwise

from recount.config import get_slot_ticks

HARQ_PROCESS_COUNT = 16


def check_harq_sequence(run):
    """A failed block is sent again with its MCS and size, until it is decoded or has used its transmissions."""
    config = run.config
    for transmission in run.transmissions:
        row = transmission.first.row
        assert 0 <= row.process < HARQ_PROCESS_COUNT, f"no such HARQ process: {transmission}"
        assert 1 <= row.transmission <= config.max_tx_count, f"too many transmissions: {transmission}"
        if transmission.previous is None:
            assert row.transmission == 1, f"the first transmission is missing: {transmission}"
            continue
        previous = transmission.previous.last.row
        pair = f"{transmission.previous} and {transmission}"
        if row.transmission > 1:
            assert (previous.decoded, previous.transmission + 1) == (0, row.transmission), f"not in sequence: {pair}"
            assert (previous.mcs, previous.bits) == (row.mcs, row.bits), f"the transport block changes: {pair}"
        else:
            is_finished = previous.decoded or previous.transmission == config.max_tx_count
            assert is_finished or config.document.get("discard_late"), f"a failed block is abandoned: {pair}"


def check_harq_timing(run):
    """A HARQ process is scheduled again only when the gNB can know the result of its previous transmission."""
    for transmission in run.transmissions:
        if transmission.previous is None:
            continue
        grant = transmission.first
        previous = transmission.previous.last
        if run.config.processing_capability:
            is_in_time = follows_processing_times(run.config, previous, grant)
        else:
            is_in_time = follows_harq_delay(run.config, previous, grant)
        assert is_in_time, f"the HARQ process is reused too early: {previous} and {grant}"


def check_repetitions(run):
    """A transmission has its slice's number of repetitions, all with the PRBs and the MCS of the first."""
    for transmission in run.transmissions:
        is_complete = len(transmission.grants) in run.get_repetition_counts(transmission.first.link)
        assert is_complete or run.may_be_unfinished(transmission), (
            f"not the slice's number of repetitions: {transmission}"
        )
        for grant, repetition in pairwise(transmission.grants):
            assert (grant.prbs, grant.hop_prbs) == (repetition.prbs, repetition.hop_prbs), f"other PRBs: {transmission}"
            assert (grant.row.mcs, grant.row.bits) == (repetition.row.mcs, repetition.row.bits), (
                f"another MCS or size: {transmission}"
            )


def follows_processing_times(config, previous, grant):
    """Apply the round trip of TR 37.910 5.7.1."""
    numerology = previous.row.numerology
    n1_ticks = config.get_n1_ticks(numerology, previous.row.symbol_count)
    if grant.row.direction == "up":
        if grant.dci_start is None:
            return grant.start >= previous.end + n1_ticks / 2
        # The gNB decodes the block in N1 / 2, and prepares the DCI of a retransmission in as long.
        return grant.dci_start >= previous.end + (n1_ticks if grant.row.transmission > 1 else n1_ticks / 2)
    feedback_end = config.find_next_symbol("up", numerology, previous.end + n1_ticks) + previous.symbol_ticks
    # The gNB decodes the feedback in N2 / 2, and prepares the next block in as long.
    return grant.start >= feedback_end + config.get_n2_ticks(numerology)


def follows_harq_delay(config, previous, grant):
    numerology = previous.row.numerology
    if config.has_window and "channel" not in config.ue_entries[grant.row.ue]:  # it never waits for a process
        return grant.start >= previous.end
    slot_ticks = get_slot_ticks(numerology)
    if grant.slot_start < previous.slot_start + config.document.get("harq_delay_slots", 4) * slot_ticks:
        return False
    if grant.row.direction == "up":
        return grant.dci_start is None or grant.dci_start >= previous.end
    if config.document.get("tdd"):  # the feedback needs an uplink symbol of a later slot
        return grant.start > config.find_next_symbol("up", numerology, previous.slot_start + slot_ticks)
    return True
