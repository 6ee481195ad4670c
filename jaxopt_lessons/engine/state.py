"""Optimizer state: a NamedTuple of `count` and one params-shaped tree per slot."""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.engine.hyperparameters import bind_to_step
from jaxopt_lessons.engine.rule import RULE_CLASSES, Rule, Slot, collect_slots, route_leaf
from jaxopt_lessons.engine.schema import StateSchema
from jaxopt_lessons.engine.slots import Slots
from jaxopt_lessons.numerics import dtypes
from jaxopt_lessons.numerics.quantization import hoist_quantized
from jaxopt_lessons.numerics.storage import StoredSlot, select_storage
from jaxopt_lessons.pytree.buffers import Shape
from jaxopt_lessons.pytree.dataclass import PyTree, TreeDef
from jaxopt_lessons.pytree.paths import get_leaf_name

type SlotDtypes = tuple[tuple[str, str | None], ...]
"""The name of each slot with that of its dtype, or with None for the default."""


class RuleState:
    """The base class of every rule's state, which distinguishes it from other transforms'."""

    __slots__ = ()
    count: PyTree
    _rule_class: ClassVar[type[Rule]]


def get_rule_class(state: RuleState) -> type[Rule]:
    """The class of the rule that `state` belongs to."""
    return state._rule_class


def get_schema(state: RuleState) -> StateSchema:
    """The schema of the rule that `state` belongs to."""
    return get_rule_class(state).state_schema


def get_state_type(rule: Rule, slot_names: Iterable[str]) -> type[RuleState]:
    """The NamedTuple of a rule's state, such as `AdamState(count, mu, nu)`."""
    state_type = _create_state_type(f"{type(rule).__name__}State", ("count", *slot_names))
    state_type._rule_class = type(rule)
    return state_type


@functools.cache
def _create_state_type(name: str, fields: tuple[str, ...]) -> type[RuleState]:
    def reduce(state: tuple[PyTree, ...]) -> tuple[object, ...]:
        return _unpickle, (name, fields, tuple(state))  # pickle cannot import this class by name

    # State may be unpickled before any optimizer has called `get_state_type`.
    rule_class = RULE_CLASSES.get(name.removesuffix("State"), Rule)
    base = collections.namedtuple(name, fields)  # type: ignore[misc]
    attributes = {"__slots__": (), "__reduce__": reduce, "_rule_class": rule_class}
    return type(name, (base, RuleState), attributes)


def _unpickle(name: str, fields: tuple[str, ...], values: tuple[PyTree, ...]) -> RuleState:
    """Saved pickles refer to this function by its module and name."""
    return _create_state_type(name, fields)(*values)


def initialize_state(rule: Rule, params: PyTree, slot_dtypes: SlotDtypes) -> PyTree:
    """The state before the first update."""
    treedef: TreeDef
    entries, treedef = jax.tree.flatten_with_path(params)
    rule = rule.for_tree(params)
    rule.check([get_leaf_name(path) for path, _ in entries])
    slots_by_leaf = [
        _initialize_leaf(rule, get_leaf_name(path), _to_array(param), slot_dtypes)
        for path, param in entries
    ]
    fields = {
        name: jnp.array(slot.initial, dtype=float)
        if slot.shared
        else hoist_quantized(treedef.unflatten(slots.get(name) for slots in slots_by_leaf))
        for name, slot in collect_slots(rule).items()
    }
    return get_state_type(rule, fields)(count=jnp.zeros([], jnp.int32), **fields)  # type: ignore[call-arg]


def create_zeros(params: PyTree, dtype: str | None) -> PyTree:
    """Zeros with the shapes and shardings of `params`, by default in float32 or wider."""
    return initialize_state(_SingleSlot(0.0), params, (("value", dtype),)).value


def create_upcast_copy(params: PyTree) -> PyTree:
    """A copy of `params` in float32 or wider."""
    return initialize_state(_SingleSlot(0.0, copies=True), params, (("value", None),)).value


class _SingleSlot(Rule):
    """Lets a transform that is not a rule initialize its arrays as the slots of a rule are."""

    copies: bool = False

    def slots(self) -> dict[str, Slot]:
        return {"value": Slot(jnp.asarray if self.copies else 0.0)}

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        return grad


def get_slot_shapes(rule: Rule, param: jax.ShapeDtypeStruct) -> Mapping[str, Shape]:
    """The shape of each array that `rule` keeps for `param`."""
    upcast = jax.ShapeDtypeStruct(param.shape, dtypes.get_upcast_dtype(param.dtype))
    initial_values = {
        name: jax.eval_shape(slot.initial, upcast) if callable(slot.initial) else param
        for name, slot in rule.slots().items()
        if not slot.shared
    }
    return {name: x.shape for name, x in initial_values.items() if x is not None}


def _to_array(param: PyTree) -> jax.Array:
    """`init` also accepts Python numbers and abstract shapes."""
    if isinstance(param, jax.ShapeDtypeStruct):
        return jnp.zeros(param.shape, param.dtype, device=param.sharding)
    return jnp.asarray(param) if np.isscalar(param) else param


def _initialize_leaf(
    rule: Rule, name: str, param: jax.Array, slot_dtypes: SlotDtypes
) -> Mapping[str, StoredSlot]:
    if not dtypes.is_trainable(param.dtype):
        return {slot_name: jnp.zeros_like(param) for slot_name, _ in slot_dtypes}
    return _initialize_slots(route_leaf(rule, name, param), param, slot_dtypes)


@jax.jit(static_argnums=2)
@jax.numpy_dtype_promotion("standard")
def _initialize_slots(
    rule: Rule, param: jax.Array, slot_dtypes: SlotDtypes
) -> dict[str, StoredSlot]:
    if jax.typeof(param).memory_space != jax.memory.Space.Device:
        param = jax.device_put(param, jax.memory.Space.Device)
    param, slots = param.astype(dtypes.get_upcast_dtype(param.dtype)), {}
    for name, slot in bind_to_step(rule, jnp.ones([])).slots().items():
        if slot.shared or (value := _compute_initial_value(slot, param)) is None:
            continue
        dtype = dict(slot_dtypes)[name]
        if (slot.exact and dtype != "float64") or (dtype == "int8" and value.shape != param.shape):
            dtype = None
        slots[name] = select_storage(value, dtype, squared=slot.squared).initialize(value)
    return slots


def _compute_initial_value(slot: Slot, param: jax.Array) -> jax.Array | None:
    """Each value depends on `param`, which under `jit` gives it that mesh and sharding."""
    if callable(slot.initial):
        if (value := slot.initial(param)) is None:
            return None
    else:
        fill_value = jnp.asarray(slot.initial, param.dtype)
        value = jnp.where(param == 0, fill_value, fill_value)
    compute_dtype = dtypes.get_compute_dtype(param.dtype)
    value = jnp.asarray(value, jnp.result_type(value, compute_dtype))
    value = dtypes.cast_to_precision(value, compute_dtype)
    if value.shape != param.shape:
        value = jnp.where(param.sum() == 0, value, value)
    return value.real if slot.squared else value
