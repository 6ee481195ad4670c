"""torch's two schedulers that also cycle the momentum, or β₁, against the rate.

A torch preset that gets one as `lr` uses its `.momentum` in place of its own, as torch does.
Other optimizers see only the rate, so hand them `.momentum` yourself. With
`cycle_momentum=False` there is a rate alone.
"""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import divide
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.presets.arguments import (
    Count,
    OptionalScalar,
    Positive,
    Scalar,
    Share,
    checked_each,
)
from jaxopt_lessons.presets.curves import Curve, Cycle, Gamma, cosine
from jaxopt_lessons.presets.signatures import checking
from jaxopt_lessons.presets.torch.schedules import LastEpoch

Mode = Literal["triangular", "triangular2", "exp_range"]
ScaleMode = Literal["cycle", "iterations"]


@checking("torch")
def OneCycleLR(
    max_lr: Scalar,
    total_steps: Annotated[Any, validate_argument, Count | None] = None,
    epochs: Any = None,
    steps_per_epoch: Any = None,
    pct_start: Share = 0.3,
    anneal_strategy: Literal["cos", "linear"] = "cos",
    cycle_momentum: bool = True,
    base_momentum: Any = 0.85,
    max_momentum: Any = 0.95,
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
    three_phase: bool = False,
    last_epoch: LastEpoch = -1,
) -> Curve | Cycle:
    """Up to `max_lr` and far down again, moving at every update. torch ignores the base rate here.

    Past `total_steps`, where torch raises an error, it holds the final rate.

    >>> schedule = OneCycleLR(1.0, total_steps=100)
    >>> [round(float(curve(k)), 4) for curve in (schedule, schedule.momentum) for k in (0, 29)]
    [0.04, 1.0, 0.95, 0.85]
    """
    check = functools.partial(checked_each, "torch.OneCycleLR")
    if total_steps is None:
        if epochs is None or steps_per_epoch is None:
            raise ValueError("torch.OneCycleLR needs total_steps, or epochs and steps_per_epoch.")
        total_steps = math.prod(check(Count, epochs=epochs, steps_per_epoch=steps_per_epoch))
    rise, last, start = pct_start * total_steps - 1, total_steps - 1, max_lr / div_factor
    return one_cycle(
        (rise, 2 * rise, last) if three_phase else (rise, last),
        (start, max_lr, start / final_div_factor),
        cycle_momentum and check(Scalar, max_momentum=max_momentum, base_momentum=base_momentum),
        anneal_strategy,
    )


def one_cycle(ends: Any, rates: Any, momenta: Any, strategy: str, **epochs: Any) -> Curve | Cycle:
    """`OneCycleLR` as torch stores it: each phase's last step, and the first, top and last rate."""

    def through(start: Any, turn: Any, end: Any) -> Curve:
        levels = (start, turn, start, end) if len(ends) == 3 else (start, turn, end)
        return Curve.of(_through_knots, (0.0, *ends), levels, strategy, **epochs)

    rate = through(*rates)
    return Cycle(rate, through(momenta[0], momenta[1], momenta[0])) if momenta else rate


def _through_knots(k: jax.Array, steps: Any, levels: Any, strategy: str) -> jax.Array:
    k = jnp.where(k > steps[-1] + 1, steps[-1], k)
    phases = list(zip(steps, steps[1:], levels, levels[1:], strict=False))
    phase = phases.pop()
    for earlier in reversed(phases):  # the first phase that has not ended wins
        phase = jax.tree.map(functools.partial(jnp.where, k <= earlier[1]), earlier, phase)
    first, last, start, end = phase
    progress = divide(k - first, last - first)
    return cosine(start, end, progress) if strategy == "cos" else start + (end - start) * progress


@checking("torch")
def CyclicLR(
    base_lr: Scalar,
    max_lr: Scalar,
    step_size_up: Positive = 2000,
    step_size_down: OptionalScalar = None,
    mode: Annotated[Mode, validate_argument, Any] = "triangular",
    gamma: Any = 1.0,
    scale_fn: Callable[[jax.Array], Any] | None = None,
    scale_mode: Annotated[ScaleMode, validate_argument, Any] = "cycle",
    cycle_momentum: bool = True,
    base_momentum: Any = 0.8,
    max_momentum: Any = 0.9,
    last_epoch: LastEpoch = -1,
    *,
    steps_per_epoch: Count = 1,
) -> Curve | Cycle:
    """Triangles between `base_lr` and `max_lr`. JAX must be able to trace a `scale_fn`."""
    check = functools.partial(checked_each, "torch.CyclicLR")
    if scale_fn is not None:
        scaling = scale_fn, *check(ScaleMode, scale_mode=scale_mode)
    elif check(Mode, mode=mode) == ("exp_range",):
        scaling = *check(Gamma, gamma=gamma), "iterations"
    else:
        scaling = *check(Gamma, gamma=0.5 if mode == "triangular2" else 1.0), "cycle"
    shape = step_size_up, step_size_up if step_size_down is None else step_size_down, *scaling
    between = functools.partial(Curve.of, _triangles, *shape, steps_per_epoch=steps_per_epoch)
    if not cycle_momentum:
        return between(base_lr, max_lr)
    momenta = check(Scalar, max_momentum=max_momentum, base_momentum=base_momentum)
    return Cycle(between(base_lr, max_lr), between(*momenta))


def _triangles(k: Any, up: Any, down: Any, scale: Any, mode: str, rest: Any, turn: Any) -> Any:
    completed, offset = jnp.divmod(k, up + down)
    height = jnp.where(offset <= up, offset / up, divide(up + down - offset, down))
    if callable(scale):
        return rest + (turn - rest) * height * scale(completed + 1 if mode == "cycle" else k)
    return rest + (turn - rest) * height * scale ** (completed if mode == "cycle" else k)
