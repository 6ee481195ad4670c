"""A safe norm from one reduction, whose partial sums are relative to their own maxima.

The reduction reads each element once, so XLA fuses the computation of the elements into it.
"""

import math

import jax
import jax.numpy as jnp

from jaxopt_lessons.numerics.arithmetic import abs_sq, apply_straight_through, divide
from jaxopt_lessons.numerics.norms import ScaledNorm, compute_unit

type PartialSums = tuple[jax.Array, jax.Array]
"""The maximum magnitude of each chunk, and its sum of squares relative to that."""

# XLA may run a reduction with two results sequentially, which is accurate only for short chunks.
_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 256, 4096


def compute_norm_in_one_pass(x: jax.Array, axes: tuple[int, ...]) -> ScaledNorm:
    """The norm of an unsharded array over `axes`, which are kept with length 1."""
    kept_axes = [axis for axis in range(x.ndim) if axis not in axes]
    shape = *(x.shape[axis] for axis in kept_axes), math.prod(x.shape[axis] for axis in axes)
    maximum = jnp.abs(jax.lax.stop_gradient(x)).transpose(*kept_axes, *axes).reshape(shape)
    total, zero = jnp.ones_like(maximum), maximum.dtype.type(0)
    while maximum.shape[-1] != 1:
        chunks = split_chunks(maximum), split_chunks(total)
        maximum, total = jax.lax.reduce(chunks, (zero, zero), _merge_sums, [maximum.ndim])
    maximum, total = (jnp.expand_dims(result[..., 0], axes) for result in (maximum, total))
    unit = compute_unit(maximum)
    surrogate = abs_sq(x / unit).sum(axes, keepdims=True)  # only a derivative computes it
    return ScaledNorm(unit, apply_straight_through(total * (maximum / unit) ** 2, surrogate))


def split_chunks(x: jax.Array) -> jax.Array:
    """Split the last axis into at least one chunk, padded with zeros if no size divides it."""
    *kept_shape, length = x.shape
    size = max(length, 1)
    if length > _MAX_CHUNK_SIZE:
        sizes = range(_MAX_CHUNK_SIZE, _MIN_CHUNK_SIZE - 1, -1)
        size = next((n for n in sizes if length % n == 0), _MAX_CHUNK_SIZE)
    count = max(math.ceil(length / size), 1)
    padding = [*len(kept_shape) * [(0, 0)], (0, count * size - length)]
    return jnp.pad(x, padding).reshape(*kept_shape, count, size)


def _merge_sums(a: PartialSums, b: PartialSums) -> PartialSums:
    (maximum_a, sum_a), (maximum_b, sum_b) = a, b
    maximum, is_a_larger = jnp.maximum(maximum_a, maximum_b), maximum_a > maximum_b
    ratio = divide(jnp.minimum(maximum_a, maximum_b), maximum)
    smaller_sum = jnp.where(is_a_larger, sum_b, sum_a)
    return maximum, jnp.where(is_a_larger, sum_a, sum_b) + smaller_sum * ratio * ratio
