"""Concatenation of small leaves into flat buffers."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.pytree.dataclass import PyTree

type Shape = tuple[int, ...]

# Both are part of the format of packed state. Copying a larger leaf costs more than passing it
# separately, and longer concatenations compile slowly.
_MAX_SMALL_SIZE = 1024
_LEAVES_PER_BUFFER = 16


def is_small(leaf: jax.Array) -> bool:
    """Whether `leaf` is worth concatenating with others."""
    return 0 < jax.typeof(leaf).size <= _MAX_SMALL_SIZE and is_unsharded(leaf)


def is_unsharded(leaf: jax.Array) -> bool:
    """Whether `leaf` is on one device. While tracing, any leaf on a larger mesh may be sharded."""
    return jax.typeof(leaf).sharding.mesh.size <= 1


def can_reshape(leaf: jax.Array) -> bool:
    """Whether `leaf` has no sharding to keep, not even an explicit one over a single device."""
    return is_unsharded(leaf) and not any(jax.typeof(leaf).sharding.spec)


def group_into_buffers(
    leaves: Sequence[jax.Array], indices: Iterable[int]
) -> Iterator[tuple[int, ...]]:
    """Group `indices` by dtype. Sorted by shape, most groups are equal and share one kernel."""
    keys = {i: (str(jnp.result_type(leaves[i])), np.shape(leaves[i])) for i in indices}
    for _, group in itertools.groupby(sorted(keys, key=keys.__getitem__), lambda i: keys[i][0]):
        yield from itertools.batched(group, _LEAVES_PER_BUFFER)


@jax.jit  # traced once for all groups of equal shapes
def concatenate_leaves(leaves: list[jax.Array]) -> jax.Array:
    """The elements of `leaves` as one flat buffer."""
    return jnp.concatenate([leaf.ravel() for leaf in leaves])


@jax.jit(static_argnums=1)
def split_buffer(buffer: jax.Array, shapes: tuple[Shape, ...]) -> list[jax.Array]:
    """The inverse of `concatenate_leaves`."""
    parts = jax.lax.split(buffer, [math.prod(shape) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def concatenate_small_leaves(leaves: Sequence[jax.Array]) -> list[jax.Array]:
    """The same elements in fewer arrays, for a reduction over all of them."""
    indices = [i for i, leaf in enumerate(leaves) if is_small(leaf) and can_reshape(leaf)]
    if len(indices) < _LEAVES_PER_BUFFER:
        return list(leaves)
    groups = group_into_buffers(leaves, indices)
    buffers = [concatenate_leaves([leaves[i] for i in group]) for group in groups]
    return buffers + [leaves[i] for i in sorted(set(range(len(leaves))) - set(indices))]


def is_constant(x: object) -> bool:
    """Whether `x` is an array of integers on the host, such as a salt."""
    return isinstance(x, np.ndarray) and x.dtype.kind == "u"


def transpose_leaves(trees: Sequence[PyTree]) -> PyTree:
    """One tree with a column, which is a list, for each leaf of `trees`. Constants are stacked."""
    return jax.tree.map(lambda *x: np.stack(x) if is_constant(x[0]) else list(x), *trees)


def map_columns(function: Callable[[list[jax.Array]], jax.Array], columns: PyTree) -> PyTree:
    """Replace each column of a result of `transpose_leaves` by `function(column)`."""
    return jax.tree.map(
        lambda x: function(x) if isinstance(x, list) else x,
        columns,
        is_leaf=lambda node: isinstance(node, list),
    )
