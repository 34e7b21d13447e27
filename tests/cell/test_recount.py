"""Each check of `recount` detects a fault that is planted in the logs, the result or the document of a valid run."""

import copy
import math
from typing import Any, NamedTuple

import pandas as pd
import pytest
from recount import COMMON_CHECKS, SLOT_CHECKS, allocations, bits, grid, harq, metrics, pdcch, read_logs, verify_logs
from recount.logs import parse_run

from sb3_nr import simulate

SYMBOL_MS = 0.5 / 14
CONTROL = {"latency_ms": 1, "traffic": {"period_ms": 1.7, "packet_bytes": 32}}
SENSOR = {"configured_grant": True, "traffic": {"period_ms": 2, "packet_bytes": 32}}
BULK = {"name": "bulk", "traffic": {"pattern": "full-buffer"}}
DOCUMENT = {
    "bandwidth_mhz": 20,
    "numerology": 1,
    "tdd": "DDDSU",
    "pdcch_period_symbols": 2,
    "preemption": True,
    "quotas": {"capped": {"max": 40}},
    "ues": [
        {"channel": {"cqi": 3}, "slices": [{"name": "control", **CONTROL}]},
        {"channel": {"snr_db": 12}, "slices": [{"name": "sensor", "direction": "up", "repetitions": 2, **SENSOR}]},
        {"channel": {"snr_db": 12}, "slices": [{"name": "actuator", **SENSOR}]},
        {"channel": {"snr_db": 15}, "slices": [{"name": "capped", "traffic": {"rate_mbps": 5}}], "numerology": 2},
        {"channel": {"snr_db": 15}, "slices": [{"name": "upload", "direction": "up", "traffic": {"rate_mbps": 2}}]},
        {"channel": {"snr_db": 15}, "slices": [BULK], "count": 2},
    ],
}
CONTROL_UE, SENSOR_UE, ACTUATOR_UE, CAPPED_UE, UPLOAD_UE = range(5)
SLOT_DOCUMENT = {  # without a processing capability, so that `harq_delay_slots` and `k2_slots` apply
    "bandwidth_mhz": 20,
    "numerology": 1,
    "tdd": "DDDSU",
    "ues": [DOCUMENT["ues"][UPLOAD_UE], DOCUMENT["ues"][CONTROL_UE], DOCUMENT["ues"][-1]],
}


class Inputs(NamedTuple):
    """The arguments of `parse_run`."""

    document: dict[str, Any]
    result: Any
    packets: pd.DataFrame
    grants: pd.DataFrame


def edit_grant(query, **values):
    """Return a fault that sets columns of the last grant that matches. A callable value receives the old one."""

    def plant_fault(inputs):
        index = inputs.grants.query(query).index[-1]
        for column, value in values.items():
            inputs.grants.loc[index, column] = value(inputs.grants.loc[index, column]) if callable(value) else value

    return plant_fault


def copy_grant(query, **values):
    """Return a fault that adds a copy of the last grant that matches, with other values in some columns."""

    def plant_fault(inputs):
        inputs.grants.loc[len(inputs.grants)] = inputs.grants.query(query).iloc[-1].to_dict() | values

    return plant_fault


def remove_header_bits(inputs):
    inputs.grants.loc[inputs.grants.ue == ACTUATOR_UE, "bits"] = 8 * SENSOR["traffic"]["packet_bytes"]


def shift_packets(column, offset):
    return lambda inputs: inputs.packets.update(inputs.packets[column] + offset)


def edit_document(**keys):
    """Return a fault in which the engine has ignored these keys."""
    return lambda inputs: inputs.document.update(keys)


def add_to_flow(ue, key, offset):
    return lambda inputs: inputs.result.flows[ue].update({key: inputs.result.flows[ue][key] + offset})


def scale_cell_metric(key, factor):
    return lambda inputs: inputs.result.cell.update({key: factor * inputs.result.cell[key]})


DOWNLINK_DCI = "direction == 'down' and aggregation_level > 0"
UPLINK_DCI = "direction == 'up' and aggregation_level > 0"
INSIDE_SLOT = f"{DOWNLINK_DCI} and start_symbol > 0 and numerology == 1"
FAULTS = [
    (allocations.check_prb_ranges, edit_grant("prbs > 1", prbs=1)),
    (allocations.check_prb_ranges, edit_grant("numerology == 2", prbs=2, prb_ranges="23-24")),
    (allocations.check_prb_ranges, edit_grant("prbs > 1", prbs=4, prb_ranges="0-1 1-2")),
    (allocations.check_allocation_types, edit_grant("allocation == 'type1'", prb_ranges="0-1 3-4")),
    (allocations.check_allocation_types, edit_grant(f"ue == {UPLOAD_UE}", allocation="type0", hop_prb_ranges=None)),
    (allocations.check_allocation_types, edit_grant("allocation == 'interleaved'", allocation="hopping")),
    (allocations.check_allocation_types, edit_document(resource_allocation="type1")),
    (allocations.check_rbg_grid, edit_grant("allocation == 'type0'", prb_ranges="0-3 9-12")),
    (allocations.check_rbg_grid, edit_document(rbg_configuration=2)),
    (allocations.check_interleaving, edit_grant("allocation == 'interleaved'", prb_ranges="0-1 30-31")),
    (allocations.check_hopping, edit_grant("allocation == 'hopping'", prb_ranges="0-3", hop_prb_ranges="0-3")),
    (allocations.check_hopping, edit_grant("allocation == 'hopping'", hop_prb_ranges="30-30 32-32")),
    (allocations.check_numerologies, edit_grant("numerology == 1", numerology=2)),
    (allocations.check_numerologies, edit_grant("numerology == 1", start_ms=lambda time_ms: time_ms + 0.25)),
    (allocations.check_tdd_symbols, edit_grant("direction == 'up'", direction="down")),
    (allocations.check_tdd_symbols, edit_grant("symbol_count == 14", start_symbol=1)),
    (allocations.check_tdd_symbols, edit_document(special_slot=[9, 3, 2])),
    (allocations.check_grant_lengths, edit_grant(f"{DOWNLINK_DCI} and symbol_count == 14", symbol_count=13)),
    (allocations.check_resource_elements, edit_grant("symbol_count == 14", re_per_prb=156)),
    (allocations.check_resource_elements, edit_grant(INSIDE_SLOT, re_per_prb=lambda re_count: re_count + 6)),
    (allocations.check_tbs, edit_grant(f"{DOWNLINK_DCI} and transmission == 1", bits=lambda tbs_bits: tbs_bits + 8)),
    (allocations.check_tbs, edit_grant(DOWNLINK_DCI, layers=2)),
    (pdcch.check_monitoring_occasions, edit_grant(UPLINK_DCI, dci_ms=lambda time_ms: time_ms - SYMBOL_MS)),
    (pdcch.check_monitoring_occasions, edit_grant(UPLINK_DCI, dci_ms=2.0)),
    (pdcch.check_aggregation_levels, edit_grant(UPLINK_DCI, aggregation_level=3)),
    (pdcch.check_aggregation_levels, edit_grant(f"ue == {CONTROL_UE}", aggregation_level=1)),
    (pdcch.check_aggregation_levels, edit_grant("aggregation_level == 0", aggregation_level=1)),
    (pdcch.check_cce_budget, copy_grant(f"{UPLINK_DCI} and numerology == 1", aggregation_level=16)),
    (pdcch.check_cce_budget, edit_grant("numerology == 2", aggregation_level=9)),
    (pdcch.check_max_ues_per_slot, edit_document(max_ues_per_slot=2)),
    (pdcch.check_dci_resources, edit_grant(INSIDE_SLOT, prb_ranges="0-49")),
    (pdcch.check_dci_lead_time, edit_grant(DOWNLINK_DCI, dci_ms=lambda time_ms: time_ms + 2 * SYMBOL_MS)),
    (pdcch.check_dci_lead_time, edit_grant(UPLINK_DCI, dci_ms=lambda time_ms: time_ms + 0.5)),
    (pdcch.check_dci_lead_time, edit_document(processing_capability=1)),
    (pdcch.check_configured_grants, edit_grant(DOWNLINK_DCI + " and ue > 4", dci_ms=math.nan)),
    (pdcch.check_configured_grants, edit_grant(f"ue == {ACTUATOR_UE} and aggregation_level == 0", mcs=27)),
    (pdcch.check_configured_grants, edit_grant(f"ue == {ACTUATOR_UE} and aggregation_level == 0", prb_ranges="9-9")),
    (grid.check_overlaps, copy_grant(UPLINK_DCI, ue=SENSOR_UE)),
    (grid.check_overlaps, copy_grant(DOWNLINK_DCI, ue=ACTUATOR_UE, preempted=1)),
    (grid.check_overlaps, edit_grant("preempted == 1", preempted=0)),
    (grid.check_overlaps, edit_document(preemption=False)),
    (grid.check_preempted_flags, edit_grant(f"ue == {CONTROL_UE}", preempted=1)),
    (grid.check_one_grant_per_ue, copy_grant(DOWNLINK_DCI, process=15, prb_ranges="50-50")),
    (grid.check_guard_prbs, edit_document(guard_prbs=2)),
    (grid.check_quotas, edit_grant(f"ue == {CAPPED_UE}", prb_ranges="0-10")),
    (grid.check_quotas, edit_document(quotas={"control": {"dedicated": 20}})),
    (harq.check_harq_sequence, edit_grant(DOWNLINK_DCI, process=16)),
    (harq.check_harq_sequence, edit_grant(f"{DOWNLINK_DCI} and transmission == 2", mcs=lambda mcs: mcs + 1)),
    (harq.check_harq_sequence, edit_grant(f"{DOWNLINK_DCI} and transmission == 2", transmission=1)),
    (harq.check_harq_sequence, edit_grant(f"{DOWNLINK_DCI} and transmission == 2", transmission=3)),
    (harq.check_harq_sequence, edit_document(max_retransmissions=0)),
    (harq.check_harq_timing, edit_document(processing_capability=1)),
    (harq.check_repetitions, copy_grant(f"ue == {SENSOR_UE} and decoded == 1", process=15)),
    (harq.check_repetitions, edit_grant(f"ue == {SENSOR_UE} and decoded == 1", prb_ranges="9-9")),
    (bits.check_delivery_times, shift_packets("delivered_ms", -SYMBOL_MS)),
    (bits.check_packet_bits, shift_packets("arrival_ms", 2 * SYMBOL_MS)),
    (bits.check_packet_bits, remove_header_bits),
    (bits.check_link_bits, add_to_flow(-1, "delivered_bits", 100_000)),
    (bits.check_acknowledged_mode, add_to_flow(UPLOAD_UE, "dropped_bits", 8)),
    (metrics.check_flow_metrics, shift_packets("arrival_ms", -1)),
    (metrics.check_flow_metrics, add_to_flow(CONTROL_UE, "delivered_packets", 1)),
    (metrics.check_cell_metrics, lambda inputs: inputs.result.cell.update(late_share=1.0)),
    (metrics.check_block_error_rate, scale_cell_metric("block_error_rate", 1.01)),
]
SLOT_FAULTS = [
    (pdcch.check_dci_lead_time, edit_document(k2_slots=3)),
    (harq.check_harq_timing, edit_document(harq_delay_slots=6)),
    (harq.check_harq_timing, edit_document(tdd="DDDDDDDDSU")),
    (bits.check_delivery_times, shift_packets("delivered_ms", -0.25)),
    (metrics.check_prb_share, scale_cell_metric("prb_share", 1.001)),
]


def simulate_valid_run(document, log_directory):
    result = simulate(document, "pf", duration_s=0.1, warmup_s=0, logs=log_directory)
    verify_logs(document, result, log_directory)
    return Inputs(document, result, *read_logs(log_directory))


@pytest.fixture(scope="module")
def mini_slot_inputs(tmp_path_factory):
    return simulate_valid_run(DOCUMENT, tmp_path_factory.mktemp("logs"))


@pytest.fixture(scope="module")
def slot_inputs(tmp_path_factory):
    return simulate_valid_run(SLOT_DOCUMENT, tmp_path_factory.mktemp("logs"))


def assert_detected(check, plant_fault, valid_inputs):
    inputs = copy.deepcopy(valid_inputs)
    plant_fault(inputs)
    run = parse_run(*inputs)
    with pytest.raises(AssertionError):
        check(run)


@pytest.mark.parametrize(("check", "plant_fault"), FAULTS)
def test_check_detects_a_fault_with_mini_slots(check, plant_fault, mini_slot_inputs):
    assert_detected(check, plant_fault, mini_slot_inputs)


@pytest.mark.parametrize(("check", "plant_fault"), SLOT_FAULTS)
def test_check_detects_a_fault_with_whole_slots(check, plant_fault, slot_inputs):
    assert_detected(check, plant_fault, slot_inputs)


def test_every_check_has_a_planted_fault():
    assert {check for check, _ in FAULTS + SLOT_FAULTS} == {*COMMON_CHECKS, *SLOT_CHECKS}


def test_interleaver_matches_ts_38_211():
    # 11 PRBs are 6 bundles of 2, so C = 3, and the VRB bundles 0 to 5 map to the PRB bundles 0, 3, 1, 4, 2 and 5.
    vrbs_by_prb = allocations.map_prbs_to_vrbs(prb_count=11, bundle_size=2)
    assert sorted(vrbs_by_prb, key=vrbs_by_prb.get) == [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10]
