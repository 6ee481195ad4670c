"""The backend for GPUs, on which a small kernel costs its launch and not its bytes."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxopt_lessons.backends.accelerator import AcceleratorBackend
from jaxopt_lessons.backends.barriers import replace_leaves
from jaxopt_lessons.backends.reference import GroupTraits
from jaxopt_lessons.numerics.blocks import compute_block_maxima, split_blocks
from jaxopt_lessons.numerics.norms import ScaledNorm
from jaxopt_lessons.numerics.quantization import compute_exponent, get_leading_bits
from jaxopt_lessons.pytree.buffers import Shape, concatenate_small_leaves

_MAX_MERGED_SIZE = 2**18  # an H100 moves Adam's arrays of this size in the time of one launch
_ELEMENTS_PER_THREAD = 8


class GpuBackend(AcceleratorBackend):
    """Merges the kernels of small leaves, and gives each thread several elements."""

    def update_group[Context, Leaf, Result](
        self,
        update: Callable[[Context, Leaf], Result],
        context: Context,
        leaves: Sequence[Leaf],
        traits: GroupTraits,
    ) -> list[Result]:
        is_small = max(x.size for x in jax.tree.leaves(leaves[0])) <= _MAX_MERGED_SIZE
        # XLA copies the slots of merged reductions. Under `shard_map`, scalars that vary over the
        # mesh must stay apart from those that do not.
        can_merge = traits.is_elementwise and not jax.sharding.get_abstract_mesh().manual_axes
        if len(leaves) > 1 and is_small and can_merge:
            context = _share_scalars(context)
        return super().update_group(update, context, leaves, traits)

    def split_updates(self, buffer: jax.Array, shapes: tuple[Shape, ...]) -> list[jax.Array]:
        # With the buffer stored and a shared operand, one kernel applies all of equal shape.
        one, _ = _share_scalars(2 * (jnp.ones([]),))
        updates = super().split_updates(jax.lax.optimization_barrier(buffer), shapes)
        return [update * one.astype(update.dtype) for update in updates]

    def compute_scales(
        self, arrays: Sequence[jax.Array], grid_shape: Shape, nonfinite_source: jax.Array
    ) -> list[jax.Array]:
        # XLA gives each element of a short reduction its own thread. Taking the maximum of slices
        # first needs a third of the instructions.
        def compute_partial_maxima(x: jax.Array) -> jax.Array:
            magnitude = jnp.abs(x) + (nonfinite_source - nonfinite_source)
            blocks = split_blocks(magnitude, grid_shape)
            slices = jnp.split(blocks, math.gcd(blocks.shape[-1], _ELEMENTS_PER_THREAD), axis=-1)
            return get_leading_bits(functools.reduce(jnp.maximum, slices))

        maxima = compute_block_maxima([compute_partial_maxima(x) for x in arrays])
        return [self.materialize(compute_exponent(maximum)) for maximum in maxima]

    def compute_global_norm(self, arrays: Sequence[jax.Array]) -> ScaledNorm:
        return super().compute_global_norm(concatenate_small_leaves(arrays))


def _share_scalars[Tree](tree: Tree) -> Tree:
    """The same tree, with its float scalars read from one vector.

    XLA merges kernels of equal shape into one launch if they share an operand that is no scalar.
    """
    return replace_leaves(
        tree,
        lambda x: jnp.result_type(x) == jnp.result_type(float) and not jnp.ndim(x),
        lambda scalars: list(jax.lax.optimization_barrier(jnp.stack(scalars))),
    )
