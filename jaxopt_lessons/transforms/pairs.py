"""Packed state with two bfloat16 slots in one uint32 array, which one pass over memory updates.

The array is among the loose leaves of the first slot, under a key that names the second slot too:
`mu.loose["5+nu"]` holds `mu.loose["5"]` and `nu.loose["5"]`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import optax

from jaxopt_lessons.numerics.bfloat16x2 import (
    pack_bfloat16x2,
    select_paired_slots,
    unpack_bfloat16x2,
)
from jaxopt_lessons.pytree.buffers import is_unsharded
from jaxopt_lessons.pytree.dataclass import PyTree, get_fields

type LooseLeaves = dict[str, dict[str, jax.Array]]

_PAIR_KEY = re.compile(r"(\d+)\+(\w+)")


class Pair(NamedTuple):
    """Two slots of the loose leaf with the key `leaf_key`."""

    leaf_key: str
    first: str
    second: str

    @property
    def key(self) -> str:
        return f"{self.leaf_key}+{self.second}"


def select_pairs(state: optax.OptState) -> Iterator[Pair]:
    """The pairs to make in a rule's packed state. Sharded leaves have none."""
    loose = _get_loose_leaves(state)
    for leaf_key in set().union(*loose.values()):
        slots = {name: x[leaf_key] for name, x in loose.items() if leaf_key in x}
        if (names := select_paired_slots(slots)) and is_unsharded(slots[names[0]]):
            yield Pair(leaf_key, *names)


def get_pairs(node: PyTree) -> list[Pair]:
    """The pairs of a rule's state, also if it was restored as dicts. Other nodes have none."""
    keys = ((name, str(key)) for name, loose in _get_loose_leaves(node).items() for key in loose)
    return [Pair(x[1], name, x[2]) for name, key in keys if (x := _PAIR_KEY.fullmatch(key))]


def has_pairs(node: PyTree) -> bool:
    """An `is_leaf` predicate for a state with pairs."""
    return bool(get_pairs(node))


def pack_pairs(state: optax.OptState, pairs: Iterable[Pair]) -> optax.OptState:
    """A rule's packed state, with each of `pairs` in one array."""
    loose = _get_loose_leaves(state)
    for pair in pairs:
        first, second = loose[pair.first], loose[pair.second]
        first[pair.key] = pack_bfloat16x2(first.pop(pair.leaf_key), second.pop(pair.leaf_key))
    return _replace_loose_leaves(state, loose)


def unpack_pairs(tree: PyTree) -> PyTree:
    """The inverse of `pack_pairs`, for every state in `tree`."""

    def unpack_state(state: optax.OptState) -> optax.OptState:
        loose = _get_loose_leaves(state)
        for pair in get_pairs(state):
            first, second = loose[pair.first], loose.setdefault(pair.second, {})
            first[pair.leaf_key], second[pair.leaf_key] = unpack_bfloat16x2(first.pop(pair.key))
        return _replace_loose_leaves(state, loose)

    return jax.tree.map(lambda x: unpack_state(x) if has_pairs(x) else x, tree, is_leaf=has_pairs)


def _get_loose_leaves(node: PyTree) -> LooseLeaves:
    slots = {name: get_fields(slot) for name, slot in get_fields(node).items()}
    return {name: get_fields(x["loose"]) for name, x in slots.items() if "loose" in x}


def _replace_loose_leaves(state: optax.OptState, loose: LooseLeaves) -> optax.OptState:
    slots = get_fields(state)
    changes = {x: _replace_fields(slots.get(x, {}), {"loose": loose[x]}) for x in loose}
    return _replace_fields(state, changes)


def _replace_fields(record: PyTree, changes: Mapping[str, PyTree]) -> PyTree:
    return {**record, **changes} if isinstance(record, Mapping) else record._replace(**changes)
