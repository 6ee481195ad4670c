"""A grid of runs, compiled once and computed in chunks of bounded memory."""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import rich.console
import rich.progress

from jaxopt_lessons.lab import evaluation, outcomes, runs, stepping
from jaxopt_lessons.lab.problem import Problem, require_count

MAX_RUNS = 10**7
MAX_UPDATES = 10**11
CHUNK_BYTES = 2**26


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The results of a sweep, in NumPy arrays with one leading axis per entry of `axes`.

    Attributes:
        problem: What was solved.
        steps: How many updates each run made.
        axes: The values of each swept keyword in the order given, then "seed" if there are seeds.
        losses: Each run's loss at the start and after every step, if kept.
        final_losses: Each run's last loss.
        tail_losses: Each run's highest loss in its last few steps, which breaks ties in rank.
        diverged: Which runs blew up.
        stand_in: "AdamW" if Muon or SOAP found no matrix, and so ran as that.
    """

    problem: Problem
    steps: int
    axes: dict[str, np.ndarray]
    losses: np.ndarray | None
    final_losses: np.ndarray
    tail_losses: np.ndarray
    diverged: np.ndarray
    _settle_steps: np.ndarray | None = None
    stand_in: str | None = None

    @functools.cached_property
    def settle_steps(self) -> np.ndarray:
        """When each run settled under the problem's threshold; infinity if it never did."""
        if self._settle_steps is not None:
            return self._settle_steps
        return outcomes.settle_step(np.asarray(self.losses), self.problem.threshold)

    def over_seeds(self) -> "Sweep":
        """Drops the seed axis by taking medians; of two middle runs, the worse one counts."""
        if "seed" not in self.axes:
            return self
        middle = len(self.axes["seed"]) // 2
        # Sorting puts NaN last, where the worst runs belong.
        return self._without("seed", lambda array, axis: np.sort(array, axis).take(middle, axis))

    def at(self, name: str, value: float) -> "Sweep":
        """Drops an axis by keeping the runs whose value on it is nearest to the one given."""
        index = np.abs(self.axes[name] - value).argmin()
        return self._without(name, lambda array, axis: array.take(index, axis))

    def _without(self, name: str, drop: Callable[[np.ndarray, int], np.ndarray]) -> "Sweep":
        axis = list(self.axes).index(name)
        return dataclasses.replace(
            self,
            axes={other: values for other, values in self.axes.items() if other != name},
            losses=None if self.losses is None else drop(self.losses, axis),
            final_losses=drop(self.final_losses, axis),
            tail_losses=drop(self.tail_losses, axis),
            diverged=drop(self.diverged, axis),
            _settle_steps=drop(self.settle_steps, axis),
        )

    def ranking(self) -> np.ndarray:
        """Flat indices of the runs, from best to worst."""
        return outcomes.rank(self.diverged, self.settle_steps, self.tail_losses)

    def settings(self, flat_index: int) -> dict[str, float]:
        """The swept values of one run."""
        index = np.unravel_index(flat_index, self.diverged.shape)
        return {name: self.axes[name][i].item() for name, i in zip(self.axes, index, strict=True)}

    def __repr__(self) -> str:
        grid = " × ".join(f"{len(values)} {name}" for name, values in self.axes.items()) or "1 run"
        return (
            f"Sweep({self.problem.name}, {grid}, {self.steps:,} steps, "
            f"{np.isfinite(self.settle_steps).sum()} settled, {self.diverged.sum()} diverged)"
        )


def sweep(
    factory: Callable[..., Any],
    problem: Problem,
    steps: int,
    *,
    seeds: int | Sequence[int] | None = None,
    keep_losses: bool = True,
    chunk_size: int | None = None,
    progress: bool = True,
    **hyperparameters: Any,
) -> Sweep:
    """Runs `factory(**settings)` for every combination of the hyperparameters given as sequences.

    Args:
        factory: Makes an optax transform from keywords, as `optax.adam` does. Swept values reach
            it as tracers, so it must not branch on them.
        problem: One of `lab.problems`, or your own `Problem`.
        steps: How many updates each run makes.
        seeds: A count or a list of seeds, which adds a last axis to the grid.
        keep_losses: Whether to keep whole loss curves. Without them a run takes 21 bytes.
        chunk_size: How many runs to compute at once. By default, what fits in about 64 MiB.
        progress: Whether to show a bar on a terminal when there are several chunks.
        **hyperparameters: A sequence of numbers is an axis of the grid; all else is passed as is.
            So is a tuple for a keyword whose default is a tuple, such as Prodigy's `betas`.

    >>> import optax
    >>> from jaxopt_lessons import lab
    >>> rates = [0.01, 0.1, 0.3]
    >>> result = lab.sweep(optax.sgd, lab.problems.narrow_valley(), 100, learning_rate=rates)
    >>> result.losses.shape, result.settle_steps.tolist(), result.diverged.tolist()
    ((3, 101), [inf, 54.0, inf], [False, False, True])
    """
    problem = runs.require_problem(problem)
    axes, fixed = plan(factory, steps, seeds, hyperparameters)
    steps, shape = int(steps), tuple(len(values) for values in axes.values())
    count = math.prod(shape)
    if keep_losses:
        stepping.require_room(4 * count * (steps + 1), "every loss", "pass keep_losses=False")
    if chunk_size is None:
        chunk_size = max(1, CHUNK_BYTES // _bytes_per_run(problem, steps))
    require_count("chunk_size", chunk_size)
    chunks = math.ceil(count / chunk_size)
    width = math.ceil(count / chunks)

    stand_in = evaluation.stand_in(factory(**fixed, **_end_of(axes, np.max)), problem)
    recipe = jax.tree.map(stepping.Static, (factory, fixed))
    results: dict[str, np.ndarray] = {}
    starts = range(0, count, width)
    for first in _track(starts) if progress and chunks > 1 else starts:
        # The last chunk repeats its last run, so that every chunk has the compiled shape.
        settings = _settings_at(axes, np.minimum(np.arange(first, first + width), count - 1))
        seed = settings.pop("seed", np.zeros(width, np.int32))
        losses = np.asarray(_scan(recipe, problem, settings, seed, steps)).T[: count - first]
        chunk = {
            "final_losses": losses[:, -1].astype(float),
            "tail_losses": outcomes.tail_loss(losses),
            "diverged": outcomes.diverged(losses),
        }
        if keep_losses:
            chunk["losses"] = losses
        else:
            chunk["_settle_steps"] = outcomes.settle_step(losses, problem.threshold)
        if chunks == 1:
            results = chunk  # No copy for the common case.
            break
        for name, part in chunk.items():
            if name not in results:
                results[name] = np.empty((count, *part.shape[1:]), part.dtype)
            results[name][first : first + width] = part

    grids = {name: flat.reshape(shape + flat.shape[1:]) for name, flat in results.items()}
    return Sweep(problem, steps, axes, grids.pop("losses", None), **grids, stand_in=stand_in)


def plan(
    factory: Callable[..., Any],
    steps: int,
    seeds: int | Sequence[int] | None,
    hyperparameters: dict[str, Any],
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Splits a sweep's arguments into axes and fixed settings, and refuses what cannot run."""
    if not callable(factory):
        raise TypeError("a sweep takes a factory, such as optax.adam, not a finished optimizer")
    if "seed" in hyperparameters:
        raise TypeError("pass seeds=COUNT or seeds=[...], not seed")
    require_count("steps", steps, stepping.MAX_STEPS)
    defaults = {name: p.default for name, p in inspect.signature(factory).parameters.items()}
    swept = {
        name: value
        for name, value in hyperparameters.items()
        if _is_sequence(value) and not type(value) is type(defaults.get(name)) is tuple
    }
    fixed = {name: value for name, value in hyperparameters.items() if name not in swept}
    if seeds is not None:
        if not _is_sequence(seeds):
            require_count("seeds", seeds, MAX_RUNS)
        swept["seed"] = range(seeds) if isinstance(seeds, numbers.Integral) else seeds

    count = math.prod(len(values) for values in swept.values())
    if count > MAX_RUNS or count * int(steps) > MAX_UPDATES:
        raise ValueError(
            f"{count:,} runs of {steps:,} steps are over the limit of {MAX_RUNS:,} runs or "
            f"{MAX_UPDATES:,} updates in all; use a coarser grid or fewer steps"
        )
    axes = {name: _as_axis(name, values) for name, values in swept.items()}
    # At b1 = 0 a schedule-free optimizer must store its average, and a tracer hides the 0 from it.
    if "keep_average" in defaults and 0 in axes.get("b1", ()):
        fixed["keep_average"] = True
    # A factory cannot check tracers, so show it the ends of each range as plain numbers.
    for end in (np.min, np.max):
        runs.require_transform(factory(**fixed, **_end_of(axes, end)))
    return axes, fixed


def _end_of(axes: dict[str, np.ndarray], end: Callable[..., Any]) -> dict[str, float]:
    return {name: float(end(values)) for name, values in axes.items() if name != "seed"}


@functools.partial(jax.jit, static_argnums=4)
def _scan(
    recipe: Any, problem: Problem, settings: dict[str, jax.Array], seeds: jax.Array, steps: int
) -> jax.Array:
    factory, fixed = stepping.unwrap(recipe)

    def make(setting: dict[str, jax.Array]) -> Any:
        # Weakly typed, as the Python floats they stand for are, so they promote nothing.
        weak = {name: jax.lax.full_like(1.0, value) for name, value in setting.items()}
        try:
            return factory(**fixed, **weak)
        except TypeError as error:  # With plain numbers, `plan` has seen it work.
            raise TypeError(
                f"the factory needs a concrete value for one of {list(setting)}, so that one "
                "cannot be swept; give it a single value, or loop over lab.run"
            ) from error

    def losses(setting: dict[str, jax.Array], seed: jax.Array) -> jax.Array:
        tx = make(setting)
        start = stepping.begin(tx, problem, seed)
        # One step more than asked yields the last loss with no copy of the others.
        return jax.lax.scan(
            lambda position, _: stepping.advance(tx, problem, position)[:2], start, length=steps + 1
        )[1]

    # The scan writes steps along the first axis; NumPy transposes that for free, and XLA does not.
    return jax.vmap(losses, out_axes=1)(settings, seeds)


@jax.jit
def _gradient(problem: Problem) -> Any:
    return jax.grad(problem.score)(problem.start)


def _bytes_per_run(problem: Problem, steps: int) -> int:
    """Estimates a run's memory: its losses, its optimizer's slots and its loss's temporaries."""
    equations = _gradient.trace(problem).jaxpr.eqns
    temporaries = sum(math.prod(out.aval.shape) for eqn in equations for out in eqn.outvars)
    return 4 * (2 * steps + 8 * problem.size + temporaries)


def _settings_at(axes: dict[str, np.ndarray], flat: np.ndarray) -> dict[str, np.ndarray]:
    indices = np.unravel_index(flat, [len(values) for values in axes.values()]) if axes else ()
    return {name: axes[name][index] for name, index in zip(axes, indices, strict=True)}


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray | jnp.ndarray) and value.ndim > 0
    )


def _as_axis(name: str, values: Any) -> np.ndarray:
    axis = np.asarray(values)
    if axis.ndim != 1 or axis.size == 0 or axis.dtype.kind not in "iuf":
        raise ValueError(f"to be swept, {name} must be a flat, non-empty list of numbers: {values}")
    if name != "seed":
        return axis.astype(float)
    for seed in (axis.min(), axis.max()):
        require_count("a seed", seed.item(), stepping.MAX_SEED, least=0)
    return axis.astype(np.int32)


def _track(starts: range) -> Iterable[int]:
    console = rich.console.Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)
    return rich.progress.track(starts, "Sweeping", console=console, transient=True, disable=hidden)
