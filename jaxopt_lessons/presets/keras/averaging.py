"""Keras's `use_ema`: `weight_ema`, which may now and then overwrite the weights."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import Transform
from jaxopt_lessons.engine.transform import as_optax
from jaxopt_lessons.numerics.dtypes import is_trainable
from jaxopt_lessons.presets.curves import Curve
from jaxopt_lessons.pytree.dataclass import PyTree, is_none, pytree_dataclass
from jaxopt_lessons.transforms.averaging import weight_ema


def averaging(momentum: Any, overwrite_frequency: Any, steps_per_update: Any) -> Transform:
    """The last transform of a chain. Keras averages at every step, but counts in whole updates."""
    ema = weight_ema(Curve.of(_after_the_first_update, momentum, steps_per_epoch=steps_per_update))
    if overwrite_frequency is None:
        return ema
    return as_optax(_Overwriting(ema, overwrite_frequency, steps_per_update))


def _after_the_first_update(updates: jax.Array, momentum: Any) -> jax.Array:
    return jnp.where(updates == 0, 0, momentum)


@pytree_dataclass
class _Overwriting:
    ema: Transform
    frequency: Any
    steps_per_update: Any

    def init(self, params: PyTree) -> Any:
        return self.ema.init(params)

    def update(self, updates: PyTree, state: Any, params: PyTree, **extra: Any) -> Any:
        updates, new = self.ema.update(updates, state, params)
        due = (state.count // self.steps_per_update + 1) % self.frequency == 0

        def overwrite(update: Any, average: Any, param: Any) -> Any:
            if update is None or not is_trainable(average.dtype):
                return update
            return jnp.where(due, average - param, update)

        return jax.tree.map(overwrite, updates, new.ema, params, is_leaf=is_none), new
