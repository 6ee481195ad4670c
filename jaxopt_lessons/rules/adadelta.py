"""AdaDelta: steps take the units of the parameter, and need no learning rate."""

from typing import Unpack

import jax

from jaxopt_lessons.engine import (
    MEAN_SQUARE,
    Decay,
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
from jaxopt_lessons.engine.signatures import DecayOptions, ScalerOptions, expand_options, merge_mask


class AdaDelta(Rule):
    """The rule of `adadelta`."""

    elementwise = True
    step_name = "adadelta"
    state_schema = StateSchema(requires_count=False)

    learning_rate: NonNegative = 1.0
    rho: Decay = 0.95
    eps: NonNegative = 1e-6

    def slots(self) -> dict[str, Slot]:
        return {"e_g": MEAN_SQUARE, "e_x": Slot(squared=True)}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        slots.e_g = self.rho.average(slots.e_g, abs_sq(grad))
        delta = sqrt(slots.e_x + self.eps) * normalize(grad, slots.e_g, self.eps, eps_in_sqrt=True)
        slots.e_x = self.rho.average(slots.e_x, abs_sq(delta))
        return self.learning_rate * delta


@expand_options
def adadelta(
    learning_rate: ScalarOrSchedule | None = AdaDelta.learning_rate,
    rho: ScalarOrSchedule = AdaDelta.rho,
    eps: ScalarOrSchedule = AdaDelta.eps,
    weight_decay: ScalarOrSchedule | None = 0.0,
    weight_decay_mask: Mask = None,
    **options: Unpack[DecayOptions],
) -> Transform:
    """AdaDelta (Zeiler, 2012), with the paper's rate of 1 and ρ = 0.95.

        E ← ρE + (1 − ρ)g²
        Δ = g·√(D + ε) / √(E + ε)
        D ← ρD + (1 − ρ)Δ²
        θ ← θ − ηΔ

    State: E is `e_g` and D is `e_x`.

    Args:
        learning_rate: η. None means 1.
        eps: It sets the first steps' length, about √(ε / (1 − ρ)).
        weight_decay_mask: optax's name for `mask` here.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.adadelta(), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.0045, 0.0045]
    """
    rule = AdaDelta(AdaDelta.learning_rate if learning_rate is None else learning_rate, rho, eps)
    return from_rule(rule, weight_decay, **merge_mask(options, weight_decay_mask))


@expand_options
def scale_by_adadelta(
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = AdaDelta.eps,
    **options: Unpack[ScalerOptions],
) -> Transform:
    """`adadelta` without rate or sign, and with optax's ρ = 0.9."""
    return from_rule(AdaDelta(1.0, rho, eps), descend=False, **options)
