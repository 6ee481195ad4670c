"""AdaGrad: a rate for every parameter, and steps that die"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lessons as jl
from jaxopt_lessons import lab
from jaxopt_lessons.lab import plots
from jaxopt_lessons.lessons import cast
from jaxopt_lessons.lessons.claims import Claim, at_least, at_most, near
from jaxopt_lessons.lessons.parts import Part, new_axes, picture
from jaxopt_lessons.lessons.stages import explorer


def teach() -> Iterator[Part]:
    valley = lab.problems.narrow_valley()
    yield from _the_rule(valley)
    yield from _dying_steps(valley)
    yield from _turned_valley()


def _the_rule(valley: lab.Problem) -> Iterator[Part]:
    yield r"""
    A schedule lowers one rate for all parameters. AdaGrad (Duchi, Hazan and Singer, 2011) gives
    each parameter its own, by dividing by the size of all the gradients that it has seen:

    $$G \leftarrow G + g^2$$

    $$\theta \leftarrow \theta - \frac{\eta g}{\sqrt{G + \epsilon}}$$

    The tiny $\epsilon$ only prevents a division by zero. Steep directions are slowed and flat ones
    hurried: the first step is $\eta$ in every coordinate, whatever its gradient. A parameter that
    seldom gets a gradient, such as the embedding of a rare word, keeps a high rate for when it
    does. Seen in one example of a hundred, it keeps a rate $\sqrt{100}$ times higher.

    Here $G$ starts at zero. Like optax, `jl.adagrad` starts it at 0.1 unless you pass
    `initial_accumulator_value=0.0`.
    """
    yield explorer(
        "adagrad",
        cast.textbook_adagrad,
        valley,
        150,
        {"rate η": [0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 1.0, 1.5, 2.0, 4.0]},
        first=(0.1,),
        caption="The path sets off diagonally, with no zigzag. At a low rate it runs out of breath "
        "on the way. At a high rate it overshoots, but never blows up.",
    )
    yield Claim(
        "First step at η = 0.05, from gradients −4 and 10",
        near([0.05, -0.05], percent=0.01),
        lab.run(cast.textbook_adagrad(0.05), valley, 150).updates[0],
    )
    features = jnp.ones((100, 2)).at[1:, 1].set(0)
    sparse = lab.Problem(lambda w, x: jnp.sum(x * w), jnp.zeros(2), data=features, batch_size=1)
    states = lab.run(cast.textbook_adagrad(0.05), sparse, 20_000, state=True).states
    common, rare = optax.tree.get(states, "sum_of_squares")[-1]
    yield Claim(
        "A rare feature's rate over a common one's", near(10, by=1.5), (common / rare) ** 0.5
    )


def _dying_steps(valley: lab.Problem) -> Iterator[Part]:
    yield r"""
    ### The steps die away

    $G$ only grows. Under a constant gradient it is $n g^2$ after $n$ steps, so step $n$ has length
    $\eta/\sqrt{n}$ although nothing about the slope has changed. Those steps add up to less than
    $2\eta\sqrt{n}$: to go twice as far takes four times as long.

    In a valley it is worse, because the large early gradients stay in $G$ while the gradient
    itself shrinks. With $\eta = 0.05$, a thousand steps cover less than 3.2 along the floor, and
    the minimum is 4 away.
    """
    lengths = lab.run(cast.textbook_adagrad(1.0), cast.slope(), 10_000).step_lengths
    run = lab.run(cast.textbook_adagrad(0.05), valley, 1000, state=True)
    yield picture(
        plots.state({"AdaGrad": run}, "sum_of_squares", new_axes()),
        "At η = 0.05, the sum G never falls…",
        y="sum of squares G (its norm)",
    )
    yield picture(plots.step_lengths({"AdaGrad": run}, new_axes()), "…so the steps never recover.")
    yield Claim(
        "Steps 1, 100 and 10,000 on an even slope, η = 1",
        near([1, 0.1, 0.01], percent=0.1),
        lengths[[0, 99, 9999]],
    )
    sums = optax.tree.get(run.states, "sum_of_squares")
    yield Claim("Steps at which G falls", near(0), np.sum(np.diff(sums, axis=0) < 0))
    covered = run.path[-1, 0] - run.path[0, 0]
    yield Claim("Distance along the floor in 1,000 steps", at_most(2 * 0.05 * 1000**0.5), covered)


def _turned_valley() -> Iterator[Part]:
    yield r"""
    ### It only sees along the axes

    A rate per parameter can stretch the axes, but it cannot turn them. Rotate a valley by 45°, and
    both parameters look equally steep. Descent does not notice the rotation. AdaGrad loses its
    advantage, and so would RMSProp, AdaDelta and Adam, which all scale each parameter alone.
    """
    upright = lab.problems.quadratic(100).replace(window=((-5.5, 3.0), (-4.0, 1.6)))
    turn = np.sqrt(0.5) * np.array([[1, 1], [-1, 1]])

    def turned_loss(params: jax.Array, curvatures: jax.Array) -> jax.Array:
        return upright.loss(jnp.sum(turn * params, axis=1), curvatures)

    turned = upright.replace(
        loss=turned_loss,
        start=turn.T @ np.asarray(upright.start),
        name="the same, turned by 45°",
    )
    factories: cast.Factories = {"descent": jl.sgd, "AdaGrad": cast.textbook_adagrad}
    rates = np.geomspace(2e-3, 2, 25)
    before, after = (
        lab.compare(factories, p, 1000, learning_rate=rates) for p in (upright, turned)
    )
    for results, caption in [(before, "Along the axes"), (after, "Turned")]:
        runs = {name: results[name].run for name in factories}
        descent, adagrad = (results[name].settles for name in factories)
        yield picture(
            plots.paths(runs, new_axes()),
            f"{caption}, at their best rates up to 2: descent settles at step {descent} and "
            f"AdaGrad at step {adagrad}.",
        )
    slowdown = {name: after[name].settle_step / before[name].settle_step for name in factories}
    yield Claim("Slowdown from turning, descent", near(1, by=0.01), slowdown["descent"])
    yield Claim("Slowdown from turning, AdaGrad", at_least(10), slowdown["AdaGrad"])
