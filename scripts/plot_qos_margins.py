"""Plot the SINR margin of the MCS that `learned` selects against the time until the packet's deadline.

python scripts/plot_qos_margins.py OUT.png
"""

import argparse

import gymnasium as gym
import pandas as pd
from matplotlib.figure import Figure

import sb3_nr
from sb3_nr.schedulers.cell.decision_process.features import FEATURES

SLOT_MS = 0.5
HARQ_RTT_MS = 2.0
STEP_COUNT = 2000  # for each speed, reliability and delay budget
SPEEDS_KMH = (3, 60)
DELAY_BUDGETS_SLOTS = range(2, 17)
MARGIN_SCALE_DB = 4  # the unit of the feature `sinr_margin`
STYLE_BY_RELIABILITY = {
    0.99: {"color": "#0072B2", "marker": "o"},
    0.999: {"color": "#E69F00", "marker": "s"},
    0.9999: {"color": "#009E73", "marker": "^"},
}
RETX_LABELS = ("no retx fits", "one retx", "two or more")


def collect_mcs_decisions(model, speed_kmh, reliability, latency_ms):
    """Run a cell with 100-byte packets and two full buffers, and return the MCS decisions for packets with a deadline.

    :param model: The policy.
    :param speed_kmh: The speed of every UE.
    :param reliability: The packets' reliability target.
    :param latency_ms: The packets' delay budget.
    :return: A table with the `remaining_ms` and the `margin_db` of each decision.
    """
    sla = {"latency_ms": latency_ms, "reliability": reliability, "traffic": {"rate_mbps": 0.3, "packet_bytes": 100}}
    channel = {"snr_db": 20, "speed_kmh": speed_kmh}
    ues = [
        {"count": 12, "channel": channel, "slices": [sla]},
        {"count": 2, "channel": channel, "traffic": {"pattern": "full-buffer"}},
    ]
    env = gym.make("NRQoS-v0", scenario={"bandwidth_mhz": 40, "numerology": 1, "ues": ues}, episode_slots=STEP_COUNT)
    observation, _ = env.reset(seed=0)
    selected_rows = []
    for _ in range(STEP_COUNT):
        action, _ = model.predict(observation, deterministic=True)
        selected_rows.append(observation["candidates"][action])
        observation, *_ = env.step(action)
    features = pd.DataFrame(selected_rows, columns=list(FEATURES))
    features = features.query("is_mcs == 1 and has_due_time == 1 and is_expired == 0")
    remaining_slots = (latency_ms * (1 - features.age_fraction) / SLOT_MS).round()
    return pd.DataFrame(
        {"remaining_ms": remaining_slots * SLOT_MS, "margin_db": MARGIN_SCALE_DB * features.sinr_margin}
    )


def plot_margins(axes, model, speed_kmh):
    """Plot the mean margin for each reliability, and mark the times at which a further retransmission fits.

    :param axes: The axes to plot on.
    :param model: The policy.
    :param speed_kmh: The speed of every UE.
    """
    for reliability, style in STYLE_BY_RELIABILITY.items():
        decisions = pd.concat(
            collect_mcs_decisions(model, speed_kmh, reliability, SLOT_MS * slots) for slots in DELAY_BUDGETS_SLOTS
        )
        margins_db = decisions.groupby("remaining_ms").margin_db.mean()
        axes.plot(margins_db.index, margins_db, ms=4, label=f"{100 * reliability:g}% in time", **style)
    for retx_count, label in enumerate(RETX_LABELS):
        start_ms = HARQ_RTT_MS * retx_count + SLOT_MS / 2
        centre_ms = start_ms + HARQ_RTT_MS / 2
        axes.text(centre_ms, 1, label, ha="center", va="top", color="grey", transform=axes.get_xaxis_transform())
        if retx_count > 0:
            axes.axvline(start_ms, color="grey", lw=0.8, ls=":")
    axes.set(xlabel="time until the deadline (ms)", title=f"{speed_kmh} km/h", ymargin=0.12)
    axes.spines[["top", "right"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_path", metavar="OUT.png")
    arguments = parser.parse_args()
    model = sb3_nr.MaskedDQN.load(sb3_nr.pretrained("NRQoS-v0"), device="cpu")
    figure = Figure(figsize=(9, 3.6), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(SPEEDS_KMH), sharey=True)
    for axes, speed_kmh in zip(panels, SPEEDS_KMH, strict=True):
        plot_margins(axes, model, speed_kmh)
    panels[0].set_ylabel("mean margin below the predicted SINR (dB)")
    panels[-1].legend(frameon=False, loc="lower left")
    figure.savefig(arguments.output_path)


if __name__ == "__main__":
    main()
