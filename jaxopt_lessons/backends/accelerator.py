"""What GPUs and TPUs have in common. It is the whole backend for a TPU."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxopt_lessons.backends.barriers import isolate_scalars_and_integers
from jaxopt_lessons.backends.in_place import SlotView, StepRule, step_in_place
from jaxopt_lessons.backends.one_pass import compute_norm_in_one_pass, split_chunks
from jaxopt_lessons.backends.reference import Axes, Backend, Operand
from jaxopt_lessons.numerics.arithmetic import abs_sq, clamp
from jaxopt_lessons.numerics.norms import ScaledNorm, get_rescaling_factor, select_unit
from jaxopt_lessons.pytree.buffers import can_reshape
from jaxopt_lessons.pytree.dataclass import PyTree


class AcceleratorBackend(Backend):
    """For devices on which arithmetic is cheaper than a pass over memory or a branch."""

    def run_step(
        self, rule: StepRule, grad: jax.Array, slots: SlotView, prepared: PyTree
    ) -> jax.Array:
        # A kernel can overwrite a slot only with a value that depends on it.
        run = step_in_place if rule.step_name == "adan" else super().run_step
        return run(rule, grad, slots, prepared)

    def isolate_pass[Tree](self, inputs: Tree) -> Tree:
        return isolate_scalars_and_integers(inputs)

    isolate_reduction = isolate_pass

    def materialize(self, integers: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(integers)

    def compute_norm(self, operands: Sequence[Operand], axes: Axes, dtype: jnp.dtype) -> ScaledNorm:
        """Sum the squares at three scales in one pass, and select the sum that is in range."""
        if not operands:
            return super().compute_norm(operands, axes, dtype)
        partial_sums = [_sum_squares_at_three_scales(self, x, axes, dtype) for x in operands]
        by_scale = [jnp.concatenate(parts, axis=-1) for parts in zip(*partial_sums, strict=True)]
        # Without the barrier, XLA would sum each part in a kernel of its own.
        unscaled, scaled_down, scaled_up = jax.lax.optimization_barrier(jnp.stack(by_scale)).sum(-1)
        unit = select_unit(unscaled)
        rescaled = jnp.where(unit > 1, scaled_down, scaled_up)
        return ScaledNorm(unit, jnp.where(unit == 1, unscaled, rescaled))

    def compute_rms(self, operand: Operand, like: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        """One evaluation of the operand, so that XLA can join the pass that writes its slots."""
        if not can_reshape(like):  # only plain sums become an all-reduce
            return super().compute_rms(operand, like, axes)
        norm = compute_norm_in_one_pass(self.isolate_reduction(operand).evaluate(), axes)
        return norm.compute_rms(math.prod(like.shape[axis] for axis in axes))


@jax.jit(static_argnums=(0, 2, 3))  # traced once per shape
def _sum_squares_at_three_scales(
    backend: Backend, operand: Operand, axes: Axes, dtype: jnp.dtype
) -> list[jax.Array]:
    """Partial sums along a new last axis, so that one kernel can add those of all leaves."""

    def sum_squares(x: jax.Array) -> jax.Array:
        if axes is None and can_reshape(x):
            return split_chunks(abs_sq(x).ravel()).sum(-1)
        return backend.reduce("sum", abs_sq(x), axes, operand)[..., None]

    # Each scale evaluates the operand again. XLA would store one that three squares share.
    factor = get_rescaling_factor(dtype)
    unscaled, scaled_down, scaled_up = (
        backend.evaluate_scaled(operand, jnp.asarray(scale, dtype), axes)
        for scale in (1, 1 / factor, factor)
    )
    # Where the clamp has an effect, that sum is not selected. It keeps the derivative finite, and
    # stops XLA from squaring the factor.
    return [sum_squares(x) for x in (unscaled, scaled_down, clamp(scaled_up, factor))]
