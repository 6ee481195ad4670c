"""`weight_ema`: an exponential moving average of the weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from jaxopt_lessons.engine.hyperparameters import (
    DECAY,
    ScalarOrSchedule,
    canonicalize_hyperparameter,
    evaluate_schedules,
)
from jaxopt_lessons.engine.state import create_upcast_copy
from jaxopt_lessons.engine.transform import (
    FusingTransform,
    Transform,
    UpdateOptions,
    UpdateResult,
    as_optax,
    drop_non_arrays,
    zero_unless,
)
from jaxopt_lessons.numerics.dtypes import is_trainable, upcast_tree
from jaxopt_lessons.pytree.checks import check_shapes, check_state_type, flatten_up_to
from jaxopt_lessons.pytree.dataclass import PyTree, is_none, pytree_dataclass


def weight_ema(decay: ScalarOrSchedule) -> Transform:
    """Keep a moving average of the new weights, and pass the updates on. Put it last in a chain.

        e ← βe + (1 − β)(θ + update)

    As in PyTorch and Keras, the first update replaces e by the new weights, so e needs no bias
    correction. Read it with `eval_params`.

    State: `count`, and e as `ema`, in float32 or wider whatever the weights' dtype.

    Args:
        decay: β, in [0, 1), or a schedule of the number of updates so far.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.chain(jl.sgd(1.0), jl.weight_ema(0.75)), jnp.array(8.0)
    >>> state = tx.init(params)
    >>> for _ in range(2):
    ...     updates, state = tx.update(jnp.array(4.0), state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> float(params), float(jl.eval_params(state, params))
    (0.0, 3.0)
    """
    return as_optax(_Averaging(canonicalize_hyperparameter("weight_ema: decay", decay, DECAY)))


class WeightEmaState(NamedTuple):
    """The state of `weight_ema`."""

    count: jax.Array  # type: ignore[assignment]
    ema: optax.Params


@pytree_dataclass
class _Averaging(FusingTransform):
    decay: PyTree
    init_needs_upcast = False

    def init(self, params: optax.Params) -> WeightEmaState:
        return WeightEmaState(jnp.zeros([], jnp.int32), create_upcast_copy(params))

    def update_with(
        self,
        options: UpdateOptions,
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        /,
        **extra: PyTree,
    ) -> UpdateResult:
        check_state_type(state, WeightEmaState, gradients)
        if params is None and jax.tree.leaves(gradients):
            raise ValueError("weight_ema needs `params`: call update(gradients, state, params).")
        updates = options.scale_gradients(gradients)
        weight = evaluate_schedules(self.decay, state.count).complement
        new_state = _update_average(state, updates, drop_non_arrays(params, updates), weight)
        return zero_unless(options.should_apply, updates), options.select(new_state, state)


@jax.jit  # one dispatch, even if the caller does not jit
@jax.numpy_dtype_promotion("standard")
def _update_average(
    state: WeightEmaState, updates: optax.Updates, params: optax.Params, weight: jax.Array
) -> WeightEmaState:
    flatten_up_to(updates, "params", params)
    flatten_up_to(updates, "state.ema", state.ema)

    def update_leaf(path: KeyPath, update: jax.Array | None, param: PyTree, old: PyTree) -> PyTree:
        if update is None or not is_trainable(old.dtype):
            return old
        check_shapes(path, {"the update": update, "the parameter": param, "state.ema": old})
        new = upcast_tree(param) + upcast_tree(update)
        # In this form, the average of a constant weight stays exact.
        average = jnp.where((state.count == 0) | (new == old), new, old + weight * (new - old))
        return average.astype(old.dtype)

    ema = jax.tree.map_with_path(update_leaf, updates, params, state.ema, is_leaf=is_none)
    return WeightEmaState(optax.safe_increment(state.count), ema)
