"""The slicing paper's problem: scheduling one window of a mixed-numerology grid, by search or to proven optimality."""
