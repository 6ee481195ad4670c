"""Whole runs of the example's transformer, each compiled once for all rates and seeds."""

import functools
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxopt_lessons as jl

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import train_transformer as example

TRAINING, HELD_OUT = example.split_windows(example.read_text(None))


def fresh_model(seed, dtype="float32"):
    model = example.Transformer(example.SIZES["tiny"], nnx.Rngs(seed))
    graph, weights = nnx.split(model)
    return graph, optax.tree.cast(weights, dtype)


def batches_of(steps, seed):
    settings = example.Settings(seed=seed)
    return np.stack([example.batch_at(step, TRAINING, settings) for step in range(1, steps + 1)])


@functools.cache
def compiled_run(optimizer, steps, dtype="float32", library=jl, **options):
    """A function from the weights, the rate and the batches to the final held-out loss."""
    graph, weights = fresh_model(0, dtype)

    def loss(weights, windows):
        return example.mean_loss(nnx.merge(graph, weights), windows)

    def run(weights, rate, batches):
        settings = example.Settings(
            steps=steps, learning_rate=rate, optimizer=optimizer, recipe="plain"
        )
        tx = example.make_optimizer(settings, library, **options)

        def step(carry, windows):
            updates, state = tx.update(jax.grad(loss)(carry[0], windows), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return loss(jax.lax.scan(step, (weights, tx.init(weights)), batches)[0][0], HELD_OUT)

    return jax.jit(run).lower(weights, 0.0, batches_of(steps, 0)).compile()


@functools.cache
def train(optimizer, steps, rate, seed, dtype="float32", **options):
    """The held-out loss at the end. A run that diverges gets an infinite one."""
    run = compiled_run(optimizer, steps, dtype, **options)
    loss = float(run(fresh_model(seed, dtype)[1], rate, batches_of(steps, seed)))
    described = f"{optimizer}, {steps} steps, rate {rate:g}, seed {seed}, {dtype} {options or ''}"
    print(f"{described}: {loss:.4f}", file=sys.stderr)
    return loss if np.isfinite(loss) else np.inf
