"""The engine rejects invalid grants, with an error that names the slot, the UE and the values."""

import pytest

from sb3_nr import InputError, load_scenario
from sb3_nr.cell.engine import SlotEngine
from sb3_nr.mac.allocator import UNLIMITED_BITS, UNLIMITED_PRBS, allocate_run
from sb3_nr.mac.grant import HOPPING, INTERLEAVED, TYPE0
from sb3_nr.mac.resource_grid import BLOCKED

# The carrier has 51 PRBs in RBGs of 4. The quota lets the first UE, which is flow 0 and link 0, have 25 of them.
SCENARIO = {
    "bandwidth_mhz": 20,
    "numerology": 1,
    "max_ues_per_slot": 1,
    "quotas": {"a": {"max": 50}},
    "ues": [{"name": "a", "count": 2, "channel": {"cqi": 9}, "traffic": {"pattern": "full-buffer"}}],
}


def add_second_ue(gnb, grants):
    grants.quotas["can_add_link"] = True
    grants.quotas["available_prbs"] = 1
    allocate_run(gnb, grants, 1, UNLIMITED_BITS, UNLIMITED_PRBS, 0.0)


def overlap_second_ue(gnb, grants):
    add_second_ue(gnb, grants)
    grants.links["first_prb"][1] = grants.links["first_prb"][0]


def overlap_earlier_grant(gnb, grants):
    grants.prb_usage[grants.links["first_prb"][0]] |= BLOCKED


def exceed_cces(gnb, grants):
    gnb.occasion["cce_count"] = 0


def omit_dci(gnb, grants):
    grants.links["aggregation_level"][0] = 0


def use_partial_rbg(gnb, grants):
    grants.links["allocation"][0] = TYPE0


def hop_in_downlink(gnb, grants):
    grants.links["allocation"][0] = HOPPING


def interleave_beyond_carrier(gnb, grants):
    grants.links["allocation"][0] = INTERLEAVED
    grants.links["first_prb"][0] = 27


def use_other_symbols(gnb, grants):
    grants.links["time_index"][0] = 9


def serve_unlisted_link(gnb, grants):
    gnb.links["listed_occasion"][0] = 0


def mark_as_retx(gnb, grants):
    grants.links["is_retx"][0] = True


def decrease_prb_count(gnb, grants):
    grants.links["prb_count"][0] -= 1


def set_unknown_mcs(gnb, grants):
    grants.links["mcs"][0] = 29


def clear_flow_bits(gnb, grants):
    grants.flows["allocated_bits"][0] = 0


def exceed_tbs(gnb, grants):
    grants.flows["allocated_bits"][0] = 10**6
    grants.links["allocated_bits"][0] = 10**6


def exceed_max_quota(gnb, grants):
    grants.quotas["available_prbs"] = 51
    allocate_run(gnb, grants, 0, UNLIMITED_BITS, UNLIMITED_PRBS, 0.0)


@pytest.mark.parametrize(
    ("corrupt_grants", "expected_subject", "expected_details"),
    [
        (add_second_ue, r"grants for UEs \[0, 1\]", "more UEs with a DCI than max_ues_per_slot=1"),
        (overlap_second_ue, "grant for UE 1", "prb_count=1, .* overlaps another grant"),
        (overlap_earlier_grant, "grant for UE 0", "prb_count=25, .* overlaps another grant"),
        (exceed_cces, "grant for UE 0", "take 1 CCEs, but the monitoring occasion has 0 left"),
        (omit_dci, "grant for UE 0", "aggregation_level=0, but the UE's DCI needs 1"),
        (use_partial_rbg, "grant for UE 0", "allocation=type0 .*prb_count=25, .* cannot be signalled"),
        (hop_in_downlink, "grant for UE 0", "allocation=hopping .* cannot be signalled"),
        (interleave_beyond_carrier, "grant for UE 0", "first_prb=27, .* cannot be signalled in a carrier of 51 PRBs"),
        (use_other_symbols, "grant for UE 0", "time_index=9 is not one of the occasion's"),
        (serve_unlisted_link, "grant for UE 0", "neither an active flow nor a retransmission"),
        (mark_as_retx, "grant for UE 0", "prb_count=25, but no retransmission is pending"),
        (decrease_prb_count, "grant for UE 0", r"prb_count=24 must equal the sum of its flows' prb_count=\[25\]"),
        (set_unknown_mcs, "grant for UE 0", "mcs=29 is not in mcs_table=1"),
        (clear_flow_bits, "grant for UE 0", r"equal the sum of its flows' allocated_bits=\[0\]"),
        (exceed_tbs, "grant for UE 0", r"allocated_bits=1000000 exceeds tbs_bits=\d+ \(mcs=\d+, prb_count=25\)"),
        (exceed_max_quota, "grant for UE 0", r"quota 1: used_prbs=51, max_prbs=25"),
    ],
)
def test_invalid_grants_are_rejected_with_their_values(corrupt_grants, expected_subject, expected_details):
    def allocate_and_corrupt(gnb, grants):
        allocate_run(gnb, grants, 0, UNLIMITED_BITS, UNLIMITED_PRBS, 0.0)
        if gnb.occasion[0]["pxsch_slot"] == 3:
            corrupt_grants(gnb, grants)

    expected_message = rf"invalid {expected_subject} in slot 3 \(cell 0, downlink\): .*{expected_details}"
    with pytest.raises(InputError, match=expected_message):
        SlotEngine(load_scenario(SCENARIO), 0).run_until(allocate_and_corrupt, 5)
