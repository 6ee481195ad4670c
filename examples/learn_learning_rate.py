"""Learn Adam's learning rate by gradient descent, differentiating through a whole training run.

The model is a logistic regression on Breast Cancer Wisconsin (Diagnostic), by Wolberg, Street and
Mangasarian, from the UCI repository, as bundled with scikit-learn.
"""

import functools
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import rich.progress
import sklearn.datasets
import sklearn.model_selection
import typer

import jaxopt_lessons as jl
from jaxopt_lessons.cli.output import errors_as_messages, plot_file

FIRST_RATE = 1e-4
GRID = np.geomspace(FIRST_RATE, 1, 81)


def load_data():
    """Return (features, labels) for training, and for validation."""
    x, x_valid, y, y_valid = sklearn.model_selection.train_test_split(
        *sklearn.datasets.load_breast_cancer(return_X_y=True), test_size=0.5, random_state=0
    )
    mean, spread = x.mean(0), x.std(0)
    return ((x - mean) / spread, y), ((x_valid - mean) / spread, y_valid)


def loss(params, features, labels):
    return optax.sigmoid_binary_cross_entropy(features @ params["w"] + params["b"], labels).mean()


def loss_after_training(log_rate, training, validation, steps):
    """A function like any other: `jax.grad` and `jax.vmap` go through the optimizer."""
    tx = jl.adam(jnp.exp(log_rate))

    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params, *training), state, params)
        return (optax.apply_updates(params, updates), state), None

    start = {"w": jnp.zeros(training[0].shape[1]), "b": jnp.zeros(())}
    (params, _), _ = jax.lax.scan(step, (start, tx.init(start)), length=steps)
    return loss(params, *validation)


def descend(objective, rounds):
    """Return the rate and the loss of each round. Learning its logarithm keeps a rate positive."""
    loss_and_slope = jax.jit(jax.value_and_grad(objective))
    outer = jl.adam(optax.cosine_decay_schedule(0.5, rounds), b1=0.5)
    log_rate = jnp.log(np.float32(FIRST_RATE))
    state, history = outer.init(log_rate), []
    for _ in rich.progress.track(range(rounds), "Learning the rate"):
        value, slope = loss_and_slope(log_rate)
        history.append((np.exp(log_rate), value))
        update, state = outer.update(slope, state, log_rate)
        log_rate = optax.apply_updates(log_rate, update)
    return np.transpose(history)


def draw(rates, losses, grid_losses, steps):
    figure, ax = plt.subplots(figsize=(6.5, 4), layout="constrained")
    ax.semilogx(GRID, grid_losses, color="0.6", label=f"grid of {len(GRID)} rates, for comparison")
    ax.plot(rates, losses, "o", color="#0072B2", markersize=4, label="rounds of gradient descent")
    ax.plot(rates[-1], losses[-1], "*", color="#D55E00", ms=14, label=f"learned: {rates[-1]:.3g}")
    ax.annotate("start", (rates[0], losses[0]), (8, 0), textcoords="offset points")
    ax.set(xlabel="Adam's learning rate", ylabel=f"validation loss after {steps} steps")
    ax.legend()
    return figure


def main(
    steps: Annotated[int, typer.Option(min=1, max=10**5, help="Of each training run.")] = 100,
    rounds: Annotated[int, typer.Option(min=1, help="Updates of the rate.")] = 60,
    plot: Annotated[Path | None, typer.Option(help="A file to write or replace.")] = None,
):
    """Learn a learning rate by differentiating through training, and check it on a grid."""
    with errors_as_messages():
        plot = plot_file(plot, "learn_learning_rate", force=True)
    print(f"Device: {jax.devices()[0].device_kind}, jax {jax.__version__}")

    training, validation = load_data()
    objective = functools.partial(
        loss_after_training, training=training, validation=validation, steps=steps
    )
    rates, losses = descend(objective, rounds)
    grid_losses = jax.jit(jax.vmap(objective))(np.log(GRID))

    print(f"{'':<14}{'rate':>8}{'validation loss':>17}")
    for name, rate, value in [
        ("start", rates[0], losses[0]),
        ("learned", rates[-1], losses[-1]),
        ("best on a grid", GRID[grid_losses.argmin()], grid_losses.min()),
    ]:
        print(f"{name:<14}{rate:8.3g}{value:17.4f}")
    draw(rates, losses, grid_losses, steps).savefig(plot, dpi=150)
    print(f"Wrote {plot}")


if __name__ == "__main__":
    typer.run(main)
