"""Write an optimizer as a `jl.Rule`, put it in a chain, and race it in the lab."""

import functools
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import rich.progress
import typer

import jaxopt_lessons as jl
from jaxopt_lessons import lab
from jaxopt_lessons.cli.output import errors_as_messages, plot_file


class Atan2(jl.Rule):
    """Adam with atan2(m̂, √v̂) in place of m̂ / (√v̂ + ε): no ε to tune, and bounded steps."""

    b1: jl.engine.Decay = 0.9
    b2: jl.engine.Decay = 0.999

    def slots(self):
        return {"mu": jl.Slot(), "nu": jl.Slot(squared=True)}

    def step(self, grad, slots, t):
        slots.mu = self.b1.average(slots.mu, grad)
        slots.nu = self.b2.average(slots.nu, grad**2)
        mean, square = self.b1.unbiased(slots.mu), self.b2.unbiased(slots.nu)
        return self.learning_rate * jnp.arctan2(mean, jnp.sqrt(square))


def clipped_atan2(learning_rate, **options):
    """The engine adds pytrees, checks, schedules and options: `weight_decay`, `state_dtype`, ..."""
    atan2 = jl.from_rule(Atan2(learning_rate), **options)
    return jl.chain(jl.clip_by_global_norm(1.0), atan2)


RUNNERS = {
    "clipped atan2": clipped_atan2,
    "Adam": jl.adam,
    "RMSProp": jl.rmsprop,
    "momentum": functools.partial(jl.sgd, momentum=0.9),
}


def main(
    steps: Annotated[int, typer.Option(min=1, max=10**6, help="Updates in each run.")] = 300,
    plot: Annotated[Path | None, typer.Option(help="A file to write or replace.")] = None,
):
    """Race an optimizer of your own against three others, each at its best learning rate."""
    with errors_as_messages():
        plot = plot_file(plot, "own_rule", force=True)
    print(f"Device: {jax.devices()[0].device_kind}, jax {jax.__version__}")

    problem = lab.problems.beale()
    best = {
        name: lab.tune(factory, problem, steps, learning_rate=lab.comparisons.RATES)
        for name, factory in rich.progress.track(RUNNERS.items(), "Tuning")
    }
    print(f"{'':<14}{'best rate':>10}{'settles at step':>17}{'last loss':>11}")
    for name, result in lab.comparisons.ranked(best).items():
        rate = result.settings["learning_rate"]
        print(f"{name:<14}{rate:10.3g}{result.settles:>17}{result.final_loss:11.1e}")

    runs = {name: result.run for name, result in best.items()}
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    lab.plots.paths(runs, left)
    lab.plots.losses(runs, right)
    figure.savefig(plot, dpi=150)
    print(f"Wrote {plot}")


if __name__ == "__main__":
    typer.run(main)
