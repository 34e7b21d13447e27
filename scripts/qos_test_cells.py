"""The single cells on which `evaluate_qos_model.py` compares slot schedulers."""

import itertools
from functools import partial

import numpy as np

from sb3_nr.link.specs import Channel
from sb3_nr.link.traces import read_trace
from sb3_nr.scenario.qos_generator import override_keys, random_qos_cell

MINI_SLOT_INTERVAL = 6  # one cell of `generate_cells` in this many has mini-slots
STRICT_RELIABILITY = 0.9999

# Overlapping subsets of the cells of `generate_cells`
SUBSETS = {
    "FDD": lambda scenario: not scenario.tdd,
    "TDD": lambda scenario: bool(scenario.tdd),
    "with an uplink": lambda scenario: any(flow.sla.direction == "up" for flow in scenario.flows),
    "with mini-slots": lambda scenario: scenario.pdcch_period_symbols < 14,
    "at 3 km/h": lambda scenario: scenario.ues[0].channel.speed_kmh == 3,
    "at 10 to 60 km/h": lambda scenario: scenario.ues[0].channel.speed_kmh > 3,
    "with 99.99%": lambda scenario: any(flow.sla.reliability >= STRICT_RELIABILITY for flow in scenario.flows),
    "without control traffic": lambda scenario: "control" not in scenario.slice_names,
}


def generate_cells(first_seed, split):
    """Yield the seed and the scenario of one cell after the other. A load of 1 fills it at its UEs' mean SNRs."""
    for seed in itertools.count(first_seed):
        scenario = random_qos_cell(seed, split, loads=(1, 1))
        if seed % MINI_SLOT_INTERVAL == 0:
            scenario = override_keys(scenario, {"pdcch_period_symbols": 7}, {}, {})
        yield seed, scenario


def generate_out_of_range_cells(first_seed, split):
    """Yield cells as `generate_cells` does. In turn, each has one of five settings that no training scenario has."""
    generate_cell = partial(random_qos_cell, split=split, loads=(1, 1))
    generators = (
        lambda seed: override_keys(generate_cell(seed), {}, {"speed_kmh": 120}, {}),
        partial(generate_cell, ues=(100, 160)),
        partial(generate_cell, carriers=((200, 3), (400, 3))),
        partial(generate_cell, mean_snrs_db=(0, 4)),
        lambda seed: override_keys(generate_cell(seed), {"cqi_period_slots": 40}, {}, {"layers": 2}),
    )
    for seed, generate in enumerate(itertools.cycle(generators), start=first_seed):
        yield seed, generate(seed)


def generate_recorded_cells(first_seed, split, cqi_logs):
    """Yield cells in which each UE replays one of `cqi_logs` from a random start. Every second one adds fading."""
    for seed in itertools.count(first_seed):
        rng = np.random.default_rng(seed)
        scenario = random_qos_cell(seed, split, loads=(1, 1))
        fading_keys = {"fading": "rayleigh"} if seed % 2 else {}
        ues = []
        for ue_group, log in zip(scenario.ues, rng.choice(cqi_logs, len(scenario.ues)), strict=True):
            channel = Channel(trace=log, start_s=rng.uniform(0, read_trace(log).duration_s), **fading_keys)
            ues.append(ue_group.model_copy(update={"channel": channel}))
        # `model_copy` does not validate the scenario, and `override_keys` does.
        yield seed, override_keys(scenario.model_copy(update={"ues": ues}), {}, {}, {})
