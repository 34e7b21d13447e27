"""The capacity of window schedulers on a fading cell, for `evaluate_slice_training.py`.

A load passes by the criterion of `sb3-nr capacity`. That command takes too long for thousands of searches, so each load
here has a fixed number of runs, and a search starts from the result of a similar scheduler.
"""

from sb3_nr.evaluation.capacity_point import evaluate_slice
from sb3_nr.evaluation.capacity_sample import measure_slices, plan_run
from sb3_nr.scenario import load_scenario

RUN_COUNT = 2
DURATION_S = 1.0
SATISFIED = 0.95
LOADS = [2 ** (step / 16) / 4 for step in range(65)]  # from 0.25 to 4, in steps of 4.4%
NO_CAPACITY = -1  # in place of an index into LOADS

# The `target_bler` of control and of eMBB, and the `outer_loop_step_db`. With the default step of 0.25 dB, an OLLA may
# not reach a strict target within the warm-up, so those also get a larger one.
SINGLE_TARGET_SETTINGS = [(bler, bler, 0.25) for bler in (0.01, 0.1, 0.03, 0.001)] + [(0.01, 0.01, 1), (1e-3, 1e-3, 1)]
SLICE_TARGET_SETTINGS = [(1e-4, 0.1, 1), (1e-4, 0.1, 0.25), (0.01, 0.1, 0.25), (1e-3, 0.3, 0.25), (1e-3, 0.03, 1)]


def is_passing(scenario, scheduler, load):
    """Return whether every slice meets its SLA at a load.

    :param scenario: The scenario.
    :param scheduler: The scheduler's name or path.
    :param load: The factor on all traffic.
    """
    plan = plan_run(scenario, load, DURATION_S, None)
    runs = []
    for seed in range(RUN_COUNT):
        runs.append(measure_slices(scenario, scheduler, {}, seed, load, plan))
        verdicts = [evaluate_slice([run[name] for run in runs], SATISFIED) for name in runs[0]]
        if any(verdict.is_unlikely_to_pass for verdict in verdicts):
            return False
    return all(verdict.passes for verdict in verdicts)


def find_load_index(scenario, scheduler, start_index, floor_index=NO_CAPACITY, step=1):
    """Return the index of a load that passes while the next one fails, or `floor_index` if none above it is found.

    :param scenario: The scenario.
    :param scheduler: The scheduler's name or path.
    :param start_index: The first load to test. The steps from there double, and a bisection follows.
    :param floor_index: No load up to this one is tested.
    :param step: The first step.
    """
    low = floor_index
    high = len(LOADS)
    index = start_index
    while high - low > 1:
        if not low < index < high:
            index = (low + high) // 2
        if is_passing(scenario, scheduler, LOADS[index]):
            low = index
            index += step
        else:
            high = index
            index -= step
        step *= 2
    return low


def find_best_baseline_index(scenario, settings, best_index=NO_CAPACITY):
    """Return the highest index of a load that `edf` or `greedy` carries with any of some OLLA settings.

    :param scenario: A cell of `generate_fading_cell`.
    :param settings: SINGLE_TARGET_SETTINGS or SLICE_TARGET_SETTINGS.
    :param best_index: The result of other settings. Each search tests only the loads above the best so far.
    """
    for scheduler in ("edf", "greedy"):
        for setting in settings:
            start_index, step = (24, 8) if best_index == NO_CAPACITY else (best_index + 1, 2)
            best_index = find_load_index(_set_olla(scenario, *setting), scheduler, start_index, best_index, step)
    return best_index


def _set_olla(scenario, control_bler, embb_bler, step_db):
    keys = scenario.model_dump(exclude_unset=True) | {"outer_loop_step_db": step_db}
    for ue in keys["ues"]:
        ue["slices"][0]["target_bler"] = control_bler
        ue["slices"][1]["target_bler"] = embb_bler
    return load_scenario(keys)
