"""Counters, summaries, time series and CSV logs of a run."""
