"""Dataclasses that are pytrees: equal by value, hashable, picklable and valid `jit` arguments."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self, dataclass_transform

import jax

type PyTree = Any
"""Nested containers of arrays. Python's type system cannot describe the nodes that JAX allows."""

type TreeDef = Any
"""A `jax.tree_util.PyTreeDef`, whose stubs type checkers cannot resolve."""


def static(default: object = dataclasses.MISSING) -> Any:
    """Declare a dataclass field static: it is never traced, and a new value recompiles."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree_dataclass[Class: type](cls: Class) -> Class:
    """Make a class a frozen dataclass and a pytree whose children are its non-static fields."""
    dataclasses.dataclass(frozen=True)(cls)
    return jax.tree_util.register_dataclass(cls)


@pytree_dataclass
class MaybeStatic[Value]:
    """Any value as a `jit` argument: traced if all its leaves are numbers, and otherwise static."""

    dynamic_value: PyTree
    static_value: PyTree = static()

    @classmethod
    def wrap(cls, value: Value) -> Self:
        is_numeric = all(isinstance(x, float | int | jax.Array) for x in jax.tree.leaves(value))
        return cls(value, None) if is_numeric else cls(None, value)

    def unwrap(self) -> Value:
        return self.static_value if self.dynamic_value is None else self.dynamic_value


@dataclasses.dataclass(frozen=True)
class ConstantTree:
    """A hashable function of the params that always returns the same tree, such as a mask."""

    leaves: tuple[Hashable, ...]
    treedef: TreeDef

    def __call__(self, params: PyTree) -> PyTree:
        return self.treedef.unflatten(self.leaves)


def is_tree_function(value: PyTree | Callable[[PyTree], PyTree]) -> bool:
    """Whether `value` is a function, and not a tree that is callable, like an Equinox module."""
    return callable(value) and all(map(callable, jax.tree.leaves(value)))


def is_none(node: object) -> bool:
    """An `is_leaf` predicate for None."""
    return node is None


def is_namedtuple(node: object) -> bool:
    """Whether `node` is an instance of a NamedTuple."""
    return isinstance(node, tuple) and hasattr(node, "_fields")


def get_fields(record: PyTree) -> dict[str, PyTree]:
    """The fields of a NamedTuple, or of the dict that it is restored as. Other nodes have none."""
    if is_namedtuple(record):
        return record._asdict()
    return dict(record) if isinstance(record, Mapping) else {}
