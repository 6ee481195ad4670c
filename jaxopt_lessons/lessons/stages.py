"""Figures that move: runs are made here, and the page draws their paths over the contours."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxopt_lessons import lab
from jaxopt_lessons.lab.plots import landscape, style
from jaxopt_lessons.lab.plots.curves import Runs
from jaxopt_lessons.lessons.claims import show
from jaxopt_lessons.lessons.parts import DPI, Explorer, Race, Stage, new_axes, picture

# Later steps crowd together, so only some are drawn. An odd stride keeps both ends of a hop.
DENSE_STEPS, LATER_STRIDE = 400, 9
FAR = 1e3


def explorer(
    name: str,
    make: Callable[..., Any],
    problem: lab.Problem,
    steps: int,
    sliders: Mapping[str, Sequence[float]],
    first: Sequence[float],
    caption: str,
) -> Explorer:
    """Runs `make(*values)` at every position of the sliders, which start at the `first` values."""
    ax = _contours(problem)
    stage = _stage(ax, problem, caption)
    positions = itertools.product(*sliders.values())
    results = {values: lab.run(make(*values), problem, steps) for values in positions}
    return Explorer(
        stage,
        lab.plots.color(name),
        {label: [show(value) for value in values] for label, values in sliders.items()},
        [list(values).index(at) for values, at in zip(sliders.values(), first, strict=True)],
        [(_points(ax, _thinned(run.path)), _outcome(run, ax)) for run in results.values()],
        results,
    )


def race(runs: Runs, caption: str) -> Race:
    """Runs of one problem and one length, to be played side by side."""
    lines = list(style.styled(runs))
    first, _ = lines[0]
    ax = _contours(first.problem)
    for _, line in lines:
        ax.plot([], [], **line)
    style.legend(ax)
    stage = _stage(ax, first.problem, caption)
    paths = [
        (line["color"], line["linestyle"] != "-", _points(ax, run.path)) for run, line in lines
    ]
    return Race(stage, len(first.step_lengths), paths)


def _contours(problem: lab.Problem) -> Axes:
    """The page draws the stars itself, so that they lie on top of the paths."""
    return lab.plots.contours(problem.replace(minima=()), new_axes())


def _stage(ax: Axes, problem: lab.Problem, caption: str) -> Stage:
    background = picture(ax, caption)
    (left, bottom), (right, top) = _pixels(ax, np.transpose([ax.get_xlim(), ax.get_ylim()]))
    width, height = (round(DPI * inches) for inches in style.FIGURE_SIZE)
    frame = round(left), round(top), round(right - left), round(bottom - top)
    minima = _pixels(ax, np.reshape(problem.minima, (-1, 2))).tolist()
    return Stage(background, (width, height), frame, minima)


def _pixels(ax: Axes, points: np.ndarray) -> np.ndarray:
    x, y = (ax.transData + ax.figure.transSubfigure.inverted()).transform(points).T
    return (np.stack([x, 1 - y], axis=1) * style.FIGURE_SIZE * DPI).round(1)


def _points(ax: Axes, path: np.ndarray) -> str:
    """A path as SVG writes it. It ends one point after it has left the picture far behind."""
    far = ~(np.abs(path) < FAR).all(axis=1)
    kept = np.nan_to_num(path[: far.argmax() + 1] if far.any() else path).astype(float)
    return " ".join(f"{x:g},{y:g}" for x, y in _pixels(ax, kept))


def _thinned(path: np.ndarray) -> np.ndarray:
    steps = np.arange(len(path))
    return path[(steps <= DENSE_STEPS) | (steps % LATER_STRIDE == 0) | (steps >= len(path) - 2)]


def _outcome(run: lab.Run, ax: Axes) -> str:
    if run.diverged:
        return "Diverged: the run left the picture."
    threshold, steps = show(run.problem.threshold), len(run.step_lengths)
    verdict = f"Not settled under {threshold}"
    if np.isfinite(run.settle_step):
        verdict = f"Settles under {threshold} at step {run.settle_step:,.0f}"
    loss = show(float(f"{run.losses[-1]:.2g}"))
    line = f"{verdict}.\nThe loss at step {steps:,} is {loss}."
    if landscape.ends_outside(run.path, ax) or landscape.ends_outside(run.path[:-1], ax):
        return f"{line}\nThe run left the picture."
    return line
