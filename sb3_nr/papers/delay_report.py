"""The sections, tables and plots of the delay paper's report."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sb3_nr._utils.plotting import PALETTE, create_figure
from sb3_nr.evaluation.report import Report
from sb3_nr.papers.delay_claims import CRITERIA, PAPER_MEAN_DELAY, check_claims
from sb3_nr.papers.delay_results import (
    ADDED_BASELINES,
    ALGORITHM_1_AGENT,
    EXHAUSTIVE_SCHEDULERS,
    MLP_AGENT,
    PAPER_BASELINES,
    PRETRAINED_AGENT,
    RECURRENT_AGENT,
    DelayResults,
)

_SCHEDULER_GROUPS = {
    "The paper's baselines": list(PAPER_BASELINES),
    "Rules that it omits": list(ADDED_BASELINES),
    "Learned": [ALGORITHM_1_AGENT, RECURRENT_AGENT, MLP_AGENT, PRETRAINED_AGENT],
    "Search over all actions": list(EXHAUSTIVE_SCHEDULERS),
}
_METRIC_HEADINGS = {
    "mean": "Mean delay (steps)",
    "queue_mean": "Mean queue (bits)",
    "throughput": "Scheduled (bits per UE and step)",
    "delivered": "Delivered (bits per UE and step)",
}
_RENAMED_CSV_COLUMNS = {"mean": "delay_mean", "p99": "delay_p99"}

# What the paper states or omits, and what this reproduction does.
_DEPARTURES = [
    ("Does not state the number of resource blocks", "We use B = 5"),
    (
        "Gives the delay in seconds",
        "We give it in steps, since the model has no step duration. It is 0 for an empty queue, and 1 if the oldest "
        "queued bit arrived in this step",
    ),
    (
        "Does not state how max-CQI breaks ties, which occur on a quarter of all resource blocks",
        "We test both the first UE and a random UE",
    ),
    ("Defines throughput as the scheduled capacity (eq. 17)", "We report both that and the delivered bits"),
    (
        "Algorithm 1 rewards the running mean of the delay",
        f"We reward the current step's delay. '{ALGORITHM_1_AGENT}' uses the running mean",
    ),
    (
        "Algorithm 1 has no target network, and does not scale its inputs",
        "We use a target network, double Q-learning, the Huber loss and scaled inputs. "
        f"'{ALGORITHM_1_AGENT}' uses none of them",
    ),
    ("Algorithm 1 updates the network in every step", "We update it every 8 steps, on 16 sequences of 20 steps"),
    (
        "Algorithm 1 compares epsilon with a normal sample, and fits Q of the next state",
        "We use a uniform sample, and fit Q of the current state",
    ),
    (
        "Does not state the learning rate, optimiser, activation, batch size, final epsilon or LSTM state for replay",
        "We use Adam with a learning rate that falls from 0.005 to 0, SiLU, and a final epsilon of 0.01. Replay starts "
        "from the stored LSTM state, with 5 steps of burn-in",
    ),
    ("Shows one training run", "We test the final model of every seed, and give 95% confidence intervals"),
]


def fill_report(report: Report, results: DelayResults, first_test_seed: int) -> None:
    """Add the claims, the departures from the paper, and each section for which there are results.

    :param report: The delay paper's report.
    :param results: The training curves and the test metrics.
    :param first_test_seed: The seed of the first test episode.
    """
    report.claims += check_claims(results)
    report.departures += _DEPARTURES
    report.add_text(CRITERIA)
    if results.training_curves:
        _add_training_section(report, results)
    if results.test_metrics:
        _add_test_section(report, results, first_test_seed)
        _add_seed_section(report, results)
    if {RECURRENT_AGENT, MLP_AGENT} <= results.test_metrics.keys():
        _add_lstm_section(report, results)


def _add_training_section(report: Report, results: DelayResults) -> None:
    report.add_section(
        "Figure 5: training",
        "The paper's episode reward is -300 times the mean delay. A shaded band shows the range over training seeds.",
    )
    report.add_figure("figure5", _plot_training_curves(results), "Mean delay in each training episode")
    rows = [
        {"agent": label, "training_seed": training_seed, "episode": episode_number, "delay_mean": delay}
        for label, curves in results.training_curves.items()
        for training_seed, curve in curves.items()
        for episode_number, delay in enumerate(curve["episode_metrics"]["delay/mean"], start=1)
    ]
    report.add_csv("training", rows)


def _add_test_section(report: Report, results: DelayResults, first_test_seed: int) -> None:
    report.add_section(
        "Figure 6: test",
        "Every scheduler runs on the same episodes. The 95% confidence intervals are over the training seeds if there "
        "are several, and otherwise over the episodes.",
    )
    report.add_figure("figure6", _plot_test_metrics(results), "Delay, throughput and queue length of each scheduler")
    labels = [label for group in _SCHEDULER_GROUPS.values() for label in group if label in results.test_metrics]
    table_rows = []
    for label in labels:
        estimates = [results.estimate_mean(label, metric) for metric in _METRIC_HEADINGS]
        table_rows.append((label, *estimates, f"{results.compute_mean(label, 'drop_share'):.2%}"))
    report.add_table(("Scheduler", *_METRIC_HEADINGS.values(), "Dropped"), table_rows)
    if results.lower_bound is not None:
        report.add_text(
            f"Value iteration shows that no scheduler's long-run mean delay is below {results.lower_bound:.4f}."
        )

    csv_rows = []
    for label in labels:
        for training_seed, metrics in results.test_metrics[label].items():
            columns = {_RENAMED_CSV_COLUMNS.get(metric, metric): values for metric, values in metrics.items()}
            for episode_index in range(len(metrics["mean"])):
                episode_seed = first_test_seed + episode_index
                row = {"scheduler": label, "training_seed": training_seed, "episode_seed": episode_seed}
                csv_rows.append(row | {column: values[episode_index] for column, values in columns.items()})
    report.add_csv("test", csv_rows)


def _add_seed_section(report: Report, results: DelayResults) -> None:
    seeds = sorted({seed for curves in results.training_curves.values() for seed in curves if seed is not None})
    rows = []
    for label, metrics_by_seed in results.test_metrics.items():
        if label in results.training_curves:
            delays = {seed: f"{metrics['mean'].mean():.3f}" for seed, metrics in metrics_by_seed.items()}
            rows.append((label, *(delays.get(seed) for seed in seeds)))
    report.add_section("Mean delay by training seed")
    report.add_table(("Agent", *(f"Seed {seed}" for seed in seeds)), rows)


def _add_lstm_section(report: Report, results: DelayResults) -> None:
    difference = results.estimate_difference(RECURRENT_AGENT, MLP_AGENT, "mean")
    if not difference.differs_from_zero:
        conclusion = "The difference is not significant"
    elif difference.mean < 0:
        conclusion = "The LSTM helps"
    else:
        conclusion = "The LSTM does not help"
    text = (
        f"{conclusion}: RecurrentDQN's delay minus MaskedDQN's is {difference:+} steps. Both have three layers of 50 "
        "units, and the same numbers of env steps, updates and replayed steps per update."
    )
    if len(results.test_metrics[RECURRENT_AGENT]) == 1:
        text += " With one training seed, the interval reflects only the variation between episodes."
    report.add_section("Does the LSTM help?", text)


def _plot_training_curves(results: DelayResults) -> Figure:
    figure, axes = create_figure(size_in=(8, 4.6))
    for (label, curves), line_style in zip(results.training_curves.items(), ("-", "-.", "--"), strict=False):
        delays = np.array([curve["episode_metrics"]["delay/mean"] for curve in curves.values()])
        episodes = np.arange(1, delays.shape[1] + 1)
        (line,) = axes.plot(episodes, delays.mean(axis=0), line_style, label=label, linewidth=1.4)
        color = line.get_color()
        axes.fill_between(episodes, delays.min(axis=0), delays.max(axis=0), color=color, alpha=0.18, linewidth=0)

    reference_delays = {"The paper's agent in its test": PAPER_MEAN_DELAY}
    if results.lower_bound is not None:
        reference_delays["Optimum"] = results.lower_bound
    for label, delay in reference_delays.items():
        axes.axhline(delay, color="black", linewidth=0.8, linestyle=":")
        text = f"{label}: {delay:.4g}"
        axes.text(1, 1.03 * delay, text, ha="right", va="bottom", fontsize=9, transform=axes.get_yaxis_transform())

    axes.set(xlabel="Training episode (300 steps each)", ylabel="Mean delay while exploring (steps)", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(x=0)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _plot_test_metrics(results: DelayResults) -> Figure:
    figure, panels = create_figure(1, 3, size_in=(11.5, 5.4), sharey=True)
    group_colors = dict(zip(_SCHEDULER_GROUPS, PALETTE, strict=False))
    label_colors = {
        label: group_colors[group]
        for group, labels in _SCHEDULER_GROUPS.items()
        for label in labels
        if label in results.test_metrics
    }
    titles = {"mean": "(a) Delay", "throughput": "(b) Throughput", "queue_mean": "(c) Queue length"}
    for axes, (metric, title) in zip(panels, titles.items(), strict=True):
        estimates = [results.estimate_mean(label, metric) for label in label_colors]
        means = [estimate.mean for estimate in estimates]
        half_widths = [estimate.half_width for estimate in estimates]
        bars = axes.barh(list(label_colors), means, xerr=half_widths, color=list(label_colors.values()))
        axes.bar_label(bars, [f"{mean:#.3g}".rstrip(".") for mean in means], padding=3, fontsize=9)
        axes.set(title=title, xlabel=_METRIC_HEADINGS[metric])
        axes.set_xlim(0, 1.2 * axes.get_xlim()[1])  # The margin holds the bar labels.
    panels[0].invert_yaxis()
    handles = [Patch(color=color, label=group) for group, color in group_colors.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    return figure
