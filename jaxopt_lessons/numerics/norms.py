"""Sums of squares that neither overflow nor underflow. A backend chooses how to compute them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxopt_lessons.numerics.arithmetic import sqrt


class ScaledNorm(NamedTuple):
    """The norm `unit · √sum_of_squares`, which may itself be out of the range of a float.

    `sum_of_squares` is finite exactly if all elements are.
    """

    unit: jax.Array
    sum_of_squares: jax.Array

    @property
    def in_units(self) -> jax.Array:
        """The norm divided by `unit`."""
        return sqrt(self.sum_of_squares)

    def compute_rms(self, element_count: int) -> jax.Array:
        """The root mean square, which is always in range."""
        return self.unit * sqrt(self.sum_of_squares / max(element_count, 1))


def is_sum_in_range(sum_of_squares: jax.Array) -> jax.Array:
    """Whether an unscaled sum is finite, and so large that underflowed squares are negligible."""
    lower_bound = 2.0 ** -(jnp.finfo(sum_of_squares.dtype).maxexp // 2)
    return (sum_of_squares > lower_bound) & jnp.isfinite(sum_of_squares)


def get_rescaling_factor(dtype: DTypeLike) -> float:
    """The power of two that, as a factor or a divisor, brings any other sum into range."""
    return 2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8)


def select_unit(sum_of_squares: jax.Array) -> jax.Array:
    """The unit in which to sum, from the unscaled sum: 1 if that is in range."""
    dtype = sum_of_squares.dtype
    factor = dtype.type(get_rescaling_factor(dtype))
    unit = jnp.where(sum_of_squares > 1, factor, 1 / factor)
    return jnp.where(is_sum_in_range(sum_of_squares), 1, unit)


def compute_unit(maximum: jax.Array) -> jax.Array:
    """The unit for elements up to `maximum`. Both it and its reciprocal are normal floats."""
    smallest_normal = float(jnp.finfo(maximum.dtype).smallest_normal)
    return jax.lax.stop_gradient(maximum).clip(smallest_normal, 1 / smallest_normal)
