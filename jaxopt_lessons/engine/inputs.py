"""The inputs of one leaf's update: as they are stored, and as its rule sees them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_tuple

from jaxopt_lessons.backends.reference import Backend, Operand
from jaxopt_lessons.engine.hyperparameters import Scalar
from jaxopt_lessons.engine.rule import Rule
from jaxopt_lessons.engine.slots import Slots
from jaxopt_lessons.engine.transform import UpdateOptions
from jaxopt_lessons.numerics import dtypes
from jaxopt_lessons.numerics.arithmetic import clamp, clamp_cotangent_at_zero
from jaxopt_lessons.numerics.noise import Seeds
from jaxopt_lessons.numerics.quantization import is_quantized
from jaxopt_lessons.numerics.storage import StoredSlot, get_storage, is_rounded
from jaxopt_lessons.pytree.dataclass import PyTree, pytree_dataclass, static

type Compute = Callable[[Slots], jax.Array]


@pytree_dataclass
class Settings:
    """A rule, and the options of `from_rule` that its steps depend on."""

    rule: Rule
    weight_decay: Scalar | None
    decoupled_weight_decay: bool = static()
    stochastic_rounding: bool = static()
    descend: bool = static()


@pytree_dataclass
class StepContext:
    """What the leaves of one group share during one update.

    Attributes:
        seeds: None if no leaf needs rounding noise.
        shared: The shared slots.
        prepared: The result of `Rule.prepare`.
    """

    settings: Settings
    options: UpdateOptions
    seeds: Seeds | None
    shared: Mapping[str, jax.Array]
    prepared: PyTree
    backend: Backend = static()


@pytree_dataclass
class Leaf:
    """The arrays of one parameter, as they are stored. Each one that is rounded has a salt."""

    grad: jax.Array
    param: jax.Array | None
    slots: Mapping[str, StoredSlot]
    salts: Mapping[str, PyTree]


class LeafInputs:
    """A leaf and its hyperparameters in the compute dtype, which is float32 or wider."""

    def __init__(self, context: StepContext, leaf: Leaf) -> None:
        self.context, self.leaf, self.backend = context, leaf, context.backend
        self.compute_dtype = dtypes.get_compute_dtype(*(x.dtype for x in jax.tree.leaves(leaf)))
        grad = context.options.scale_gradients(leaf.grad)
        self.settings, self.shared, self.prepared, self.grad, self.param = jax.tree.map(
            lambda x: dtypes.cast_to_precision(jnp.asarray(x), self.compute_dtype),
            (context.settings, context.shared, context.prepared, grad, leaf.param),
        )
        self.rule: Rule = self.settings.rule
        self.specs = self.rule.slots()
        self.storages = {name: get_storage(x) for name, x in leaf.slots.items()}
        self.slots = {
            name: self.storages[name].read(x, self.compute_dtype) for name, x in leaf.slots.items()
        }

    @property
    def engine_decay(self) -> jax.Array | None:
        """λ, if the engine applies it and not the rule."""
        return None if self.rule.applies_decay else self.settings.weight_decay

    @functools.cached_property
    def unclamped_grad(self) -> jax.Array:
        """The gradient with coupled weight decay."""
        grad = self.grad
        if self.engine_decay is not None and not self.settings.decoupled_weight_decay:
            grad = grad + self.engine_decay * self.param
        if not any(self.specs[name].squared for name in self.slots):
            return grad
        momenta = (x for name, x in self.slots.items() if self.specs[name].momentum)
        return clamp_cotangent_at_zero(grad, next(momenta, grad))

    def compute_clamped_grad(self) -> jax.Array:
        """`unclamped_grad`, clamped so that the rule can square it."""
        limits = [self.storages[name].max_value for name in self.slots if self.specs[name].squared]
        if not limits:
            return self.unclamped_grad
        # Clamping the gradient, and not its square, keeps their ratio and so the step's length.
        # The quarter leaves range for the square of a difference.
        return clamp(self.unclamped_grad, min(limits) ** 0.5 / 4)

    def get_values(self) -> dict[str, object]:
        """The attributes of `Slots` that are neither slots nor reductions."""
        weight_decay = self.settings.weight_decay
        return {
            **({} if self.param is None else {"param": self.param}),
            "grad": self.unclamped_grad,
            "weight_decay": 0.0 if weight_decay is None else weight_decay,
            "has_rounding": any(map(is_rounded, self.leaf.slots.values())),
            "rounding_error": {name: x.rounding_error for name, x in self.storages.items()},
            "backend": self.backend,
            **self.shared,
        }

    def create_view(
        self,
        stored: Mapping[str, StoredSlot],
        write: Callable[[str, jax.Array], jax.Array] | None = None,
    ) -> Slots:
        """The `slots` of a rule, which are read-only without `write`.

        Its reductions read the slots from `stored`, which `write` must keep up to date.
        """
        reductions = _Reductions(self, stored)
        names = "reduce_sum", "reduce_mean_square", "reduce_rms", "afresh"
        read_only = {name: getattr(reductions, name) for name in names} | self.get_values()
        return Slots(read_only, self.slots, write) if write else Slots(read_only | self.slots)


@dataclasses.dataclass(frozen=True)
class _Reductions:
    """The reductions of `Slots`. Each reads its inputs from their storage, through the backend."""

    inputs: LeafInputs
    stored: Mapping[str, StoredSlot]

    def reduce_sum(self, compute: Compute, axes: Sequence[int] | None = None) -> jax.Array:
        return self.inputs.backend.sum_elements(self._capture(compute), self._get_axes(axes))

    def reduce_mean_square(self, compute: Compute, axes: Sequence[int] | None = None) -> jax.Array:
        inputs, axes = self.inputs, self._get_axes(axes)
        count = math.prod(inputs.grad.shape[axis] for axis in axes)
        scale = jnp.asarray(max(count, 1) ** -0.5, inputs.compute_dtype)  # keeps the sum in range
        return inputs.backend.sum_squares(self._capture(compute), scale, axes)

    def reduce_rms(self, compute: Compute, axes: Sequence[int] | None = None) -> jax.Array:
        operand = self._capture(compute)
        return self.inputs.backend.compute_rms(operand, self.inputs.grad, self._get_axes(axes))

    def afresh(self, /, **values: PyTree) -> Slots:
        backend, operand = self.inputs.backend, Operand([], reads_quantized=self._is_quantized)
        context, leaf, values = backend.isolate_reduction((self.inputs.context, self._leaf, values))
        inputs = LeafInputs(context, leaf)

        def reduce(combine: object, x: jax.Array, axes: Sequence[int] | None = None) -> jax.Array:
            axes = tuple(range(x.ndim) if axes is None else axes)
            return backend.reduce("sum" if combine is jnp.add else "max", x, axes, operand)

        extra = {"rule": inputs.rule, "grad": inputs.unclamped_grad, "reduce": reduce}
        return Slots(inputs.get_values() | inputs.slots | extra | values)

    @property
    def _leaf(self) -> Leaf:
        return dataclasses.replace(self.inputs.leaf, slots=dict(self.stored), salts={})

    @property
    def _is_quantized(self) -> bool:
        return any(map(is_quantized, self.stored.values()))

    def _get_axes(self, axes: Sequence[int] | None) -> tuple[int, ...]:
        ndim = self.inputs.grad.ndim
        return tuple(range(ndim)) if axes is None else normalize_axis_tuple(axes, ndim)

    def _capture(self, compute: Compute) -> Operand:
        def evaluate() -> jax.Array:
            inputs = LeafInputs(self.inputs.context, self._leaf)
            array = compute(Slots(inputs.get_values() | inputs.slots))
            if array.shape != inputs.grad.shape:
                raise ValueError(
                    f"{type(inputs.rule).__name__} reduces an array of shape {array.shape} through "
                    f"`slots`, which takes only the shape of the gradient, {inputs.grad.shape}."
                )
            return array

        return Operand.capture(evaluate, self._is_quantized)
