"""AdaMax: Adam with a decaying maximum in place of the root mean square."""

from typing import Unpack

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.engine import (
    MEAN,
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
    divide,
    from_rule,
)
from jaxopt_lessons.engine.signatures import (
    DecouplingOptions,
    SharedOptions,
    expand_decoupled_options,
    expand_options,
)
from jaxopt_lessons.rules.adam import WEIGHT_DECAY


class AdaMax(Rule):
    """The rule of `adamax`."""

    elementwise = True
    state_schema = StateSchema(optax.scale_by_adam)

    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_in_max: bool = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": MEAN, "nu": MEAN_SQUARE}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        inside, outside = (self.eps, 0) if self.eps_in_max else (0, self.eps)
        slots.mu = self.b1.average(slots.mu, grad)
        slots.nu = jnp.maximum(self.b2.rate * slots.nu, jnp.abs(grad) + inside)
        return self.b1.unbiased(self.learning_rate) * divide(slots.mu, slots.nu + outside)


@expand_options
def adamax(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = AdaMax.b1,
    b2: ScalarOrSchedule = AdaMax.b2,
    eps: ScalarOrSchedule = AdaMax.eps,
    *,
    eps_in_max: bool = AdaMax.eps_in_max,
    **options: Unpack[SharedOptions],
) -> Transform:
    """AdaMax (Kingma and Ba, 2015).

        m ← β₁m + (1 − β₁)g
        u ← max(β₂u, |g| + ε)
        θ ← θ − ηm / ((1 − β₁ᵗ)u)

    State: m is `mu` and u is `nu`.

    Args:
        eps_in_max: If false, leave ε out of u and divide by u + ε, as Keras does.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.adamax(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.1, 0.1]
    """
    return from_rule(AdaMax(learning_rate, b1, b2, eps, eps_in_max), **options)


@expand_decoupled_options
def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = AdaMax.b1,
    b2: ScalarOrSchedule = AdaMax.b2,
    eps: ScalarOrSchedule = AdaMax.eps,
    weight_decay: ScalarOrSchedule | None = WEIGHT_DECAY,
    mask: Mask = None,
    *,
    eps_in_max: bool = AdaMax.eps_in_max,
    **options: Unpack[DecouplingOptions],
) -> Transform:
    """`adamax` with decoupled weight decay: the step gains ηλθ."""
    rule = AdaMax(learning_rate, b1, b2, eps, eps_in_max)
    return from_rule(rule, weight_decay, mask=mask, **options)
