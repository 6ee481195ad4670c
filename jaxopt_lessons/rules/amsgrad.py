"""AMSGrad: Adam whose divisor never shrinks."""

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import (
    DType,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    abs_sq,
    from_rule,
    normalize,
)
from jaxopt_lessons.engine.signatures import SharedOptions, expand_options
from jaxopt_lessons.rules.adam import Adam


class AMSGrad(Adam):
    """The rule of `amsgrad`."""

    elementwise = True
    state_schema = StateSchema()

    bias_correction_mu: bool = True
    bias_correction_nu: bool = True
    max_before_correction: bool = False

    def slots(self) -> dict[str, Slot]:
        return {**super().slots(), "nu_max": Slot(squared=True)}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        slots.mu = self.b1.average(slots.mu, grad)
        slots.nu = self.b2.average(slots.nu, abs_sq(grad))
        m_hat = self.b1.unbiased(slots.mu) if self.bias_correction_mu else slots.mu
        if self.max_before_correction:
            slots.nu_max = jnp.maximum(slots.nu_max, slots.nu)
            v_hat = self._correct_bias(slots.nu_max)
        else:
            slots.nu_max = jnp.maximum(slots.nu_max, self._correct_bias(slots.nu))
            v_hat = slots.nu_max
        eps = self.epsilon if self.bias_correction_nu else self.eps
        return self.learning_rate * normalize(m_hat, v_hat + self.eps_root, eps)

    def _correct_bias(self, v: jax.Array) -> jax.Array:
        return self.b2.unbiased(v) if self.bias_correction_nu else v


@expand_options
def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = AMSGrad.b1,
    b2: ScalarOrSchedule = AMSGrad.b2,
    eps: ScalarOrSchedule = AMSGrad.eps,
    eps_root: ScalarOrSchedule = AMSGrad.eps_root,
    mu_dtype: DType = None,
    bias_correction_mu: bool = AMSGrad.bias_correction_mu,
    bias_correction_nu: bool = AMSGrad.bias_correction_nu,
    *,
    max_before_correction: bool = AMSGrad.max_before_correction,
    eps_before_correction: bool = AMSGrad.eps_before_correction,
    **options: Unpack[SharedOptions],
) -> Transform:
    """AMSGrad (Reddi, Kale and Kumar, 2018): `adam` with the largest v̂ so far in place of v̂.

        x ← max(x, v̂)
        θ ← θ − ηm̂ / (√(x + eps_root) + ε)

    State: as `adam`, and x is `nu_max`.

    Args:
        bias_correction_mu: If false, m̂ = m.
        bias_correction_nu: If false, v̂ = v.
        max_before_correction: Keep the largest v, and correct that, as PyTorch and Keras do.
        eps_before_correction: As in `adam`.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.amsgrad(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.1, 0.1]
    """
    rule = AMSGrad(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        eps_before_correction=eps_before_correction,
        bias_correction_mu=bias_correction_mu,
        bias_correction_nu=bias_correction_nu,
        max_before_correction=max_before_correction,
    )
    return from_rule(rule, slot_dtypes={"mu": mu_dtype}, **options)
