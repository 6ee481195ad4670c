"""Muon and SOAP: from one rate per weight to whole matrices"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lessons as jl
from jaxopt_lessons import lab
from jaxopt_lessons.lab import plots
from jaxopt_lessons.lab.plots import style
from jaxopt_lessons.lessons.claims import Claim, at_least, at_most, between, near, show
from jaxopt_lessons.lessons.parts import Part, Picture, new_axes, picture, table

STEPS = 100
RATES = np.geomspace(0.01, 10, 19)
MEMORIES = [0.0, 0.5, 0.8, 0.9, 0.95, 0.98]
# Below this, a loss shows only how float32 happens to round.
SOLVED = 1e-12

CONTENDERS: dict[str, Callable[[Any, Any], Any]] = {
    "momentum": jl.sgd,
    "Adam": jl.adam,
    "Muon": lambda rate, memory: jl.muon(rate, beta=memory),
    "SOAP": lambda rate, memory: jl.soap(rate, memory, weight_decay=0.0),
}


def teach() -> Iterator[Part]:
    # Runs are judged by their last loss here, so there is no threshold to draw.
    upright, turned = (
        lab.problems.matrix_valley(turned=is_turned).replace(name=name, threshold=0.0)
        for name, is_turned in {"upright valley": False, "turned valley": True}.items()
    )
    along, across = ({name: _best(name, p) for name in CONTENDERS} for p in (upright, turned))
    yield from _adam_and_the_axes(along, across)
    yield from _newton_schulz()
    yield from _contest(along, across)
    yield from _cannot_stop(turned)


def _decaying(name: str, rate: Any, memory: Any) -> Any:
    return CONTENDERS[name](lambda count: rate * (1 - count.astype(float) / STEPS), memory)


# One factory for each name, so that its two valleys share a compiled sweep.
_FACTORIES = {name: functools.partial(_decaying, name) for name in CONTENDERS}


def _best(name: str, problem: lab.Problem) -> lab.Run:
    """The losses at the rate and the memory that end lowest."""
    grid = lab.sweep(_FACTORIES[name], problem, STEPS, rate=RATES, memory=MEMORIES)
    curves = np.asarray(grid.losses).reshape(-1, STEPS + 1)
    losses = np.maximum(curves[np.nanargmin(curves[:, -1])], SOLVED)
    return lab.Run(problem, losses, step_lengths=np.empty(0), params=None)


def _losses(runs: dict[str, lab.Run], caption: str) -> Picture:
    ax = plots.losses(runs, new_axes())
    ax.set_ylim(10 * SOLVED, 100)
    return picture(ax, caption)


def _adam_and_the_axes(along: dict[str, lab.Run], across: dict[str, lab.Run]) -> Iterator[Part]:
    yield r"""
    Every method so far sees a layer as a list of unrelated numbers. But a layer is a matrix $W$,
    and its inputs vary together. Fit a linear layer of 16 × 16 weights by least squares, with
    inputs whose variances fall from 1 to 0.0001. That makes a very narrow valley.

    In the *upright* valley each input has one of those variances, so each weight has a curvature
    of its own, and Adam's rate per weight evens them out. The *turned* valley is the same but for
    a rotation that mixes the inputs. Now every weight takes part in steep and flat directions
    alike. Their gradients are of similar sizes, so Adam has little to even out,
    and gains nothing over momentum.

    To be fair to all, each method in this lesson gets 100 steps, a rate that falls in a straight
    line to zero, and the best of 19 first rates and 6 values of its momentum.
    """
    for runs, caption in [(along, "Upright, Adam is far ahead."), (across, "Turned, it is not.")]:
        yield _losses({name: runs[name] for name in ("momentum", "Adam")}, caption)
    upright, turned = (_unevenness(runs["Adam"].problem) for runs in (along, across))
    yield Claim("Upright: largest input's gradient over the smallest's", at_least(1000), upright)
    yield Claim("Turned: the same ratio of gradients", at_most(10), turned)
    lead = [runs["momentum"].losses[-1] / runs["Adam"].losses[-1] for runs in (along, across)]
    yield Claim("Upright: momentum's last loss over Adam's", at_least(1000), lead[0])
    yield Claim("Turned: the same ratio of losses", at_most(1), lead[1])
    change = across["momentum"].losses[-1] / along["momentum"].losses[-1]
    yield Claim("Momentum's last loss, turned over upright", near(1, percent=1), change)


def _unevenness(problem: lab.Problem) -> float:
    """Each row of the gradient belongs to one input."""
    sizes = np.linalg.norm(jax.jit(jax.grad(problem.score))(problem.start), axis=1)
    return float(sizes.max() / sizes.min())


def _newton_schulz() -> Iterator[Part]:
    yield r"""
    ### Make every direction count the same

    Any matrix is a rotation, a stretch along the axes, and another rotation: $U S V^T$. The
    factors of the stretch, in $S$, are its *singular values*. In a gradient a few of them are large
    and most are tiny, so a step goes almost wholly along the steep directions. Setting them all to
    1 leaves $U V^T$, which goes equally far along each, however the valley is turned.

    Muon (Jordan and others, 2024) does that to the momentum $M$, without ever finding $U$ or $V$.
    It divides $M$ by the root of the sum of its squares, which brings every singular value under
    1, and calls the result $X$. Then it takes five *Newton-Schulz* steps:

    $$A = X X^T \qquad X \leftarrow a X + b A X + c A^2 X$$

    A step leaves both rotations alone, and sends each singular value $s$ to

    $$a s + b s^3 + c s^5$$

    With $a = 3.4445$, $b = {-4.775}$ and $c = 2.0315$, a small value grows 3.4445 times at each
    step, and a large one is folded back to near 1. The result is rough, between about 0.68 and
    1.2, but it takes only products of matrices. Muon then steps by $W \leftarrow W - \eta X$.
    """
    left, right = np.linalg.qr(np.random.default_rng(0).normal(size=(2, 64, 64))).Q
    before = np.geomspace(1e-4, 1, 64)
    before /= np.linalg.norm(before)
    gradient = jnp.asarray(left * before @ right.T, float)
    # In the gradient's own directions, a matrix with the same rotations is diagonal.
    seen = {n: left.T @ np.asarray(_direction(gradient, n)) @ right for n in (1, 3, 5)}
    after = {n: np.diag(matrix) for n, matrix in seen.items()}

    ax = new_axes()
    ax.loglog(before, before, color="0.55", linestyle="dotted", label="before")
    for (n, values), shade in zip(after.items(), ["#56B4E9", "#0072B2", "#AA3377"], strict=True):
        ax.loglog(before, values, ".-", color=shade, label=f"{n} step{'s' * (n > 1)}")
    ax.grid(color="0.92")
    style.label_axes(ax, "Newton-Schulz", "singular value s at the start", "singular value after")
    style.legend(ax)
    yield picture(
        ax, "The 64 singular values of a gradient. Five steps level all those over about 0.002."
    )
    formula = 3.4445 * before - 4.775 * before**3 + 2.0315 * before**5
    yield Claim(
        "One step: largest gap to the formula", at_most(1e-5), abs(after[1] - formula).max()
    )
    yield Claim(
        "Growth of the smallest value in five steps",
        near(3.4445**5, percent=1),
        after[5][0] / before[0],
    )
    levelled = after[5][before > 0.002]
    yield Claim("Lowest of those that began over 0.002", between(0.68, 0.75), levelled.min())
    yield Claim("Highest of them", between(1.1, 1.21), levelled.max())
    mixing = abs(seen[5] - np.diag(after[5])).max()
    yield Claim("Largest leak from one direction into another", at_most(1e-3), mixing)


@jax.jit
def _direction(gradient: jax.Array, steps: int) -> jax.Array:
    """X after some Newton-Schulz steps, read off Muon's first update at a rate of 1."""
    tx = jl.muon(1.0, ns_steps=steps)
    return -tx.update(gradient, tx.init(gradient), gradient)[0]


def _contest(along: dict[str, lab.Run], across: dict[str, lab.Run]) -> Iterator[Part]:
    yield r"""
    ### Or turn the valley back

    SOAP (Vyas and others, 2024) keeps Adam, and changes the axes. It averages $G G^T$ and $G^T G$
    over the gradients $G$. The eigenvectors of those averages, $Q_L$ and $Q_R$, are the directions
    of the valley. SOAP turns each gradient into them, lets Adam take its step there, and turns the
    step back:

    $$\tilde{G} = Q_L^T G Q_R \qquad W \leftarrow W - \eta Q_L \mathrm{Adam}(\tilde{G}) Q_R^T$$

    It pays with four more square matrices of state for each layer. These are the losses after 100
    steps:
    """

    def last(run: lab.Run) -> str:
        loss = run.losses[-1]
        return f"under {show(SOLVED)}" if loss < 1.01 * SOLVED else show(float(f"{loss:.2g}"))

    rows = [[name, last(along[name]), last(across[name])] for name in CONTENDERS]
    yield table(["Method", "upright", "turned"], rows)
    yield _losses(across, "Each at its best. Muon and SOAP come to rest as the rate falls.")
    adam = across["Adam"].losses[-1]
    for name in ("Muon", "SOAP"):
        lead = adam / across[name].losses[-1]
        yield Claim(f"Turned: Adam's last loss over {name}'s", at_least(100), lead)
    change = across["Muon"].losses[-1] / along["Muon"].losses[-1]
    yield Claim("Muon's last loss, turned over upright", between(1 / 3, 3), change)


def _cannot_stop(turned: lab.Problem) -> Iterator[Part]:
    yield r"""
    ### What this does not show

    Muon's step has about the same size whatever the gradient, so like RMSProp it cannot stop, and
    needs its schedule. This valley was also built to suit both methods: it has one matrix, no
    noise, and the same curvature everywhere. On a real network the gain is far smaller, and a step
    costs more than Adam's.

    Both need a matrix. `jl.muon` and `jl.soap` give vectors, such as biases, to AdamW, and
    `jl.describe` shows which array gets what.
    """
    run = lab.run(jl.muon(0.1, beta=0.5), turned, 1000)
    yield Claim(
        "At a constant rate: Muon's step 1,000 over its first",
        between(0.5, 2),
        run.step_lengths[-1] / run.step_lengths[0],
    )
