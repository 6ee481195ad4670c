"""One optimizer for each group of leaves, and none for frozen ones."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from jaxopt_lessons.engine import Transform, static
from jaxopt_lessons.engine.transform import as_optax
from jaxopt_lessons.pytree.dataclass import PyTree, pytree_dataclass
from jaxopt_lessons.pytree.paths import format_names, get_named_leaves, map_with_names
from jaxopt_lessons.pytree.patterns import select_names

# Patterns of names, a test of a leaf's name and array, or None for the leaves left over.
Members = tuple[str, ...] | Callable[[str, Any], bool] | None


class GroupsState(NamedTuple):
    """`count` is the schedules' index. In a group's state, other groups' leaves are None."""

    count: Any
    groups: tuple[Any, ...]


@pytree_dataclass
class Groups:
    """Unlike `optax.partition`, this is a value, and all its schedules share one index."""

    transforms: tuple[Transform, ...]
    members: tuple[Members, ...] = static()
    frozen: tuple[str, ...] = static()

    def init(self, params: PyTree) -> GroupsState:
        groups = zip(self.transforms, self._split(params, "param_groups"), strict=True)
        states = tuple(tx.init(only(names, params)) for tx, names in groups)
        return GroupsState(jnp.zeros([], jnp.int32), states)

    def update(self, updates: PyTree, state: Any, params: PyTree, **extra: Any) -> Any:
        if not isinstance(state, GroupsState):
            raise ValueError(f"`state` must be GroupsState, got {type(state).__name__}.")
        like, gradients = updates if params is None else params, get_named_leaves(updates)
        if strays := gradients.keys() - get_named_leaves(like).keys():
            raise ValueError(f"`gradients` has {format_names(strays)}, which `params` lacks.")
        extra = {**extra, "schedule_count": state.count}
        changes, states = {}, []
        for tx, names, old in zip(self.transforms, self._split(like), state.groups, strict=True):
            part, new = tx.update(only(names, updates), old, only(names, params), **extra)
            changes.update(get_named_leaves(part))
            states.append(new)

        def change(name: str, leaf: Any) -> Any:
            if name in changes:
                return changes[name]
            gradient = gradients.get(name, leaf)
            is_float = jnp.issubdtype(getattr(gradient, "dtype", float), jnp.inexact)
            return jnp.zeros_like(gradient if is_float else leaf)

        return map_with_names(change, like), GroupsState(
            optax.safe_increment(state.count), (*states,)
        )

    def _split(self, tree: PyTree, required_by: str = "") -> list[set[str]]:
        """The names of each group's leaves."""
        leaves = get_named_leaves(tree)
        frozen = select_names(self.frozen, leaves, required_by=required_by)
        rest, groups = leaves.keys() - frozen, []
        for members in self.members:
            if callable(members):
                names = {name for name, leaf in leaves.items() if members(name, leaf)} - frozen
            else:
                names = select_names(members or (), leaves, required_by=required_by) - frozen
            if names - rest:
                raise ValueError(
                    f"param_groups: {format_names(names - rest)} must be in one group only."
                )
            rest -= names
            groups.append(names)
        if None in self.members:
            groups[self.members.index(None)] = rest
        elif rest:
            raise ValueError(
                f'param_groups: no group has {format_names(rest)}. Add a group without "params" to '
                "train them, or list them in frozen."
            )
        return groups


def apart_from(frozen: Collection[str], tx: Transform) -> Transform:
    """A transform that never sees the frozen leaves, if there are any."""
    return as_optax(Groups((tx,), (None,), tuple(sorted(frozen)))) if frozen else tx


def only(names: Collection[str], tree: PyTree) -> PyTree:
    """The tree with None for all leaves but those named."""
    return map_with_names(lambda name, leaf: leaf if name in names else None, tree)
