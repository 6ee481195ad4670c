"""Several of torch's schedulers on one optimizer. Each changes the rate that the last one left."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import divide
from jaxopt_lessons.presets.arguments import Count, is_known
from jaxopt_lessons.presets.curves import Curve
from jaxopt_lessons.presets.signatures import checking
from jaxopt_lessons.presets.torch import schedules
from jaxopt_lessons.presets.torch.schedules import CosineAnnealingLR

MULTIPLYING = "StepLR", "ExponentialLR", "MultiStepLR", "ConstantLR", "LinearLR", "PolynomialLR"
"""The schedulers that multiply the present rate."""


@checking("torch")
def ChainedScheduler(schedulers: schedules.Parts, *, steps_per_epoch: Count = 1) -> Curve:
    """Step several schedulers at once. Give each the same base rate.

    Their factors multiply. A `CosineAnnealingLR` that has an `eta_min` or is past `T_max` has no
    factor, so the rate is then followed epoch by epoch, which takes longer as the run goes on.

    >>> parts = [schedules.StepLR(8.0, 2, gamma=0.5), schedules.ExponentialLR(8.0, gamma=0.5)]
    >>> [round(float(ChainedScheduler(parts)(epoch)), 4) for epoch in range(3)]
    [8.0, 4.0, 1.0]
    """
    parts: Any = schedulers
    known = {CosineAnnealingLR, *(getattr(schedules, name) for name in MULTIPLYING)}
    if not parts or not {getattr(part, "formula", None) for part in parts} <= known:
        raise ValueError(
            f"torch.ChainedScheduler: schedulers may hold {', '.join(MULTIPLYING)} and "
            "CosineAnnealingLR. Other schedulers overwrite the rate, or follow a metric."
        )
    rates = [part.arguments[0] for part in parts]
    if len(set(filter(is_known, rates))) > 1:
        raise ValueError(
            f"torch.ChainedScheduler: schedulers must have one base rate, got {rates}."
        )
    return Curve.of(_chained, rates[0], *parts, steps_per_epoch=steps_per_epoch)


def _chained(k: jax.Array, base: Any, *parts: Curve) -> jax.Array:
    def product(epoch: jax.Array) -> jax.Array:
        return math.prod((_factor(part, epoch) for part in parts), start=base)

    def advance(epoch: jax.Array, rate: jax.Array) -> jax.Array:
        return functools.reduce(lambda rate, part: _stepped(part, epoch, rate), parts, rate)

    @jnp.vectorize
    def follow(k: jax.Array) -> jax.Array:
        ends = (jnp.where(floor == 0, jnp.floor(length), 0) for _, length, floor in cosines)
        start = functools.reduce(jnp.minimum, ends, k)
        return jax.lax.fori_loop(start.astype(int) + 1, k.astype(int) + 1, advance, product(start))

    cosines = [part.arguments for part in parts if part.formula is CosineAnnealingLR]
    return follow(k) if cosines else product(k)


def _factor(part: Curve, epoch: jax.Array) -> jax.Array:
    """A scheduler's rate from a base of 1, and for a cosine, down to 0."""
    _, *shape = part.arguments
    shape = [shape[0], 0.0] if part.formula is CosineAnnealingLR else shape
    return Curve.of(part.formula, 1.0, *shape)(epoch)


def _stepped(part: Curve, epoch: jax.Array, rate: jax.Array) -> jax.Array:
    now, before = _factor(part, epoch), _factor(part, epoch - 1)
    if part.formula is not CosineAnnealingLR:
        return rate * divide(now, before)
    base, length, floor = part.arguments
    was_lowest = (epoch - 1 - length) % (2 * length) == 0
    return jnp.where(was_lowest, rate + (base - floor) * now, floor + (rate - floor) * now / before)
