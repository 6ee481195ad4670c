"""Checks of structures and shapes. Under `jit` they run while tracing, and cost no step time."""

import inspect
from collections.abc import Mapping

import chex
import jax
import numpy as np
from jax.tree_util import KeyPath

from jaxopt_lessons.pytree.dataclass import PyTree, TreeDef, is_none
from jaxopt_lessons.pytree.paths import format_path

# `chex.disable_asserts` turns off the wrappers of these assertions.
_assert_equal_structures = inspect.unwrap(chex.assert_trees_all_equal_structs)
_assert_equal_shapes = inspect.unwrap(chex.assert_equal_shape)


def check_state_type(state: object, expected: type, gradients: PyTree) -> None:
    """Raise an error unless `state` has the type `expected`."""
    if type(state) is expected:
        return
    hint = "Pass the result of this optimizer's `init`, or of jl.convert_state."
    if type(gradients) is expected:
        hint = "The arguments are swapped: call update(gradients, state, params)."
    raise ValueError(
        f"`state` must be {_format_type(expected)}, got {_format_type(type(state))}. {hint}"
    )


def _format_type(cls: type) -> str:
    fields = getattr(cls, "_fields", None)
    return cls.__name__ if fields is None else f"{cls.__name__}({', '.join(fields)})"


def check_structure(name: str, tree: PyTree, reference_name: str, reference: PyTree) -> None:
    """Raise an error that names the differing paths unless both trees have one structure."""
    try:
        _assert_equal_structures(tree, reference)
    except AssertionError:
        raise ValueError(_format_mismatch(name, tree, reference_name, reference)) from None


def _format_mismatch(name: str, tree: PyTree, other_name: str, other: PyTree) -> str:
    paths, other_paths = (
        {format_path(path) for path, _ in jax.tree.leaves_with_path(x)} for x in (tree, other)
    )
    findings = [
        f"only {owner} has {', '.join(sorted(unmatched)[:5])}"
        for owner, unmatched in ((name, paths - other_paths), (other_name, other_paths - paths))
        if unmatched
    ]
    detail = "; ".join(findings) or f"{jax.tree.structure(tree)} is not {jax.tree.structure(other)}"
    return f"{name} and {other_name} differ in structure: {detail}."


def flatten_up_to(gradients: PyTree, name: str, tree: PyTree) -> list[PyTree]:
    """The subtree of `tree` at each leaf of `gradients`, where None counts as a leaf."""
    treedef: TreeDef = jax.tree.structure(gradients, is_leaf=is_none)
    try:
        return treedef.flatten_up_to(tree)
    except ValueError:
        raise ValueError(_format_mismatch("`gradients`", gradients, f"`{name}`", tree)) from None


def check_arrays(path: KeyPath, nodes: Mapping[str, PyTree]) -> None:
    """Raise an error for a subtree or None at a path where the gradient is an array."""
    for name, node in nodes.items():
        if not hasattr(node, "shape"):
            raise ValueError(
                f"`gradients` and `{name}` differ in structure: at {format_path(path)}, "
                f"`gradients` has an array and `{name}` has {jax.tree.structure(node)}."
            )


def check_shapes(path: KeyPath, arrays: Mapping[str, PyTree]) -> None:
    """Raise an error for arrays of different shapes, which would otherwise broadcast silently."""
    try:
        _assert_equal_shapes([np.broadcast_to(0, np.shape(x)) for x in arrays.values()])
    except AssertionError:
        shapes = ", ".join(f"{name} has shape {np.shape(x)}" for name, x in arrays.items())
        raise ValueError(f"Shapes differ at {format_path(path)}: {shapes}.") from None
