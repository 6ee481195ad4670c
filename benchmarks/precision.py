"""Trains the example's transformer with its weights and state in each precision.

For each seed, every row has the same starting weights, batches and hyperparameters, and computes
in float32: only the stored dtypes differ. Run `python benchmarks/precision.py`.
"""

import argparse

import jax
import numpy as np
import optax
from training import example, train

# A high rate and a fifth of it, at which more steps are too small for a half-precision weight.
RATES = {"adamw": (3e-3, 6e-4), "muon": (1e-2, 2e-3), "lion": (1e-3, 2e-4)}

EIGHT_BITS = {
    "float32 weights, 8-bit state": {"state_dtype": "int8"},
    "bfloat16 weights, 8-bit state": {"dtype": "bfloat16", "state_dtype": "int8"},
}
HALVES = {
    "bfloat16 weights, float32 state": {"dtype": "bfloat16"},
    "bfloat16 weights and state": {"dtype": "bfloat16", "state_dtype": "bfloat16"},
    "bfloat16 weights and state, with optax": {"dtype": "bfloat16", "library": optax},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--steps", type=int, default=example.Settings.steps)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    def losses(optimizer, rate, **options):
        seeds = range(args.seeds)
        return np.array([train(optimizer, args.steps, rate, seed, **options) for seed in seeds])

    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    print("| | Stored | High rate | Low rate |\n|---|---|---|---|")
    for optimizer in args.optimizers:
        exact = {rate: losses(optimizer, rate) for rate in RATES[optimizer]}
        cells = (f"{each.mean():.3f} nats at {rate:g}" for rate, each in exact.items())
        print(f"| {optimizer} | all float32 | {' | '.join(cells)} |")
        for row, options in (EIGHT_BITS | HALVES if optimizer == "adamw" else EIGHT_BITS).items():
            gaps = (losses(optimizer, rate, **options) / each - 1 for rate, each in exact.items())
            cells = (f"{x.mean():+.2%} ({x.min():+.2%} to {x.max():+.2%})" for x in gaps)
            print(f"| | {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
