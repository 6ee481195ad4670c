"""One optimizer on one problem, as one compiled scan."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_lessons.lab import evaluation, outcomes, stepping
from jaxopt_lessons.lab.problem import NUMERIC, Problem, require_count

SMALL_PROBLEM = 16


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The record of a run, in NumPy arrays with steps along the first axis.

    If the optimizer keeps an average of the weights, as the schedule-free ones do, then `losses`,
    `params` and `path` are those of the average.

    Attributes:
        problem: What was solved.
        losses: The loss at the start and after each step.
        step_lengths: The Euclidean length of each update.
        params: The last parameters.
        path: The parameters at the start and after each step, if kept.
        updates: What each step added to the parameters, if the path was kept.
        states: The optimizer's state after each step, if asked for.
        stand_in: "AdamW" if Muon or SOAP found no matrix, and so ran as that.
    """

    problem: Problem
    losses: np.ndarray
    step_lengths: np.ndarray
    params: Any
    path: Any = None
    updates: Any = None
    states: Any = None
    stand_in: str | None = None

    @property
    def diverged(self) -> bool:
        """Whether the loss blew up; see `lab.diverged`."""
        return bool(outcomes.diverged(self.losses))

    @property
    def settle_step(self) -> float:
        """When the loss settled under the problem's threshold; see `lab.settle_step`."""
        return float(outcomes.settle_step(self.losses, self.problem.threshold))

    def __repr__(self) -> str:
        settles = outcomes.describe_settling(self.settle_step, self.diverged)
        return (
            f"Run({self.problem.name}, {len(self.step_lengths):,} steps, "
            f"loss {self.losses[0]:.3g} to {self.losses[-1]:.3g}, settles: {settles})"
        )


def run(
    tx: Any,
    problem: Problem,
    steps: int,
    *,
    path: bool | None = None,
    state: bool = False,
    seed: int = 0,
) -> Run:
    """Runs any optax transform on a problem.

    A second call compiles nothing if only numbers changed: the seed, the problem's start, data or
    noise, and the hyperparameters of an optimizer that is a pytree, as this library's are.

    Args:
        tx: An optax transform.
        problem: One of `lab.problems`, or your own `Problem`.
        steps: How many updates to make.
        path: Whether to keep every step's parameters and update. By default they are kept for up
            to 16 parameters, so that memory never grows with steps × parameters unasked.
        state: Whether to keep the optimizer's state after every step.
        seed: Fixes the batches, the noise and the jitter.

    >>> from jaxopt_lessons import lab
    >>> lab.run(optax.sgd(1.0), lab.problems.sigmoid_toy(), 1000).settle_step
    183.0
    """
    require_transform(tx)
    problem = require_problem(problem)
    require_count("steps", steps, stepping.MAX_STEPS)
    require_count("seed", seed, stepping.MAX_SEED, least=0)
    keep_path = problem.size <= SMALL_PROBLEM if path is None else bool(path)

    step_bytes = 2 * _bytes(problem.start) if keep_path else 0
    if state:
        step_bytes += _bytes(jax.eval_shape(lambda params: tx.init(params), problem.start))
    stepping.require_room(int(steps) * step_bytes, "the path or state", "take fewer steps")

    stand_in = evaluation.stand_in(tx, problem)
    tx = jax.tree.map(lambda x: x if isinstance(x, NUMERIC) else stepping.Static(x), tx)
    record = _scan(tx, problem, np.int32(seed), int(steps), keep_path, bool(state))
    return Run(problem, **jax.device_get(record), stand_in=stand_in)


def require_transform(tx: Any) -> None:
    """Raises unless `tx` has optax's `init` and `update`."""
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"expected an optax transform, such as optax.adam(0.1), got {tx!r:.80}")


def require_problem(problem: Any) -> Problem:
    """Returns the problem ready to run, or says what is wrong with it."""
    if not isinstance(problem, Problem):
        raise TypeError(
            "expected a problem, such as lab.problems.beale() or lab.Problem(loss, start), "
            f"got {problem!r:.80}"
        )
    return problem.checked()


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _scan(
    tx: Any, problem: Problem, seed: jax.Array, steps: int, keep_path: bool, keep_state: bool
) -> dict[str, Any]:
    tx = stepping.unwrap(tx)

    def step(position: stepping.Position, _: None) -> tuple[stepping.Position, dict[str, Any]]:
        following, loss, updates = stepping.advance(tx, problem, position)
        length = optax.tree.norm(jax.tree.map(stepping.widen, updates))
        record = {"losses": loss, "step_lengths": length}
        if keep_path:
            record |= {"path": position.scored, "updates": updates}
        if keep_state:
            record["states"] = following.state
        return following, record

    last, record = jax.lax.scan(step, stepping.begin(tx, problem, seed), length=steps)
    record["losses"] = _append(record["losses"], stepping.widen(problem.score(last.scored)))
    if keep_path:
        record["path"] = jax.tree.map(_append, record["path"], last.scored)
    return record | {"params": last.scored}


def _append(history: jax.Array, last: jax.Array) -> jax.Array:
    return jnp.concatenate([history, last[None]])


def _bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
