"""Lion: steps of one length, along the sign of the momentum."""

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import (
    Decay,
    DType,
    Fraction,
    Mask,
    Rule,
    ScalarOrSchedule,
    Slot,
    Slots,
    Transform,
    from_rule,
)
from jaxopt_lessons.engine.signatures import DecouplingOptions, expand_decoupled_options


class Lion(Rule):
    """The rule of `lion`."""

    elementwise = True
    step_name = "lion"

    b1: Fraction = 0.9
    b2: Decay = 0.99

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot()}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        direction = jnp.sign(self.b1 * slots.mu + (1 - self.b1) * grad)
        slots.mu = self.b2.average(slots.mu, grad)
        return self.learning_rate * direction


@expand_decoupled_options
def lion(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = Lion.b1,
    b2: ScalarOrSchedule = Lion.b2,
    mu_dtype: DType = None,
    weight_decay: ScalarOrSchedule | None = 1e-3,
    mask: Mask = None,
    **options: Unpack[DecouplingOptions],
) -> Transform:
    """Lion (Chen et al., 2023), with decoupled weight decay.

        θ ← θ − η(sign(β₁m + (1 − β₁)g) + λθ)
        m ← β₂m + (1 − β₂)g

    State: m is `mu`.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.lion(0.1, weight_decay=0), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.1, 0.1]
    """
    rule = Lion(learning_rate, b1, b2)
    return from_rule(rule, weight_decay, mask=mask, slot_dtypes={"mu": mu_dtype}, **options)
