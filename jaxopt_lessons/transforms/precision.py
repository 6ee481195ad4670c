"""The end of a transform that runs in float32: rounding its updates to the params' dtypes, once."""

import jax
import optax
from jax.tree_util import KeyPath

from jaxopt_lessons.backends import select_backend
from jaxopt_lessons.engine.plan import check_float32_without_params
from jaxopt_lessons.engine.transform import FusingTransform, drop_non_arrays
from jaxopt_lessons.numerics.dtypes import get_update_dtype, has_low_precision, is_trainable
from jaxopt_lessons.numerics.noise import WEIGHT, compute_salt
from jaxopt_lessons.numerics.rounding import round_update
from jaxopt_lessons.pytree.checks import check_shapes
from jaxopt_lessons.pytree.dataclass import PyTree


def allows_stochastic_rounding(transforms: PyTree) -> bool:
    """False if one of `transforms`, or one inside them, has `stochastic_rounding=False`."""

    def get_option(node: object) -> bool | None:
        return node.get_stochastic_rounding() if isinstance(node, FusingTransform) else None

    nodes = jax.tree.leaves(transforms, is_leaf=lambda node: get_option(node) is not None)
    return all(get_option(node) is not False for node in nodes)


def downcast_updates(
    updates: optax.Updates, gradients: optax.Updates, params: optax.Params, count: PyTree
) -> optax.Updates:
    """Give float32 updates the dtypes that an optimizer would. With `count`, stochastically."""
    if not has_low_precision((gradients, params)):
        return updates
    return _downcast_tree(updates, gradients, drop_non_arrays(params, updates), count)


@jax.jit(inline=True)  # one dispatch, even if the caller does not jit
def _downcast_tree(
    updates: optax.Updates, gradients: optax.Updates, params: optax.Params, count: jax.Array | None
) -> optax.Updates:
    grads, weights = (dict(jax.tree.leaves_with_path(tree)) for tree in (gradients, params))
    seeds = None if count is None else select_backend(updates).compute_seeds(count)

    def downcast_leaf(path: KeyPath, update: jax.Array) -> jax.Array:
        param = weights.get(path)
        # A wrapper such as `optax.lookahead` updates more leaves than have a gradient.
        grad = grads.get(path, update if param is None else param)
        if not all(x is None or is_trainable(x.dtype) for x in (update, grad, param)):
            return update
        if param is None and count is not None:
            check_float32_without_params(path, grad)
        if param is not None:
            check_shapes(path, {"the update": update, "the parameter": param})
        dtype = get_update_dtype(grad, param)
        return _round_update(update, dtype, param, grad, seeds, compute_salt(path, WEIGHT))

    return jax.tree.map_with_path(downcast_leaf, updates)


# Traced once per shape.
_round_update = jax.jit(jax.numpy_dtype_promotion("standard")(round_update), static_argnums=1)
