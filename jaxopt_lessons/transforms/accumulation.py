"""`MultiSteps`: one update from the gradients of several steps."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from jaxopt_lessons.engine.hyperparameters import Schedule, validate_integer
from jaxopt_lessons.engine.optimizer import DType
from jaxopt_lessons.engine.state import create_zeros
from jaxopt_lessons.engine.transform import (
    FusingTransform,
    Transform,
    UpdateOptions,
    UpdateResult,
    as_optax,
    canonicalize_transform,
    from_optax,
    init_upcast,
    update_inner,
    zero_unless,
)
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.numerics.dtypes import is_trainable, upcast_tree, validate_state_dtype
from jaxopt_lessons.pytree.checks import check_shapes, check_state_type, flatten_up_to
from jaxopt_lessons.pytree.dataclass import MaybeStatic, PyTree, is_none, pytree_dataclass, static
from jaxopt_lessons.transforms.precision import allows_stochastic_rounding, downcast_updates

ShouldSkip = Callable[[optax.Updates, jax.Array, optax.Params], tuple[jax.Array, PyTree]]


class MultiStepsTransform(optax.GradientTransformationExtraArgs):
    """What `MultiSteps` returns: a transform that also has the methods of optax's class."""

    __slots__ = ()

    @property
    def inner_opt(self) -> Transform:
        """The transform that gets the accumulated gradients."""
        return cast(_Accumulation, from_optax(self)).inner.unwrap()

    def has_updated(self, state: optax.MultiStepsState) -> jax.Array:
        """Whether the last step completed an update."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> Transform:
        """This same transform."""
        return self


def MultiSteps(
    opt: optax.GradientTransformation,
    every_k_schedule: int | Schedule,
    use_grad_mean: bool = True,
    should_skip_update_fn: ShouldSkip | None = None,
    accumulator_dtype: DType = jnp.float32,
) -> MultiStepsTransform:
    """Gradient accumulation: `opt` updates at every k-th step, and other steps' updates are 0.

    `opt` runs only when it is due. As in `chain`, it runs in float32, and its result is rounded
    once. It gets the extra arguments of the last of the k steps.

    State: optax's `MultiStepsState`. `gradient_step` counts updates and `mini_step` the gradients
    in `acc_grads`. While that is 0, `acc_grads` is scratch space, and holds no gradient.

    Args:
        every_k_schedule: k, or a function from the number of updates so far to k.
        use_grad_mean: If false, `opt` gets the gradients' sum in place of their mean.
        should_skip_update_fn: A test such as `optax.skip_not_finite`. A step that fails it is left
            out, and does not count towards k.
        accumulator_dtype: The dtype of the sums. They are float64 for float64 weights.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.MultiSteps(jl.sgd(1.0), 2), jnp.zeros(())
    >>> first, state = tx.update(jnp.array(1.0), tx.init(params), params)
    >>> second, state = tx.update(jnp.array(4.0), state, params)
    >>> float(first), float(second), bool(tx.has_updated(state))
    (0.0, -2.5, True)
    """
    if not callable(every_k_schedule):
        every_k_schedule = validate_integer("MultiSteps: every_k_schedule", every_k_schedule, 1)
    if not (should_skip_update_fn is None or callable(should_skip_update_fn)):
        raise TypeError(
            f"MultiSteps: should_skip_update_fn must be a function, got {should_skip_update_fn!r}."
        )
    accumulation = _Accumulation(
        canonicalize_transform("MultiSteps: opt", opt),
        MaybeStatic.wrap(every_k_schedule),
        validate_argument("MultiSteps: use_grad_mean", use_grad_mean),
        should_skip_update_fn,
        validate_state_dtype("MultiSteps: accumulator_dtype", accumulator_dtype, squared=False),
        allows_stochastic_rounding(opt),
    )
    return MultiStepsTransform(*as_optax(accumulation))


@pytree_dataclass
class _Accumulation(FusingTransform):
    inner: MaybeStatic[Transform]
    every_k: MaybeStatic[int | Schedule]
    use_grad_mean: bool = static()
    should_skip: ShouldSkip | None = static()
    dtype: str | None = static()
    stochastic_rounding: bool = static()
    init_needs_upcast = False

    def init(self, params: optax.Params) -> optax.MultiStepsState:
        sums = create_zeros(params, None if self.dtype == "float32" else self.dtype)
        mini_step, gradient_step = (jnp.zeros([], jnp.int32) for _ in range(2))
        _, skip_state = self._call_should_skip(sums, gradient_step, params)
        inner_state = init_upcast(self.inner.unwrap(), params)
        return optax.MultiStepsState(mini_step, gradient_step, inner_state, sums, skip_state)

    @jax.numpy_dtype_promotion("standard")
    def update_with(
        self,
        options: UpdateOptions,
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        /,
        **extra: PyTree,
    ) -> UpdateResult:
        check_state_type(state, optax.MultiStepsState, gradients)
        gradients = options.scale_gradients(gradients)
        is_skipped, skip_state = self._call_should_skip(gradients, state.gradient_step, params)
        skip_state = options.select(skip_state, state.skip_state)
        should_add = (options if is_skipped is None else options.require(~is_skipped)).should_apply
        sums = _accumulate_tree(
            state.acc_grads, gradients, state.mini_step, should_add, self.use_grad_mean
        )

        k = self.every_k.unwrap()
        mini_step = state.mini_step + (1 if should_add is None else should_add)
        is_due = mini_step >= (k(state.gradient_step) if callable(k) else k)
        is_due = is_due if should_add is None else is_due & should_add
        count = jnp.where(is_due, optax.safe_increment(state.gradient_step), state.gradient_step)

        def run_inner(sums: PyTree, inner_state: optax.OptState) -> UpdateResult:
            totals = jax.tree.map(
                lambda grad, total: total if _is_accumulated(grad) else grad,
                gradients,
                sums,
                is_leaf=is_none,
            )
            updates, inner_state = update_inner(
                self.inner.unwrap(),
                UpdateOptions(upcast=True),
                totals,
                inner_state,
                params,
                **extra,
            )
            if not options.upcast:
                seed = count if self.stochastic_rounding else None
                updates = downcast_updates(updates, gradients, params, seed)
            return updates, inner_state

        updates, sums, inner_state = _run_if_due(is_due, run_inner, sums, state.inner_opt_state)
        mini_step = jnp.where(is_due, 0, mini_step)
        return updates, type(state)(mini_step, count, inner_state, sums, skip_state)

    def get_stochastic_rounding(self) -> bool:
        return self.stochastic_rounding

    def _call_should_skip(
        self, gradients: optax.Updates, gradient_step: jax.Array, params: optax.Params
    ) -> tuple[jax.Array | None, PyTree]:
        if self.should_skip is None:
            return None, ()
        with jax.numpy_dtype_promotion("standard"):  # optax's functions sum booleans
            is_skipped, skip_state = self.should_skip(upcast_tree(gradients), gradient_step, params)
        if (jnp.result_type(is_skipped), jnp.shape(is_skipped)) != (bool, ()):
            raise ValueError(
                "MultiSteps: should_skip_update_fn must return one boolean, "
                f"got {jax.typeof(is_skipped)}."
            )
        return jnp.asarray(is_skipped), skip_state


def _is_accumulated(grad: jax.Array | None) -> bool:
    """None, and the gradient of an integer leaf, are passed to the inner transform unchanged."""
    return grad is not None and is_trainable(jax.typeof(grad).dtype)


@jax.jit(static_argnums=4)  # one dispatch, even if the caller does not jit
def _accumulate_tree(
    sums: PyTree,
    gradients: optax.Updates,
    accumulated_count: jax.Array,
    should_add: jax.Array | None,
    use_mean: bool,
) -> PyTree:
    """Add `gradients` to the sum or the mean of `accumulated_count` earlier ones."""
    flatten_up_to(gradients, "state.acc_grads", sums)

    def accumulate_subtree(path: KeyPath, grad: PyTree, subtree: PyTree) -> PyTree:
        if not _is_accumulated(grad):
            grad = jnp.zeros([])
        elif subtree is not None:
            check_shapes(path, {"the gradient": grad, "state.acc_grads": subtree})
        return jax.tree.map(
            lambda x: _accumulate_leaf(x, grad, accumulated_count, should_add, use_mean), subtree
        )

    return jax.tree.map_with_path(accumulate_subtree, gradients, sums, is_leaf=is_none)


@jax.jit(static_argnums=4)  # traced once per shape
def _accumulate_leaf(
    total: jax.Array,
    grad: jax.Array,
    accumulated_count: jax.Array,
    should_add: jax.Array | None,
    use_mean: bool,
) -> jax.Array:
    if not is_trainable(total.dtype):
        return total
    old, grad = jnp.where(accumulated_count == 0, 0, upcast_tree(total)), upcast_tree(grad)
    new = old + (grad - old) / (accumulated_count + 1) if use_mean else old + grad
    new = new.astype(total.dtype)
    return new if should_add is None else jnp.where(should_add, new, total)


def _run_if_due(
    is_due: jax.Array,
    run_inner: Callable[[PyTree, optax.OptState], UpdateResult],
    sums: PyTree,
    state: optax.OptState,
) -> tuple[optax.Updates, PyTree, optax.OptState]:
    """The updates, the sums and the inner state, after `run_inner` if it is due.

    Each output of a branch needs a buffer. The sums are not needed once `run_inner` has read them,
    so the updates reuse their buffers, and there is no temporary.
    """
    is_traced = isinstance(is_due, jax.core.Tracer)
    if not is_traced and is_due:  # without jit, `cond` would compile at each call
        updates, state = run_inner(sums, state)
        return updates, sums, state
    template = jax.eval_shape(run_inner, sums, state)[0]
    sums_by_path = dict(jax.tree.leaves_with_path(sums))
    reused = {
        path: sums_by_path[path]
        for path, update in jax.tree.leaves_with_path(template)
        if path in sums_by_path and _can_store(sums_by_path[path], update)
    }
    buffers = jax.tree.map_with_path(
        lambda path, x: reused[path] if path in reused else jnp.zeros_like(x), template
    )

    def get_sums(buffers: PyTree) -> PyTree:
        by_path = {path: x for path, x in jax.tree.leaves_with_path(buffers) if path in reused}
        return jax.tree.map_with_path(by_path.get, sums)

    def run_branch(buffers: PyTree, state: optax.OptState) -> UpdateResult:
        return optax.tree.cast_like(run_inner(get_sums(buffers), state), (buffers, state))

    if is_traced:
        buffers, state = jax.lax.cond(is_due, run_branch, lambda *inputs: inputs, buffers, state)
    return zero_unless(is_due, optax.tree.cast_like(buffers, template)), get_sums(buffers), state


def _can_store(total: jax.Array, update: jax.ShapeDtypeStruct) -> bool:
    is_compatible = total.shape == update.shape and is_trainable(update.dtype)
    return is_compatible and jnp.promote_types(update.dtype, total.dtype) == total.dtype
