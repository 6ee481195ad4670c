"""`apply_if_finite`: skip the steps whose gradients hold a NaN or an infinity."""

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.engine.hyperparameters import validate_integer
from jaxopt_lessons.engine.transform import (
    FusingTransform,
    Transform,
    UpdateOptions,
    UpdateResult,
    as_optax,
    canonicalize_transform,
    update_inner,
)
from jaxopt_lessons.pytree.checks import check_state_type
from jaxopt_lessons.pytree.dataclass import MaybeStatic, PyTree, pytree_dataclass
from jaxopt_lessons.transforms.clipping import compute_global_norm


def apply_if_finite(inner: optax.GradientTransformation, max_consecutive_errors: int) -> Transform:
    """Skip a step if any gradient is not finite: the updates are 0 and `inner`'s state stays.

    State: optax's `ApplyIfFiniteState`. Its `last_finite`, `notfinite_count` and `total_notfinite`
    tell what was skipped.

    Args:
        inner: Any transform. Put the clipping inside it, which then shares the norm.
        max_consecutive_errors: After so many skipped steps in a row, non-finite gradients are
            applied, so that a run which cannot recover fails visibly.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.apply_if_finite(jl.adam(0.1), 5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(params), params)
    >>> updates.tolist(), int(state.inner_state.count), int(state.total_notfinite)
    ([0.0, 0.0], 0, 1)
    """
    limit = validate_integer("apply_if_finite: max_consecutive_errors", max_consecutive_errors, 0)
    return as_optax(_Skipping(canonicalize_transform("apply_if_finite: inner", inner), limit))


@pytree_dataclass
class _Skipping(FusingTransform):
    inner: MaybeStatic[Transform]
    max_consecutive_errors: int | jax.Array

    def init(self, params: optax.Params) -> optax.ApplyIfFiniteState:
        return optax.ApplyIfFiniteState(
            notfinite_count=jnp.zeros([], jnp.int32),
            last_finite=jnp.array(True),
            total_notfinite=jnp.zeros([], jnp.int32),
            inner_state=self.inner.unwrap().init(params),
        )

    def update_with(
        self,
        options: UpdateOptions,
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        /,
        **extra: PyTree,
    ) -> UpdateResult:
        check_state_type(state, optax.ApplyIfFiniteState, gradients)
        old = state._replace(inner_state=None)
        should_apply, new = _check_finite(
            gradients, options.gradient_factors, old, self.max_consecutive_errors
        )
        updates, inner_state = update_inner(
            self.inner.unwrap(),
            options.require(should_apply),
            gradients,
            state.inner_state,
            params,
            **extra,
        )
        return updates, options.select(new, old)._replace(inner_state=inner_state)


@jax.jit(inline=True)  # one dispatch, even if the caller does not jit
@jax.numpy_dtype_promotion("standard")
def _check_finite(
    gradients: optax.Updates,
    gradient_factors: tuple[jax.Array, ...],
    state: optax.ApplyIfFiniteState,
    max_consecutive_errors: jax.Array,
) -> tuple[jax.Array, optax.ApplyIfFiniteState]:
    """Return whether to apply the update, and `state` with the new counts."""
    sum_of_squares = compute_global_norm(gradients).sum_of_squares
    is_finite = jnp.isfinite(jnp.stack([sum_of_squares, *gradient_factors])).all()
    consecutive = jnp.where(is_finite, 0, optax.safe_increment(state.notfinite_count))
    total = jnp.where(is_finite, state.total_notfinite, optax.safe_increment(state.total_notfinite))
    new = state._replace(notfinite_count=consecutive, last_finite=is_finite, total_notfinite=total)
    return is_finite | (consecutive > max_consecutive_errors), new
