"""Arithmetic that stays finite at zero, in value and in derivative."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

type Arrays = Sequence[jax.Array]
type JvpResult = tuple[jax.Array, jax.Array]


def abs_sq(x: jax.Array) -> jax.Array:
    """|x|², which is real for complex x."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """√x, with derivative 0 at 0, the value of a moment after only zero gradients."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: Arrays, tangents: Arrays) -> JvpResult:
    root = sqrt(*primals)
    return root, divide(tangents[0], 2 * root)


@jax.custom_jvp
def stop_gradient_at_zero(x: jax.Array) -> jax.Array:
    """x, with derivative 0 at 0. In reverse mode that stops the infinite derivative of a root."""
    return x


@stop_gradient_at_zero.defjvp
def _stop_gradient_at_zero_jvp(primals: Arrays, tangents: Arrays) -> JvpResult:
    return primals[0], jnp.where(primals[0] == 0, 0, tangents[0])


@jax.custom_jvp
def clamp_cotangent_at_zero(grad: jax.Array, momentum: jax.Array) -> jax.Array:
    """`grad`, with its cotangent clamped where both `grad` and `momentum` are 0.

    There, each adaptive step multiplies the cotangent by η/ε. It would overflow, be multiplied by
    0, and make every other derivative NaN.
    """
    return grad


@clamp_cotangent_at_zero.defjvp
def _clamp_cotangent_at_zero_jvp(primals: Arrays, tangents: Arrays) -> JvpResult:
    grad, momentum = primals
    limit, is_zero = float(jnp.finfo(grad.dtype).max) ** (1 / 3), (grad == 0) & (momentum == 0)
    # Solving x = b is the only way to give a linear map a custom transpose that `vmap` accepts.
    clamped = jax.lax.custom_linear_solve(
        lambda x: x, tangents[0], lambda _, b: b, lambda _, b: clamp(b, limit)
    )
    return grad, jnp.where(is_zero, clamped, tangents[0])


@jax.custom_jvp
def apply_straight_through(x: jax.Array, surrogate: jax.Array) -> jax.Array:
    """x, with the derivative of `surrogate`."""
    return x


@apply_straight_through.defjvp
def _apply_straight_through_jvp(primals: Arrays, tangents: Arrays) -> JvpResult:
    return apply_straight_through(*primals), tangents[1]


def clamp(x: jax.Array, limit: float) -> jax.Array:
    """x, with its real and imaginary parts clamped to ±`limit`. NaN is preserved."""
    if jnp.iscomplexobj(x):
        return jax.lax.complex(clamp(x.real, limit), clamp(x.imag, limit))
    return jax.lax.clamp(x.dtype.type(-limit), x, x.dtype.type(limit))


def divide(numerator: ArrayLike, denominator: ArrayLike) -> jax.Array:
    """numerator / denominator, or 0 where the denominator is 0."""
    return jnp.divide(numerator, jnp.where(denominator == 0, jnp.inf, denominator))


def normalize(
    x: ArrayLike, square: jax.Array, eps: ArrayLike, *, eps_in_sqrt: bool = False
) -> jax.Array:
    """x / (√square + ε), or x / √(square + ε). Even with ε = 0, it is 0 where x is 0."""
    floor = float(jnp.finfo(square.dtype).smallest_normal) ** 0.5
    if eps_in_sqrt:
        return jnp.divide(x, sqrt(square + eps) + floor)
    return jnp.divide(x, sqrt(square) + jnp.maximum(eps, floor))


def create_zeros_like(x: jax.Array, without_axis: int | None = None) -> jax.Array:
    """Zeros that depend on `x`, so that under `jit` their axes are sharded like its own."""
    is_zero = x == 0
    if without_axis is not None:
        # A plain reduction would first store its input. XLA fuses that into one with two results.
        has_zero, has_nan = jax.lax.reduce(
            (is_zero, jnp.isnan(x)),
            (False, False),
            lambda a, b: (a[0] | b[0], a[1] | b[1]),
            [without_axis],
        )
        is_zero = has_zero | has_nan
    return jnp.where(is_zero, 0 * jnp.ones([], x.real.dtype), 0)
