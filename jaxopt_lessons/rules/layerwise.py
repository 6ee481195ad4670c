"""What the rules that take a norm of each layer share: the layer axis and the trust ratio."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_lessons.engine import Mask, Rule, Slots, static
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.masks import MaskFunction, canonicalize_mask, get_excluded_paths
from jaxopt_lessons.pytree.paths import get_leaf_name
from jaxopt_lessons.pytree.patterns import PerLeafOption

LayerAxis = (
    int | Mapping[str, int | None] | Callable[[str, jax.ShapeDtypeStruct], int | None] | None
)


class LayerwiseRule(Rule):
    """A rule that takes norms: over a whole leaf, or over each layer of a stack."""

    _: dataclasses.KW_ONLY
    layer_axis: PerLeafOption[int] | None = static(default=None)
    axis: int | None = static(default=None)  # the layer axis of one leaf, which `route` sets

    def check(self, names: Collection[str]) -> None:
        if self.layer_axis is not None:
            self.layer_axis.check_patterns(names)

    def route(self, name: str, param: jax.ShapeDtypeStruct) -> Rule:
        axis = get_layer_axis(self.layer_axis, name, param)
        return self if axis is None else dataclasses.replace(self, axis=axis)

    def get_reduction_axes(self, ndim: int) -> list[int]:
        """The axes of one layer."""
        return [axis for axis in range(ndim) if axis != self.axis]

    def compute_rms(self, slots: Slots, compute: Callable[[Slots], jax.Array]) -> jax.Array:
        """The root mean square of each layer of `compute(slots)`, shaped to broadcast."""
        return slots.reduce_rms(compute, self.get_reduction_axes(slots.grad.ndim))

    def compute_parameter_scale(self, slots: Slots) -> jax.Array:
        """The root mean square of each layer's weights."""
        return self.compute_rms(slots, lambda leaf: leaf.param)


class TrustRatioRule(LayerwiseRule):
    """A rule that gives each layer's step the norm of its weights, times the learning rate."""

    applies_decay = True

    _: dataclasses.KW_ONLY
    trust_ratio_mask: MaskFunction | None = static(default=None)
    excluded_names: frozenset[str] = static(default=frozenset())
    uses_trust_ratio: bool = True

    def for_tree(self, params: PyTree) -> Rule:
        paths = get_excluded_paths(self.trust_ratio_mask, params, "trust_ratio_mask")
        return dataclasses.replace(self, excluded_names=frozenset(map(get_leaf_name, paths)))

    def route(self, name: str, param: jax.ShapeDtypeStruct) -> Rule:
        if name in self.excluded_names:
            return dataclasses.replace(self, uses_trust_ratio=False)
        return super().route(name, param)

    def apply_trust_ratio(
        self, u: jax.Array, u_rms: jax.Array, slots: Slots, gain: ArrayLike = 1, eps: ArrayLike = 0
    ) -> jax.Array:
        """gain·u·‖θ‖ / (‖u‖ + ε), or u if either norm is 0."""
        param_rms = self.compute_parameter_scale(slots)
        layer_size = math.prod(u.shape[axis] for axis in self.get_reduction_axes(u.ndim)) or 1
        is_zero = (param_rms == 0) | (u_rms == 0)
        divisor = jnp.where(is_zero, 1, u_rms + eps / layer_size**0.5)
        # The ratio itself could overflow.
        return u * (1 / divisor) * jnp.where(is_zero, 1, gain * param_rms)


def parse_layer_axis(owner: str, layer_axis: LayerAxis) -> PerLeafOption[int] | None:
    """A factory's `layer_axis` as a rule stores it."""
    return None if layer_axis is None else PerLeafOption.parse(f"{owner}: layer_axis", layer_axis)


def get_layer_axis(
    layer_axis: PerLeafOption[int] | None, name: str, leaf: jax.ShapeDtypeStruct
) -> int | None:
    """The non-negative axis along which a leaf stacks layers, or None."""
    if layer_axis is None or (axis := layer_axis.get_value(name, leaf)) is None:
        return None
    if isinstance(axis, bool) or not isinstance(axis, int) or not -leaf.ndim <= axis < leaf.ndim:
        raise ValueError(
            f"{layer_axis.label} is {axis!r} for {name!r}, which has shape {leaf.shape}. Give it "
            "for the stacked leaves alone, as in layer_axis={'blocks.*': 0}."
        )
    return axis % leaf.ndim


def canonicalize_trust_ratio_mask(mask: Mask) -> MaskFunction | None:
    """A factory's `trust_ratio_mask` as a rule stores it."""
    return None if mask is True else canonicalize_mask(mask, "trust_ratio_mask")
