"""A custom slicing scheduler, written as a function that allocates PRBs in the grid of one window.

In this directory, run:

    sb3-nr headroom paper-3 --scheduler slicing_scheduler:tightest_first
"""

from sb3_nr.slicing.grid import Grid


def tightest_first(grid: Grid) -> None:
    """Serve the flows with the fewest feasible slots first, each in the slots with the most free bandwidth.

    :param grid: The window's empty grid. It rejects any allocation that violates a constraint.
    """
    for flow_index in sorted(grid.flows, key=lambda flow_index: len(grid.options(flow_index))):
        while grid.missing_bits(flow_index) > 0:
            options = grid.options(flow_index)
            if not options:
                break
            # A PRB's bandwidth doubles with each numerology. A tie goes to the higher numerology, then the later slot.
            numerology, slot, free_prbs = max(options, key=lambda option: (option.prbs * 2**option.numerology, option))
            required_prbs = grid.prbs_to_finish(flow_index, numerology, slot)
            grid.place(flow_index, numerology, slot, min(free_prbs, required_prbs))
