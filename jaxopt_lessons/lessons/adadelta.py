"""AdaDelta: no rate, or a hidden one"""

from collections.abc import Iterator

import jax
import numpy as np

import jaxopt_lessons as jl
from jaxopt_lessons import lab
from jaxopt_lessons.lab import plots
from jaxopt_lessons.lessons.claims import Claim, at_least, near
from jaxopt_lessons.lessons.parts import Part, new_axes, picture
from jaxopt_lessons.lessons.stages import explorer


def teach() -> Iterator[Part]:
    toy, valley = lab.problems.sigmoid_toy(), lab.problems.narrow_valley()
    yield from _units(valley)
    yield from _slow_start(toy, valley)
    yield from _hidden_rate(toy)


def _units(valley: lab.Problem) -> Iterator[Part]:
    yield r"""
    If a parameter is in centimetres, its step should be in centimetres too. Descent's step is
    not: a gradient is loss *per* centimetre. RMSProp's $g/\sqrt{E}$ has no unit at all. In both,
    the rate has to make up the difference, which is why it must be tuned anew for each problem.

    AdaDelta (Zeiler, 2012) replaces RMSProp's rate by the recent size of its own steps $\Delta$:

    $$E \leftarrow \rho E + (1 - \rho) g^2$$

    $$\Delta = -\frac{\sqrt{D + \epsilon}}{\sqrt{E + \epsilon}} g$$

    $$D \leftarrow \rho D + (1 - \rho) \Delta^2$$

    $$\theta \leftarrow \theta + \Delta$$

    The gradient's units cancel, and $\Delta$ has the units of $\theta$. The usual values are
    $\rho = 0.95$ and $\epsilon = 10^{-6}$.

    To test this, restate the narrow valley in millimetres. Every coordinate is ten times larger
    and every gradient ten times smaller. Descent now covers a hundredth of the true distance in a
    step, and RMSProp a tenth. AdaDelta covers the same distance, with one catch: the $\epsilon$
    beside $D$ is a squared length, and must be converted too.
    """

    def in_millimetres(params: jax.Array, curvatures: jax.Array) -> jax.Array:
        return valley.loss(params / 10, curvatures)

    restated = valley.replace(loss=in_millimetres, start=10 * valley.start)
    pairs = {
        "descent": (jl.sgd(0.01), jl.sgd(0.01), 0.01),
        "RMSProp": (jl.rmsprop(0.01), jl.rmsprop(0.01), 0.1),
        "AdaDelta, ε unchanged": (jl.adadelta(eps=1e-6), jl.adadelta(eps=1e-6), 0.1),
        "AdaDelta, ε converted": (jl.adadelta(eps=1e-6), jl.adadelta(eps=1e-4), 1.0),
    }
    for name, (in_cm, in_mm, share) in pairs.items():
        before = lab.run(in_cm, valley, 1).step_lengths[0]
        after = lab.run(in_mm, restated, 1).step_lengths[0] / 10
        yield Claim(f"Share of the first step left: {name}", near(share, percent=1), after / before)


def _slow_start(toy: lab.Problem, valley: lab.Problem) -> Iterator[Part]:
    yield r"""
    ### The slow start

    At first there are no past steps, so $D = 0$ and only $\epsilon$ is left on top. Below,
    $E = (1 - \rho) g^2$. For any gradient that is not tiny, the first step is therefore

    $$|\Delta| \approx \frac{\sqrt{\epsilon}}{\sqrt{1 - \rho}} \approx 0.0045$$

    On the toy problem's plateau the gradient *is* tiny, so the $\epsilon$ below counts too, and the
    step is shorter still. From there AdaDelta has to lift itself: each step feeds $D$, which
    lengthens the next.
    """
    on_toy, in_valley = (lab.run(jl.adadelta(), problem, 160) for problem in (toy, valley))
    runs = {"AdaDelta": on_toy, "RMSProp, η = 0.03": lab.run(jl.rmsprop(0.03), toy, 160)}
    ax = plots.step_lengths(runs, new_axes())
    ax.set_ylim(bottom=1e-4)
    yield picture(ax, "RMSProp starts at full stride. AdaDelta takes over 100 steps to build up.")
    first_in_valley, first_on_toy = np.abs(in_valley.updates[0]), np.abs(on_toy.updates[0])
    yield Claim("First step in the valley", near([0.0045] * 2, by=5e-5), first_in_valley)
    yield Claim("First step on the toy problem", near([0.0035, 0.0039], by=5e-5), first_on_toy)
    growth = on_toy.step_lengths.max() / on_toy.step_lengths[0]
    yield Claim("Growth of the step on the toy problem", at_least(10), growth)


def _hidden_rate(toy: lab.Problem) -> Iterator[Part]:
    yield r"""
    ### ε is the rate in disguise

    In the other methods $\epsilon$ is a guard that seldom matters. Here it sets the first step,
    and through $D$ all the later ones. AdaDelta has not removed the rate so much as renamed it.
    Once $\epsilon$ dwarfs both averages, the two roots cancel, and AdaDelta is plain descent with
    $\eta = 1$, which settles at step 183.
    """
    yield explorer(
        "adadelta",
        lambda eps: jl.adadelta(eps=eps),
        toy,
        400,
        {"ε": [1e-10, 1e-9, 1e-8, 3e-8, 1e-7, 3e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2]},
        first=(1e-7,),
        caption="How far 400 steps get is up to ε.",
    )
    sweep = lab.sweep(jl.adadelta, toy, 3000, eps=np.geomspace(1e-9, 1, 19))
    yield picture(
        plots.sweep_curves({"AdaDelta": sweep}, new_axes()), "Steps to settle, by ε.", x="ε"
    )
    yield Claim(
        "Settles with ε = 1e-8, 1e-6, 1e-4, 1e-2",
        near([1902, 348, 210, 184], percent=1),
        sweep.settle_steps[[2, 6, 10, 14]],
    )
    yield Claim("Settles with ε = 1, like descent", near(183, by=1), sweep.settle_steps[-1])
