"""Times lab.sweep against a hand-written vmap of a scan, and against a Python loop.

All three run optax's RMSProp on the sigmoid toy and keep every loss. Compilation is excluded.
Then it times the lab with our Adam against the lab with optax's.
Run it as `python benchmarks/sweep.py`.
"""

import argparse
import functools
import itertools

import jax
import numpy as np
import optax
import timing

import jaxopt_lessons as jl
from jaxopt_lessons import lab

PROBLEM = lab.problems.sigmoid_toy()


def step(rate, params, state):
    loss, grads = jax.value_and_grad(PROBLEM.loss)(params)
    updates, state = optax.rmsprop(rate).update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def python_loop(rates, steps, jitted_step=jax.jit(step)):  # noqa: B008
    curves = []
    for rate in rates:
        rate = jax.device_put(rate)
        params, state, losses = PROBLEM.start, optax.rmsprop(rate).init(PROBLEM.start), []
        for _ in range(steps + 1):
            params, state, loss = jitted_step(rate, params, state)
            losses.append(loss)
        curves.append(losses)
    return jax.block_until_ready(curves)


@jax.jit(static_argnums=1)
def vmap_of_scan(rates, steps):
    def one_run(rate):
        def body(carry, _):
            *carry, loss = step(rate, *carry)
            return carry, loss

        start = [PROBLEM.start, optax.rmsprop(rate).init(PROBLEM.start)]
        return jax.lax.scan(body, start, length=steps + 1)[1]

    return jax.vmap(one_run)(rates)


def compare_optimizers(rates, steps):
    """The lab with our Adam, against the lab with optax's."""
    fresh = itertools.count(1)
    for problem in (PROBLEM, lab.problems.breast_cancer()):
        ways = {
            "lab.run": lambda library, tx, on=problem: lab.run(tx, on, steps),
            "lab.run, a new rate": lambda library, tx, on=problem: lab.run(
                library.adam(0.1 / next(fresh)), on, steps
            ),
            "lab.sweep": lambda library, tx, on=problem: lab.sweep(
                library.adam, on, steps, learning_rate=rates
            ),
        }
        for name, way in ways.items():
            calls = [functools.partial(way, library, library.adam(0.1)) for library in (jl, optax)]
            runs = [
                lambda n, call=call: [np.asarray(call().losses) for _ in range(n)] for call in calls
            ]
            ratio, spread = timing.speedup(*timing.race(runs, 1))
            print(f"{name}, {problem.name}: optax's Adam takes {ratio:.2f} ±{spread:.2f} as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--looped", type=int, default=10, help="rates timed in the Python loop")
    args = parser.parse_args()
    rates = np.geomspace(1e-3, 10, args.rates, dtype=np.float32)
    looped = rates[: args.looped]

    contenders = {
        "lab.sweep": lambda: lab.sweep(optax.rmsprop, PROBLEM, args.steps, learning_rate=rates),
        "vmap of scan": lambda: vmap_of_scan(rates, args.steps),
        "Python loop": lambda: python_loop(looped, args.steps),
    }
    # The first call compiles, and shows that all three compute the same curve at the lowest rate.
    ours, *others = (work() for work in contenders.values())
    for curves in others:
        np.testing.assert_allclose(ours.losses[0], np.array(curves[0]), rtol=1e-2)

    runs = [lambda _, work=work: jax.block_until_ready(work()) for work in contenders.values()]
    samples = [*timing.race(runs[:2], 2, warm_up=False), timing.race(runs[2:], 0, warm_up=False)]
    times = dict(zip(contenders, map(np.median, samples), strict=True))
    times["Python loop"] *= len(rates) / len(looped)
    print(f"{len(rates):,} rates × {args.steps:,} steps, jax {jax.__version__}, {jax.devices()[0]}")
    for name, taken in times.items():
        print(f"{name:<13}{taken:9.4f} s {taken / times['lab.sweep']:9.2f}× lab.sweep's time")
    print(f"The loop was timed on {len(looped)} rates and scaled up.")
    compare_optimizers(rates[::10], args.steps)


if __name__ == "__main__":
    main()
