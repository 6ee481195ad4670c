"""The path of a leaf as text: a dotted name such as `layers.0.kernel`, or a tuple of keys."""

import functools
from collections.abc import Callable, Iterable

import jax
from jax.tree_util import KeyPath

from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.variables import VALUE_PATH

type PathKeys = tuple[str, ...]

_MAX_LISTED_NAMES = 8


def normalize_path(name: str) -> str:
    """Replace the slashes of Keras and Haiku by dots."""
    return name.replace("/", ".")


def format_path(path: KeyPath) -> str:
    """A path as Python indexing, for error messages. It also seeds the rounding noise."""
    return jax.tree_util.keystr(path) or "the root"


@functools.lru_cache(maxsize=2**16)  # an un-jitted update calls this at every step
def get_leaf_name(path: KeyPath) -> str:
    """The keys of `path` joined by dots, without the attribute of an NNX variable."""
    if path[-1:] == VALUE_PATH:
        path = path[:-1] or path
    return normalize_path(".".join(_get_keys(path)))


def get_path_keys(path: KeyPath) -> PathKeys:
    """The keys of `path`, in a form that serialization and NNX variables do not change.

    A restored variable is a dict with the key "value", so trailing keys of that name are dropped.
    """
    keys = _get_keys(path)
    while keys[-1:] == ["value"]:
        keys.pop()
    return tuple(keys)


def _get_keys(path: KeyPath) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def map_with_names(function: Callable[[str, PyTree], PyTree], tree: PyTree) -> PyTree:
    """Replace each array by `function(name, array)`, and any other leaf by None."""
    return jax.tree.map_with_path(
        lambda path, leaf: function(get_leaf_name(path), leaf) if _is_array(leaf) else None, tree
    )


def get_named_leaves(tree: PyTree) -> dict[str, PyTree]:
    """The arrays of `tree` by name."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if _is_array(leaf):
            if (name := get_leaf_name(path)) in leaves:
                raise ValueError(f"Two leaves are both named {name!r}. Rename one.")
            leaves[name] = leaf
    return leaves


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") or isinstance(leaf, float | complex)


def format_names(names: Iterable[object]) -> str:
    """A sorted list of names for an error message, truncated if there are many."""
    ordered = sorted(map(repr, names))
    omitted_count = len(ordered) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(ordered[:_MAX_LISTED_NAMES]) + suffix
