"""The interface between the mathematics of an optimizer and the engine."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import ClassVar, dataclass_transform

import jax

from jaxopt_lessons.engine.hyperparameters import NonNegative, Scalar
from jaxopt_lessons.engine.schema import StateSchema
from jaxopt_lessons.engine.slots import Slots
from jaxopt_lessons.engine.validation import FieldContainer, canonicalize_fields, register_fields
from jaxopt_lessons.pytree.dataclass import PyTree, static

RULE_CLASSES: dict[str, type["Rule"]] = {}
"""The first subclass of `Rule` defined under each name, by which a pickle refers to it."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of optimizer state that a rule keeps for each parameter.

    Attributes:
        initial: The number that fills it before the first step, or a function from the parameter
            to its initial value. The function may return any shape, or None for no array.
        squared: It averages or sums squared magnitudes. It then stays real for complex
            parameters, and the engine clamps gradients whose square would overflow.
        shared: It is one scalar for the whole tree, which `Rule.prepare` updates.
        exact: It stays float32 or wider, whatever `state_dtype` says.
        momentum: It averages or sums the gradients, and a NaN in it makes the step NaN. This is
            only for speed: it can carry a non-finite gradient, which is then not read again.
        bounded: It averages clamped gradients or their squares, so it cannot overflow. This too
            is only for speed: the engine then does not saturate it.
    """

    initial: Scalar | Callable[[jax.Array], jax.Array | None] = 0.0
    squared: bool = False
    shared: bool = False
    exact: bool = False
    momentum: bool = False
    bounded: bool = False


MEAN = Slot(momentum=True, bounded=True)
"""A moving average of the gradients, in a rule that also keeps their `MEAN_SQUARE`."""

MEAN_SQUARE = Slot(squared=True, bounded=True)
"""A moving average of the squared gradients."""


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
@dataclasses.dataclass(frozen=True)
class Rule(FieldContainer, abc.ABC):
    """An optimizer's mathematics for one array. `from_rule` makes it an optax transform.

    A subclass is a frozen dataclass whose first field is `learning_rate`. A field is one of:

    - A hyperparameter. Callers pass a number, a traced array or a schedule, and the rule sees a
      scalar array. Annotate it `NonNegative`, `Fraction` or `Annotated[Any, Range(low, high)]` to
      have it checked. It takes None only if its annotation ends in `| None`.
    - A `Decay`. Callers pass the same, but the rule sees a `DecayRate`, whose `rate` is the number.
    - A static option, which is never traced. Declare it as `steps: int = static(5)`. Fields
      annotated `bool`, `str`, `tuple`, `Literal` or `Callable` are static anyway, as is an `int`
      field that is given a Python integer.
    - Another rule, for `route` to return.

    Two class attributes describe `step`. `elementwise = True` says that each element's step depends
    on that element alone, so that `packed` may concatenate leaves; subclasses do not inherit it.
    `applies_decay = True` says that `step` uses `slots.weight_decay`, so the engine does not.

    >>> import jax.numpy as jnp
    >>> import jaxopt_lessons as jl
    >>> class Signum(jl.Rule):
    ...     beta: jl.engine.Decay = 0.9
    ...
    ...     def slots(self):
    ...         return {"mu": jl.Slot()}
    ...
    ...     def step(self, grad, slots, t):
    ...         slots.mu = self.beta.average(slots.mu, grad)
    ...         return self.learning_rate * jnp.sign(slots.mu)
    >>> tx = jl.from_rule(Signum(0.25))
    >>> params = jnp.zeros(2)
    >>> print(tx.update(jnp.array([3.0, -7.0]), tx.init(params), params)[0])
    [-0.25  0.25]
    """

    learning_rate: NonNegative
    elementwise = False
    applies_decay = False
    state_schema: ClassVar[StateSchema] = StateSchema()
    step_name: ClassVar[str | None] = None
    """The key under which a backend may have an equivalent form of `step`."""

    def __init_subclass__(cls) -> None:
        attributes = vars(cls)
        cls.elementwise = attributes.get("elementwise", False)
        if "step" in attributes or "step_in_place" in attributes:
            cls.step_name = attributes.get("step_name")
            cls.step_in_place = attributes.get("step_in_place", Rule.step_in_place)  # type: ignore[method-assign]
        unannotated = attributes.keys() - inspect.get_annotations(cls).keys()
        if ignored := sorted(unannotated & {field.name for field in dataclasses.fields(cls)}):
            raise TypeError(f"{cls.__name__}: to change the default of {ignored[0]}, annotate it.")
        dataclasses.dataclass(frozen=True)(cls)
        register_fields(cls)
        RULE_CLASSES.setdefault(cls.__name__, cls)

    def slots(self) -> Mapping[str, Slot]:
        """Declare the state. The names become the fields of the state, after `count`."""
        return {}

    def route(self, name: str, param: jax.ShapeDtypeStruct) -> "Rule":
        """Choose the rule for one leaf, from its dotted path, such as `layers.0.bias`, and shape.

        The rule returned may keep slots of this rule and of the rules in its fields. The state
        has all their fields, with None where a leaf's rule keeps no such array.
        """
        return self

    def for_tree(self, params: PyTree) -> "Rule":
        """Resolve options that depend on the whole tree, such as a mask, before routing."""
        return self

    def check(self, names: Collection[str]) -> None:
        """Raise an error if the options do not fit a tree with these leaves. `init` calls this."""

    def summands(self, grad: jax.Array, slots: Slots, t: jax.Array, /) -> Mapping[str, jax.Array]:
        """Return one leaf's terms of sums over the whole tree, which `prepare` gets.

        `slots` is as in `step`, but holds the old values and cannot be assigned.
        """
        return {}

    def prepare(self, t: jax.Array, shared: Slots) -> PyTree:
        """Compute, once per update, the scalars that `step` gets as its last argument.

        `t` is 1.0 at the first update. `shared` has the shared slots and the sums as attributes.
        """
        return t

    @abc.abstractmethod
    def step(self, grad: jax.Array, slots: Slots, prepared: PyTree, /) -> jax.Array:
        """Assign each slot its new value, at most once, and return Δ for θ ← θ − Δ.

        Every array is float32 or wider. Reading a slot after assigning it gives the new value.
        [`Slots`](#slots) also has the shared slots, θ, λ, and reductions that need no temporary.

        For a reduction that it lacks, take the inputs from a `slots.afresh(**values)` of its own.
        That has the same names, the rule as `rule`, `values`, and `reduce(jnp.add, x, axes)`.
        """

    def step_in_place(self, grad: jax.Array, slots: Slots, prepared: PyTree, /) -> jax.Array:
        """`step`, rearranged to read no slot's old value after assigning its new one.

        The CPU backend calls it, to avoid a temporary, and so do all backends for state of fewer
        than 32 bits. Few rules need it, and a subclass with a new `step` does not inherit it.
        """
        return self.step(grad, slots, prepared)

    def override_weight_decay(self, weight_decay: Scalar | None) -> Scalar | None:
        """λ for the leaves that are routed to this rule, from the optimizer's."""
        return weight_decay

    def __str__(self) -> str:
        """The text that `describe` shows for the leaves of this rule."""
        return type(self).__name__


def canonicalize_rule(rule: Rule) -> Rule:
    """Validate every field of `rule`, and return it as an optimizer stores it."""
    if not isinstance(rule, Rule):
        raise TypeError(f"Expected an instance of a subclass of Rule, got {rule!r}.")
    return canonicalize_fields(rule)


def collect_slots(rule: Rule) -> dict[str, Slot]:
    """The slots of `rule` and of the rules in its fields: one for each field of the state."""
    slots = dict(rule.slots())
    for field in dataclasses.fields(rule):
        if isinstance(nested := getattr(rule, field.name), Rule):
            slots |= {name: x for name, x in collect_slots(nested).items() if name not in slots}
    return slots


def route_leaf(rule: Rule, name: str, leaf: jax.Array | jax.ShapeDtypeStruct) -> Rule:
    """The rule that updates one leaf."""
    routed = rule.route(name, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    if routed is rule:
        return rule
    routed = canonicalize_rule(routed)
    if missing_slots := routed.slots().keys() - collect_slots(rule).keys():
        raise ValueError(
            f"{type(rule).__name__} routes {name!r} to {type(routed).__name__}, whose slot "
            f"{min(missing_slots)!r} it lacks. Store that rule in a field, or declare the slot."
        )
    return routed
