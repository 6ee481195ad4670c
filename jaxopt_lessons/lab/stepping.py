"""One training step, shared by single runs and sweeps."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.lab import evaluation
from jaxopt_lessons.lab.problem import Problem

MAX_STEPS = 10**7
MAX_SEED = 2**31 - 1
MAX_KEPT_BYTES = 4 * 2**30


class Position(NamedTuple):
    """Where a run stands between two steps."""

    params: Any
    state: Any
    key: jax.Array

    @property
    def scored(self) -> Any:
        """The weights whose loss is recorded."""
        return evaluation.scored_params(self.state, self.params)


def begin(tx: Any, problem: Problem, seed: jax.Array) -> Position:
    """The position before the first step."""
    start_key, key = jax.random.split(jax.random.key(seed))
    params = problem.draw_start(start_key)
    return Position(params, tx.init(params), key)


def advance(tx: Any, problem: Problem, position: Position) -> tuple[Position, jax.Array, Any]:
    """Returns the next position, the loss before the step, and the update that was made."""
    params, state, key = position
    key, batch_key, noise_key = jax.random.split(key, 3)
    loss = problem.draw_loss(batch_key)
    value, grads = jax.value_and_grad(loss)(params)
    # For complex parameters, the conjugate of JAX's gradient is what points uphill.
    grads = problem.add_noise(optax.tree.conj(grads), noise_key)
    # Line searches, Polyak steps and plateau schedules ask for these three.
    updates, state = optax.with_extra_args_support(tx).update(
        grads, state, params, value=value, grad=grads, value_fn=loss
    )
    is_scored = problem.batch_size is None and not evaluation.keeps_average(state)
    score = value if is_scored else problem.score(position.scored)
    return Position(optax.apply_updates(params, updates), state, key), widen(score), updates


def widen(array: jax.Array) -> jax.Array:
    """Casts half precision up, so that NumPy and matplotlib can work with what is recorded."""
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def require_room(size: int, what: str, remedy: str) -> None:
    """Refuses a result of more than `MAX_KEPT_BYTES` before any of it is computed."""
    if size > MAX_KEPT_BYTES:
        raise ValueError(
            f"keeping {what} would take {size / 2**30:,.1f} GiB, over the limit of "
            f"{MAX_KEPT_BYTES // 2**30} GiB; {remedy}"
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """Carries any hashable value into `jit` as part of the cache key."""

    value: Any


def unwrap(tree: Any) -> Any:
    """Replaces every `Static` in a tree by its value."""

    def is_static(node: Any) -> bool:
        return isinstance(node, Static)

    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)
