"""Compare models of NRPower-v0 with cells that never sleep and with the best fixed `dtx`, on unseen scenarios.

Each scenario has Poisson packets with deadlines of 40 ms or more. Its load is scaled until cells that never sleep use 5
to 30% of their PRBs. All policies have the same slot scheduler, arrivals and channels. The `dtx` is searched for each
scenario on the very run that is reported: it is the one of least power that meets as many SLAs as the model does, or as
the cells that never sleep do if those meet fewer.

Two more rows show what is left to learn. `LatestWakeRule` takes the model's place in the env, and a single cell has a
lower bound on its power.

Run `python scripts/evaluate_power_model.py logs/maskeddqn/NRPower-v0_1/NRPower-v0.zip`.
"""

import argparse
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from joblib import Memory

import sb3_nr
from sb3_nr.envs.power import DEFAULT_SLOT_SCHEDULER, NRPowerEnv
from sb3_nr.envs.power_features import FEATURE_DTYPE
from sb3_nr.evaluation.report import format_markdown_table
from sb3_nr.evaluation.simulation_result import Simulation
from sb3_nr.evaluation.statistics import estimate_mean
from sb3_nr.nr import power, tdd
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.scenario.light_load_generator import generate_light_load_scenario
from sb3_nr.scenario.sampling import SPLITS, Split, get_split_index

CELL_COUNTS = (1, 3, 1, 3, 1, 7)  # the scenarios take these in turn. Training has only 3
SINGLE_CELL_SNRS_DB = (8, 22)
MIN_DEADLINE_MS = 40
PRB_SHARE_RANGE = (0.05, 0.3)
MAX_LOAD_ITERATIONS = 4
MIN_DURATION_S = 3.0
MIN_DURATION_DEADLINES = 12
PERIODS_IN_DEADLINES = (0.85, 0.7, 1.0, 0.55, 1.15, 1.4, 0.4)  # the likeliest first, which shortens the search
ON_DURATION_TOLERANCE = 1.04  # the ratio of the bounds at which a bisection ends
POWER_LEVELS_DB = (0, -3, -6, -9)  # the env's default
RULE_LEVEL_DB = -3  # the best single level on the split "tune"

Document = dict[str, Any]


class Outcome(NamedTuple):
    """The result of one run."""

    relative_power: float
    sla_met_share: float
    late_share: float
    prb_share: float


Measure = Callable[[Document, int], Outcome]


class LatestWakeRule:
    """A policy for NRPower-v0 that sleeps as long and as deeply as the mask allows, and serves at one power level.

    :param level_db: One of POWER_LEVELS_DB.
    :param may_raise_level: Whether it takes a higher level where the mask forbids `level_db`.
    """

    def __init__(self, level_db: int, may_raise_level: bool = True) -> None:
        self._action_names = NRPowerEnv().action_names
        self._levels_db = [db for db in sorted(POWER_LEVELS_DB) if db >= level_db]
        self._may_raise_level = may_raise_level

    def predict(self, observation: dict[str, np.ndarray], **kwargs: Any) -> tuple[np.ndarray, None]:
        """Return each cell's action, as a model of SB3 does.

        :param observation: A batch of one observation of all cells.
        :param kwargs: Not used.
        """
        masks = observation["action_mask"].reshape(-1, len(self._action_names))
        features = observation["observation"].view(FEATURE_DTYPE).ravel()
        return np.array([list(map(self._select_action, features, masks, strict=True))]), None

    def _select_action(self, features: np.void, mask: np.ndarray) -> int:
        allowed_names = set(itertools.compress(self._action_names, mask))
        sleep_name = "deep sleep" if features["is_deep_sleep"] else "light sleep"
        if sleep_name in allowed_names and not features["is_serving"]:
            return self._action_names.index(sleep_name)
        templates = ("serve at {} dB, then deep sleep", "serve at {} dB, then light sleep", "awake at {} dB")
        template = next(template for template in templates if template.format(0) in allowed_names)
        names = [template.format(level_db) for level_db in self._levels_db]
        return self._action_names.index(
            next(name for name in names if name in allowed_names or not self._may_raise_level)
        )


def simulate_case(document: Document, seed: int, scheduler: Any) -> Simulation:
    """Simulate a scenario for a time that suits its deadline.

    :param document: The scenario.
    :param seed: The run's seed.
    :param scheduler: As for `simulate`.
    """
    duration_s = max(MIN_DURATION_S, MIN_DURATION_DEADLINES * get_deadline_ms(document) / 1000)
    return sb3_nr.simulate(document, scheduler, duration_s=duration_s, seed=seed)


def measure_run(document: Document, seed: int, scheduler: Any = DEFAULT_SLOT_SCHEDULER) -> Outcome:
    """Return the outcome of `simulate_case`.

    :param document: The scenario.
    :param seed: The run's seed.
    :param scheduler: As for `simulate`.
    """
    metrics = simulate_case(document, seed, scheduler).cell
    return Outcome(*(metrics[key] for key in Outcome._fields))


def compute_power_bound(document: Document, seed: int) -> float:
    """Return a lower bound on a single cell's power, at the best of the env's levels and sleep states.

    The cell needs the PRBs that it takes under `LatestWakeRule`. The bound packs them into full slots, has no wait for
    HARQ feedback, and lets every sleep last a whole deadline.

    :param document: The scenario, whose slices are a downlink and possibly an uplink.
    :param seed: The run's seed.
    """
    scenario = sb3_nr.load_scenario(document)
    symbol_fractions = (
        np.mean(tdd.get_slot_symbol_counts(scenario.tdd, scenario.special_slot), axis=0) / SYMBOLS_PER_SLOT
    )
    deadline_ms = get_deadline_ms(document)
    sleep_power = min(
        power.SLEEP_POWERS[state] + power.TRANSITION_ENERGIES[state] / deadline_ms
        for state in (power.LIGHT_SLEEP, power.DEEP_SLEEP)
        if power.TRANSITION_MS[state] <= deadline_ms
    )
    bounds = []
    for level_db in POWER_LEVELS_DB:
        scheduler = sb3_nr.as_scheduler(LatestWakeRule(level_db, may_raise_level=False), NRPowerEnv)
        prb_shares = [row["prb_share"] for row in simulate_case(document, seed, scheduler).slices]
        dl_fraction, ul_fraction = symbol_fractions * [*prb_shares, 0][:2]
        awake_fraction = dl_fraction + ul_fraction if scenario.tdd else max(dl_fraction, ul_fraction)
        bound = awake_fraction * power.IDLE_POWER + (1 - awake_fraction) * sleep_power
        bound += dl_fraction * (power.DL_ACTIVE_POWER + power.DL_LOAD_POWER * 10 ** (level_db / 10))
        bounds.append(bound + ul_fraction * power.UL_ACTIVE_POWER)
    return min(bounds)


def get_deadline_ms(document: Document) -> float:
    """Return the shortest deadline of a generated scenario.

    :param document: The scenario.
    """
    return min(sla["latency_ms"] for sla in document["ues"][0]["slices"])


def generate_test_cases(split: Split, measure: Measure) -> Iterator[tuple[Document, int]]:
    """Yield scenarios with their seeds. A single cell has no layout, unlike all scenarios of training.

    :param split: The set from which the scenarios come.
    :param measure: `measure_run`, which may be cached.
    """
    cell_counts = itertools.cycle(CELL_COUNTS)
    cell_count = next(cell_counts)
    for seed in itertools.count():
        rng = np.random.default_rng([get_split_index(split), seed])
        document = generate_light_load_scenario(seed, split, cell_count).model_dump(exclude_unset=True)
        (group,) = document["ues"]
        if get_deadline_ms(document) < MIN_DEADLINE_MS or any("pattern" in sla["traffic"] for sla in group["slices"]):
            continue
        if cell_count == 1:
            del document["layout"]
            group.pop("positions_m", None)
            group["channel"]["snr_db"] = rng.uniform(*SINGLE_CELL_SNRS_DB)
        target_share = rng.uniform(*PRB_SHARE_RANGE)
        for _ in range(MAX_LOAD_ITERATIONS):
            load = target_share / measure(document, seed).prb_share
            if abs(math.log(load)) < 0.2 and PRB_SHARE_RANGE[0] <= target_share / load <= PRB_SHARE_RANGE[1]:
                yield document, seed
                cell_count = next(cell_counts)
                break
            for sla in group["slices"]:
                sla["traffic"]["rate_mbps"] *= load**0.8  # interference makes the PRBs grow faster than the load


def search_dtx(
    document: Document, seed: int, measure: Measure, min_sla_share: float, is_staggered: bool, best: Outcome
) -> Outcome:
    """Return the run of least power that meets the SLAs, by a bisection of the on-duration for each of some periods.

    :param document: The scenario.
    :param seed: The run's seed.
    :param measure: `measure_run`, which may be cached.
    :param min_sla_share: The fraction of the SLAs that a run must meet.
    :param is_staggered: The value of `dtx.staggered`.
    :param best: The best run so far.
    """
    slot_ms = 0.5 ** document["numerology"]
    tdd_slots = len(document["tdd"] or "D")
    has_uplink = len(document["ues"][0]["slices"]) > 1
    min_on_slots = max(tdd_slots, sb3_nr.load_scenario(document).k2_slots + 1 if has_uplink else 1)
    for factor in PERIODS_IN_DEADLINES:
        period_slots = tdd_slots * round(factor * get_deadline_ms(document) / slot_ms / tdd_slots)
        failed_slots = min_on_slots - 1  # the bounds on the shortest on-duration that meets the SLAs
        met_slots = period_slots
        while met_slots > max(failed_slots + 1, ON_DURATION_TOLERANCE * failed_slots):
            on_slots = (failed_slots + met_slots) // 2
            dtx = {"period_ms": period_slots * slot_ms, "on_ms": on_slots * slot_ms, "staggered": is_staggered}
            outcome = measure(document | {"dtx": dtx}, seed)
            if outcome.sla_met_share >= min_sla_share:
                met_slots = on_slots
                best = min(best, outcome)
            elif outcome.relative_power >= best.relative_power:
                break  # a longer on-duration would take more power still
            else:
                failed_slots = on_slots
    return best


def evaluate_case(document: Document, seed: int, model: str, measure: Measure) -> dict[str, Outcome]:
    """Return the outcomes of a model and of its baselines in one scenario.

    :param document: The scenario.
    :param seed: The run's seed.
    :param model: The path of the model.
    :param measure: `measure_run`, which may be cached.
    """
    outcomes = {"model": measure_run(document, seed, model), "no sleep": measure(document, seed)}
    min_sla_share = min(outcome.sla_met_share for outcome in outcomes.values())
    best = search_dtx(document, seed, measure, min_sla_share, False, outcomes["no sleep"])
    outcomes["best dtx"] = best
    if "layout" in document:
        best = search_dtx(document, seed, measure, min_sla_share, True, best)
    outcomes["best dtx, staggered or not"] = best
    outcomes["rule"] = measure_run(document, seed, sb3_nr.as_scheduler(LatestWakeRule(RULE_LEVEL_DB), NRPowerEnv))
    if "layout" not in document:
        outcomes["lower bound"] = Outcome(compute_power_bound(document, seed), math.nan, math.nan, math.nan)
    return outcomes


def get_case_kind(document: Document) -> str:
    """Return the label of the group to which a scenario belongs.

    :param document: The scenario.
    """
    if "layout" not in document:
        return "single cells"
    return "isolated cells" if "positions_m" in document["ues"][0] else "interfering cells"


def summarize_outcomes(name: str, rows: list[dict[str, Outcome]]) -> list[list[str]]:
    """Return a table row for each policy that all scenarios have, with the model's saving against it.

    :param name: The label of the scenarios.
    :param rows: For each scenario, the outcome by policy.
    """
    table_rows = []
    model_powers = np.array([row["model"].relative_power for row in rows])
    for policy in (policy for policy in rows[0] if all(policy in row for row in rows)):
        powers, sla_shares, late_shares, _ = np.array([row[policy] for row in rows]).T
        savings = 100 * (1 - model_powers / powers)
        means = [f"{powers.mean():.1f}", f"{100 * sla_shares.mean():.1f}", f"{100 * late_shares.mean():.2f}"]
        means = [text.replace("nan", "") for text in means]
        saving_texts = [f"{estimate_mean(savings)}", f"{savings.min():.1f}"] if policy != "model" else ["", ""]
        table_rows.append([f"{name} ({len(rows)})", policy, *means, *saving_texts])
    return table_rows


def main() -> None:
    """Evaluate each model, and print a line for each scenario and a table of the means with 95% intervals."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="paths of models in the directories of their zoo runs")
    parser.add_argument("--scenarios", type=int, default=30, help="the number of scenarios")
    parser.add_argument("--skip", type=int, default=0, help="the number of scenarios to leave out before them")
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--cache", help="a directory for the baselines' runs; empty it when the simulator changes")
    arguments = parser.parse_args()
    measure = Memory(arguments.cache, verbose=0).cache(measure_run)
    all_cases = generate_test_cases(arguments.split, measure)
    test_cases = list(itertools.islice(all_cases, arguments.skip, arguments.skip + arguments.scenarios))

    for model in arguments.models:
        rows_by_kind = defaultdict(list)
        for document, seed in test_cases:
            outcomes = evaluate_case(document, seed, model, measure)
            kind = get_case_kind(document)
            rows_by_kind["all"].append(outcomes)
            rows_by_kind[kind].append(outcomes)
            results = "; ".join(
                f"{name} {row.relative_power:.1f}, {row.sla_met_share:.0%}" for name, row in outcomes.items()
            )
            results = results.replace(", nan%", "")  # a bound has no SLAs
            load_text = f"{outcomes['no sleep'].prb_share:.0%} of the PRBs, {get_deadline_ms(document):g} ms"
            print(f"seed {seed}, {kind}, {load_text}: {results}", flush=True)

        table_rows = [row for kind, rows in rows_by_kind.items() for row in summarize_outcomes(kind, rows)]
        headers = ["Scenarios", "Policy", "Power", "SLAs met (%)", "Late (%)", "Model's saving (%)", "Least (%)"]
        print(f"\n{model}\n\n{format_markdown_table(headers, table_rows)}\n")


if __name__ == "__main__":
    main()
