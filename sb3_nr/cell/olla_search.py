"""Finds the offset at which an OLLA has its target BLER, from virtual transmissions on its link's own channel.

A virtual transmission imitates a real grant at a random earlier time. It has its own CSI report, and the interference
of a real slot. To gain as much from frequency-selective scheduling as the scheduler did, it takes PRBs that rank as
high in its report as the real grant's did in the real one. Type 0 ranks each RBG, and other grants their cyclic shifts.

After a sleep, a report is older than its period, and a joint plan protects only some PRBs. So an aligned template keeps
the age of the real grant's report, and the interference of the real grant's slot.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.arithmetic import sum_integers
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Flag, Record, RecordArray
from sb3_nr.cell.configured_grants import compute_cg_sinr_db, map_sinr_to_efficiency
from sb3_nr.cell.csi import receive_csi_report
from sb3_nr.cell.phy import compute_power_fraction, compute_rbg_sinrs
from sb3_nr.cell.state import SimState
from sb3_nr.link.error_model import compute_bler, compute_effective_sinr
from sb3_nr.link.rng import hash_uniform
from sb3_nr.mac.gnb_state import INVALID_INDEX, LATEST_REPORT, GnbState
from sb3_nr.mac.grant import TYPE0, BandwidthPart, Grant, count_rbg_prbs
from sb3_nr.mac.link_adaptation import MAX_OFFSET_DB, MIN_OFFSET_DB, find_lowest_mcs, get_offset_index

_TIME_STREAM_INDEX = 1  # of the link's random numbers; stream 0 decides its CRC results
_MAX_HISTORY_SHIFTS = 4096  # a virtual transmission lies up to this many lengths of the history in the past
_BISECTION_STEPS = 8  # gives 0.1 dB
# A mean BLER counts as resolved if this many samples contribute to it, by Kish's effective sample size.
_MIN_EFFECTIVE_SAMPLES = 4.0
_SLOPE_SPAN_DB = 3.0
_LOG_BLER_PER_DB = math.log(10) / 10  # on a Rayleigh channel, for each order of diversity


class GrantTemplate(Record):
    """What a virtual transmission takes from a real grant, besides its PRBs."""

    data_bits: int
    numerology: int
    tdra_index: int
    prb_count: int
    lead_slots: int  # from its DCI to its transmission
    is_aligned: Flag  # its samples differ from it by whole lengths of the interference's history
    dci_slot: int
    report_slot: int  # in which its CSI report arrived
    shift_rank: int  # of its position among its cyclic shifts, from 0 for the best; INVALID_INDEX for type 0


class VirtualTransmissions(NamedTuple):
    """The samples of one OLLA. Sample i imitates template i modulo the number of templates."""

    templates: RecordArray[GrantTemplate]
    template_prbs: np.ndarray  # [template, RBG]. For type 0, the RBGs are in the order of descending CQI
    rbg_prbs: np.ndarray  # [sample, RBG]; all 0 if the link is out of coverage
    cqis: np.ndarray  # [sample, RBG]
    sinrs: np.ndarray  # [sample, RBG], linear
    work: np.ndarray  # [RBG], integer


class Olla(Record):
    """One OLLA of the gNB."""

    link_index: int
    is_configured: Flag  # it is that of the link's configured grant, which follows no single report
    repetitions: int
    target_bler: float
    offset_db: float


@kernel
def rank_grant_prbs(
    sim: SimState,
    gnb: GnbState,
    grants: RecordArray[Grant],
    templates: RecordArray[GrantTemplate],
    template_prbs: np.ndarray,
    work: np.ndarray,
) -> None:
    """Rank the PRBs of real grants in the CSI reports that the scheduler had. A configured grant is left at rank 0.

    :param sim: The simulator's state, whose `avg_interference` reaches back to the grants.
    :param gnb: A copy of the gNB's state, whose CSI reports are overwritten.
    :param grants: First transmissions.
    :param templates: Their templates, in which this function sets `shift_rank`.
    :param template_prbs: The output for `VirtualTransmissions.template_prbs`.
    :param work: An integer buffer by RBG.
    """
    config = gnb.config[0]
    for grant_index, grant in enumerate(grants):
        rbg_prbs = template_prbs[grant_index]
        count_rbg_prbs(gnb.bwps[grant.numerology], grant, rbg_prbs)
        if grant.is_configured:
            continue
        slot = int(grant.dci_ms / config.slot_ms)
        slot -= (slot - sim.links[grant.link_index].next_csi_report_slot) % config.cqi_period_slots
        if templates[grant_index].is_aligned:
            slot = templates[grant_index].report_slot
        receive_csi_report(sim, gnb, grant.link_index, slot)
        cqis = gnb.cqi[grant.link_index, LATEST_REPORT]
        if grant.allocation == TYPE0:
            templates[grant_index].shift_rank = INVALID_INDEX
            for rbg_index in range(len(cqis)):
                work[_compute_rank(cqis, rbg_index)] = rbg_prbs[rbg_index]
            for rank in range(len(cqis)):
                rbg_prbs[rank] = work[rank]
        else:
            _score_shifts(cqis, rbg_prbs, work)
            if max(work) > work[0]:
                # It takes the middle rank among the shifts with an equal score.
                first_rank = _compute_rank(work, 0)
                work[0] -= 1
                templates[grant_index].shift_rank = (first_rank + _compute_rank(work, 0)) // 2


@kernel
def search_olla_offset(
    sim: SimState, gnb: GnbState, ollas: RecordArray[Olla], samples: VirtualTransmissions, interference: np.ndarray
) -> None:
    """Set an OLLA's offset to where its virtual transmissions have the target BLER.

    A target that is too low for the samples to resolve is reached by extrapolating the logarithm of the BLER.

    :param sim: The simulator's state.
    :param gnb: A copy of the gNB's state, whose CSI reports are overwritten.
    :param ollas: One OLLA, with its present offset.
    :param samples: Its templates, and the space for its samples.
    :param interference: For each slot of `sim.avg_interference`, an array like `sim.interference`.
    """
    olla = ollas[0]
    _sample_transmissions(sim, gnb, olla, samples, interference)
    low_db = MIN_OFFSET_DB
    high_db = MAX_OFFSET_DB
    for _ in range(_BISECTION_STEPS):
        middle_db = (low_db + high_db) / 2
        bler, is_resolved = _compute_mean_bler(sim, gnb, olla, samples, middle_db)
        if bler > olla.target_bler and is_resolved:
            high_db = middle_db
        else:
            low_db = middle_db

    bler, is_resolved = _compute_mean_bler(sim, gnb, olla, samples, low_db)
    diversity_order = sim.channels.links[olla.link_index].fading_antenna_count
    if diversity_order and bler > olla.target_bler:
        higher_bler, _ = _compute_mean_bler(sim, gnb, olla, samples, low_db + _SLOPE_SPAN_DB)
        slope_per_db = max(math.log(higher_bler / bler) / _SLOPE_SPAN_DB, diversity_order * _LOG_BLER_PER_DB)
        olla.offset_db = max(low_db - math.log(bler / olla.target_bler) / slope_per_db, MIN_OFFSET_DB)
    elif is_resolved or not diversity_order or olla.target_bler * len(samples.cqis) >= 1:
        olla.offset_db = low_db
    else:  # the fades that decide this target are too rare to be among the samples
        olla.offset_db = min(olla.offset_db, low_db)


@inline_kernel
def _compute_rank(scores: np.ndarray, index: int) -> int:
    """Return the position of an index in the stable order of descending scores."""
    rank = 0
    for other_index, score in enumerate(scores):
        rank += score >= scores[index] if other_index < index else score > scores[index]
    return rank


@inline_kernel
def _score_shifts(cqis: np.ndarray, rbg_prbs: np.ndarray, scores: np.ndarray) -> None:
    """Write the sum of the CQIs over a grant's PRBs, for each cyclic shift of the grant by whole RBGs."""
    rbg_count = len(cqis)
    for shift in range(rbg_count):
        scores[shift] = 0
    for rbg_index in range(rbg_count):
        if rbg_prbs[rbg_index]:
            for shift in range(rbg_count):
                scores[shift] += rbg_prbs[rbg_index] * cqis[(rbg_index + shift) % rbg_count]


@inline_kernel
def _place_template(
    cqis: np.ndarray, shift_rank: int, template_prbs: np.ndarray, rbg_prbs: np.ndarray, work: np.ndarray
) -> None:
    """Write to `rbg_prbs` the PRBs that have a template's ranks in a report."""
    rbg_count = len(cqis)
    if shift_rank == INVALID_INDEX:
        for rbg_index in range(rbg_count):
            rbg_prbs[rbg_index] = template_prbs[_compute_rank(cqis, rbg_index)]
        return
    _score_shifts(cqis, template_prbs, work)
    shift = 0
    while _compute_rank(work, shift) != shift_rank:
        shift += 1
    for rbg_index in range(rbg_count):
        rbg_prbs[(rbg_index + shift) % rbg_count] = template_prbs[rbg_index]


@inline_kernel
def _sample_transmissions(
    sim: SimState, gnb: GnbState, olla: Olla, samples: VirtualTransmissions, interference: np.ndarray
) -> None:
    config = gnb.config[0]
    link_index = olla.link_index
    history_slots = len(interference)
    for sample_index in range(len(samples.cqis)):
        template_index = sample_index % len(samples.templates)
        # The history is a ring buffer, so a negative slot has the interference of a real one.
        fraction = hash_uniform(sim.links[link_index].decode_seed, _TIME_STREAM_INDEX, sample_index)
        dci_slot = -int(fraction * _MAX_HISTORY_SHIFTS * max(history_slots, config.cqi_period_slots))
        cqis = gnb.cqi[link_index, LATEST_REPORT]
        template = samples.templates[template_index]
        report_slot = dci_slot - dci_slot % config.cqi_period_slots
        if template.is_aligned:
            dci_slot -= (dci_slot - template.dci_slot) % history_slots
            report_slot = dci_slot - (template.dci_slot - template.report_slot)
        template_prbs = samples.template_prbs[template_index]
        rbg_prbs = samples.rbg_prbs[sample_index]
        if olla.is_configured:
            for rbg_index in range(len(rbg_prbs)):
                rbg_prbs[rbg_index] = template_prbs[rbg_index]
        else:
            receive_csi_report(sim, gnb, link_index, report_slot)
            if not gnb.links[link_index].in_coverage:
                continue
            _place_template(cqis, template.shift_rank, template_prbs, rbg_prbs, samples.work)

        slot = dci_slot + template.lead_slots
        compute_rbg_sinrs(
            sim, gnb, link_index, slot * config.slot_ms, interference[slot % history_slots], gnb.rbg_sizes
        )
        for rbg_index in range(len(rbg_prbs)):
            samples.cqis[sample_index, rbg_index] = cqis[rbg_index]
            samples.sinrs[sample_index, rbg_index] = sim.sinr_per_rbg[rbg_index]


@kernel
def _compute_mean_bler(
    sim: SimState, gnb: GnbState, olla: Olla, samples: VirtualTransmissions, offset_db: float
) -> tuple[float, bool]:
    """Return the expected BLER of the virtual transmissions under an offset, and whether they resolve it."""
    link = gnb.links[olla.link_index]
    rbg_prbs = samples.work
    sent_count = 0
    bler_sum = 0.0
    square_sum = 0.0
    for sample_index, cqis in enumerate(samples.cqis):
        if sum_integers(samples.rbg_prbs[sample_index]) == 0:
            continue
        template = samples.templates[sample_index % len(samples.templates)]
        tbs_table = gnb.tables.tbs_bits[link.profile_index, template.tdra_index]
        for rbg_index in range(len(rbg_prbs)):
            rbg_prbs[rbg_index] = samples.rbg_prbs[sample_index, rbg_index]
        power_fraction = compute_power_fraction(gnb, olla.link_index, template.prb_count)
        total_offset_db = offset_db + 10 * math.log10(power_fraction)

        # As in a real grant, the fewest PRBs hold the data, and then the lowest MCS that does.
        mcs = _select_mcs(sim, gnb, olla, cqis, rbg_prbs, total_offset_db)
        bwp = gnb.bwps[template.numerology]
        prb_count = min(int(np.searchsorted(tbs_table[mcs], template.data_bits)), bwp.prb_count)
        if prb_count > template.prb_count:
            _widen_grant(bwp, rbg_prbs, prb_count - template.prb_count)
            mcs = _select_mcs(sim, gnb, olla, cqis, rbg_prbs, total_offset_db)
        mcs = find_lowest_mcs(tbs_table, mcs, prb_count, template.data_bits)

        for rbg_index in range(len(rbg_prbs)):
            sim.sinr_per_rbg[rbg_index] = samples.sinrs[sample_index, rbg_index] * power_fraction
        sinr = compute_effective_sinr(sim.error_model, link.mcs_table, mcs, sim.sinr_per_rbg, rbg_prbs)
        bler = compute_bler(sim.error_model, link.mcs_table, mcs, tbs_table[mcs, prb_count], sinr * olla.repetitions)
        sent_count += 1
        bler_sum += bler
        square_sum += bler**2
    return bler_sum / max(sent_count, 1), bler_sum**2 > _MIN_EFFECTIVE_SAMPLES * square_sum


@inline_kernel
def _select_mcs(
    sim: SimState, gnb: GnbState, olla: Olla, cqis: np.ndarray, rbg_prbs: np.ndarray, offset_db: float
) -> int:
    """Return the highest MCS that link adaptation allows on some PRBs, if the OLLA has the offset `offset_db`."""
    link = gnb.links[olla.link_index]
    if olla.is_configured:
        cg = sim.configured_grants[olla.link_index]
        efficiency = map_sinr_to_efficiency(gnb, link, compute_cg_sinr_db(link, cg) - cg.olla_offset_db + offset_db)
        return gnb.tables.mcs[link.profile_index, efficiency]
    efficiency_by_cqi = gnb.tables.efficiency[link.profile_index, get_offset_index(offset_db)]
    efficiency_sum = 0
    for rbg_index, cqi in enumerate(cqis):
        efficiency_sum += rbg_prbs[rbg_index] * efficiency_by_cqi[cqi]
    return gnb.tables.mcs[link.profile_index, efficiency_sum // sum_integers(rbg_prbs)]


@inline_kernel
def _widen_grant(bwp: BandwidthPart, rbg_prbs: np.ndarray, added_prbs: int) -> None:
    """Add PRBs from the grant's first RBG upwards. A lower MCS needs more PRBs, which give more diversity."""
    rbg_index = 0
    while rbg_prbs[rbg_index] == 0:
        rbg_index += 1
    for _ in range(len(rbg_prbs)):
        rbg_size = bwp.rbg_starts[rbg_index + 1] - bwp.rbg_starts[rbg_index]
        prb_count = min(max(rbg_size - rbg_prbs[rbg_index], 0), added_prbs)
        rbg_prbs[rbg_index] += prb_count
        added_prbs -= prb_count
        rbg_index = (rbg_index + 1) % len(rbg_prbs)
