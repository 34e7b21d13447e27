"""Random scenarios under every scheduler, whose logs `recount` verifies."""

import pytest
from random_scenarios import choose_randomly, generate_document
from recount import verify_logs

from sb3_nr import simulate
from sb3_nr.schedulers.registry import SLOT_SCHEDULERS, WINDOW_SCHEDULERS

SCHEDULERS = [*SLOT_SCHEDULERS.builtin, choose_randomly]
SLOT_COUNT = 150
LONG_SLOT_COUNT = 600  # more than one chunk of arrivals


@pytest.mark.parametrize(("seed", "scheduler"), list(enumerate(6 * SCHEDULERS)))
def test_slot_scheduler_logs_match_constraints_and_metrics(seed, scheduler, tmp_path):
    document = generate_document(seed)
    slot_count = LONG_SLOT_COUNT if seed < len(SCHEDULERS) else SLOT_COUNT
    duration_s = slot_count / 1000 / 2 ** document["numerology"]
    result = simulate(document, scheduler, duration_s=duration_s, warmup_s=0, seed=seed, logs=tmp_path)
    verify_logs(document, result, tmp_path)


@pytest.mark.parametrize("seed", range(1000, 1030))
def test_logs_of_coordinated_cells_match_constraints_and_metrics(seed, tmp_path):
    document = generate_document(seed, layout_probability=1)
    scheduler = "coordinated"
    if seed % 3 == 0 and document["bandwidth_mhz"] >= 20:
        document |= {"frequency_reuse": {"scheme": "soft" if seed % 2 else "hard", "factor": 2}, "quotas": {}}
        scheduler = SCHEDULERS[seed % len(SCHEDULERS)] if seed % 4 > 1 else scheduler
    duration_s = SLOT_COUNT / 1000 / 2 ** document["numerology"]
    result = simulate(document, scheduler, duration_s=duration_s, warmup_s=0, seed=seed, logs=tmp_path)
    verify_logs(document, result, tmp_path)


@pytest.mark.parametrize("seed", range(2 * len(WINDOW_SCHEDULERS.builtin)))
def test_window_scheduler_logs_match_constraints_and_metrics(seed, tmp_path):
    name, factory = list(WINDOW_SCHEDULERS.builtin.items())[seed % len(WINDOW_SCHEDULERS.builtin)]
    document = generate_document(seed, has_window=True)
    options = {"duration_s": 0.1 if name == "random" else 0.6}
    if factory.proves_bound:
        options = {"duration_s": 0.012, "time_limit_s": 0.05}
    result = simulate(document, name, warmup_s=0, seed=seed, logs=tmp_path, **options)
    verify_logs(document, result, tmp_path)
