"""Precision: steps too small to be stored"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.axes import Axes

import jaxopt_lessons as jl
from jaxopt_lessons import lab
from jaxopt_lessons.lab.plots import style
from jaxopt_lessons.lessons.claims import Claim, at_most, near
from jaxopt_lessons.lessons.parts import Part, new_axes, picture

WEIGHTS = 4096
STEP = 0.001
BETA = 0.999

EXACT: dict[str, Any] = {"color": "0.78", "linewidth": 5}
NEAREST: dict[str, Any] = {"color": "#D55E00"}
STOCHASTIC: dict[str, Any] = {"color": "#0072B2"}


def teach() -> Iterator[Part]:
    yield from _a_weight_stops()
    yield from _stochastic_rounding()
    yield from _an_average_stalls()
    yield from _eight_bits()


def _climb(start: float, *, stochastic: bool) -> np.ndarray:
    """Each step's values of many bfloat16 weights that are all pushed up by STEP at a time."""
    hill = lab.Problem(_minus_sum, jnp.full(WEIGHTS, start, "bfloat16"))
    tx = jl.sgd(STEP, stochastic_rounding=stochastic)
    return lab.run(tx, hill, 1000, path=True).path.astype(float)


def _minus_sum(weights: jax.Array) -> jax.Array:
    return -weights.astype(float).sum()


def _finished(ax: Axes, title: str, x: str, y: str) -> Axes:
    ax.grid(color="0.92")
    style.label_axes(ax, title, x, y)
    style.legend(ax)
    return ax


def _a_weight_stops() -> Iterator[Part]:
    yield r"""
    Large models keep their weights in *bfloat16*, which takes half the memory of float32. It has
    the same range, but only 8 binary digits of precision where float32 has 24. So there are just
    128 numbers from 1 up to 2, a gap of 1/128 apart, and the gap doubles with every doubling of
    the number.

    A computer rounds each result to the *nearest* number that it has. A step of less than half the
    gap is therefore rounded away, and so is the next one, for ever. Push a weight up from 0 in
    steps of 0.001. Just under 0.5, half the gap is 1/1024, and each step is rounded up to a whole
    gap. From 0.5 on, half the gap is 1/512, and the weight stops.
    """
    weight = _climb(0.0, stochastic=False)[:, 0]
    ax = new_axes()
    ax.plot(STEP * np.arange(len(weight)), label="exact", **EXACT)
    ax.plot(weight, label="rounded to the nearest", **NEAREST)
    yield picture(
        _finished(ax, "a bfloat16 weight", "step", "weight θ"),
        "Steps of 0.001. The weight first runs ahead, then stops. Nothing reports an error.",
    )
    yield Claim("Where the weight stops", near(0.5), weight[-1])
    yield Claim("Its last step before that", near(1 / 512), np.diff(np.unique(weight))[-1])
    yield Claim("A weight of 1 after 1,000 steps", near(1), _climb(1.0, stochastic=False)[-1, 0])


def _stochastic_rounding() -> Iterator[Part]:
    yield r"""
    ### Round at random

    *Stochastic rounding* picks one of the two neighbours by chance. If a result lies a distance
    $d$ above one number, and the gap to the next is $h$, it goes up with probability

    $$p = \frac{d}{h}$$

    On average it moves by $p h$, which is $d$: nothing is lost. At a weight of 1, a step of 0.001
    has $p = 0.128$, so the weight jumps a whole gap about once in eight steps. The price is noise.
    After $n$ steps, weights that should be equal are spread with a standard deviation of

    $$h \sqrt{n p (1 - p)}$$

    That grows as $\sqrt{n}$ and the distance covered as $n$, so the signal wins. The optimizers
    of this library round like this by themselves when the weights are bfloat16 or float16.
    """
    weights = _climb(1.0, stochastic=True)[:101]
    ax = new_axes()
    ax.plot(1 + STEP * np.arange(len(weights)), label="exact", **EXACT)
    ax.plot(_climb(1.0, stochastic=False)[:101, 0], label="rounded to the nearest", **NEAREST)
    for index in range(5):
        label = "five weights, at random" if index == 0 else ""
        ax.plot(weights[:, index], drawstyle="steps-post", color="#56B4E9", lw=1, label=label)
    ax.plot(weights.mean(axis=1), label=f"the mean of {WEIGHTS:,}", **STOCHASTIC)
    yield picture(
        _finished(ax, "stochastic rounding", "step n", "weight θ"),
        "Each weight climbs in rare jumps. Their mean follows the exact line.",
    )
    gap, p = 1 / 128, STEP * 128
    yield Claim("Share of steps that jump", near(p, percent=2), np.mean(np.diff(weights.T) > 0))
    yield Claim("Mean distance in 100 steps", near(100 * STEP, percent=2), weights[-1].mean() - 1)
    spread = gap * (100 * p * (1 - p)) ** 0.5
    yield Claim("Spread after 100 steps", near(spread, percent=5), weights[-1].std())


def _an_average_stalls() -> Iterator[Part]:
    yield r"""
    ### A moving average stalls too

    The optimizer's state can be kept in bfloat16 as well. But Adam's mean square moves by only a
    thousandth of the way at each step:

    $$E \leftarrow E + 0.001 (g^2 - E)$$

    Under $g = 1$ it should rise to 1. At $E = 0.25$ the change is 0.00075 and half the gap is
    1/1024, so there it stays. Falling is worse. $E$ can drop by at most a thousandth of itself,
    and half a gap is always more than that, so it never falls at all. When gradients shrink, Adam
    goes on dividing by their old size. Stochastic rounding cures both.
    """
    gradients = np.repeat(np.array([1.0, 0.1], np.float32), [3000, 5000])
    nearest, stochastic = map(np.asarray, _mean_squares(gradients))
    risen = 1 - BETA ** np.arange(1, 3001)
    exact = np.append(risen, 0.01 + (risen[-1] - 0.01) * BETA ** np.arange(1, 5001))
    ax = new_axes()
    ax.plot(exact, label="exact", **EXACT)
    ax.plot(nearest, label="rounded to the nearest", **NEAREST)
    ax.plot(stochastic, label=f"at random, the mean of {WEIGHTS:,}", **STOCHASTIC)
    yield picture(
        _finished(ax, "a bfloat16 average", "step", "mean square E"),
        "The gradient is 1 for 3,000 steps, and then 0.1.",
    )
    ends = [2999, 7999]
    yield Claim("Nearest: E at steps 3,000 and 8,000", near([0.25, 0.25]), nearest[ends])
    yield Claim("At random: the same", near(exact[ends], percent=2), stochastic[ends])


@jax.jit
def _mean_squares(gradients: jax.Array) -> tuple[jax.Array, jax.Array]:
    """E after each gradient: rounded to the nearest, and as the library stores it."""
    tx = jl.scale_by_rms(BETA, state_dtype="bfloat16")

    def step(carry: Any, g: jax.Array) -> tuple[Any, Any]:
        nearest, state = carry
        nearest = (BETA * nearest.astype(g.dtype) + (1 - BETA) * g**2).astype("bfloat16")
        _, state = tx.update(jnp.full(WEIGHTS, g), state)
        stochastic = optax.tree.get(state, "nu").astype(g.dtype).mean()
        return (nearest, state), (nearest.astype(g.dtype), stochastic)

    start = jnp.zeros((), "bfloat16"), tx.init(jnp.zeros(WEIGHTS, gradients.dtype))
    return jax.lax.scan(step, start, gradients)[1]


def _eight_bits() -> Iterator[Part]:
    yield r"""
    ### What 8 bits keep

    One byte tells 256 values apart, which is too few to cover all sizes. So a *block* of about 32
    neighbouring numbers shares a scale, just above the largest of them, and each byte says where
    its number lies under that scale.

    The obvious way is to space the 256 values evenly. Then every number under 1/254 of the scale
    becomes 0, and a momentum or a mean square often is that much smaller than its neighbour.
    `state_dtype="int8"` spaces them like a tiny float instead: 16 values for each halving near the
    scale, and fewer further down. It rounds stochastically, so even the coarse values are right on
    average.
    """
    sizes, stored = _stored_in_8_bits()
    even = np.round(127 * sizes) / 127
    ax = new_axes()
    formats = {"evenly spaced": (even, NEAREST), "a tiny float": (stored, STOCHASTIC)}
    for label, (kept, look) in formats.items():
        errors = np.sqrt(np.mean((kept / sizes - 1) ** 2, axis=1))
        ax.loglog(sizes.mean(axis=1), 100 * errors, label=label, **look)
    ax.yaxis.set_major_formatter("{x:g}%")
    yield picture(
        _finished(ax, "momentum in 8 bits", "size of a number, over its block's scale", "error"),
        "The typical error of one stored number. At 100%, the number has become 0.",
    )
    large, small = sizes > 1 / 16, sizes < 1 / 254
    worst = np.abs(stored / sizes - 1)[large].max()
    yield Claim("Largest relative error, over 1/16 of the scale", at_most(1 / 16), worst)
    shares = [np.mean((kept / sizes)[small]) for kept in (even, stored)]
    yield Claim("Mean share kept under 1/254: even, tiny float", near([0, 1], by=0.01), shares)

    yield """
    Each stored number is typically 2% to 20% off. But the errors differ from step to step, and an
    optimizer is already averaging noisy gradients. Here is Adam on a noisy bowl of 4,096 weights,
    with its state in each of the three sizes.
    """
    bowl = lab.problems.quadratic(100, WEIGHTS).replace(noise=1.0, name="noisy bowl")
    optimizers = {name: jl.adam(0.01, state_dtype=name) for name in ("float32", "bfloat16", "int8")}
    runs = {f"Adam, {name}": lab.run(tx, bowl, 1000) for name, tx in optimizers.items()}
    ax = new_axes()
    looks = [EXACT, STOCHASTIC, {"color": "#E69F00", "linestyle": "dashed"}]
    for (label, run), look in zip(runs.items(), looks, strict=True):
        ax.semilogy(run.losses, label=label, **look)
    yield picture(_finished(ax, bowl.name, "step", "loss"), "The three lie on top of each other.")
    wide, *narrow = (run.losses[-200:].mean() for run in runs.values())
    yield Claim(
        "Late loss over float32's: bfloat16, int8", near([1, 1], by=0.05), np.divide(narrow, wide)
    )
    states = (jax.eval_shape(tx.init, bowl.start) for tx in optimizers.values())
    used = [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) for state in states]
    yield Claim(
        "Bytes of state for each weight",
        near([8, 4, 2 + 2 / 32], by=0.01),
        np.divide(used, WEIGHTS),
    )


def _stored_in_8_bits() -> tuple[np.ndarray, np.ndarray]:
    """Numbers from 1e-6 to 1 in rows of like size, and what a momentum in 8 bits makes of them."""
    sizes = np.geomspace(1e-6, 0.99, 40 * 1024, dtype=np.float32)
    # Every other number is just under 1, so that every block has a scale of 1.
    gradient = np.stack([sizes, np.full_like(sizes, 0.99)], axis=1).ravel()
    tx = jl.sgd(1.0, 0.9, state_dtype="int8")
    # The first update is minus the momentum as it was stored.
    update, _ = jax.jit(lambda g: tx.update(g, tx.init(g)))(gradient)
    return sizes.reshape(40, -1), -np.asarray(update)[::2].reshape(40, -1)
