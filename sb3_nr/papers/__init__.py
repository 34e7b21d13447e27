"""The reproductions behind `sb3-nr reproduce`.

The modules `slicing`, `delay` and `calibration` each have `run_reproduction(campaign, quick, seed) -> Report`. The
other modules are their parts, and carry their name as a prefix.
"""
