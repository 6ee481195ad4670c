"""Steps in a form that never reads the old value of a slot after the new one is assigned.

Such a step can overwrite its slots in separate passes over memory without a copy. It equals the
`step` of its rule algebraically. A rule selects its form by its `step_name` attribute.
"""

from collections.abc import Callable, Mapping
from typing import Protocol, Self

import jax
import jax.numpy as jnp

from jaxopt_lessons.numerics.arithmetic import abs_sq, divide, normalize, sqrt
from jaxopt_lessons.pytree.dataclass import PyTree


class SlotView(Protocol):
    """The engine's `Slots`, as a backend uses it."""

    has_rounding: bool
    rounding_error: Mapping[str, float]

    def __getattr__(self, name: str) -> jax.Array: ...

    def __setattr__(self, name: str, value: jax.Array) -> None: ...

    def freeze(self) -> Self: ...


class StepRule(Protocol):
    """The engine's `Rule`, as a backend uses it. Its other attributes are its fields."""

    @property
    def step_name(self) -> str | None: ...

    def step(self, grad: jax.Array, slots: PyTree, prepared: PyTree, /) -> jax.Array: ...

    def step_in_place(self, grad: jax.Array, slots: PyTree, prepared: PyTree, /) -> jax.Array: ...


type Step = Callable[[PyTree, jax.Array, SlotView, PyTree], jax.Array]


def step_in_place(rule: StepRule, grad: jax.Array, slots: SlotView, prepared: PyTree) -> jax.Array:
    """Run the in-place form of a rule: the one in this module, or else the rule's own."""
    if rule.step_name in _STEPS:
        return _STEPS[rule.step_name](rule, grad, slots, prepared)
    return rule.step_in_place(grad, slots, prepared)


def _step_adadelta(rule: PyTree, grad: jax.Array, slots: SlotView, t: jax.Array) -> jax.Array:
    """Compute Δ from the new D', and not from the old D.

    Substituting Δ² = g²(D + ε) / (E + ε) into D' = ρD + (1 − ρ)Δ², and solving, gives
    (D + ε) / (E + ε) = (D' + ρε) / (ρE + (1 − ρ)g² + ρε).
    """
    rho, eps, square = rule.rho, rule.eps, abs_sq(grad)
    slots.e_g = rho.average(slots.e_g, square)
    slots.e_x = rho.average(slots.e_x, divide(square, slots.e_g + eps) * (slots.e_x + eps))
    normalized = normalize(grad, rho.average(slots.e_g, square), rho.rate * eps, eps_in_sqrt=True)
    return rule.learning_rate * normalized * sqrt(slots.e_x + rho.rate * eps)


def _step_lion(rule: PyTree, grad: jax.Array, slots: SlotView, t: jax.Array) -> jax.Array:
    """Compute the sign from the new m', and not from the old m.

    β₁m' + (β₂ − β₁)g is β₂ times the interpolation β₁m + (1 − β₁)g, so it has the same sign. If β₂
    is below β₁ it may be 0, and the old m is used.
    """
    b1, b2 = rule.b1, rule.b2.rate
    interpolation = b1 * slots.mu + (1 - b1) * grad
    mu = rule.b2.average(slots.mu, grad)
    if error := slots.rounding_error["mu"]:
        # Where rounding m' could flip the sign, move m' by more than the rounding error.
        margin = 1.25 * error * jnp.abs(mu)
        may_flip = jnp.abs(b2 * interpolation) < b1 * margin
        mu = mu + jnp.where(may_flip, jnp.sign(interpolation) * margin, 0)
    slots.mu = mu
    scaled_interpolation = b1 * slots.mu + (b2 - b1) * grad
    return rule.learning_rate * jnp.sign(jnp.where(b1 < b2, scaled_interpolation, interpolation))


def _step_adan(rule: PyTree, grad: jax.Array, slots: SlotView, t: jax.Array) -> jax.Array:
    """Make the new g depend on v and n, so that the old g is overwritten after they read it."""
    rule.update_moments(grad, slots, t)
    slots.g = grad + jax.lax.stop_gradient(0 * slots.v + 0 * slots.n)
    return rule.compute_step(slots)


_STEPS: dict[str | None, Step] = {
    "adan": _step_adan,
    "adadelta": _step_adadelta,
    "lion": _step_lion,
}
