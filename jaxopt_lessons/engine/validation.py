"""Validation by annotation, for the fields of a rule and the arguments of a preset."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Hashable, Sequence
from typing import Annotated, Any, Literal

import jax
import numpy as np

from jaxopt_lessons.engine.hyperparameters import FINITE, Range, canonicalize_hyperparameter
from jaxopt_lessons.pytree.dataclass import PyTree

type Annotation = Any

_STATIC_TYPES = {bool, str, tuple, Literal, Callable, Sequence}


def validate_argument(name: str, value: PyTree, annotation: Annotation = bool) -> PyTree:
    """Check `value` against `annotation`, and return it in canonical form.

    `bool` and `Literal` are checked, also in a union with None. `Annotated[T, validate, *limits]`
    calls `validate(name, value, *limits)`. Any other annotation accepts every value.
    """
    members = _get_union_members(annotation)
    if value is None and type(None) in members:
        return None
    members = [member for member in members if member is not type(None)]
    if len(members) == 1 and typing.get_origin(members[0]) is Annotated:
        base, validate, *limits = typing.get_args(members[0])
        if not callable(validate):
            return validate_argument(name, value, base)
        # torch accepts a tensor of one element as a number.
        is_tensor = hasattr(value, "detach") and np.prod(value.shape) == 1
        return validate(name, value.item() if is_tensor else value, *limits)
    if members == [bool]:
        if not (isinstance(value, int | np.bool_) and value in (0, 1)):
            raise TypeError(f"{name} must be True or False, got {value!r}.")
        return bool(value)
    if all(typing.get_origin(member) is Literal for member in members):
        choices = tuple(choice for member in members for choice in typing.get_args(member))
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, got {value!r}.")
    return value


class FieldContainer:
    """A dataclass whose fields are hyperparameters, static options, or other such containers."""


def register_fields(cls: type) -> None:
    """Register a `FieldContainer` as a pytree whose children are its non-static fields."""
    specs = _get_field_specs(cls)

    def flatten_with_keys(node: object) -> tuple[list[tuple[Hashable, PyTree]], Hashable]:
        values = {name: getattr(node, name) for name in specs}
        options = {name: x for name, x in values.items() if specs[name].is_static(x)}
        children = [(jax.tree_util.GetAttrKey(k), x) for k, x in values.items() if k not in options]
        return list(children), tuple(options.items())

    def unflatten(options: PyTree, children: PyTree) -> object:
        options = dict(options)
        names = [name for name in specs if name not in options]
        return cls(**options, **dict(zip(names, children, strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten)


def canonicalize_fields(node: PyTree) -> PyTree:
    """Validate every field of a `FieldContainer`, and return it as an optimizer stores it."""
    fields = {
        name: spec.canonicalize(f"{type(node).__name__}: {name}", getattr(node, name))
        for name, spec in _get_field_specs(node.__class__).items()
    }
    return dataclasses.replace(node, **fields)


@dataclasses.dataclass(frozen=True)
class _FieldSpec:
    annotation: Annotation
    is_always_static: bool
    accepts_integer: bool
    allowed: Range

    def is_static(self, value: object) -> bool:
        # An `int` field that is given a schedule or a tracer is a hyperparameter.
        return self.is_always_static or self._is_integer(value)

    def canonicalize(self, name: str, value: PyTree) -> PyTree:
        if value is None and type(None) in _get_base_types(self.annotation):
            return None
        if isinstance(value, FieldContainer):
            return canonicalize_fields(value)
        if not self.is_static(value):
            return canonicalize_hyperparameter(name, value, self.allowed)
        if self._is_integer(value) and int(value) not in self.allowed:
            raise ValueError(f"{name} must be in {self.allowed}, got {value}.")
        return _make_hashable(name, validate_argument(name, value, self.annotation))

    def _is_integer(self, value: object) -> bool:
        return self.accepts_integer and isinstance(value, int | np.integer)


@functools.cache
def _get_field_specs(cls: type) -> dict[str, _FieldSpec]:
    annotations = typing.get_type_hints(cls, include_extras=True)
    specs = {}
    for field in dataclasses.fields(cls):
        annotation = annotations[field.name]
        origins = {typing.get_origin(base) or base for base in _get_base_types(annotation)}
        non_integers = origins - {int, type(None)}
        # `int | Callable` is a number or a schedule, while `int | tuple` names axes.
        has_static_type = set() < non_integers <= _STATIC_TYPES and origins != {int, Callable}
        specs[field.name] = _FieldSpec(
            annotation,
            is_always_static=field.metadata.get("static", has_static_type),
            accepts_integer=int in origins and float not in origins,
            allowed=_get_range(annotation),
        )
    return specs


def _make_hashable(name: str, value: PyTree) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is static, so it cannot be traced. With optax.inject_hyperparams, list it in "
            "static_args."
        )
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if type(value) in (list, tuple):
        return tuple(_make_hashable(name, entry) for entry in value)
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"{name} is static, so it must be hashable, got {value!r}.") from None
    return value


def _get_union_members(annotation: Annotation) -> list[Annotation]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return list(typing.get_args(annotation)) if is_union else [annotation]


def _get_base_types(annotation: Annotation) -> list[Annotation]:
    """The types that `annotation` allows, without unions and `Annotated`."""
    base_types = []
    for member in _get_union_members(annotation):
        is_annotated = typing.get_origin(member) is Annotated
        base_types += _get_base_types(typing.get_args(member)[0]) if is_annotated else [member]
    return base_types


def _get_range(annotation: Annotation) -> Range:
    members = _get_union_members(annotation)
    metadata = (x for member in members for x in getattr(member, "__metadata__", ()))
    return next((x for x in metadata if isinstance(x, Range)), FINITE)
