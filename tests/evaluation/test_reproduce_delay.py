"""`sb3-nr reproduce delay`."""

import csv

import gymnasium as gym
import numpy as np
import pytest

from sb3_nr import RecurrentDQN, pretrained
from sb3_nr.cell.delay import evaluate
from sb3_nr.envs.delay import RunningMeanReward
from sb3_nr.evaluation.campaign import Campaign
from sb3_nr.papers import delay
from sb3_nr.papers.delay_claims import check_claims
from sb3_nr.papers.delay_results import CLASSICAL_SCHEDULERS, RECURRENT_AGENT, DelayResults

# Indices into the list of claims.
REWARD_PEAK_CLAIM = 1
MEAN_DELAY_CLAIM = 2  # The paper states 0.4049.
LOWEST_DELAY_CLAIM = 3  # Among the paper's four schedulers.
MAX_CQI_RATIO_CLAIM = 5  # The paper states 3.5.
MAIN_CLAIM = -1  # The agent has a lower delay than every baseline.


def test_pretrained_model_is_near_optimum():
    assert evaluate(RecurrentDQN.load(pretrained("NRDelay-v0")))["mean"].mean() <= 0.13


def test_final_running_mean_reward_is_negative_mean_delay():
    step_count = 30
    env = RunningMeanReward(gym.make("NRDelay-v0", episode_steps=step_count))
    for seed in (0, 1):
        env.reset(seed=seed)
        for _ in range(step_count):
            _, reward, _, _, info = env.step(5)
        assert reward == pytest.approx(-info["metrics"]["delay/mean"])


def test_undertrained_agents_fail_mean_delay_claim(tmp_path, monkeypatch):
    monkeypatch.setattr(delay, "_ZOO_ARGS", (*delay._ZOO_ARGS, "-n", "1200"))
    monkeypatch.setattr(delay, "TEST_EPISODE_COUNT", 20)
    report = delay.run_reproduction(Campaign(tmp_path, workers=1), quick=True)
    holds_by_statement = {claim.paper: claim.holds for claim in report.claims}
    assert report.failures == []
    assert holds_by_statement["The agent's mean delay is 0.4049"] is False
    assert holds_by_statement["Max-CQI has the highest throughput"] is True
    assert {"figure5.png", "figure6.png", "training.csv", "report.md"} <= {path.name for path in tmp_path.iterdir()}
    with (tmp_path / "test.csv").open() as file:
        pf_delays = [float(row["delay_mean"]) for row in csv.DictReader(file) if row["scheduler"] == "PF"]
    assert pf_delays == evaluate("pf", n_episodes=20)["mean"].tolist()


def make_metrics(mean):
    """Return the metrics of two test episodes, all with this mean."""
    return dict.fromkeys(("mean", "throughput", "queue_mean"), np.array([0.99, 1.01]) * mean)


def compute_verdicts(agent_delays):
    """Return each claim's verdict for an agent with these mean delays, one for each training seed.

    EXP/PF has a delay of 0.2, and every other scheduler has 0.6. The agent's reward peaks at episode 150.
    """
    test_metrics = {label: {None: make_metrics(0.6)} for label in CLASSICAL_SCHEDULERS}
    test_metrics["EXP/PF"] = {None: make_metrics(0.2)}
    test_metrics[RECURRENT_AGENT] = {seed: make_metrics(mean) for seed, mean in enumerate(agent_delays)}
    training_curves = {RECURRENT_AGENT: {0: {"episode_rewards": -np.abs(np.arange(200.0) - 150)}}}
    return [claim.verdict for claim in check_claims(DelayResults(training_curves, test_metrics))]


def test_claims_hold_for_agent_with_low_delay_on_every_seed():
    verdicts = compute_verdicts([0.12, 0.13, 0.12])
    assert verdicts[REWARD_PEAK_CLAIM] == "holds"
    assert verdicts[LOWEST_DELAY_CLAIM] == "holds"
    assert verdicts[MAIN_CLAIM] == "holds"


def test_claims_depend_on_worst_seed_and_best_baseline():
    verdicts = compute_verdicts([0.3, 0.3, 0.45])
    assert verdicts[MEAN_DELAY_CLAIM] == "fails"
    assert verdicts[LOWEST_DELAY_CLAIM] == "holds"
    assert verdicts[MAIN_CLAIM] == "fails"


@pytest.mark.parametrize(("agent_delay", "expected_verdict"), [(0.2, "differs"), (0.42, "holds"), (0.55, "fails")])
def test_mean_delay_claim_holds_only_near_paper_value(agent_delay, expected_verdict):
    assert compute_verdicts([agent_delay])[MEAN_DELAY_CLAIM] == expected_verdict


@pytest.mark.parametrize(
    ("agent_delay", "expected_verdict"), [(0.06, "differs"), (0.17, "holds"), (0.4, "differs"), (0.7, "fails")]
)
def test_max_cqi_ratio_claim_holds_only_near_paper_value(agent_delay, expected_verdict):
    assert compute_verdicts([agent_delay])[MAX_CQI_RATIO_CLAIM] == expected_verdict
