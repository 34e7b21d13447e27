"""The simulator and its ground truth.

Schedulers read a `sb3_nr.mac.gnb_state.GnbState` and write `sb3_nr.mac.resource_grid.SlotGrants`. Only the engine and
the envs' rewards access the `state.SimState`. The subpackage `delay` is the simpler cell of the delay paper.
"""
