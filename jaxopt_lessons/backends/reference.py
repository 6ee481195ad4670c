"""The operations that a backend provides, each in its plainest form."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxopt_lessons.backends.closures import convert_closure
from jaxopt_lessons.backends.in_place import SlotView, StepRule, step_in_place
from jaxopt_lessons.numerics.arithmetic import abs_sq
from jaxopt_lessons.numerics.dtypes import cast_to_precision, get_compute_dtype
from jaxopt_lessons.numerics.noise import Seeds, compute_seed
from jaxopt_lessons.numerics.norms import ScaledNorm, compute_unit
from jaxopt_lessons.numerics.quantization import compute_scales
from jaxopt_lessons.pytree.buffers import Shape, split_buffer
from jaxopt_lessons.pytree.dataclass import PyTree, pytree_dataclass, static

type Axes = tuple[int, ...] | None
type Reduction = Literal["sum", "max"]


@pytree_dataclass
class Operand:
    """The input of a reduction, as a function that a backend may evaluate again in each pass."""

    arguments: Sequence[jax.Array]
    function: Callable[..., jax.Array] = static(default=jnp.asarray)
    reads_quantized: bool = static(default=False)

    @classmethod
    def capture(cls, compute: Callable[[], jax.Array], reads_quantized: bool) -> Self:
        function, arguments = convert_closure(compute)
        return cls(arguments, function, reads_quantized)

    def evaluate(self) -> jax.Array:
        return self.function(*self.arguments)


class GroupTraits(NamedTuple):
    """What a backend needs to know of a group of leaves, beyond their shape and dtypes."""

    is_elementwise: bool
    has_noise: bool
    tree_leaf_count: int


@dataclasses.dataclass(frozen=True)
class Backend:
    """The reference backend, and the base class of the others.

    An override may change the order of operations and what is stored between them, never the
    mathematics. A backend is hashable, so that it can be a static argument of `jit`.
    """

    precomputes_pairs = False
    """Whether the two slots that `packed` stores in one array get a pass of their own."""

    # Steps.

    def run_step(
        self, rule: StepRule, grad: jax.Array, slots: SlotView, prepared: PyTree
    ) -> jax.Array:
        """Run the step of a rule for one leaf."""
        # The two forms see different rounding noise, so all backends use one on rounded state.
        if slots.has_rounding:
            return step_in_place(rule, grad, slots, prepared)
        return rule.step(grad, slots, prepared)

    def update_group[Context, Leaf, Result](
        self,
        update: Callable[[Context, Leaf], Result],
        context: Context,
        leaves: Sequence[Leaf],
        traits: GroupTraits,
    ) -> list[Result]:
        """`update` for each of `leaves`, which have equal shapes, dtypes and shardings."""
        return [update(context, leaf) for leaf in leaves]

    def split_updates(self, buffer: jax.Array, shapes: tuple[Shape, ...]) -> list[jax.Array]:
        """Split the updates of concatenated leaves."""
        return split_buffer(buffer, shapes)

    def compute_seeds(self, count: jax.Array) -> Seeds:
        """The seeds of the rounding noise after `count` updates."""
        return Seeds(count, *(self.materialize(compute_seed(x)) for x in (count, count >> 8)))

    def compute_scales(
        self, arrays: Sequence[jax.Array], grid_shape: Shape, nonfinite_source: jax.Array
    ) -> list[jax.Array]:
        """The scales with which to quantize `arrays`."""
        return [self.materialize(x) for x in compute_scales(arrays, grid_shape, nonfinite_source)]

    # Hints to the compiler. Each returns the value of its first argument.

    def isolate_pass[Tree](self, inputs: Tree) -> Tree:
        """Keep a pass over memory from sharing intermediate values with another pass."""
        return inputs

    def isolate_reduction[Tree](self, inputs: Tree) -> Tree:
        """Keep a reduction from sharing intermediate values with any other computation."""
        return inputs

    def materialize(self, integers: jax.Array) -> jax.Array:
        """Have a small array of unsigned integers computed once, and not by each consumer."""
        return integers

    def materialize_slot(self, finite_value: jax.Array) -> jax.Array:
        """Have the consumers of a saturated slot read it from memory, and not recompute it."""
        return finite_value

    def order_after[Tree](self, values: Tree, dependency: Callable[[], jax.Array]) -> Tree:
        """Schedule the consumers of `values` after `dependency`, which must broadcast to them."""
        return values

    # Reductions. The reduced axes are kept with length 1, unless `axes` is None.

    def reduce(self, reduction: Reduction, x: jax.Array, axes: Axes, operand: Operand) -> jax.Array:
        """Sum `x`, which is computed from `operand`, or take its maximum, which is at least 0."""
        keepdims = axes is not None
        if reduction == "sum":
            return x.sum(axes, keepdims=keepdims)
        return x.max(axes, keepdims=keepdims, initial=0)

    def sum_elements(self, operand: Operand, axes: Axes) -> jax.Array:
        """Σ x."""
        return self.reduce("sum", operand.evaluate(), axes, operand)

    def sum_squares(self, operand: Operand, scale: jax.Array, axes: Axes) -> jax.Array:
        """Σ |scale·x|², in the precision of `scale`."""
        return self.reduce("sum", abs_sq(self.evaluate_scaled(operand, scale, axes)), axes, operand)

    def evaluate_scaled(self, operand: Operand, scale: jax.Array, axes: Axes) -> jax.Array:
        """scale·x, isolated for a reduction over `axes`."""
        # A shape that depends on `axes` keeps it apart from a reduction over other axes.
        tagged = jax.lax.expand_dims(scale, range(sum(axes or ())))
        operand, tagged = self.isolate_reduction((operand, tagged))
        return cast_to_precision(operand.evaluate(), scale.dtype) * tagged.reshape(scale.shape)

    def compute_norm(self, operands: Sequence[Operand], axes: Axes, dtype: jnp.dtype) -> ScaledNorm:
        """The joint norm of `operands` in the real `dtype`. Here, relative to their maximum."""
        maxima = (
            self.reduce("max", jnp.abs(self.isolate_reduction(x).evaluate()), axes, x).astype(dtype)
            for x in operands
        )
        unit = compute_unit(functools.reduce(jnp.maximum, maxima, jnp.zeros([], dtype)))

        def sum_relative_squares(operand: Operand) -> jax.Array:
            # The floor squares to 0. It stops XLA from rewriting (x / unit)² as x² / unit².
            x = jnp.abs(self.evaluate_scaled(operand, 1 / unit, axes))
            x = jnp.maximum(x, jnp.finfo(dtype).smallest_normal)
            return self.reduce("sum", x * x, axes, operand)

        sums = map(sum_relative_squares, operands)
        return ScaledNorm(unit, sum(sums, jnp.zeros([], dtype)))

    def compute_rms(self, operand: Operand, like: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        """The root mean square of an operand that has the shape and the precision of `like`."""
        norm = self.compute_norm([operand], axes, get_compute_dtype(like.dtype))
        return norm.compute_rms(math.prod(like.shape[axis] for axis in axes))

    def compute_global_norm(self, arrays: Sequence[jax.Array]) -> ScaledNorm:
        """The joint norm of `arrays`, in float32 or wider."""
        dtype = get_compute_dtype(*(x.dtype for x in arrays))
        return self.compute_norm([Operand([x]) for x in arrays], None, dtype)

    # Matrices.

    def count_row_blocks(self, row_count: int) -> int:
        """Into how many blocks of rows to split a symmetric product, to skip its lower half."""
        return 1

    def limit_temporaries(
        self, function: Callable[[jax.Array], jax.Array], x: jax.Array, is_zero: jax.Array
    ) -> jax.Array:
        """`function(x)` for a function with large temporaries that maps 0 to 0."""
        return function(x)
