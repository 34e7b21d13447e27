"""A scheduler's input holds what a gNB knows, and nothing of the simulator's ground truth."""

import gc
import types

import numpy as np
import pandas as pd
import pytest

from sb3_nr import load_scenario, simulate
from sb3_nr.cell.engine import SlotEngine
from sb3_nr.link.channel import compute_channel_snrs
from sb3_nr.link.error_model import DEFAULT_IMPLEMENTATION_LOSS_DB, get_cqi_sinr_thresholds
from sb3_nr.mac.gnb_state import LATEST_REPORT
from sb3_nr.schedulers.registry import SLOT_SCHEDULERS, SchedulerContext, resolve_scheduler

SLOT_MS = 0.5  # in the scenarios of `create_scenario`
CHANGE_SLOT = 100
NO_TRAFFIC = {"rate_mbps": 0}


def create_scenario(direction="down", traffic=None, **settings):
    slices = [{"direction": direction, "traffic": traffic or {"rate_mbps": 60}}]
    return {"bandwidth_mhz": 20, "numerology": 1, "ues": [{"channel": {"snr_db": 12}, "slices": slices}], **settings}


def create_scheduler(spec, engine, seed=0):
    return resolve_scheduler(SLOT_SCHEDULERS, spec).create(SchedulerContext.from_engine(engine, seed))


def find_reachable_arrays(root):
    """Return every array that an object references, other than through classes, modules and functions."""
    visited = {}
    stack = [root]
    while stack:
        item = stack.pop()
        if id(item) not in visited and not isinstance(item, type | types.ModuleType | types.FunctionType):
            visited[id(item)] = item
            stack += [item.base] if isinstance(item, np.ndarray | np.void) else gc.get_referents(item)
    return [item for item in visited.values() if isinstance(item, np.ndarray)]


def has_shared_memory(arrays, other_arrays):
    return any(np.may_share_memory(array, other) for array in arrays for other in other_arrays)


def serialize_scheduler_input(engine):
    return [
        field.tobytes() for field in (*engine.gnb, *engine.gnb.network, *engine.grants) if isinstance(field, np.ndarray)
    ]


def find_first_visible_slot(scenario, change_sim):
    """Return the first slot in which the scheduler's input reflects a change of the ground truth in CHANGE_SLOT."""
    reference_engine = SlotEngine(load_scenario(scenario), 0)
    changed_engine = SlotEngine(load_scenario(scenario), 0)
    reference_scheduler = create_scheduler("coordinated", reference_engine)
    changed_scheduler = create_scheduler("coordinated", changed_engine)
    for slot in range(400):
        if slot == CHANGE_SLOT:
            change_sim(changed_engine._sim)
        reference_engine.run_until(reference_scheduler, slot + 1)
        changed_engine.run_until(changed_scheduler, slot + 1)
        if serialize_scheduler_input(reference_engine) != serialize_scheduler_input(changed_engine):
            return slot
    return None


def attenuate_channels(sim):
    sim.channels.links["mean_snr"] = 1e-6


@pytest.mark.parametrize(
    ("name", "scenario"), [("tuned", "mixed-cell"), ("pf", "mixed-cell"), ("coordinated", "uma-7")]
)
def test_scheduler_state_shares_no_memory_with_sim_state(name, scenario):
    engine = SlotEngine(load_scenario(scenario), 0)
    scheduler = create_scheduler(name, engine)
    engine.run_until(scheduler, 20)
    scheduler_state = [value for value in vars(scheduler).values() if isinstance(value, tuple | np.ndarray)]
    sim_arrays = find_reachable_arrays(engine._sim)
    assert len(sim_arrays) > 20
    assert not has_shared_memory(find_reachable_arrays((scheduler_state, engine.gnb, engine.grants)), sim_arrays)


def test_offer_shares_no_memory_with_the_engine():
    offers = []

    def record_offer(offer):
        offers.append(offer)
        return 0

    engine = SlotEngine(load_scenario("three-slices"), 0)
    engine.run_until(create_scheduler(record_offer, engine), 20)
    engine_arrays = find_reachable_arrays((engine._sim, engine.gnb, engine.grants))
    assert not has_shared_memory(find_reachable_arrays(offers[-1]), engine_arrays)


@pytest.mark.parametrize(("settings", "expected_slot"), [({"harq_delay_slots": 7}, 107), ({"tdd": "DDDDDDDSUU"}, 108)])
def test_crc_result_is_hidden_until_harq_feedback(settings, expected_slot):
    scenario = create_scenario(cqi_period_slots=640, **settings)
    assert find_first_visible_slot(scenario, attenuate_channels) == expected_slot


def test_channel_is_hidden_until_the_next_csi_report():
    scenario = create_scenario(traffic=NO_TRAFFIC, cqi_period_slots=40)
    assert find_first_visible_slot(scenario, attenuate_channels) == 120


def test_interference_is_hidden_from_a_joint_scheduler_until_the_next_csi_report():
    def strengthen_neighbours(sim):
        sim.coupling[:] *= 1000

    ues = [{"count": 1, "traffic": NO_TRAFFIC}]
    scenario = create_scenario(cqi_period_slots=40, layout={"model": "umi", "sites": 1, "indoor_share": 0}, ues=ues)
    assert find_first_visible_slot(scenario, strengthen_neighbours) == 120


@pytest.mark.parametrize(("direction", "earliest_slot"), [("down", 200), ("up", 202)])
def test_packet_is_hidden_until_its_arrival_or_bsr(direction, earliest_slot):
    def shrink_packets_after_slot_199(sim):
        arrivals = sim.queues.arrivals
        arrivals["bits"][arrivals["arrival_ms"] > 199 * SLOT_MS] = 8

    scenario = create_scenario(direction, {"rate_mbps": 10, "packet_bytes": 100}, target_bler=0)
    visible_slot = find_first_visible_slot(scenario, shrink_packets_after_slot_199)
    assert earliest_slot <= visible_slot <= earliest_slot + 2


def test_csi_reports_are_periodic_and_delayed_with_two_bit_subband_offsets():
    period_slots = 10
    delay_slots = 7
    engine = SlotEngine(load_scenario(create_scenario(traffic=NO_TRAFFIC, cqi_delay_slots=delay_slots)), 0)
    thresholds = get_cqi_sinr_thresholds(1, DEFAULT_IMPLEMENTATION_LOSS_DB)
    snrs = np.zeros(len(engine.gnb.rbg_sizes), np.float32)
    cqi_spans = set()
    for slot in range(0, 3000, period_slots):
        engine.run_until(None, slot + 1)
        reported_cqis = engine.gnb.cqi[0, LATEST_REPORT].astype(int)
        engine.run_until(None, slot + period_slots)
        assert engine.gnb.cqi[0, LATEST_REPORT].tolist() == reported_cqis.tolist()

        compute_channel_snrs(engine._sim.channels, 0, (slot - delay_slots) * SLOT_MS, engine.gnb.rbg_sizes, snrs)
        exact_cqis = thresholds.searchsorted(snrs * 1.00002, side="right") - 1  # the factor is the engine's tolerance
        assert reported_cqis.tolist() == exact_cqis.clip(reported_cqis.min(), reported_cqis.max()).tolist()
        cqi_spans.add(np.ptp(reported_cqis))
    assert max(cqi_spans) == 3


def test_one_seed_gives_every_scheduler_the_same_arrivals_and_fading(tmp_path):
    scenario = load_scenario("mixed-cell")
    distinct_arrivals = set()
    distinct_cqis = set()
    for name in SLOT_SCHEDULERS.builtin:
        simulate(scenario, name, duration_s=0.3, seed=5, logs=tmp_path / name)
        packets = pd.read_csv(tmp_path / name / "packets.csv")
        distinct_arrivals.add(frozenset(zip(packets.ue, packets.arrival_ms, packets.bytes, strict=True)))
        engine = SlotEngine(scenario, 5)
        engine.run_until(create_scheduler(name, engine, seed=5), 600)
        distinct_cqis.add(engine.gnb.cqi.tobytes())
    assert len(distinct_arrivals) == len(distinct_cqis) == 1


def test_result_depends_only_on_the_seed():
    result, same_seed_result, other_seed_result = (
        simulate("mixed-cell", "random", duration_s=0.1, seed=seed).to_dict() for seed in (1, 1, 2)
    )
    assert result == same_seed_result
    assert result["arrived_bits"] != other_seed_result["arrived_bits"]
