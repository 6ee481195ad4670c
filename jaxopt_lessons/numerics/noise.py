"""Random bits for stochastic rounding, hashed from the inputs of the step.

The bits depend on the step count, the path of the leaf, the slot, the index of the element, the
value being replaced and the gradient. So a restored run draws the same bits with no stored key,
and replicas with equal values draw equal bits. Through the last two inputs the bits still change
when the count does not, as after a new `init` at every step.
"""

import hashlib
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxopt_lessons.pytree.buffers import Shape
from jaxopt_lessons.pytree.paths import format_path

# This string and "seeds" are hashed into the noise, so editing either changes results.
WEIGHT = "the weight"
"""Takes the place of a slot's name for the noise of the parameter. No slot can have this name."""

_LOW_BITS = np.array([1, 2], np.uint32)  # an odd start, and a stride that visits every odd number
_GOLDEN_ANGLE = (5**0.5 - 1) / 2 * 2**32  # as a fraction of the range of uint32


class Seeds(NamedTuple):
    """The seeds of one update, which all leaves share. Each seed is a start and a stride."""

    step_count: jax.Array
    per_step: jax.Array
    per_256_steps: jax.Array


@jax.jit
def compute_seed(count: jax.Array) -> jax.Array:
    """A start and a stride, hashed from `count`."""
    hashed = _mix_bits(_mix_bits(count.astype(jnp.uint32)) + _hash_text("seeds"))
    return hashed << 2 | _LOW_BITS


def compute_salt(path: KeyPath, slot_name: str) -> np.ndarray:
    """Two odd integers for one slot of one leaf, equal in every process.

    They are an array because XLA embeds scalar constants, and would then compile one kernel per
    leaf in place of one per shape.
    """
    return _hash_text(f"{format_path(path)}/{slot_name}")


def generate_float_bits(
    seeds: Seeds, salt: jax.Array, old: jax.Array, grad: jax.Array
) -> jax.Array:
    """A uint32 for each element of `old`, whose high bits are random."""
    x = _generate_odd_sequence(seeds.per_step * salt, old.shape)
    # Half-precision gradients take few distinct values, and independent draws for so few would
    # not average out. With the five lowest bits rotated to the top, and times an odd number, 32
    # consecutive gradient values put one draw in each 32nd of the range.
    leading_bits = _get_bits(grad) >> 16
    random_bits = x * (x + (leading_bits << 27 | leading_bits >> 5))
    # Each ulp of change in `old` rotates the draw by the golden angle. So no element rounds up at
    # every step, even if all other inputs are constant.
    ulp = 2 ** (23 - jnp.finfo(old.dtype).nmant)
    return random_bits + _get_bits(old) * np.uint32(_GOLDEN_ANGLE / ulp)


def generate_quantization_bits(
    seeds: Seeds, salt: jax.Array, grad: jax.Array, squared: bool
) -> jax.Array:
    """Random bits for a quantized slot. For squares they are a low-discrepancy sequence in time.

    With independent draws, a second moment that decays for thousands of steps would deviate from
    its exact value by half. The sequence rotates by the golden angle at each step, and restarts
    every 256 steps so that the slot does not correlate with it.
    """
    seed = seeds.per_256_steps if squared else seeds.per_step
    x = _generate_odd_sequence(seed * salt, grad.shape)
    count, angle = seeds.step_count, np.uint32(_GOLDEN_ANGLE)
    # Once the count saturates, the gradient varies the bits in its place.
    grad_factor = jnp.where(count == jnp.iinfo(count.dtype).max, angle, np.uint32(0))
    return x * x + count.astype(jnp.uint32) * angle + _get_bits(grad) * grad_factor


def _generate_odd_sequence(start_and_stride: jax.Array, shape: Shape) -> jax.Array:
    """An arithmetic progression of odd integers over the flat indices of `shape`.

    Their squares are uniform in the high bits, and pairwise uncorrelated. A full hash for each
    element would cost more than the optimizer's own arithmetic.
    """
    x, stride = start_and_stride
    for axis in range(len(shape)):
        axis_stride = stride * np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        x = x + jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * axis_stride
    return x


def _get_bits(x: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(x).real.astype(jnp.float32).view(jnp.uint32)


def _hash_text(text: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), "<u4", count=2) | 1


def _mix_bits(x: jax.Array) -> jax.Array:
    """The 32-bit finalizer of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
