"""What frameworks do around every rule: torch's `maximize`, and complex parameters or none."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.engine import Transform, static
from jaxopt_lessons.engine.hyperparameters import evaluate_schedules
from jaxopt_lessons.engine.transform import FusingTransform, UpdateOptions, update_inner
from jaxopt_lessons.pytree.dataclass import PyTree, is_none, pytree_dataclass


def as_pairs(tree: PyTree) -> PyTree:
    """Give each complex array a last axis that holds its real and imaginary parts."""

    def as_pair(x: Any) -> Any:
        stack: Any = np.stack if isinstance(x, np.ndarray) else jnp.stack
        return stack([x.real, x.imag], -1) if _is_complex(x) else x

    return jax.tree.map(as_pair, tree)


def _from_pair(pair: Any, like: Any) -> Any:
    if pair is None or not _is_complex(like):
        return pair
    return jax.lax.complex(pair[..., 0], pair[..., 1])


def _is_complex(leaf: Any) -> bool:
    return isinstance(leaf, complex) or getattr(getattr(leaf, "dtype", None), "kind", "") == "c"


def _negated(gradient: Any) -> Any:
    return gradient if getattr(gradient, "dtype", 0) == jax.dtypes.float0 else -gradient


@pytree_dataclass
class AsInTorch(FusingTransform):
    """An optimizer of the engine, seen as torch would call it. The state is the optimizer's own."""

    inner: Transform
    maximize: bool = static()

    def init(self, params: PyTree) -> Any:
        return self.inner.init(as_pairs(params))

    def update_with(
        self,
        options: UpdateOptions,
        gradients: PyTree,
        state: Any,
        params: PyTree,
        /,
        schedule_count: Any = None,
        **extra: Any,
    ) -> Any:
        """`schedule_count` is the schedules' index, for a group that has missed some updates."""
        inner = (
            self.inner if schedule_count is None else evaluate_schedules(self.inner, schedule_count)
        )
        gradients = jax.tree.map(_negated, gradients) if self.maximize else gradients
        like = gradients if params is None else params
        if any(map(_is_complex, jax.tree.leaves(like))):
            pairs, new_state = update_inner(
                inner, options, as_pairs(gradients), state, as_pairs(params), **extra
            )
            updates = jax.tree.map(_from_pair, pairs, like, is_leaf=is_none)
        else:
            updates, new_state = update_inner(inner, options, gradients, state, params, **extra)
        # torch does not count a step in which it had no gradient.
        return updates, new_state if jax.tree.leaves(gradients) else state


@pytree_dataclass
class RealOnly(FusingTransform):
    """An optimizer that refuses complex parameters, since its source squares g and not |g|."""

    inner: Transform
    owner: str = static()

    def init(self, params: PyTree) -> Any:
        if any(map(_is_complex, jax.tree.leaves(params))):
            raise TypeError(
                f"{self.owner} has no sound rule for complex parameters. To treat their parts as "
                "real numbers, wrap it in optax.contrib.split_real_and_imaginary."
            )
        return self.inner.init(params)

    def update_with(
        self, options: UpdateOptions, gradients: PyTree, state: Any, params: PyTree, /, **extra: Any
    ) -> Any:
        return update_inner(self.inner, options, gradients, state, params, **extra)
