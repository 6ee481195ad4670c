"""Adam: momentum over RMSProp, both corrected for starting at zero."""

from typing import Unpack

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.engine import (
    MEAN,
    MEAN_SQUARE,
    Decay,
    DType,
    Mask,
    NonNegative,
    Rule,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    abs_sq,
    from_rule,
    normalize,
    sqrt,
)
from jaxopt_lessons.engine.signatures import (
    DecouplingOptions,
    ScalerOptions,
    SharedOptions,
    expand_decoupled_options,
    expand_options,
)
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.rules.decay import add_decay

WEIGHT_DECAY = 1e-4  # optax's default for the optimizers whose names end in w


class Adam(Rule):
    """The rule of `adam`."""

    elementwise = True
    state_schema = StateSchema(optax.scale_by_adam)

    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    nesterov: bool = False
    eps_before_correction: bool = False

    def slots(self) -> dict[str, Slot]:
        return {"mu": MEAN, "nu": MEAN_SQUARE}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        slots.mu = self.b1.average(slots.mu, grad)
        slots.nu = self.b2.average(slots.nu, abs_sq(grad))
        return self.learning_rate * self.compute_direction(grad, slots)

    def compute_direction(self, grad: jax.Array, slots: Slots) -> jax.Array:
        """m̂ / (√v̂ + ε), from the new averages."""
        m_hat = self.b1.look_ahead(slots.mu, grad) if self.nesterov else self.b1.unbiased(slots.mu)
        v_hat = self.b2.unbiased(slots.nu)
        return normalize(m_hat, v_hat + self.eps_root, self.epsilon)

    @property
    def epsilon(self) -> jax.Array:
        """What is added to √v̂. An ε that is added to √v is corrected along with v."""
        return self.eps * sqrt(self.b2.unbiased(1)) if self.eps_before_correction else self.eps


class LazyAdam(Adam):
    """The rule of `adam(lazy=True)`. It applies the decay, which must skip inactive rows too."""

    applies_decay = True

    decoupled: bool = False

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        row_axes = [grad.ndim - 1] if grad.ndim > 1 else []
        is_inactive = slots.reduce_sum(lambda leaf: jnp.abs(leaf.grad), row_axes) == 0
        if not self.decoupled:
            grad = add_decay(grad, slots)
        slots.mu = jnp.where(is_inactive, slots.mu, self.b1.average(slots.mu, grad))
        slots.nu = jnp.where(is_inactive, slots.nu, self.b2.average(slots.nu, abs_sq(grad)))
        direction = self.compute_direction(grad, slots)
        if self.decoupled:
            direction = add_decay(direction, slots)
        return jnp.where(is_inactive, 0, self.learning_rate * direction)


def _create_rule(lazy: bool, options: DecouplingOptions, *fields: PyTree) -> Adam:
    if validate_argument("Adam: lazy", lazy):
        return LazyAdam(*fields, decoupled=options["decoupled_weight_decay"])  # type: ignore[misc]
    return Adam(*fields)


@expand_options
def adam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = Adam.b1,
    b2: ScalarOrSchedule = Adam.b2,
    eps: ScalarOrSchedule = Adam.eps,
    eps_root: ScalarOrSchedule = Adam.eps_root,
    mu_dtype: DType = None,
    *,
    nesterov: bool = Adam.nesterov,
    eps_before_correction: bool = Adam.eps_before_correction,
    lazy: bool = False,
    **options: Unpack[SharedOptions],
) -> Transform:
    """Adam (Kingma and Ba, 2015). At update t = 1, 2, ...:

        m ← β₁m + (1 − β₁)g       m̂ = m / (1 − β₁ᵗ)
        v ← β₂v + (1 − β₂)g²      v̂ = v / (1 − β₂ᵗ)
        θ ← θ − ηm̂ / (√(v̂ + eps_root) + ε)

    State: m is `mu` and v is `nu`.

    Args:
        mu_dtype: The dtype of `mu` alone, as in optax. `state_dtype` sets that of all the state.
        nesterov: Look one step ahead, as `nadam` does.
        eps_before_correction: Add ε to √v and not to √v̂, as Keras does. That is the same as
            dividing ε by √(1 − β₂ᵗ).
        lazy: A row whose gradient is all zero keeps its weights and its state, and does not
            decay. This is for embedding tables. A row lies along the last axis, and in a vector
            each element is one. t still counts every update.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.adam(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.1, 0.1]
    """
    rule = _create_rule(
        lazy, options, learning_rate, b1, b2, eps, eps_root, nesterov, eps_before_correction
    )
    return from_rule(rule, slot_dtypes={"mu": mu_dtype}, **options)


@expand_decoupled_options
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = Adam.b1,
    b2: ScalarOrSchedule = Adam.b2,
    eps: ScalarOrSchedule = Adam.eps,
    eps_root: ScalarOrSchedule = Adam.eps_root,
    mu_dtype: DType = None,
    weight_decay: ScalarOrSchedule | None = WEIGHT_DECAY,
    mask: Mask = None,
    *,
    nesterov: bool = Adam.nesterov,
    eps_before_correction: bool = Adam.eps_before_correction,
    lazy: bool = False,
    **options: Unpack[DecouplingOptions],
) -> Transform:
    """`adam` with decoupled weight decay (Loshchilov and Hutter, 2019): the step gains ηλθ.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.adamw(0.1, weight_decay=0.5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.15, 0.05]
    """
    rule = _create_rule(
        lazy, options, learning_rate, b1, b2, eps, eps_root, nesterov, eps_before_correction
    )
    return from_rule(rule, weight_decay, mask=mask, slot_dtypes={"mu": mu_dtype}, **options)


@expand_options
def scale_by_adam(
    b1: ScalarOrSchedule = Adam.b1,
    b2: ScalarOrSchedule = Adam.b2,
    eps: ScalarOrSchedule = Adam.eps,
    eps_root: ScalarOrSchedule = Adam.eps_root,
    mu_dtype: DType = None,
    *,
    nesterov: bool = Adam.nesterov,
    **options: Unpack[ScalerOptions],
) -> Transform:
    """`adam` without rate or sign."""
    rule = Adam(1.0, b1, b2, eps, eps_root, nesterov)
    return from_rule(rule, slot_dtypes={"mu": mu_dtype}, descend=False, **options)
