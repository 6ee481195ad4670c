"""Weight decay for the rules that apply it themselves."""

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import Slots
from jaxopt_lessons.numerics.arithmetic import clamp


def has_decay(slots: Slots) -> bool:
    """Whether a leaf decays. One that does not has the float 0 for λ, and needs no `params`."""
    return isinstance(slots.weight_decay, jax.Array)


def add_decay(direction: jax.Array, slots: Slots) -> jax.Array:
    """direction + λθ."""
    return direction + slots.weight_decay * slots.param if has_decay(slots) else direction


def add_finite_decay(direction: jax.Array, slots: Slots) -> jax.Array:
    """`add_decay`, saturated, so that a factor of 0 cannot turn an overflow into NaN."""
    if not has_decay(slots):
        return direction
    return clamp(add_decay(direction, slots), float(jnp.finfo(direction.dtype).max))


def get_decay_factor(learning_rate: jax.Array, slots: Slots) -> jax.Array:
    """1 − ηλ. Keras multiplies a weight by this before its rule sees it."""
    return 1 - learning_rate * slots.weight_decay
