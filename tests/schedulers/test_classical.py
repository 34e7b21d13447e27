"""Each published policy against an independent implementation of its formula."""

from types import SimpleNamespace

import numpy as np
import pytest

from sb3_nr import load_scenario, simulate
from sb3_nr.cell.engine import SlotEngine
from sb3_nr.mac.gnb_state import LATEST_REPORT
from sb3_nr.nr.mcs import get_cqi_efficiencies
from sb3_nr.schedulers.cell.classical import ClassicalScheduler

SLICES = [
    {"latency_ms": 10, "reliability": 0.999, "priority": 20, "traffic": {"rate_mbps": 4, "packet_bytes": 4000}},
    {"latency_ms": 30, "rate_mbps": 6, "traffic": {"rate_mbps": 6, "packet_bytes": 4000}},
    {"priority": 80, "traffic": {"rate_mbps": 8, "packet_bytes": 4000}},
]
UES_PER_SLICE = 3
SCENARIO = {
    "bandwidth_mhz": 20,
    "numerology": 1,
    "target_bler": 0,
    "ues": [{"count": UES_PER_SLICE, "channel": {"snr_db": 12}, "slices": [sla]} for sla in SLICES],
}
SLOT_MS = 0.5
PRB_COUNT = 51
RE_PER_PRB = 132

# By flow
LATENCY_MS = np.repeat([10, 30, np.inf], UES_PER_SLICE)
PRIORITY = np.repeat([20, 50, 80], UES_PER_SLICE)
GBR_BITS_PER_SLOT = np.repeat([0, 6, 0], UES_PER_SLICE) * 1000 * SLOT_MS
DELAY_WEIGHT = np.repeat([-np.log(0.001) / 10, -np.log(0.01) / 30, 0], UES_PER_SLICE)
HAS_DEADLINE = np.isfinite(LATENCY_MS)


def compute_pf_metric(flows):
    return flows.rate / flows.average_rate


def compute_m_lwdf_metric(flows):
    return compute_pf_metric(flows) * np.where(HAS_DEADLINE, DELAY_WEIGHT * flows.rounded_hol_delay_ms, 1)


def compute_exp_pf_metric(flows):
    weighted_delays = DELAY_WEIGHT * flows.rounded_hol_delay_ms
    is_counted = (flows.queued_bits > 0) & HAS_DEADLINE
    mean_delay = weighted_delays[is_counted].mean() if is_counted.any() else 0
    factors = np.exp((weighted_delays - mean_delay) / (1 + np.sqrt(mean_delay)))
    return compute_pf_metric(flows) * np.where(HAS_DEADLINE, factors, 1)


def compute_lena_metric(flows):
    budget_ms = np.where(HAS_DEADLINE, LATENCY_MS, 1)
    delay_factors = budget_ms / np.where(flows.hol_delay_ms < budget_ms, budget_ms - flows.hol_delay_ms, 0.1)
    return (100 - PRIORITY) * flows.rate / flows.lena_average_rate * np.where(HAS_DEADLINE, delay_factors, 1)


def compute_srsran_metric(flows):
    gbr_weights = GBR_BITS_PER_SLOT / flows.average_rate
    delay_weights = np.floor(flows.hol_delay_ms) / LATENCY_MS
    pf_weights = (PRB_COUNT * flows.rate / 8) / (flows.average_rate / 8) ** 2
    pf_weights = np.where(gbr_weights > 1, np.maximum(pf_weights, 1), pf_weights)
    priority_weights = (1906 - 15 * PRIORITY) / 1906
    qos_weights = np.where(gbr_weights, gbr_weights, 1) * np.where(delay_weights, delay_weights, 1)
    return pf_weights * qos_weights * priority_weights


METRIC_FUNCTIONS = {
    "max-cqi": lambda flows: flows.rate,
    "pf": compute_pf_metric,
    "max-weight": lambda flows: flows.rate * flows.queued_bits,
    "m-lwdf": compute_m_lwdf_metric,
    "exp-pf": compute_exp_pf_metric,
    "edf": lambda flows: 1 / (1e4 + np.minimum(LATENCY_MS, 1e6) - flows.hol_delay_ms),
    "lena-qos": compute_lena_metric,
    "srsran-qos": compute_srsran_metric,
}


@pytest.mark.parametrize("name", METRIC_FUNCTIONS)
def test_first_rbg_goes_to_highest_metric(name):
    engine = SlotEngine(load_scenario(SCENARIO), 0)
    gnb = engine.gnb
    scheduler = ClassicalScheduler(name, gnb, 0)
    average_rates = np.zeros(len(gnb.flows))
    lena_average_rates = np.zeros(len(gnb.flows))
    contested_count = 0
    for slot in range(600):
        initial_granted_bits = gnb.flows["granted_bits"].copy()
        while engine.advance_to_occasion(slot + 1):
            hol_arrival_ms = gnb.packets["arrival_ms"][:, 0]
            flows = SimpleNamespace(
                rate=RE_PER_PRB * get_cqi_efficiencies(1)[gnb.cqi[:, LATEST_REPORT, 0]],
                average_rate=np.maximum(average_rates, 1e-6),
                lena_average_rate=np.maximum(lena_average_rates, 1e-6),
                queued_bits=gnb.flows["queued_bits"].copy(),
                hol_delay_ms=slot * SLOT_MS - hol_arrival_ms,
                rounded_hol_delay_ms=SLOT_MS * (slot + 1 - np.ceil(hol_arrival_ms / SLOT_MS)),
            )
            metrics = np.where(flows.queued_bits > 0, METRIC_FUNCTIONS[name](flows), 0)
            scheduler(gnb, engine.grants)
            assert metrics[engine.grants.granted_links[0]] == pytest.approx(metrics.max())
            if np.count_nonzero(flows.queued_bits) > 1:
                contested_count += 1
        granted_bits = gnb.flows["granted_bits"] - initial_granted_bits
        average_rates += (granted_bits - average_rates) / 100
        lena_average_rates += (granted_bits - lena_average_rates) / 99
    assert contested_count > 200


def compute_throughput_ratio(name, direction, first_slices, second_slices):
    """Return the ratio of the throughputs of two UEs with equal, constant channels and by default full buffers."""
    common_keys = {"direction": direction, "traffic": {"pattern": "full-buffer"}}
    ues = [{"cqi": 12, "slices": [common_keys | sla for sla in slices]} for slices in (first_slices, second_slices)]
    first_ue, second_ue = simulate(SCENARIO | {"ues": ues}, name, duration_s=1).ues
    return first_ue["throughput_mbps"] / second_ue["throughput_mbps"]


SHORT_DEADLINE = {"rate_mbps": 1, "latency_ms": 1}


@pytest.mark.parametrize(
    ("direction", "first_slices", "second_slices", "expected_ratio"),
    [
        ("down", [{"priority": 20}, {"priority": 60}], [{"priority": 60}], (80 + 40) / 40),
        ("up", [{"priority": 20}, {"priority": 60}], [{"priority": 60}], 80 / 40),
        ("down", [{"priority": 98}], [{"priority": 127}], 2),
        ("down", [{"five_qi": 2}], [{"five_qi": 7} | SHORT_DEADLINE], 60 / 30),
        ("up", [{"priority": 40}], [{"priority": 70} | SHORT_DEADLINE], 60 / 30),
    ],
)
def test_lena_shares_the_carrier_by_weight_without_a_delay_factor(
    direction, first_slices, second_slices, expected_ratio
):
    ratio = compute_throughput_ratio("lena-qos", direction, first_slices, second_slices)
    assert ratio == pytest.approx(expected_ratio, rel=0.03)


@pytest.mark.parametrize("keys", [{}, {"five_qi": 82}])
def test_lena_favors_a_delay_critical_flow(keys):
    critical_sla = {"priority": 90} | SHORT_DEADLINE | keys
    assert compute_throughput_ratio("lena-qos", "down", [critical_sla], [{"priority": 50}]) > 1.5 * 10 / 50


def test_srsran_has_a_delay_weight_only_in_the_downlink():
    # The queues must build up, since srsRAN counts a delay in whole milliseconds.
    slices = [[{"five_qi": 9, "latency_ms": latency_ms, "traffic": {"rate_mbps": 100}}] for latency_ms in (10, 100)]
    assert compute_throughput_ratio("srsran-qos", "up", *slices) == pytest.approx(1, rel=0.03)
    assert compute_throughput_ratio("srsran-qos", "down", *slices) > 1.2


def test_srsran_answers_a_scheduling_request_first():
    sparse_sla = {"direction": "up", "priority": 127, "traffic": {"period_ms": 20, "packet_bytes": 100}}
    busy_sla = {"direction": "up", "priority": 1, "rate_mbps": 1000, "traffic": {"pattern": "full-buffer"}}
    ues = [{"cqi": 12, "slices": [sla]} for sla in (busy_sla, sparse_sla)]
    engine = SlotEngine(load_scenario(SCENARIO | {"ues": ues}), 0)
    scheduler = ClassicalScheduler("srsran-qos", engine.gnb, 0)
    first_links = []
    while engine.advance_to_occasion(600):
        scheduler(engine.gnb, engine.grants)
        active_flows = engine.gnb.active_flows[: engine.gnb.occasion["active_flow_count"][0]]
        if engine.gnb.flows["is_sr_only"][active_flows].any():
            first_links.append(engine.grants.granted_links[0])
    assert len(first_links) >= 10
    assert set(first_links) == {1}


@pytest.mark.parametrize("name", ["random", "round-robin", "pf"])
def test_full_buffers_on_constant_channels_get_equal_prbs(name):
    ues = [{"channel": {"cqi": cqi}, "traffic": {"pattern": "full-buffer"}} for cqi in (3, 6, 9, 12, 15)]
    result = simulate(SCENARIO | {"ues": ues}, name, duration_s=2)
    assert [ue["prb_share"] for ue in result.ues] == pytest.approx([0.2] * 5, abs=0.01)


def test_pf_matches_python_pf_on_xr_traffic():
    traffic = {"rate_mbps": 30, "packet_bytes": 62500, "pattern": "periodic"}
    ues = [{"count": 8, "channel": {"snr_db": 15}, "slices": [{"latency_ms": 10, "traffic": traffic}]}]
    scenario = {"bandwidth_mhz": 100, "numerology": 1, "ues": ues}

    def compute_late_fraction(scheduler):
        return np.mean([simulate(scenario, scheduler, duration_s=1, seed=seed).cell["late_share"] for seed in range(4)])

    def select_by_pf(offer):
        return np.argmax(offer.group_bits / offer.mean_rate_mbps)

    assert compute_late_fraction("pf") == pytest.approx(compute_late_fraction(select_by_pf), abs=0.03)
