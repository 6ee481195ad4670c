"""Averaged SGD, as PyTorch has it. Its preset is the way to use it."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import NonNegative, Rule, Slot, Slots, StateSchema


class _ASGDSchema(StateSchema):
    def get_average_slot(self, fields: Collection[str]) -> str | None:
        return "ax" if "ax" in fields else None


class ASGD(Rule):
    """Averaged SGD (Polyak and Juditsky, 1992). γ starts at η, and μ at 1:

        θ ← θ − γ(g + lambd·θ)       γ ← η / (1 + lambd·ηt)^α
        a ← a + μ(θ − a)             μ ← 1 / max(1, t − t₀)

    State: a is `ax`, which `eval_params` returns, γ is `eta` and μ is `share`.
    """

    elementwise = True
    state_schema = _ASGDSchema()

    lambd: NonNegative = 1e-4
    alpha: NonNegative = 0.75
    t0: NonNegative = 1e6

    def slots(self) -> dict[str, Slot]:
        scalars = {"eta": Slot(shared=True), "share": Slot(1.0, shared=True)}
        return {**scalars, "ax": Slot(jnp.asarray, exact=True)}

    def prepare(self, t: jax.Array, shared: Slots) -> tuple[jax.Array, jax.Array]:
        """γ and μ, as the previous update computed them."""
        previous = jnp.where(t == 1, self.learning_rate, shared.eta), shared.share
        shared.eta = self.learning_rate / (1 + self.lambd * self.learning_rate * t) ** self.alpha
        shared.share = 1 / jnp.maximum(1, t - self.t0)
        return previous

    def step(self, grad: jax.Array, slots: Slots, prepared: tuple[jax.Array, ...]) -> jax.Array:
        eta, mu = prepared
        step = eta * (grad + self.lambd * slots.param)
        new = slots.param - step
        slots.ax = jnp.where(mu == 1, new, slots.ax + mu * (new - slots.ax))
        return step
