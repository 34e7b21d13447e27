"""What a gNB knows and may do. Schedulers import this package, never the simulator in `sb3_nr.cell`."""
