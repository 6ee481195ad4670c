"""The backend for XLA:CPU.

That compiler makes one pass over memory for each output. It stores a value in a temporary if two
outputs share a root or a quotient of it, or if a reduction shares any part of its input. A
parameter-sized temporary costs up to three times the step time, and each override here avoids one.
A branch is cheap on a CPU.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxopt_lessons.backends import stacking
from jaxopt_lessons.backends.barriers import isolate_scalars_and_integers
from jaxopt_lessons.backends.in_place import SlotView, Step, StepRule, step_in_place
from jaxopt_lessons.backends.reference import Axes, Backend, GroupTraits, Operand, Reduction
from jaxopt_lessons.numerics.arithmetic import abs_sq, apply_straight_through
from jaxopt_lessons.numerics.dtypes import cast_to_precision, is_low_precision, is_trainable
from jaxopt_lessons.numerics.norms import ScaledNorm, is_sum_in_range, select_unit
from jaxopt_lessons.pytree.buffers import concatenate_small_leaves
from jaxopt_lessons.pytree.dataclass import PyTree

_MIN_SIZE_TO_BRANCH = 4096  # below this, a second pass costs less than a branch
# Three row blocks save a third of a symmetric product. Short blocks multiply slowly.
_MAX_ROW_BLOCKS, _MIN_BLOCK_ROWS = 3, 128


class CpuBackend(Backend):
    """Avoids temporaries, and skips work behind branches."""

    precomputes_pairs = True

    def run_step(
        self, rule: StepRule, grad: jax.Array, slots: SlotView, prepared: PyTree
    ) -> jax.Array:
        return _STEPS.get(rule.step_name, step_in_place)(rule, grad, slots, prepared)

    def update_group[Context, Leaf, Result](
        self,
        update: Callable[[Context, Leaf], Result],
        context: Context,
        leaves: Sequence[Leaf],
        traits: GroupTraits,
    ) -> list[Result]:
        if stacking.should_stack(leaves, traits):
            return stacking.update_in_stacks(update, context, leaves)
        return super().update_group(update, context, leaves, traits)

    def isolate_pass[Tree](self, inputs: Tree) -> Tree:
        return isolate_scalars_and_integers(inputs)

    def isolate_reduction[Tree](self, inputs: Tree) -> Tree:
        # XLA fuses the input into a reduction only if no conversion or broadcast on the way has
        # another consumer.
        return jax.lax.optimization_barrier(inputs)

    def materialize(self, integers: jax.Array) -> jax.Array:
        # XLA never duplicates a division, and the barrier hides that the divisor is 1.
        return jax.lax.div(integers, jax.lax.optimization_barrier(integers.dtype.type(1)))

    def materialize_slot(self, finite_value: jax.Array) -> jax.Array:
        # XLA does not duplicate an operation on two full arrays, as it would a clamp.
        return finite_value + (finite_value - finite_value).real

    def order_after[Tree](self, values: Tree, dependency: Callable[[], jax.Array]) -> Tree:
        # Without this order, XLA copies a slot that one pass reads and another overwrites.
        after = jax.lax.stop_gradient(dependency())
        return jax.tree.map(
            lambda x: x + 0 * after.astype(x.dtype) if _is_float_array(x) else x, values
        )

    def reduce(self, reduction: Reduction, x: jax.Array, axes: Axes, operand: Operand) -> jax.Array:
        if not operand.reads_quantized or axes == () or not x.ndim:
            return super().reduce(reduction, x, axes, operand)
        # XLA's library reductions cannot read 8-bit codes, so it would store the dequantized
        # array. It does not for a reduction with two results, so the last axis gets a second one.
        last_axis = x.ndim - 1 if axes is None else max(axes)
        combine = jnp.add if reduction == "sum" else jnp.maximum
        values = jax.lax.stop_gradient(x)
        rows, has_nan = jax.lax.reduce(
            (values, jnp.isnan(values)),
            (x.dtype.type(0), False),
            lambda a, b: (combine(a[0], b[0]), a[1] | b[1]),
            [last_axis],
        )
        rows = jnp.expand_dims(jnp.where(has_nan, jnp.nan, rows), last_axis)
        rows = apply_straight_through(rows, super().reduce(reduction, x, (last_axis,), operand))
        return super().reduce(reduction, rows, axes, operand)

    def sum_elements(self, operand: Operand, axes: Axes) -> jax.Array:
        return super().sum_elements(self.isolate_reduction(operand), axes)

    def compute_norm(self, operands: Sequence[Operand], axes: Axes, dtype: jnp.dtype) -> ScaledNorm:
        """Sum the unscaled squares. Only if that is out of range, scale and sum again."""
        sums = [_sum_unscaled_squares(self, x, axes, dtype) for x in operands]
        total = sum(sums, jnp.zeros([], dtype))

        def rescale() -> ScaledNorm:
            unit = select_unit(total)
            pairs = zip(operands, sums, strict=True)
            rescaled = (_sum_rescaled_squares(self, x, axes, unit, first) for x, first in pairs)
            return ScaledNorm(unit, sum(rescaled, jnp.zeros([], dtype)))

        unscaled = ScaledNorm(jnp.ones_like(total), total)
        return jax.lax.cond(is_sum_in_range(total).all(), lambda: unscaled, rescale)

    def compute_rms(self, operand: Operand, like: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        if like.size < _MIN_SIZE_TO_BRANCH:
            return Backend().compute_rms(operand, like, axes)
        return super().compute_rms(operand, like, axes)

    def compute_global_norm(self, arrays: Sequence[jax.Array]) -> ScaledNorm:
        return super().compute_global_norm(concatenate_small_leaves(arrays))

    def count_row_blocks(self, row_count: int) -> int:
        return min(_MAX_ROW_BLOCKS, max(1, row_count // _MIN_BLOCK_ROWS))

    def limit_temporaries(
        self, function: Callable[[jax.Array], jax.Array], x: jax.Array, is_zero: jax.Array
    ) -> jax.Array:
        # The temporaries of a branch can be reused for the next leaf.
        return jax.lax.cond(is_zero, lambda zeros: zeros, function, x)


def _is_float_array(x: object) -> bool:
    return isinstance(x, jax.Array) and is_trainable(x.dtype)


@jax.jit(static_argnums=(0, 2, 3))  # traced once per shape
def _sum_unscaled_squares(
    backend: CpuBackend, operand: Operand, axes: Axes, dtype: jnp.dtype
) -> jax.Array:
    is_stored = operand.function is jnp.asarray and not is_low_precision(operand.arguments[0].dtype)
    x = (operand if is_stored else backend.isolate_reduction(operand)).evaluate()
    return backend.reduce("sum", abs_sq(cast_to_precision(x, dtype)), axes, operand)


@jax.jit(static_argnums=(0, 2))
def _sum_rescaled_squares(
    backend: CpuBackend, operand: Operand, axes: Axes, unit: jax.Array, unscaled_sum: jax.Array
) -> jax.Array:
    # Each operand gets its own scale, or XLA would broadcast the common one into a temporary.
    scale = jnp.where(jnp.isnan(unscaled_sum), unscaled_sum, 1 / unit)
    return backend.sum_squares(operand, scale, axes)


def _step_twice(rule: StepRule, grad: jax.Array, slots: SlotView, prepared: PyTree) -> jax.Array:
    """Run a step for its slots and again for Δ, so that they do not share a quotient."""
    rule.step(grad, slots, prepared)
    return rule.step(grad, slots.freeze(), prepared)


def _step_rmsprop(rule: PyTree, grad: jax.Array, slots: SlotView, t: jax.Array) -> jax.Array:
    shares_quotient = rule.nesterov and rule.momentum is not None
    return (_step_twice if shares_quotient else step_in_place)(rule, grad, slots, t)


def _step_schedule_free(
    rule: PyTree, grad: jax.Array, slots: SlotView, prepared: PyTree
) -> jax.Array:
    return (step_in_place if rule.keep_average else _step_twice)(rule, grad, slots, prepared)


_STEPS: dict[str | None, Step] = {
    "rmsprop": _step_rmsprop,
    "schedule_free_adamw": _step_schedule_free,
}
