"""RMSProp: steps of one length, whatever the slope"""

from collections.abc import Iterator

import jax
import numpy as np

import jaxopt_lessons as jl
from jaxopt_lessons import lab
from jaxopt_lessons.lab import plots
from jaxopt_lessons.lab.plots import style
from jaxopt_lessons.lessons import cast
from jaxopt_lessons.lessons.claims import NEVER, Claim, at_most, between, near, show
from jaxopt_lessons.lessons.parts import Part, new_axes, picture, table
from jaxopt_lessons.lessons.stages import explorer

STEPS = 3000
STARTS = 200


def teach() -> Iterator[Part]:
    yield from _the_rule()
    yield from _the_bounce()
    yield from _table_of_rates()
    yield from _chaos()


def _the_rule() -> Iterator[Part]:
    yield r"""
    AdaGrad's steps die because it never forgets. RMSProp (Tieleman and Hinton, 2012) replaces the
    sum by a moving average, which with $\beta = 0.9$ remembers about the last ten gradients:

    $$E \leftarrow \beta E + (1 - \beta) g^2$$

    $$\theta \leftarrow \theta - \eta \frac{g}{\sqrt{E + \epsilon}}$$

    $\sqrt{E}$ is the recent size of $g$, so $g/\sqrt{E}$ is about ±1, and a step is about $\eta$
    long at any scale of gradient. That pays on a plateau. Our toy problem fits one sigmoid neuron
    $\sigma(wx + b)$ to the points (0.5, 0.2) and (2.5, 0.9) by squared error, and starts where the
    neuron is saturated. Descent crawls there, and RMSProp keeps its pace.
    """
    toy = lab.problems.sigmoid_toy()
    runs = {
        "descent, η = 1": lab.run(jl.sgd(1.0), toy, 300),
        "RMSProp, η = 0.1": lab.run(jl.rmsprop(0.1), toy, 300),
    }
    yield picture(plots.paths(runs, new_axes()), "Both leave the plateau at the lower left.")
    yield picture(plots.losses(runs, new_axes()), "RMSProp leaves it sooner, then bounces.")
    yield Claim(
        "Step 200 at η = 0.1, on slopes of 0.01, 1 and 1,000",
        near([0.1] * 3, percent=0.1),
        [lab.run(jl.rmsprop(0.1), cast.slope(g), 200).step_lengths[-1] for g in (0.01, 1, 1000)],
    )


def _the_bounce() -> Iterator[Part]:
    yield r"""
    ### It cannot stop

    A step that is always $\eta$ long cannot land on a minimum. RMSProp ends up hopping over it,
    from $\eta/2$ on one side to $\eta/2$ on the other. In the narrow valley with $\eta = 0.05$ it
    alternates around (±0.025, ±0.025), where the loss is 0.0034, and it never stays under 1e-4.

    The cure is a schedule. With $\eta_k = 0.05/(1 + 0.01k)$ the hops shrink as the rate does, and
    the loss falls as its square.
    """
    valley = lab.problems.narrow_valley()
    runs = {
        "RMSProp, constant": lab.run(jl.rmsprop(0.05), valley, 2000),
        "RMSProp, decaying": lab.run(
            jl.rmsprop(jl.schedules.inverse_time_decay(0.05, 0.01)), valley, 2000
        ),
    }
    constant, decaying = runs.values()
    sliders = explorer(
        "rmsprop",
        lambda rate, decay: jl.rmsprop(jl.schedules.inverse_time_decay(rate, decay)),
        valley,
        2000,
        {
            "first rate η₀": [0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0],
            "decay d": [0.0, 0.01, 0.03, 0.1, 0.3],
        },
        first=(0.3, 0.0),
        caption="The run ends up hopping between the pink dots. Decay closes the gap: try "
        "the text's 0.05 with d = 0.01.",
    )
    yield sliders
    ax = plots.losses(runs, new_axes())
    ax.set_ylim(bottom=1e-7)
    yield picture(ax, "A constant rate of 0.05 has a floor; a decaying one does not.")
    last, before = constant.path[-1], constant.path[-2]
    yield Claim("Constant rate: last |x| and |y|", near([0.025] * 2, percent=1), np.abs(last))
    yield Claim("Ratio to x and y a step earlier", near([-1, -1], by=0.01), last / before)
    yield Claim("Constant rate: last loss", near(0.0034, percent=2), constant.losses[-1])
    yield Claim("Constant rate: settles under 1e-4", near(NEVER), constant.settle_step)
    settles = sliders.results[0.05, 0.01].settle_step
    yield Claim("Decaying rate: settles under 1e-4", at_most(1000), settles)
    yield Claim("Decaying rate: loss at step 2,000", near(7.7e-6, percent=2), decaying.losses[-1])


def _table_of_rates() -> Iterator[Part]:
    yield r"""
    ### Compare each at its own rate

    A run *settles* at the first step from which its loss stays under a threshold, here 1e-3, to
    the end. A dip in the last few steps does not count: RMSProp at 0.3 keeps dipping, and keeps
    coming back up. These are the steps to settle on the toy problem, out of 3,000:
    """
    toy, rates = lab.problems.sigmoid_toy(), [0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10]
    factories: cast.Factories = {"descent": jl.sgd, "RMSProp": jl.rmsprop}
    grid = np.union1d(rates, np.geomspace(0.0011, 9, 120))
    sweeps = {name: lab.sweep(f, toy, STEPS, learning_rate=grid) for name, f in factories.items()}
    descent, rmsprop = (s.settle_steps[np.searchsorted(grid, rates)] for s in sweeps.values())
    rows = zip(rates, descent, rmsprop, strict=True)
    yield table(["rate η", *factories], [map(show, row) for row in rows])
    yield r"""
    The two want different rates. RMSProp at 0.1 beats descent at 1, but 183 steps is descent's
    best only among rates up to 1: at 10 it wins easily. One shared rate, or one badly chosen
    range, can make either look better.
    """
    yield picture(
        plots.sweep_curves(sweeps, new_axes()), f"The same for {len(grid)} rates.", x="rate η"
    )
    yield Claim("Descent at 0.001, 0.01, 0.03", near([NEVER] * 3), descent[:3])
    yield Claim("Descent at 0.1, 0.3, 1, 3, 10", near([1815, 606, 183, 62, 15], by=1), descent[3:])
    yield Claim("RMSProp at 0.001, 0.01, 0.03", near([NEVER, 385, 129], by=2), rmsprop[:3])
    yield Claim("RMSProp at 0.3, 1, 3, 10", near([NEVER] * 4), rmsprop[4:])


def _chaos() -> Iterator[Part]:
    yield r"""
    ### One run is an anecdote

    Do not trust the entry for RMSProp at 0.1. Once a run is at the minimum, its gradients vanish,
    $E$ fades, and the effective rate $\eta/\sqrt{E + \epsilon}$ climbs until the minimum turns
    unstable. Whatever error is left then grows into a burst, and the last burst to cross the
    threshold sets the settle step. The outcome is chaotic.

    In float64, moving the start by 1e-7 spreads it from about 102 to 186, mostly between 100 and
    160. Float32 is too coarse to register such a move, and its larger rounding errors set off the
    burst sooner: a run settles at about 93. Move its start by 0.01 and it spreads as well.
    """

    def settle_steps(jitter: float) -> np.ndarray:
        toy = lab.problems.sigmoid_toy().replace(jitter=jitter)
        return lab.sweep(jl.rmsprop, toy, STEPS, learning_rate=0.1, seeds=STARTS).settle_steps

    with jax.enable_x64(False):
        single = settle_steps(1e-2)
    # Not every accelerator has float64, but every machine has a CPU.
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        double = settle_steps(1e-7)
    ax, bins, shade = new_axes(), np.arange(80, 201, 4), plots.color("rmsprop")
    bars = [
        ax.stairs(*np.histogram(single, bins), fill=True, alpha=0.4, fc=shade, label="float32"),
        ax.stairs(*np.histogram(double, bins), color=shade, linewidth=1.6, label="float64"),
    ]
    style.label_axes(ax, "RMSProp at η = 0.1", "steps to settle under 0.001", "runs")
    style.legend(ax, bars)
    yield picture(
        ax,
        f"{STARTS} starts each. They settle between steps {show(single.min())} and "
        f"{show(single.max())} in float32, and {show(double.min())} and {show(double.max())} in "
        "float64.",
    )
    yield Claim("Median settle step in float64", between(100, 160), np.median(double))
    yield Claim("Width of the spread in float64", between(50, 120), np.ptp(double))
    yield Claim("Median settle step in float32", near(93, percent=15), np.median(single))
