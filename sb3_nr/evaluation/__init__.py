"""Simulations, capacity searches, comparisons, campaigns and their reports."""
