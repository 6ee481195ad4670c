"""Continue a torch run in JAX, from a live optimizer or a saved one."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jaxopt_lessons.checkpoint import convert_state
from jaxopt_lessons.engine import Transform
from jaxopt_lessons.engine.transform import as_optax
from jaxopt_lessons.presets.groups import Groups, GroupsState, only
from jaxopt_lessons.presets.mapping import NameMapping, leaves_of
from jaxopt_lessons.presets.moving import Kind, Mover, Settings
from jaxopt_lessons.presets.pairing import Pairing, Parameter
from jaxopt_lessons.presets.private import private
from jaxopt_lessons.presets.signatures import PRECISION, checking, parameters_of
from jaxopt_lessons.presets.torch import kinds, order
from jaxopt_lessons.presets.torch.parameters import (
    has_stepped,
    identify,
    is_state_dict,
    live_parameters,
    saved_parameters,
)
from jaxopt_lessons.presets.torch.plateau import Plateau
from jaxopt_lessons.presets.torch.rates import group_rates
from jaxopt_lessons.presets.torch.weights import named_tensors, without_buffers
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.paths import format_names
from jaxopt_lessons.pytree.patterns import Patterns

_resuming = checking("torch", parameters_of(group_rates) + PRECISION)


@_resuming
def from_optimizer(
    optimizer: Any,
    params: PyTree,
    *,
    model: Any = None,
    mapping: NameMapping = None,
    frozen: Patterns = (),
    **keywords: Any,
) -> tuple[Transform, Any]:
    """Return the `(tx, state)` that continue a torch or timm optimizer's run. The state is a copy.

    Args:
        params: The present weights, as `import_weights` gives them. They are compared with
            torch's, so that a wrong name or layout cannot pass.
        model: The module, or its named parameters. It names the optimizer's tensors, and those
            that the optimizer lacks stay frozen. Without it, tensors are known by the names that
            the optimizer was given, or else by their values.
        mapping: Names and layouts; see `presets.mapping`. `presets.FLAX` has the usual ones.
        frozen: Leaves that must not train, beyond those with `requires_grad=False`.
        scheduler: The optimizer's scheduler or its state dict, or a list of several.
        steps_per_epoch: Updates per `scheduler.step()`, unless the two counts show that it is 1.
        step: Updates since the schedule began, if the optimizer's own count is not that. SGD
            has no count.
        lr: A rate or an optax schedule, or a list with one per group, in place of `scheduler`.
        new_rate: Take a schedule as `lr` though it does not give the rate that the run has now.
    """
    kind, scheduler = kinds.kind_of(optimizer), keywords["scheduler"]
    for each in scheduler if isinstance(scheduler, list | tuple) else [scheduler]:
        if getattr(each, "optimizer", optimizer) is not optimizer:
            raise ValueError("torch.from_optimizer: scheduler belongs to another optimizer.")
    if any(private(optimizer, f"_optimizer_step_{when}_hooks") for when in ("pre", "post")):
        raise ValueError(
            "The optimizer has a step hook, which cannot move to JAX. Do its work in your loop and "
            "remove it, or give optimizer.state_dict() to from_state_dict."
        )
    pairing = Pairing(params, mapping, frozen, named_tensors(model))
    pairing.pair(live_parameters(optimizer, kind, pairing.tensors))
    return resume(kind, optimizer.param_groups, pairing, **keywords)


@_resuming
def from_state_dict(
    state_dict: Mapping[str, Any],
    params: PyTree,
    *,
    optimizer: str | None = None,
    model: Any = None,
    names: Sequence[str] | Sequence[Sequence[str]] | None = None,
    weights: Any = None,
    mapping: NameMapping = None,
    frozen: Patterns | None = None,
    **keywords: Any,
) -> tuple[Transform, Any]:
    """`from_optimizer` for `optimizer.state_dict()`, with torch's tensors or NumPy arrays in it.

    Args:
        optimizer: torch's class name, if the saved keys do not settle it.
        model: The module, or its named parameters, if the optimizer saved no names. Only the
            order, the shapes and `requires_grad` are read. Each group must be in that order.
        names: In place of `model`, a list of torch's names for each group. One list will do if
            it goes group after group, or if it has the model's order and shapes tell the groups.
        weights: The model's state dict. `params` are compared with it, and what the optimizer
            lacks stays frozen.
        frozen: Leaves that must not train. torch does not save `requires_grad`, so this is
            required, even if empty, when only some parameters have had a gradient.
    """
    if not is_state_dict(state_dict):
        raise TypeError("Expected optimizer.state_dict(), with the keys state and param_groups.")
    groups = state_dict["param_groups"]
    tensors, stored = named_tensors(model), named_tensors(weights)
    kind = kinds.kind_from_keys(groups[0]) if optimizer is None else kinds.kind_named(optimizer)
    parameters = saved_parameters(state_dict, kind)
    pairing = Pairing(params, mapping, frozen or (), tensors | stored)
    if names is not None:
        chosen = order.stated_order(names, parameters, groups, weights, pairing.fits)
    elif all(parameter.names for parameter in parameters):
        chosen = [parameter.names[0] for parameter in parameters]
    elif model is not None:
        still = [source for source, route in pairing.routes.items() if not pairing.moves(route)]
        chosen = order.model_order(without_buffers(model, tensors), still, parameters, pairing.fits)
    else:
        raise ValueError("This state dict does not name its parameters. Give model= or names=.")
    identify(parameters, chosen, tensors, stored)
    if stored and (absent := [x.names[0] for x in parameters if x.weight is None]):
        raise ValueError(f"weights lacks the optimizer's {format_names(absent)}.")
    pairing.pair(parameters)
    waiting = [each.route.source for each in pairing.trained if not has_stepped(each)]
    if frozen is None and waiting and any(map(has_stepped, parameters)):
        raise ValueError(
            f"{format_names(waiting)} have had no update. List their leaves in frozen, or give "
            "frozen=[] to train them from here on."
        )
    return resume(kind, groups, pairing, **keywords)


def resume(
    kind: Kind, groups: Sequence[Settings], pairing: Pairing, inner: bool = False, **keywords: Any
) -> tuple[Transform, Any]:
    """The transform and state of a run. An `inner` one is in groups, and sees no frozen leaf."""
    if not (trained := pairing.trained):
        raise ValueError("There is nothing to resume: every leaf is frozen.")
    precision = {option.name: keywords.pop(option.name) for option in PRECISION}
    counts = [int(parameter.state.get("step", 0)) for parameter in trained]
    is_countless = kind.name in kinds.COUNTLESS
    rates, position = group_rates(groups, None if is_countless else max(counts), **keywords)
    # Parameters share a state if they have their group, their count and their scalars in common.
    cohorts = collections.defaultdict(list)
    for parameter, count in zip(trained, counts, strict=True):
        held = parameter.state
        if is_countless:  # all that matters is whether the momentum has begun
            waiting = groups[parameter.group]["momentum"] and not held
            count = 0 if waiting else max(position, bool(held))
        scalars = (float(held[x.key]) for x in kind.slots.values() if x.shared and x.key in held)
        cohorts[parameter.group, count, bool(held), tuple(scalars)].append(parameter)

    parts = []
    for (index, count, *_), cohort in cohorts.items():
        names = leaves_of(parameter.route for parameter in cohort) - pairing.frozen
        settings = kinds.settings_of(kind, groups[index]) | {"lr": rates[index]}
        settings |= kind.for_leaves(settings, cohort)
        tx, params = kind.preset(**settings, **precision), only(names, pairing.params)
        state = _state(Mover(kind, settings, params), cohort, count, tx, params)
        parts.append((tx, tuple(sorted(names)), state))
    transforms, members, states = zip(*parts, strict=True)
    in_step = not any(map(callable, rates)) or all(n == position for _, n, *_ in cohorts)
    if len(cohorts) == 1 and in_step and not (pairing.frozen or inner):
        return transforms[0], states[0]
    tx = as_optax(Groups(transforms, members, () if inner else tuple(sorted(pairing.frozen))))
    return tx, GroupsState(jnp.asarray(position, jnp.int32), states)


def _state(mover: Mover, cohort: list[Parameter], count: int, tx: Transform, params: PyTree) -> Any:
    if count == 0 and not cohort[0].state:
        return tx.init(params)
    for parameter in cohort:
        _check_state(mover, parameter)
    old, rate = mover.received(cohort, count, params), mover.settings["lr"]
    if isinstance(rate, Plateau):
        old = {"plateau": rate.first_state(), "inner_state": old}
    return convert_state(old, tx, params)


def _check_state(mover: Mover, parameter: Parameter) -> None:
    name, route, shape = mover.kind.name, parameter.route, parameter.shape
    if shape is not None and parameter.weight is None:
        route.check_not_ambiguous(shape)
    elif shape is not None and shape != parameter.weight.shape:
        raise ValueError(
            f"{route.source!r} has shape {tuple(parameter.weight.shape)}, but its state is for "
            f"{shape}. names must be in the order in which the optimizer got the parameters."
        )
    expected = {kept.key for kept in mover.slots(route).values()}
    expected |= set() if name in kinds.COUNTLESS else {"step"}
    if parameter.state.keys() != expected:
        raise ValueError(
            f"With this group's settings, {name} keeps {format_names(expected) or 'nothing'} for "
            f"{route.source!r}, but its state has {format_names(parameter.state)}."
        )
