"""The library's transforms as values, and how an outer transform calls an inner one."""

import abc
import dataclasses
import math
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_lessons.numerics.dtypes import get_upcast_dtype, is_trainable, upcast_tree
from jaxopt_lessons.pytree.dataclass import MaybeStatic, PyTree, pytree_dataclass, static

type Transform = optax.GradientTransformationExtraArgs
type UpdateResult = tuple[optax.Updates, optax.OptState]


@pytree_dataclass
class UpdateOptions:
    """Work that an outer transform leaves to an inner one, which fuses it into its own pass.

    Attributes:
        should_apply: If false, return zero updates and the old state. None means true.
        gradient_factors: Scalars by which to multiply the gradients, in this order.
        upcast: Treat low-precision gradients and params as float32, and do not round the updates.
        has_paired_slots: `packed` will store two bfloat16 slots of each large leaf in one array.
    """

    should_apply: jax.Array | None = None
    gradient_factors: tuple[jax.Array, ...] = ()
    upcast: bool = static(default=False)
    has_paired_slots: bool = static(default=False)

    def scale_gradients(self, gradients: PyTree) -> PyTree:
        """`gradients` with `gradient_factors` applied, and in float32 if `upcast` is set."""
        if self.gradient_factors:
            return _scale_tree(gradients, self.gradient_factors, self.upcast)
        return upcast_tree(gradients) if self.upcast else gradients

    def select[Tree](self, new: Tree, old: Tree) -> Tree:
        """`new`, or `old` if the update is skipped."""
        return new if self.should_apply is None else _select_tree(self.should_apply, new, old)

    def require(self, condition: jax.Array) -> "UpdateOptions":
        """The same options, with the update also skipped if `condition` is false."""
        if self.should_apply is not None:
            condition = self.should_apply & condition
        return dataclasses.replace(self, should_apply=condition)


_DEFAULT_OPTIONS = UpdateOptions()


class TransformMethods(Protocol):
    """A pytree dataclass that has optax's two functions as methods."""

    def init(self, params: optax.Params) -> optax.OptState: ...

    def update(
        self, updates: optax.Updates, state: optax.OptState, params: optax.Params, **extra: PyTree
    ) -> UpdateResult: ...


class FusingTransform(abc.ABC):
    """A transform that implements `UpdateOptions` itself, with no copy of gradients or state."""

    init_needs_upcast: ClassVar[bool] = True
    """False if `init` gives the same state for low-precision params as for float32 ones."""

    @abc.abstractmethod
    def init(self, params: optax.Params) -> optax.OptState: ...

    @abc.abstractmethod
    def update_with(
        self,
        options: UpdateOptions,
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        /,
        **extra: PyTree,
    ) -> UpdateResult: ...

    def update(
        self, updates: optax.Updates, state: optax.OptState, params: optax.Params, **extra: PyTree
    ) -> UpdateResult:
        return self.update_with(_DEFAULT_OPTIONS, updates, state, params, **extra)

    def get_stochastic_rounding(self) -> bool | None:
        """The option `stochastic_rounding`, or None for a transform that does not have it."""
        return None


@pytree_dataclass
class _Init:
    methods: TransformMethods

    def __call__(self, params: optax.Params) -> optax.OptState:
        return self.methods.init(params)


@pytree_dataclass
class _Update:
    methods: TransformMethods

    def __call__(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params = None,
        **extra: PyTree,
    ) -> UpdateResult:
        return self.methods.update(updates, state, params, **extra)


def as_optax(methods: TransformMethods) -> Transform:
    """Wrap `methods` in optax's pair. Bound methods would be neither pytrees nor equal."""
    return optax.GradientTransformationExtraArgs(_Init(methods), _Update(methods))


def from_optax(tx: optax.GradientTransformation) -> TransformMethods | None:
    """The object that `as_optax` wrapped, or None for any other transform."""
    return tx.update.methods if isinstance(tx.update, _Update) else None


def canonicalize_transform(name: str, tx: optax.GradientTransformation) -> MaybeStatic[Transform]:
    """Validate an inner transform, and return it as an outer one stores it."""
    if isinstance(tx, type) or not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"{name} must be an optax transform, such as jl.adam(0.001), got {tx!r}.")
    return MaybeStatic.wrap(optax.with_extra_args_support(tx))


def init_upcast(tx: Transform, params: optax.Params) -> optax.OptState:
    """`tx.init`, for updates with `UpdateOptions.upcast`."""
    methods = from_optax(tx)
    needs_upcast = not isinstance(methods, FusingTransform) or methods.init_needs_upcast
    return tx.init(upcast_tree(params) if needs_upcast else params)


def update_inner(
    tx: Transform,
    options: UpdateOptions,
    gradients: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    /,
    **extra: PyTree,
) -> UpdateResult:
    """`tx.update` under `options`, for any transform."""
    if isinstance(methods := from_optax(tx), FusingTransform):
        return methods.update_with(options, gradients, state, params, **extra)
    params = upcast_tree(params) if options.upcast else params
    updates, new_state = tx.update(options.scale_gradients(gradients), state, params, **extra)
    return zero_unless(options.should_apply, updates), options.select(new_state, state)


def zero_unless(condition: jax.Array | None, updates: PyTree) -> PyTree:
    """`updates`, or zeros if `condition` is false. Multiplying by 0 would keep a NaN."""
    return updates if condition is None else _zero_unless(condition, updates)


def drop_non_arrays(params: PyTree, gradients: PyTree) -> PyTree:
    """Replace by None each leaf that is no array and has no gradient, as in an Equinox model."""
    array_types = jax.Array | np.ndarray
    if all(isinstance(leaf, array_types) for leaf in jax.tree.leaves(params)):
        return params
    paths = {path for path, _ in jax.tree.leaves_with_path(gradients)}
    return jax.tree.map_with_path(
        lambda path, leaf: leaf if isinstance(leaf, array_types) or path in paths else None, params
    )


# These are jitted so that a caller without `jit` dispatches once for the tree.


@jax.jit
def _zero_unless(condition: jax.Array, updates: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: x if x.dtype == jax.dtypes.float0 else jnp.where(condition, x, jnp.zeros_like(x)),
        updates,
    )


@jax.jit
@jax.numpy_dtype_promotion("standard")
def _select_tree(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old), new, old)


@jax.jit(static_argnums=2, inline=True)
def _scale_tree(tree: PyTree, factors: tuple[jax.Array, ...], upcast: bool) -> PyTree:
    return jax.tree.map(
        lambda x: _scale_leaf(x, factors, upcast) if is_trainable(x.dtype) else x, tree
    )


@jax.jit(static_argnums=2)  # traced once per shape
@jax.numpy_dtype_promotion("standard")
def _scale_leaf(x: jax.Array, factors: tuple[jax.Array, ...], upcast: bool) -> jax.Array:
    upcast_dtype = get_upcast_dtype(x.dtype)
    scaled = math.prod(factors, start=x.astype(upcast_dtype))
    return scaled.astype(upcast_dtype if upcast else x.dtype)
