"""Keras's three kinds of gradient clipping, and torch's. A limit of 0 means none."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import Transform, divide, static
from jaxopt_lessons.engine.hyperparameters import evaluate_schedules
from jaxopt_lessons.engine.transform import FusingTransform, UpdateOptions, update_inner
from jaxopt_lessons.numerics.dtypes import has_low_precision, is_trainable, upcast_tree
from jaxopt_lessons.pytree.dataclass import PyTree, pytree_dataclass
from jaxopt_lessons.transforms.clipping import clip_gradients, compute_global_norm


@pytree_dataclass
class Clipped(FusingTransform):
    """An optimizer that clips first. `kind` is the keyword for it. The state is the optimizer's."""

    inner: Transform
    kind: str = static()
    limit: Any

    def init(self, params: PyTree) -> Any:
        return self.inner.init(params)

    def update_with(
        self, options: UpdateOptions, gradients: PyTree, state: Any, params: PyTree, /, **extra: Any
    ) -> Any:
        limit = evaluate_schedules(self.limit, getattr(state, "count", None))
        gradients = options.scale_gradients(gradients)
        if params is not None and not has_low_precision(params):  # the updates will be float32
            gradients = upcast_tree(gradients)
        gradients = _clip(self.kind, limit, gradients)
        options = dataclasses.replace(options, gradient_factors=())
        return update_inner(self.inner, options, gradients, state, params, **extra)


@jax.jit(static_argnums=0)  # one dispatch, even if the caller does not jit
@jax.numpy_dtype_promotion("standard")
def _clip(kind: str, limit: Any, gradients: PyTree) -> PyTree:
    limit = jnp.where(limit > 0, limit, jnp.inf)
    if kind in ("clipvalue", "clipnorm"):
        clip = _by_value if kind == "clipvalue" else clip_gradients
        return jax.tree.map(lambda leaf: clip(leaf, limit), gradients)
    if kind == "max_grad_norm":  # torch divides by the norm plus 1e-6
        norm = compute_global_norm(gradients)
        limit = limit * divide(norm.in_units, norm.in_units + 1e-6 / norm.unit)
    return clip_gradients(gradients, limit)


def _by_value(x: jax.Array, limit: Any) -> jax.Array:
    return jnp.clip(upcast_tree(x), -limit, limit).astype(x.dtype) if is_trainable(x.dtype) else x
