"""LARS: momentum, with each layer's step in proportion to its weights."""

from typing import Unpack

import jax

from jaxopt_lessons.engine import (
    Fraction,
    Mask,
    NonNegative,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    from_rule,
)
from jaxopt_lessons.engine.signatures import MaskOptions, expand_options, merge_mask
from jaxopt_lessons.rules.decay import add_decay, add_finite_decay
from jaxopt_lessons.rules.layerwise import (
    LayerAxis,
    TrustRatioRule,
    canonicalize_trust_ratio_mask,
    parse_layer_axis,
)
from jaxopt_lessons.rules.momentum import apply_momentum


class LARS(TrustRatioRule):
    """The rule of `lars`."""

    state_schema = StateSchema(requires_count=False)

    trust_coefficient: NonNegative = 0.001
    eps: NonNegative = 0.0
    momentum: Fraction = 0.9
    nesterov: bool = False

    def slots(self) -> dict[str, Slot]:
        return {"trace": Slot(momentum=True)}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        direction = add_finite_decay(grad, slots)
        if self.uses_trust_ratio:
            rms = self.compute_rms(slots, lambda leaf: add_decay(leaf.grad, leaf))
            direction = self.apply_trust_ratio(
                direction, rms, slots, self.trust_coefficient, self.eps
            )
        # `trace` sums the negated steps, as optax's does.
        increment = -self.learning_rate * direction
        slots.trace = apply_momentum(slots.trace, increment, self.momentum)
        return -(
            apply_momentum(slots.trace, increment, self.momentum) if self.nesterov else slots.trace
        )


@expand_options
def lars(
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule | None = 0.0,
    weight_decay_mask: Mask = True,
    trust_coefficient: ScalarOrSchedule = LARS.trust_coefficient,
    eps: ScalarOrSchedule = LARS.eps,
    trust_ratio_mask: Mask = True,
    momentum: ScalarOrSchedule = LARS.momentum,
    nesterov: bool = LARS.nesterov,
    *,
    layer_axis: LayerAxis = None,
    **options: Unpack[MaskOptions],
) -> Transform:
    """LARS (You et al., 2017). With norms over each leaf, and κ for `trust_coefficient`:

        u = g + λθ
        m ← μm − ηuκ‖θ‖ / (‖u‖ + ε)
        θ ← θ + m

    Where either norm is 0, the trust ratio κ‖θ‖ / (‖u‖ + ε) is 1. State: m is `trace`.

    Args:
        weight_decay_mask: optax's name for `mask` here.
        trust_ratio_mask: Which leaves get the ratio. The others take plain momentum steps.
        layer_axis: As in `lamb`.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.lars(10.0), jnp.array([6.0, 8.0])
    >>> updates, state = tx.update(jnp.array([4.0, -3.0]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.08, 0.06]
    """
    rule = LARS(
        learning_rate,
        trust_coefficient,
        eps,
        momentum,
        nesterov,
        layer_axis=parse_layer_axis("LARS", layer_axis),
        trust_ratio_mask=canonicalize_trust_ratio_mask(trust_ratio_mask),
    )
    mask = None if weight_decay_mask is True else weight_decay_mask
    return from_rule(rule, weight_decay, **merge_mask(options, mask))
