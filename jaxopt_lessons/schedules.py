"""Schedules that optax lacks. Any of `optax.schedules` works with every optimizer too."""

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine.hyperparameters import NON_NEGATIVE, Scalar, Schedule, validate_scalar
from jaxopt_lessons.pytree.dataclass import pytree_dataclass


@pytree_dataclass
class _InverseTimeDecay:
    init_value: Scalar
    decay_rate: Scalar

    def __call__(self, count: jax.typing.ArrayLike) -> jax.Array:
        return self.init_value / (1 + self.decay_rate * jnp.asarray(count, dtype=float))


def inverse_time_decay(
    init_value: jax.typing.ArrayLike, decay_rate: jax.typing.ArrayLike
) -> Schedule:
    """init_value / (1 + decay_rate·k), where k counts the updates already made.

    Like an optimizer, it is a value: other numbers in it do not recompile a jitted step.

    >>> schedule = inverse_time_decay(1.0, decay_rate=0.5)
    >>> [float(schedule(k)) for k in (0, 2, 6)]
    [1.0, 0.5, 0.25]
    """
    return _InverseTimeDecay(
        validate_scalar("inverse_time_decay: init_value", init_value, NON_NEGATIVE),
        validate_scalar("inverse_time_decay: decay_rate", decay_rate, NON_NEGATIVE),
    )
