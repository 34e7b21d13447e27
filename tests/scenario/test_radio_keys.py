"""The keys of a scenario that describe the radio: their dependent defaults, and combinations that no radio can have."""

import pytest

from sb3_nr import InputError, load_scenario

TRAFFIC = {"rate_mbps": 1}


def build_cell(ue_keys=None, channel_keys=None, **cell_keys):
    group = {"channel": {"snr_db": 9} | (channel_keys or {}), "traffic": TRAFFIC} | (ue_keys or {})
    return {"bandwidth_mhz": 20, "numerology": 1, "ues": [group]} | cell_keys


def build_layout(layout_keys=None, ue_keys=None, **cell_keys):
    layout = {"model": "umi", "sites": 1} | (layout_keys or {})
    return build_cell({"channel": {}} | (ue_keys or {}), layout=layout, **cell_keys)


@pytest.mark.parametrize(
    ("document", "carrier_ghz", "frequency_range", "prb_count"),
    [
        (build_layout(), 6, 1, 51),
        (build_layout({"model": "inf-sh"}), 3.5, 1, 51),
        (build_layout(bandwidth_mhz=400, numerology=3), 28, 2, 264),
        (build_layout(bandwidth_mhz=100, numerology=2, frequency_range=2), 28, 2, 132),
        (build_layout({"carrier_ghz": 7.125}, bandwidth_mhz=100, numerology=2), 7.125, 1, 135),
        (build_layout({"carrier_ghz": 39}, bandwidth_mhz=100, numerology=2), 39, 2, 132),
        (build_layout({"carrier_ghz": 60}, bandwidth_mhz=100, numerology=3), 60, 2, 66),
    ],
)
def test_carrier_frequency_and_frequency_range_agree(document, carrier_ghz, frequency_range, prb_count):
    scenario = load_scenario(document)
    dumps = (scenario.model_dump(), scenario.model_dump(exclude_unset=True))
    for copy in (scenario, scenario.with_count(0, 2), *map(load_scenario, dumps)):
        assert copy.carrier_ghz == copy.layout.deployment.carrier_ghz == carrier_ghz
        assert copy.resolved_frequency_range == frequency_range
        assert copy.get_prb_count(copy.numerology) == prb_count


def test_dependent_defaults_follow_a_changed_key():
    fr2_scenario = load_scenario(build_layout(ue_keys={"layers": 3}, bandwidth_mhz=400, numerology=3))
    assert fr2_scenario.model_copy(update={"bandwidth_mhz": 20, "numerology": 1}).carrier_ghz == 6
    assert fr2_scenario.ues[0].model_copy(update={"layers": 4}).channel.rx_antennas == 4


@pytest.mark.parametrize(
    ("layers", "channel_keys", "antenna_count", "diversity_order"),
    [(1, {}, 2, 2), (2, {}, 2, 1), (4, {}, 4, 1), (2, {"rx_antennas": 4}, 4, 3), (1, {"rx_antennas": 1}, 1, 1)],
)
def test_each_further_layer_costs_one_order_of_diversity(layers, channel_keys, antenna_count, diversity_order):
    (group,) = load_scenario(build_cell({"layers": layers}, channel_keys)).ues
    assert (group.channel.rx_antennas, group.diversity_order) == (antenna_count, diversity_order)


def test_count_per_cell_is_the_unit_of_with_count():
    scenario = load_scenario(build_layout({"sites": 7}, {"count_per_cell": 10}))
    assert len(scenario.ue_groups) == len(scenario.flows) == 210
    assert scenario.get_max_count(0) == 1024 // 21
    assert len(scenario.with_count(0, 3).ue_groups) == 63
    assert len(load_scenario(build_cell({"count_per_cell": 10})).ue_groups) == 10
    with pytest.raises(InputError, match=r"count_per_cell.*48"):
        scenario.with_count(0, 49)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (build_cell({"layers": 2}, {"rx_antennas": 1}), "layers=2.*rx_antennas is 1"),
        (build_cell({"layers": 5}), "layers"),
        (build_layout({"carrier_ghz": 3.5}, bandwidth_mhz=400, numerology=3), "carrier_ghz.*range 1.*not 400"),
        (build_layout({"carrier_ghz": 28}), "carrier_ghz.*range 2.*not 20"),
        (build_layout({"carrier_ghz": 28}, bandwidth_mhz=100), "carrier_ghz.*numerology.*not 1"),
        (build_layout({"carrier_ghz": 28}, bandwidth_mhz=100, frequency_range=1), "carrier_ghz.*frequency_range is 1"),
        (build_layout({"carrier_ghz": 60}, bandwidth_mhz=100, numerology=2), "carrier_ghz.*range 2-2.*not 2"),
        (build_layout({"carrier_ghz": 15}), "carrier_ghz.*not 15"),
        (build_layout({"carrier_ghz": 90}, bandwidth_mhz=400, numerology=3), "carrier_ghz.*not 90"),
        (build_layout({"carrier_ghz": "high"}), "carrier_ghz"),
        (build_layout(bandwidth_mhz="wide"), "bandwidth_mhz"),
        (build_cell(tdd="DDDSU", special_slot=[12, 0, 2]), "special_slot.*guard"),
        (build_cell(channel_keys={"doppler_hz": 2001}, numerology=0), "doppler_hz.*2,000 Hz"),
        (build_cell(channel_keys={"speed_kmh": 400}, bandwidth_mhz=200, numerology=2), "speed_kmh.*8,000 Hz"),
        (build_cell(channel_keys={"delay_spread_ns": 5000}), "delay_spread_ns.*4,687"),
        (build_layout(ue_keys={"count": 4, "count_per_cell": 2}), "count.*count_per_cell"),
        (build_layout(ue_keys={"count_per_cell": 2, "positions_m": [[0, 50]]}), "positions_m.*count_per_cell"),
        (build_layout({"sites": 19}, {"count_per_cell": 18}), "1,026 UEs"),
        (build_layout({"hall_m": [50, 50]}), "hall_m.*umi"),
        (build_layout({"model": "inh", "sites": 4, "site_distance_m": 60, "hall_m": [50, 50]}), "do not fit"),
        (build_layout({"model": "inh", "site_positions_m": [[60, 5]], "hall_m": [50, 50]}), "site_positions_m.*hall"),
        (build_layout({"model": "inh", "hall_m": [50, 50]}, {"positions_m": [[5, -1]]}), "positions_m.*hall"),
        (build_layout(ue_keys={"positions_m": [[5, 50, -2]]}), "positions_m.*height"),
        (build_layout({"model": None}), "model and coupling_loss"),
    ],
)
def test_impossible_radio_is_rejected_by_name(document, message):
    with pytest.raises(InputError, match=message):
        load_scenario(document)


@pytest.mark.parametrize(
    "document",
    [
        build_cell(channel_keys={"speed_kmh": 500}, numerology=0),  # the mobility target of IMT-2020
        # The longest delay spread of TR 38.901 Table 7.7.3-1, on the shortest cyclic prefix
        build_cell(channel_keys={"delay_spread_ns": 1000}, bandwidth_mhz=400, numerology=3),
        build_cell(tdd="DSU", special_slot=[13, 1, 0]),
    ],
)
def test_unusual_radio_is_accepted(document):
    assert len(load_scenario(document).flows) == 1
