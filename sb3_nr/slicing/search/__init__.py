"""The real-time search behind `greedy` and `learned`, which differ only in the scorer that selects each allocation.

A first pass serves the admitted flows in order, one candidate at a time (`serving.py`, `candidates.py`). While a flow
has missing bits, a large-neighbourhood search repairs the schedule (`repair.py`). `planning.py` then handles spare
capacity and overload. Effort is counted in work units and not in time, so a seed reproduces the result.
"""
