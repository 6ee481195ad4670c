"""Quantization blocks: the parts of an array that share a scale. None spans two devices."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_lessons.pytree.buffers import Shape

_PREFERRED_BLOCK_SIZE = 32
_MIN_BLOCK_SIZE = 21  # a scale of one byte then adds less than 5%
# 840 is divisible by every integer up to 8. The others are for shapes too small for that.
_SHARD_COUNTS = 840, 8, 1


@functools.cache
def get_block_shape(shape: Shape) -> Shape:
    """32 consecutive elements of the last axis if that divides `shape`, or the nearest that does.

    The block divides the array, so nothing is padded. It also divides every shard of an axis that
    is split evenly over up to eight devices. This choice is part of the checkpoint format.
    """
    for shard_count in _SHARD_COUNTS:
        block_shape: list[int] = []
        for length in reversed(shape):
            shard_length, size = length // math.gcd(length, shard_count), math.prod(block_shape)
            minimum = 1 if size >= _MIN_BLOCK_SIZE else math.ceil(_PREFERRED_BLOCK_SIZE / size)
            divisors = (n for n in range(minimum, shard_length) if shard_length % n == 0)
            block_shape.insert(0, next(divisors, shard_length))
        if math.prod(block_shape) >= _MIN_BLOCK_SIZE:
            break
    return tuple(block_shape)


def get_grid_shape(shape: Shape) -> Shape:
    """The number of blocks along each axis."""
    return tuple(n // size for n, size in zip(shape, get_block_shape(shape), strict=True))


def broadcast_blocks(per_block: jax.Array, shape: Shape) -> jax.Array:
    """An array of `shape` in which each element has the value of its block."""
    blocked_shape = _get_blocked_shape(shape, per_block.shape)
    return jax.lax.broadcast_in_dim(
        per_block,
        blocked_shape,
        range(0, len(blocked_shape), 2),
        out_sharding=_get_blocked_sharding(per_block),
    ).reshape(shape, out_sharding=_get_explicit_sharding(per_block))


def split_blocks(x: jax.Array, grid_shape: Shape) -> jax.Array:
    """`x` with each axis as two: the index of the block, and the index within it."""
    return x.reshape(_get_blocked_shape(x.shape, grid_shape), out_sharding=_get_blocked_sharding(x))


def compute_block_maxima(blocked_arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The maximum of each block, for non-negative results of `split_blocks`, in one reduction."""
    return jax.lax.reduce(
        tuple(blocked_arrays),
        tuple(x.dtype.type(0) for x in blocked_arrays),
        lambda a, b: tuple(map(jnp.maximum, a, b)),
        range(1, blocked_arrays[0].ndim, 2),
    )


def _get_blocked_shape(shape: Shape, grid_shape: Shape) -> Shape:
    axes = zip(shape, grid_shape, strict=True)
    return tuple(n for length, block_count in axes for n in (block_count, length // block_count))


def _get_explicit_sharding(x: jax.Array) -> jax.NamedSharding | None:
    """On a mesh with explicit axes, a reshape must be given the sharding of its result."""
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec) else None


def _get_blocked_sharding(x: jax.Array) -> jax.NamedSharding | None:
    if (sharding := _get_explicit_sharding(x)) is None:
        return None
    return sharding.update(spec=[name for axes in sharding.spec for name in (axes, None)])
