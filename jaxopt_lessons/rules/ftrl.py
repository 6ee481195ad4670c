"""Follow the regularized leader, as Keras has it. Its preset is the way to use it."""

from typing import Annotated, Any

import jax

from jaxopt_lessons.engine import NonNegative, Range, Rule, Slot, Slots, abs_sq, divide
from jaxopt_lessons.rules.decay import get_decay_factor

NON_POSITIVE = Range(high=0)


class Ftrl(Rule):
    """FTRL-Proximal (McMahan et al., 2013). With p = −power, and after θ has decayed:

        n' = n + g²
        z ← z + g + 2·shrinkage·θ − (n'ᵖ − nᵖ)θ / η
        θ ← (clip(z, ±l1) − z) / ((n'ᵖ + β) / η + 2·l2)

    θ is overwritten, not moved. State: n is `accumulator` and z is `linear`.
    """

    elementwise = True
    applies_decay = True

    power: Annotated[Any, NON_POSITIVE] = -0.5
    initial_accumulator_value: NonNegative = 0.1
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    shrinkage: NonNegative = 0.0
    beta: NonNegative = 0.0

    def slots(self) -> dict[str, Slot]:
        # z takes differences of n, which the noise of a low-precision n would exceed.
        start = self.initial_accumulator_value
        return {"accumulator": Slot(start, squared=True, exact=True), "linear": Slot()}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        eta, old_power = self.learning_rate, slots.accumulator**-self.power
        weight = get_decay_factor(eta, slots) * slots.param
        slots.accumulator = slots.accumulator + abs_sq(grad)
        new_power = slots.accumulator**-self.power
        slots.linear = (
            slots.linear + grad + (2 * self.shrinkage - divide(new_power - old_power, eta)) * weight
        )
        excess = slots.linear - slots.linear.clip(-self.l1, self.l1)
        return slots.param + divide(eta * excess, new_power + self.beta + 2 * self.l2 * eta)
