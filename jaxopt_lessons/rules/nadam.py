"""NAdam: Adam with Nesterov's momentum."""

from typing import Unpack

import jax
import optax

from jaxopt_lessons.engine import (
    DType,
    Mask,
    NonNegative,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    abs_sq,
    from_rule,
    normalize,
)
from jaxopt_lessons.engine.signatures import (
    DecouplingOptions,
    SharedOptions,
    expand_decoupled_options,
    expand_options,
)
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.rules.adam import WEIGHT_DECAY, Adam


class NAdam(Adam):
    """The rule of `nadam`. With a constant μ, it is `Adam` with `nesterov`."""

    elementwise = True
    state_schema = StateSchema(optax.scale_by_adam)

    nesterov: bool = True
    momentum_decay: NonNegative | None = None

    def slots(self) -> dict[str, Slot]:
        if self.momentum_decay is None:
            return super().slots()
        return {**super().slots(), "mu_product": Slot(1.0, shared=True)}

    def prepare(self, t: jax.Array, shared: Slots) -> PyTree:
        """The weights of m and g in m̂."""
        if self.momentum_decay is None:
            return t
        decay = self.momentum_decay
        mu, next_mu = (self.b1.rate * (1 - 0.96 ** (decay * k) / 2) for k in (t, t + 1))
        shared.mu_product = shared.mu_product * mu
        return next_mu / (1 - shared.mu_product * next_mu), (1 - mu) / (1 - shared.mu_product)

    def step(self, grad: jax.Array, slots: Slots, weights: PyTree) -> jax.Array:
        if self.momentum_decay is None:
            return super().step(grad, slots, weights)
        slots.mu = self.b1.average(slots.mu, grad)
        slots.nu = self.b2.average(slots.nu, abs_sq(grad))
        m_hat, v_hat = weights[0] * slots.mu + weights[1] * grad, self.b2.unbiased(slots.nu)
        return self.learning_rate * normalize(m_hat, v_hat + self.eps_root, self.epsilon)


@expand_options
def nadam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = NAdam.b1,
    b2: ScalarOrSchedule = NAdam.b2,
    eps: ScalarOrSchedule = NAdam.eps,
    eps_root: ScalarOrSchedule = NAdam.eps_root,
    mu_dtype: DType = None,
    *,
    nesterov: bool = NAdam.nesterov,
    momentum_decay: ScalarOrSchedule | None = NAdam.momentum_decay,
    **options: Unpack[SharedOptions],
) -> Transform:
    """NAdam (Dozat, 2016): `adam` with a mean that looks one step ahead.

        m̂ = μₜ₊₁m / (1 − Πₜ₊₁) + (1 − μₜ)g / (1 − Πₜ),   Πₜ = μ₁μ₂⋯μₜ

    State: as `adam`; with `momentum_decay`, Πₜ is the scalar `mu_product`.

    Args:
        momentum_decay: ψ in μₜ = β₁(1 − 0.96^(ψt) / 2). PyTorch has 0.004 and Keras 1. None
            gives μₜ = β₁, as in optax.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.nadam(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.1474, 0.1474]
    """
    if momentum_decay is not None and not nesterov:
        raise ValueError("NAdam: momentum_decay needs nesterov=True.")
    rule = NAdam(learning_rate, b1, b2, eps, eps_root, nesterov, momentum_decay=momentum_decay)
    return from_rule(rule, slot_dtypes={"mu": mu_dtype}, **options)


@expand_decoupled_options
def nadamw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = NAdam.b1,
    b2: ScalarOrSchedule = NAdam.b2,
    eps: ScalarOrSchedule = NAdam.eps,
    eps_root: ScalarOrSchedule = NAdam.eps_root,
    mu_dtype: DType = None,
    weight_decay: ScalarOrSchedule | None = WEIGHT_DECAY,
    mask: Mask = None,
    *,
    nesterov: bool = NAdam.nesterov,
    momentum_decay: ScalarOrSchedule | None = NAdam.momentum_decay,
    **options: Unpack[DecouplingOptions],
) -> Transform:
    """`nadam` with decoupled weight decay: the step gains ηλθ."""
    return nadam(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        nesterov=nesterov,
        momentum_decay=momentum_decay,
        weight_decay=weight_decay,
        mask=mask,
        **options,
    )
