"""Steps and seconds that Muon and SOAP need to reach AdamW's final held-out loss.

It trains the example's transformer in float32. Each optimizer's rate is tuned on the first seed.
A run's schedule is made for its own length, so each length is a whole run, and the length at which
the mean loss over the seeds equals AdamW's is interpolated. Run `python benchmarks/convergence.py`.
"""

import argparse

import jax
import numpy as np
import timing
from training import batches_of, compiled_run, example, fresh_model, train

OPTIMIZERS = "adamw", "muon", "soap"
RATES = 3e-3 * 2.0 ** np.arange(-3, 7)


def seconds_per_step(steps=100):
    """Each optimizer's whole training step, timed in turns."""
    inputs = fresh_model(0)[1], 1e-3, batches_of(steps, 0)
    runs = [compiled_run(optimizer, steps) for optimizer in OPTIMIZERS]
    samples = timing.race(
        [lambda _, run=run: float(run(*inputs)) for run in runs], 0, warm_up=False
    )
    return dict(zip(OPTIMIZERS, np.median(samples, axis=1) / steps, strict=True))


def tuned_rate(optimizer, steps):
    """Walk along the grid, from the example's rate, until both neighbours are worse."""
    index = np.abs(np.log(RATES / example.RATES[optimizer])).argmin()
    while True:
        near = range(max(index - 1, 0), min(index + 2, len(RATES)))
        best = min(near, key=lambda i: train(optimizer, steps, float(RATES[i]), 0))
        if best == index:
            return float(RATES[index])
        index = best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=example.Settings.steps, help="AdamW's")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.4, 0.6, 0.8], help="of those")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    def row(optimizer, steps, rate):
        losses = [train(optimizer, steps, rate, seed) for seed in range(args.seeds)]
        spread = f"{np.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"
        print(f"| {optimizer} | {rate:g} | {steps} | {spread} |", flush=True)
        return np.mean(losses), steps

    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    print("| | Rate | Steps | Held-out loss |\n|---|---|---|---|")
    goal, _ = row("adamw", args.steps, tuned_rate("adamw", args.steps))
    needed = {"adamw": args.steps}
    for optimizer in OPTIMIZERS[1:]:
        lengths = sorted(round(share * args.steps) for share in args.shares)
        rate = tuned_rate(optimizer, lengths[0])
        curve = np.transpose(sorted(row(optimizer, steps, rate) for steps in lengths))
        needed[optimizer] = np.interp(goal, *curve, left=np.nan, right=np.nan)

    print("\nTo AdamW's loss; nan means that it lies outside the lengths tried.\n")
    print("| | Steps | ms per step | Seconds |\n|---|---|---|---|")
    for optimizer, each in seconds_per_step().items():
        steps = needed[optimizer]
        print(f"| {optimizer} | {steps:.0f} | {each * 1e3:.1f} | {steps * each:.1f} |")


if __name__ == "__main__":
    main()
