"""Prodigy: Adam, with a learning rate that it finds by estimating the distance to the solution."""

from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import (
    Decay,
    Fraction,
    Mask,
    NonNegative,
    Rule,
    ScalarOrSchedule,
    Slot,
    Slots,
    Transform,
    abs_sq,
    divide,
    from_rule,
    normalize,
    sqrt,
)
from jaxopt_lessons.engine.hyperparameters import Scalar
from jaxopt_lessons.engine.signatures import MaskOptions, expand_options, merge_mask
from jaxopt_lessons.rules.decay import add_decay


class _Scalars(NamedTuple):
    d: jax.Array  # before this update
    step_size: jax.Array  # dγ
    b3: jax.Array
    weight: jax.Array  # of the gradient in s


class Prodigy(Rule):
    """The rule of `prodigy`."""

    applies_decay = True

    learning_rate: NonNegative = 1.0
    b1: Decay = 0.9
    b2: Decay = 0.999
    beta3: Fraction | None = None
    eps: NonNegative = 1e-8
    estim_lr0: NonNegative = 1e-6
    estim_lr_coef: NonNegative = 1.0
    safeguard_warmup: bool = False
    bias_correction: bool = True

    def slots(self) -> dict[str, Slot]:
        return {
            "exp_avg": Slot(momentum=True),
            "exp_avg_sq": Slot(squared=True),
            "grad_sum": Slot(),
            "params0": Slot(jnp.asarray, exact=True),
            "estim_lr": Slot(self.estim_lr0, shared=True),
            "numerator_weighted": Slot(shared=True),
        }

    def summands(self, grad: jax.Array, slots: Slots, t: jax.Array) -> dict[str, jax.Array]:
        _, _, b3, weight = self._compute_scalars(slots.estim_lr)
        inner_product = slots.reduce_sum(lambda x: (x.grad.conj() * (x.params0 - x.param)).real)
        l1_norm = slots.reduce_sum(lambda x: jnp.abs(b3 * x.grad_sum + weight * x.grad))
        return {"inner_product": inner_product.sum(), "l1_norm": l1_norm.sum()}

    def prepare(self, t: jax.Array, shared: Slots) -> _Scalars:
        d, step_size, b3, _ = scalars = self._compute_scalars(shared.estim_lr)
        r = (
            b3 * shared.numerator_weighted
            + divide(d, self.estim_lr0) * step_size * shared.inner_product
        )
        estimate = self.estim_lr_coef * divide(r, shared.l1_norm)
        # A sum that overflowed says nothing of the distance.
        shared.numerator_weighted = jnp.where(jnp.isfinite(r), r, shared.numerator_weighted)
        shared.estim_lr = jnp.where(jnp.isfinite(estimate) & (estimate > d), estimate, d)
        return scalars

    def step(self, grad: jax.Array, slots: Slots, scalars: _Scalars) -> jax.Array:
        d, step_size, b3, weight = scalars
        slots.exp_avg = self.b1.average(slots.exp_avg, d * grad)
        slots.exp_avg_sq = self.b2.average(slots.exp_avg_sq, abs_sq(d * grad))
        slots.grad_sum = b3 * slots.grad_sum + weight * grad
        direction = normalize(slots.exp_avg, slots.exp_avg_sq, slots.estim_lr * self.eps)
        return step_size * add_decay(direction, slots)

    def _compute_scalars(self, d: jax.Array) -> _Scalars:
        step_size = d * self.learning_rate
        if self.bias_correction:
            step_size = step_size * self.b1.unbiased(1) / sqrt(self.b2.unbiased(1))
        b3 = sqrt(self.b2.rate) if self.beta3 is None else self.beta3
        weight = divide(d, self.estim_lr0) * (d if self.safeguard_warmup else step_size)
        return _Scalars(d, step_size, b3, jnp.minimum(weight, jnp.finfo(weight.dtype).max))


@expand_options
def prodigy(
    learning_rate: ScalarOrSchedule = Prodigy.learning_rate,
    betas: tuple[Scalar, Scalar] = (Prodigy.b1, Prodigy.b2),
    beta3: ScalarOrSchedule | None = Prodigy.beta3,
    eps: ScalarOrSchedule = Prodigy.eps,
    estim_lr0: ScalarOrSchedule = Prodigy.estim_lr0,
    estim_lr_coef: ScalarOrSchedule = Prodigy.estim_lr_coef,
    weight_decay: ScalarOrSchedule | None = 0.0,
    safeguard_warmup: bool = Prodigy.safeguard_warmup,
    weight_decay_mask: Mask = None,
    *,
    bias_correction: bool = Prodigy.bias_correction,
    **options: Unpack[MaskOptions],
) -> Transform:
    """Prodigy (Mishchenko and Defazio, 2024). With γ = η√(1 − β₂ᵗ) / (1 − β₁ᵗ):

        m ← β₁m + (1 − β₁)dg       v ← β₂v + (1 − β₂)d²g²
        s ← β₃s + γ(d²/d₀)g        r ← β₃r + γ(d²/d₀)⟨g, θ₀ − θ⟩
        d' = max(d, estim_lr_coef·r / ‖s‖₁)
        θ ← θ − γd(m / (√v + d'ε) + λθ)

    The sums run over the whole tree. While s is 0, d stays as it is.

    State: m is `exp_avg`, v `exp_avg_sq`, s `grad_sum`, θ₀ `params0`, d `estim_lr` and r
    `numerator_weighted`. θ₀ is float32 or wider whatever `state_dtype` says.

    Args:
        learning_rate: η. Leave it at 1, or give a schedule whose peak is 1.
        beta3: None means √β₂.
        estim_lr0: d₀, the first d.
        safeguard_warmup: Leave γ out of s, so that a warm-up does not inflate d.
        weight_decay_mask: optax's name for `mask` here.
        bias_correction: If false γ = η, which is the default in the authors' code.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.prodigy(), jnp.array([3.0, -4.0])
    >>> state = tx.init(params)
    >>> for _ in range(300):
    ...     updates, state = tx.update(2 * params, state, params)
    ...     params = params + updates
    >>> bool(jnp.abs(params).max() < 0.001)
    True
    """
    if not (isinstance(betas, tuple | list) and len(betas) == 2):
        raise TypeError(f"Prodigy: betas must be a pair such as (0.9, 0.999), got {betas!r}.")
    if isinstance(estim_lr0, int | float) and estim_lr0 == 0:
        raise ValueError("Prodigy: estim_lr0 must be above 0, or no step is ever taken.")
    b1, b2 = betas
    rule = Prodigy(
        learning_rate,
        b1,
        b2,
        beta3,
        eps,
        estim_lr0,
        estim_lr_coef,
        safeguard_warmup,
        bias_correction,
    )
    return from_rule(rule, weight_decay, **merge_mask(options, weight_decay_mask))
