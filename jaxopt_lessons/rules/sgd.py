"""Gradient descent, with or without momentum."""

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import (
    DType,
    Fraction,
    Rule,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    from_rule,
)
from jaxopt_lessons.engine.hyperparameters import FRACTION, omit_zero, validate_hyperparameter
from jaxopt_lessons.engine.signatures import ScalerOptions, SharedOptions, expand_options
from jaxopt_lessons.rules.momentum import apply_momentum, update_trace


class SGD(Rule):
    """The rule of `sgd`."""

    elementwise = True
    state_schema = StateSchema(requires_count=False)

    momentum: Fraction | None = None
    nesterov: bool = False
    dampening: Fraction | None = None
    lr_in_momentum: bool = False
    skip_zero_momentum: bool = False

    def slots(self) -> dict[str, Slot]:
        return {} if self.momentum is None else {"trace": Slot(momentum=True)}

    def prepare(self, t: jax.Array, shared: Slots) -> jax.Array | None:
        if self.dampening is None:
            return None
        return jnp.where((t == 1) | (self.momentum == 0), 1, 1 - self.dampening)

    def step(self, grad: jax.Array, slots: Slots, grad_weight: jax.Array | None) -> jax.Array:
        if self.momentum is None:
            return self.learning_rate * grad
        if grad_weight is not None:
            grad = grad_weight * grad
        increment = self.learning_rate * grad if self.lr_in_momentum else grad
        velocity = update_trace(slots, increment, self.momentum, self.skip_zero_momentum)
        velocity = apply_momentum(velocity, increment, self.momentum) if self.nesterov else velocity
        return velocity if self.lr_in_momentum else self.learning_rate * velocity


@expand_options
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule | None = SGD.momentum,
    nesterov: bool = SGD.nesterov,
    accumulator_dtype: DType = None,
    *,
    dampening: ScalarOrSchedule | None = SGD.dampening,
    lr_in_momentum: bool = SGD.lr_in_momentum,
    **options: Unpack[SharedOptions],
) -> Transform:
    """Gradient descent with momentum (Polyak, 1964; Sutskever et al., 2013).

        PyTorch's form            Sutskever's form (lr_in_momentum)
        v ← μv + g                v ← μv + ηg
        θ ← θ − ηv                θ ← θ − v

    The two forms differ when η changes. State: v is `trace`.

    Args:
        momentum: μ, in [0, 1]. None is plain descent, with no state but the count.
        nesterov: Step by μv + g in place of v; in Sutskever's form, by μv + ηg.
        accumulator_dtype: optax's name for the dtype of `trace`.
        dampening: d, in [0, 1]. As in PyTorch, g enters v as (1 − d)g, except at the first
            update and when μ is 0.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.sgd(0.1, momentum=0.9), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.2, 0.05]
    """
    dampening = omit_zero(dampening)
    if dampening is not None and (momentum is None or nesterov):
        raise ValueError("SGD: dampening needs a momentum, and does not go with nesterov.")
    rule = SGD(learning_rate, momentum, nesterov, dampening, lr_in_momentum)
    dtypes = {} if momentum is None else {"trace": accumulator_dtype}
    return from_rule(rule, slot_dtypes=dtypes, **options)


@expand_options
def trace(
    decay: ScalarOrSchedule,
    nesterov: bool = SGD.nesterov,
    accumulator_dtype: DType = None,
    **options: Unpack[ScalerOptions],
) -> Transform:
    """The momentum of `sgd` without rate or sign: v ← decay·v + g, and the result is v."""
    rule = SGD(1.0, validate_hyperparameter("trace: decay", decay, FRACTION), nesterov)
    return from_rule(rule, slot_dtypes={"trace": accumulator_dtype}, descend=False, **options)
