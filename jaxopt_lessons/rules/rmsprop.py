"""RMSProp: steps are scaled by the recent size of the gradients."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Unpack

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.engine import (
    Decay,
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
from jaxopt_lessons.engine.signatures import (
    ScalerOptions,
    SharedOptions,
    expand_options,
)
from jaxopt_lessons.numerics.dtypes import validate_state_dtype
from jaxopt_lessons.rules.momentum import apply_momentum, update_trace


class _RMSPropSchema(StateSchema):
    def derive_slots(self, slots: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Centered state holds either `nu` or `variance`."""
        if "mu" in slots and "nu" in slots:
            return {"variance": (slots["nu"] - abs_sq(slots["mu"])).clip(0)}
        if "mu" in slots and "variance" in slots:
            return {"nu": slots["variance"] + abs_sq(slots["mu"])}
        return {}


class RMSProp(Rule):
    """The rule of `rmsprop`."""

    state_schema = _RMSPropSchema(
        optax.scale_by_stddev,
        functools.partial(optax.scale_by_stddev, bias_correction=True),
        requires_count=False,
    )
    step_name = "rmsprop"

    decay: Decay = 0.9
    eps: NonNegative = 1e-8
    initial_scale: NonNegative = 0.0
    eps_in_sqrt: bool = True
    centered: bool = False
    momentum: Fraction | None = None
    nesterov: bool = False
    bias_correction: bool = False
    lr_in_momentum: bool = True
    caution: bool = False
    keep_variance: bool = False
    skip_zero_momentum: bool = False

    @property
    def elementwise(self) -> bool:  # type: ignore[override]
        return not self.caution

    def slots(self) -> dict[str, Slot]:
        slots = {"mu": Slot(bounded=True)} if self.centered else {}
        square = Slot(self.initial_scale, squared=True, bounded=not self.keep_variance)
        slots["variance" if self.keep_variance else "nu"] = square
        return slots if self.momentum is None else {**slots, "trace": Slot(momentum=True)}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        square = self._update_moments(grad, slots)
        direction = normalize(grad, square, self.eps, eps_in_sqrt=self.eps_in_sqrt)
        if self.momentum is None:
            return self.learning_rate * direction
        # With `lr_in_momentum`, `trace` sums the negated steps, as optax's does.
        increment = -self.learning_rate * direction if self.lr_in_momentum else direction
        velocity = update_trace(slots, increment, self.momentum, self.skip_zero_momentum)
        if self.nesterov:
            velocity = apply_momentum(velocity, increment, self.momentum)
        step = -velocity if self.lr_in_momentum else self.learning_rate * velocity
        return _apply_caution(step, grad) if self.caution else step

    def _update_moments(self, grad: jax.Array, slots: Slots) -> jax.Array:
        """Update the averages, and return E, or E − m² if it is centered."""
        correct_bias = self.decay.unbiased if self.bias_correction else lambda average: average
        if self.centered:
            slots.mu = self.decay.average(slots.mu, grad)
        if self.keep_variance:
            # Writing out E − m² shows that it is itself a moving average, of (g − m)² / β.
            deviation = divide(1, self.decay.rate) * abs_sq(grad - slots.mu)
            slots.variance = self.decay.average(slots.variance, deviation)
            variance = correct_bias(slots.variance - (correct_bias(1) - 1) * abs_sq(slots.mu))
            return jnp.maximum(variance, 0)
        slots.nu = self.decay.average(slots.nu, abs_sq(grad))
        if not self.centered:
            return correct_bias(slots.nu)
        # Rounding can take the difference below 0.
        return jnp.maximum(correct_bias(slots.nu) - abs_sq(correct_bias(slots.mu)), 0)


def _apply_caution(step: jax.Array, grad: jax.Array) -> jax.Array:
    is_aligned = ((step * grad.conj()).real > 0).astype(step.real.dtype)
    return step * is_aligned / jnp.maximum(is_aligned.mean(), 1e-3)


@expand_options
def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: ScalarOrSchedule = RMSProp.decay,
    eps: ScalarOrSchedule = RMSProp.eps,
    initial_scale: ScalarOrSchedule = RMSProp.initial_scale,
    eps_in_sqrt: bool = RMSProp.eps_in_sqrt,
    centered: bool = RMSProp.centered,
    momentum: ScalarOrSchedule | None = RMSProp.momentum,
    nesterov: bool = RMSProp.nesterov,
    bias_correction: bool = RMSProp.bias_correction,
    *,
    lr_in_momentum: bool = RMSProp.lr_in_momentum,
    caution: bool = RMSProp.caution,
    **options: Unpack[SharedOptions],
) -> Transform:
    """RMSProp (Tieleman and Hinton, 2012; centered by Graves, 2013).

        E ← βE + (1 − β)g²
        θ ← θ − ηg / √(E + ε)

    State: E is `nu`, the mean m is `mu`, and the momentum is `trace`. Centered bfloat16 state
    holds E − m² itself, as `variance`, because the difference would be lost in 8 bits.

    Args:
        decay: β, in [0, 1).
        initial_scale: Where E starts.
        eps_in_sqrt: If false, divide by √E + ε, as PyTorch does.
        centered: Use E − m² in place of E, where m ← βm + (1 − β)g.
        momentum: Pass the step through momentum, as in `sgd`.
        bias_correction: Divide E and m by 1 − βᵗ.
        lr_in_momentum: If false, η multiplies the momentum's result, as in PyTorch.
        caution: As in timm, drop the momentum's entries that oppose g, and scale up the rest of
            the leaf to make up for them.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.rmsprop(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.3162, 0.3162]
    """
    rule = RMSProp(
        learning_rate,
        decay,
        eps,
        initial_scale,
        eps_in_sqrt,
        centered,
        momentum,
        nesterov,
        bias_correction,
        lr_in_momentum,
        caution,
    )
    return from_rmsprop(rule, **options)


def from_rmsprop(rule: RMSProp, **options: Unpack[SharedOptions]) -> Transform:
    """`from_rule`, with the variance as a slot if the state is too imprecise for E − m²."""
    dtype = validate_state_dtype("RMSProp: state_dtype", options["state_dtype"], allow_int8=True)
    keep_variance = dtype in ("bfloat16", "int8") and rule.centered
    return from_rule(dataclasses.replace(rule, keep_variance=keep_variance), **options)


@expand_options
def scale_by_rms(
    decay: ScalarOrSchedule = RMSProp.decay,
    eps: ScalarOrSchedule = RMSProp.eps,
    initial_scale: ScalarOrSchedule = RMSProp.initial_scale,
    eps_in_sqrt: bool = RMSProp.eps_in_sqrt,
    bias_correction: bool = RMSProp.bias_correction,
    **options: Unpack[ScalerOptions],
) -> Transform:
    """`rmsprop` without rate or sign."""
    rule = RMSProp(1.0, decay, eps, initial_scale, eps_in_sqrt, bias_correction=bias_correction)
    return from_rule(rule, descend=False, **options)
