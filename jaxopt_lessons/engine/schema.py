"""What a rule says about its state, for `convert_state` and `eval_params`."""

import functools
from collections.abc import Callable, Collection, Mapping

import jax
import optax

from jaxopt_lessons.pytree.dataclass import PyTree


class StateSchema:
    """The meaning of a rule's state, beyond the names of its fields. Subclass it to say more.

    Args:
        optax_equivalents: optax's transforms whose `mu` and `nu` have the same meaning. Rules
            that list any refuse each other's state, unless they share one schema.
        requires_count: If false, state without a count may be converted, and starts again at 0.
    """

    is_partitioned_in_optax = False
    """optax implements the rule as a `partition` between several optimizers."""

    def __init__(
        self,
        *optax_equivalents: Callable[[], optax.GradientTransformation],
        requires_count: bool = True,
    ) -> None:
        self.optax_equivalents, self.requires_count = optax_equivalents, requires_count

    @functools.cached_property
    def optax_types(self) -> tuple[type, ...]:
        """The state classes of `optax_equivalents`, not all of which optax exports."""
        return tuple(type(jax.eval_shape(create().init, ())) for create in self.optax_equivalents)

    def import_fields(self, fields: dict[str, PyTree], location: str) -> dict[str, PyTree]:
        """Translate the fields of an old state, which may be optax's. `location` names it."""
        return fields

    def is_placeholder(self, array: jax.Array) -> bool:
        """Whether optax stores `array` for a leaf where this rule stores nothing."""
        return False

    def derive_slots(self, slots: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """From the slots of one leaf, those that the rule stores under other options."""
        return {}

    def get_average_slot(self, fields: Collection[str]) -> str | None:
        """The slot from which `eval_params` computes the weights to evaluate, if there is one."""
        return None

    def compute_average(self, state: PyTree, slot: jax.Array, param: jax.Array) -> jax.Array:
        """One weight to evaluate, from its parameter and the slot of `get_average_slot`."""
        return slot
