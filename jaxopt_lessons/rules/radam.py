"""RAdam: Adam that adapts only once the variance of its step size is tractable."""

from typing import Annotated, Any, Unpack

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.engine import (
    DecayRate,
    Range,
    ScalarOrSchedule,
    Slots,
    StateSchema,
    Transform,
    abs_sq,
    from_rule,
    normalize,
    sqrt,
)
from jaxopt_lessons.engine.signatures import SharedOptions, expand_options
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.rules.adam import Adam


class RAdam(Adam):
    """The rule of `radam`."""

    elementwise = True
    state_schema = StateSchema(optax.scale_by_adam)

    threshold: Annotated[Any, Range(4)] = 5.0

    def prepare(self, t: jax.Array, shared: Slots) -> tuple[jax.Array, jax.Array]:
        """Whether the variance is tractable yet, and the rectifier r."""
        limit = 2 / self.b2.complement - 1
        length = _compute_sma_length(self.b2, t, limit)
        is_tractable = length >= self.threshold
        # Until then r is not used, and must only keep the derivative finite.
        length, limit = (jnp.where(is_tractable, rho, 5) for rho in (length, limit))
        return is_tractable, sqrt(
            (length - 4) / (limit - 4) * (length - 2) / (limit - 2) * limit / length
        )

    def step(self, grad: jax.Array, slots: Slots, prepared: PyTree) -> jax.Array:
        is_tractable, r = prepared
        slots.mu = self.b1.average(slots.mu, grad)
        slots.nu = self.b2.average(slots.nu, abs_sq(grad))
        m_hat = self.b1.look_ahead(slots.mu, grad) if self.nesterov else self.b1.unbiased(slots.mu)
        v_hat = self.b2.unbiased(slots.nu)
        scale = jnp.where(is_tractable, normalize(r, v_hat + self.eps_root, self.epsilon), 1)
        return self.learning_rate * scale * m_hat


def _compute_sma_length(b2: DecayRate, t: jax.Array, limit: jax.Array) -> jax.Array:
    """ρₜ. For small t, the paper's two terms nearly cancel, so a series replaces them."""

    def evaluate_series(x: jax.Array) -> jax.Array:  # 2 / (eˣ − 1) − 2 / x + 1
        return x * (1 / 6 - x**2 * (1 / 360 - x**2 * (1 / 15120 - x**2 / 604800)))

    is_early = b2.correction(t) < 0.3
    decay = -jnp.log1p(-jnp.where(is_early, b2.complement, 0))
    closed_form = limit - 2 * t * b2.rate**t / b2.correction(t)
    return jnp.where(
        is_early, t + evaluate_series(decay) - t * evaluate_series(t * decay), closed_form
    )


@expand_options
def radam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = RAdam.b1,
    b2: ScalarOrSchedule = RAdam.b2,
    eps: ScalarOrSchedule = RAdam.eps,
    eps_root: ScalarOrSchedule = RAdam.eps_root,
    threshold: ScalarOrSchedule = RAdam.threshold,
    *,
    nesterov: bool = RAdam.nesterov,
    eps_before_correction: bool = RAdam.eps_before_correction,
    **options: Unpack[SharedOptions],
) -> Transform:
    """Rectified Adam (Liu et al., 2020), with the moments and state of `adam`.

        ρ∞ = 2 / (1 − β₂) − 1     ρₜ = ρ∞ − 2tβ₂ᵗ / (1 − β₂ᵗ)
        r = √[(ρₜ − 4)(ρₜ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρₜ)]
        θ ← θ − ηrm̂ / (√(v̂ + eps_root) + ε)   if ρₜ ≥ threshold, else θ − ηm̂

    Args:
        eps_before_correction: As in `adam`. PyTorch's RAdam does this.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.radam(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.2, 0.05]
    """
    rule = RAdam(learning_rate, b1, b2, eps, eps_root, nesterov, eps_before_correction, threshold)
    return from_rule(rule, **options)
