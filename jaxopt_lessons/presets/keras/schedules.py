"""Keras's learning-rate schedules, with its keywords and defaults, as optax schedules."""

from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jaxopt_lessons.presets.arguments import OptionalScalar, Positive, Scalar, ascending, entries
from jaxopt_lessons.presets.curves import Curve, Gamma, cosine, from_formula, polynomial, restarts
from jaxopt_lessons.presets.signatures import checking


@from_formula("keras")
def ExponentialDecay(
    k: jax.Array,
    initial_learning_rate: Scalar,
    decay_steps: Positive,
    decay_rate: Gamma,
    staircase: bool = False,
    name: str = "ExponentialDecay",
) -> jax.Array:
    """η·decay_rateˣ, where x = k / decay_steps, rounded down if `staircase`.

    >>> schedule = ExponentialDecay(1.0, decay_steps=10, decay_rate=0.5, staircase=True)
    >>> [round(float(schedule(k)), 4) for k in (9, 10, 20)]
    [1.0, 0.5, 0.25]
    """
    return initial_learning_rate * decay_rate ** (
        k // decay_steps if staircase else k / decay_steps
    )


@from_formula("keras")
def InverseTimeDecay(
    k: jax.Array,
    initial_learning_rate: Scalar,
    decay_steps: Positive,
    decay_rate: Scalar,
    staircase: bool = False,
    name: str = "InverseTimeDecay",
) -> jax.Array:
    """η / (1 + decay_rate·x), where x = k / decay_steps, rounded down if `staircase`."""
    x = k // decay_steps if staircase else k / decay_steps
    return initial_learning_rate / (1 + decay_rate * x)


@checking("keras")
def PiecewiseConstantDecay(
    boundaries: Annotated[Sequence[Any], ascending, Scalar],
    values: Annotated[Sequence[Any], entries, Scalar],
    name: str = "PiecewiseConstant",
) -> Curve:
    """`values[i]` up to and including step `boundaries[i]`, and the last value after that."""
    if len(values) != (n := len(boundaries) + 1):
        raise ValueError(
            f"keras.PiecewiseConstantDecay: values needs {n} rates, got {len(values)}."
        )
    return Curve.of(_piecewise, boundaries, values)


def _piecewise(k: jax.Array, boundaries: Sequence[Any], rates: Sequence[Any]) -> jax.Array:
    return jnp.asarray(rates)[sum(k > boundary for boundary in boundaries)]


@from_formula("keras")
def PolynomialDecay(
    k: jax.Array,
    initial_learning_rate: Scalar,
    decay_steps: Positive,
    end_learning_rate: Scalar = 1e-4,
    power: Scalar = 1.0,
    cycle: bool = False,
    name: str = "PolynomialDecay",
) -> jax.Array:
    """From η to the end rate. With `cycle`, the end moves on by `decay_steps` once it is passed."""
    length = decay_steps * jnp.maximum(1, -(-k // decay_steps)) if cycle else decay_steps
    return polynomial(k, initial_learning_rate, end_learning_rate, length, power)


@from_formula("keras")
def CosineDecay(
    k: jax.Array,
    initial_learning_rate: Scalar,
    decay_steps: Positive,
    alpha: Scalar = 0.0,
    name: str = "CosineDecay",
    warmup_target: OptionalScalar = None,
    warmup_steps: OptionalScalar = 0,
) -> jax.Array:
    """A linear warm-up if there is a `warmup_target`, then a cosine to `alpha` times the peak."""
    start = initial_learning_rate
    peak, warmup = (start, 0) if warmup_target is None else (warmup_target, warmup_steps)
    falling = cosine(peak, alpha * peak, jnp.minimum((k - warmup) / decay_steps, 1))
    return jnp.where(k < warmup, polynomial(k, start, peak, warmup, 1), falling)


@from_formula("keras")
def CosineDecayRestarts(
    k: jax.Array,
    initial_learning_rate: Scalar,
    first_decay_steps: Positive,
    t_mul: Positive = 2.0,
    m_mul: Gamma = 1.0,
    alpha: Scalar = 0.0,
    name: str = "SGDRDecay",
) -> jax.Array:
    """Cosines down to `alpha`·η, each `t_mul` times as long and `m_mul` as high as the last."""
    cycle, progress = restarts(k, first_decay_steps, t_mul)
    return initial_learning_rate * cosine(alpha + (1 - alpha) * m_mul**cycle, alpha, progress)
