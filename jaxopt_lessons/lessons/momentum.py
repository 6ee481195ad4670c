"""Momentum: remember where you were going"""

from collections.abc import Iterator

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
    yield from _the_rule()
    yield from _two_forms()
    yield from _stability()
    yield from _best_speed()


def _the_rule() -> Iterator[Part]:
    yield r"""
    Gradient descent moves each parameter $\theta$ against its gradient $g$, scaled by a rate
    $\eta$:

    $$\theta \leftarrow \theta - \eta g$$

    One rate has to serve every direction. In a narrow valley, a rate that is safe across the
    steep walls barely moves along the floor. Momentum steps along a *velocity* $v$, a running sum
    in which old gradients fade by a factor $\mu$ at each step:

    $$v \leftarrow \mu v + g$$

    $$\theta \leftarrow \theta - \eta v$$

    Across the valley the gradient keeps changing sign, and cancels in the sum. Along the floor it
    keeps its sign, and adds up. With $\mu = 0$ this is plain descent again.
    """
    sliders = explorer(
        "momentum",
        jl.sgd,
        lab.problems.narrow_valley(),
        80,
        {
            "rate η": [0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.14, 0.18, 0.21, 0.25, 0.3, 0.35],
            "momentum μ": [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95],
        },
        first=(0.18, 0.0),
        caption="The loss is ½(x² + 10y²). Descent zigzags; raise the rate to 0.21 and it blows "
        "up. Now add momentum: a little rescues the run, and a lot makes it overshoot.",
    )
    yield sliders
    blown_up = [sliders.results[0.21, mu].diverged for mu in (0.0, 0.2)]
    yield Claim("Runs at η = 0.21 that blow up: with μ = 0, with μ = 0.2", near([1, 0]), blown_up)
    yield r"""
    ### Three steps by hand

    Start from $\theta = 1$ and $v = 0$, with $\eta = 0.1$ and $\mu = 0.9$, and let the gradients
    be 0.5, 0.5 and −0.2. The first velocity is 0.5. The second is 0.9 × 0.5 + 0.5 = 0.95. The
    third gradient points the other way, yet 0.9 × 0.95 − 0.2 = 0.655 is still positive: the
    parameter coasts on.

    If the gradient never changes, the velocity approaches $g(1 + \mu + \mu^2 + \ldots)$, which is
    $g/(1 - \mu)$. So $\mu = 0.9$ makes steps on a long slope ten times longer.
    """
    param, velocity, history = jnp.ones(()), jnp.zeros(()), []
    for grad in jnp.array([0.5, 0.5, -0.2]):
        param, velocity = jl.sgd_momentum_step(param, grad, velocity, 0.1, 0.9)
        history.append((param, velocity))
    params, velocities = np.transpose(history)
    yield Claim("The three velocities", near([0.5, 0.95, 0.655], by=1e-6), velocities)
    yield Claim("The three parameters", near([0.95, 0.855, 0.7895], by=1e-6), params)
    lengths = lab.run(jl.sgd(0.1, 0.9), cast.slope(), 200).step_lengths
    yield Claim(
        "Growth of the step on a long slope", near(10, percent=0.1), lengths[-1] / lengths[0]
    )


def _two_forms() -> Iterator[Part]:
    yield r"""
    ### Two forms that agree until the rate changes

    The rule above is PyTorch's. Sutskever's form, which Keras uses, puts the rate inside the
    velocity:

    $$v \leftarrow \mu v + \eta g$$

    $$\theta \leftarrow \theta - v$$

    At a constant rate its velocity is just $\eta$ times the other, and the paths are the same.
    Cut the rate tenfold, and PyTorch's form slows tenfold at once. Sutskever's still carries the
    old rate in its velocity: its next step keeps $\mu + (1 - \mu)/10$ of its length. This is one
    reason why a ported model trains differently under the same schedule.
    """
    cut = optax.piecewise_constant_schedule(0.1, {100: 0.1})
    runs = {
        f"momentum, {name}": lab.run(jl.sgd(cut, 0.9, lr_in_momentum=inside), cast.slope(), 160)
        for name, inside in {"PyTorch's": False, "Sutskever's": True}.items()
    }
    yield picture(plots.step_lengths(runs, new_axes()), "The rate drops tenfold after step 100.")
    pytorch, sutskever = (run.step_lengths for run in runs.values())
    gap = np.abs(pytorch - sutskever)[:100].max()
    yield Claim("Largest gap between their steps before the cut", at_most(1e-5), gap)
    kept = [pytorch[100] / pytorch[99], sutskever[100] / sutskever[99]]
    yield Claim("Share of the step kept: PyTorch's, Sutskever's", near([0.1, 0.91], by=1e-3), kept)


def _stability() -> Iterator[Part]:
    yield r"""
    ### Where it is stable

    Near a minimum, a loss is a sum of parabolas $\frac{1}{2}\lambda x^2$, one per direction, each
    with its own curvature $\lambda$. On one of them $g = \lambda x$, and removing $v$ from the rule
    leaves a recurrence:

    $$x_{k+1} = c x_k - \mu x_{k-1} \qquad c = 1 + \mu - \eta\lambda$$

    Its solutions go as $r^k$, where $r^2 - c r + \mu = 0$. They shrink when both roots lie inside
    the unit circle, and for $0 \le \mu < 1$ that means

    $$0 < \eta\lambda < 2 + 2\mu$$

    Momentum can almost double the largest safe rate.
    """
    parabola = lab.Problem(lambda x: x**2 / 2, 1.0, threshold=1e-6, name="parabola with λ = 1")
    rates, momenta = np.linspace(0.025, 4.375, 88), np.linspace(0, 0.98, 50)
    grid = lab.sweep(jl.sgd, parabola, 2000, learning_rate=rates, momentum=momenta)
    ax = plots.heatmap(grid, new_axes())
    ax.plot(2 + 2 * momenta, momenta, color="black", linestyle="dashed")
    ax.set(xlabel="rate η", ylabel="momentum μ")
    yield picture(ax, f"{grid.diverged.size:,} runs. The dashed line is the theory, 2 + 2μ.")
    first_to_diverge = rates[grid.diverged.argmax(axis=0)]
    yield Claim(
        "Lowest diverging rate at μ = 0, 0.5, 0.9",
        near([2, 3, 3.8], by=0.05),
        first_to_diverge[[0, 25, 45]],
    )
    beyond = rates[:, None] - (2 + 2 * momenta)
    wrong = (grid.diverged != (beyond > 0)) & (np.abs(beyond) > 0.01)
    yield Claim("Runs more than 0.01 on the wrong side of the line", near(0), wrong.sum())


def _best_speed() -> Iterator[Part]:
    yield r"""
    ### How much faster

    Let the condition number $\kappa$ be the largest curvature over the smallest. The best rate
    makes the steepest and the flattest direction shrink equally fast. At each step, the distance
    to the minimum is then multiplied by

    $$\frac{\kappa - 1}{\kappa + 1} \qquad \text{for descent,}$$

    $$\frac{\sqrt{\kappa} - 1}{\sqrt{\kappa} + 1} \qquad \text{with the best momentum.}$$

    Momentum takes the square root of the difficulty (Goh, "Why Momentum Really Works", Distill,
    2017). With curvatures 1 and 100, descent's best rate is 2/101. Momentum's best is
    $\eta = (2/11)^2$ with $\mu = (9/11)^2$. There the two roots coincide, which multiplies the
    distance by a further factor of $k$, so the measured figure lies a little above the formula.
    """
    bowl = lab.problems.quadratic(100).replace(name="quadratic with κ = 100")
    runs = {
        "descent": lab.run(jl.sgd(2 / 101), bowl, 400),
        "momentum": lab.run(jl.sgd((2 / 11) ** 2, (9 / 11) ** 2), bowl, 400),
    }
    yield picture(plots.losses(runs, new_axes()), "Each at its best settings.")
    descent, momentum = runs.values()

    def contraction(run: lab.Run) -> float:
        return (np.hypot(*run.path[160]) / np.hypot(*run.path[80])) ** (1 / 80)

    yield Claim("Contraction per step, descent", near(99 / 101, by=1e-3), contraction(descent))
    yield Claim("Contraction per step, momentum", near(9 / 11, by=0.01), contraction(momentum))
    speed_up = descent.settle_step / momentum.settle_step
    yield Claim("How many times sooner momentum settles", at_least(5), speed_up)
