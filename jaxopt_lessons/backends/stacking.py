"""Updating many small leaves of one shape as one stack, which XLA:CPU compiles faster."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.backends.reference import GroupTraits
from jaxopt_lessons.numerics.dtypes import get_upcast_dtype
from jaxopt_lessons.pytree.buffers import is_constant, is_small, map_columns, transpose_leaves
from jaxopt_lessons.pytree.dataclass import PyTree, TreeDef

_MIN_STACK_SIZE, _MAX_STACK_SIZE = 12, 48
MANY_LEAVES = 2000  # from here on, XLA's time and memory are quadratic in the operation count


def should_stack(leaves: Sequence[PyTree], traits: GroupTraits) -> bool:
    """Whether copying these leaves into stacks costs less than compiling each."""
    is_costly = traits.has_noise or not traits.is_elementwise
    compiles_slowly = is_costly or traits.tree_leaf_count >= MANY_LEAVES
    if not compiles_slowly or len(leaves) < _MIN_STACK_SIZE:
        return False
    return all(_is_stackable(x) for x in jax.tree.leaves(leaves[0]) if not is_constant(x))


def _is_stackable(x: jax.Array) -> bool:
    """Whether `x` is small and real, and on no mesh, whose axes a stack would mix."""
    is_real = jnp.issubdtype(x.dtype, jnp.floating)
    return is_real and is_small(x) and jax.typeof(x).sharding.mesh.empty


def update_in_stacks[Context, Leaf, Result](
    update: Callable[[Context, Leaf], Result], context: Context, leaves: Sequence[Leaf]
) -> list[Result]:
    """`update` for each of `leaves`, vectorized over stacks of nearly equal size."""
    stack_count, results = math.ceil(len(leaves) / _MAX_STACK_SIZE), []
    for indices in np.array_split(range(len(leaves)), stack_count):
        results += _update_stack(update, context, transpose_leaves([leaves[i] for i in indices]))
    return results


@jax.jit(static_argnums=0)  # traced once for all equal stacks
def _update_stack(
    update: Callable[[PyTree, PyTree], PyTree], context: PyTree, columns: PyTree
) -> list[PyTree]:
    stacks = map_columns(lambda column: stack_arrays(*column), columns)
    treedef: TreeDef
    outputs, treedef = jax.tree.flatten(jax.vmap(update, (None, 0))(context, stacks))
    return [treedef.unflatten(row) for row in zip(*unstack_arrays(outputs), strict=True)]


def stack_arrays(*arrays: jax.Array) -> jax.Array:
    """`jnp.stack`, without an operation for each array."""
    rows = [x if x.ndim else x[None] for x in arrays]
    return jax.lax.concatenate(rows, 0).reshape(len(arrays), *arrays[0].shape)


def unstack_arrays(stacks: Sequence[jax.Array]) -> list[list[jax.Array]]:
    """`jnp.unstack` for each stack of real floats.

    After a plain split, XLA would duplicate the computation of the stack into every slice, and
    compile a kernel for each index.
    """
    # The barrier hides these constants from XLA, which never duplicates a division.
    zero, one = jax.lax.optimization_barrier((np.uint32(0), np.float32(1)))

    @functools.cache
    def get_offsets(count: int, length: int) -> list[jax.Array]:
        def advance_offset(offset: jax.Array, _: int) -> jax.Array:
            return jax.lax.rem(offset + np.uint32(length), np.uint32(2**32 - 1))

        return list(itertools.accumulate(range(count - 1), advance_offset, initial=zero))

    def unstack(stack: jax.Array) -> list[jax.Array]:
        count, *shape = stack.shape
        length, *trailing_shape = shape or [1]
        rows = stack.reshape(-1, *trailing_shape).astype(get_upcast_dtype(stack.dtype)) / one
        slice_rows = functools.partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return [
            slice_rows(rows, offset, length).reshape(shape).astype(stack.dtype)
            for offset in get_offsets(count, length)
        ]

    return [unstack(stack) for stack in stacks]
