"""The resource grid of one window: its state, allocator and bounds, the finished schedule, and the checker."""

from sb3_nr.slicing.grid.window import Grid, WindowScheduler

__all__ = ["Grid", "WindowScheduler"]
