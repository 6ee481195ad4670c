"""Yogi: Adam whose second moment moves by addition."""

from typing import Unpack

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.engine import (
    MEAN,
    Decay,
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
)
from jaxopt_lessons.engine.signatures import SharedOptions, expand_options


class Yogi(Rule):
    """The rule of `yogi`."""

    elementwise = True
    state_schema = StateSchema(optax.scale_by_adam)

    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-3
    initial_accumulator_value: NonNegative = 1e-6

    def slots(self) -> dict[str, Slot]:
        return {"mu": MEAN, "nu": Slot(self.initial_accumulator_value, squared=True)}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        square = abs_sq(grad)
        slots.mu = self.b1.average(slots.mu, grad)
        slots.nu = slots.nu - self.b2.complement * jnp.sign(slots.nu - square) * square
        m_hat, v_hat = self.b1.unbiased(slots.mu), self.b2.unbiased(slots.nu)
        return self.learning_rate * normalize(m_hat, v_hat, self.eps)


@expand_options
def yogi(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = Yogi.b1,
    b2: ScalarOrSchedule = Yogi.b2,
    eps: ScalarOrSchedule = Yogi.eps,
    *,
    initial_accumulator_value: ScalarOrSchedule = Yogi.initial_accumulator_value,
    **options: Unpack[SharedOptions],
) -> Transform:
    """Yogi (Zaheer et al., 2018): `adam`, and its state, with another v.

        v ← v − (1 − β₂)·sign(v − g²)·g²

    Args:
        initial_accumulator_value: Where v starts.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.yogi(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.0999, 0.0996]
    """
    return from_rule(Yogi(learning_rate, b1, b2, eps, initial_accumulator_value), **options)
