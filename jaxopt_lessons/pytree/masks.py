"""Masks: a boolean for each leaf or subtree, such as whether weight decay applies to it."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.tree_util import KeyPath

from jaxopt_lessons.pytree.dataclass import ConstantTree, PyTree, is_none, is_tree_function
from jaxopt_lessons.pytree.paths import format_path
from jaxopt_lessons.pytree.variables import unwrap_variables

MaskFunction = Callable[[PyTree], PyTree]
Mask = PyTree | MaskFunction

_DEFAULT_LABEL = "The weight-decay mask"


def canonicalize_mask(mask: Mask, label: str = _DEFAULT_LABEL) -> MaskFunction | None:
    """Return `mask` as a hashable function of the params."""
    if mask is None:
        return None
    if not is_tree_function(mask):
        return _freeze_flags(mask, label)
    try:
        hash(mask)
    except TypeError:
        return functools.partial(mask)
    return mask


def _freeze_flags(mask: PyTree, label: str) -> ConstantTree:
    entries, treedef = jax.tree.flatten_with_path(mask, is_leaf=is_none)
    for path, flag in entries:
        if np.ndim(flag) != 0 or isinstance(flag, jax.core.Tracer) or flag not in (0, 1, None):
            raise TypeError(
                f"{label} needs True or False at {format_path(path)}, got {flag!r}. "
                "With optax.inject_hyperparams, list a mask that is a function in static_args."
            )
    return ConstantTree(tuple(bool(flag) for _, flag in entries), treedef)


def get_excluded_paths(
    mask: MaskFunction | None, params: PyTree, label: str = _DEFAULT_LABEL
) -> set[KeyPath]:
    """The paths of the leaves where `mask` is false. One boolean may cover a whole subtree."""
    if mask is None or params is None:
        return set()
    with jax.ensure_compile_time_eval():
        flags = _freeze_flags(mask(params), label)(params)
    try:
        # `nnx.Optimizer` unwraps the variables of the params, but not those of a mask.
        flags = jax.tree.broadcast(unwrap_variables(flags), unwrap_variables(params))
    except ValueError as error:
        raise ValueError(f"{label} does not fit `params`: {error}") from None
    entries = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(flags), strict=True)
    return {path for (path, _), flag in entries if not flag}
