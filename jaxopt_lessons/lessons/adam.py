"""Adam: both ideas at once, and all six compared"""

from collections.abc import Iterator

import numpy as np
import optax

import jaxopt_lessons as jl
from jaxopt_lessons import lab
from jaxopt_lessons.lab import plots
from jaxopt_lessons.lessons import cast
from jaxopt_lessons.lessons.claims import NEVER, Claim, at_least, at_most, near
from jaxopt_lessons.lessons.parts import Part, new_axes, picture, table
from jaxopt_lessons.lessons.stages import explorer, race

CONTENDERS: cast.Factories = {
    "descent": jl.sgd,
    "momentum": cast.OPTIMIZERS["momentum"],
    "AdaGrad": cast.textbook_adagrad,
    "RMSProp": jl.rmsprop,
    "AdaDelta": jl.adadelta,
    "Adam": jl.adam,
}


def teach() -> Iterator[Part]:
    yield from _the_rule()
    yield from _signal_and_noise()
    yield from _summary()


def _the_rule() -> Iterator[Part]:
    yield r"""
    Adam (Kingma and Ba, 2015) keeps two moving averages: of the gradient, like momentum, and of
    its square, like RMSProp. The usual values are $\beta_1 = 0.9$ and $\beta_2 = 0.999$.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g$$

    $$E \leftarrow \beta_2 E + (1 - \beta_2) g^2$$

    Both start at zero, so after $n$ steps their weights add up to only $1 - \beta^n$. Adam divides
    that bias out before it steps:

    $$\hat{m} = \frac{m}{1 - \beta_1^n} \qquad \hat{E} = \frac{E}{1 - \beta_2^n}$$

    $$\theta \leftarrow \theta - \frac{\eta \hat{m}}{\sqrt{\hat{E}} + \epsilon}$$

    On an even slope every step is then $\eta$, from the very first. Without the correction the
    first would be $0.1/\sqrt{0.001} \approx 3.16$ times too long, and the twelfth 6.57 times.
    """
    yield explorer(
        "adam",
        jl.adam,
        lab.problems.beale(),
        150,
        {
            "rate η": [0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0],
            "β₁": [0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95],
        },
        first=(0.2, 0.9),
        caption="With β₁ = 0, Adam is RMSProp with a long memory. A higher β₁ smooths the path, "
        "then makes it swing.",
    )
    run = lab.run(jl.adam(0.1), cast.slope(50), 12, state=True)
    yield Claim(
        "Steps 1 and 12 at η = 0.1", near([0.1] * 2, percent=0.1), run.step_lengths[[0, 11]]
    )
    uncorrected = optax.tree.get(run.states, "mu") / np.sqrt(optax.tree.get(run.states, "nu"))
    yield Claim(
        "The same uncorrected, in units of η", near([3.16, 6.57], by=0.01), uncorrected[[0, 11]]
    )


def _signal_and_noise() -> Iterator[Part]:
    yield r"""
    ### It slows down when gradients disagree

    RMSProp cannot stop, because $g/\sqrt{E}$ is about ±1 even when $g$ is pure noise. Adam has the
    *average* gradient on top, and gradients that disagree cancel there. On pure noise its steps
    shrink by themselves, to a root mean square of

    $$\eta \frac{\sqrt{1 - \beta_1}}{\sqrt{1 + \beta_1}} \approx 0.23 \eta$$

    Hops across a minimum cancel in the same way, so Adam comes to rest in the valley at the rate
    at which RMSProp bounces. The rest is not for ever: as $E$ fades, over thousands of steps, the
    effective rate climbs again. Adam is still best used with a schedule.
    """
    valley = lab.problems.narrow_valley()
    runs = {name: lab.run(CONTENDERS[name](0.05), valley, 400) for name in ("RMSProp", "Adam")}
    yield picture(plots.losses(runs, new_axes()), "Both at η = 0.05.")
    steps = lab.run(jl.adam(1.0), cast.slope(0).replace(noise=1.0), 20_000).step_lengths
    typical = np.sqrt(np.mean(steps**2))
    yield Claim("Step on pure noise, in units of η", near((0.1 / 1.9) ** 0.5, percent=8), typical)
    yield Claim("In the valley, RMSProp settles", near(NEVER), runs["RMSProp"].settle_step)
    yield Claim("In the valley, Adam settles", at_most(300), runs["Adam"].settle_step)


def _summary() -> Iterator[Part]:
    yield r"""
    ### All six

    | Method | Keeps | Gains | Pays |
    | --- | --- | --- | --- |
    | descent | nothing | simplicity | zigzags in valleys, crawls on plateaus |
    | momentum | a sum of $g$ | speed along valleys | overshoots |
    | AdaGrad | a sum of $g^2$ | a rate per parameter | steps die away |
    | RMSProp | a mean of $g^2$ | steps of one length | cannot stop |
    | AdaDelta | means of $g^2$ and $\Delta^2$ | the right units | starts slowly |
    | Adam | means of $g$ and $g^2$ | speed, and a rate per parameter | two arrays of state |

    Here is each method at its own best rate out of 31, from 1e-4 to 10, with its other settings at
    their usual values. AdaDelta's rate multiplies $\Delta$. The entries are steps to settle, out
    of 500. The last problem is logistic regression on real data, in batches of 16: Breast Cancer
    Wisconsin (Diagnostic), by Wolberg, Street and Mangasarian.
    """
    problems = [lab.problems.sigmoid_toy(), lab.problems.rosenbrock(), lab.problems.breast_cancer()]
    results = [lab.compare(CONTENDERS, problem, 500) for problem in problems]
    yield table(
        ["Method", *(problem.name for problem in problems)],
        [[name, *(result[name].settles for result in results)] for name in CONTENDERS],
    )
    yield """
    No method wins everywhere, and Adam need not be the fastest anywhere. It is the usual first
    choice because it does tolerably on all of them. These problems are tiny: they show how each
    method moves, and do not rank the methods for your network.
    """
    _, rosenbrock, real_data = results
    runs = {name: rosenbrock[name].run for name in CONTENDERS}
    yield race(runs, "500 steps along Rosenbrock's valley, each at its best rate.")
    yield picture(
        plots.sweep_curves({name: real_data[name].sweep for name in CONTENDERS}, new_axes()),
        "On real data, each method has its own range of good rates.",
        x="rate η",
    )
    winners = {next(iter(result)) for result in results}
    yield Claim("Different winners on the three problems", at_least(2), len(winners))
    solved = sum(np.isfinite(result["Adam"].settle_step) for result in results)
    yield Claim("Problems on which Adam settles", near(3), solved)
