"""Tune the parameters of the slot scheduler `tuned` or `coordinated`, and print them periodically.

    python scripts/tune_slot_heuristic.py [--scheduler tuned] [--generations 250] [--pairs 48] [--seed 0] [--workers N]

The optimisation starts from the default parameters. It uses the optimiser and the fitness of `sb3-nr refine`: on its
single cells for `tuned`, and on its layouts for `coordinated`.
"""

import argparse

import numpy as np
from tqdm import tqdm

from sb3_nr.schedulers.cell import coordinated, tuned
from sb3_nr.training.evolution import evolve_weights
from sb3_nr.training.qos import EVOLUTION, SchedulerFitness

# These must remain positive, so they are optimised on a logarithmic scale.
POSITIVE_PARAMETERS = (
    "late_budget_fraction",
    "tx_count_exponent",
    "max_target_bler",
    "correlation_decay",
    "olla_step_db",
    "wideband_std_db",
    "diversity_per_std_db",
    *coordinated.DEFAULT_PARAMETERS.values._fields,
    *coordinated.DEFAULT_PARAMETERS.joint._fields,
)
UPPER_BOUNDS = {"max_target_bler": 0.5, "late_budget_fraction": 20, "value_decay": 0.95}
# The standard deviation of each parameter's perturbation.
DEFAULT_NOISE_STD = 0.25
NOISE_STDS = {
    "fade_weight": 0.04,
    "slack_fade_weight": 0.04,
    "z_offset": 0.1,
    "z_base_db": 0.1,
    "z_std_weight": 0.1,
    "z_small_tb_db": 0.1,
    "z_idle_db": 0.1,
    "metric_scale": 0.15,
    "loss_price": 0.15,
    "uplink_loss_price": 0.15,
    "best_effort_value": 0.6,
    "overload_factor": 0.6,
    "interference_floor": 0.4,
}
# These have no effect on `coordinated` in the layouts that it is tuned on.
UNTUNED_IN_LAYOUTS = (
    "fade_weight",
    "slack_fade_weight",
    "started_bonus",
    "diversity_per_std_db",
    "array_interference_floor",
)
PRINT_INTERVAL = 10  # generations


def decode_parameters(defaults, offsets, untuned_names=()):
    """Convert the optimiser's `offsets`, which are in standard deviations from `defaults`, to parameters."""
    parameters = {}
    for (name, default), weight in zip(defaults._asdict().items(), offsets, strict=True):
        offset = 0 if name in untuned_names else NOISE_STDS.get(name, DEFAULT_NOISE_STD) * float(weight)
        value = default * np.exp(offset) if name in POSITIVE_PARAMETERS else default + offset
        parameters[name] = float(f"{min(value, UPPER_BOUNDS.get(name, np.inf)):.4g}")
    return type(defaults)(**parameters)


def decode_tuned(weights):
    return decode_parameters(tuned.DEFAULT_PARAMETERS, weights["tuned"])


def decode_coordinated(weights):
    parts = coordinated.DEFAULT_PARAMETERS._asdict().items()
    return coordinated.CoordinatedParameters(
        **{name: decode_parameters(defaults, weights[name], UNTUNED_IN_LAYOUTS) for name, defaults in parts}
    )


def create_tuned(weights, gnb):
    return tuned.TunedScheduler(gnb, decode_tuned(weights))


def create_coordinated(weights, gnb):
    return coordinated.create_coordinated_scheduler(gnb, decode_coordinated(weights))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scheduler", choices=("tuned", "coordinated"), default="tuned")
    parser.add_argument("--generations", type=int, default=250)
    parser.add_argument("--pairs", type=int, default=EVOLUTION["pair_count"], help="in each generation")
    parser.add_argument("--learning-rate", type=float, default=EVOLUTION["learning_rate"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=-1, help="default: one per core")
    arguments = parser.parse_args()
    initial_weights = {"tuned": np.zeros(len(tuned.DEFAULT_PARAMETERS))}
    decode = decode_tuned
    fitness = SchedulerFitness(create_tuned, [], arguments.seed)
    if arguments.scheduler == "coordinated":
        initial_weights = {name: np.zeros(len(part)) for name, part in coordinated.DEFAULT_PARAMETERS._asdict().items()}
        decode = decode_coordinated
        fitness = SchedulerFitness(create_coordinated, [], arguments.seed, uses_layouts=True)
    generations = evolve_weights(
        initial_weights,
        fitness,
        arguments.generations,
        seed=arguments.seed,
        workers=arguments.workers,
        **EVOLUTION | {"pair_count": arguments.pairs, "learning_rate": arguments.learning_rate},
    )
    for generation, (weights, _) in enumerate(tqdm(generations, total=arguments.generations), start=1):
        if generation % PRINT_INTERVAL == 0 or generation == arguments.generations:
            tqdm.write(repr(decode(weights)))


if __name__ == "__main__":
    main()
