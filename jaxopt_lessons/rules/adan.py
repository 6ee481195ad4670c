"""Adan: Nesterov's look-ahead, estimated from the change in the gradient."""

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import (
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
)
from jaxopt_lessons.engine.signatures import PrecisionOptions, expand_options
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.rules.decay import add_decay


class _AdanSchema(StateSchema):
    def import_fields(self, fields: dict[str, PyTree], location: str) -> dict[str, PyTree]:
        if "t" in fields:  # optax's name for the count
            raise ValueError(
                f"{location} cannot continue optax's Adan, whose n averages (g + (1 − b2)δ)² where "
                "the authors' and ours averages (g + b2·δ)². Start from tx.init(params)."
            )
        return fields


class Adan(Rule):
    """The rule of `adan`."""

    elementwise = True
    applies_decay = True
    state_schema = _AdanSchema()
    step_name = "adan"

    b1: Decay = 0.98
    b2: Decay = 0.92
    b3: Decay = 0.99
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0

    def slots(self) -> dict[str, Slot]:
        return {"m": Slot(momentum=True), "v": Slot(), "n": Slot(squared=True), "g": Slot()}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        self.update_moments(grad, slots, t)
        slots.g = grad
        return self.compute_step(slots)

    def update_moments(self, grad: jax.Array, slots: Slots, t: jax.Array) -> None:
        difference = jnp.where(t == 1, 0, grad - slots.g)
        slots.m = self.b1.average(slots.m, grad)
        slots.v = self.b2.average(slots.v, difference)
        slots.n = self.b3.average(slots.n, abs_sq(grad + self.b2.rate * difference))

    def compute_step(self, slots: Slots) -> jax.Array:
        momentum = self.b1.unbiased(slots.m) + self.b2.rate * self.b2.unbiased(slots.v)
        direction = normalize(momentum, self.b3.unbiased(slots.n) + self.eps_root, self.eps)
        step_size = self.learning_rate / (1 + self.learning_rate * slots.weight_decay)
        return step_size * add_decay(direction, slots)


@expand_options
def adan(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = Adan.b1,
    b2: ScalarOrSchedule = Adan.b2,
    b3: ScalarOrSchedule = Adan.b3,
    eps: ScalarOrSchedule = Adan.eps,
    eps_root: ScalarOrSchedule = Adan.eps_root,
    weight_decay: ScalarOrSchedule | None = 0.0,
    mask: Mask = None,
    **options: Unpack[PrecisionOptions],
) -> Transform:
    """Adan (Xie et al., 2024), as in the authors' code. With δ = g − the last g, at first 0:

        m ← β₁m + (1 − β₁)g
        v ← β₂v + (1 − β₂)δ
        n ← β₃n + (1 − β₃)(g + β₂δ)²
        θ ← (θ − η(m̂ + β₂v̂) / (√(n̂ + eps_root) + ε)) / (1 + ηλ)

    A hat is Adam's correction for the start at 0. optax weights δ and v̂ by 1 − β₂, and its
    `eps_root` is 1e-8, so its steps are not these. State: `m`, `v`, `n`, and the last g as `g`.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.adan(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.1, 0.1]
    """
    rule = Adan(learning_rate, b1, b2, b3, eps, eps_root)
    return from_rule(rule, weight_decay, mask=mask, **options)
