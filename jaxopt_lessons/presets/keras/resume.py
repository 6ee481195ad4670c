"""Continue a Keras run in optax, from a live optimizer or a saved one."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lessons.checkpoint import convert_state
from jaxopt_lessons.engine import Transform
from jaxopt_lessons.presets.curves import check_continues, rate_at
from jaxopt_lessons.presets.groups import GroupsState, apart_from
from jaxopt_lessons.presets.keras import schedules
from jaxopt_lessons.presets.keras.kinds import kind_named
from jaxopt_lessons.presets.mapping import NameMapping, check_paired, imported, routes, to_numpy
from jaxopt_lessons.presets.moving import Kind, Mover, as_tree
from jaxopt_lessons.presets.pairing import Pairing, Parameter, check_numbers_in_order
from jaxopt_lessons.presets.private import private
from jaxopt_lessons.presets.signatures import PRECISION, checking
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.paths import format_names, map_with_names
from jaxopt_lessons.pytree.patterns import Patterns, normalize_patterns


def import_weights(model: Any, like: PyTree = None, mapping: NameMapping = None) -> PyTree:
    """Copy a Keras model's weights into a tree like `like`. Their names are their paths.

    Every trainable weight must find a leaf. The others are there for leaves that want them.
    Without `like`, the result is a dict of the trainable weights.
    """
    if like is None:
        like = {weight.path: weight.numpy() for weight in model.trainable_weights}
    weights = dict(zip(_distinct([w.path for w in model.weights]), model.weights, strict=True))
    found = routes(like, mapping)
    unused = set(normalize_patterns(w.path for w in model.trainable_weights)) - set(found)
    lacking = [route for name, route in found.items() if name not in weights]
    check_paired(lacking, unused, "make the two models alike")
    return imported(like, found, weights)


@checking("keras", PRECISION)
def from_optimizer(
    optimizer: Any,
    params: PyTree,
    *,
    mapping: NameMapping = None,
    frozen: Patterns = (),
    learning_rate: Any = None,
    new_rate: bool = False,
    **precision: Any,
) -> tuple[Transform, Any]:
    """Return the `(tx, state)` that continue a Keras optimizer's run. The state is a copy.

    Args:
        params: The present weights: a list in the order of the optimizer's variables, or a tree
            named like their paths. They are compared with Keras's.
        mapping: Names and layouts; see `presets.mapping`.
        frozen: Leaves that the optimizer does not train.
        learning_rate: A rate or an optax schedule to use in place of the optimizer's own.
        new_rate: Take that schedule though it does not give the rate that the run has now.
    """
    if not hasattr(optimizer, "apply_gradients"):
        raise TypeError(
            f"Expected a Keras optimizer, such as model.optimizer, got a "
            f"{type(optimizer).__name__}. For a saved one, use from_config."
        )
    kind = kind_named(type(optimizer).__name__, type(optimizer).__module__)
    if not optimizer.built:
        raise ValueError("The optimizer has no variables yet: call optimizer.build(variables).")
    variables, rate = (private(optimizer, x) for x in ("_trainable_variables", "_learning_rate"))
    pairing = _paired(params, mapping, frozen, [x.path for x in variables], variables)
    spared, decays = set[str](), private(optimizer, "_use_weight_decay")
    for parameter, variable in zip(pairing.parameters, variables, strict=True):
        if variable.constraint is not None or variable.overwrite_with_gradient:
            raise ValueError(
                f"{variable.path!r} has a constraint or overwrite_with_gradient, which is not "
                "supported. Remove it, and apply optax.projections after each update."
            )
        if not variable.trainable and (moving := parameter.route.leaves.keys() - pairing.frozen):
            raise ValueError(
                f"{variable.path!r} is not trainable, but the optimizer has it. Give "
                f"frozen={sorted(moving)}, or make it trainable again."
            )
        if not decays(variable):
            spared.update(parameter.route.leaves)
    config = {key: getattr(optimizer, key) for key in kind.keywords if hasattr(optimizer, key)}
    count, *arrays = map(to_numpy, optimizer.variables)
    if any(rate is variable for variable in optimizer.variables):
        rate = arrays.pop(0)
    else:
        module = type(rate).__module__
        settings = rate.get_config() if module.startswith("keras.") else None
        rate = {"class_name": type(rate).__name__, "module": module, "config": settings}
    rate = _rate(rate, int(count), learning_rate, new_rate, float(optimizer.learning_rate))
    config |= {"learning_rate": rate, "mask": _Sparing(frozenset(spared)) if spared else None}
    return _resume(kind, config, int(count), arrays, pairing, **precision)


@checking("keras", PRECISION)
def from_config(
    serialized: Mapping[str, Any],
    variables: Sequence[Any] | Mapping[str, Any],
    params: PyTree,
    *,
    names: Sequence[str] | None = None,
    mapping: NameMapping = None,
    frozen: Patterns = (),
    mask: Any = None,
    learning_rate: Any = None,
    new_rate: bool = False,
    **precision: Any,
) -> tuple[Transform, Any]:
    """`from_optimizer` for a saved optimizer.

    Args:
        serialized: What `keras.optimizers.serialize(optimizer)` gives.
        variables: The values of `optimizer.variables`, as a list or under the keys "0", "1", ...
        names: The paths of the variables that it trains, in order, unless `params` is that list.
        mask: Which leaves decay. Keras does not save `exclude_from_weight_decay`.
    """
    if not {"class_name", "config"} <= set(serialized):
        raise TypeError("Expected keras.optimizers.serialize(optimizer), which names the class.")
    kind = kind_named(serialized["class_name"], serialized.get("module") or "keras.")
    check_numbers_in_order(names or (), "it needs the optimizer's order. Or make params that list.")
    if isinstance(variables, Mapping):
        variables = [variables[str(index)] for index in range(len(variables))]
    # The count comes first, then the present rate unless there is a schedule.
    (count, *arrays), rate = map(to_numpy, variables), serialized["config"]["learning_rate"]
    rate = rate if isinstance(rate, Mapping) else arrays.pop(0)
    rate = _rate(rate, int(count), learning_rate, new_rate)
    config = {**serialized["config"], "learning_rate": rate, "mask": mask}
    pairing = _paired(params, mapping, frozen, names)
    return _resume(kind, config, int(count), arrays, pairing, **precision)


def _rate(saved: Any, count: int, given: Any, is_new: bool, present: float | None = None) -> Any:
    """The rate to go on with. `saved` is a number or a serialized schedule."""
    is_number = not isinstance(saved, Mapping)
    is_keras = not is_number and str(saved.get("module")).startswith("keras.")
    make = getattr(schedules, saved["class_name"], None) if is_keras else None
    if given is None and not (is_number or make):
        raise ValueError(
            f"The learning rate is a {saved['class_name']}, which is none of Keras's own "
            "schedules. Give learning_rate= a function of the update count, written with jax.numpy."
        )
    if given is None:
        return make(**saved["config"]) if make else saved
    if callable(given) and not is_new:
        if present is None and (is_number or make):
            present = rate_at(make(**saved["config"]), count) if make else float(saved)
        if present is not None:
            check_continues("learning_rate", given, count, present)
    return given


def _distinct(paths: Sequence[str]) -> tuple[str, ...]:
    names = normalize_patterns(paths)
    if repeated := [name for name, n in collections.Counter(names).items() if n > 1]:
        raise ValueError(
            f"Several variables have the path {format_names(repeated)}. Use a list of params."
        )
    return names


def _paired(
    params: PyTree, mapping: NameMapping, frozen: Patterns, paths: Any, weights: Sequence[Any] = ()
) -> Pairing:
    """Pair the optimizer's variables with leaves. Each has its path as its key."""
    params = jax.tree.map(lambda leaf: leaf.numpy() if hasattr(leaf, "assign") else leaf, params)
    pairing = Pairing(params, mapping, frozen, {})
    is_list = isinstance(params, list | tuple) and all(hasattr(leaf, "shape") for leaf in params)
    if is_list and mapping is None:
        names = list(pairing.routes)
        if paths is None or len(paths) != len(names):  # or else some were frozen after `build`
            names = [name for name in names if name not in pairing.frozen]
        if paths is not None and len(paths) != len(names):
            raise ValueError(f"params has {len(names)} arrays to train, for {format_names(paths)}.")
    elif paths is None:
        raise ValueError("Keras does not save names. Give names=[v.path for v in variables].")
    else:
        names = list(_distinct(paths))
    rows = itertools.zip_longest(paths or names, names, weights)
    pairing.pair([Parameter(path, [name], weight) for path, name, weight in rows])
    return pairing


@dataclasses.dataclass(frozen=True)
class _Sparing:
    """The mask that spares some leaves from weight decay, in any kind of tree."""

    names: frozenset[str]

    def __call__(self, params: PyTree) -> PyTree:
        return map_with_names(lambda name, leaf: name not in self.names, params)


def _resume(
    kind: Kind, config: dict[str, Any], count: int, arrays: Any, pairing: Pairing, **precision: Any
) -> tuple[Transform, Any]:
    parameters, params = pairing.parameters, pairing.moving
    config |= kind.for_leaves(config, parameters)
    steps = config.get("gradient_accumulation_steps") or 1
    extras = ["ema"] * bool(config.get("use_ema")) + ["acc_grads"] * (steps > 1)
    mover = Mover(kind, config, pairing.params)
    _share_out(arrays, parameters, mover, extras)

    def tree(extra: str, divisor: int = 1) -> PyTree:
        parts = (p.route.spread(p.state[extra] / divisor) for p in parameters)
        return as_tree(collections.ChainMap(*parts), params)

    updates, held = divmod(count, steps)
    old: Any = mover.received(parameters, updates, params)
    if "acc_grads" in extras:
        counts = {"mini_step": held, "gradient_step": updates}
        old = {**counts, "inner_opt_state": old, "acc_grads": tree("acc_grads", max(held, 1))}
    if "ema" in extras:
        old = old, {"count": count, "ema": tree("ema")}
    tx = kind.preset(**config, **precision)
    state, frozen = convert_state(old, tx, params), pairing.frozen
    return apart_from(frozen, tx), GroupsState(jnp.int32(count), (state,)) if frozen else state


def _share_out(arrays: Any, parameters: list[Parameter], mover: Mover, extras: list[str]) -> None:
    """Put each of Keras's list of arrays into the state of the variable that it is for."""
    kind, places = mover.kind, []
    for parameter in parameters:
        slots = kind.slots if kind.keeps_unused else mover.slots(parameter.route)
        places += [(x.block, x.key, [parameter]) for x in slots.values() if not x.shared]
    order = [(extra, [parameter]) for extra in extras for parameter in parameters]
    order += [(key, owners) for _, key, owners in sorted(places, key=lambda place: place[0])]
    order += [(kept.key, parameters) for kept in kind.slots.values() if kept.shared]
    if len(arrays) != len(order):
        raise ValueError(
            f"{kind.name} keeps {len(order)} arrays for {format_names(p.key for p in parameters)}, "
            f"but {len(arrays)} were saved after the count and the rate. Check names and params."
        )
    for (key, owners), array in zip(order, arrays, strict=True):
        for parameter in owners:
            parameter.state[key] = array
