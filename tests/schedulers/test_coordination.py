"""Cells that work together: frequency reuse, RSRP reports, what offers and NRQoS-v0 show, and `coordinated`."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import sb3_nr
from sb3_nr._utils.errors import InputError
from sb3_nr.cell.engine import SlotEngine
from sb3_nr.link.layouts.reuse import assign_cell_bands
from sb3_nr.scenario.qos_generator import random_layout
from sb3_nr.schedulers.cell.decision_process.features import FEATURES, NEIGHBOUR_FEATURES

FULL_BUFFER = {"pattern": "full-buffer"}
PRB_COUNT = 51
JOINT_SCHEDULERS = ("coordinated", "learned")


def create_scenario(ues, layout=None, **keys):
    layout = layout or {"model": "umi", "sites": 1, "indoor_share": 0}
    return {"bandwidth_mhz": 20, "numerology": 1, "layout": layout, "ues": ues, **keys}


def create_two_cells(tmp_path, neighbour_loss_db, **keys):
    """Return two cells with one full buffer each, whose UE is `neighbour_loss_db` further from the other cell."""
    path = tmp_path / "losses.csv"
    path.write_text(f"a,b\n80,{80 + neighbour_loss_db}\n{80 + neighbour_loss_db},80\n")
    ues = [{"count_per_cell": 1, "channel": {"fading": "none", "rx_antennas": 1}, "traffic": FULL_BUFFER}]
    return create_scenario(ues, {"coupling_loss": str(path), "power_dbm": 30}, **keys)


def list_used_prbs(scenario, scheduler, tmp_path):
    """Return a row for each UE and PRB of the grants, with the UE's cell."""
    result = sb3_nr.simulate(scenario, scheduler, duration_s=0.05, warmup_s=0, logs=tmp_path / "logs")
    rows = set()
    for grant in pd.read_csv(tmp_path / "logs/grants.csv", dtype=str, keep_default_na=False).itertuples():
        for prb_range in f"{grant.prb_ranges} {grant.hop_prb_ranges}".split():
            first_prb, last_prb = map(int, prb_range.split("-"))
            ue_index = int(grant.ue)
            rows |= {(result.ues[ue_index]["cell"], ue_index, prb) for prb in range(first_prb, last_prb + 1)}
    return pd.DataFrame(rows, columns=["cell", "ue", "prb"])


BOTH_DIRECTIONS = [
    {
        "count_per_cell": 6,
        "slices": [
            {"name": "down", "latency_ms": 20, "traffic": {"rate_mbps": 5}},
            {"name": "up", "direction": "up", "traffic": FULL_BUFFER},
        ],
    }
]


@pytest.mark.parametrize("scheduler", ["pf", "tuned", "learned", "coordinated", lambda offer: 0])
def test_hard_reuse_gives_each_sector_its_own_third(scheduler, tmp_path):
    scenario = create_scenario(BOTH_DIRECTIONS, frequency_reuse={"scheme": "hard", "factor": 3})
    used_prbs = list_used_prbs(scenario, scheduler, tmp_path)
    assert used_prbs.groupby("prb").cell.nunique().tolist() == [1] * PRB_COUNT
    assert used_prbs.groupby("cell").prb.nunique().between(15, 20).all()


@pytest.mark.parametrize("scheduler", ["pf", "coordinated"])
def test_soft_reuse_confines_only_edge_ues(scheduler, tmp_path):
    scenario = create_scenario(BOTH_DIRECTIONS, frequency_reuse={"scheme": "soft", "edge_threshold_db": 8})
    links = SlotEngine(sb3_nr.load_scenario(scenario), 0).gnb.links
    used_prbs = list_used_prbs(scenario, scheduler, tmp_path)
    is_edge = used_prbs.ue.isin(links["ue_index"][links["is_edge"] > 0])
    assert used_prbs[is_edge].cell.nunique() > 1
    assert used_prbs[is_edge].groupby("prb").cell.nunique().max() == 1
    assert used_prbs[~is_edge].groupby("cell").prb.nunique().max() > 40


def test_soft_reuse_boosts_the_edge_band_at_the_same_total_power():
    scenario = create_scenario(BOTH_DIRECTIONS, frequency_reuse={"scheme": "soft", "edge_boost_db": 6})
    gnb = SlotEngine(sb3_nr.load_scenario(scenario), 0).gnb
    powers = gnb.network.dl_power
    assert powers @ gnb.rbg_sizes == pytest.approx([PRB_COUNT] * 3)
    assert 10 * np.log10(powers.max(axis=1) / powers.min(axis=1)) == pytest.approx([6] * 3, abs=1e-4)


def test_hard_reuse_between_two_cells_removes_their_interference(tmp_path):
    """Each cell then has about half of what it would carry alone."""
    isolated, shared, divided = (
        sb3_nr.simulate(create_two_cells(tmp_path, loss_db, frequency_reuse=reuse), "pf", duration_s=0.1)
        for loss_db, reuse in [(200, None), (1, None), (1, {"scheme": "hard", "factor": 2})]
    )
    assert divided.cell["throughput_mbps"] == pytest.approx(isolated.cell["throughput_mbps"] / 2, rel=0.03)
    assert shared.cell["throughput_mbps"] < 0.3 * isolated.cell["throughput_mbps"]


def test_adjacent_cells_of_a_row_get_different_bands():
    layout = {"model": "inf-sh", "site_positions_m": [[20 * index, 0] for index in (3, 0, 5, 1, 4, 2)]}
    layout = sb3_nr.load_scenario(create_scenario(BOTH_DIRECTIONS, layout | {"site_distance_m": 20})).layout
    band_indices = assign_cell_bands(layout, 2)[np.argsort([x_m for x_m, _ in layout.site_positions_m])]
    assert (np.diff(band_indices) != 0).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layout": None, "ues": [{"mcs": 9, "traffic": FULL_BUFFER}]}, "at least 2 cells"),
        ({"frequency_reuse": {"scheme": "hard", "factor": 8}}, "factor"),
        ({"frequency_reuse": {"scheme": "hard", "edge_boost_db": 6}}, "only to `scheme: soft`"),
        ({"bandwidth_mhz": 5, "frequency_reuse": {"scheme": "hard", "factor": 7}}, "at most 5 bands"),
    ],
)
def test_invalid_reuse_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        sb3_nr.load_scenario(create_scenario(BOTH_DIRECTIONS, frequency_reuse={"scheme": "hard"}) | keys)


def test_rsrp_reports_name_eight_neighbours_with_an_error():
    engine = SlotEngine(sb3_nr.load_scenario("uma-7"), 0)
    snrs_db = 10 * np.log10(engine.gnb.network.reported_snrs)
    losses_db = engine.geometry.coupling_loss_db[engine.gnb.links["ue_index"]]
    serving_snrs_db = snrs_db[np.arange(len(snrs_db)), engine.gnb.links["cell_index"]]
    errors_db = (snrs_db - serving_snrs_db[:, None]) - (losses_db.min(axis=1, keepdims=True) - losses_db)
    strongest_errors_db = np.take_along_axis(errors_db, losses_db.argsort(axis=1)[:, 1:4], axis=1)
    assert 1.3 < strongest_errors_db.std() < 1.8
    assert abs(strongest_errors_db.mean()) < 0.3
    assert max(len(np.unique(row)) for row in snrs_db) == 10  # the serving cell, eight neighbours, and the others


def test_offer_shows_what_a_grant_would_suffer_and_cause(tmp_path):
    offers = []

    def record_offer(offer):
        offers.append(offer)
        return 0

    sb3_nr.simulate(create_two_cells(tmp_path, 10), record_offer, duration_s=0.05, warmup_s=0)
    first_offers = [offer for offer in offers if offer.slot > 50 and not offer.cell_usage.any()]
    second_offers = [offer for offer in offers if offer.slot > 50 and offer.cell_usage[1 - offer.cell].all()]
    assert {offer.cell for offer in first_offers} == {offer.cell for offer in second_offers} == {0, 1}
    assert not any(offer.interference_db[0] or offer.neighbour_loss_bits[0] for offer in first_offers)
    for offer in second_offers:
        neighbour_snr = 10 ** (offer.cell_snr_db[0, 1 - offer.cell] / 10)
        assert offer.interference_db[0] == pytest.approx(10 * np.log10(1 + neighbour_snr), abs=1e-3)
        assert offer.neighbour_loss_bits[0] > 0
    assert offers[-1].cell_snr_db[0, offers[-1].cell] - offers[-1].interference_db[0] == pytest.approx(10, abs=4)


@pytest.mark.parametrize(("joint", "expected_cell_sets"), [(False, [{0}, {1}, {2}]), (True, [{0, 1, 2}])])
def test_a_joint_class_has_one_instance_for_all_cells(joint, expected_cell_sets):
    cell_sets = []

    class Scheduler:
        def __init__(self):
            self.cell_indices = set()
            cell_sets.append(self.cell_indices)

        def __call__(self, offer):
            self.cell_indices.add(offer.cell)
            return 0

    Scheduler.joint = joint
    sb3_nr.simulate(create_scenario(BOTH_DIRECTIONS), Scheduler, duration_s=0.01, warmup_s=0)
    assert [cell_indices for cell_indices in cell_sets if cell_indices] == expected_cell_sets


def test_an_agent_that_mutes_wherever_another_cell_would_lose_avoids_all_interference(tmp_path):
    columns = {name: index for index, name in enumerate(FEATURES | NEIGHBOUR_FEATURES)}

    def run_episode(is_muting):
        env = gym.make("NRQoS-v0", scenario=create_two_cells(tmp_path, 1), neighbours=True, episode_slots=200)
        observation, _ = env.reset(seed=0)
        max_interference = 0.0
        is_truncated = False
        while not is_truncated:
            rows = observation["candidates"][observation["action_mask"] > 0]
            action = len(rows) // 2 if rows[0, columns["is_mcs"]] else 0
            if is_muting and rows[-1, columns["is_mute"]] and rows[-1, columns["neighbour_loss"]] > 0:
                action = len(rows) - 1
                assert env.unwrapped.row_flows[action] == -1
            max_interference = max(max_interference, rows[action, columns["interference"]] * rows[0, columns["is_mcs"]])
            observation, _, _, is_truncated, info = env.step(action)
        return max_interference, info["figures"]["delivered_bits"].sum()

    interference, delivered_bits = run_episode(is_muting=False)
    muted_interference, muted_delivered_bits = run_episode(is_muting=True)
    assert muted_interference == 0 < interference
    assert muted_delivered_bits > delivered_bits


@pytest.mark.parametrize(("neighbour_loss_db", "expected_fraction"), [(1, 0.5), (200, 1.0)])
@pytest.mark.parametrize("scheduler", JOINT_SCHEDULERS)
def test_joint_plan_shares_prbs_only_between_cells_that_do_not_interfere(
    scheduler, neighbour_loss_db, expected_fraction, tmp_path
):
    scenario = create_two_cells(tmp_path, neighbour_loss_db)
    result = sb3_nr.simulate(scenario, scheduler, duration_s=0.2)
    assert result.cell["prb_share"] == pytest.approx(expected_fraction, abs=0.05)
    assert result.flows[0]["throughput_mbps"] == pytest.approx(result.flows[1]["throughput_mbps"], rel=0.1)


def test_coordinated_is_tuned_in_a_single_cell():
    coordinated, tuned = (sb3_nr.simulate("three-slices", name, duration_s=0.1) for name in ("coordinated", "tuned"))
    assert coordinated.flows == tuned.flows


def test_joint_plan_meets_the_slas_at_a_load_at_which_independent_cells_fail():
    scenario = random_layout(4, "tune")
    met_shares = {
        name: sb3_nr.simulate(scenario, name, duration_s=0.5, load=1.5).cell["sla_met_share"]
        for name in (*JOINT_SCHEDULERS, "tuned", "m-lwdf")
    }
    assert min(met_shares[name] for name in JOINT_SCHEDULERS) > 0.9
    assert max(met_shares["tuned"], met_shares["m-lwdf"]) < 0.75


def test_coordinated_serves_a_weak_uplink_beside_a_strong_interferer(tmp_path):
    """The weak UE has an SNR of about 1 dB in one PRB, and the other cell's UE arrives 15 dB stronger."""
    path = tmp_path / "losses.csv"
    path.write_text("a,b\n135,200\n92,90\n")
    sla = {"direction": "up", "latency_ms": 50, "traffic": {"period_ms": 20, "packet_bytes": 20}}
    ues = [{"count_per_cell": 1, "channel": {"fading": "none", "rx_antennas": 1}, "slices": [sla]}]
    result = sb3_nr.simulate(create_scenario(ues, {"coupling_loss": str(path)}), "coordinated", duration_s=0.3)
    assert result.cell["met"]


@pytest.mark.parametrize("scheduler", JOINT_SCHEDULERS)
def test_minimum_quota_holds_whatever_the_neighbours_lose(scheduler, tmp_path):
    """Without a quota, the two cells would divide the PRBs between them."""
    scenario = create_two_cells(tmp_path, 1)
    slice_name = sb3_nr.load_scenario(scenario).slice_names[0]
    result = sb3_nr.simulate(scenario | {"quotas": {slice_name: {"min": 80}}}, scheduler, duration_s=0.1)
    assert result.cell["prb_share"] > 0.78


@pytest.mark.parametrize("scheduler", JOINT_SCHEDULERS)
def test_joint_plan_beats_independent_cells_with_wideband_reports_and_a_long_tdd_period(scheduler):
    """A frame has time for only one retransmission, and no report shows which RBGs are in a fade."""
    slices = [{"latency_ms": 10, "traffic": {"pattern": "xr", "rate_mbps": 0.55}}]
    ues = [{"count_per_cell": 8, "channel": {"speed_kmh": 3}, "slices": slices}]
    scenario = create_scenario(ues, {"model": "inf-dh", "sites": 12}, tdd="DDDDDDDSUU", cqi_report="wideband")
    joint = sb3_nr.simulate(scenario, scheduler, duration_s=0.5).cell
    independent = sb3_nr.simulate(scenario | {"target_bler": 0.03}, "m-lwdf", duration_s=0.5).cell
    assert joint["late_share"] < min(independent["late_share"] / 4, 0.005)
