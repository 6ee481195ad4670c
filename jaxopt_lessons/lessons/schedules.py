"""Schedules: start fast, finish carefully"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import optax

import jaxopt_lessons as jl
from jaxopt_lessons import lab
from jaxopt_lessons.lab import plots
from jaxopt_lessons.lessons import cast
from jaxopt_lessons.lessons.claims import NEVER, Claim, at_least, at_most, near
from jaxopt_lessons.lessons.parts import Part, new_axes, picture
from jaxopt_lessons.lessons.stages import explorer

STEPS = 2000
SEEDS = 256


def teach() -> Iterator[Part]:
    noisy = lab.problems.narrow_valley().replace(noise=1.0, threshold=0.02, name="noisy valley")
    yield from _noise_floor(noisy)
    yield from _shapes()


def _decaying_descent(rate: float, decay: float) -> optax.GradientTransformation:
    return jl.sgd(jl.schedules.inverse_time_decay(rate, decay))


def _noise_floor(noisy: lab.Problem) -> Iterator[Part]:
    yield r"""
    A gradient taken on a minibatch is the true gradient plus noise. Far from the minimum the true
    part wins. Close to it only the noise is left, and every step is a random kick. With noise of
    standard deviation $\sigma$, a direction of curvature $\lambda$ stops improving where the kicks
    balance the pull, at a mean loss of

    $$\frac{\eta \sigma^2}{2 (2 - \eta\lambda)}$$

    This floor is roughly proportional to the rate. A high rate gets there quickly and stays high;
    a low rate ends low and takes long. A *schedule* gives you both, by making the rate depend on
    the number of updates $k$ made so far. Inverse-time decay is the classic one:

    $$\eta_k = \frac{\eta_0}{1 + d k}$$
    """
    sliders = explorer(
        "descent",
        _decaying_descent,
        noisy,
        STEPS,
        {
            "first rate η₀": [0.01, 0.02, 0.05, 0.1, 0.15],
            "decay d": [0.0, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0],
        },
        first=(0.1, 0.0),
        caption="Without decay, descent wanders around the minimum for ever. Add decay and the "
        "cloud shrinks. Add too much and the run stops short.",
    )
    yield sliders
    optimizers = {
        "descent, η = 0.1": jl.sgd(0.1),
        "descent, η = 0.01": jl.sgd(0.01),
        "descent, decaying": _decaying_descent(0.1, 0.03),
    }
    curves = {label: _mean_losses(tx, noisy) for label, tx in optimizers.items()}
    shown = lab.run(jl.sgd(0.1), noisy, STEPS)
    averages = {label: dataclasses.replace(shown, losses=mean) for label, mean in curves.items()}
    yield picture(
        plots.losses(averages, new_axes()),
        f"The mean of {SEEDS} runs with σ = 1. The decaying rate starts at 0.1, with d = 0.03.",
    )
    settles = {d: sliders.results[0.1, d].settle_step for d in (0.0, 0.03, 1.0)}
    yield Claim("From η₀ = 0.1, settles with d = 0.03", at_most(1000), settles[0.03])
    yield Claim("The same with d = 0 and d = 1", near([NEVER] * 2), [settles[0.0], settles[1.0]])
    high, low, decaying = curves.values()
    curvatures = np.array([1, 10])
    for rate, curve in {0.1: high, 0.01: low}.items():
        floor = np.sum(rate / (2 * (2 - rate * curvatures)))
        yield Claim(f"The floor at η = {rate}", near(floor, percent=5), curve[1000:].mean())
    yield Claim(
        "Step 100: how many times lower decay is than η = 0.01",
        at_least(5),
        low[100] / decaying[100],
    )
    yield Claim("The same at step 2,000", at_least(3), low[-1] / decaying[-1])


def _mean_losses(tx: optax.GradientTransformation, problem: lab.Problem) -> np.ndarray:
    return np.mean(np.asarray(lab.sweep(lambda: tx, problem, STEPS, seeds=SEEDS).losses), axis=0)


def _shapes() -> Iterator[Part]:
    yield r"""
    ### How fast may the rate fall?

    On a slope whose gradient is 1, each step is exactly as long as the rate, so the sum of the
    rates is how far a run can travel. Inverse-time decay halves the rate after $1/d$ steps, but
    its sum grows without bound: it can reach a minimum at any distance. Exponential decay,
    $\eta_k = \eta_0 \gamma^k$, has the finite sum $\eta_0/(1 - \gamma)$, and a minimum beyond that
    is never reached.

    When the number of steps is known in advance, a common choice is a short *warm-up*, which
    keeps the first steps small while the gradients are at their wildest, and then half a cosine
    down to zero. On average it runs at half its peak rate.
    """
    schedules = {
        "inverse time": jl.schedules.inverse_time_decay(0.1, 0.01),
        "exponential": optax.exponential_decay(0.1, 1, 0.99),
        "warm-up, cosine": optax.warmup_cosine_decay_schedule(0.0, 0.1, 100, 1000),
    }
    runs = {
        f"descent, {name}": lab.run(jl.sgd(schedule), cast.slope(), 1000)
        for name, schedule in schedules.items()
    }
    ax = plots.step_lengths(runs, new_axes())
    ax.set(yscale="linear", ylim=(0, 0.105))
    yield picture(
        ax,
        "Three schedules. The area under each curve is the distance it covers.",
        x="updates k",
        y="rate η",
    )
    inverse, exponential, cosine = runs.values()
    yield Claim(
        "Inverse time, d = 0.01: the rate at k = 0, 100, 900",
        near([0.1, 0.05, 0.01], percent=0.01),
        inverse.step_lengths[[0, 100, 900]],
    )
    yield Claim("Distance with γ = 0.99", near(0.1 / (1 - 0.99), percent=0.1), -exponential.params)
    yield Claim("Mean rate of warm-up and cosine", near(0.05, percent=1), -cosine.params / 1000)
