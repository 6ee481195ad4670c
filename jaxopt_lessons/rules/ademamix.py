"""AdEMAMix: Adam, with a second, much slower average of the gradients."""

from typing import Unpack

import jax

from jaxopt_lessons.engine import (
    MEAN,
    MEAN_SQUARE,
    Decay,
    DType,
    Mask,
    NonNegative,
    Rule,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    abs_sq,
    from_rule,
    normalize,
)
from jaxopt_lessons.engine.signatures import DecouplingOptions, expand_decoupled_options
from jaxopt_lessons.pytree.dataclass import PyTree


class _AdEMAMixSchema(StateSchema):
    def import_fields(self, fields: dict[str, PyTree], location: str) -> dict[str, PyTree]:
        return {name: x for name, x in fields.items() if name != "count_m2"}  # it equals `count`


class AdEMAMix(Rule):
    """The rule of `ademamix`."""

    elementwise = True
    state_schema = _AdEMAMixSchema()

    b1: Decay = 0.9
    b2: Decay = 0.999
    b3: Decay = 0.9999
    alpha: NonNegative = 5.0
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0

    def slots(self) -> dict[str, Slot]:
        return {"m1": MEAN, "m2": Slot(bounded=True), "nu": MEAN_SQUARE}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        slots.m1 = self.b1.average(slots.m1, grad)
        slots.m2 = self.b3.average(slots.m2, grad)
        slots.nu = self.b2.average(slots.nu, abs_sq(grad))
        mix = self.b1.unbiased(slots.m1) + self.alpha * slots.m2
        v_hat = self.b2.unbiased(slots.nu)
        return self.learning_rate * normalize(mix, v_hat + self.eps_root, self.eps)


@expand_decoupled_options
def ademamix(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = AdEMAMix.b1,
    b2: ScalarOrSchedule = AdEMAMix.b2,
    b3: ScalarOrSchedule = AdEMAMix.b3,
    alpha: ScalarOrSchedule = AdEMAMix.alpha,
    eps: ScalarOrSchedule = AdEMAMix.eps,
    eps_root: ScalarOrSchedule = AdEMAMix.eps_root,
    mu_dtype: DType = None,
    weight_decay: ScalarOrSchedule | None = 0.0,
    mask: Mask = None,
    **options: Unpack[DecouplingOptions],
) -> Transform:
    """AdEMAMix (Pagliardini et al., 2025). With m̂₁ and v̂ as m̂ and v̂ in `adam`:

        m₂ ← β₃m₂ + (1 − β₃)g
        θ ← θ − η((m̂₁ + αm₂) / (√(v̂ + eps_root) + ε) + λθ)

    m₂ is not corrected for its start at 0. The authors warm α and β₃ up, so give them schedules
    for a long run. State: `m1`, `m2`, and v as `nu`.

    Args:
        mu_dtype: The dtype of `m1` and `m2`. `state_dtype` sets that of all the state.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.ademamix(0.1, b3=0.99), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.105, 0.105]
    """
    rule = AdEMAMix(learning_rate, b1, b2, b3, alpha, eps, eps_root)
    dtypes = {"m1": mu_dtype, "m2": mu_dtype}
    return from_rule(rule, weight_decay, mask=mask, slot_dtypes=dtypes, **options)
