"""Check the delay paper's claims against the reproduction's results."""

import numpy as np

from sb3_nr.evaluation.report import Claim
from sb3_nr.papers.delay_results import (
    ADDED_BASELINES,
    CLASSICAL_SCHEDULERS,
    PAPER_BASELINES,
    RECURRENT_AGENT,
    DelayResults,
)

# The values that the paper states.
PAPER_MEAN_DELAY = 0.4049
_PAPER_CONVERGENCE_EPISODE = 100
_PAPER_PEAK_EPISODE = 150
_PAPER_DELAY_RATIO = 3.5  # Max-CQI's mean delay divided by the agent's.
_PAPER_QUEUE_RATIO = 9  # The same for the mean queue length.

# The criteria by which the claims are checked.
_RELATIVE_TOLERANCE = 0.25
_EPISODE_TOLERANCE = 25
_SMOOTHING_EPISODES = 20
_CONVERGED_GAIN_FRACTION = 0.9  # The reward has converged once it has made this fraction of its total improvement.
_MIN_PF_THROUGHPUT_FRACTION = 0.98  # Of max-CQI's throughput.
_MIN_AGENT_THROUGHPUT_FRACTION = 0.9
CRITERIA = (
    "A numerical claim holds if our value is within 25% of the paper's, and differs if it agrees only qualitatively. "
    "The tolerance is 25 episodes for 'about', 2% for 'close' and 10% for 'quite high'."
)


def check_claims(results: DelayResults) -> list[Claim]:
    """Check the paper's claims, in its order, for the agent that `--algo recurrentdqn` trains.

    :param results: The training curves and the test metrics.
    :return: The claims with their verdicts, or one untested claim if a required result is missing.
    """
    if not {RECURRENT_AGENT, *CLASSICAL_SCHEDULERS} <= results.test_metrics.keys():
        return [Claim("Figs. 5 and 6", "All claims", "A required job has failed", None)]
    return [
        *_check_convergence_claims(results),
        *_check_delay_claims(results),
        *_check_throughput_claims(results),
        *_check_queue_claims(results),
        _check_main_claim(results),
    ]


def _check_convergence_claims(results: DelayResults) -> list[Claim]:
    rewards = np.mean([curve["episode_rewards"] for curve in results.training_curves[RECURRENT_AGENT].values()], axis=0)
    smoothed_rewards = np.convolve(rewards, np.ones(_SMOOTHING_EPISODES) / _SMOOTHING_EPISODES, mode="valid")
    center_episodes = np.arange(len(smoothed_rewards)) + _SMOOTHING_EPISODES // 2
    total_gain = smoothed_rewards.max() - smoothed_rewards[0]
    is_converged = smoothed_rewards >= smoothed_rewards[0] + _CONVERGED_GAIN_FRACTION * total_gain
    convergence_episode = int(center_episodes[is_converged.argmax()])
    peak_episode = int(center_episodes[smoothed_rewards.argmax()])
    return [
        Claim(
            "Fig. 5",
            f"The reward begins to converge after about {_PAPER_CONVERGENCE_EPISODE} episodes",
            f"{_CONVERGED_GAIN_FRACTION:.0%} of the improvement is reached by episode {convergence_episode}",
            abs(convergence_episode - _PAPER_CONVERGENCE_EPISODE) <= _EPISODE_TOLERANCE,
            differs=convergence_episode < _PAPER_CONVERGENCE_EPISODE - _EPISODE_TOLERANCE,
        ),
        Claim(
            "Fig. 5",
            f"The reward peaks at about episode {_PAPER_PEAK_EPISODE}",
            f"The best {_SMOOTHING_EPISODES} episodes are around episode {peak_episode}",
            abs(peak_episode - _PAPER_PEAK_EPISODE) <= _EPISODE_TOLERANCE,
            differs=peak_episode > _PAPER_PEAK_EPISODE + _EPISODE_TOLERANCE,
        ),
    ]


def _check_delay_claims(results: DelayResults) -> list[Claim]:
    source = "Fig. 6(a)"
    seed_delays = [metrics["mean"].mean() for metrics in results.test_metrics[RECURRENT_AGENT].values()]
    holds = all(_is_within_tolerance(delay, PAPER_MEAN_DELAY) for delay in seed_delays)
    ratio_statement = f"Max-CQI's delay is nearly {_PAPER_DELAY_RATIO} times the agent's"
    return [
        Claim(
            source,
            f"The agent's mean delay is {PAPER_MEAN_DELAY}",
            f"{np.mean(seed_delays):.3f}; the worst of {len(seed_delays)} seed(s) has {max(seed_delays):.3f}",
            holds,
            differs=not holds and bool(max(seed_delays) < PAPER_MEAN_DELAY),
        ),
        _check_ranking(results, source, "The agent has the lowest delay of the four", "mean", RECURRENT_AGENT),
        _check_ranking(results, source, "Max-CQI has the largest delay", "mean", "Max-CQI", descending=True),
        _check_max_cqi_ratio(results, source, ratio_statement, "mean", _PAPER_DELAY_RATIO),
    ]


def _check_throughput_claims(results: DelayResults) -> list[Claim]:
    source = "Fig. 6(b)"
    max_cqi_throughput = results.compute_mean("Max-CQI", "throughput")
    pf_throughput = results.compute_mean("PF", "throughput")
    agent_throughput = results.compute_mean(RECURRENT_AGENT, "throughput")
    return [
        _check_ranking(results, source, "Max-CQI has the highest throughput", "throughput", "Max-CQI", descending=True),
        Claim(
            source,
            "PF's throughput is close to max-CQI's",
            f"{pf_throughput / max_cqi_throughput:.1%} of max-CQI's",
            pf_throughput >= _MIN_PF_THROUGHPUT_FRACTION * max_cqi_throughput,
        ),
        Claim(
            source,
            "The agent's throughput is quite high too",
            f"{agent_throughput / max_cqi_throughput:.1%} of max-CQI's",
            agent_throughput >= _MIN_AGENT_THROUGHPUT_FRACTION * max_cqi_throughput,
        ),
        _check_ranking(results, source, "Round robin has the lowest throughput", "throughput", "Round robin"),
    ]


def _check_queue_claims(results: DelayResults) -> list[Claim]:
    source = "Fig. 6(c)"
    ratio_statement = f"Max-CQI's queues are almost {_PAPER_QUEUE_RATIO} times the agent's"
    return [
        _check_ranking(results, source, "The agent has the shortest queues", "queue_mean", RECURRENT_AGENT),
        _check_ranking(results, source, "Max-CQI has the longest queues", "queue_mean", "Max-CQI", descending=True),
        _check_max_cqi_ratio(results, source, ratio_statement, "queue_mean", _PAPER_QUEUE_RATIO),
    ]


def _check_main_claim(results: DelayResults) -> Claim:
    best_baseline = min(ADDED_BASELINES, key=lambda label: results.compute_mean(label, "mean"))
    difference = results.estimate_difference(RECURRENT_AGENT, best_baseline, "mean")
    best_next_step_delay = results.compute_mean("Best next step", "mean")
    return Claim(
        "Abstract",
        "The agent has a lower delay than conventional schedulers (here including delay-aware ones that the paper "
        "omits)",
        f"{difference:+} steps against {best_baseline}; best next step has {best_next_step_delay:.3f}",
        difference.mean < 0 and difference.differs_from_zero,
    )


def _check_ranking(
    results: DelayResults, source: str, statement: str, metric: str, expected_first: str, descending: bool = False
) -> Claim:
    """Check that `expected_first` comes first when the paper's four schedulers are sorted by `metric`."""
    means = {label: results.compute_mean(label, metric) for label in (RECURRENT_AGENT, *PAPER_BASELINES)}
    ranking = sorted(means, key=lambda label: means[label], reverse=descending)
    summary = ", ".join(f"{label} {means[label]:.4g}" for label in ranking)
    return Claim(source, statement, summary, ranking[0] == expected_first)


def _check_max_cqi_ratio(results: DelayResults, source: str, statement: str, metric: str, paper_ratio: float) -> Claim:
    """Check that max-CQI's `metric` is about `paper_ratio` times the agent's."""
    agent_mean = results.compute_mean(RECURRENT_AGENT, metric)
    ratio = results.compute_mean("Max-CQI", metric) / agent_mean
    random_ties_ratio = results.compute_mean("Max-CQI, random ties", metric) / agent_mean
    summary = f"{ratio:.1f} times; {random_ties_ratio:.1f} times if ties are broken at random"
    holds = _is_within_tolerance(ratio, paper_ratio)
    return Claim(source, statement, summary, holds, differs=not holds and ratio > 1)


def _is_within_tolerance(value: float, paper_value: float) -> bool:
    return abs(value / paper_value - 1) <= _RELATIVE_TOLERANCE
