"""Plots over time: loss, step length and optimizer state."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
import optax
from matplotlib.axes import Axes

from jaxopt_lessons.engine import decoded
from jaxopt_lessons.lab.plots import style
from jaxopt_lessons.lab.runs import Run
from jaxopt_lessons.numerics.quantization import is_quantized

Runs = Mapping[str, Run] | Run

# On a log axis, a run that blows up or reaches zero would flatten all the others.
HIGHEST, LOWEST = 1e3, 1e-12


def losses(runs: Runs, ax: Axes | None = None) -> Axes:
    """Loss against step, with the problem's threshold."""
    ax = _over_time(runs, ax, "loss", lambda run: run.losses, first_step=0)
    first, _ = next(style.styled(runs))
    low, high = ax.get_ylim()
    if low < first.problem.threshold < high:
        style.reference_line(ax, first.problem.threshold, "threshold")
    return ax


def step_lengths(runs: Runs, ax: Axes | None = None) -> Axes:
    """The Euclidean length of each update."""
    return _over_time(runs, ax, "step length", lambda run: run.step_lengths)


def state(runs: Runs, field: str, ax: Axes | None = None) -> Axes:
    """The Euclidean norm of one field of the optimizer's state, such as "nu" or "trace"."""

    def norms(run: Run) -> np.ndarray:
        if run.states is None:
            raise ValueError("this run kept no state; pass state=True to lab.run")
        history = optax.tree.get(run.states, field)
        if history is None:
            paths = [path for path, _ in jax.tree.leaves_with_path(run.states)]
            fields = sorted({key.name for path in paths for key in path if hasattr(key, "name")})
            raise ValueError(f"the state has no field {field!r}; it has {fields}")
        # State in 8 bits holds codes, and their norm would mean nothing.
        stored = jax.tree.leaves(history, is_quantized)
        numbers = [jax.vmap(decoded)(leaf) if is_quantized(leaf) else leaf for leaf in stored]
        leaves = [np.abs(leaf).reshape(len(leaf), -1) for leaf in numbers]
        squared_norms = sum(np.square(leaf, dtype=float).sum(axis=1) for leaf in leaves)
        return np.sqrt(np.asarray(squared_norms))

    return _over_time(runs, ax, f"norm of {field}", norms)


def _over_time(
    runs: Runs, ax: Axes | None, name: str, read: Callable[[Run], np.ndarray], first_step: int = 1
) -> Axes:
    curves = [(run, np.asarray(read(run), float), line) for run, line in style.styled(runs)]
    ax = style.axes(ax)
    drawn = np.concatenate([values for _, values, _ in curves])
    drawn = drawn[np.isfinite(drawn)]
    logarithmic = (drawn >= 0).all() and (drawn > 0).any()
    # The first value that is not zero sets the scale; a warm-up begins with a step of zero.
    unit = np.abs(drawn[drawn != 0][0]) if drawn.any() else 1.0
    tops = [unit]
    for run, values, line in curves:
        if run.diverged:
            line["label"] = f"{line['label']} (diverged)".strip()
            values = np.clip(values, -(HIGHEST**2) * unit, HIGHEST**2 * unit)
        top = np.max(values, where=np.isfinite(values), initial=0)
        tops.append(min(top, HIGHEST * unit) if run.diverged else top)
        ax.plot(np.arange(len(values)) + first_step, values, **line)
    if logarithmic:
        ax.set_yscale("log")
        ax.set_ylim(max(drawn[drawn > 0].min(), LOWEST * unit) / 2, max(tops) * 2)
    ax.grid(color="0.92")
    style.label_axes(ax, curves[0][0].problem.name, "step", name)
    style.legend(ax)
    return ax
