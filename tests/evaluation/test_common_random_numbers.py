"""A UE's random numbers depend neither on the size of any UE group nor on the warm-up."""

import numpy as np
import pytest

from sb3_nr.cell.builder import build_initial_state
from sb3_nr.link.channel import compute_channel_snrs
from sb3_nr.link.timing import RunTiming
from sb3_nr.scenario import load_scenario

SLICES = [
    {"name": "a", "traffic": {"rate_mbps": 2}},
    {"name": "b", "traffic": {"rate_mbps": 2, "pattern": "bursty"}},
    {"name": "c", "traffic": {"rate_mbps": 2, "pattern": "xr"}},
    {"name": "d", "direction": "up", "configured_grant": True, "traffic": {"rate_mbps": 1, "pattern": "periodic"}},
    {"name": "e", "direction": "up", "configured_grant": True, "traffic": {"rate_mbps": 1}},
]


def sample_ues(counts, layout, warmup_ms=0.0, chunk_ms=300):
    """Return all that is random about each UE, by its UE group and its index in that group."""
    channel = {} if layout else {"channel": {"snr_db": 15}}
    ues = [{"count": count, "slices": SLICES, **channel} for count in counts]
    scenario = load_scenario({"bandwidth_mhz": 20, "numerology": 1, "layout": layout, "ues": ues})
    state = build_initial_state(scenario, 3, 1.0, RunTiming(warmup_ms))
    keys = [(group_index, index) for group_index, count in enumerate(counts) for index in range(count)]
    samples = {key: {} for key in keys}

    flows = [scenario.flows[index] for index in state.gnb.flows["scenario_index"]]
    for stop_ms in range(chunk_ms, 901, chunk_ms):
        arrivals = state.traffic.generate_until(warmup_ms + stop_ms)
        packets = np.column_stack([arrivals.times_ms - warmup_ms, arrivals.bits])
        for flow, rows in zip(flows, np.split(packets, arrivals.packet_counts.cumsum()[:-1]), strict=True):
            # In the first 8 ms, jitter can add an XR frame from the warm-up.
            samples[keys[flow.ue]].setdefault(flow.slice_name, []).extend(rows[rows[:, 0] > 8].ravel())

    warmup_slots = round(warmup_ms / scenario.slot_ms)
    for link_index, (link, ue_link) in enumerate(zip(state.gnb.links, state.sim.links, strict=True)):
        snrs = np.zeros(len(state.gnb.rbg_sizes), np.float32)
        compute_channel_snrs(state.sim.channels, link_index, warmup_ms + 70.0, state.gnb.rbg_sizes, snrs)
        phases = [(ue_link[name] - warmup_slots) % 10 for name in ("next_csi_report_slot", "next_sr_slot")]
        samples[keys[link["ue_index"]]][link["direction"]] = [*snrs, *phases, ue_link["decode_seed"] % 1000]
    if layout:
        for key, position_m, losses_db in zip(
            keys, state.geometry.ue_positions_m, state.geometry.coupling_loss_db, strict=True
        ):
            samples[key]["geometry"] = [*position_m, *losses_db]
    return samples


def assert_same_ues(actual, expected):
    for key, samples in expected.items():
        for name, values in samples.items():
            np.testing.assert_allclose(actual[key][name], values, rtol=1e-9, err_msg=f"{key}, {name}")


@pytest.mark.parametrize("layout", [None, {"model": "uma", "sites": 7}])
def test_adding_ues_to_a_group_changes_no_other_ue(layout):
    expected = sample_ues([2, 3, 2], layout)
    assert_same_ues(sample_ues([5, 4, 2], layout), expected)
    assert len({samples["a"][0] for samples in expected.values()}) == 7


def test_warmup_and_chunk_size_change_no_sample_after_the_warmup():
    assert_same_ues(sample_ues([2], None, warmup_ms=703.5, chunk_ms=9), sample_ues([2], None))
