"""`sb3-nr reproduce slicing`."""

import pandas as pd
import pytest

import sb3_nr
from sb3_nr.evaluation.campaign import Campaign
from sb3_nr.masked_dqn import MaskedPolicy
from sb3_nr.papers import slicing
from sb3_nr.papers.slicing_claims import PUBLISHED_AGENT, REPAIRED_AGENT, check_claims
from sb3_nr.papers.slicing_experiments import BANDS, SHARED_RATES, build_scaled_cell, compute_cell_peak_rate_mbps


def read_min_missed_slas(path):
    return pd.read_csv(path).groupby(["configuration", "rates", "ues"]).slas_missed.min()


def test_repaired_agent_meets_every_sla_and_results_respect_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(slicing, "BANDS", {bandwidth_mhz: BANDS[bandwidth_mhz] for bandwidth_mhz in (20, 400)})
    campaign = Campaign(tmp_path, workers=1)
    budget = slicing.Budget(
        repaired_seeds=(1, 0, 0),
        published_seeds=(1, 0, 0),
        published_episodes=2,
        random_episodes=3,
        traffic_s=0.03,
        solver_limit_s=0.01,
    )
    training_outcomes = slicing.train_agents(campaign, budget, seed=0)
    report = slicing.run_experiments(campaign, training_outcomes, budget, seed=0)
    assert report.failures == []
    assert {f"figure{number}.png" for number in (1, 2, 3, 5)} <= set(report.files)

    models = [sb3_nr.MaskedDQN.load(path) for path in tmp_path.rglob("NRSlice*-v0.zip")]
    assert [(type(model.policy), model.policy.net_arch) for model in models] == [(MaskedPolicy, [64, 64])] * 2
    success_rates = pd.read_csv(tmp_path / "episodes.csv").groupby("scheduler").success_share
    assert success_rates.get_group(REPAIRED_AGENT).tolist() == [1, 1, 1]
    assert success_rates.min()[PUBLISHED_AGENT] == 0
    assert [claim.holds for claim in report.claims if claim.paper == "Every latency ratio is 1"] == [False, True]

    window_bounds = pd.read_csv(tmp_path / "window_bounds.csv")
    windows = pd.read_csv(tmp_path / "windows.csv").merge(window_bounds, on=["configuration", "switching"])
    assert (windows.headroom <= windows.headroom_bound).all()
    assert (windows.throughput_mbps <= windows.throughput_bound_mbps).all()

    missed_slas = read_min_missed_slas(tmp_path / "scaling.csv")
    missed_sla_bounds = read_min_missed_slas(tmp_path / "scaling_bounds.csv")
    assert (missed_slas >= missed_sla_bounds).all()
    # The first 0.125 ms has 264 PRBs, and 1 Mbit/s takes 3 of them at MCS 16, so 88 UEs fit.
    assert missed_sla_bounds[7, SHARED_RATES][[88, 92]].tolist() == [0, 4]

    traffic = pd.read_csv(tmp_path / "traffic.csv")
    assert traffic.buffer_bound_kbit.any()
    assert (traffic.buffer_bound_kbit <= traffic.buffer_kbit + 1e-6).all()


def test_peak_rate_follows_ts_38306_at_cell_mcs():
    # 106 PRBs of 64QAM give 85.07 Mbit/s at a code rate of 948/1024, and MCS 26 has 873/1024.
    expected_mbps = 85.07 * 873 / 948
    assert compute_cell_peak_rate_mbps(sb3_nr.load_scenario("paper-2")) == pytest.approx(expected_mbps, rel=1e-3)


def test_shared_rates_keep_total_embb_rate_and_per_ue_urllc_rate():
    ue_count = 26
    embb_sla, urllc_sla = build_scaled_cell(4, ue_count, SHARED_RATES).ues[0].slices
    assert ue_count * embb_sla.rate_mbps == pytest.approx(10 * 13)  # Configuration 4 has 10 UEs at 13 Mbit/s.
    assert urllc_sla.rate_mbps == pytest.approx(0.7)


# The paper states that configuration 4 serves 26 UEs.
@pytest.mark.parametrize(("failing_ue_count", "expected_verdict"), [(10, "fails"), (26, "fails"), (28, "differs")])
def test_ue_count_claim_requires_every_seed_and_every_smaller_count(failing_ue_count, expected_verdict):
    rows = [
        {
            "scheduler": REPAIRED_AGENT,
            "switching": True,
            "configuration": 4,
            "rates": SHARED_RATES,
            "ues": ue_count,
            "slas_missed": int(training_seed == 1 and ue_count == failing_ue_count),
        }
        for ue_count in range(2, 40, 2)
        for training_seed in range(3)
    ]
    claims = check_claims({"scaling": pd.DataFrame(rows)})
    assert [claim.verdict for claim in claims if claim.source == "Fig. 5"] == [expected_verdict]
