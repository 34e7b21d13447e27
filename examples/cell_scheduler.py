"""A custom slot scheduler, written as a function that selects one candidate for each resource block group (RBG).

Run `python examples/cell_scheduler.py` to compare it with two built-in schedulers. Or, in this directory:

    sb3-nr simulate busy-cell --scheduler cell_scheduler:finish_first
"""

import numpy as np

from sb3_nr import simulate
from sb3_nr.schedulers.cell import Offer

COMPLETION_WEIGHT = 1.2  # Multiplies the priority of a candidate whose queue fits into the RBG.


def finish_first(offer: Offer) -> int:
    """Weight each candidate's rate by its head-of-line delay, and prefer one whose queue the RBG would empty.

    :param offer: The candidates for the free PRBs of one RBG. Its arrays have one entry for each candidate.
    :return: The index of the candidate that gets the RBG.
    """
    empties_queue = offer.group_bits >= offer.queued_bits
    weights = np.where(empties_queue, COMPLETION_WEIGHT, 1.0)
    priorities = offer.group_bits * np.sqrt(offer.hol_delay_ms) * weights
    return int(priorities.argmax())


def main() -> None:
    """Simulate each scheduler on the same traffic and channels, and print its delays."""
    for scheduler in ("pf", "m-lwdf", finish_first):
        result = simulate("busy-cell", scheduler, duration_s=0.5, seed=0)
        print(
            f"{result.scheduler:>12}: head-of-line delay {result.cell['hol_delay_ms']:.3f} ms, "
            f"99th percentile of packet delay {result.cell['packet_delay_p99_ms']:.2f} ms"
        )


if __name__ == "__main__":
    main()
