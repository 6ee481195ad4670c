"""AdaBelief: Adam that divides by the gradient's distance from its mean."""

from typing import Unpack

import jax
import optax

from jaxopt_lessons.engine import (
    Mask,
    NonNegative,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    abs_sq,
    from_rule,
    normalize,
)
from jaxopt_lessons.engine.signatures import DecayOptions, expand_decoupled_options, merge_mask
from jaxopt_lessons.rules.adam import Adam


class AdaBelief(Adam):
    """The rule of `adabelief`."""

    elementwise = True
    state_schema = StateSchema(optax.scale_by_belief)

    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(momentum=True), "nu": Slot(squared=True)}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        slots.mu = self.b1.average(slots.mu, grad)
        slots.nu = self.b2.average(slots.nu, abs_sq(grad - slots.mu)) + self.eps_root
        m_hat = self.b1.look_ahead(slots.mu, grad) if self.nesterov else self.b1.unbiased(slots.mu)
        return self.learning_rate * normalize(m_hat, self.b2.unbiased(slots.nu), self.epsilon)


@expand_decoupled_options
def adabelief(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = AdaBelief.b1,
    b2: ScalarOrSchedule = AdaBelief.b2,
    eps: ScalarOrSchedule = AdaBelief.eps,
    eps_root: ScalarOrSchedule = AdaBelief.eps_root,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: Mask = None,
    *,
    nesterov: bool = AdaBelief.nesterov,
    **options: Unpack[DecayOptions],
) -> Transform:
    """AdaBelief (Zhuang et al., 2020), with the mean and state of `adam`.

        v ← β₂v + (1 − β₂)(g − m)² + eps_root
        θ ← θ − ηm̂ / (√v̂ + ε)

    Args:
        weight_decay_mask: optax's name for `mask` here.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.adabelief(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.1111, 0.1111]
    """
    rule = AdaBelief(learning_rate, b1, b2, eps, eps_root, nesterov)
    return from_rule(rule, weight_decay, **merge_mask(options, weight_decay_mask))
