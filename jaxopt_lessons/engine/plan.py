"""The plan of an update: check each leaf, route it to its rule, and group equal leaves."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxopt_lessons.engine.hyperparameters import bind_to_step
from jaxopt_lessons.engine.inputs import Leaf, Settings
from jaxopt_lessons.engine.rule import Rule, collect_slots, route_leaf
from jaxopt_lessons.engine.state import get_slot_shapes
from jaxopt_lessons.numerics import dtypes, noise
from jaxopt_lessons.numerics.quantization import unhoist_quantized
from jaxopt_lessons.numerics.storage import is_rounded
from jaxopt_lessons.pytree import checks
from jaxopt_lessons.pytree.buffers import Shape
from jaxopt_lessons.pytree.dataclass import PyTree, TreeDef, is_none
from jaxopt_lessons.pytree.masks import MaskFunction, get_excluded_paths
from jaxopt_lessons.pytree.paths import format_path, get_leaf_name


@dataclasses.dataclass(eq=False)
class Route:
    """One distinct rule of an update, and the shapes of its slots by parameter."""

    rule: Rule
    get_slot_shapes: Callable[[jax.ShapeDtypeStruct], Mapping[str, Shape]]


class GroupKey(NamedTuple):
    """What the leaves of a group have in common, so that one trace serves them all."""

    route: Route
    has_weight_decay: bool
    dtypes: tuple[np.dtype, ...]
    shape: Shape
    sharding: Hashable


class LeafUpdate(NamedTuple):
    """One leaf that trains. `position` is its index among all leaves of the gradients."""

    position: int
    path: KeyPath
    group_key: GroupKey
    settings: Settings
    leaf: Leaf


class UpdatePlan(NamedTuple):
    """An update that is ready to run. The lists have an entry for each leaf of `treedef`.

    Attributes:
        updates: The update of each leaf that does not train, and None for the others.
        slots: The old values of each slot that is not shared.
    """

    treedef: TreeDef
    updates: list[PyTree]
    slots: dict[str, list[PyTree]]
    leaf_updates: list[LeafUpdate]


def plan_update(
    settings: Settings,
    mask: MaskFunction | None,
    gradients: PyTree,
    state: PyTree,
    params: PyTree,
    t: jax.Array,
    upcast: bool,
) -> UpdatePlan:
    """Check the arguments of update `t` against each other, and plan the update of each leaf."""
    specs = collect_slots(settings.rule)
    entries, treedef = jax.tree.flatten_with_path(gradients, is_leaf=is_none)
    weights = [None] * len(entries)
    if params is not None:
        weights = checks.flatten_up_to(gradients, "params", params)
    fields = {name: getattr(state, name) for name, spec in specs.items() if not spec.shared}
    columns = {
        name: checks.flatten_up_to(gradients, f"state.{name}", unhoist_quantized(field))
        for name, field in fields.items()
    }
    plan = UpdatePlan(treedef, [None] * len(entries), columns, [])
    router = _Router(settings.rule.for_tree(gradients if params is None else params), t)
    get_undecayed_paths = functools.cache(lambda: get_excluded_paths(mask, params))
    rounds_params = settings.stochastic_rounding and not upcast

    for index, (path, grad) in enumerate(entries):
        # Python numbers get this far when jit is disabled.
        grad, param = (jnp.asarray(x) if np.isscalar(x) else x for x in (grad, weights[index]))
        if grad is not None and params is not None:
            checks.check_arrays(path, {"params": param})
        slots = {name: column[index] for name, column in columns.items()}
        full_slots = (x for name, x in slots.items() if not callable(specs[name].initial))
        reference = next((x for x in (param, *full_slots) if x is not None), None)
        if not _is_trained(path, grad, reference):
            update = _create_frozen_update(grad, reference, slots)
            plan.updates[index] = dtypes.upcast_tree(update) if upcast else update
            continue
        route = router.get_route(path, grad if param is None else param)
        leaf = _create_leaf(route, path, Leaf(grad, param, slots, {}), reference, rounds_params)
        decay = route.rule.override_weight_decay(settings.weight_decay)
        if decay is not None and params is None:
            raise ValueError("Weight decay needs `params`: call update(gradients, state, params).")
        decay = None if decay is None or path in get_undecayed_paths() else decay
        leaf_settings = dataclasses.replace(settings, rule=route.rule, weight_decay=decay)
        key = _get_group_key(route, decay is not None, leaf)
        plan.leaf_updates.append(LeafUpdate(index, path, key, leaf_settings, leaf))
    return plan


def check_float32_without_params(path: KeyPath, grad: jax.Array) -> None:
    """Raise an error for a low-precision gradient, whose parameter is needed for rounding."""
    if dtypes.is_low_precision(grad.dtype):
        raise ValueError(
            f"The gradient at {format_path(path)} is {grad.dtype}, and stochastic rounding of such "
            "weights needs `params`: call update(gradients, state, params), or set "
            "stochastic_rounding=False."
        )


class _Router:
    """Routes leaves, and gives equal rules one `Route`, so that each prepares its scalars once."""

    def __init__(self, rule: Rule, t: jax.Array) -> None:
        self.rule, self.t = rule, t
        self.routes: dict[Hashable, tuple[Rule, Route]] = {}

    def get_route(self, path: KeyPath, leaf: jax.Array) -> Route:
        rule = route_leaf(self.rule, get_leaf_name(path), leaf)
        values, treedef = ([], None) if rule is self.rule else jax.tree.flatten(rule)
        key = treedef, *(x if isinstance(x, float) else id(x) for x in values)
        if key not in self.routes:
            bound = rule if rule is self.rule else bind_to_step(rule, self.t)
            route = Route(bound, functools.cache(functools.partial(get_slot_shapes, bound)))
            self.routes[key] = rule, route  # the reference to `rule` keeps the ids unique
        return self.routes[key][1]


def _get_group_key(route: Route, has_weight_decay: bool, leaf: Leaf) -> GroupKey:
    leaf_dtypes = tuple(x.dtype for x in jax.tree.leaves((leaf.grad, leaf.param, leaf.slots)))
    sharding = jax.typeof(leaf.grad).sharding
    return GroupKey(route, has_weight_decay, leaf_dtypes, leaf.grad.shape, sharding)


def _is_trained(path: KeyPath, grad: jax.Array | None, reference: PyTree) -> bool:
    """Whether a leaf takes a step. `reference` is its parameter, or else a slot of that shape."""
    if grad is None:
        return False
    if dtypes.is_trainable(grad.dtype):
        return True
    if reference is not None:
        checks.check_shapes(path, {"the gradient": grad, "the parameter": reference})
    is_float = reference is None or dtypes.is_trainable(reference.dtype)
    return is_float and grad.dtype != jax.dtypes.float0


def _create_leaf(
    route: Route, path: KeyPath, arguments: Leaf, reference: PyTree, rounds_params: bool
) -> Leaf:
    """Check the arguments of a leaf, and return them with the slots of its rule and their salts."""
    grad, param = arguments.grad, arguments.param
    if not dtypes.is_trainable(grad.dtype):
        grad = grad.astype(float if reference is None else reference.dtype)
    template = grad if param is None else param
    shapes = route.get_slot_shapes(jax.ShapeDtypeStruct(template.shape, template.dtype))
    slots = {name: arguments.slots[name] for name in shapes}
    checks.check_arrays(path, {f"state.{name}": x for name, x in slots.items()})

    full_slots = {f"state.{name}": x for name, x in slots.items() if shapes[name] == template.shape}
    arrays = {"the gradient": grad, "the parameter": param, **full_slots}
    checks.check_shapes(path, {name: x for name, x in arrays.items() if x is not None})
    _check_gradient_dtype(path, grad, reference, param)
    for name, slot in slots.items():
        if shapes[name] != template.shape:
            expected = np.broadcast_to(0, shapes[name])
            checks.check_shapes(path, {f"state.{name}": slot, f"a new state's {name}": expected})
        if dtypes.is_low_precision(slot.dtype) or not dtypes.is_trainable(slot.dtype):
            label = f"The dtype of state.{name} at {format_path(path)}"
            dtypes.validate_state_dtype(label, slot.dtype, squared=route.rule.slots()[name].squared)

    rounded = [name for name, slot in slots.items() if is_rounded(slot)]
    if rounds_params and param is None:
        check_float32_without_params(path, grad)
    elif rounds_params and param is not None and is_rounded(param):
        rounded.append(noise.WEIGHT)
    return Leaf(grad, param, slots, {name: noise.compute_salt(path, name) for name in rounded})


def _check_gradient_dtype(
    path: KeyPath, grad: jax.Array, reference: PyTree, param: jax.Array | None
) -> None:
    if reference is not None and not dtypes.is_trainable(reference.dtype):
        raise TypeError(
            f"The parameter at {format_path(path)} is {reference.dtype}, but its gradient is "
            f"{grad.dtype}. Make it a float to train it, or give it a None or float0 gradient."
        )
    if param is not None and jnp.iscomplexobj(grad) and not jnp.iscomplexobj(param):
        raise TypeError(
            f"The parameter at {format_path(path)} is real, but its gradient is complex."
        )


def _create_frozen_update(
    grad: jax.Array | None, reference: PyTree, slots: Mapping[str, PyTree]
) -> PyTree:
    """The update of a leaf that does not train. A None gradient may cover a whole subtree."""
    if grad is not None:
        return _create_zero_update(grad if reference is None else reference)
    if slots and not jax.tree.leaves(slots):  # it was None at `init`, and stays None
        return next(iter(slots.values()))
    if reference is None:
        return None

    def create_update(param: jax.Array, *values: PyTree) -> jax.Array | None:
        return None if values and not jax.tree.leaves(values) else _create_zero_update(param)

    return jax.tree.map(create_update, reference, *slots.values())


def _create_zero_update(param: jax.Array) -> jax.Array | None:
    """An update that `optax.apply_updates` adds without effect. It cannot add None or float0."""
    if jnp.issubdtype(param.dtype, jax.dtypes.prng_key):
        return None  # nothing can be added to a key
    if param.dtype == jax.dtypes.float0:
        return jnp.broadcast_to(0, param.shape)  # weakly typed, so it takes the parameter's dtype
    return jnp.zeros_like(param)
