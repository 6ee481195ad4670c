"""Adafactor: a matrix's mean squares, kept as one number for each row and each column."""

from typing import Annotated, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.engine import (
    Decay,
    DType,
    Mask,
    NonNegative,
    Range,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    abs_sq,
    divide,
    from_rule,
    normalize,
    sqrt,
    static,
)
from jaxopt_lessons.engine.hyperparameters import NON_NEGATIVE, validate_hyperparameter
from jaxopt_lessons.engine.signatures import SharedOptions, expand_decoupled_options, merge_mask
from jaxopt_lessons.numerics.arithmetic import create_zeros_like
from jaxopt_lessons.rules.decay import add_decay
from jaxopt_lessons.rules.layerwise import LayerAxis, LayerwiseRule, parse_layer_axis

type Factors = tuple[jax.Array, jax.Array] | None


class _AdafactorSchema(StateSchema):
    def is_placeholder(self, array: jax.Array) -> bool:
        return np.shape(array) == (1,) and not np.any(array)


class Adafactor(LayerwiseRule):
    """The rule of `adafactor`."""

    state_schema = _AdafactorSchema()

    learning_rate: NonNegative = 1.0
    min_dim_size_to_factor: Annotated[int, Range(0)] = static(default=128)
    decay_rate: NonNegative = 0.8
    decay_offset: NonNegative = 0
    multiply_by_parameter_scale: bool = True
    clipping_threshold: NonNegative | None = 1.0
    momentum: Decay | None = None
    eps: NonNegative = 1e-30
    factored: bool = True
    min_parameter_scale: NonNegative = 1e-3
    decay_without_rate: bool = False

    @property
    def applies_decay(self) -> bool:  # type: ignore[override]
        return self.decay_without_rate

    def slots(self) -> dict[str, Slot]:
        def declare_factor(index: int) -> Slot:
            def initialize(param: jax.Array) -> jax.Array | None:
                axes = self.get_factored_axes(param.shape)
                return None if axes is None else create_zeros_like(param, axes[index])

            return Slot(initialize, squared=True, exact=True)

        def initialize_unfactored(param: jax.Array) -> jax.Array | None:
            return None if self.get_factored_axes(param.shape) else create_zeros_like(param)

        slots = {"v_row": declare_factor(0), "v_col": declare_factor(1)}
        slots["v"] = Slot(initialize_unfactored, squared=True)
        return slots if self.momentum is None else {**slots, "ema": Slot(momentum=True)}

    def get_factored_axes(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """The axes that `v_row` and `v_col` average over: a layer's longest and second longest."""
        axes = sorted(self.get_reduction_axes(len(shape)), key=shape.__getitem__)
        if not self.factored or len(axes) < 2 or shape[axes[-2]] < self.min_dim_size_to_factor:
            return None
        return axes[-1], axes[-2]

    def prepare(self, t: jax.Array, shared: Slots) -> tuple[jax.Array, jax.Array]:
        """1 − β, and the relative step size."""
        return jnp.maximum(t - self.decay_offset, 1) ** -self.decay_rate, self.learning_rate

    def step(self, grad: jax.Array, slots: Slots, prepared: tuple[jax.Array, ...]) -> jax.Array:
        weight, step_size = prepared

        def update_moment(old: jax.Array, square: jax.Array) -> jax.Array:
            return (1 - weight) * old + weight * (square + self.eps)

        def compute_mean_square(axis: int) -> jax.Array:
            return slots.reduce_mean_square(lambda leaf: leaf.grad, [axis]).squeeze(axis)

        factors: Factors = None
        if (axes := self.get_factored_axes(grad.shape)) is None:
            slots.v = update_moment(slots.v, abs_sq(slots.grad))
        else:
            slots.v_row = update_moment(slots.v_row, compute_mean_square(axes[0]))
            slots.v_col = update_moment(slots.v_col, compute_mean_square(axes[1]))
            row, column = map(jnp.expand_dims, (slots.v_row, slots.v_col), axes)
            row_mean = (row / row.shape[axes[1]]).sum(axes[1], keepdims=True)
            factors = self.compute_factors(row, row_mean, column)
        if (threshold := self.clipping_threshold) is not None:
            rms = self.compute_rms(slots, lambda leaf: self.compute_direction(leaf, factors))
            step_size = step_size * jnp.where(rms > threshold, divide(threshold, rms), 1)
        step = step_size * self.compute_direction(slots, factors)
        if self.multiply_by_parameter_scale:
            step = step * jnp.maximum(self.compute_parameter_scale(slots), self.min_parameter_scale)
        if self.momentum is not None:
            slots.ema = self.momentum.average(slots.ema, step)
            step = slots.ema
        return add_decay(step, slots) if self.decay_without_rate else step

    def compute_factors(self, row: jax.Array, row_mean: jax.Array, column: jax.Array) -> Factors:
        """√(mean(R) / R) and 1 / √C."""
        return normalize(sqrt(row_mean), row, 0.0), normalize(1, column, 0.0)

    def compute_direction(self, slots: Slots, factors: Factors) -> jax.Array:
        """u, from the new averages."""
        if factors is None:  # the derivative of g / √v would overflow at v = ε
            return slots.grad * normalize(1, slots.v, 0.0)
        return slots.grad * factors[0] * factors[1]


@expand_decoupled_options
def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = Adafactor.min_dim_size_to_factor,
    decay_rate: ScalarOrSchedule = Adafactor.decay_rate,
    decay_offset: ScalarOrSchedule = Adafactor.decay_offset,
    multiply_by_parameter_scale: bool = Adafactor.multiply_by_parameter_scale,
    clipping_threshold: ScalarOrSchedule | None = Adafactor.clipping_threshold,
    momentum: ScalarOrSchedule | None = Adafactor.momentum,
    dtype_momentum: DType = None,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: ScalarOrSchedule = Adafactor.eps,
    factored: bool = Adafactor.factored,
    weight_decay_mask: Mask = None,
    *,
    layer_axis: LayerAxis = None,
    **options: Unpack[SharedOptions],
) -> Transform:
    """Adafactor (Shazeer and Stern, 2018). With β = 1 − t^−decay_rate, for a matrix:

        R ← βR + (1 − β)·(mean of g² + ε in each row), and C likewise for each column
        u = g / √(RC / mean(R))
        θ ← θ − η·max(RMS(θ), 0.001)·u / max(1, RMS(u) / clipping_threshold)

    State: R is `v_row` and C is `v_col`. A leaf without two axes of `min_dim_size_to_factor`
    keeps every mean square, in `v`. With momentum, `ema` averages the steps.

    Args:
        learning_rate: η, a fraction of the weights' size, such as 0.01. None means 1, as in optax.
        decay_offset: Updates to take off t, for fine-tuning. t never falls below 1.
        dtype_momentum: The dtype of `ema` alone.
        weight_decay_rate: optax's decay, which takes λθ off at each step whatever the rate.
            `weight_decay` takes off ηλθ, as in AdamW.
        weight_decay_mask: optax's name for `mask` here.
        layer_axis: As in `lamb`. That axis is never factored.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.adafactor(0.01), jnp.full((128, 512), 3.0)
    >>> updates, state = tx.update(params, tx.init(params), params)
    >>> round(float(updates[0, 0]), 4), state.v_row.shape, state.v_col.shape, state.v
    (-0.03, (128,), (512,), None)
    """
    if weight_decay_rate is not None:
        if options["weight_decay"] is not None:
            raise TypeError("adafactor takes weight_decay or weight_decay_rate. Give only one.")
        options["weight_decay"] = validate_hyperparameter(
            "Adafactor: weight_decay_rate", weight_decay_rate, NON_NEGATIVE
        )
    rule = Adafactor(
        Adafactor.learning_rate if learning_rate is None else learning_rate,
        min_dim_size_to_factor,
        decay_rate,
        decay_offset,
        multiply_by_parameter_scale,
        clipping_threshold,
        momentum,
        eps,
        factored,
        decay_without_rate=weight_decay_rate is not None,
        layer_axis=parse_layer_axis("Adafactor", layer_axis),
    )
    dtypes = {} if momentum is None else {"ema": dtype_momentum}
    return from_rule(rule, slot_dtypes=dtypes, **merge_mask(options, weight_decay_mask))
