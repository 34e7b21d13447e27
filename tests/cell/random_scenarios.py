"""Random scenario documents that mix all keys which shape a grant, and a random scheduler."""

import numpy as np

from sb3_nr import nr

TDD_KEYS = (
    {},
    {},
    {"tdd": "DDDSU"},
    {"tdd": "DDSUU", "special_slot": [6, 4, 4]},
    {"tdd": "DDDDDDDSUU", "special_slot": [11, 1, 2]},
    {"tdd": "DSUU", "special_slot": [3, 2, 9]},
    {"tdd": "DU"},
)
QUOTAS = ({"max": 40}, {"dedicated": 10, "min": 30}, {"min": 25, "max": 60}, {"dedicated": 20})


def generate_document(seed, has_window=False, layout_probability=0.15):
    """Return a random scenario document."""
    rng = np.random.default_rng(seed)
    has_layout = not has_window and rng.random() < layout_probability
    ue_groups = [generate_ue_group(rng, has_window, has_layout) for _ in range(rng.integers(1, 5))]
    document = {
        "ues": ue_groups,
        "target_bler": sample_one(rng, 0, 0.1, 0.1, 0.4),
        "cqi_period_slots": sample_one(rng, 1, 10, 40),
        "cqi_delay_slots": sample_one(rng, 0, 4, 25),
        "discard_late": sample_one(rng, False, True),
        "max_retransmissions": sample_one(rng, 0, 1, 3, 3),
        **sample_keys(rng, 0.25, l2_headers=(False, True), guard_prbs=(0, 1, 3)),
    }
    if has_window:
        return document | {
            "bandwidth_mhz": sample_one(rng, 10, 20, 40),
            "window_ms": sample_one(rng, 0.625, 1, 1.375, 2),
            "numerologies": sample_one(rng, [0, 1, 2], [0, 1, 2], [1, 2], [0, 1, 2, 3]),
            "guard_prbs": sample_one(rng, 0, 1, 2),
            "numerology_switching": sample_one(rng, False, True),
            "harq_delay_slots": sample_one(rng, 1, 4, 4, 30),
        }

    document |= generate_carrier_keys(rng, ue_groups, has_layout)
    document |= generate_timing_keys(rng, is_fr2="frequency_range" in document)
    slice_names = sorted({sla["name"] for ue_group in ue_groups for sla in ue_group["slices"]})
    return document | {
        "quotas": {name: sample_one(rng, *QUOTAS) for name in slice_names if rng.random() < 0.25},
        "max_ues_per_slot": sample_one(rng, 1, 3, 16, 16),
        "sr_period_slots": sample_one(rng, 1, 10),
        "cqi_report": sample_one(rng, "group", "wideband"),
        "rbg_configuration": sample_one(rng, 1, 2, 3),
        "resource_allocation": sample_one(rng, "dynamic", "dynamic", "type1"),
    }


def generate_carrier_keys(rng, ue_groups, has_layout):
    """Return the keys of the carrier, and give some of `ue_groups` a numerology of their own."""
    keys = {"bandwidth_mhz": sample_one(rng, 5, 10, 20, 20, 40, 100)} | sample_one(rng, *TDD_KEYS)
    if has_layout:
        keys["layout"] = {"model": sample_one(rng, "umi", "uma"), "sites": 1}
    elif rng.random() < 0.1:
        keys |= {"bandwidth_mhz": sample_one(rng, 50, 200), "frequency_range": 2}
    numerologies = nr.get_carrier_numerologies(keys["bandwidth_mhz"], keys.get("frequency_range", 1))
    if not has_layout and rng.random() < 0.35:
        for ue_group in ue_groups:
            ue_group["numerology"] = sample_one(rng, *numerologies)
    return keys | {"numerology": sample_one(rng, *numerologies)}


def generate_timing_keys(rng, is_fr2):
    period_symbols = sample_one(rng, 14, 14, 14, 7, 4, 2, 2, 1)
    keys = {"pdcch_period_symbols": period_symbols}
    keys |= sample_keys(
        rng,
        0.3,
        coreset_symbols=range(1, min(period_symbols, 3) + 1),
        grant_symbols=([2], [4], [7], [14], [2, 14], [3, 5, 10]),
        processing_capability=(1,) if is_fr2 else (1, 2),
    )
    keys |= sample_keys(rng, 0.1, re_per_prb=(120, 150))
    if period_symbols < 14:
        keys["preemption"] = sample_one(rng, False, True)
    elif "processing_capability" not in keys:
        keys |= {"harq_delay_slots": sample_one(rng, 1, 4, 4, 30), "k2_slots": sample_one(rng, 0, 2, 5)}
    return keys


def generate_ue_group(rng, has_window, has_layout):
    fading = {
        "snr_db": float(rng.uniform(-4, 25)),
        "speed_kmh": sample_one(rng, 3, 60),
        "rx_antennas": sample_one(rng, 1, 2, 4),
    }
    constant = {"cqi": int(rng.integers(16))}
    link_keys = sample_one(rng, {"channel": fading}, {"channel": fading}, {"channel": constant}, {"mcs": 17})
    slice_names = rng.permutation(["a", "b", "c"])[: sample_one(rng, 1, 1, 2, 3)]
    return {
        **({} if has_layout else link_keys),
        "count": int(rng.integers(1, 6)),
        "mcs_table": sample_one(rng, 1, 2, 3),
        "layers": min(sample_one(rng, 1, 2), fading["rx_antennas"]),
        "slices": [generate_slice(rng, str(name), has_window) for name in slice_names],
    }


def generate_slice(rng, name, has_window):
    rate_mbps = float(sample_one(rng, 0.05, 0.5, 2, 8))
    traffic = sample_one(
        rng,
        {
            "rate_mbps": rate_mbps,
            "packet_bytes": sample_one(rng, 40, 300, 1500),
            "pattern": sample_one(rng, "poisson", "periodic", "bursty"),
        },
        {"period_ms": sample_one(rng, 0.7, 2, 10), "packet_bytes": sample_one(rng, 32, 200)},
        {"rate_mbps": rate_mbps, "pattern": "xr", "fps": 120},
        {"rate_mbps": 4 * rate_mbps, "packet_bytes": 900, "buffer_bytes": 5000},
        {"rate_mbps": rate_mbps, "pattern": "ftp", "packet_bytes": 20_000},
        {"pattern": "full-buffer"},
    )
    is_full_buffer = traffic.get("pattern") == "full-buffer"
    deadline_keys = {"latency_ms": sample_one(rng, 1, 4, 20, 60), "reliability": sample_one(rng, 0.9, 0.999)}
    rate_keys = {"rate_mbps": rate_mbps * sample_one(rng, 0.3, 1)}
    sla = {"name": name, "traffic": traffic, "priority": sample_one(rng, 10, 50)}
    sla |= sample_keys(rng, 0.25, target_bler=(0.01,), rlc=("um", "am"))
    if has_window:
        return sla | deadline_keys | rate_keys
    sla |= sample_keys(rng, 0.4, direction=("up",)) | sample_keys(rng, 0.15, repetitions=(2, 4))
    if is_full_buffer:
        return sla | sample_one(rng, {}, rate_keys)
    sla |= sample_keys(rng, 0.3, configured_grant=(True,))
    return sla | sample_one(rng, {}, deadline_keys, deadline_keys, rate_keys, deadline_keys | rate_keys)


def sample_one(rng, *choices):
    return choices[rng.integers(len(choices))]


def sample_keys(rng, probability, **choices_by_key):
    """Return each key with this probability, with one of its choices."""
    return {key: sample_one(rng, *choices) for key, choices in choices_by_key.items() if rng.random() < probability}


def choose_randomly(offer):
    """Leave a tenth of the offers unused, and otherwise choose a random flow and MCS."""
    if np.random.random() < 0.1:
        return None
    return np.random.randint(len(offer.ues)), np.random.randint(28)
