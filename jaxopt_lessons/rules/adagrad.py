"""AdaGrad: steps shrink with the sum of all squared gradients."""

from typing import Unpack

import jax

from jaxopt_lessons.engine import (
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
from jaxopt_lessons.engine.signatures import ScalerOptions, SharedOptions, expand_options


class AdaGrad(Rule):
    """The rule of `adagrad`."""

    elementwise = True
    state_schema = StateSchema(requires_count=False)

    initial_accumulator_value: NonNegative = 0.1
    eps: NonNegative = 1e-7
    eps_in_sqrt: bool = True
    lr_decay: NonNegative | None = None

    def slots(self) -> dict[str, Slot]:
        return {"sum_of_squares": Slot(self.initial_accumulator_value, squared=True)}

    def prepare(self, t: jax.Array, shared: Slots) -> jax.Array:
        if self.lr_decay is None:
            return self.learning_rate
        return self.learning_rate / (1 + (t - 1) * self.lr_decay)

    def step(self, grad: jax.Array, slots: Slots, learning_rate: jax.Array) -> jax.Array:
        slots.sum_of_squares = slots.sum_of_squares + abs_sq(grad)
        direction = normalize(grad, slots.sum_of_squares, self.eps, eps_in_sqrt=self.eps_in_sqrt)
        return learning_rate * direction


@expand_options
def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: ScalarOrSchedule = AdaGrad.initial_accumulator_value,
    eps: ScalarOrSchedule = AdaGrad.eps,
    *,
    eps_in_sqrt: bool = AdaGrad.eps_in_sqrt,
    lr_decay: ScalarOrSchedule | None = AdaGrad.lr_decay,
    **options: Unpack[SharedOptions],
) -> Transform:
    """AdaGrad (Duchi, Hazan and Singer, 2011).

        G ← G + g²
        θ ← θ − ηg / √(G + ε)

    State: G is `sum_of_squares`.

    Args:
        initial_accumulator_value: Where G starts. The paper and PyTorch start at 0.
        eps_in_sqrt: If false, divide by √G + ε, as PyTorch does.
        lr_decay: As in PyTorch, divide the step at update t by 1 + (t − 1)·lr_decay.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.adagrad(0.1, initial_accumulator_value=0), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.1, 0.1]
    """
    rule = AdaGrad(learning_rate, initial_accumulator_value, eps, eps_in_sqrt, lr_decay)
    return from_rule(rule, **options)


@expand_options
def scale_by_rss(
    initial_accumulator_value: ScalarOrSchedule = AdaGrad.initial_accumulator_value,
    eps: ScalarOrSchedule = AdaGrad.eps,
    *,
    eps_in_sqrt: bool = AdaGrad.eps_in_sqrt,
    **options: Unpack[ScalerOptions],
) -> Transform:
    """`adagrad` without rate or sign."""
    rule = AdaGrad(1.0, initial_accumulator_value, eps, eps_in_sqrt)
    return from_rule(rule, descend=False, **options)
