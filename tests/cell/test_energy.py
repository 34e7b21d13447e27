"""The power model of TR 38.864 5.1 (category 1, set 1), and cell sleep under `dtx`."""

import numpy as np
import pytest
from random_scenarios import generate_document
from recount import read_logs, verify_logs

from sb3_nr import InputError, compare, load_scenario, simulate
from sb3_nr.cell.factory import create_engine
from sb3_nr.schedulers.cell.classical import ClassicalScheduler

NO_TRAFFIC = {"traffic": {"rate_mbps": 0}}
FULL_DL = {"traffic": {"pattern": "full-buffer"}}
FULL_UL = FULL_DL | {"direction": "up"}
# The report's formula for a symbol: P3 + (P4 - P3) * (0.4 + 0.6 * f * p) in the downlink, and P5 in the uplink
P3 = 55
P4 = 280
P5 = 110


def create_scenario(*slices, ue_keys=None, **keys):
    ues = [{"slices": list(slices), **(ue_keys or {"cqi": 9})}]
    return {"bandwidth_mhz": 20, "numerology": 1, "ues": ues, **keys}


def measure_power(scenario):
    return simulate(scenario, "pf", duration_s=0.32, warmup_s=0.025).cell["relative_power"]


@pytest.mark.parametrize(
    ("slices", "keys", "expected_power"),
    [
        ([NO_TRAFFIC], {}, P3),
        ([FULL_DL], {}, P4),
        ([FULL_DL], {"pdcch_period_symbols": 2}, P4),
        ([FULL_UL], {}, P5),
        ([FULL_DL, FULL_UL], {}, P4 + P5 - P3),
        ([FULL_DL], {"tdd": "DDDSU"}, (52 * P4 + 18 * P3) / 70),
        ([FULL_DL, FULL_UL], {"tdd": "DDSUU", "special_slot": [6, 4, 4]}, (34 * P4 + 4 * P3 + 32 * P5) / 70),
    ],
)
def test_power_of_idle_and_full_cells_equals_the_formula(slices, keys, expected_power):
    assert measure_power(create_scenario(*slices, **keys)) == pytest.approx(expected_power)


@pytest.mark.parametrize(("sla", "on_power"), [(NO_TRAFFIC, P3), (FULL_DL, P4)])
@pytest.mark.parametrize(
    ("period_ms", "on_ms", "sleep_power", "transition_energy"),
    [(10, 10, 0, 0), (10, 4.5, P3, 0), (10, 4, 25, 90), (64, 14.5, 25, 90), (64, 14, 1, 1000), (160, 20, 1, 1000)],
)
def test_sleep_cycle_takes_the_deepest_sleep_that_fits(sla, on_power, period_ms, on_ms, sleep_power, transition_energy):
    scenario = create_scenario(sla, dtx={"period_ms": period_ms, "on_ms": on_ms})
    expected_energy = on_ms * on_power + (period_ms - on_ms) * sleep_power + transition_energy
    assert measure_power(scenario) == pytest.approx(expected_energy / period_ms)


def recount_power(document, grants, duration_ms, cell_count):
    """Return each cell's mean power by the report's formula, on a raster of the symbols of numerology 3."""
    scenario = load_scenario(document)
    carrier_units = scenario.frequency_unit_count
    if not scenario.window_ms:
        numerologies = {scenario.get_bwp_numerology(group) for group in scenario.ues}
        carrier_units = max(scenario.get_prb_count(numerology) << numerology for numerology in numerologies)
    bandwidth_fractions = np.zeros((2, cell_count, round(112 * duration_ms)))
    for grant in grants.itertuples():
        symbol_ticks = 8 >> grant.numerology
        start_tick = round(112 * grant.start_ms) + grant.start_symbol * symbol_ticks
        ticks = slice(start_tick, start_tick + grant.symbol_count * symbol_ticks)
        bandwidth_fractions[int(grant.direction == "up"), grant.cell, ticks] += grant.prbs << grant.numerology
    dl_fractions, ul_fractions = bandwidth_fractions / carrier_units
    is_asleep = np.arange(dl_fractions.shape[1]) % (112 * scenario.dtx.period_ms) >= 112 * scenario.dtx.on_ms
    assert not bandwidth_fractions[..., is_asleep].any()
    powers = P3 + (P4 - P3) * (0.4 + 0.6 * dl_fractions) * (dl_fractions > 0) + (P5 - P3) * (ul_fractions > 0)
    return np.where(is_asleep, 25, powers).mean(axis=1) + 90 / scenario.dtx.period_ms


@pytest.mark.parametrize(("seed", "has_window"), [(seed, seed % 4 == 0) for seed in range(24)])
def test_random_cells_are_silent_while_asleep_and_their_grants_give_their_power(seed, has_window, tmp_path):
    document = generate_document(seed, has_window)
    unit_ms = document.get("window_ms", 1)
    period_ms = 24 * unit_ms
    document["dtx"] = {"period_ms": period_ms, "on_ms": 12 * unit_ms}
    if document.get("preemption"):
        document["preemption"] = False  # grants.csv does not say how much of a grant was overwritten
    options = {"duration_s": 4 * period_ms / 1000, "warmup_s": 0, "seed": seed}
    result = simulate(document, "edf", logs=tmp_path, **options)
    verify_logs(document, result, tmp_path)
    _, grants = read_logs(tmp_path)
    powers = recount_power(document, grants, 4 * period_ms, max(len(result.cells), 1))
    assert [cell["relative_power"] for cell in result.cells or [result.cell]] == pytest.approx(powers)
    assert result.cell["relative_power"] == pytest.approx(powers.mean())
    assert result.cell["sleep_share"] == 0.5
    assert (grants["dci_ms"].dropna() % period_ms < 12 * unit_ms).all()


def test_power_counts_the_density_of_each_rbg():
    layout = {"model": "inh", "sites": 2, "sectors": 1}
    ues = [{"count_per_cell": 1, "channel": {"fading": "none"}, "slices": [FULL_DL]}]
    scenario = load_scenario({"bandwidth_mhz": 20, "numerology": 1, "layout": layout, "ues": ues})
    engine = create_engine(scenario, seed=0)
    engine.gnb.network.dl_power[:] = [[0.5], [0.25]]
    engine.gnb.config["has_power_pattern"] = True
    engine.run_until(ClassicalScheduler("pf", engine.gnb, 0), 100)
    for cell, density in zip(engine.compute_metrics().cells, (0.5, 0.25), strict=True):
        assert cell["relative_power"] == pytest.approx(P3 + (P4 - P3) * (0.4 + 0.6 * cell["prb_share"] * density))


@pytest.mark.parametrize(("tdd", "first_ul_slot"), [(None, 0), ("DDDSU", 3)])
def test_feedback_and_csi_wait_for_the_end_of_a_sleep(tdd, first_ul_slot):
    dtx = {"period_ms": 20, "on_ms": 5}
    scenario = load_scenario(create_scenario(FULL_DL, ue_keys={"channel": {"snr_db": 10}}, dtx=dtx, tdd=tdd))
    engine = create_engine(scenario, seed=0)
    scheduler = ClassicalScheduler("pf", engine.gnb, 0)
    feedback_counts = []
    measurement_slots = []
    for slot in range(80):
        engine.run_until(scheduler, slot + 1)
        totals = engine.compute_link_totals()
        feedback_counts.append(int(totals.ack_counts[0] + totals.nack_counts[0]))
        measurement_slots.append(int(engine.gnb.links["csi_measurement_slot"][0]))

    resume_slot = 40 + first_ul_slot + 1
    assert len(set(feedback_counts[10:resume_slot])) == 1
    assert feedback_counts[resume_slot] >= (8 if tdd else 10)  # all blocks of the first on-duration
    assert len(set(measurement_slots[10:40])) == 1
    assert measurement_slots[44] == 40  # measured as the cell wakes, and cqi_delay_slots late
    assert all(slot % 40 < 10 for slot in measurement_slots if slot >= 0)


def test_csi_arrives_although_the_on_duration_is_shorter_than_its_delay():
    scenario = create_scenario(FULL_DL, ue_keys={"channel": {"snr_db": 10}}, dtx={"period_ms": 20, "on_ms": 1})
    engine = create_engine(load_scenario(scenario), seed=0)
    engine.run_until(ClassicalScheduler("pf", engine.gnb, 0), 121)
    assert engine.gnb.links["csi_measurement_slot"][0] == 80


@pytest.mark.parametrize("has_configured_grant", [False, True])
def test_uplink_data_of_a_sleep_is_requested_and_sent_after_it(has_configured_grant, tmp_path):
    traffic = {"period_ms": 7, "packet_bytes": 40}
    sla = {"direction": "up", "latency_ms": 50, "configured_grant": has_configured_grant, "traffic": traffic}
    scenario = create_scenario(sla, dtx={"period_ms": 40, "on_ms": 10})
    result = simulate(scenario, "pf", duration_s=0.4, warmup_s=0.03, logs=tmp_path)
    _, grants = read_logs(tmp_path)
    # A request takes the first slot, and a configured grant needs none. k2_slots=2 follow.
    assert (grants["start_ms"] % 40).min() == (1.0 if has_configured_grant else 1.5)
    assert result.cell["late_share"] == 0
    assert result.cell["delivered_packets"] >= result.cell["packets"] - 5  # all but those of the last sleep


def test_staggered_cells_have_consecutive_on_durations(tmp_path):
    scenario = create_scenario(FULL_DL, ue_keys={"count_per_cell": 2}, layout={"model": "umi", "sites": 1})
    scenario["dtx"] = {"period_ms": 25, "on_ms": 10, "staggered": True}
    simulate(scenario, "pf", duration_s=0.1, warmup_s=0.03, logs=tmp_path)
    _, grants = read_logs(tmp_path)
    phases_ms = (grants["start_ms"] % 25).groupby(grants["cell"])
    assert phases_ms.min().tolist() == [0, 10, 0]
    assert phases_ms.max().tolist() == [9.5, 19.5, 9.5]


def test_late_packets_are_attributed_to_sleep():
    sla = {"latency_ms": 20, "traffic": {"rate_mbps": 1}}
    (row,) = simulate(create_scenario(sla, dtx={"period_ms": 80, "on_ms": 10}), "pf", duration_s=0.8).slices
    assert row["cause"] == "its cell sleeps for too long"
    assert "dtx.period_ms" in row["remedy"]


def test_compare_has_the_power():
    comparison = compare(create_scenario(NO_TRAFFIC), ["pf"], seeds=1, duration_s=0.01, warmup_s=0, workers=1)
    assert comparison.runs[0]["relative_power"] == P3


@pytest.mark.parametrize(
    ("dtx", "keys", "message"),
    [
        ({"period_ms": 10, "on_ms": 11}, {}, "at most period_ms=10, not 11"),
        ({"period_ms": 20_000, "on_ms": 10}, {}, "10240"),
        ({"period_ms": 10, "on_ms": 0}, {}, "dtx.on_ms"),
        ({"period_ms": 10.2, "on_ms": 2}, {}, "dtx.period_ms: must be a whole number of slots of 0.5 ms"),
        ({"period_ms": 20, "on_ms": 2}, {"tdd": "DDDSU"}, "at least one period of tdd=DDDSU, 2.5 ms"),
        ({"period_ms": 20, "on_ms": 1}, {}, "longer than k2_slots=2"),
        ({"period_ms": 20, "on_ms": 5, "staggered": True}, {}, "needs a layout"),
    ],
)
def test_invalid_dtx_is_rejected(dtx, keys, message):
    with pytest.raises(InputError, match=message):
        load_scenario(create_scenario(FULL_UL, dtx=dtx, **keys))


def test_cells_with_arrays_sleep_too():
    scenario = create_scenario(
        FULL_DL, ue_keys={"count_per_cell": 1}, layout={"model": "inh", "sites": 2, "sectors": 1}
    )
    scenario |= {"gnb_array": {"rows": 2, "columns": 2}, "dtx": {"period_ms": 20, "on_ms": 8}}
    metrics = simulate(scenario, "pf", duration_s=0.1, warmup_s=0.04).cell
    on_power = P3 + (P4 - P3) * (0.4 + 0.6 * metrics["prb_share"] * 20 / 8)
    assert metrics["sleep_share"] == pytest.approx(0.6)
    # A retransmission's backoff may leave a slot idle.
    assert metrics["relative_power"] == pytest.approx((8 * on_power + 12 * 25 + 90) / 20, rel=0.05)
