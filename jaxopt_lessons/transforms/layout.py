"""The format of packed state: which leaves share each buffer."""

import dataclasses
import functools
import zlib
from collections.abc import Collection
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.numerics.quantization import is_quantized, unhoist_quantized
from jaxopt_lessons.pytree.buffers import (
    Shape,
    concatenate_leaves,
    group_into_buffers,
    split_buffer,
)
from jaxopt_lessons.pytree.dataclass import PyTree, TreeDef
from jaxopt_lessons.pytree.paths import PathKeys, get_path_keys


class Packed(NamedTuple):
    """A tree's small leaves, concatenated, and the others under their index among all its leaves.

    The key of a buffer is a checksum of the tree's paths and of its own leaves' indices and shapes,
    so the state of another tree is rejected.
    """

    buffers: dict[str, jax.Array]
    loose: dict[str, jax.Array]


def is_packed(node: object) -> bool:
    """An `is_leaf` predicate for `Packed`."""
    return isinstance(node, Packed)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The indices of the leaves in each buffer, and of those in none."""

    treedef: TreeDef
    shapes: tuple[Shape, ...]
    groups: tuple[tuple[int, ...], ...]
    loose: tuple[int, ...]
    paths_checksum: int

    @classmethod
    def create(cls, tree: PyTree, loose: Collection[str]) -> Self:
        """The layout that concatenates all leaves whose index is not in `loose`."""
        leaves, treedef = jax.tree.flatten(unhoist_quantized(tree), is_quantized)
        groups = group_into_buffers(leaves, (i for i in range(len(leaves)) if str(i) not in loose))
        shapes, loose_indices = tuple(map(np.shape, leaves)), tuple(sorted(map(int, loose)))
        return cls(treedef, shapes, tuple(groups), loose_indices, _compute_checksum(treedef))

    def to_format_1(self) -> Self:
        """The layout with the keys of format 1, whose checksums did not cover the paths."""
        return dataclasses.replace(self, paths_checksum=0)

    def get_buffer_paths(self) -> tuple[tuple[PathKeys, ...], ...]:
        """The paths of the leaves in each buffer, in order."""
        paths = _get_paths(self.treedef)
        return tuple(tuple(paths[i] for i in group) for group in self.groups)

    def matches(self, packed: Packed) -> bool:
        """Whether `packed` was made with this layout."""
        is_in_range = all(index < len(self.shapes) for index in self.loose)
        return is_in_range and packed.buffers.keys() == self._get_groups_by_key().keys()

    @jax.jit(static_argnums=0, inline=True)
    def pack(self, tree: PyTree) -> Packed:
        leaves = jax.tree.leaves(unhoist_quantized(tree), is_quantized)
        buffers = {
            key: concatenate_leaves([leaves[i] for i in group]) if group else jnp.zeros(1)
            for key, group in self._get_groups_by_key().items()
        }
        return Packed(buffers, {str(i): leaves[i] for i in self.loose})

    @jax.jit(static_argnums=0, inline=True)
    def unpack(self, packed: Packed) -> PyTree:
        leaves = {int(index): leaf for index, leaf in packed.loose.items()}
        for key, group in zip(self._get_groups_by_key(), self.groups, strict=False):
            parts = split_buffer(packed.buffers[key], tuple(self.shapes[i] for i in group))
            leaves.update(zip(group, parts, strict=True))
        return self.treedef.unflatten(leaves[i] for i in range(len(leaves)))

    def _get_groups_by_key(self) -> dict[str, tuple[int, ...]]:
        def compute_checksum(group: tuple[int, ...]) -> int:
            members = str([(i, self.shapes[i]) for i in group])
            return zlib.crc32(members.encode(), self.paths_checksum)

        groups = self.groups or [()]  # with no small leaf, a dummy buffer carries the checksum
        return {f"{n:04}-{compute_checksum(group):08x}": group for n, group in enumerate(groups)}


@functools.lru_cache(maxsize=64)
def _get_paths(treedef: TreeDef) -> list[PathKeys]:
    entries = jax.tree.leaves_with_path(treedef.unflatten(range(treedef.num_leaves)))
    return [get_path_keys(path) for path, _ in entries]


@functools.lru_cache(maxsize=64)
def _compute_checksum(treedef: TreeDef) -> int:
    return zlib.crc32(str(_get_paths(treedef)).encode())
