"""Schedule-free learning: an average of the iterates takes the place of a decaying rate."""

from collections.abc import Collection
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.engine import (
    MEAN_SQUARE,
    Decay,
    DType,
    Fraction,
    NonNegative,
    Rule,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    abs_sq,
    divide,
    from_rule,
    normalize,
)
from jaxopt_lessons.engine.signatures import ScheduleFreeOptions, expand_options
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.rules.decay import add_finite_decay


class Scalars(NamedTuple):
    """What all leaves share in one update."""

    step_size: jax.Array  # γ
    average_weight: jax.Array  # c
    b1_ratio: jax.Array  # β over the β of the last update


class _ScheduleFreeSchema(StateSchema):
    def import_fields(self, fields: dict[str, PyTree], location: str) -> dict[str, PyTree]:
        if "step_count" not in fields:
            return fields
        others = {name: x for name, x in fields.items() if name != "step_count"}
        return others | {"count": fields["step_count"] - 1}  # optax counts from 1

    def get_average_slot(self, fields: Collection[str]) -> str | None:
        return next((name for name in ("x", "z") if name in fields), None)

    def compute_average(self, state: PyTree, slot: jax.Array, param: jax.Array) -> jax.Array:
        """x, if need be from θ = βx + (1 − β)z. Where θ is z, it is exactly θ."""
        if "x" in state._fields:
            return slot
        if not isinstance(state.b1, jax.core.Tracer) and np.any(state.b1 == 0):
            raise ValueError(
                "At b1 = 0 the weights do not determine their average. Train with "
                "keep_average=True."
            )
        return param + (1 - state.b1) / state.b1 * (param - slot)


class ScheduleFreeSGD(Rule):
    """The rule of `schedule_free_sgd`."""

    elementwise = True
    applies_decay = True
    state_schema = _ScheduleFreeSchema()

    learning_rate: NonNegative = 1.0
    warmup_steps: NonNegative | None = None
    b1: Fraction = 0.9
    weight_lr_power: NonNegative = 2.0
    keep_average: bool = False

    def slots(self) -> dict[str, Slot]:
        weights, total = Slot(jnp.asarray, exact=True), Slot(shared=True)
        slots = {"b1": Slot(1.0, shared=True), "weight_sum": total, "max_lr": total, "z": weights}
        return {**slots, "x": weights} if self.keep_average else slots

    def prepare(self, t: jax.Array, shared: Slots) -> Scalars:
        gamma = self.learning_rate
        if self.warmup_steps is not None:
            gamma = gamma * t / jnp.maximum(t, self.warmup_steps)
        shared.max_lr = jnp.maximum(shared.max_lr, gamma)
        weight = shared.max_lr**self.weight_lr_power
        shared.weight_sum = shared.weight_sum + weight
        b1_ratio = 1 + divide(self.b1 - shared.b1, shared.b1)
        shared.b1 = self.b1
        # Before the first update θ is z, so the last β makes no difference.
        return Scalars(gamma, divide(weight, shared.weight_sum), jnp.where(t == 1, 1, b1_ratio))

    def step(self, grad: jax.Array, slots: Slots, scalars: Scalars) -> jax.Array:
        direction = add_finite_decay(self.compute_direction(grad, slots), slots)
        slots.z = slots.z - scalars.step_size * direction
        if not self.keep_average:
            return self.compute_param_step(slots.param - slots.z, direction, scalars)
        slots.x = slots.x + scalars.average_weight * (slots.z - slots.x)
        return slots.param - slots.x - (1 - self.b1) * (slots.z - slots.x)

    def compute_param_step(
        self, offset: jax.Array, direction: jax.Array, scalars: Scalars
    ) -> jax.Array:
        """The step of θ, from its `offset` to the new z. Recovering x would cancel digits."""
        gamma, c, ratio = scalars
        return (1 - ratio + c * ratio) * offset + (1 - c) * (ratio - self.b1) * gamma * direction

    def compute_direction(self, grad: jax.Array, slots: Slots) -> jax.Array:
        """The direction of the step of z."""
        return grad


class ScheduleFreeAdamW(ScheduleFreeSGD):
    """The rule of `schedule_free_adamw`."""

    elementwise = True
    step_name = "schedule_free_adamw"

    learning_rate: NonNegative = 0.0025
    b2: Decay = 0.999
    eps: NonNegative = 1e-8

    def slots(self) -> dict[str, Slot]:
        return {**super().slots(), "nu": MEAN_SQUARE}

    def compute_direction(self, grad: jax.Array, slots: Slots) -> jax.Array:
        slots.nu = self.b2.average(slots.nu, abs_sq(grad))
        return normalize(grad, self.b2.unbiased(slots.nu), self.eps)


def _needs_average(b1: ScalarOrSchedule) -> bool:
    """At β = 0 the weights are z, and say nothing of x."""
    return isinstance(b1, int | float) and b1 == 0


@expand_options
def schedule_free_sgd(
    learning_rate: ScalarOrSchedule = ScheduleFreeSGD.learning_rate,
    warmup_steps: ScalarOrSchedule | None = ScheduleFreeSGD.warmup_steps,
    b1: ScalarOrSchedule = ScheduleFreeSGD.b1,
    weight_decay: ScalarOrSchedule | None = None,
    weight_lr_power: ScalarOrSchedule = ScheduleFreeSGD.weight_lr_power,
    state_dtype: DType = None,
    *,
    keep_average: bool = ScheduleFreeSGD.keep_average,
    **options: Unpack[ScheduleFreeOptions],
) -> Transform:
    """Schedule-free SGD (Defazio et al., 2024). With γ = η·min(1, t / warmup_steps):

        z ← z − γ(g + λθ)
        x ← (1 − c)x + cz        c = w / (the sum of all w so far), w = max(γ)^weight_lr_power
        θ ← βx + (1 − β)z

    Gradients are taken at θ, but the weights to evaluate are x: call `eval_params`.

    State: `z`, which is float32 or wider whatever `state_dtype` says, and the scalars `b1`,
    `weight_sum` and `max_lr`.

    Args:
        keep_average: Store x, as `x`, where it would be recovered from θ and z. It then holds none
            of the noise of rounding half-precision weights. `b1=0` turns this on.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.schedule_free_sgd(1.0), jnp.array(8.0)
    >>> state = tx.init(params)
    >>> for _ in range(3):  # z is 6, 4, then 2
    ...     updates, state = tx.update(jnp.array(2.0), state, params)
    ...     params = params + updates
    >>> round(float(params), 4), round(float(jl.eval_params(state, params)), 4)
    (3.8, 4.0)
    """
    keep_average = keep_average or _needs_average(b1)
    rule = ScheduleFreeSGD(learning_rate, warmup_steps, b1, weight_lr_power, keep_average)
    return from_rule(rule, weight_decay, state_dtype=state_dtype, **options)


@expand_options
def schedule_free_adamw(
    learning_rate: ScalarOrSchedule = ScheduleFreeAdamW.learning_rate,
    warmup_steps: ScalarOrSchedule | None = ScheduleFreeAdamW.warmup_steps,
    b1: ScalarOrSchedule = ScheduleFreeAdamW.b1,
    b2: ScalarOrSchedule = ScheduleFreeAdamW.b2,
    eps: ScalarOrSchedule = ScheduleFreeAdamW.eps,
    weight_decay: ScalarOrSchedule | None = 0.0,
    weight_lr_power: ScalarOrSchedule = ScheduleFreeAdamW.weight_lr_power,
    state_dtype: DType = None,
    *,
    keep_average: bool = ScheduleFreeAdamW.keep_average,
    **options: Unpack[ScheduleFreeOptions],
) -> Transform:
    """Schedule-free AdamW (Defazio et al., 2024): `schedule_free_sgd`, with v̂ as in `adam` and

        z ← z − γ(g / (√v̂ + ε) + λθ)

    Evaluate the weights that `eval_params` returns. State: that of `schedule_free_sgd`, and v as
    `nu`.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.schedule_free_adamw(0.1, warmup_steps=4), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.025, 0.025]
    """
    keep_average = keep_average or _needs_average(b1)
    rule = ScheduleFreeAdamW(
        learning_rate, warmup_steps, b1, weight_lr_power, keep_average, b2, eps
    )
    return from_rule(rule, weight_decay, state_dtype=state_dtype, **options)
