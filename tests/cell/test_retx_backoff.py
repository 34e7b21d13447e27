"""Retransmissions of neighbouring cells do not stay synchronised."""

from sb3_nr import simulate

XR_SLICE = {"latency_ms": 10, "reliability": 0.99, "traffic": {"pattern": "xr", "fps": 60, "rate_mbps": 30}}
EMPTY_HALL = {
    "bandwidth_mhz": 100,
    "numerology": 1,
    "tdd": "DDDSU",
    "layout": {"model": "inh", "carrier_ghz": 4, "power_dbm": 31, "sectors": 1},
    "ues": [{"count": 3, "channel": {"rx_antennas": 4}, "layers": 2, "mcs_table": 2, "slices": [XR_SLICE]}],
}


def test_colliding_bursts_of_two_cells_are_not_dropped():
    """With this seed, frames of two cells overlap. Without a backoff, all four transmissions of such blocks collide."""
    metrics = simulate(EMPTY_HALL, "pf", duration_s=2, seed=7).cell
    assert metrics["block_error_rate"] > 0.02
    assert metrics["drop_share"] < 0.005


def test_backoff_counts_only_slots_of_its_direction():
    """With this seed, two cells' NACKs arrive in an uplink slot. Backoffs of 0 and 1 slots must still differ."""
    assert simulate(EMPTY_HALL, "pf", duration_s=2, seed=4).cell["dropped_packets"] == 0
