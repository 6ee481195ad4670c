"""LAMB: Adam's direction, with each layer's step in proportion to its weights."""

from typing import Unpack

import jax
import optax

from jaxopt_lessons.engine import (
    MEAN,
    MEAN_SQUARE,
    Decay,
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
from jaxopt_lessons.engine.signatures import PrecisionOptions, expand_options
from jaxopt_lessons.rules.decay import add_decay
from jaxopt_lessons.rules.layerwise import (
    LayerAxis,
    TrustRatioRule,
    canonicalize_trust_ratio_mask,
    parse_layer_axis,
)


class LAMB(TrustRatioRule):
    """The rule of `lamb`."""

    state_schema = StateSchema(optax.scale_by_adam)

    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-6
    eps_root: NonNegative = 0.0

    def slots(self) -> dict[str, Slot]:
        return {"mu": MEAN, "nu": MEAN_SQUARE}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        slots.mu = self.b1.average(slots.mu, grad)
        slots.nu = self.b2.average(slots.nu, abs_sq(grad))
        direction = self.compute_direction(slots)
        if self.uses_trust_ratio:
            rms = self.compute_rms(slots, self.compute_direction)
            direction = self.apply_trust_ratio(direction, rms, slots)
        return self.learning_rate * direction

    def compute_direction(self, slots: Slots) -> jax.Array:
        """u, from the new averages."""
        m_hat, v_hat = self.b1.unbiased(slots.mu), self.b2.unbiased(slots.nu)
        return add_decay(normalize(m_hat, v_hat + self.eps_root, self.eps), slots)


@expand_options
def lamb(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = LAMB.b1,
    b2: ScalarOrSchedule = LAMB.b2,
    eps: ScalarOrSchedule = LAMB.eps,
    eps_root: ScalarOrSchedule = LAMB.eps_root,
    weight_decay: ScalarOrSchedule | None = 0.0,
    mask: Mask = None,
    *,
    trust_ratio_mask: Mask = None,
    layer_axis: LayerAxis = None,
    **options: Unpack[PrecisionOptions],
) -> Transform:
    """LAMB (You et al., 2020). With m̂ and v̂ as in `adam`, and norms over each leaf:

        u = m̂ / (√(v̂ + eps_root) + ε) + λθ
        θ ← θ − ηu‖θ‖ / ‖u‖

    Where either norm is 0, the trust ratio ‖θ‖ / ‖u‖ is 1. State: m is `mu` and v is `nu`.

    Args:
        trust_ratio_mask: Which leaves get the ratio. By default they are those of `mask`, as in
            the authors' code. True gives it to all, as optax does.
        layer_axis: The axis along which a leaf stacks layers, each of which then has its own
            norms: a number, a dict such as `{"blocks.*": 0}`, or a function of name and leaf.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.lamb(0.1), jnp.array([1.0, 7.0])
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.5, 0.5]
    """
    rule = LAMB(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        layer_axis=parse_layer_axis("LAMB", layer_axis),
        trust_ratio_mask=canonicalize_trust_ratio_mask(
            mask if trust_ratio_mask is None else trust_ratio_mask
        ),
    )
    return from_rule(rule, weight_decay, mask=mask, **options)
