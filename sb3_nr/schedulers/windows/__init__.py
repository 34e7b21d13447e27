"""Window schedulers: the classical heuristics, and the adapters for models of NRSlice-v0 and NRSlicePaper-v0."""
