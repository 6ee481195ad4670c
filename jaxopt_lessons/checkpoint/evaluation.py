"""`eval_params`: the averaged weights that an optimizer state holds."""

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from jaxopt_lessons.checkpoint.arrays import ArraysByPath, flatten_by_path, read_field
from jaxopt_lessons.engine.schema import StateSchema
from jaxopt_lessons.engine.state import RuleState, get_schema
from jaxopt_lessons.numerics.dtypes import is_trainable, upcast_tree
from jaxopt_lessons.pytree.checks import check_shapes
from jaxopt_lessons.pytree.dataclass import PyTree, get_fields
from jaxopt_lessons.pytree.paths import format_names, get_path_keys
from jaxopt_lessons.transforms.averaging import WeightEmaState


def eval_params(state: optax.OptState, params: optax.Params) -> optax.Params:
    """The weights to evaluate and to deploy: the average of `weight_ema`, or a schedule-free x.

    It is found inside any chains and wrappers. The result is a tree like `params`, in their
    dtypes. A leaf that has no average, such as a frozen one, is as in `params`.
    """
    averages: ArraysByPath = {}
    for node in filter(has_average, jax.tree.leaves(state, is_leaf=has_average)):
        arrays = _compute_averages(node, params)
        if duplicates := averages.keys() & arrays.keys():
            raise ValueError(
                f"`state` has more than one average of {format_names(map('.'.join, duplicates))}. "
                "Pass the part of it that you mean, such as state[-1]."
            )
        averages |= arrays
    if not averages:
        raise ValueError(
            "`state` holds no weights to evaluate. Call eval_params(state, params) with the state "
            "of a transform that has jl.weight_ema or a schedule-free optimizer in it."
        )

    def select_weight(path: KeyPath, param: PyTree) -> PyTree:
        average = averages.pop(get_path_keys(path), None)
        if average is None or not is_trainable(average.dtype):
            return param
        return jnp.array(average, jnp.result_type(param))  # a copy, which outlives a donated state

    weights = jax.tree.map_with_path(select_weight, params)
    if averages:
        names = format_names(map(".".join, averages))
        raise ValueError(f"`state` averages {names}, which `params` lacks.")
    return weights


def has_average(node: object) -> bool:
    """Whether `node` is the state of one transform, and `eval_params` reads weights from it."""
    return _get_average_field(node) is not None


def _get_average_field(node: object) -> str | None:
    if isinstance(node, RuleState):
        return get_schema(node).get_average_slot(get_fields(node))
    return "ema" if isinstance(node, WeightEmaState) else None


@jax.numpy_dtype_promotion("standard")
def _compute_averages(state: PyTree, params: optax.Params) -> ArraysByPath:
    field = str(_get_average_field(state))
    schema = get_schema(state) if isinstance(state, RuleState) else StateSchema()
    weights = flatten_by_path(params)
    averages = read_field(getattr(state, field), params, f"state.{field}", params)
    for path, slot in averages.items():
        if path in weights and is_trainable(slot.dtype):
            keys = tuple(map(jax.tree_util.DictKey, path))
            check_shapes(keys, {"the parameter": weights[path], f"state.{field}": slot})
            averages[path] = schema.compute_average(state, slot, upcast_tree(weights[path]))
    return averages
