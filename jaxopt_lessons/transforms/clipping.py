"""`clip_by_global_norm`, with no overflow, underflow or temporary."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_lessons.backends import select_backend
from jaxopt_lessons.engine.hyperparameters import NON_NEGATIVE, validate_scalar
from jaxopt_lessons.engine.transform import (
    FusingTransform,
    Transform,
    UpdateOptions,
    UpdateResult,
    as_optax,
    zero_unless,
)
from jaxopt_lessons.numerics.dtypes import get_trainable_leaves
from jaxopt_lessons.numerics.norms import ScaledNorm
from jaxopt_lessons.pytree.dataclass import PyTree, pytree_dataclass


def clip_by_global_norm(max_norm: ArrayLike) -> Transform:
    """Scale the gradients down, all by one factor, if their joint norm is above `max_norm`.

        g ← g·min(1, max_norm / ‖g‖)

    The norm is right for any finite gradients, in any dtype. If one is NaN or infinite, the result
    is NaN. There is no state.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, gradients = jl.clip_by_global_norm(1.0), jnp.full(4, 300, "float16")
    >>> print(tx.update(gradients, tx.init(gradients))[0])
    [0.5 0.5 0.5 0.5]
    """
    if not (isinstance(max_norm, float) and max_norm == math.inf):  # a usual way to disable it
        max_norm = validate_scalar("clip_by_global_norm: max_norm", max_norm, NON_NEGATIVE)
    return as_optax(Clipping(max_norm))


@pytree_dataclass
class Clipping(FusingTransform):
    """The `init` and `update` of `clip_by_global_norm`."""

    max_norm: ArrayLike
    init_needs_upcast = False

    def init(self, params: optax.Params) -> optax.EmptyState:
        return optax.EmptyState()

    def update_with(
        self,
        options: UpdateOptions,
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        /,
        **extra: PyTree,
    ) -> UpdateResult:
        gradients, options = self.defer(gradients, options)
        return zero_unless(options.should_apply, options.scale_gradients(gradients)), state

    def defer(
        self, gradients: optax.Updates, options: UpdateOptions
    ) -> tuple[optax.Updates, UpdateOptions]:
        """The gradients in their own dtypes, and options under which they count as clipped."""
        if options.gradient_factors:
            gradients = options.scale_gradients(gradients)
        factors = _compute_clip_factors(gradients, self.max_norm)
        return gradients, dataclasses.replace(options, gradient_factors=factors)


def clip_gradients(gradients: optax.Updates, max_norm: ArrayLike) -> optax.Updates:
    """`gradients` with a joint norm of at most `max_norm`."""
    return Clipping(max_norm).update(gradients, (), None)[0]


@jax.numpy_dtype_promotion("standard")
def compute_global_norm(gradients: optax.Updates) -> ScaledNorm:
    """The joint norm of the float leaves of `gradients`."""
    return select_backend(gradients).compute_global_norm(get_trainable_leaves(gradients))


@jax.jit(inline=True)  # one dispatch, even if the caller does not jit
@jax.numpy_dtype_promotion("standard")
def _compute_clip_factors(gradients: optax.Updates, max_norm: jax.Array) -> tuple[jax.Array, ...]:
    """min(1, max_norm / ‖g‖) as two factors, because their product may be too small for a float."""
    scaled = compute_global_norm(gradients)
    norm, scale = scaled.in_units, 1 / scaled.unit
    is_within_limit = jnp.isfinite(norm) & (norm <= max_norm * scale)
    # For a huge norm even 1 / ‖g‖ is too small, so the second factor takes a part of it.
    shift = jnp.where(scale < 2.0**-64, 2.0**32, 1)
    factors = scale * shift / jnp.where(is_within_limit, 1, norm), max_norm / shift
    return tuple(jnp.where(is_within_limit, 1, factor) for factor in factors)
