"""Products of stacks of matrices, which are distributed over a mesh or exploit symmetry."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

from jaxopt_lessons.backends.reference import Backend
from jaxopt_lessons.pytree.dataclass import PyTree

type RowBlocks = list[jax.Array]
"""A stack of matrices, split into blocks of rows."""


def call_with_auto_axes(
    function: Callable[..., PyTree], template: PyTree, *arguments: PyTree
) -> PyTree:
    """Call a function whose results are to be sharded as the arrays of `template` are.

    On an explicit mesh, every product and reshape would have to name its result's sharding.
    """
    avals = jax.tree.map(jax.typeof, template)
    mesh = next(
        (x.sharding.mesh for x in jax.tree.leaves(avals) if x.sharding.mesh.explicit_axes), None
    )
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        specs = jax.tree.map(lambda aval: aval.sharding.spec, avals)
        return jax.sharding.auto_axes(function, out_sharding=specs)(*arguments)


@dataclasses.dataclass(frozen=True)
class Products:
    """Multiplies stacks of matrices. On a mesh, each device computes a part of every product."""

    backend: Backend
    mesh: jax.sharding.AbstractMesh | None
    is_batch_sharded: bool
    precision: str

    @classmethod
    def create(cls, backend: Backend, stack: jax.Array, precision: str) -> Self:
        mesh = jax.typeof(stack).sharding.mesh
        if mesh.size <= 1 or any(axis_type != AxisType.Auto for axis_type in mesh.axis_types):
            return cls(backend, None, False, precision)
        return cls(backend, mesh, math.prod(stack.shape[:-2]) % mesh.size == 0, precision)

    def shard_batch(self, stack: jax.Array) -> jax.Array:
        """Distribute whole matrices over the devices if they divide evenly, or else replicate."""
        return self._apply_sharding(stack, axis=0 if self.is_batch_sharded else None)

    def replicate_array(self, stack: jax.Array) -> jax.Array:
        """A copy on every device, which stops a sharding from propagating to weights and state."""
        return self._apply_sharding(stack, axis=None)

    def multiply(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """left·right."""
        matmul = functools.partial(jnp.matmul, precision=self.precision)
        if self.mesh is None or self.is_batch_sharded:
            return self.shard_batch(matmul(left, right))
        shard_rows = functools.partial(self._apply_sharding, axis=left.ndim - 2)
        return self.replicate_array(shard_rows(matmul(shard_rows(left), right)))

    def split_rows(self, stack: jax.Array) -> RowBlocks:
        """Split matrices into the blocks that `multiply_symmetric` takes."""
        count = 1 if self.mesh else self.backend.count_row_blocks(stack.shape[-2])
        return jnp.array_split(stack, count, axis=-2)

    def multiply_symmetric(self, left: RowBlocks, right: RowBlocks) -> RowBlocks:
        """left·rightᵀ, which is known to be symmetric, so only its upper blocks are computed."""
        indices = range(len(left))
        upper = {
            (i, j): self.multiply(left[i], right[j].mT)
            for i, j in itertools.combinations_with_replacement(indices, 2)
        }
        return [
            jnp.concatenate([upper[i, j] if i <= j else upper[j, i].mT for j in indices], axis=-1)
            for i in indices
        ]

    def _apply_sharding(self, stack: jax.Array, axis: int | None) -> jax.Array:
        """Shard `axis` over the whole mesh, or with None replicate."""
        if self.mesh is None:
            return stack
        spec = jax.P() if axis is None else jax.P(*axis * [None], self.mesh.axis_names)
        return jax.lax.with_sharding_constraint(stack, jax.NamedSharding(self.mesh, spec))
