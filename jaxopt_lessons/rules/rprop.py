"""Rprop: each weight's step grows while its gradient keeps its sign, and shrinks when it flips."""

import math
from typing import Annotated, Any, ClassVar, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_lessons.engine import (
    Fraction,
    NonNegative,
    Range,
    Rule,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    divide,
    from_rule,
)
from jaxopt_lessons.engine.signatures import SharedOptions, expand_options
from jaxopt_lessons.pytree.dataclass import PyTree


class _RpropSchema(StateSchema):
    def import_fields(self, fields: dict[str, PyTree], location: str) -> dict[str, PyTree]:
        return {"rate": np.float32(0)} | fields  # optax does not store the learning rate


class Rprop(Rule):
    """The rule of `rprop`."""

    state_schema: ClassVar[StateSchema] = _RpropSchema(requires_count=False)

    eta_minus: Fraction = 0.5
    eta_plus: Annotated[Any, Range(1)] = 1.2
    min_step_size: NonNegative = 1e-6
    max_step_size: NonNegative = 50.0

    def slots(self) -> dict[str, Slot]:
        return {
            "step_sizes": Slot(1.0, exact=True),
            "prev_updates": Slot(momentum=True),
            "rate": Slot(1.0, shared=True),
        }

    def route(self, name: str, param: jax.ShapeDtypeStruct) -> Rule:
        if jnp.issubdtype(param.dtype, jnp.complexfloating):
            raise TypeError(
                f"Rprop compares signs, but {name!r} is {param.dtype}. Keep its real and imaginary "
                "parts as real leaves."
            )
        return self

    def prepare(self, t: jax.Array, shared: Slots) -> tuple[ArrayLike, jax.Array]:
        """Whether η is above 0, and its ratio to the previous η, which is unknown if 0."""
        last, is_active = shared.rate, self.learning_rate > 0
        shared.rate = jnp.where(is_active, self.learning_rate, last)
        return is_active, jnp.where(is_active & (last > 0), divide(self.learning_rate, last), 1)

    def step(self, grad: jax.Array, slots: Slots, prepared: tuple[jax.Array, ...]) -> jax.Array:
        is_active, rate_ratio = prepared
        sign = jnp.where(is_active, jnp.sign(grad), 0)
        agreement = sign * slots.prev_updates
        growth = jnp.where(
            agreement > 0, self.eta_plus, jnp.where(agreement < 0, self.eta_minus, 1)
        )
        sizes = (slots.step_sizes * rate_ratio * growth).clip(
            self.min_step_size, self.max_step_size
        )
        slots.step_sizes = jnp.where(is_active, sizes, slots.step_sizes)
        slots.prev_updates = jnp.where(agreement < 0, 0, sign * slots.step_sizes)
        return slots.prev_updates


@expand_options
def rprop(
    learning_rate: ScalarOrSchedule,
    eta_minus: ScalarOrSchedule = Rprop.eta_minus,
    eta_plus: ScalarOrSchedule = Rprop.eta_plus,
    min_step_size: ScalarOrSchedule = Rprop.min_step_size,
    max_step_size: ScalarOrSchedule = Rprop.max_step_size,
    **options: Unpack[SharedOptions],
) -> Transform:
    """Rprop (Riedmiller and Braun, 1993), in the form iRprop⁻ that PyTorch has. For full batches.

        s ← η₊s if g has the sign of the last step Δ, and η₋s if it has the other, within bounds
        Δ ← 0 if it has the other, and else s·sign(g)
        θ ← θ − Δ

    optax takes each step one update late. State: s is `step_sizes`, which is float32 or wider
    whatever `state_dtype` says, Δ is `prev_updates`, and `rate` is the last rate above 0.

    Args:
        learning_rate: The first s. When a schedule changes it, every s changes in proportion.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.rprop(0.1), jnp.ones(2)
    >>> _, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> updates, state = tx.update(jnp.array([9.0, 0.5]), state, params)
    >>> [round(size, 4) for size in state.step_sizes.tolist()]
    [0.12, 0.05]
    """
    bounds: tuple[PyTree, PyTree] = min_step_size, max_step_size
    if all(isinstance(x, int | float) for x in bounds) and 0 <= bounds[1] < bounds[0] < math.inf:
        raise ValueError(f"Rprop: min_step_size is above max_step_size: {bounds}.")
    return from_rule(Rprop(learning_rate, eta_minus, eta_plus, *bounds), **options)
