"""Flax NNX variables, recognized by their pytree structure so that Flax need not be imported."""

import jax

from jaxopt_lessons.pytree.dataclass import PyTree

VALUE_PATH = (jax.tree_util.GetAttrKey("value"),)
"""The path from an NNX variable to its array."""


def is_variable(node: object) -> bool:
    """Whether `node` is an NNX variable, which holds one value."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [path for path, _ in children] == [VALUE_PATH]


def get_variable_value(variable: PyTree) -> PyTree:
    """The value that an NNX variable holds."""
    return jax.tree.leaves(variable, is_leaf=lambda node: node is not variable)[0]


def unwrap_variables(tree: PyTree) -> PyTree:
    """Replace each NNX variable by its value."""
    return jax.tree.map(
        lambda node: get_variable_value(node) if is_variable(node) else node,
        tree,
        is_leaf=is_variable,
    )
