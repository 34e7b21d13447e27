"""Runs with `gnb_array`: rank adaptation, beams and interference in the engine, under all schedulers and envs."""

import copy

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import sb3_nr
from sb3_nr import InputError, load_scenario, simulate
from sb3_nr.cell.factory import create_engine

FULL_BUFFER = {"pattern": "full-buffer"}
MACRO_ARRAY = {"rows": 8, "columns": 8, "port_rows": 2}
BOTH_DIRECTIONS = [
    {"name": "down", "latency_ms": 20, "traffic": {"rate_mbps": 30}},
    {"name": "up", "direction": "up", "latency_ms": 40, "traffic": {"rate_mbps": 4}},
]


def make_scenario(array=MACRO_ARRAY, layout=None, ue=None, **keys):
    """Return one site of three cells, each with two UEs of four antennas."""
    group = {"count_per_cell": 2, "channel": {"rx_antennas": 4, "speed_kmh": 30}, "mcs_table": 2} | (ue or {})
    return {
        "bandwidth_mhz": 20,
        "numerology": 1,
        "layout": layout or {"model": "uma", "sites": 1, "site_distance_m": 200, "carrier_ghz": 4},
        "gnb_array": array,
        "ues": [group if "slices" in group else {"traffic": FULL_BUFFER} | group],
        **keys,
    }


def simulate_briefly(scenario, scheduler="pf", **options):
    return simulate(scenario, scheduler, **{"duration_s": 0.1, "warmup_s": 0.05} | options)


def test_ranks_adapt_and_a_retransmission_keeps_its_rank(tmp_path):
    result = simulate_briefly(make_scenario(ue={"count_per_cell": 4}), duration_s=0.3, logs=tmp_path)
    grants = pd.read_csv(tmp_path / "grants.csv")
    assert set(grants.layers) == {1, 2, 3, 4}
    previous_layers = grants.groupby(["ue", "process"]).layers.shift()
    is_retx = (grants.transmission > 1) & previous_layers.notna()
    assert is_retx.sum() > 50
    assert (grants.layers == previous_layers)[is_retx].all()
    mean_ranks = grants[grants.transmission == 1].groupby("ue").layers.mean()
    assert [row["mean_rank"] for row in result.ues] == pytest.approx(mean_ranks.tolist(), abs=0.02)


@pytest.mark.parametrize(
    ("array", "ue", "rank"),
    [
        (MACRO_ARRAY, {"channel": {"rx_antennas": 1}}, 1),
        ({"rows": 4, "columns": 1, "polarizations": 1, "port_rows": 1}, {}, 1),
        (MACRO_ARRAY, {"layers": 3}, 3),
        (None, {"layers": 2}, 2),
    ],
)
def test_rank_is_fixed_by_one_antenna_or_by_layers(array, ue, rank):
    result = simulate_briefly(make_scenario(array, ue=ue))
    assert {row["mean_rank"] for row in result.ues} == {rank}
    assert result.cell["throughput_mbps"] > 20


@pytest.mark.parametrize("direction", ["down", "up"])
def test_reports_show_the_array_gain_in_line_of_sight(direction):
    """Eight times the ports give 9 dB more, to within a CQI step."""
    layout = {"model": "umi", "sites": 1, "sectors": 1, "indoor_share": 0, "power_dbm": -10, "shadowing": False}
    layout |= {"uplink_p0_dbm": -120, "uplink_alpha": 1}
    slices = [{"direction": direction, "traffic": FULL_BUFFER}]
    ue = {
        "count_per_cell": None,
        "positions_m": [[17, 0]],
        "layers": 1,
        "channel": {"fading": "none"},
        "slices": slices,
    }
    sinrs_db = []
    for columns in (2, 16):
        engine = create_engine(load_scenario(make_scenario({"rows": 1, "columns": columns}, layout, ue)), seed=0)
        engine.advance_to_occasion(1)
        sinrs_db.append(engine.gnb.links["mean_sinr_db"][0])
    assert sinrs_db[1] - sinrs_db[0] == pytest.approx(9, abs=2)


def test_interference_follows_the_neighbours_beam():
    """A UE between two sites loses its rate only while the other site serves a UE in the same direction."""
    layout = {"model": "umi", "site_positions_m": [[0, 0], [0, 30]], "sectors": 1, "indoor_share": 0}
    layout |= {"site_height_m": 1.5, "shadowing": False}
    ue = {"count_per_cell": None, "count": 2, "channel": {"fading": "none", "rx_antennas": 1}}
    array = {"rows": 1, "columns": 16, "polarizations": 1}

    def get_rate_mbps(neighbour_position_m):
        positions_m = [[9, 14], neighbour_position_m]
        result = simulate_briefly(make_scenario(array, layout, ue | {"positions_m": positions_m}))
        assert [row["cell"] for row in result.ues] == [0, 1]
        return result.ues[0]["throughput_mbps"]

    assert get_rate_mbps([10, 30]) > 3 * get_rate_mbps([4.5, 22])


def test_report_describes_the_channel_of_its_measurement_slot():
    beams = []
    for delay_slots in (0, 20):
        scenario = make_scenario(layout={"model": "umi", "sites": 1, "sectors": 1}, cqi_delay_slots=delay_slots)
        engine = create_engine(load_scenario(scenario | {"cqi_period_slots": 1}), seed=0)
        beams.append([])
        for slot in range(1, 61):
            engine.run_until(lambda gnb, grants: None, slot)
            beams[-1].append(engine.gnb.links[["layers", "beam_index"]].tolist())
    assert beams[1][20:] == beams[0][:40] != beams[0][20:]


@pytest.mark.parametrize("scheduler", ["pf", "tuned", "learned"])
def test_scheduler_serves_both_directions(scheduler):
    result = simulate_briefly(make_scenario(ue={"slices": BOTH_DIRECTIONS}, tdd="DDDSU"), scheduler, duration_s=0.2)
    for row in result.slices:
        assert row["throughput_mbps"] > 0.8 * row["offered_mbps"]


def test_mini_slots_and_configured_grants_work_with_changing_ranks(tmp_path):
    control = {"latency_ms": 2, "configured_grant": True, "traffic": {"period_ms": 2, "packet_bytes": 32}}
    slices = [
        control | {"name": "command"},
        control | {"name": "status", "direction": "up"},
        {"name": "bulk", "traffic": {"rate_mbps": 20}},
    ]
    result = simulate_briefly(make_scenario(ue={"slices": slices}, pdcch_period_symbols=2), logs=tmp_path)
    assert pd.read_csv(tmp_path / "grants.csv").layers.nunique() > 2
    assert all(row["throughput_mbps"] > 0.9 * row["offered_mbps"] for row in result.slices)


@pytest.mark.parametrize("model", ["umi", "inh", "inf-sh", "inf-dh", None])
def test_array_raises_the_throughput_in_every_layout(model, tmp_path):
    layout = {"model": model, "sites": 3}
    if model is None:
        losses_db = np.random.default_rng(0).uniform(90, 110, (40, 3))
        pd.DataFrame(losses_db, columns=["a", "b", "c"]).to_csv(tmp_path / "losses.csv", index=False)
        layout = {"coupling_loss": str(tmp_path / "losses.csv")}
    ue = {"channel": {"rx_antennas": 4, "speed_kmh": 3}}
    rates_mbps = [
        simulate_briefly(make_scenario(array, layout, ue)).cell["throughput_mbps"] for array in (None, MACRO_ARRAY)
    ]
    assert rates_mbps[1] > 1.3 * rates_mbps[0]


def test_user_scheduler_sees_the_rank(tmp_path):
    offered_ranks = {}

    def serve_first(offer):
        offered_ranks[offer.slot, offer.ues[0]] = offer.layers[0]
        return 0

    simulate_briefly(make_scenario(), serve_first, duration_s=0.03, warmup_s=0, logs=tmp_path)
    grants = pd.read_csv(tmp_path / "grants.csv").query("transmission == 1")
    assert grants.layers.nunique() > 1
    assert [offered_ranks[round(2 * row.start_ms), row.ue] for row in grants.itertuples()] == grants.layers.tolist()


def test_envs_step_with_an_array():
    scenario = make_scenario(ue={"slices": BOTH_DIRECTIONS})
    env = sb3_nr.RankObservation(gym.make("NRQoS-v0", scenario=scenario))
    env.reset(seed=0)
    observed_ranks = set()
    for _ in range(200):
        observation, *_ = env.step(0)
        assert observation in env.observation_space
        ranks = 4 * observation["candidates"][:, -1]
        assert np.array_equal(ranks > 0, observation["action_mask"])
        assert set(ranks) - {0} <= set(env.unwrapped.view.links["layers"])
        observed_ranks |= set(ranks)
    assert len(observed_ranks) > 2
    assert copy.deepcopy(env).step(0)[1] == env.step(0)[1]

    for env_id in ("NRQoS-v0", "NRQuota-v0"):
        envs = gym.make_vec(env_id, 2, scenario=scenario)
        envs.reset(seed=0)
        rewards = [envs.step(np.zeros(envs.action_space.shape, int))[1] for _ in range(5)]
        assert np.isfinite(rewards).all()
        envs.close()


def test_adding_ues_changes_no_other_ues_paths():
    def get_paths(counts):
        scenario = make_scenario(layout={"model": "uma", "sites": 7})
        scenario["ues"] = [scenario["ues"][0] | {"count_per_cell": None, "count": count} for count in counts]
        return create_engine(load_scenario(scenario), seed=0).geometry.paths

    assert np.array_equal(get_paths([5, 3])[[0, 1, 5, 6]], get_paths([2, 2]))


def test_ues_in_cars_have_the_cars_speed_and_loss():
    layout = {"model": "uma", "sites": 1, "carrier_ghz": 4, "indoor_share": 0.5, "shadowing": False}
    ue = {"count_per_cell": None, "count": 20, "channel": {"speed_kmh": 3}}
    street, cars = (
        create_engine(load_scenario(make_scenario(layout=layout | keys, ue=ue)), seed=0)
        for keys in ({}, {"car_speed_kmh": 30})
    )
    is_indoor = cars.geometry.is_indoor
    assert cars.geometry.serving_loss_db - street.geometry.serving_loss_db == pytest.approx(np.where(is_indoor, 0, 9))
    channels = cars._sim.array.channels
    max_dopplers_hz = np.abs(channels.dopplers_hz[channels.pair_indices]).max(axis=(1, 2))
    assert np.all(max_dopplers_hz <= np.where(is_indoor, 11.2, 112))
    assert np.all(max_dopplers_hz[~is_indoor] > 40)


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (make_scenario(ue={"count_per_cell": None}) | {"layout": None}, "gnb_array needs a layout"),
        (make_scenario(None, ue={"layers": "auto"}), "`auto` needs a gnb_array"),
        (make_scenario(ue={"layers": 5}), "must be `auto` or a whole number from 1 to 4"),
        (make_scenario({"rows": 1, "columns": 1}, ue={"layers": 4}), "at most the 2 ports"),
        (make_scenario({"rows": 8, "columns": 8, "port_rows": 3}), "must divide rows=8"),
        (make_scenario({"rows": 8, "columns": 8, "port_rows": 8}), "128 ports, and the limit is 64"),
        (make_scenario(ue={"channel": {"delay_spread_ns": 30}}), "the layout's model sets it"),
    ],
)
def test_impossible_array_is_refused(scenario, message):
    with pytest.raises(InputError, match=message):
        load_scenario(scenario)


def test_layers_default_follows_the_array():
    scenario = load_scenario(make_scenario())
    assert scenario.ues[0].layers == "auto"
    assert scenario.model_copy(update={"gnb_array": None}).ues[0].layers == 1
    assert sb3_nr.load_scenario(scenario.model_dump(exclude_unset=True)) == scenario
