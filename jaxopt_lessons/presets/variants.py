"""Where a framework's form of a rule differs from ours by more than a number."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_lessons.engine import (
    NonNegative,
    Rule,
    Slot,
    Slots,
    StateSchema,
    abs_sq,
    normalize,
    sqrt,
)
from jaxopt_lessons.engine.hyperparameters import Scalar
from jaxopt_lessons.rules.adafactor import Adafactor, Factors
from jaxopt_lessons.rules.decay import get_decay_factor, has_decay
from jaxopt_lessons.rules.lamb import LAMB
from jaxopt_lessons.rules.matrix.muon import Muon
from jaxopt_lessons.rules.rprop import Rprop
from jaxopt_lessons.rules.schedule_free import Scalars, ScheduleFreeAdamW


class _LastAxesAdafactor(Adafactor):
    """It always factors the last two axes."""

    def get_factored_axes(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        return (len(shape) - 1, len(shape) - 2) if len(shape) > 1 else None


class TransformersAdafactor(_LastAxesAdafactor):
    """It may choose its own rate, and decays by the scaled rate."""

    applies_decay = True

    relative_step: bool = True
    warmup_init: bool = False

    def prepare(self, t: jax.Array, shared: Slots) -> tuple[jax.Array, jax.Array]:
        weight, step_size = super().prepare(t, shared)
        if self.relative_step:
            step_size = jnp.minimum(1e-6 * t if self.warmup_init else 1e-2, t**-0.5)
        return weight, step_size

    def step(self, grad: jax.Array, slots: Slots, prepared: tuple[jax.Array, ...]) -> jax.Array:
        step, (_, step_size) = super().step(grad, slots, prepared), prepared
        if not has_decay(slots):
            return step
        if self.multiply_by_parameter_scale:
            step_size = step_size * jnp.maximum(
                self.compute_parameter_scale(slots), self.min_parameter_scale
            )
        return step + step_size * slots.weight_decay * slots.param


class _BoundedStepAdafactor(_LastAxesAdafactor):
    """Its relative step is at most 1 / √t."""

    def prepare(self, t: jax.Array, shared: Slots) -> tuple[jax.Array, jax.Array]:
        weight, step_size = super().prepare(t, shared)
        return weight, jnp.minimum(step_size, t**-0.5)


class KerasAdafactor(_BoundedStepAdafactor):
    """It measures the weights after they have decayed."""

    def compute_parameter_scale(self, slots: Slots) -> jax.Array:
        return jnp.abs(
            get_decay_factor(self.learning_rate, slots)
        ) * super().compute_parameter_scale(slots)


class TorchAdafactor(_BoundedStepAdafactor):
    """It adds no ε to the squares, but holds mean(R) and √v above `floor`.

    A `floor` of None is the spacing of the arithmetic's numbers at 1.
    """

    eps: NonNegative = 0.0
    floor: NonNegative | None = None

    def compute_factors(self, row: jax.Array, row_mean: jax.Array, column: jax.Array) -> Factors:
        return sqrt(row) / sqrt(jnp.maximum(row_mean, self._get_floor(row.dtype))), sqrt(column)

    def compute_direction(self, slots: Slots, factors: Factors) -> jax.Array:
        root = sqrt(slots.v) if factors is None else factors[0] * factors[1]
        return slots.grad / jnp.maximum(root, self._get_floor(root.dtype))

    def _get_floor(self, dtype: jnp.dtype) -> ArrayLike:
        info = jnp.finfo(dtype)
        return info.eps if self.floor is None else jnp.maximum(self.floor, info.smallest_normal)


class KerasLAMB(LAMB):
    """Its decay is apart from the trust ratio, which measures the weights after they decay."""

    applies_decay = False

    def compute_direction(self, slots: Slots) -> jax.Array:
        return normalize(self.b1.unbiased(slots.mu), self.b2.unbiased(slots.nu), self.eps)

    def compute_parameter_scale(self, slots: Slots) -> jax.Array:
        return jnp.abs(
            get_decay_factor(self.learning_rate, slots)
        ) * super().compute_parameter_scale(slots)


class KerasScheduleFree(ScheduleFreeAdamW):
    """It averages evenly. Its decay shrinks θ and not z, at the rate before the warm-up."""

    elementwise = True
    step_name = "schedule_free_adamw"

    weight_lr_power: NonNegative = 0.0

    def step(self, grad: jax.Array, slots: Slots, scalars: Scalars) -> jax.Array:
        direction = self.compute_direction(grad, slots)
        slots.z = slots.z - scalars.step_size * direction
        decay = self.learning_rate * slots.weight_decay * slots.param
        return decay + self.compute_param_step(slots.param - decay - slots.z, direction, scalars)


class TorchRprop(Rprop):
    """It reads the rate at the first update alone."""

    state_schema = StateSchema()

    def slots(self) -> dict[str, Slot]:
        return {name: slot for name, slot in super().slots().items() if not slot.shared}

    def prepare(self, t: jax.Array, shared: Slots) -> tuple[ArrayLike, jax.Array]:
        return True, jnp.where(t == 1, self.learning_rate, 1)


class TorchMuon(Muon):
    """It takes matrices only, and ε is a floor under the norm, not a term added to it."""

    spectral_unclamped: bool = False

    @property
    def _scale(self) -> Scalar:
        _, inputs, outputs = self.axes.sizes
        return (outputs / inputs) ** 0.5 if self.spectral_unclamped else super()._scale

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        mean = self.beta.average(slots.mu, grad)
        norm = sqrt(abs_sq(self.beta.average(mean, grad) if self.nesterov else mean).sum())
        floored = dataclasses.replace(self, eps=jnp.maximum(self.eps - norm, 0))
        return Muon.step(floored, grad, slots, t)

    def route(self, name: str, param: jax.ShapeDtypeStruct) -> Rule:
        if param.ndim != 2:
            raise ValueError(
                f"torch.Muon takes matrices only, but {name!r} has shape {param.shape}. Give such "
                "leaves to another optimizer with optax.partition, or use jl.muon."
            )
        return super().route(name, param)
