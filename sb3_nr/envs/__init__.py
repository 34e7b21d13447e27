"""Gymnasium views of the simulators. `import sb3_nr` registers them."""
