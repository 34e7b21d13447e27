"""Tune the feature weights of the window scheduler `greedy` on the split `tune`, and print them.

    python scripts/tune_greedy_weights.py

The optimisation starts from the weights in `sb3_nr.slicing.search.realtime`.
"""

from rich.progress import track

from sb3_nr.slicing.search.candidates import FEATURES
from sb3_nr.slicing.search.realtime import get_greedy_arrays
from sb3_nr.training.evolution import evolve_weights
from sb3_nr.training.slicing import create_fitness

GENERATION_COUNT = 600
SEED = 1


def main():
    fitness = create_fitness([], SEED, "tune")
    generations = evolve_weights(
        get_greedy_arrays(), fitness, GENERATION_COUNT, pair_count=8, noise_std=0.13, learning_rate=0.03, seed=SEED
    )
    arrays, _ = list(track(generations, "Tuning", GENERATION_COUNT))[-1]
    weights = arrays["weight_0"][0]
    print({name: round(float(weight), 2) for name, weight in zip(FEATURES, weights, strict=True)})


if __name__ == "__main__":
    main()
