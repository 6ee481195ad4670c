"""Hand a run back to torch."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_lessons.checkpoint import convert_state
from jaxopt_lessons.engine.state import RuleState, get_rule_class
from jaxopt_lessons.presets.arguments import Steps
from jaxopt_lessons.presets.groups import GroupsState, only
from jaxopt_lessons.presets.mapping import NameMapping, leaves_of
from jaxopt_lessons.presets.moving import Kind, Mover, Settings
from jaxopt_lessons.presets.pairing import Pairing, Parameter
from jaxopt_lessons.presets.private import private
from jaxopt_lessons.presets.signatures import checking
from jaxopt_lessons.presets.torch.kinds import COUNTLESS, kind_of, settings_of
from jaxopt_lessons.presets.torch.parameters import live_parameters
from jaxopt_lessons.presets.torch.plateau import PLATEAU_COUNTERS, PlateauState, WithPlateauState
from jaxopt_lessons.presets.torch.weights import named_tensors
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.paths import format_names, get_leaf_name, get_named_leaves
from jaxopt_lessons.pytree.patterns import Patterns
from jaxopt_lessons.transforms.layout import is_packed


@checking("torch")
def to_optimizer(
    optimizer: Any,
    params: PyTree,
    state: Any,
    *,
    model: Any = None,
    mapping: NameMapping = None,
    frozen: Patterns = (),
    scheduler: Any = None,
    steps_per_epoch: Steps | None = None,
) -> None:
    """Copy a torch preset's state into a torch optimizer that has the same settings.

    The inverse of `from_optimizer`, with the same keywords. Call `export_weights` first: `params`
    are compared with torch's weights. `scheduler` is stepped until it has caught up. For a
    checkpoint, save the optimizer's and the scheduler's `state_dict()` afterwards.
    """
    kind, pairing = kind_of(optimizer), Pairing(params, mapping, frozen, named_tensors(model))
    remedy = "call export_weights first, with the same mapping"
    pairing.pair(live_parameters(optimizer, kind, pairing.tensors), remedy)
    saved, holders, by_group = optimizer.state_dict(), list(_holders(state)), {}
    # Plain SGD's state names no leaves, so its groups can only be taken in their order.
    bare = [holder for holder in holders if holder.state._fields == ("count",)]
    for index, members in itertools.groupby(pairing.trained, lambda parameter: parameter.group):
        settings = settings_of(kind, saved["param_groups"][index])
        if kind.name == "SGD" and not settings["momentum"] and bare:
            by_group[index] = bare.pop(0) if len(bare) > 1 else bare[0]
            continue
        by_group[index], states = _group_state(kind, settings, [*members], pairing, holders)
        saved["state"] |= states
    schedulers = scheduler if isinstance(scheduler, list | tuple) else [scheduler]
    epochs = _epochs_behind(optimizer, holders[0], schedulers, steps_per_epoch)

    optimizer.load_state_dict(saved)
    for index, (_, _, plateau) in by_group.items():
        if plateau is not None:
            optimizer.param_groups[index]["lr"] = float(plateau.lr)
            for key in PLATEAU_COUNTERS:
                number = float(getattr(plateau, key))
                setattr(schedulers[0], key, number if key == "best" else int(number))
            private(schedulers[0], "_last_lr")[:] = [x["lr"] for x in optimizer.param_groups]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step", UserWarning)
        for _, each in itertools.product(range(epochs), schedulers):
            each.step()


class _Holder(NamedTuple):
    """One rule's state, with the schedules' index and the plateau scheduler that go with it."""

    state: Any
    position: Any
    plateau: PlateauState | None


def _holders(state: Any, position: Any = None, plateau: Any = None) -> Iterator[_Holder]:
    """Every rule's state in a tree, which may be that of a chain."""
    ours = RuleState | GroupsState | WithPlateauState
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, ours)):
        if isinstance(node, GroupsState):
            yield from _holders(node.groups, node.count)
        elif isinstance(node, WithPlateauState):
            yield from _holders(node.inner_state, position, node.plateau)
        elif isinstance(node, RuleState):
            yield _Holder(node, node.count if position is None else position, plateau)


def _group_state(
    kind: Kind, settings: Settings, members: list[Parameter], pairing: Pairing, holders: Any
) -> tuple[_Holder, dict[Any, Any]]:
    """torch's state for a group's parameters, which may be spread over several of our states."""
    tx, params, states = kind.preset(**settings), pairing.params, dict[Any, Any]()
    expected = tx.init({})
    guesses = [leaves_of(parameter.route for parameter in x) for x in (members, pairing.trained)]
    for holder in (
        holder for holder in holders if get_rule_class(holder.state) is get_rule_class(expected)
    ):
        names = _held_leaves(holder.state, tx, params, [*guesses, set(get_named_leaves(params))])
        if held := [parameter for parameter in members if parameter.route.leaves.keys() <= names]:
            mover = Mover(kind, settings, only(names, params))
            plain = convert_state(holder.state, tx, only(names, params))
            slots = {field: get_named_leaves(x) for field, x in plain._asdict().items()}
            states |= {parameter.key: _torch_state(mover, slots, parameter) for parameter in held}
        if len(states) == len(members):
            return holder, states
    left = leaves_of(parameter.route for parameter in members if parameter.key not in states)
    actual = format_names({type(holder.state).__name__ for holder in holders}) or "no rule"
    raise ValueError(
        f"torch needs {type(expected).__name__} for {format_names(left)}, which state does not "
        f"hold. It has {actual}. "
        "Give torch the same settings, or list leaves that do not train in frozen."
    )


def _held_leaves(state: Any, tx: Any, params: PyTree, guesses: list[set[str]]) -> set[str]:
    """The leaves that a rule's state is for."""
    if not any(map(is_packed, state)):
        # A slot may be stored in several arrays, whose paths go on from the leaf's.
        paths = (path for field in state[1:] for path, _ in jax.tree.leaves_with_path(field))
        starts = {get_leaf_name(path[:n]) for path in paths for n in range(len(path) + 1)}
        return starts & get_named_leaves(params).keys()
    for names in guesses:  # packing keeps only a checksum of the names
        with contextlib.suppress(ValueError):
            convert_state(state, tx, only(names, params))
            return names
    return set()


def _torch_state(mover: Mover, slots: Settings, parameter: Parameter) -> dict[str, Any]:
    import torch

    count, weight, name = int(slots["count"][""]), parameter.weight, mover.kind.name
    if not count and name in ("SGD", "Rprop", "ASGD"):
        return {}  # they know their first step by the lack of a state
    is_whole = name == "SparseAdam" or "relative_step" in mover.settings
    state = {} if name in COUNTLESS else {"step": count if is_whole else torch.tensor(float(count))}
    for key, slot in mover.sent(slots, parameter):
        state[key] = torch.as_tensor(slot)  # loading gives it the weight's dtype and device
        if slot.shape == weight.shape:  # but not the memory order, which fused kernels need
            state[key] = torch.empty_like(weight).copy_(state[key])
    return state


def _epochs_behind(optimizer: Any, holder: _Holder, schedulers: Any, steps_per_epoch: Any) -> int:
    """How often the schedulers must step to reach the state."""
    names = [type(scheduler).__name__ for scheduler in schedulers]
    if (names == ["ReduceLROnPlateau"]) != (holder.plateau is not None):
        raise ValueError("ReduceLROnPlateau must be in both state and scheduler.")
    if schedulers == [None] and any("initial_lr" in group for group in optimizer.param_groups):
        raise ValueError("The optimizer has initial_lr, so a scheduler drives it. Give scheduler=.")
    if schedulers == [None] or holder.plateau is not None:
        return 0
    if names == ["ChainedScheduler"]:  # it does not count, but its parts do
        schedulers = private(schedulers[0], "_schedulers")
    epochs = {getattr(each, "last_epoch", None) for each in schedulers}
    owned = all(getattr(each, "optimizer", None) is optimizer for each in schedulers)
    if not owned or len(epochs) != 1 or (last_epoch := epochs.pop()) is None:
        raise ValueError("scheduler must be this optimizer's, at one last_epoch.")
    if steps_per_epoch is None:
        raise ValueError("Give steps_per_epoch, the number of updates per scheduler.step().")
    if (epoch := int(np.asarray(holder.position)) // steps_per_epoch) < last_epoch:
        raise ValueError(
            f"The scheduler is at epoch {last_epoch}, past the state's {epoch}. Give a "
            "new optimizer and scheduler."
        )
    return epoch - last_epoch
