"""`apply_mcs_margin`, with which a scheduler asks for a more conservative MCS."""

import sb3_nr
from sb3_nr.cell.factory import create_engine
from sb3_nr.mac.allocator import UNLIMITED_BITS, allocate_best_rbgs
from sb3_nr.mac.retransmission import allocate_all_retx
from sb3_nr.mac.transport_block import apply_mcs_margin

SCENARIO = {
    "bandwidth_mhz": 10,
    "numerology": 1,
    "ues": [{"channel": {"snr_db": 12, "fading": "rayleigh"}, "traffic": {"pattern": "full-buffer"}}],
}


def run_with_margin(margin_db):
    """Return the cell's metrics, and whether the OLLA's offset has changed."""

    def schedule_occasion(gnb, grants):
        allocate_all_retx(gnb, grants)
        if margin_db is not None:
            apply_mcs_margin(gnb, grants, 0, margin_db)
        allocate_best_rbgs(gnb, grants, 0, UNLIMITED_BITS)

    engine = create_engine(sb3_nr.load_scenario(SCENARIO), seed=0)
    initial_offset_db = engine.gnb.flows["olla_offset_db"][0]
    engine.run_until(schedule_occasion, until_step=1000)
    return engine.compute_metrics().cell, engine.gnb.flows["olla_offset_db"][0] != initial_offset_db


def test_margin_lowers_the_bler_and_the_throughput():
    without_margin, _ = run_with_margin(0.0)
    with_margin, _ = run_with_margin(6.0)
    assert with_margin["block_error_rate"] < without_margin["block_error_rate"] / 2
    assert 0 < with_margin["throughput_mbps"] < without_margin["throughput_mbps"]


def test_olla_ignores_the_feedback_on_grants_with_a_margin():
    assert run_with_margin(None)[1]
    assert not run_with_margin(6.0)[1]
