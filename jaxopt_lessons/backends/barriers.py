"""Optimization barriers around a part of a tree."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxopt_lessons.numerics.dtypes import is_trainable
from jaxopt_lessons.pytree.dataclass import TreeDef


def isolate_scalars_and_integers[Tree](tree: Tree) -> Tree:
    """Hide these from XLA, which is enough for a computation to share no arithmetic with another.

    The float arrays stay visible, so that their producers can still be fused.
    """
    return replace_leaves(
        tree,
        lambda x: jnp.size(x) == 1 or not is_trainable(jnp.result_type(x)),
        jax.lax.optimization_barrier,
    )


def replace_leaves[Tree](
    tree: Tree,
    predicate: Callable[[jax.Array], bool],
    transform: Callable[[list[jax.Array]], list[jax.Array]],
) -> Tree:
    """Apply `transform` once, to the list of all leaves for which `predicate` is true."""
    treedef: TreeDef
    leaves, treedef = jax.tree.flatten(tree)
    indices = [index for index, leaf in enumerate(leaves) if predicate(leaf)]
    replacements = dict(zip(indices, transform([leaves[i] for i in indices]), strict=True))
    return treedef.unflatten(replacements.get(index, leaf) for index, leaf in enumerate(leaves))
