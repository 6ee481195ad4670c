"""Stochastic rounding from float32 to 16 bits, which is unbiased."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxopt_lessons.numerics.arithmetic import Arrays, JvpResult
from jaxopt_lessons.numerics.dtypes import cast_to_precision, is_low_precision
from jaxopt_lessons.numerics.noise import Seeds, generate_float_bits


def round_stochastically(x: jax.Array, dtype: DTypeLike, random_bits: jax.Array) -> jax.Array:
    """Round to one of the two nearest values of a low-precision `dtype`, with expectation `x`.

    The result is float32. Its derivative is 1, like that of the expectation.
    """
    return _round_stochastically(x.astype(jnp.float32), random_bits, np.dtype(dtype))


def round_update(
    update: jax.Array,
    dtype: DTypeLike,
    param: jax.Array | None,
    grad: jax.Array,
    seeds: Seeds | None,
    salt: jax.Array | None,
) -> jax.Array:
    """Cast `update` to `dtype`. With `seeds`, a low-precision `param` keeps small steps on average.

    The result then moves `param` exactly to its stochastically rounded target. Where the target is
    out of range or NaN it is the plain update, so an infinite parameter stays infinite.
    """
    if jnp.iscomplexobj(update):
        return cast_to_precision(update, jnp.finfo(dtype).dtype)
    if seeds is None or salt is None or param is None or not is_low_precision(param.dtype):
        return update.astype(dtype)
    random_bits = generate_float_bits(seeds, salt, param, grad)
    start, update = param.astype(jnp.float32), update.astype(jnp.float32)
    if dtype == param.dtype == jnp.bfloat16:
        return _round_bfloat16_update(-update, start, random_bits)
    target = start + update
    is_in_range = jnp.abs(target) <= float(jnp.finfo(param.dtype).max)
    rounded = round_stochastically(target, param.dtype, random_bits) - start
    return jnp.where(is_in_range, rounded, update).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _round_stochastically(x: jax.Array, random_bits: jax.Array, dtype: np.dtype) -> jax.Array:
    info = jnp.finfo(dtype)
    if info.minexp == jnp.finfo(x.dtype).minexp:
        rounded = _add_noise_and_truncate(x, random_bits, dtype)
    else:  # subnormals have the spacing of the lowest normal binade, so round them there
        smallest_normal = float(info.smallest_normal)
        shift = jnp.where(jnp.abs(x) < smallest_normal, jnp.copysign(smallest_normal, x), 0)
        rounded = _add_noise_and_truncate(x + shift, random_bits, dtype) - shift
    return jnp.where(jnp.isnan(x), x, rounded)


@_round_stochastically.defjvp
def _round_stochastically_jvp(dtype: np.dtype, primals: Arrays, tangents: Arrays) -> JvpResult:
    x, random_bits = primals
    return _round_stochastically(x, random_bits, dtype), tangents[0]


@jax.custom_jvp
def _round_bfloat16_update(step: jax.Array, start: jax.Array, random_bits: jax.Array) -> jax.Array:
    """`round_update` for the target `start - step`, in as few operations as possible."""
    target = start - step
    rounded = start - _add_noise_and_truncate(target, random_bits, "bfloat16")
    step = jnp.where(jnp.isfinite(target), rounded, step)
    # Truncation is cheaper than `astype`. The factor cancels its bias, and is too close to 1 to
    # change a value that bfloat16 represents exactly, as it does most of these.
    update = (step * -(1 + 0.7 * 2**-8)).view(jnp.uint32)
    return (update >> 16).astype(jnp.uint16).view(jnp.bfloat16)


@_round_bfloat16_update.defjvp
def _round_bfloat16_update_jvp(primals: Arrays, tangents: Arrays) -> JvpResult:
    return _round_bfloat16_update(*primals), -tangents[0].astype(jnp.bfloat16)


def _add_noise_and_truncate(x: jax.Array, random_bits: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Add noise to the mantissa bits that `dtype` lacks, and clear them. NaN may not survive."""
    dropped_bits = jnp.finfo(x.dtype).nmant - jnp.finfo(dtype).nmant
    bits = x.view(jnp.uint32) + (random_bits >> (32 - dropped_bits))
    return (bits & np.uint32(2**32 - 2**dropped_bits)).view(x.dtype)
