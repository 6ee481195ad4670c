"""The `slots` argument of a rule's `step`: the state of one leaf, and reductions over it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, Self

import jax

from jaxopt_lessons.backends.reference import Backend
from jaxopt_lessons.numerics.arithmetic import apply_straight_through
from jaxopt_lessons.pytree.dataclass import PyTree


class Reducer(Protocol):
    """Reduces `compute(slots)` over `axes`, which are kept with length 1."""

    def __call__(
        self, compute: Callable[["Slots"], jax.Array], axes: Sequence[int] | None = None
    ) -> jax.Array: ...


class Slots:
    """The slots of a leaf as attributes, beside these read-only values.

    Assigning a slot stores it. Reading it afterwards gives the value as it was stored.

    Attributes:
        param: θ.
        grad: The gradient, which unlike the argument of `step` is never clamped.
        weight_decay: λ, or the float 0 for a leaf without weight decay.
        reduce_sum: `reduce_sum(compute, axes=None)` is the sum of `compute(slots)`, an array of
            the gradient's shape. The axes are kept with length 1. It takes a function so that a
            backend can fuse that into the reduction, and store no temporary.
        reduce_mean_square: The same for the mean of the squared magnitudes.
        reduce_rms: The same for the root mean square, which neither overflows nor underflows.
        has_rounding: Whether any slot is stored in fewer than 32 bits.
        rounding_error: For each slot, the largest relative error of storing it as a float.
    """

    param: jax.Array
    grad: jax.Array
    weight_decay: jax.Array | float
    reduce_sum: Reducer
    reduce_mean_square: Reducer
    reduce_rms: Reducer
    has_rounding: bool
    rounding_error: Mapping[str, float]
    backend: Backend

    def __init__(
        self,
        read_only: Mapping[str, object],
        writable: Mapping[str, jax.Array] | None = None,
        write: Callable[[str, jax.Array], jax.Array] | None = None,
    ) -> None:
        vars(self).update({**read_only, **(writable or {})})
        vars(self).update(_write=write, _writable=set(writable or ()), _assigned=set())

    def __setattr__(self, name: str, value: PyTree) -> None:
        attributes = vars(self)
        if name not in attributes["_writable"]:
            reason = "but may only read it" if name in attributes else "but does not declare it"
            raise AttributeError(f"The rule assigns the slot {name!r} {reason}.")
        if name in attributes["_assigned"]:
            raise AttributeError(f"The rule assigns the slot {name!r} twice in one step.")
        attributes["_assigned"].add(name)
        attributes[name] = attributes["_write"](name, value)

    def __getattr__(self, name: str) -> jax.Array:
        if name == "param":
            raise ValueError(
                "This optimizer needs `params`: call update(gradients, state, params)."
            )
        raise AttributeError(f"The rule reads the slot {name!r} but does not declare it.")

    def freeze(self) -> Self:
        """A copy whose slots are read again from their storage, and ignore assignments."""
        attributes = vars(self)
        stored = attributes["afresh"]()
        values = {
            name: apply_straight_through(getattr(stored, name), attributes[name])
            for name in attributes["_writable"]
        }
        return type(self)(attributes, values, lambda name, _: values[name])
