"""The defaults of a scenario's keys, and the constraints between them."""

import pytest

from sb3_nr import InputError, load_scenario

SLICE = {"name": "a", "traffic": {"rate_mbps": 1}}
WINDOW_SLA = {"rate_mbps": 1, "latency_ms": 2}


def build_cell(slice_keys=None, ue_keys=None, **cell_keys):
    """Build the document of a valid slot-by-slot scenario, with overrides at each level."""
    group = {"channel": {"snr_db": 9}, "slices": [SLICE | (slice_keys or {})]} | (ue_keys or {})
    return {"bandwidth_mhz": 20, "numerology": 1, "ues": [group]} | cell_keys


def build_window(slice_keys=None, **cell_keys):
    """Build the document of a valid scenario with `window_ms`, with overrides."""
    return build_cell(WINDOW_SLA | (slice_keys or {}), numerology=None, window_ms=1) | cell_keys


def load_sla(slice_keys):
    return load_scenario(build_cell(slice_keys)).flows[0].sla


def test_five_qi_sets_defaults_that_explicit_keys_override():
    sla = load_sla({"five_qi": 82})
    assert (sla.priority, sla.latency_ms, sla.reliability) == (19, 10, 0.9999)
    assert load_sla({"five_qi": 82, "latency_ms": 4}).latency_ms == 4
    assert load_sla({"five_qi": 9, "traffic": {"pattern": "full-buffer"}}).latency_ms is None


@pytest.mark.parametrize(
    ("five_qi", "reliability", "is_gbr", "is_delay_critical"),
    [
        (1, 0.98, True, False),
        (9, 0.98, False, False),
        (69, 0.98, False, False),
        (76, 0.98, True, False),
        (80, 0.98, False, False),
        (85, 0.99999, True, True),
        (90, 0.9999, True, True),
    ],
)
def test_reliability_follows_resource_type(five_qi, reliability, is_gbr, is_delay_critical):
    sla = load_sla({"five_qi": five_qi})
    assert sla.reliability == pytest.approx(reliability, abs=1e-12)
    assert (sla.qos.is_gbr, sla.is_delay_critical) == (is_gbr, is_delay_critical)


def test_period_ms_gives_a_rate_that_a_load_scales():
    scenario = load_scenario(build_cell({"traffic": {"period_ms": 2, "packet_bytes": 32}}))
    for load in (1, 2.5, 0):
        scaled_scenario = scenario.scale_load(load)
        for dump in (scaled_scenario.model_dump(), scaled_scenario.model_dump(exclude_unset=True)):
            traffic = load_scenario(dump).flows[0].sla.traffic
            assert (traffic.pattern, traffic.packet_bits) == ("periodic", 256)
            assert traffic.offered_mbps == pytest.approx(0.128 * load)


@pytest.mark.parametrize(
    ("document", "kind", "re_per_prb"), [(build_cell(), "cell", 132), (build_window(), "slicing", 156)]
)
def test_kind_follows_from_window_ms_and_dump_round_trips(document, kind, re_per_prb):
    scenario = load_scenario(document)
    assert (scenario.kind, scenario.grant_settings.re_per_prb[0]) == (kind, re_per_prb)
    assert load_scenario(scenario.model_dump()).model_dump() == scenario.model_dump()


def test_speed_converts_to_doppler_shift():
    scenario = load_scenario(build_cell(ue_keys={"channel": {"snr_db": 9, "speed_kmh": 3}}))
    assert scenario.ues[0].channel.compute_max_doppler_hz(scenario.carrier_ghz) == pytest.approx(9.73, abs=0.01)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (build_cell(numerology=3), "numerology"),
        (build_cell(numerology=None), "numerology"),
        (build_cell(bandwidth_mhz=21), "bandwidth_mhz"),
        (build_cell(kind="slicing"), "window_ms"),
        (build_cell(numerologies=[0, 1]), "numerologies"),
        (build_cell(ue_keys={"count": 1025}), "ues.*1,024"),
        (build_cell(ue_keys={"count": 1000, "slices": [SLICE] * 5}), "ues.*4,096"),
        (build_cell(tdd="DDXU"), "tdd"),
        (build_cell(tdd="DDDD"), "tdd.*feedback"),
        (build_cell(tdd="UUUU"), "tdd.*grants"),
        (build_cell({"direction": "up"}, tdd="DDDS"), "tdd.*resource elements"),
        (build_cell(tdd="DDDSU", special_slot=[10, 2, 4]), "special_slot"),
        (build_cell(special_slot=[6, 4, 4]), "special_slot"),
        (build_cell(quotas={"a": {"min": 0.2, "max": 0.6}}), r"quotas\.a\.max: is in per cent"),
        (build_cell(quotas={"b": {"max": 50}}), r"quotas\.b"),
        (build_cell(quotas={"a": {"min": 60, "max": 50}}), r"quotas\.a"),
        (build_cell(quotas={"a": {"dedicated": 30, "min": 20}}), r"quotas\.a"),
        (
            build_cell(
                ue_keys={"slices": [SLICE, SLICE | {"name": "b"}]}, quotas={"a": {"min": 60}, "b": {"dedicated": 50}}
            ),
            "quotas",
        ),
        (build_cell({"five_qi": 10}), "five_qi"),
        (build_cell({"reliability": 0.999}), "reliability"),
        (build_cell({"latency_ms": 5, "reliability": 99.9}), "reliability"),
        (build_window({"configured_grant": True}), "configured_grant"),
        (build_window(pdcch_period_symbols=2), "pdcch_period_symbols"),
        (build_cell(pdcch_period_symbols=3), "pdcch_period_symbols"),
        (build_cell(pdcch_period_symbols=2, coreset_symbols=3), "coreset_symbols"),
        (build_cell(grant_symbols=[1]), "grant_symbols"),
        (build_cell(preemption=True), "preemption"),
        (build_cell(processing_capability=1, k2_slots=1), "k2_slots"),
        (build_cell(bandwidth_mhz=200, numerology=2, processing_capability=2), "processing_capability"),
        (build_cell(ue_keys={"numerology": 3}), "numerology"),
        (build_cell({"latency_ms": 5, "traffic": {"pattern": "full-buffer"}}), "latency_ms"),
        (build_cell({"traffic": {"pattern": "full-buffer", "rate_mbps": 5}}), "rate_mbps"),
        (build_cell({"traffic": {"rate_mbps": 5, "fps": 30}}), "fps"),
        (build_cell({"traffic": {"period_ms": 2, "rate_mbps": 5}}), "rate_mbps.*period_ms"),
        (build_cell({"traffic": {"period_ms": 2, "pattern": "xr"}}), "period_ms.*xr"),
        (build_cell({"traffic": {"period_ms": 0.001, "packet_bytes": 20_000}}), "period_ms.*limit"),
        (build_cell({"traffic": {"period_ms": 2, "buffer_bytes": 100}}), "buffer_bytes"),
        (build_cell({"traffic": None}), "traffic"),
        (build_cell(ue_keys={"traffic": {"rate_mbps": 1}}), "slices.*traffic"),
        (build_cell(ue_keys={"channel": {"speed_kmh": 3}}), "channel"),
        (build_cell(ue_keys={"channel": {"snr_db": 3, "speed_kmh": 3, "doppler_hz": 50}}), "doppler_hz"),
        (build_cell(ue_keys={"positions_m": [[0, 0]]}), "positions_m"),
        (build_cell(layout={"model": "uma"}), "channel"),
        (build_window(kind="cell"), "window_ms"),
        (build_window(numerology=1), "numerology"),
        (build_window(tdd="DDDSU"), "tdd"),
        (build_window(layout={"model": "uma"}), "layout"),
        (build_window(quotas={"a": {"max": 50}}), "quotas"),
        (build_window({"direction": "up"}), "direction"),
        (build_window({"latency_ms": None}), "latency_ms"),
    ],
)
def test_invalid_or_conflicting_keys_are_rejected_by_name(document, message):
    with pytest.raises(InputError, match=message):
        load_scenario(document)
